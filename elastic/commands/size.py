"""`elastic size`, and the parsers of its options, most of which may name their resource."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from typer import Argument, Context, Option

from elastic.commands import options
from elastic.common.errors import InputError

T = TypeVar("T")


def _per_resource(metavar: str, help: str, *flags: str, default: str | bool = False) -> object:
    """Declare a repeatable option whose value may be preceded by `RESOURCE=`."""
    return Option(*flags, metavar=f"[RESOURCE=]{metavar}", help=help, show_default=default)


def size(
    context: Context,
    logs: Annotated[
        list[Path],
        Argument(
            metavar="LOG...",
            help="CSV, Nextflow traces, sacct output or folders of Snakemake benchmarks, the "
            "oldest first. - is standard input.",
        ),
    ],
    resource: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            show_default="all that the log measures",
            help="memory, cores, disk or gpu_memory. Repeatable.",
        ),
    ] = None,
    mode: Annotated[
        Literal["waste", "throughput", "fixed"] | None,
        Option(
            show_default="the least waste on new tasks",
            help="Tovar et al.'s formula, with no headroom of its own.",
        ),
    ] = None,
    resolution: Annotated[
        list[str] | None, _per_resource("SIZE", "Ask only for multiples of this, as 256 or 1G.")
    ] = None,
    time_resolution: Annotated[
        float | None, options.time_option("With --mode, round durations up.", show_default="1")
    ] = None,
    headroom: Annotated[
        list[str] | None,
        _per_resource("SHARE", "Add this to every peak, as 10%.", default="by the tasks' spread"),
    ] = None,
    maximum: Annotated[
        list[str] | None, _per_resource("SIZE", "A node's size, and so the last try's.", "--max")
    ] = None,
    sizes: Annotated[
        list[str] | None,
        _per_resource(
            "A,B,C", "The allowed sizes. Each may have a GPU type in front: 1g.10gb:9728M."
        ),
    ] = None,
    max_retry_rate: Annotated[
        str | None, Option(metavar="SHARE", help="Of tasks, the most to retry, as 2%.")
    ] = None,
    ladder: Annotated[
        bool | None,
        Option(
            show_default="only with --max",
            help="Use more than two tries, where held-out tasks favour it.",
        ),
    ] = None,
    last: Annotated[
        int | None, Option(metavar="N", help="Learn from each category's latest tasks alone.")
    ] = None,
    column: Annotated[
        list[str] | None,
        Option(metavar="OURS=THEIRS", help="The log's name for a column, as category=User."),
    ] = None,
    columns: options.Columns = None,
    category_pattern: Annotated[
        str | None,
        Option(metavar="REGEX", help="The part of a name, or a benchmark's path, to group by."),
    ] = None,
    kill_codes: Annotated[
        str | None,
        Option(metavar="A,B", help="Exit codes that mean a kill for memory, beside 137."),
    ] = None,
    emit: Annotated[
        Literal["nextflow", "snakemake", "slurm"] | None,
        Option(help="Print the settings, with their retry rule."),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Write the settings of --emit here instead.")
    ] = None,
    seed: Annotated[int, Option(help="For choosing the tasks to hold out.")] = 0,
    report: options.Report = None,
    as_json: options.AsJson = False,
) -> None:
    """Recommend the memory, cores, disk and GPU memory that tasks should ask for."""
    from elastic import sizing
    from elastic.report import terminal
    from elastic.report.sizing import print_sizing

    if out and not emit:
        raise InputError("--out is where --emit writes. Add --emit nextflow, snakemake or slurm.")
    if emit and as_json and not out:
        raise InputError("--emit and --json both print. Send the settings to a file with --out.")
    options.check_outputs(*logs, out=out, report=report)
    # Options are parsed first, so that a typing error does not wait for a long log to be read.
    allowed_sizes, gpu_types = _allowed_sizes(sizes)
    resolutions = _parsed("--resolution", resolution, _size)
    headrooms = _parsed("--headroom", headroom, _share)
    maximums = _parsed("--max", maximum, _size)
    retry_rate = None if max_retry_rate is None else _share("--max-retry-rate", max_retry_rate)
    usage = sizing.read_usage(
        *logs,
        column=options.parse_pairs("--column", column, "OURS=THEIRS"),
        columns=options.field_names(columns),
        category_pattern=category_pattern,
        kill_codes=options.parse_counts("--kill-codes", kill_codes) or (),
    )
    with terminal.progress_bar("Sizing") as on_progress:
        result = sizing.size(
            usage,
            options.parse_names(",".join(resource)) if resource else None,
            mode=mode,
            resolution=resolutions,
            time_resolution_s=time_resolution,
            headroom=headrooms,
            maximum=maximums,
            sizes=allowed_sizes,
            max_retry_rate=retry_rate,
            ladder=ladder,
            last=last,
            seed=seed,
            on_progress=on_progress,
        )
    settings = sizing.settings_for(result, emit, gpu_types=gpu_types) if emit else None
    terminal.warn(*result.warnings)
    if settings:
        terminal.warn(*settings.warnings)
    if category_pattern and emit in ("nextflow", "snakemake"):
        terminal.warn(f"The settings apply only where a category is a name that {emit} knows.")
    if as_json or (emit and not out):
        terminal.tell(*result.assumptions, label="assumed")
    options.save_report(context, report, "write_sizing_report", result)
    if settings and out:
        with options.saving(out) as stream:
            stream.write(settings.text)
    if as_json:
        terminal.print_json(result.summary())
    elif settings and not out:
        print(settings.text, end="")
    else:
        print_sizing(result)


def _parsed(option: str, values: list[str] | None, parse: Callable[[str, str], T]) -> dict[str, T]:
    """Parse the repeats of `--option [RESOURCE=]VALUE`. A value alone gets the key `*`."""
    given = options.parse_pairs(option, values, "VALUE or RESOURCE=VALUE", bare="*")
    for resource, text in given.items():
        if resource.lower() == "cores" and re.search("[a-z]", text, re.I):
            raise InputError(f"{option} {resource}={text}: cores have no unit. Write cores=16.")
    return {resource: parse(option, text) for resource, text in given.items()}


def _allowed_sizes(values: list[str] | None) -> tuple[dict[str, list[float]], dict[float, str]]:
    """Parse `--sizes` into each resource's sizes, and the GPU type of each size that has one."""
    given = options.parse_pairs("--sizes", values, "A,B,C or RESOURCE=A,B,C", bare="*")
    pairs = []
    for resource, text in given.items():
        has_types = ":" in text
        if has_types and resource != "*" and not resource.lower().startswith("gpu"):
            raise InputError(f"--sizes {resource}={text}: only gpu_memory has types. Drop them.")
        pairs.append(f"{'gpu_memory' if has_types else resource}={text}")
    typed = _parsed("--sizes", pairs, _typed_sizes)
    sizes = {resource: [size_mb for size_mb, _ in listed] for resource, listed in typed.items()}
    return sizes, {size_mb: kind for size_mb, kind in typed.get("gpu_memory", []) if kind}


