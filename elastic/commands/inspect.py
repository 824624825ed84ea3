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
    from elastic.common.files import atomic_writer
    from elastic.report import terminal
    from elastic.report.inspection import print_inspection
    from elastic.report.replay import warn_about_log
    from elastic.sched import inspect_trace
    from elastic.traces import write_trace

    options.check_outputs(out=out)
    trace = source.read(profiles)
    inspection = inspect_trace(trace, profiles=profiles)
    warn_about_log(inspection.warnings, inspection.skipped_by_reason, inspection.jobs)
    if out:
        with atomic_writer(out) as stream:
            write_trace(trace, stream)
        terminal.tell(f"Saved {out}")
    if as_json:
        terminal.print_json(inspection.summary())
    else:
        print_inspection(inspection)
