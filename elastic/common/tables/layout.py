"""Finding the separator, the header and the data rows of a delimited file."""

import csv
import re
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import TextIO

import numpy as np

from elastic.common.diagnostics import WARNING, Diagnostic
from elastic.common.errors import InputError
from elastic.common.files import open_text, shown
from elastic.common.tables.headings import Headings, plain
from elastic.common.tables.table import Table

MAX_ROWS = 5_000_000
_SEPARATORS = ",;\t|"
_HEADER_SEARCH_LINES, _HEADER_CHARACTERS = 100, 2**16
_TOO_LONG = "{}: over the limit of {:,} rows. Split the file."


@dataclass(frozen=True)
class TableLayout:
    header: list[str]
    separator: str
    header_line: int
    """0 if the file has none."""


def read_table(
    path: Path,
    spellings: Mapping[str, Sequence[str]],
    max_rows: int = MAX_ROWS,
    *,
    numbered: bool = False,
) -> Table:
    """A table of numbers. `spellings` and `numbered` are those of `Headings`."""
    source, headings = shown(path), Headings(spellings, numbered=numbered, numeric=spellings)
    with open_text(path) as stream:
        layout = find_layout(source, stream, headings.known())
        return read_rows(source, stream, layout, headings, max_rows)


def find_layout(
    source: str, stream: TextIO, known: Collection[str], header: Sequence[str] | None = None
) -> TableLayout:
    """The line and separator that reveal the most known columns, or that suit a given `header`."""
    stream.seek(0)
    top = [line[:_HEADER_CHARACTERS] for line in islice(stream, _HEADER_SEARCH_LINES)]
    layouts = [
        TableLayout(next(csv.reader([line], delimiter=mark, skipinitialspace=True)), mark, number)
        for (number, line), mark in product(enumerate(top, 1), _SEPARATORS)
        if line.strip()
    ]
    if not layouts:
        raise InputError(f"{source}: the file is empty. It needs a header and at least one row.")

    def merit(layout: TableLayout) -> tuple[int, ...]:
        found = len(set(map(plain, layout.header)).intersection(known))
        is_plain, cells = not layout.header[0].startswith("#"), len(layout.header)
        return found > 1 and is_plain, found, cells > 1, -layout.header_line, cells

    if header:
        return _under(source, list(header), layouts)
    best = max(layouts, key=merit)
    for above in layouts:  # which would be passed over as a title, with all its rows
        if above.header_line < best.header_line - 1 and above.header[0] in best.header:
            refuse_second_header(f"{source}, line {best.header_line}", best.header, above.header)
    return best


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
    splits = ([layout for layout in layouts if layout.separator == mark] for mark in _SEPARATORS)
    lines = max(splits, key=lambda split: sum(len(line.header) for line in split))
    # A spreadsheet pads a title to the width of the rows.
    wide = (line for line in lines if 2 * len(line.header) > len(header))
    first = next((line for line in wide if any(line.header[1:])), lines[0])
    usual = sorted((line.header for line in lines), key=len)[len(lines) // 2]
    if len(usual) < len(header) or any(usual[len(header) :]):
        counts = f"names {len(header)} fields, but a usual line has {len(usual)}"
        raise InputError(f"{source}: --columns {counts}. Name every field, in order.")
    repeats_it = list(map(plain, first.header[: len(header)])) == list(map(plain, header))
    return TableLayout(header, first.separator, first.header_line - (not repeats_it))


def refuse_too_long(source: str, stream: TextIO, max_rows: int = MAX_ROWS) -> None:
    stream.seek(0)
    if sum(text.count("\n") for text in iter(lambda: stream.read(2**20), "")) > 2 * max_rows + 200:
        raise InputError(_TOO_LONG.format(source, max_rows))  # blank lines may double the count
    stream.seek(0)


def read_rows(
    source: str, stream: TextIO, layout: TableLayout, headings: Headings, max_rows: int = MAX_ROWS
) -> Table:
    refuse_too_long(source, stream, max_rows)
    places, hash_rows = headings.locate(source, layout.header), dict[str, int]()
    # A row that starts with # is a comment, unless it may be a name, as #7, or is an error: #REF!
    is_number = any(places.get(name) == 0 for name in (*headings.units, *headings.numeric))
    comment = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])" if is_number else r"\s*#[\s#]")
    rows = _data_rows(source, islice(stream, layout.header_line, None), layout, comment, hash_rows)
    try:
        table = table_of(source, layout.header, rows, headings, max_rows, layout.separator)
    except csv.Error as error:
        raise InputError(f"{source}: not a readable table ({error}). Save it as CSV.") from None
    table.warnings += tuple(Diagnostic(code, WARNING, line=at) for code, at in hash_rows.items())
    return table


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
    positions, lines = headings.locate(source, header), array("q")
    columns: dict[str, list[str]] = {name: [] for name in positions}
    appenders = [(columns[name].append, at) for name, at in positions.items()]
    for line, row in islice(rows, max_rows + 1):
        lines.append(line)
        for append, at in appenders:
            append(row[at])
    if len(lines) > max_rows:
        raise InputError(_TOO_LONG.format(source, max_rows))
    labels = {name: header[at].strip() for name, at in positions.items()}
    warnings = tuple(headings.near_misses(header, positions))
    numeric = [c for c in columns if c in (*headings.units, *headings.numeric) or c.isdecimal()]
    table = Table(source, separator, header, labels, columns, lines, warnings, place, numeric)
    if lines[1:] and plain(row[0]) in ("total", "totals", "grandtotal", "sum"):
        _check_totals(table, row[0])
    return table


