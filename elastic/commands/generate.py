import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from elastic.commands import options


def generate(
    gpus: Annotated[int, Option(help="The cluster that the arrivals are scaled to.")] = 40,
    arrivals: Annotated[
        Literal["low", "high", "bursty"],
        Option(help="Work for half the cluster, for one and a half, or each in turn."),
    ] = "bursty",
    mix: Annotated[
        Literal["t4", "torchvision"],
        Option(help="Profiles from public T4 timings, or from torchvision models on CPU."),
    ] = "t4",
    hours: Annotated[float, Option(help="How long jobs keep arriving.")] = 2.0,
    seed: Annotated[int, Option(help="The same seed gives the same workload.")] = 0,
    out: Annotated[
        Path | None, Option(metavar="FILE", show_default="standard output", help="The trace.")
    ] = None,
    profiles: options.Profiles = options.PROFILES,
) -> None:
    """Make a trace of compute-bound, balanced, communication-bound and non-elastic jobs."""
    from elastic import traces
    from elastic.files import atomic_writer
    from elastic.profiles import ProfileStore
    from elastic.report import terminal
    from elastic.traces.mixes import communication_ratio, describe, job_classes
    from elastic.traces.trace import job_count

    trace = traces.generate(
        gpus=gpus, arrivals=arrivals, mix=mix, hours=hours, seed=seed, profiles=profiles
    )
    with atomic_writer(out) if out else nullcontext(sys.stdout) as stream:
        traces.write_trace(trace, stream)
    terminal.tell(f"Generated {job_count(len(trace))} for {gpus:,} GPUs, from these classes:")
    classes = job_classes(mix, ProfileStore(profiles))
    for kind in classes:
        terminal.tell(f"- {describe(kind)}")
    ratios = [communication_ratio(kind.profile) for kind in classes if kind.is_elastic]
    if ratios != sorted(ratios):
        terminal.warn("The measured ratios do not bear out the order of the classes' names.")
