from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Context, Option

from elastic.commands import options, size_options
from elastic.common.errors import InputError


def _each(metavar: str, help: str, default: str | bool = False) -> object:
    return Option(metavar=f"[RESOURCE=]{metavar}", help=help, show_default=default)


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
        list[str] | None, _each("SIZE", "Ask only for multiples of this, as 256 or 1G.")
    ] = None,
    time_resolution: Annotated[
        str | None,
        Option(metavar="TIME", show_default="1", help="With --mode, round durations up."),
    ] = None,
    headroom: Annotated[
        list[str] | None, _each("SHARE", "Add this to every peak, as 10%.", "by the tasks' spread")
    ] = None,
    maximum: Annotated[
        list[str] | None,
        Option("--max", metavar="[RESOURCE=]SIZE", help="A node's size, and so the last try's."),
    ] = None,
    sizes: Annotated[
        list[str] | None,
        _each("A,B,C", "The allowed sizes. Each may have a GPU type in front: 1g.10gb:9728M."),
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
    from elastic.common.files import atomic_writer
    from elastic.report import terminal
    from elastic.report.sizing import print_sizing

    if out and not emit:
        raise InputError("--out is where --emit writes. Add --emit nextflow, snakemake or slurm.")
    if emit and as_json and not out:
        raise InputError("--emit and --json both print. Send the settings to a file with --out.")
    options.check_outputs(*logs, out=out, report=report)
    allowed, gpu_types = size_options.allowed_sizes(sizes)
    wishes = size_options.read(resolution, time_resolution, headroom, maximum, max_retry_rate)
    usage = sizing.read_usage(
        *logs,
        column=options.pairs("--column", column, "OURS=THEIRS"),
        columns=options.field_names(columns),
        category_pattern=category_pattern,
        kill_codes=options.counts("--kill-codes", kill_codes) or (),
    )
    with terminal.progress_bar("Sizing") as on_progress:
        found = sizing.size(
            usage,
            options.names(",".join(resource)) if resource else None,
            mode=mode,
            sizes=allowed,
            ladder=ladder,
            last=last,
            seed=seed,
            on_progress=on_progress,
            **wishes,
        )
    settings = sizing.settings_for(found, emit, gpu_types=gpu_types) if emit else None
    for warning in (*found.warnings, *(settings.warnings if settings else ())):
        terminal.warn(warning)
    if category_pattern and emit in ("nextflow", "snakemake"):
        terminal.warn(f"The settings apply only where a category is a name that {emit} knows.")
    if as_json or (emit and not out):
        for assumption in found.assumptions:
            terminal.tell(assumption, "assumed")
    if report:
        from elastic.report.html import write_sizing_report

        write_sizing_report(found, report, command=options.command_line(context))
        terminal.tell(f"Saved {report}")
    if settings and out:
        with atomic_writer(out) as stream:
            stream.write(settings.text)
        terminal.tell(f"Saved {out}")
    if as_json:
        terminal.print_json(found.summary())
    elif settings and not out:
        print(settings.text, end="")
    else:
        print_sizing(found)