def _check_totals(table: Table, name: str) -> None:
    """A last row of this name may be a job or a category, so its numbers decide."""
    sums = []
    for column in table.numeric:
        with suppress(InputError):
            *above, last = table.durations_s(column, 1.0)
            sums += [np.isclose(last, np.nansum(above), rtol=0.005)] if last > 0 else []
    if 2 * sum(sums) > len(sums):
        cause = f"the last row, {name!r}, looks like totals"
        raise InputError(f"{table.source}: {cause}. Delete it, or else rename it.")
    if plain(name) != "sum" or (any(sums) and len(table) > 2):
        totals = Diagnostic("tables.totals_row", WARNING, source=table.source, name=name)
        table.warnings += (totals,)


def refuse_second_header(where: str, row: Sequence[str], header: Sequence[str]) -> None:
    """For a row that is not the header again, but may be that of a file that was joined on."""
    if sum(cell[:1].isalpha() for cell in {*row} & {*header}) > max(2, len(header) / 2):
        raise InputError(
            f"{where}: a second header, with other columns or in another order. "
            "Join only files that have the same header."
        )


def _data_rows(
    source: str,
    lines: Iterable[str],
    layout: TableLayout,
    comment: re.Pattern[str],
    hash_rows: dict[str, int],
) -> Iterator[tuple[int, list[str]]]:
    """Each row with its line number, less blank rows, comments and repeats of the header.

    For rows that start with # and may be misread, `hash_rows` gets a warning's code and first line.
    """
    header, separator, width = layout.header, layout.separator, len(layout.header)
    line, text = layout.header_line, ""
    texts = ((text := raw) for raw in lines)
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True)
    named_width = max((at for at, name in enumerate(header, 1) if name.strip()), default=0)
    names = set(header)
    for row in reader:
        start, line = line + 1, layout.header_line + reader.line_num
        if not (row and (row[0].strip() or "".join(row).strip())) or row == header:
            continue
        if row[0] in names:
            refuse_second_header(f"{source}, line {start}", row, header)
        if line > start and any(part.count(separator) >= width - 1 > 0 for part in row):
            cause = "a quote opens here and swallows the rows below"
            raise InputError(f"{source}, line {start}: {cause}. Close it.")
        if len(row) != width:
            if row[0].startswith(("#", "```")):
                continue
            if len(row) < named_width or "".join(row[width:]).strip():
                fix = f"Give the row one cell a column, and quote any that holds {separator!r}."
                cause = f"{len(row)} cells under a header of {width}"
                raise InputError(f"{source}, line {start}: {cause}. {fix}")
        if "#" in row[0] and text.lstrip().startswith("#"):
            is_comment = bool(comment.match(text))
            if any(row[1:]) and (is_comment or not row[0][1:].isdigit()):
                code = "tables.hash_rows_skipped" if is_comment else "tables.hash_rows_read"
                hash_rows.setdefault(code, start)
            if is_comment:
                continue
        yield start, row
