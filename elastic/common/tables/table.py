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
from elastic.common.tables import cells as parsing
from elastic.common.tables.cells import (
    AMBIGUOUS_NUMBER,
    FORMULA,
    UNIT_MB,
    Bools,
    CellError,
    Floats,
    Ints,
    parse_durations_s,
    parse_sizes_mb,
)
from elastic.common.tables.headings import heading_unit, listed

_MAX_COUNT, _MAX_MAGNITUDE = 10**9, 1e18
_ZERO_PADDED, _SHORT_INTEGER = re.compile(r"\d+\.\d\d0\s*"), re.compile(r"[1-9]\d{0,2}\s*")
_FLAGS = {"": np.nan} | dict.fromkeys(("true", "yes", "y", "1", "1.0"), 1.0)
_FLAGS |= dict.fromkeys(("false", "no", "n", "0", "0.0"), 0.0)
_RESAVE = "Save the file with commas between the columns, decimal points and no thousands marks."


def nan_as_none(values: Floats) -> list[float | None]:
    """The values as a list, with None in place of NaN."""
    return [None if math.isnan(value) else value for value in values.tolist()]


def zero_as_nan(values: Floats | Ints) -> Floats:
    """The values with NaN in place of zero, which logs write for what they never saw."""
    return np.where(values > 0, values, np.nan)


