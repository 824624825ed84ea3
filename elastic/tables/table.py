"""Typed access to a table's columns, with errors that name the file, line and column."""

import math
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, filterfalse, islice

import numpy as np

from elastic.errors import InputError, suggest
from elastic.tables.arrays import Bools, Floats, Ints
from elastic.tables.cells import CellError, decimal_mark, is_blank, looks_numeric, parse_numbers
from elastic.tables.headings import listed, unit_in
from elastic.tables.sizes import UNIT_MB, parse_sizes_mb
from elastic.tables.times import parse_durations_s, parse_timestamps

MAX_COUNT = 10**9
_MAX_MAGNITUDE = 1e18


def nan_as_none(values: Floats) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]


@dataclass
class Table:
    """The recognised columns of one file, as text, under our names for them."""

    source: str
    separator: str
    header: Sequence[str]
    labels: dict[str, str]
    """Our name for a column -> the file's."""
    columns: dict[str, list[str]]
    lines: Sequence[int]
    warnings: tuple[str, ...] = ()
    place: str = "line"
    """What `lines` counts: lines, or the entries of a JSON list."""

    @classmethod
    def from_columns(
        cls, source: str, values: Mapping[str, Iterable[object]], known: Collection[str]
    ) -> "Table":
        """Python values as a file would hold them, so that they get the same checks."""
        cells = {
            name: ["" if value is None else str(value) for value in column]
            for name, column in values.items()
        }
        if unknown := sorted(cells.keys() - set(known)):
            raise InputError(f"A {source} has no column {unknown[0]}. {suggest(unknown[0], known)}")
        if len(lengths := {len(column) for column in cells.values()}) != 1:
            raise InputError(f"A {source} needs columns that are all of one length.")
        labels = {name: name for name in cells}
        return cls(source, ",", list(cells), labels, cells, range(1, lengths.pop() + 1))

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, column: str) -> bool:
        return column in self.columns

    def where(self, wanted: Sequence[bool]) -> "Table":
        """Only these rows."""
        columns = {name: list(compress(cells, wanted)) for name, cells in self.columns.items()}
        return replace(self, columns=columns, lines=list(compress(self.lines, wanted)))

    def derived(self, column: str, origin: str, cells: list[str]) -> "Table":
        """With a column of these cells, which were taken out of those of `origin`."""
        if origin not in self:
            return self
        labels = self.labels | {column: self.labels[origin]}
        return replace(self, columns=self.columns | {column: cells}, labels=labels)

    def dashes_as_blanks(self) -> "Table":
        """For tools that write `-` where they know nothing."""
        columns = {
            name: ["" if cell.strip() == "-" else cell for cell in cells]
            for name, cells in self.columns.items()
        }
        return replace(self, columns=columns)

    def require(self, *needs: str | tuple[str, ...], fix: str = "Add or rename a column.") -> None:
        """Insist on at least one row and on these columns; a tuple lists alternatives."""
        choices = [(need,) if isinstance(need, str) else need for need in needs]
        missing = [" or ".join(names) for names in choices if not any(n in self for n in names)]
        if missing:
            raise InputError(
                f"{self.source}: no column {', and no column '.join(missing)}. "
                f"The header has: {listed(self.header)}. {fix}"
            )
        if not len(self):
            raise InputError(f"{self.source}: there are no rows below the header. Add some.")

    def error(self, row: int, column: str, problem: str) -> InputError:
        """An error about one cell. `problem` follows the cell's text: cause first, then the fix."""
        cell = self.columns[column][row].strip()
        subject = repr(cell[:60]) if cell else "an empty cell"
        return InputError(
            f"{self.source}, {self.place} {self.lines[row]}, column {self.labels[column]}: "
            f"{subject} {problem}"
        )

    def reject(self, bad: Bools, column: str, problem: str) -> None:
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
        with self._naming_cells(column):
            values = self._parse_numbers(self.columns[column])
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

    def holds_numbers(self, column: str) -> bool:
        """Whether a column starts with numbers, and not with dates or other text."""
        first = list(islice(filterfalse(is_blank, self.columns.get(column, ())), 3))
        return not first or any(map(looks_numeric, first))

    def durations_s(self, column: str, unit_s: float | None = None) -> Floats:
        """Lengths of time as people write them; NaN for an empty cell or a missing column.

        `unit_s` is that of a bare number (by default a second), and of the end of `12:30`.
        """
        if column not in self:
            return np.full(len(self), np.nan)
        with self._naming_cells(column):
            values = parse_durations_s(self.columns[column], unit_s, self._parse_numbers)
        return self._amounts(column, values)

    def sizes_mb(self, column: str, unit_mb: float = 1.0) -> Floats:
        """Sizes such as `1.5 GB` or `512K`; NaN for an empty cell or a missing column.

        A bare number is in the unit that the heading ends in, or else in `unit_mb`.
        """
        if column not in self:
            return np.full(len(self), np.nan)
        unit_mb = unit_in(self.labels[column], UNIT_MB) or unit_mb
        with self._naming_cells(column), np.errstate(over="ignore"):
            values = parse_sizes_mb(self.columns[column], unit_mb, self._parse_numbers)
        return self._amounts(column, values)

    def timestamps(
        self, *columns: str, date_format: str | None = None, timezone: str | None = None
    ) -> list[Floats]:
        """Seconds since 1970, NaN for an empty cell. A stamp with no zone is in `timezone`, or UTC.

        The columns are read together, so that one may settle whether the day comes first.
        """
        cells = [cell for column in columns for cell in self.text(column)]
        with self._naming_cells(*columns):
            return np.split(parse_timestamps(cells, date_format, timezone), len(columns))

    def _amounts(self, column: str, values: Floats) -> Floats:
        self.reject(np.abs(values) > _MAX_MAGNITUDE, column, "is too large. Correct it.")
        self.reject(values < 0, column, "is negative. Correct it, or delete the row.")
        return values

    @contextmanager
    def _naming_cells(self, *columns: str) -> Iterator[None]:
        """Give the place of an error in these columns, laid end to end."""
        try:
            yield
        except CellError as error:
            column, row = divmod(error.row, len(self))
            raise self.error(row, columns[column], error.problem) from None

    def _parse_numbers(self, cells: Sequence[str]) -> Floats:
        return parse_numbers(cells, self.separator, lambda: self._decimal_mark)

    @cached_property
    def _decimal_mark(self) -> str | None:
        # A file has one locale, so any column may settle a doubt in another.
        return decimal_mark(cell for cells in self.columns.values() for cell in cells)
