"""`elastic plan`: which configurations to measure next."""

from pathlib import Path
from typing import Annotated

from typer import Option

from elastic.commands import options


def plan(
    candidates: Annotated[Path, Option(metavar="FILE", help="A CSV of gpus, nodes, local_batch.")],
    have: Annotated[Path | None, Option(metavar="FILE", help="The measurements so far.")] = None,
    count: Annotated[int, Option(help="How many points to pick.")] = 12,
    as_json: options.AsJson = False,
) -> None:
    """Pick the configurations that are most worth measuring next."""
    from elastic import fit
    from elastic.profiles import read_configurations, read_measurements
    from elastic.report import terminal
    from elastic.report.grid import Grid

    points = read_measurements(have).points if have else ()
    picks = fit.plan(zip(*read_configurations(candidates), strict=True), count, points)
    if len(picks) < count:
        terminal.warn(f"Only {len(picks)} of the candidates are still unmeasured.")
    if as_json:
        terminal.print_json([pick._asdict() for pick in picks])
    else:
        rows = [list(map(str, pick)) for pick in picks]
        terminal.print_table(Grid(fit.Configuration._fields, rows))
