"""Delimited files: finding the separator, the header and the rows of one, and writing one."""

import csv
import math
import re
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, product
from pathlib import Path
from typing import TextIO

import numpy as np

from elastic.common.diagnostics import WARNING, Diagnostic
from elastic.common.errors import InputError
from elastic.common.files import open_text, shown
from elastic.common.tables.cells import FORMULA
from elastic.common.tables.headings import Headings, plain
from elastic.common.tables.table import Table

MAX_ROWS = 5_000_000
_SEPARATORS = ",;\t|"
_HEADER_SEARCH_LINES, _MAX_HEADER_CHARACTERS = 100, 2**16
_TOO_LONG = "{}: over the limit of {:,} rows. Split the file."
_NEEDS_QUOTES = re.compile(r'[,;"\t\r\n]|^#')  # a spreadsheet may split at ; and # starts a comment


@dataclass(frozen=True)
class TableLayout:
    """How a delimited file is laid out."""

    header: list[str]
    separator: str
    header_line: int
    """The number of the last line above the data, or 0 if the data starts on the first."""


def read_table(
    path: Path,
    spellings: Mapping[str, Sequence[str]],
    max_rows: int = MAX_ROWS,
    *,
    numbered: bool = False,
) -> Table:
    """Read a file whose wanted columns are all numbers. See `Headings` for the arguments."""
    source, headings = shown(path), Headings(spellings, numbered=numbered, numeric=spellings)
    with open_text(path) as stream:
        layout = find_layout(source, stream, headings.known())
        return read_rows(source, stream, layout, headings, max_rows)


def write_table(stream: TextIO, columns: Mapping[str, Iterable[str | float]]) -> None:
    """Write CSV that a spreadsheet can open safely, and that reads back the same.

    NaN is an empty cell, and text that would run as a formula gets a leading apostrophe.
    """
    cells = (map(_csv_cell, chain([name], column)) for name, column in columns.items())
    stream.writelines(",".join(row) + "\n" for row in zip(*cells, strict=True))


def _csv_cell(value: str | float) -> str:
    if not isinstance(value, str):
        return "" if math.isnan(value) else repr(value).removesuffix(".0")
    text = f"'{value}" if FORMULA.match(value) else value
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


# Finding the header.


def find_layout(
    source: str, stream: TextIO, known: Collection[str], header: Sequence[str] | None = None
) -> TableLayout:
    """Find the line and the separator that reveal the most of the `known` normalised headings.

    Given the `header` of a file that has none, find the separator and the first row instead.
    """
    stream.seek(0)
    top = [line[:_MAX_HEADER_CHARACTERS] for line in islice(stream, _HEADER_SEARCH_LINES)]
    candidates = [
        TableLayout(next(csv.reader([line], delimiter=mark, skipinitialspace=True)), mark, number)
        for (number, line), mark in product(enumerate(top, 1), _SEPARATORS)
        if line.strip()
    ]
    if not candidates:
        raise InputError(f"{source}: the file is empty. It needs a header and at least one row.")
    if header:
        return _layout_for_header(source, list(header), candidates)

    def score(layout: TableLayout) -> tuple[int, ...]:
        matches, cells = len(set(map(plain, layout.header)).intersection(known)), len(layout.header)
        is_convincing = matches > 1 and not layout.header[0].startswith("#")
        return is_convincing, matches, cells > 1, -layout.header_line, cells

    best = max(candidates, key=score)
    for above in candidates:  # an earlier table would be passed over as a title, with all its rows
        if above.header_line < best.header_line - 1 and above.header[0] in best.header:
            refuse_second_header(f"{source}, line {best.header_line}", best.header, above.header)
    return best


def _layout_for_header(source: str, header: list[str], splits: list[TableLayout]) -> TableLayout:
    """Choose among the `splits` of the first lines, each by one separator, for a given header."""
    by_separator = ([split for split in splits if split.separator == mark] for mark in _SEPARATORS)
    lines = max(by_separator, key=lambda lines: sum(len(line.header) for line in lines))
    # A title is narrow, or else a spreadsheet has padded it with empty cells.
    rows = (line for line in lines if 2 * len(line.header) > len(header) and any(line.header[1:]))
    first = next(rows, lines[0])
    usual = sorted((line.header for line in lines), key=len)[len(lines) // 2]
    if len(usual) < len(header) or any(usual[len(header) :]):
        counts = f"names {len(header)} fields, but a usual line has {len(usual)}"
        raise InputError(f"{source}: --columns {counts}. Name every field, in order.")
    is_header = list(map(plain, first.header[: len(header)])) == list(map(plain, header))
    header_line = first.header_line if is_header else first.header_line - 1
    return TableLayout(header, first.separator, header_line)


def refuse_missing_header(source: str, stream: TextIO) -> None:
    """Refuse a file in which no header was recognised, if its first line looks like data."""
    first = find_layout(source, stream, known=())
    if sum(cell.strip()[:1].isdigit() for cell in first.header) >= 2:
        raise InputError(
            f"{source}: there is no header, and line {first.header_line} has {len(first.header)} "
            "fields. Name them all, in order, with --columns A,B,C (for sacct, the list that "
            "--format was given)."
        )


def refuse_second_header(where: str, row: Sequence[str], header: Sequence[str]) -> None:
    """Refuse a row that shares most of the header's names, as that of a joined file would."""
    if sum(cell[:1].isalpha() for cell in {*row} & {*header}) > max(2, len(header) / 2):
        raise InputError(
            f"{where}: a second header, with other columns or in another order. "
            "Join only files that have the same header."
        )


# Reading the rows.


def refuse_too_long(source: str, stream: TextIO, max_rows: int = MAX_ROWS) -> None:
    """Refuse a file with far too many lines before any is parsed, and rewind it."""
    stream.seek(0)
    lines = sum(text.count("\n") for text in iter(lambda: stream.read(2**20), ""))
    if lines > 2 * max_rows + 200:  # blank lines may double the count
        raise InputError(_TOO_LONG.format(source, max_rows))
    stream.seek(0)


def read_rows(
    source: str, stream: TextIO, layout: TableLayout, headings: Headings, max_rows: int = MAX_ROWS
) -> Table:
    """Read the wanted columns of a delimited file whose layout has been found."""
    refuse_too_long(source, stream, max_rows)
    positions = headings.locate(source, layout.header)
    # A row that starts with # is a comment, unless it may be a name, as #7, or is an error: #REF!
    starts_with_number = any(headings.is_numeric(name) for name in positions if not positions[name])
    comment = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])" if starts_with_number else r"\s*#[\s#]")
    hash_rows: dict[str, int] = {}
    rows = _data_rows(source, stream, layout, comment, hash_rows)
    try:
        table = table_from_rows(source, layout.header, rows, headings, max_rows, layout.separator)
    except csv.Error as error:
        raise InputError(f"{source}: not a readable table ({error}). Save it as CSV.") from None
    table.warnings += tuple(Diagnostic(code, WARNING, line=at) for code, at in hash_rows.items())
    return table


