"""Numbers in their local spellings. What could mean two things is refused."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import numpy as np

from elastic.tables.arrays import Floats

# By decimal mark. The other mark, a space or an apostrophe may group thousands.
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{other}\s']\d{{3}})+)([{mark}]\d*)?(?<=\d)([eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_GROUPING = {".": re.compile(r"[,\s']"), ",": re.compile(r"[.\s']")}
_BLANKS = {"", "na", "n/a", "nan", "nat", "none", "null", "unknown"}


class CellError(Exception):
    def __init__(self, row: int, problem: str) -> None:
        self.row, self.problem = row, problem


def is_blank(cell: str) -> bool:
    return cell.strip().lower() in _BLANKS


def looks_numeric(cell: str) -> bool:
    return any(pattern.fullmatch(cell.strip()) for pattern in _NUMBER.values())


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark in the first cell that can be read only one way, if there is such a cell."""
    for cell in cells:
        if "," in cell or "." in cell:
            marks = [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(cell.strip())]
            if len(marks) == 1:
                return marks[0]
    return None


def parse_numbers(
    cells: Sequence[str], separator: str, file_mark: Callable[[], str | None]
) -> Floats:
    """A column's numbers, NaN where blank. `file_mark` is asked only when there is doubt."""
    # Spreadsheets that separate by semicolons are the ones that write a thousand as 1.000.
    if separator == "," or "." not in "".join(cells) or (separator != ";" and file_mark() != ","):
        with suppress(ValueError):
            filled = [cell or "nan" for cell in cells] if "" in cells else cells
            return np.fromiter(map(float, filled), float, len(cells))
    return np.array([_parse_number(row, cell.strip(), file_mark) for row, cell in enumerate(cells)])


def _parse_number(row: int, cell: str, file_mark: Callable[[], str | None]) -> float:
    if cell.lower() in _BLANKS:
        return np.nan
    readings = {
        mark: float(_GROUPING[mark].sub("", cell).replace(",", "."))
        for mark, pattern in _NUMBER.items()
        if pattern.fullmatch(cell)
    }
    values = set(readings.values())
    if not values:
        raise CellError(row, "is not a number. Convert it to the column's unit, or leave it out.")
    if len(values) == 1:
        return values.pop()
    if (mark := file_mark()) is None:
        raise CellError(
            row,
            f"could be {min(values):g} or {max(values):g}. Save the file with decimal points, "
            "no thousands separators, and commas between the columns.",
        )
    return readings[mark]
