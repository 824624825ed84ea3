"""Options that several commands share, and the parsers of their values."""

import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from typer import CallbackParam, Context, Option

from elastic.common.errors import InputError
from elastic.common.files import claim_output, will_read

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


Profiles = Annotated[Path, Option(metavar="DIR", help="The folder of measurements and profiles.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else.")]
Report = Annotated[
    Path | None, Option(metavar="FILE", help="Write a page of charts, as one HTML file.")
]
UserNames = Annotated[
    bool, Option("--user-names", help="Name users on the page, where letters stand for them.")
]
Columns = Annotated[
    str | None, Option(metavar="A,B,C", help="The fields of a file with no header, in order.")
]
GpusPerNode = Annotated[int, Option(help="The last node may have fewer.")]
Interval = Annotated[float, time_option(help="Between a policy's rounds; 0 is at every event.")]
ClusterFile = Annotated[
    Path | None,
    Option(metavar="FILE", help="Pools, limits and outages, as `elastic cluster` writes them."),
]
HOLDS_HELP = (
    "Hold each job until its Eligible time, until the log shows it could run, or not at all."
)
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


def parse_names(text: str) -> list[str]:
    """Split a comma-separated list, and drop the empty items."""
    return [name.strip() for name in text.split(",") if name.strip()]


def parse_counts(option: str, text: str | None) -> list[int] | None:
    """Parse a comma-separated list of whole numbers, if the option was given."""
    return (
        None if text is None else _parse_list(option, text, int, "whole numbers. Write it as 1,2,4")
    )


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
