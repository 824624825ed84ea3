"""Numbers and dates in their local spellings. What could mean two things is refused."""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

# By decimal mark. The other mark, a space or an apostrophe may group thousands.
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{other}\s']\d{{3}})+)([{mark}]\d*)?(?<=\d)([eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_GROUPING = {".": re.compile(r"[,\s']"), ",": re.compile(r"[.\s']")}
_BLANKS = {"", "na", "n/a", "nan", "none", "null"}
_ZONE = re.compile(r":\d\d(\.\d+)?\s*(Z|UTC|GMT|[+-]\d\d(:?\d\d)?)$")


class CellError(Exception):
    def __init__(self, row: int, problem: str) -> None:
        self.row, self.problem = row, problem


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
) -> NDArray[np.float64]:
    """A column's numbers, NaN where blank. `file_mark` is asked only when there is doubt."""
    # Spreadsheets that separate by semicolons are the ones that write a thousand as 1.000.
    if separator == "," or (separator != ";" and file_mark() != ","):
        with suppress(ValueError):
            filled = [cell or "nan" for cell in cells] if "" in cells else cells
            return np.fromiter(map(float, filled), float, len(cells))
    mark = file_mark()
    return np.array([_parse_number(row, cell.strip(), mark) for row, cell in enumerate(cells)])


def _parse_number(row: int, cell: str, file_mark: str | None) -> float:
    if cell.lower() in _BLANKS:
        return np.nan
    readings = {
        mark: float(_GROUPING[mark].sub("", cell).replace(",", "."))
        for mark, pattern in _NUMBER.items()
        if pattern.fullmatch(cell)
    }
    values = set(readings.values())
    if not values:
        raise CellError(
            row, "is not a number. Write it with no unit (a time in seconds), or leave it out."
        )
    if len(values) == 1:
        return values.pop()
    if file_mark is None:
        raise CellError(
            row,
            f"could be {min(values):g} or {max(values):g}. Save the file with decimal points, "
            "no thousands separators, and commas between the columns.",
        )
    return readings[file_mark]


def parse_timestamps(cells: Sequence[str]) -> NDArray[np.float64]:
    """Seconds since 1970, NaN where blank. All cells must share one spelling."""
    import pandas as pd  # slow to import, and most tables have no dates
    from pandas.tseries.api import guess_datetime_format

    filled = np.array([cell.lower() not in _BLANKS for cell in cells])
    first = int(filled.argmax())
    spellings = ["ISO8601"]
    if not re.match(r"\d{4}\D", cells[first]):
        with warnings.catch_warnings(action="ignore"):
            guesses = (guess_datetime_format(cells[first], dayfirst=d) for d in (False, True))
            spellings = sorted({guess for guess in guesses if guess}) or spellings

    def read(spelling: str) -> NDArray[np.float64]:
        stamps = pd.to_datetime(list(cells), format=spelling, utc=True, errors="coerce")
        return np.array((stamps - pd.Timestamp(0, tz="UTC")).total_seconds(), dtype=float)

    readings = sorted(map(read, spellings), key=lambda seconds: np.isnan(seconds).sum())
    best, other = readings[0], readings[-1]
    advice = "Write every date as 2024-01-31 13:45:00."
    if (unread := filled & np.isnan(best)).any():
        raise CellError(int(unread.argmax()), f"is not a date in the column's spelling. {advice}")
    if not np.isnan(other[filled]).any() and (differs := filled & (best != other)).any():
        raise CellError(int(differs.argmax()), f"could be day first or month first. {advice}")
    zoned = np.array([bool(_ZONE.search(cell)) for cell in cells])
    if zoned.any() and (bare := filled & ~zoned).any():
        raise CellError(int(bare.argmax()), "has no time zone, and other rows do. Add it.")
    return best
