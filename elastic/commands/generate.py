"""`elastic generate`, which makes a trace."""

import sys
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from elastic.commands import options
from elastic.commands.log_options import LogSource, reads_a_log
from elastic.common.errors import InputError
from elastic.common.formatting import counted

if TYPE_CHECKING:
    from elastic.traces import Spec, Trace

Like = Annotated[Path | None, Option("--like", metavar="LOG", help="Fit the workload to this log.")]


@reads_a_log(Like)
def generate(
    source: LogSource | None,
    gpus: Annotated[
        int | None, Option(show_default="40", help="The cluster that the arrivals are scaled to.")
    ] = None,
    arrivals: Annotated[
        Literal["low", "high", "bursty", "poisson", "daily", "periodic"] | None,
        Option(
            show_default="bursty",
            help="low and high bring work for half the cluster and for one and a half, and bursty "
            "each in turn. With --spec, --like or a rate, size or duration, it is the pattern.",
        ),
    ] = None,
    mix: Annotated[
        Literal["t4", "torchvision"] | None,
        Option(show_default="t4", help="Profiles from public T4 timings, or from CPU ones."),
    ] = None,
    hours: Annotated[
        float | None, Option(show_default="2, or the log's", help="How long jobs keep arriving.")
    ] = None,
    spec: options.SpecFile = None,
    jobs_per_hour: options.JobsPerHour = None,
    size: options.Size = None,
    duration: options.Duration = None,
    seed: Annotated[int, Option(help="The same seed gives the same workload.")] = 0,
    out: Annotated[
        Path | None, Option(metavar="FILE", show_default="standard output", help="The trace.")
    ] = None,
    spec_out: Annotated[
        Path | None, Option(metavar="FILE", help="Write the parameters, for --spec.")
    ] = None,
    profiles: options.Profiles = options.PROFILES,
    as_json: options.AsJson = False,
) -> None:
    """Make a trace: of four classes of training job, from parameters, or like a real log."""
    from elastic import traces
    from elastic.common.files import atomic_writer
    from elastic.report import terminal

    options.check_outputs(out=out, spec_out=spec_out)
    summary: dict[str, Any] = {}
    parameters = (source, spec, jobs_per_hour, size, duration, spec_out)
    if any(one is not None for one in parameters) or arrivals in ("poisson", "daily", "periodic"):
        if gpus or mix or arrivals in ("low", "high") or (source and spec):
            raise InputError(
                "--gpus, --mix and --arrivals low or high are for the four classes of training "
                "job, --spec and its options for parameters, and --like for a log. Choose one."
            )
        base = traces.Spec.load(spec) if spec else traces.Spec()
        if source:
            base, summary = _fit_to_log(source, profiles, seed, print_scores=not as_json)
        chosen = base.changed(options.spec_changes(hours, arrivals, jobs_per_hour, size, duration))
        trace, summary["spec"] = chosen.trace(seed), chosen.model_dump(mode="json")
        if spec_out:
            chosen.save(spec_out)
    else:
        given = {"gpus": gpus, "arrivals": arrivals, "mix": mix, "hours": hours}
        given = {name: value for name, value in given.items() if value is not None}
        trace = _generate_from_classes(given, seed, profiles)
    if out or not as_json:
        with atomic_writer(out) if out else nullcontext(sys.stdout) as stream:
            traces.write_trace(trace, stream)
    if as_json:
        terminal.print_json({"jobs": len(trace), **summary})
    terminal.tell(f"Generated {counted(len(trace), 'job')}.")


def _fit_to_log(
    source: LogSource, profiles: Path, seed: int, *, print_scores: bool
) -> tuple["Spec", dict[str, Any]]:
    """The parameters that fit a log, and the keys that `--json` gives about the fit."""
    from elastic.report import terminal
    from elastic.report.inspection import EXPLANATION, calibration_grid
    from elastic.traces import calibrate

    log = source.read_and_warn(profiles)
    calibration = calibrate(log, seed)
    if print_scores:
        terminal.print_table(calibration_grid(calibration), stderr=True)
        terminal.tell(EXPLANATION)
    scores = {split: asdict(score) for split, score in calibration.scores.items()}
    return calibration.spec, {"log_jobs": calibration.jobs, "scores": scores}


def _generate_from_classes(given: dict[str, Any], seed: int, profiles: Path) -> "Trace":
    """Generate the four classes of training job with the options `given`, and describe them."""
    from elastic import traces
    from elastic.profiles import ProfileStore
    from elastic.profiles.profile import profile_doubts
    from elastic.report import terminal
    from elastic.traces.generator import communication_ratio, describe, job_classes

    trace = traces.generate(**given, seed=seed, profiles=profiles)
    terminal.tell("The jobs are of these classes:")
    classes = job_classes(given.get("mix", "t4"), ProfileStore(profiles))
    for job_class in classes:
        terminal.tell(f"- {describe(job_class)}")
    terminal.warn(*profile_doubts(job_class.profile for job_class in classes))
    ratios = [communication_ratio(one.profile) for one in classes if one.is_elastic]
    if ratios != sorted(ratios):
        terminal.warn("The measured ratios do not bear out the order of the classes' names.")
    return trace