def _typed_sizes(option: str, text: str) -> list[tuple[float, str]]:
    """Parse a list such as `a100:40G,80G` into sizes, each with its GPU type or an empty string."""
    sizes = []
    for part in options.parse_names(text):
        kind, _, amount = part.rpartition(":")
        if re.fullmatch(r"\d+g\.\d+gb.*", amount, re.I):
            raise InputError(
                f"{option} {part}: a slice holds less than its name says. Add what "
                "`nvidia-smi mig -lgip` shows for it, as in 1g.10gb:9.5G."
            )
        if not re.fullmatch(r"[\w.+-]*", kind):
            raise InputError(f"{option} {part}: {kind} is not a type of GPU. Write a100:40G.")
        sizes.append((_size(option, amount), kind))
    return sizes


def _size(option: str, text: str) -> float:
    """Parse a size such as `512` or `4G`, into MB if it has a unit."""
    from elastic.common.tables.cells import split_unit

    number, unit_mb = split_unit(text)
    try:
        return float(number) * (unit_mb or 1)
    except ValueError:
        fix = "Write MB as 512, or 512M or 4G."
        raise InputError(f"{option} {text} is not a size. {fix}") from None


def _share(option: str, text: str) -> float:
    """Parse a share that is written as `10%` or `0.1`."""
    try:
        value = float(text.strip().removesuffix("%"))
    except ValueError:
        raise InputError(f"{option} {text} is not a share. Write it as 10% or 0.1.") from None
    if "%" not in text and value >= 1:
        raise InputError(f"{option} {text} could be a percentage or a factor. Write it with a %.")
    return value / 100 if "%" in text else value