@dataclass
class Table:
    """The recognised columns of one file, as text, under our names for them.

    The methods that parse a column raise an `InputError` about its first bad cell. To them, a
    column that the table lacks is all blank.
    """

    source: str
    """The name by which messages call the file."""
    separator: str
    header: Sequence[str]
    labels: dict[str, str]
    """The file's own heading, by our name for each column."""
    columns: dict[str, list[str]]
    lines: Sequence[int]
    """The number in the file of each row."""
    warnings: tuple[Diagnostic, ...] = ()
    place: str = "line"
    """What `lines` counts: lines, or the entries of a JSON list."""
    numeric: Collection[str] = ()
    """The columns of numbers, which may settle each other's decimal mark."""
    fractional: Collection[str] = ()
    """The columns in which fractions are usual, so that 1.125 is not taken for a thousand."""

    @classmethod
    def from_columns(
        cls, source: str, values: Mapping[str, Iterable[object]], known: Collection[str]
    ) -> "Table":
        """A table of Python values as a file would hold them, so that they get the same checks."""
        cells = {name: ["" if v is None else str(v) for v in values[name]] for name in values}
        if unknown := sorted(cells.keys() - set(known)):
            raise InputError(f"A {source} has no column {unknown[0]}. {suggest(unknown[0], known)}")
        lengths = {len(column) for column in cells.values()}
        if len(lengths) != 1:
            raise InputError(f"A {source} needs columns that are all of one length.")
        labels = {name: name for name in cells}
        return cls(source, ",", list(cells), labels, cells, range(1, lengths.pop() + 1))

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, column: str) -> bool:
        return column in self.columns

    def where(self, wanted: Sequence[bool]) -> "Table":
        """A copy with only the rows for which `wanted` is true."""
        columns = {name: list(compress(cells, wanted)) for name, cells in self.columns.items()}
        return replace(self, columns=columns, lines=list(compress(self.lines, wanted)))

    def derived(self, column: str, origin: str, cells: list[str]) -> "Table":
        """A copy with a `column` of cells that were worked out from the column `origin`, if any.

        An error about one of them names the file's heading for `origin`.
        """
        if origin not in self:
            return self
        labels = self.labels | {column: self.labels[origin]}
        return replace(self, columns=self.columns | {column: cells}, labels=labels)

    def extracted(self, column: str, pattern: re.Pattern[str]) -> "Table":
        """A copy in which a column's cells hold only the pattern's first group, or are blank."""
        cells = [found[1] if found else "" for found in map(pattern.search, self.text(column))]
        return self.derived(column, column, cells)

    def dashes_as_blanks(self) -> "Table":
        """A copy in which each `-` is blank, for tools that write it where they know nothing."""
        kept = (["" if c.strip() == "-" else c for c in cells] for cells in self.columns.values())
        return replace(self, columns=dict(zip(self.columns, kept, strict=True)))

    # Errors.

    def require(self, *needs: str | tuple[str, ...], fix: str = "Add or rename a column.") -> None:
        """Refuse a table with no rows, or without these columns. A tuple lists alternatives."""
        choices = [(need,) if isinstance(need, str) else need for need in needs]
        if missing := [" or ".join(names) for names in choices if not self.columns.keys() & names]:
            raise self.missing_error(missing, fix)
        if not len(self):
            raise InputError(f"{self.source}: there are no rows below the header. Add some.")

    def missing_error(self, missing: Iterable[str], fix: str) -> InputError:
        """An error that names the `missing` columns, lists the header, and ends with the `fix`."""
        cause = f"{self.source}: no column {', and no column '.join(missing)}"
        return InputError(f"{cause}. The header has: {listed(self.header)}. {fix}")

    def error(self, row: int, column: str, problem: str) -> InputError:
        """An error about one cell. `problem` follows the cell's text: cause first, then the fix."""
        cell = self.columns[column][row].strip()
        where = f"{self.source}, {self.place} {self.lines[row]}, column {self.labels[column]}"
        return InputError(f"{where}: {repr(cell[:60]) if cell else 'an empty cell'} {problem}")

    def reject(self, bad: Bools, column: str, problem: str) -> None:
        """Raise the `error` about the first row that is `bad`, if any is."""
        if bad.any():
            raise self.error(int(bad.argmax()), column, problem)

    # Parsing a column.

    def text(self, column: str) -> list[str]:
        """A column's trimmed cells, less any apostrophe that guards a formula."""
        if column not in self:
            return [""] * len(self)
        texts = list(map(str.strip, self.columns[column]))
        joined = "".join(texts)
        if joined.isascii() and "'" not in joined:
            return texts
        texts = [unicodedata.normalize("NFC", text) for text in texts]
        return [text[1:] if text[:1] == "'" and FORMULA.match(text) else text for text in texts]

    def numbers(self, column: str, *, optional: bool = False) -> Floats:
        """A column of finite numbers. A blank is NaN if it is `optional`, and else an error."""
        values = self._parse(partial(self._parse_numbers, column), column)
        if not optional:
            self.reject(np.isnan(values), column, "is not a number. Fill it in, or delete the row.")
        return values

    def positive(self, column: str) -> Floats:
        """A column of numbers above zero, with no blanks."""
        values = self.numbers(column)
        self.reject(values <= 0, column, "must be above zero. Correct it, or delete the row.")
        return values

    def non_negative(self, column: str, *, optional: bool = False) -> Floats:
        """A column of numbers from zero up. A blank is NaN if it is `optional`."""
        return self._reject_negative(column, self.numbers(column, optional=optional))

    def counts(self, column: str, *, least: int = 1, default: int | None = None) -> Ints:
        """A column of whole numbers. A blank takes the `default`, and with none is an error."""
        values = self.numbers(column, optional=default is not None)
        self.reject(values % 1 > 0, column, "is not a whole number. Correct it.")
        self.reject(values < least, column, f"must be at least {least}. Correct it.")
        self.reject(
            values > _MAX_COUNT, column, f"is over the limit of {_MAX_COUNT:,}. Correct it."
        )
        return np.nan_to_num(values, nan=default or 0).astype(np.int64)

    def flags(self, column: str, choices: str = "true or false") -> Floats:
        """A column of flags: 1 for yes, 0 for no, and NaN where blank. An error names `choices`."""
        flags = np.array([_FLAGS.get(cell.lower(), -1) for cell in self.text(column)], float)
        self.reject(flags < 0, column, f"is not {choices}. Correct it.")
        return flags

    def holds_numbers(self, column: str) -> bool:
        """Whether a column starts with numbers, and not with dates or other text."""
        first = list(islice(filterfalse(parsing.is_blank, self.columns.get(column, ())), 3))
        return not first or any(map(parsing.looks_numeric, first))

    def durations_s(self, column: str, unit_s: float | None = None) -> Floats:
        """A column of durations, NaN where blank. `unit_s` is that of `90`, and of 30 in `1:30`."""
        parse = partial(parse_durations_s, unit_s, partial(self._parse_numbers, column))
        return self._reject_negative(column, self._parse(parse, column))

    def sizes_mb(self, column: str, unit_mb: float = 1.0) -> Floats:
        """A column of sizes, NaN where blank. A bare one is in its heading's unit, or `unit_mb`."""
        unit_mb = heading_unit(self.labels.get(column, ""), UNIT_MB) or unit_mb
        parse = partial(parse_sizes_mb, unit_mb, partial(self._parse_numbers, column))
        return self._reject_negative(column, self._parse(parse, column))

    def timestamps(
        self, *columns: str, date_format: str | None = None, timezone: str | None = None
    ) -> list[Floats]:
        """Columns of dates, as seconds since 1970, NaN where blank.

        They are parsed together, so that one may settle whether the day comes first in all.
        """
        from elastic.common.tables.dates import parse_timestamps  # pandas is slow to import

        parse = partial(parse_timestamps, date_format, timezone)
        return np.split(self._parse(parse, *columns), len(columns))

    def _reject_negative(self, column: str, values: Floats) -> Floats:
        self.reject(values < 0, column, "is negative. Correct it, or delete the row.")
        return values

    def _parse(self, parse: parsing.Parser, *columns: str) -> Floats:
        """Parse these columns laid end to end, and give a `CellError` its line and column."""
        if columns[0] not in self:
            return np.full(len(self), np.nan)
        try:
            with np.errstate(over="ignore"):
                values = parse(list(chain.from_iterable(self.columns[name] for name in columns)))
        except CellError as error:
            index, problem = error.args
            column, row = divmod(index, len(self))
            raise self.error(row, columns[column], problem) from None
        self.reject(np.abs(values) > _MAX_MAGNITUDE, columns[0], "is too large. Correct it.")
        return values

    def _parse_numbers(self, column: str, cells: Sequence[str]) -> Floats:
        """Parse with the column's own decimal mark, or else the one that the others agree on."""
        joined, ambiguous = "".join(cells), None
        has_commas = "," in joined
        if has_commas or ("." in joined and self.separator != ","):
            ambiguous = next(filter(AMBIGUOUS_NUMBER.fullmatch, cells), None)
        if not ambiguous:
            return parsing.parse_numbers(cells, "," if has_commas else ".")
        others = (parsing.decimal_mark(self.columns.get(name, ())) for name in self.numeric)
        marks = parsing.decimal_mark(cells) or "".join(set(others))
        if len(marks) != 1 and (has_commas or column not in self.fractional):
            row, digits = cells.index(ambiguous), int(re.sub("[.,]", "", ambiguous))
            doubt = f"could be {digits / 1000:g} or {digits}"
            # What pads 3.6 to 3.600 would pad 900 too. With semicolons, a thousand is often 1.000.
            is_padded = any(map(_ZERO_PADDED.fullmatch, cells))
            is_uneven = is_padded and any(map(_SHORT_INTEGER.fullmatch, cells))
            if has_commas or is_uneven or self.separator == ";":
                raise CellError(row, f"{doubt}. {_RESAVE}")
            error = self.error(row, column, f"{doubt}, and is read as the first. {_RESAVE}")
            warning = Diagnostic("tables.ambiguous_number", WARNING, error=str(error))
            if warning not in self.warnings:
                self.warnings += (warning,)
        return parsing.parse_numbers(cells, "," if marks == "," else ".")