def table_from_rows(
    source: str,
    header: Sequence[str],
    rows: Iterable[tuple[int, Sequence[str]]],
    headings: Headings,
    max_rows: int = MAX_ROWS,
    separator: str = ",",
    place: str = "line",
) -> Table:
    """Collect the wanted columns of rows that are already split into cells.

    `headings` says which of the `header`'s names are wanted, and what to call them. Each row must
    be as long as the header, and comes with its number, which errors give after the word `place`.
    """
    positions, lines = headings.locate(source, header), array("q")
    columns: dict[str, list[str]] = {name: [] for name in positions}
    appenders = [(columns[name].append, position) for name, position in positions.items()]
    for line, row in islice(rows, max_rows + 1):
        lines.append(line)
        for append, position in appenders:
            append(row[position])
    if len(lines) > max_rows:
        raise InputError(_TOO_LONG.format(source, max_rows))
    labels = {name: header[position].strip() for name, position in positions.items()}
    warnings = tuple(headings.misspellings(header, positions))
    numeric = list(filter(headings.is_numeric, columns))
    table = Table(source, separator, header, labels, columns, lines, warnings, place, numeric)
    if len(lines) > 1 and plain(row[0]) in ("total", "totals", "grandtotal", "sum"):
        _check_totals_row(table, row[0])
    return table


def _check_totals_row(table: Table, name: str) -> None:
    """Refuse a last row with a name such as `Total`, if most of its numbers add up those above."""
    is_sum = []
    for column in table.numeric:
        with suppress(InputError):
            *above, last = table.durations_s(column, 1.0)
            if last > 0:
                is_sum.append(np.isclose(last, np.nansum(above), rtol=0.005))
    if 2 * sum(is_sum) > len(is_sum):
        cause = f"the last row, {name!r}, looks like totals"
        raise InputError(f"{table.source}: {cause}. Delete it, or else rename it.")
    if plain(name) != "sum" or (any(is_sum) and len(table) > 2):  # `sum` may well be a task
        warning = Diagnostic("tables.totals_row", WARNING, source=table.source, name=name)
        table.warnings += (warning,)


def _data_rows(
    source: str,
    stream: TextIO,
    layout: TableLayout,
    comment: re.Pattern[str],
    hash_rows: dict[str, int],
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row with its line number, less blank rows, comments and repeats of the header.

    For rows that start with # and may be misread, `hash_rows` gets a warning's code and first line.
    """
    header, separator, width = layout.header, layout.separator, len(layout.header)
    named_width = max((at for at, name in enumerate(header, 1) if name.strip()), default=0)
    names, last_line, text = set(header), layout.header_line, ""

    def lines() -> Iterator[str]:
        nonlocal text  # the line as it is in the file, which shows whether a # was quoted
        for raw_line in islice(stream, layout.header_line, None):
            text = raw_line
            yield raw_line

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True)
    for row in reader:
        line, last_line = last_line + 1, layout.header_line + reader.line_num
        has_text = row and (row[0].strip() or "".join(row).strip())
        if not has_text or row == header:
            continue
        if row[0] in names:
            refuse_second_header(f"{source}, line {line}", row, header)
        if last_line > line and any(cell.count(separator) >= width - 1 > 0 for cell in row):
            cause = "a quote opens here and swallows the rows below"
            raise InputError(f"{source}, line {line}: {cause}. Close it.")
        if len(row) != width:
            if row[0].startswith(("#", "```")):
                continue
            if len(row) < named_width or "".join(row[width:]).strip():
                fix = f"Give the row one cell a column, and quote any that holds {separator!r}."
                cause = f"{len(row)} cells under a header of {width}"
                raise InputError(f"{source}, line {line}: {cause}. {fix}")
        if "#" in row[0] and text.lstrip().startswith("#"):
            if comment.match(text):
                if any(row[1:]):
                    hash_rows.setdefault("tables.hash_rows_skipped", line)
                continue
            if any(row[1:]) and not row[0][1:].isdigit():
                hash_rows.setdefault("tables.hash_rows_read", line)
        yield line, row
