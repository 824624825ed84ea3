"""The options of every command that reads a job log."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from typer import Argument, Option

from elastic.commands import options
from elastic.common.errors import InputError

if TYPE_CHECKING:
    from elastic.traces import Trace

Command: TypeAlias = Callable[..., None]


@dataclass(frozen=True)
class LogSource:
    """A job log and the options that describe it, as they were typed. Each field is a flag."""

    log: Annotated[
        Path,
        Argument(
            metavar="LOG",
            help="From sacct or PBS, or CSV, SWF or Philly's JSON. - is standard input.",
        ),
    ]
    column: Annotated[
        list[str] | None,
        Option(
            metavar="OURS=THEIRS", help="The log's name for a column, as gpus=NCPUS. Repeatable."
        ),
    ] = None
    columns: options.Columns = None
    time_unit: Annotated[
        list[str] | None,
        Option(
            metavar="[COLUMN=]UNIT",
            help="ns, us, ms, s, min, h or d: of one column, or all whose heading names no unit.",
        ),
    ] = None
    date_format: Annotated[
        str | None, Option(metavar="FORMAT", help="How dates are spelled, as '%d/%m/%Y %H:%M'.")
    ] = None
    timezone: Annotated[
        str | None, Option(metavar="ZONE", help="Of dates that name none, as Europe/Berlin.")
    ] = None
    model: Annotated[
        list[str] | None,
        Option(metavar="NAME=PROFILE", help="The profile of a model; NAME may hold *. Repeatable."),
    ] = None
    samples: Annotated[
        list[str] | None,
        Option(metavar="[MODEL=]COUNT", help="A job's work, if the log gives none. Repeatable."),
    ] = None
    include_running: Annotated[
        bool,
        Option(
            "--include-running/--no-include-running",
            help="Count unfinished jobs as far as they got.",
        ),
    ] = True
    gaps: Annotated[
        str | None,
        Option(metavar="COLUMN", help="Holds the time since the job before, not a submit time."),
    ] = None
    gpu_tres: Annotated[
        list[str] | None,
        Option(metavar="ID[=TYPE]", help="The number of gres/gpu in Slurm's database. Repeatable."),
    ] = None

    def read(self, profiles: Path, other: Path | None = None) -> "Trace":
        """Read the log, or another like it. `profiles` holds those that `--model` names."""
        from elastic.profiles import ProfileStore
        from elastic.traces import LogOptions, read_trace

        store = ProfileStore(profiles)
        models = options.parse_pairs("--model", self.model, "NAME=PROFILE")
        for name, profile in models.items():
            if not store.find([profile]):
                problem = store.explain_missing(profile)
                raise InputError(f"--model {name}={profile}: {profile} {problem}")
        samples = options.parse_pairs("--samples", self.samples, "MODEL=COUNT", bare="*")
        log_options = LogOptions(
            column=options.parse_pairs("--column", self.column, "OURS=THEIRS"),
            columns=options.field_names(self.columns),
            time_unit=options.parse_pairs("--time-unit", self.time_unit, "COLUMN=UNIT", bare="*"),
            date_format=self.date_format,
            timezone=self.timezone,
            model=models,
            samples={
                name: options.parse_amount("--samples", count) for name, count in samples.items()
            },
            include_running=self.include_running,
            gaps=self.gaps,
            gpu_tres=dict(map(_parse_gpu_tres, self.gpu_tres or ())),
        )
        return read_trace(other or self.log, log_options)

    def read_and_warn(self, profiles: Path) -> "Trace":
        """Read the log, and print its warnings and assumptions, where no result will hold them."""
        from elastic.report import terminal

        log = self.read(profiles)
        notes = [*log.warnings, *log.assumptions]
        terminal.warn_about_log(notes, log.skipped_by_reason(), len(log))
        return log


def _parse_gpu_tres(given: str) -> tuple[int, str]:
    number, _, gpu_type = given.partition("=")
    if not re.fullmatch("[0-9]{1,9}", number.strip()):
        raise InputError(f"--gpu-tres {given} is not an id. Write it as 1001, or 1002=a100.")
    return int(number), gpu_type.strip()


def reads_a_log(option: Any = None) -> Callable[[Command], Command]:
    """Give a command the flags of `LogSource`, which it then gets as its parameter `source`.

    Args:
        option: The annotation of an option that names the log, if the log is not an argument. Where
            the user leaves that option out, `source` is None.
    """
    fields = dict(inspect.signature(LogSource).parameters)
    if option:
        fields["log"] = fields["log"].replace(annotation=option, default=None)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_source(**values: Any) -> None:
            source = LogSource(**{name: values.pop(name) for name in fields})
            command(source=source if source.log else None, **values)

        # Typer takes a command's flags from its signature.
        own = [p for p in inspect.signature(command).parameters.values() if p.name != "source"]
        log, *flags = fields.values()
        # As an argument, the log comes before any of the command's own.
        ordered = [*own, log, *flags] if option else [log, *own, *flags]
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in ordered]
        vars(with_source)["__signature__"] = inspect.Signature(parameters)
        with_source.__annotations__ = {p.name: p.annotation for p in parameters}
        return with_source

    return decorate
