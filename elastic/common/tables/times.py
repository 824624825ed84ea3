"""Parsing lengths of time in their usual spellings. One that could mean two things is refused."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from elastic.common.tables.cells import CellError, Floats, Parser

_TIME_UNIT_NAMES = {
    1e-9: "ns nanoseconds",
    1e-6: "us µs μs microseconds",
    1e-3: "ms millis milliseconds",
    1.0: "s sec secs second seconds",
    60.0: "min m mins minute minutes",
    3600.0: "h hr hrs hour hours",
    86_400.0: "d day days",
}
UNIT_S = {name: unit_s for unit_s, names in _TIME_UNIT_NAMES.items() for name in names.split()}
"""The seconds in each unit of time, by its name."""
# Slurm's `1-02:03:04`, Python's `1 day, 2:03:04`, and either without its days.
_WITH_COLONS = re.compile(r"(?:(\d+)(?:-| days?,? ))?(\d+):([0-5]\d)(?::([0-5]\d))?([.,]\d+)?")
_WITH_TIME_UNIT = re.compile(r"((?:\d*\.)?\d+(?:e[+-]?\d+)?) *([^\W\d]+) *")


def spelled_s(text: str) -> float | None:
    """The seconds in a duration such as `90m` or `1h 2m 3.5s`, or None for any other text."""
    text = text.strip().lower()
    total_s, position = 0.0, 0
    while (part := _WITH_TIME_UNIT.match(text, position)) and part[2] in UNIT_S:
        total_s += float(part[1]) * UNIT_S[part[2]]
        position = part.end()
    return total_s if text and position == len(text) else None


def parse_durations_s(unit_s: float | None, parse_bare: Parser, cells: Sequence[str]) -> Floats:
    """The cells as seconds. A bare number is parsed by `parse_bare`, and is in `unit_s`."""
    with suppress(CellError):
        return to_seconds(parse_bare(cells), unit_s)
    stated_s = np.array([_duration_s(row, cell, unit_s) for row, cell in enumerate(cells)], float)
    bare = [cell if np.isnan(time_s) else "" for cell, time_s in zip(cells, stated_s, strict=True)]
    return np.where(np.isnan(stated_s), to_seconds(parse_bare(bare), unit_s), stated_s)


def to_seconds(values: Floats, unit_s: float | None) -> Floats:
    """Convert times from a unit of `unit_s` seconds. With None, they are seconds already."""
    if unit_s and unit_s < 1:
        return values / round(1 / unit_s)  # since a thousandth is not exact in binary
    return values * (unit_s or 1)


def _duration_s(row: int, cell: str, unit_s: float | None) -> float | None:
    """The seconds in a cell that has colons or units, or None for any other."""
    if not (parts := _WITH_COLONS.fullmatch(cell.strip())):
        return spelled_s(cell)
    days, first, second, third, fraction = parts.groups("")
    rest_s = 86_400 * float(days or 0) + float(fraction.replace(",", ".") or 0)
    if third:
        return rest_s + 3600 * float(first) + 60 * float(second) + float(third)
    # Of only two parts, the last is seconds before a fraction, and minutes after days.
    if fraction or days:
        unit_s = 1.0 if fraction else 60.0
    if unit_s is None or unit_s not in (1, 60):
        raise CellError(row, "could be hours and minutes, or minutes and seconds. Write 1:30:00.")
    return rest_s + (60 * float(first) + float(second)) * unit_s
