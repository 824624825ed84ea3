"""Finding the separator, the header and the data rows of a delimited file."""

import csv
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

from elastic.errors import InputError
from elastic.files import open_text, shown
from elastic.tables.headings import Headings, plain
from elastic.tables.table import Table

MAX_ROWS = 5_000_000
_SEPARATORS = ",;\t|"
_HEADER_SEARCH_LINES = 100
_TOTALS = {"total", "totals", "grandtotal", "sum"}


@dataclass(frozen=True)
class TableLayout:
    header: list[str]
    separator: str
    header_line: int
    """0 if the file has none."""
    quoted: bool = True
    """If not, a quote is text like any other, and a cell may hold the separator."""
    free_text: int | None = None
    """The column that a row's surplus cells belong to."""


def read_table(
    path: Path,
    spellings: Mapping[str, Sequence[str]],
    max_rows: int = MAX_ROWS,
    *,
    numbered: bool = False,
) -> Table:
    """Read the columns named in `spellings`, which also gives each one's other names.

    With `numbered`, columns headed by a whole number are read too, under that number.
    """
    source, headings = shown(path), Headings(spellings, numbered=numbered)
    with open_text(path) as stream:
        layout = find_layout(source, stream, headings.known())
        return read_rows(source, stream, layout, headings, max_rows)


def find_layout(
    source: str, stream: TextIO, known: Collection[str], header: Sequence[str] | None = None
) -> TableLayout:
    """The line and separator that reveal the most known columns. Titles above it are skipped.

    Given the `header` of a file that has none, only the separator is left to find.
    """
    stream.seek(0)
    top = list(islice(stream, _HEADER_SEARCH_LINES))
    if not any(line.strip() for line in top):
        raise InputError(f"{source}: the file is empty. It needs a header and at least one row.")
    try:
        layouts = [
            TableLayout(
                next(csv.reader([line], delimiter=mark, skipinitialspace=True)), mark, number
            )
            for number, line in enumerate(top, 1)
            if line.strip()
            for mark in _SEPARATORS
        ]
    except csv.Error as error:
        raise _unreadable(source, error) from None
    if header:
        return _under(source, list(header), layouts)

    def merit(layout: TableLayout) -> tuple[int, ...]:
        found = len(set(map(plain, layout.header)).intersection(known))
        is_plain, cells = not layout.header[0].startswith("#"), len(layout.header)
        return found > 1 and is_plain, found, cells > 1, -layout.header_line, cells

    return max(layouts, key=merit)


def refuse_headless(source: str, stream: TextIO) -> None:
    """For a file in which no header was recognised: does it start with data?"""
    first = find_layout(source, stream, known=())
    if sum(cell.strip()[:1].isdigit() for cell in first.header) >= 2:
        raise InputError(
            f"{source}: there is no header, and line {first.header_line} has {len(first.header)} "
            "fields. Name them all, in order, with --columns A,B,C (for sacct, the list that "
            "--format was given)."
        )


def _under(source: str, header: list[str], layouts: Sequence[TableLayout]) -> TableLayout:
    """The separator that gives the most cells, from the first line that is not a title."""
    separator = max(
        _SEPARATORS, key=lambda s: sum(len(x.header) for x in layouts if x.separator == s)
    )
    lines = [layout for layout in layouts if layout.separator == separator]
    # A spreadsheet pads a title to the width of the rows.
    wide = (line for line in lines if 2 * len(line.header) > len(header))
    first = next((line for line in wide if any(line.header[1:])), lines[0])
    usual = sorted((line.header for line in lines), key=len)[len(lines) // 2]
    if len(usual) < len(header) or any(usual[len(header) :]):
        raise InputError(
            f"{source}: --columns names {len(header)} fields, but a usual line has {len(usual)}. "
            "Name every field, in order."
        )
    repeats_it = list(map(plain, first.header[: len(header)])) == list(map(plain, header))
    return TableLayout(header, separator, first.header_line - (not repeats_it))


def read_rows(
    source: str, stream: TextIO, layout: TableLayout, headings: Headings, max_rows: int = MAX_ROWS
) -> Table:
    stream.seek(0)
    if sum(text.count("\n") for text in iter(lambda: stream.read(2**20), "")) > 2 * max_rows + 200:
        raise _too_long(source, max_rows)  # at once; blank lines may double the count
    stream.seek(0)
    rows = _data_rows(source, islice(stream, layout.header_line, None), layout)
    try:
        return table_of(source, layout.header, rows, headings, max_rows, layout.separator)
    except csv.Error as error:
        raise _unreadable(source, error) from None


def table_of(
    source: str,
    header: Sequence[str],
    rows: Iterable[tuple[int, Sequence[str]]],
    headings: Headings,
    max_rows: int = MAX_ROWS,
    separator: str = ",",
    place: str = "line",
) -> Table:
    """The wanted columns of these rows, each of which comes with its number."""
    positions = headings.locate(source, header)
    lines = array("q")
    columns: dict[str, list[str]] = {name: [] for name in positions}
    appenders = [(columns[name].append, at) for name, at in positions.items()]
    for line, row in islice(rows, max_rows + 1):
        lines.append(line)
        for append, at in appenders:
            append(row[at])
    if len(lines) > max_rows:
        raise _too_long(source, max_rows)
    labels = {name: header[at].strip() for name, at in positions.items()}
    warnings = tuple(headings.near_misses(header, positions))
    return Table(source, separator, header, labels, columns, lines, warnings, place)


def _data_rows(
    source: str, lines: Iterable[str], layout: TableLayout
) -> Iterator[tuple[int, list[str]]]:
    """Each row with its line number, less blank rows, comments and repeats of the header."""
    header, separator = layout.header, layout.separator
    quote = '"' if layout.quoted else None
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, quotechar=quote)
    width = len(header)
    named_width = max((at for at, name in enumerate(header, 1) if name.strip()), default=0)
    line, last = layout.header_line, [""]
    for row in reader:
        start, line = line + 1, layout.header_line + reader.line_num
        if not (row and (row[0].strip() or "".join(row).strip())) or row == header:
            continue
        if line > start and any(part.count(separator) >= width - 1 > 0 for part in row):
            raise InputError(
                f"{source}, line {start}: a quote opens here and swallows the rows below. Close it."
            )
        if len(row) != width:
            if row[0].startswith(("#", "```")):
                continue
            if len(row) > width and (at := layout.free_text) is not None:
                parts = slice(at, at + 1 + len(row) - width)
                row[parts] = [separator.join(row[parts])]
            elif len(row) < named_width or "".join(row[width:]).strip():
                raise InputError(
                    f"{source}, line {start}: {len(row)} cells under a header of {width}. Give the "
                    f"row one cell a column, and quote any that holds {separator!r}."
                    if layout.quoted
                    else f"{source}, line {start}: {len(row)} cells under a header of {width}. If "
                    "a job's name holds a bar or a line break, export the log without names."
                )
        last = row
        yield start, row
    if plain(last[0]) in _TOTALS:
        raise InputError(f"{source}: the last row, {last[0]!r}, looks like totals. Delete it.")


def _too_long(source: str, max_rows: int) -> InputError:
    return InputError(f"{source}: over the limit of {max_rows:,} rows. Split the file.")


def _unreadable(source: str, error: csv.Error) -> InputError:
    return InputError(f"{source}: not a readable table ({error}). Save it as CSV.")
