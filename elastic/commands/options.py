"""Options that several commands share: their declarations, their parsers and their outputs."""

import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TextIO, TypeVar

from typer import Argument, CallbackParam, Context, Option

from elastic.common.errors import InputError
from elastic.common.files import atomic_writer, claim_output, will_read

if TYPE_CHECKING:
    from elastic.common.sweep import Execution

T = TypeVar("T")

PROFILES = Path("profiles")
_EXPONENT_BY_SUFFIX = {"k": "e3", "m": "e6", "b": "e9", "t": "e12"}


def parse_seconds(option: str, text: str) -> float:
    """Parse a time such as `3600`, `90m` or `1h30`. A last number with no unit is seconds."""
    with suppress(ValueError):
        return float(text)
    from elastic.common.tables.cells import parse_duration_s

    has_unit = text.strip()[-1:].isalpha()
    if (time_s := parse_duration_s(text if has_unit else f"{text}s")) is None:
        raise InputError(f"{option} {text} is not a time. Write it as 3600, 90m, 12h or 2d.")
    return time_s


def time_option(help: str, **more: Any) -> Any:
    """Declare an option that is a `float` of seconds, which the user may also write with a unit."""

    def read(parameter: CallbackParam, text: str | None) -> float | None:
        return None if text is None else parse_seconds(parameter.opts[0], text)

    return Option(metavar="TIME", parser=str, callback=read, help=help, **more)


EpochSamples = Annotated[
    str | None, Option(metavar="COUNT", show_default="as measured", help="An epoch's samples.")
]
TokensPerSample = Annotated[
    float | None, Option(show_default="as measured", help="A sample's tokens, without padding.")
]
LoraTargets = Annotated[
    Literal["attention", "all"], Option(help="The linear layers that get adapters.")
]
Profiles = Annotated[Path, Option(metavar="DIR", help="The folder of measurements and profiles.")]
ProfileName = Annotated[str, Argument(metavar="NAME", help="Your own profile, or a bundled one.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else.")]
Report = Annotated[
    Path | None, Option(metavar="FILE", help="Write a page of charts, as one HTML file.")
]
UserNames = Annotated[
    bool, Option("--user-names", help="Name users on the page, where letters stand for them.")
]
Currency = Annotated[str, Option(metavar="CODE", help="That of prices and costs, as EUR.")]
Columns = Annotated[
    str | None, Option(metavar="A,B,C", help="The fields of a file with no header, in order.")
]
GpusInPools = Annotated[
    int | None, Option(show_default="the most that were in use", help="In all the pools.")
]
GpusPerNode = Annotated[int | None, Option(show_default="from the log, or 8")]
Interval = Annotated[float, time_option(help="Between a policy's rounds; 0 is at every event.")]
ClusterFile = Annotated[
    Path | None,
    Option(metavar="FILE", help="Pools, limits and outages, as `elastic cluster` writes them."),
]
HOLDS_HELP = (
    "Hold each job until its Eligible time, until the log shows it could run, or not at all."
)
Holds = Annotated[Literal["logged", "inferred", "none"], Option(help=HOLDS_HELP)]
ElasticAccounts = Annotated[
    list[str] | None, Option(metavar="A,B", help="Only these accounts' jobs may be elastic.")
]
ElasticJobs = Annotated[
    Literal["likely", "all"],
    Option(help="Which could be elastic: by the log's states, names and lengths, or all."),
]
Pausable = Annotated[
    bool, Option("--pausable", help="Let jobs that are not elastic be paused and moved.")
]
Admission = Annotated[
    Literal["queue", "drop"], Option(help="What becomes of a job that cannot start at once.")
]
NodeTimeout = Annotated[float, time_option(help="A node that is silent for so long is lost.")]
Workers = Annotated[int | None, Option(show_default="all cores", help="Processes to run at once.")]
Dask = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers instead.")
]
Journal = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        show_default="your cache folder, until the sweep ends",
        help="Keep finished runs here, and reuse them.",
    ),
]
_FORMS = "As 8, lognormal:median=8,sigma=1, uniform:low=1,high=9 or choice:values=1/2/4."
SpecFile = Annotated[Path | None, Option(metavar="FILE", help="A workload's parameters, as TOML.")]
JobsPerHour = Annotated[float | None, Option(help="The mean rate of arrivals.")]
Size = Annotated[str | None, Option(metavar="DISTRIBUTION", help=f"Of a job's workers. {_FORMS}")]
Duration = Annotated[str | None, Option(metavar="DISTRIBUTION", help="Of its seconds, likewise.")]


def spec_changes(
    hours: float | None,
    pattern: str | None,
    jobs_per_hour: float | None,
    size: str | None,
    duration: str | None,
) -> dict[str, Any]:
    """The options that describe a generated workload, in the form that `Spec.changed` takes."""
    arrivals = {"pattern": pattern, "jobs_per_hour": jobs_per_hour}
    return {"hours": hours, "arrivals": arrivals, "size": size, "duration": duration}


