"""Options that several commands share, and the readers of their values."""

import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from typer import CallbackParam, Context, Option

from elastic.errors import InputError

T = TypeVar("T")

PROFILES = Path("profiles")
_MULTIPLES = {"k": "e3", "m": "e6", "b": "e9", "t": "e12"}


def seconds(option: str, text: str) -> float:
    with suppress(ValueError):
        return float(text)
    from elastic.tables.times import spelled_s

    if (time_s := spelled_s(text + "s" * (not text.strip()[-1:].isalpha()))) is None:
        raise InputError(f"{option} {text} is not a time. Write it as 3600, 90m, 12h or 2d.")
    return time_s


def time_option(help: str, **more: Any) -> Any:
    """For a `float` of seconds, which the user may also write with a unit."""

    def read(parameter: CallbackParam, text: str | None) -> float | None:
        return None if text is None else seconds(parameter.opts[0], text)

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
HOLDS = "Hold each job until its Eligible time, until the log shows it could run, or not at all."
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
    """As a shell would take it again."""
    return shlex.join(["elastic", *context.obj])


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def counts(option: str, text: str | None) -> list[int] | None:
    return None if text is None else _listed(option, text, int, "whole numbers. Write it as 1,2,4")


def numbers(option: str, text: str) -> list[float]:
    return _listed(option, text, float, "numbers. Write it as 1,0.5")


def _listed(option: str, text: str, read: Callable[[str], T], like: str) -> list[T]:
    try:
        return [read(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"{option} {text} is not a list of {like}.") from None


def field_names(text: str | None) -> list[str] | None:
    """As sacct's --format takes them, where each may have a width: JobName%30."""
    return [re.sub(r"%-?\d+$", "", name) for name in text.split(",")] if text else None


def amount(option: str, text: str) -> float:
    exponent = _MULTIPLES.get(text[-1:].lower())
    try:
        return float(text[:-1] + exponent if exponent else text)
    except ValueError:
        raise InputError(f"{option} {text} is not a count. Write 25600000 or 25.6M.") from None


def pairs(option: str, values: list[str] | None, like: str, bare: str = "") -> dict[str, str]:
    """Repeats of `--option KEY=VALUE`, or a list of them. A value with no key gets `bare`."""
    found = {}
    for value in values or ():
        for pair in re.split(r",(?=[^,]+=)", value):
            key, _, meaning = (part.strip() for part in pair.rpartition("="))
            if not ((key or bare) and meaning):
                raise InputError(f"{option} {pair} is not a pair. Write it as {like}.")
            found[key or bare] = meaning
    return found


def number(option: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{option}{text} is not a number. Write it as 1.8.") from None


def prices(values: list[str] | None, like: str) -> dict[str, float]:
    """A price with no name is under `*`."""
    given = pairs("--price", values, like, bare="*").items()
    return {name: number(f"--price {name}=".removesuffix("*="), text) for name, text in given}


def check_outputs(*sources: Path, **outputs: Path | None) -> None:
    """Refuse, before any work, a path that would fail or would destroy another file of the run.

    Each input is checked against these as it is opened, and so is all the code loaded by now.
    Naming the `sources` only makes their refusal come sooner.
    """
    from elastic.files import will_read
    from elastic.run_files import claim_output

    for name, path in outputs.items():
        if path is not None:
            claim_output(f"--{name.replace('_', '-')} {path}", path)
    for source in sources:
        will_read(source)


def load_policies(*policies: str | None) -> None:
    """Import the user's own, so that `check_outputs` knows their files."""
    from elastic.sched.policies import PolicyChoice

    for policy in policies:
        if policy and ":" in policy:
            PolicyChoice.of(policy)
