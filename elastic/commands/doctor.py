from dataclasses import asdict
from typing import Annotated

from typer import Context, Exit

from elastic.commands import options
from elastic.common.defaults import NODE_TIMEOUT_S


def doctor(
    context: Context,
    timeout: Annotated[
        float, options.time_option(help="An all-reduce that takes so long has hung.")
    ] = 60.0,
    node_timeout: options.NodeTimeout = NODE_TIMEOUT_S,
    as_json: options.AsJson = False,
) -> None:
    """Check the GPUs, driver, NCCL, NVML and topology, and try an all-reduce."""
    from elastic import profiler
    from elastic.commands.slurm import relaunch_with_srun
    from elastic.report import terminal
    from elastic.report.measurements import print_checks

    relaunch_with_srun(context)
    checks = profiler.doctor(timeout_s=timeout, node_timeout_s=node_timeout)
    is_healthy = all(check.status != "problem" for check in checks)
    if checks and as_json:
        terminal.print_json({"healthy": is_healthy, "checks": list(map(asdict, checks))})
    elif checks:
        print_checks(checks)
    if not is_healthy:
        raise Exit(1)
