"""Parsing a column's cells as numbers, durations or sizes, in their usual spellings."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Bools: TypeAlias = NDArray[np.bool_]
Parser: TypeAlias = Callable[[Sequence[str]], Floats]
"""Turns a column's cells into numbers, with NaN for a blank, or raises `CellError`."""

FORMULA = re.compile(r"'*[=+\-@\t\r]")
"""The start of text that a spreadsheet would run, after any apostrophes that guard it."""
AMBIGUOUS_NUMBER = re.compile(r"\s*[+-]?[1-9]\d{0,2}[.,]\d{3}\s*")
"""A number such as 3.600, whose mark may be a decimal one or a thousands one."""

# Both are by decimal mark. The other mark, a space or an apostrophe may group thousands.
_THOUSANDS_MARK = {".": re.compile(r"[,\s'\u2019]"), ",": re.compile(r"[.\s'\u2019]")}
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}({thousands.pattern}\d{{3}})+)([{mark}]\d*)?(?<=\d)([eE][+-]?\d+)?"
    )
    for mark, thousands in _THOUSANDS_MARK.items()
}
_BLANKS = {"", "na", "n/a", "nan", "nat", "none", "null", "unknown"}


class CellError(Exception):
    """A cell that cannot be parsed. Its arguments are the row's index, and the problem and fix."""


def is_blank(cell: str) -> bool:
    """Whether a cell is empty, or holds a word for a missing value, such as `N/A`."""
    return cell.strip().lower() in _BLANKS


def looks_numeric(cell: str) -> bool:
    """Whether a cell is a number, with either decimal mark."""
    return any(pattern.fullmatch(cell.strip()) for pattern in _NUMBER.values())


def decimal_mark(cells: Iterable[str]) -> str:
    """The decimal mark shown by the first cell that can be read only one way, or else ""."""
    for cell in cells:
        if ("," in cell or "." in cell) and not AMBIGUOUS_NUMBER.fullmatch(cell):
            for mark, pattern in _NUMBER.items():
                if pattern.fullmatch(cell.strip()):
                    return mark
    return ""


def parse_numbers(cells: Sequence[str], mark: str) -> Floats:
    """The cells as numbers, NaN where blank. `mark` is the decimal mark of an ambiguous one."""
    if mark == ".":
        with suppress(ValueError):  # most columns need no more than `float`, which is far quicker
            filled = [cell or "nan" for cell in cells] if "" in cells else cells
            return np.fromiter(map(float, filled), float, len(cells))
    return np.fromiter((_number(row, cell.strip(), mark) for row, cell in enumerate(cells)), float)


def _number(row: int, cell: str, preferred_mark: str) -> float:
    for mark in (preferred_mark, *_NUMBER):
        if _NUMBER[mark].fullmatch(cell):
            return float(_THOUSANDS_MARK[mark].sub("", cell).replace(",", "."))
    if is_blank(cell):
        return np.nan
    raise CellError(row, "is not a number. Convert it to the column's unit, or leave it out.")


# Lengths of time. One that could mean two things is refused.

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


def parse_duration_s(text: str) -> float | None:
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
        return parse_duration_s(cell)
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


# Amounts of memory or disk.

BYTE_MB = 2.0**-20
UNIT_MB = {
    prefix + ending: 1024.0**power
    for power, prefix in enumerate("kmgtp", -1)
    for ending in ("", "b", "i", "ib")
} | dict.fromkeys(("b", "byte", "bytes"), BYTE_MB)
"""The MB in each unit of size, by its name. As in Slurm and Nextflow, every prefix is binary."""
_SIZE = re.compile(rf"(.*\d)\s*({'|'.join(UNIT_MB)})", re.I | re.A)


def split_unit(cell: str) -> tuple[str, float | None]:
    """A size's number, and the MB in its unit if it has one: `1.5 GB` gives `("1.5", 1024)`."""
    size = _SIZE.fullmatch(cell.strip())
    return (size[1], UNIT_MB[size[2].lower()]) if size else (cell, None)


def parse_sizes_mb(unit_mb: float, parse_bare: Parser, cells: Sequence[str]) -> Floats:
    """The cells as sizes in MB. A bare number is parsed by `parse_bare`, and is in `unit_mb`."""
    with suppress(CellError):
        return parse_bare(cells) * unit_mb
    numbers, units_mb = zip(*map(split_unit, cells), strict=True)
    for row, number in enumerate(numbers):
        if number[-1:].isalpha() and number[:1].isdigit():
            raise CellError(row, "has an unknown unit. Use B, KB, MB, GB or TB.")
    return parse_bare(numbers) * np.fromiter((own or unit_mb for own in units_mb), np.float64)
