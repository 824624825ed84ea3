"""Typed access to a table's columns, with errors that name the file, line and column."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from elastic.errors import InputError
from elastic.tables.cells import CellError, decimal_mark, parse_numbers, parse_timestamps

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]

MAX_COUNT = 10**9
_MAX_MAGNITUDE = 1e18


def nan_as_none(values: Floats) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]


@dataclass
class Table:
    """The recognised columns of one file, as text, under our names for them."""

    path: Path
    separator: str
    header: Sequence[str]
    labels: dict[str, str]
    """Our name for a column -> the file's."""
    columns: dict[str, list[str]]
    lines: Sequence[int]
    warnings: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, column: str) -> bool:
        return column in self.columns

    def require(self, *needs: str | tuple[str, ...]) -> None:
        """Insist on at least one row and on these columns; a tuple lists alternatives."""
        choices = [(need,) if isinstance(need, str) else need for need in needs]
        missing = [" or ".join(names) for names in choices if not any(n in self for n in names)]
        if missing:
            found = ", ".join(name.strip() for name in self.header if name.strip())
            raise InputError(
                f"{self.path}: no column {', and no column '.join(missing)}. "
                f"The header has: {found[:300]}. Add or rename a column; times must be in seconds."
            )
        if not len(self):
            raise InputError(f"{self.path}: there are no rows below the header. Add some.")

    def error(self, row: int, column: str, problem: str) -> InputError:
        """An error about one cell. `problem` follows the cell's text: cause first, then the fix."""
        cell = self.columns[column][row].strip()
        subject = repr(cell[:60]) if cell else "an empty cell"
        return InputError(
            f"{self.path}, line {self.lines[row]}, column {self.labels[column]}: "
            f"{subject} {problem}"
        )

    def reject(self, bad: NDArray[np.bool_], column: str, problem: str) -> None:
        """Raise for the first row where `bad` holds."""
        if bad.any():
            raise self.error(int(bad.argmax()), column, problem)

    def text(self, column: str) -> list[str]:
        """The trimmed cells; all empty if there is no such column."""
        if column not in self:
            return [""] * len(self)
        return [unicodedata.normalize("NFC", cell.strip()) for cell in self.columns[column]]

    def numbers(self, column: str, *, optional: bool = False) -> Floats:
        """Finite numbers. If `optional`, an empty cell or a missing column gives NaN."""
        if optional and column not in self:
            return np.full(len(self), np.nan)
        try:
            values = parse_numbers(self.columns[column], self.separator, lambda: self._decimal_mark)
        except CellError as error:
            raise self.error(error.row, column, error.problem) from None
        if not optional:
            self.reject(np.isnan(values), column, "is not a number. Fill it in, or delete the row.")
        self.reject(np.abs(values) > _MAX_MAGNITUDE, column, "is too large. Correct it.")
        return values

    def positive(self, column: str, *, optional: bool = False) -> Floats:
        values = self.numbers(column, optional=optional)
        self.reject(values <= 0, column, "must be above zero. Correct it, or delete the row.")
        return values

    def non_negative(self, column: str, *, optional: bool = False) -> Floats:
        values = self.numbers(column, optional=optional)
        self.reject(values < 0, column, "is negative. Correct it, or delete the row.")
        return values

    def counts(self, column: str, *, least: int = 1, default: int | None = None) -> Ints:
        """Whole numbers. With a `default`, cells may be empty and the column may be missing."""
        values = self.numbers(column, optional=default is not None)
        self.reject(values % 1 > 0, column, "is not a whole number. Correct it.")
        self.reject(values < least, column, f"must be at least {least}. Correct it.")
        self.reject(values > MAX_COUNT, column, f"is over the limit of {MAX_COUNT:,}. Correct it.")
        return np.nan_to_num(values, nan=default or 0).astype(np.int64)

    def timestamps(self, *columns: str) -> list[Floats]:
        """Seconds since 1970, NaN for an empty cell. A stamp with no zone counts as UTC.

        The columns are read together, so that one may settle whether the day comes first.
        """
        try:
            seconds = parse_timestamps([cell for column in columns for cell in self.text(column)])
        except CellError as error:
            place, row = divmod(error.row, len(self))
            raise self.error(row, columns[place], error.problem) from None
        return np.split(seconds, len(columns))

    @cached_property
    def _decimal_mark(self) -> str | None:
        # A file has one locale, so any column may settle a doubt in another.
        return decimal_mark(cell for cells in self.columns.values() for cell in cells)
