"""`elastic cluster`: write a cluster file."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from elastic.commands import options
from elastic.commands.log_options import LogSource, reads_a_log


@reads_a_log()
def cluster(
    source: LogSource,
    out: Annotated[
        Path | None, Option(metavar="FILE", show_default="standard output", help="Write it here.")
    ] = None,
    sinfo: Annotated[
        Path | None, Option(metavar="FILE", help="The output of sinfo -N -o '%N %P %G %c %m'.")
    ] = None,
    sacctmgr: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE", help="Of sacctmgr -P show assoc, qos, event or reservation. Repeatable."
        ),
    ] = None,
    config: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE", help="Of scontrol show config, partition or reservation. Repeatable."
        ),
    ] = None,
    cluster_name: Annotated[
        str | None, Option(show_default="as in --config", help="Where sacctmgr lists several.")
    ] = None,
    gpus: options.GpusInPools = None,
    gpus_per_node: Annotated[int | None, Option(show_default="from the log")] = None,
    profiles: options.Profiles = options.PROFILES,
    as_json: options.AsJson = False,
) -> None:
    """Write a cluster file, from Slurm's own output or else from what the log shows."""
    from elastic.clusters import describe_cluster, write_cluster
    from elastic.clusters.describing import cluster_assumptions
    from elastic.clusters.eligibility import PoolEligibility
    from elastic.clusters.file import cluster_summary
    from elastic.clusters.log_rows import with_shard_sizes
    from elastic.common.diagnostics import sentences
    from elastic.report import terminal

    options.check_outputs(out=out)
    trace = source.read(profiles)
    spec = describe_cluster(
        trace,
        gpus=gpus,
        gpus_per_node=gpus_per_node,
        sinfo=sinfo,
        sacctmgr=sacctmgr or (),
        config=config,
        cluster_name=cluster_name,
        timezone=source.timezone,
    )
    trace = with_shard_sizes(trace, spec)
    eligibility = PoolEligibility.of(trace, spec)
    warnings = [*trace.warnings, *spec.notes, *sentences(eligibility.warnings(spec))]
    terminal.warn_about_log(warnings, eligibility.skipped_by_reason(trace), len(trace))
    if out:
        with options.saving(out) as stream:
            write_cluster(spec, stream)
    if as_json:
        terminal.print_json(cluster_summary(spec) | {"warnings": warnings})
    elif out:
        terminal.say(*sentences(cluster_assumptions(spec, names_users=True)))
    else:
        write_cluster(spec, sys.stdout)
