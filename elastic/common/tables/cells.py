"""Numbers in their local spellings."""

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

# By decimal mark. The other mark, a space or an apostrophe may group thousands.
_SHAPE = r"[+-]?(\d*|[1-9]\d{0,2}([%s\s'\u2019]\d{3})+)([%s]\d*)?(?<=\d)([eE][+-]?\d+)?"
_NUMBER = {mark: re.compile(_SHAPE % (other, mark)) for mark, other in (".,", ",.")}
_GROUPING = {".": re.compile(r"[,\s'\u2019]"), ",": re.compile(r"[.\s'\u2019]")}
_BLANKS = {"", "na", "n/a", "nan", "nat", "none", "null", "unknown"}
TWO_WAYS = re.compile(r"\s*[+-]?[1-9]\d{0,2}[.,]\d{3}\s*")


class CellError(Exception):
    """Takes the row, and what is wrong there."""


def is_blank(cell: str) -> bool:
    return cell.strip().lower() in _BLANKS


def looks_numeric(cell: str) -> bool:
    return any(pattern.fullmatch(cell.strip()) for pattern in _NUMBER.values())


def decimal_mark(cells: Iterable[str]) -> str:
    """The mark in the first cell that can be read only one way, if there is such a cell."""
    marked = (c.strip() for c in cells if ("," in c or "." in c) and not TWO_WAYS.fullmatch(c))
    return next((m for cell in marked for m in _NUMBER if _NUMBER[m].fullmatch(cell)), "")


def parse_numbers(cells: Sequence[str], mark: str) -> Floats:
    """NaN where blank. `mark` is the decimal one, in a cell that could be read in two ways."""
    if mark == ".":
        with suppress(ValueError):
            filled = [cell or "nan" for cell in cells] if "" in cells else cells
            return np.fromiter(map(float, filled), float, len(cells))
    return np.fromiter((_number(row, cell.strip(), mark) for row, cell in enumerate(cells)), float)


def _number(row: int, cell: str, likelier: str) -> float:
    for mark in (likelier, *_NUMBER):
        if _NUMBER[mark].fullmatch(cell):
            return float(_GROUPING[mark].sub("", cell).replace(",", "."))
    if is_blank(cell):
        return np.nan
    raise CellError(row, "is not a number. Convert it to the column's unit, or leave it out.")
