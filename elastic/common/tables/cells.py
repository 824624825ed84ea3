"""Parsing a column's cells as numbers, with either decimal mark and any thousands mark."""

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
