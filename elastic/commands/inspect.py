"""`elastic inspect`: summarise a job log."""

from pathlib import Path
from typing import Annotated

from typer import Option

from elastic.commands import options
from elastic.commands.log_options import LogSource, reads_a_log


@reads_a_log()
def inspect(
    source: LogSource,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Write the jobs as a native trace.")
    ] = None,
    profiles: options.Profiles = options.PROFILES,
    as_json: options.AsJson = False,
) -> None:
    """Summarise a job log: demand, job sizes, durations and burstiness."""
    from elastic.report import terminal
    from elastic.report.inspection import print_inspection
    from elastic.sched import inspect_trace
    from elastic.traces import write_trace

    options.check_outputs(out=out)
    trace = source.read(profiles)
    inspection = inspect_trace(trace, profiles=profiles)
    terminal.warn_about_log(inspection.warnings, inspection.skipped_by_reason, inspection.jobs)
    if out:
        with options.saving(out) as stream:
            write_trace(trace, stream)
    terminal.print_result(inspection, print_inspection, as_json=as_json)
