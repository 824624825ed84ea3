"""Lengths of time in their usual spellings. What could mean two things is refused."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from elastic.common.tables.cells import CellError, Floats, Parser

_UNIT_NAMES = {
    1e-9: "ns nanoseconds",
    1e-6: "us µs μs microseconds",
    1e-3: "ms millis milliseconds",
    1.0: "s sec secs second seconds",
    60.0: "min m mins minute minutes",
    3600.0: "h hr hrs hour hours",
    86_400.0: "d day days",
}
UNIT_S = {name: unit_s for unit_s, names in _UNIT_NAMES.items() for name in names.split()}
# Slurm's `1-02:03:04`, Python's `1 day, 2:03:04`, and either without its days.
_CLOCK = re.compile(r"(?:(\d+)(?:-| days?,? ))?(\d+):([0-5]\d)(?::([0-5]\d))?([.,]\d+)?")
_AMOUNT = re.compile(r"((?:\d*\.)?\d+(?:e[+-]?\d+)?) *([^\W\d]+) *")


def spelled_s(text: str) -> float | None:
    """The seconds in `90m` or `1h 2m 3.5s`, or None if the text is not of that kind."""
    text, total_s, at = text.strip().lower(), 0.0, 0
    while (part := _AMOUNT.match(text, at)) and part[2] in UNIT_S:
        total_s, at = total_s + float(part[1]) * UNIT_S[part[2]], part.end()
    return total_s if 0 < at == len(text) else None


def parse_durations_s(unit_s: float | None, parse_numbers: Parser, cells: Sequence[str]) -> Floats:
    with suppress(CellError):
        return scaled(parse_numbers(cells), unit_s)
    spelled = np.array([_duration_s(row, cell, unit_s) for row, cell in enumerate(cells)], float)
    bare = [cell if np.isnan(time_s) else "" for cell, time_s in zip(cells, spelled, strict=True)]
    return np.where(np.isnan(spelled), scaled(parse_numbers(bare), unit_s), spelled)


def scaled(values: Floats, unit_s: float | None) -> Floats:
    """In seconds. A thousandth is not exact in binary, so small units divide."""
    with np.errstate(over="ignore"):
        return values / round(1 / unit_s) if unit_s and unit_s < 1 else values * (unit_s or 1)


def _duration_s(row: int, cell: str, unit_s: float | None) -> float | None:
    if not (clock := _CLOCK.fullmatch(cell.strip())):
        return spelled_s(cell)
    days, first, second, third, fraction = clock.groups("")
    rest_s = 86_400 * float(days or 0) + float(fraction.replace(",", ".") or 0)
    if third:
        return rest_s + 3600 * float(first) + 60 * float(second) + float(third)
    unit_s = 1.0 if fraction else 60.0 if days else unit_s
    if unit_s not in (1, 60):
        raise CellError(row, "could be hours and minutes, or minutes and seconds. Write 1:30:00.")
    return rest_s + (60 * float(first) + float(second)) * (unit_s or 1)