@contextmanager
def execution(workers: int | None, dask: str | None, journal: Path | None) -> Iterator["Execution"]:
    """The `Execution` that a command's options describe, with a progress bar while it is open.

    Without a `journal`, finished runs are kept in the user's cache only until the sweep ends.
    """
    from platformdirs import user_cache_path

    from elastic.common.sweep import Execution
    from elastic.report import terminal

    with terminal.progress_bar("Runs") as on_progress:
        yield Execution(
            workers=workers,
            dask=dask,
            journal=journal or user_cache_path("elastic") / "runs",
            keeps_journal=journal is not None,
            on_progress=on_progress,
            on_notice=terminal.tell,
        )


def command_line(context: Context) -> str:
    """The command that is running, quoted so that it can be pasted into a shell."""
    return shlex.join(["elastic", *context.obj])


def save_report(
    context: Context, path: Path | None, writer: str, *results: Any, **options: Any
) -> None:
    """Write the page that `--report` asks for, if it does, with a function of `report.html`.

    The function is given by name, since that package is slow to import and seldom needed.
    """
    if path:
        from elastic.report import html, terminal

        getattr(html, writer)(*results, path, command=command_line(context), **options)
        terminal.tell(f"Saved {path}")


@contextmanager
def saving(path: Path) -> Iterator[TextIO]:
    """Yield a stream to write a file through, and tell the user once that file is whole."""
    from elastic.report import terminal

    with atomic_writer(path) as stream:
        yield stream
    terminal.tell(f"Saved {path}")


def parse_names(text: str) -> list[str]:
    """Split a comma-separated list, and drop the empty items."""
    return [name.strip() for name in text.split(",") if name.strip()]


def parse_counts(option: str, text: str | None) -> list[int] | None:
    """Parse a comma-separated list of whole numbers, if the option was given."""
    if text is None:
        return None
    return _parse_list(option, text, int, "whole numbers. Write it as 1,2,4")


def parse_numbers(option: str, text: str) -> list[float]:
    """Parse a comma-separated list of numbers."""
    return _parse_list(option, text, float, "numbers. Write it as 1,0.5")


def _parse_list(option: str, text: str, parse: Callable[[str], T], expected: str) -> list[T]:
    try:
        return [parse(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"{option} {text} is not a list of {expected}.") from None


def field_names(text: str | None) -> list[str] | None:
    """Split a list of fields as sacct's --format takes it, dropping widths as in JobName%30."""
    return [re.sub(r"%-?\d+$", "", name) for name in text.split(",")] if text else None


def parse_amount(option: str, text: str) -> float:
    """Parse a count that may end in K, M, B or T, such as `25.6M`."""
    exponent = _EXPONENT_BY_SUFFIX.get(text[-1:].lower())
    try:
        return float(text[:-1] + exponent if exponent else text)
    except ValueError:
        raise InputError(f"{option} {text} is not a count. Write 25600000 or 25.6M.") from None


def parse_optional_amount(option: str, text: str | None) -> float | None:
    """As `parse_amount`, for an option that may be absent."""
    return None if text is None else parse_amount(option, text)


def parse_share(option: str, text: str | None) -> float | None:
    """Parse a share that is written as `10%` or as `0.1`."""
    if text is None:
        return None
    number = text.strip().removesuffix("%")
    try:
        return float(number) / (1 if number == text.strip() else 100)
    except ValueError:
        raise InputError(f"{option} {text} is not a share. Write it as 10% or 0.1.") from None


def parse_pairs(option: str, values: list[str] | None, like: str, bare: str = "") -> dict[str, str]:
    """Parse the repeats of `--option KEY=VALUE`, each of which may be a comma-separated list.

    `like` is the example that an error shows. A value with no key gets the key `bare`, if given.
    """
    found = {}
    for text in values or ():
        for pair in re.split(r",(?=[^,]+=)", text):
            key, _, value = (part.strip() for part in pair.rpartition("="))
            if not ((key or bare) and value):
                raise InputError(f"{option} {pair} is not a pair. Write it as {like}.")
            found[key or bare] = value
    return found


def parse_number(option: str, text: str) -> float:
    """Parse one number. `option` is all that the user typed before it, such as `--price a100=`."""
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{option}{text} is not a number. Write it as 1.8.") from None


def parse_prices(values: list[str] | None, like: str) -> dict[str, float]:
    """Parse the repeats of `--price NAME=PRICE`. A price with no name gets the key `*`."""
    given = parse_pairs("--price", values, like, bare="*").items()
    return {name: parse_number(f"--price {name}=".removesuffix("*="), text) for name, text in given}


def check_outputs(*sources: Path, **outputs: Path | None) -> None:
    """Refuse, before any work, a path that would fail or would destroy another file of the run.

    `outputs` are keyed by their flags' names. Each input is checked against them as it is opened,
    so naming the `sources` only makes their refusal come sooner.
    """
    for name, path in outputs.items():
        if path is not None:
            claim_output(f"--{name.replace('_', '-')} {path}", path)
    for source in sources:
        will_read(source)


def load_policies(*policies: str | None) -> None:
    """Import those policies that are the user's own, so that a fault in one is refused early."""
    from elastic.sched.policies import PolicyChoice

    for policy in policies:
        if policy and ":" in policy:
            PolicyChoice.of(policy)
