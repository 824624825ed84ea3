"""Typed access to a table's columns, with errors that name the file, line and column."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress, filterfalse, islice

import numpy as np

from elastic.common.diagnostics import WARNING, Diagnostic
from elastic.common.errors import InputError, suggest
from elastic.common.tables import cells as spelling
from elastic.common.tables.cells import Bools, CellError, Floats, Ints
from elastic.common.tables.headings import listed, unit_in
from elastic.common.tables.sizes import UNIT_MB, parse_sizes_mb
from elastic.common.tables.times import parse_durations_s
from elastic.common.tables.writer import FORMULA

MAX_COUNT, _MAX_MAGNITUDE = 10**9, 1e18
_PADDED_AND_BARE = re.compile(r"\d+\.\d\d0\s*"), re.compile(r"[1-9]\d{0,2}\s*")
_RESAVE = "Save the file with commas between the columns, decimal points and no thousands marks."


def nan_as_none(values: Floats) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]


@dataclass
class Table:
    """The recognised columns of one file, as text, under our names for them."""

    source: str
    separator: str
    header: Sequence[str]
    labels: dict[str, str]  # our name for a column -> the file's
    columns: dict[str, list[str]]
    lines: Sequence[int]
    warnings: tuple[Diagnostic, ...] = ()
    place: str = "line"  # what `lines` counts: lines, or the entries of a JSON list
    numeric: Collection[str] = ()  # the columns that may settle another's decimal mark
    fractional: Collection[str] = ()  # those in which fractions are usual, so 1.125 is about one

    @classmethod
    def from_columns(
        cls, source: str, values: Mapping[str, Iterable[object]], known: Collection[str]
    ) -> "Table":
        """Python values as a file would hold them, so that they get the same checks."""
        cells = {name: ["" if v is None else str(v) for v in values[name]] for name in values}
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
        kept = (["" if c.strip() == "-" else c for c in cells] for cells in self.columns.values())
        return replace(self, columns=dict(zip(self.columns, kept, strict=True)))

    def require(self, *needs: str | tuple[str, ...], fix: str = "Add or rename a column.") -> None:
        """Insist on at least one row and on these columns; a tuple lists alternatives."""
        choices = [(need,) if isinstance(need, str) else need for need in needs]
        if missing := [" or ".join(names) for names in choices if not self.columns.keys() & names]:
            cause = f"{self.source}: no column {', and no column '.join(missing)}"
            raise InputError(f"{cause}. The header has: {listed(self.header)}. {fix}")
        if not len(self):
            raise InputError(f"{self.source}: there are no rows below the header. Add some.")

    def error(self, row: int, column: str, problem: str) -> InputError:
        """An error about one cell. `problem` follows the cell's text: cause first, then the fix."""
        cell = self.columns[column][row].strip()
        where = f"{self.source}, {self.place} {self.lines[row]}, column {self.labels[column]}"
        return InputError(f"{where}: {repr(cell[:60]) if cell else 'an empty cell'} {problem}")

    def reject(self, bad: Bools, column: str, problem: str) -> None:
        """Raise for the first row where `bad` holds."""
        if bad.any():
            raise self.error(int(bad.argmax()), column, problem)

    def text(self, column: str) -> list[str]:
        """The trimmed cells, less any apostrophe that guards a formula; empty if absent."""
        if column not in self:
            return [""] * len(self)
        texts = list(map(str.strip, self.columns[column]))
        if (whole := "".join(texts)).isascii() and "'" not in whole:
            return texts
        texts = [unicodedata.normalize("NFC", text) for text in texts]
        return [text[1:] if text[:1] == "'" and FORMULA.match(text) else text for text in texts]

    def numbers(self, column: str, *, optional: bool = False) -> Floats:
        """Finite numbers. If `optional`, an empty cell or a missing column gives NaN."""
        values = self._read(partial(self._numbers, column), column)
        if not optional:
            self.reject(np.isnan(values), column, "is not a number. Fill it in, or delete the row.")
        return values

    def positive(self, column: str, *, optional: bool = False) -> Floats:
        values = self.numbers(column, optional=optional)
        self.reject(values <= 0, column, "must be above zero. Correct it, or delete the row.")
        return values

    def non_negative(self, column: str, *, optional: bool = False) -> Floats:
        return self._amounts(column, self.numbers(column, optional=optional))

    def counts(self, column: str, *, least: int = 1, default: int | None = None) -> Ints:
        """Whole numbers. With a `default`, cells may be empty and the column may be missing."""
        values = self.numbers(column, optional=default is not None)
        self.reject(values % 1 > 0, column, "is not a whole number. Correct it.")
        self.reject(values < least, column, f"must be at least {least}. Correct it.")
        self.reject(values > MAX_COUNT, column, f"is over the limit of {MAX_COUNT:,}. Correct it.")
        return np.nan_to_num(values, nan=default or 0).astype(np.int64)

    def holds_numbers(self, column: str) -> bool:
        """Whether a column starts with numbers, and not with dates or other text."""
        first = list(islice(filterfalse(spelling.is_blank, self.columns.get(column, ())), 3))
        return not first or any(map(spelling.looks_numeric, first))

    def durations_s(self, column: str, unit_s: float | None = None) -> Floats:
        """NaN where blank. `unit_s` is that of a bare number, and of the end of `12:30`."""
        parse = partial(parse_durations_s, unit_s, partial(self._numbers, column))
        return self._amounts(column, self._read(parse, column))

    def sizes_mb(self, column: str, unit_mb: float = 1.0) -> Floats:
        """NaN where blank. A bare number is in its heading's unit, or else in `unit_mb`."""
        unit_mb = unit_in(self.labels.get(column, ""), UNIT_MB) or unit_mb
        parse = partial(parse_sizes_mb, unit_mb, partial(self._numbers, column))
        return self._amounts(column, self._read(parse, column))

    def timestamps(
        self, *columns: str, date_format: str | None = None, timezone: str | None = None
    ) -> list[Floats]:
        """Read together, so that one column may settle whether the day comes first in all."""
        from elastic.common.tables.dates import parse_timestamps  # pandas is slow to import

        parse = partial(parse_timestamps, date_format, timezone)
        return np.split(self._read(parse, *columns), len(columns))

    def _amounts(self, column: str, values: Floats) -> Floats:
        self.reject(values < 0, column, "is negative. Correct it, or delete the row.")
        return values

    def _read(self, parse: spelling.Parser, *columns: str) -> Floats:
        """These columns, laid end to end. An error about a cell gets its place."""
        if columns[0] not in self:
            return np.full(len(self), np.nan)
        try:
            with np.errstate(over="ignore"):
                values = parse(list(chain(*map(self.columns.__getitem__, columns))))
        except CellError as error:
            column, row = divmod(error.args[0], len(self))
            raise self.error(row, columns[column], error.args[1]) from None
        self.reject(np.abs(values) > _MAX_MAGNITUDE, columns[0], "is too large. Correct it.")
        return values

    def _numbers(self, column: str, cells: Sequence[str]) -> Floats:
        """With the column's own decimal mark, or else the one that the other numbers agree on."""
        has_commas, has_points = map("".join(cells).__contains__, ",.")
        may_doubt = has_commas or (has_points and self.separator != ",")
        if not (may_doubt and (doubtful := next(filter(spelling.TWO_WAYS.fullmatch, cells), ""))):
            return spelling.parse_numbers(cells, "," if has_commas else ".")
        others = (spelling.decimal_mark(self.columns.get(name, ())) for name in self.numeric)
        mark = spelling.decimal_mark(cells) or "".join(set(others))
        if len(mark) != 1 and (has_commas or column not in self.fractional):
            row, digits = cells.index(doubtful), int(re.sub("[.,]", "", doubtful))
            doubt = f"could be {digits / 1000:g} or {digits}"
            # What pads 3.6 to 3.600 would pad 900 too. With semicolons, a thousand is often 1.000.
            is_uneven = all(any(map(shape.fullmatch, cells)) for shape in _PADDED_AND_BARE)
            if has_commas or is_uneven or self.separator == ";":
                raise CellError(row, f"{doubt}. {_RESAVE}")
            error = self.error(row, column, f"{doubt}, and is read as the first. {_RESAVE}")
            warning = Diagnostic("tables.ambiguous_number", WARNING, error=str(error))
            self.warnings = tuple(dict.fromkeys([*self.warnings, warning]))
        return spelling.parse_numbers(cells, "," if mark == "," else ".")
