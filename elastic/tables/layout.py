"""Finding the separator, the header and the data rows of a delimited file."""

import csv
import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from itertools import chain, islice
from pathlib import Path

from elastic.errors import InputError
from elastic.files import open_text
from elastic.tables.table import Table

MAX_ROWS = 5_000_000
_SEPARATORS = ",;\t|"
_HEADER_SEARCH_LINES = 100
_COUNT_HEADING = re.compile(r"(?:gpus?\W*_?)?(\d+(?:\.\d*)?(?:e\+?\d+)?)[\sx_]*(?:gpus?)?", re.I)
_TOTALS = {"total", "totals", "grand_total", "sum"}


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
    with open_text(path) as stream:
        top = list(islice(stream, _HEADER_SEARCH_LINES))
        if not any(line.strip() for line in top):
            raise InputError(f"{path}: the file is empty. It needs a header and at least one row.")
        try:
            header_line, separator, header = _find_header(top, spellings)
            rows = _data_rows(
                path, chain(top[header_line:], stream), separator, header_line, header
            )
            names = [(numbered and _count_in(cell)) or _plain(cell) for cell in header]
            if numbered:
                spellings = {**spellings, **dict.fromkeys(filter(str.isdecimal, names), ())}
            positions = _locate(path, names, spellings)
            lines = array("q")
            columns: dict[str, list[str]] = {name: [] for name in positions}
            appenders = [(columns[name].append, at) for name, at in positions.items()]
            for line, row in islice(rows, max_rows + 1):
                lines.append(line)
                for append, at in appenders:
                    append(row[at])
        except csv.Error as error:
            raise InputError(f"{path}: not a readable table ({error}). Save it as CSV.") from None
    if len(lines) > max_rows:
        raise InputError(f"{path}: over the limit of {max_rows:,} rows. Split the file.")
    labels = {name: header[at].strip() for name, at in positions.items()}
    warnings = tuple(_near_misses(header, positions, spellings))
    return Table(path, separator, header, labels, columns, lines, warnings)


def _near_misses(
    header: Sequence[str], positions: Mapping[str, int], spellings: Mapping[str, Sequence[str]]
) -> Iterator[str]:
    """A misspelt optional column would otherwise change the result without a word."""
    absent = {
        name: ours
        for ours in spellings
        if ours not in positions
        for name in (ours, *spellings[ours])
    }
    for at, cell in enumerate(header):
        close = get_close_matches(_plain(cell), absent, n=1, cutoff=0.85)
        if close and at not in positions.values():
            yield f"The column {cell.strip()} is not used. If it is {absent[close[0]]}, rename it."


def _plain(name: str) -> str:
    """`Submit Time (s)`, `submit-time` and `SubmitTime` are all `submit_time`."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", unicodedata.normalize("NFKC", name))
    name = re.sub(r"[\W_]+", "_", name.lower().replace("/", " per ")).strip("_")
    return re.sub(r"(?<!_per)_(s|sec|seconds)$", "", name)


def _find_header(
    top: Sequence[str], spellings: Mapping[str, Sequence[str]]
) -> tuple[int, str, list[str]]:
    """The line and separator that reveal the most known columns. Titles above it are skipped."""
    known = {name for ours, others in spellings.items() for name in (ours, *others)}
    readings = (
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(top, 1)
        if line.strip()
        for separator in _SEPARATORS
    )

    def merit(reading: tuple[int, str, list[str]]) -> tuple[bool, int, bool]:
        cells = reading[2]
        found = len(known & set(map(_plain, cells)))
        return found > 1 and not cells[0].startswith("#"), found, len(cells) > 1

    return max(readings, key=merit)


def _count_in(name: str) -> str | None:
    """`8`, `8.0` and `8 GPUs` are all `8`."""
    number = _COUNT_HEADING.fullmatch(name.strip())
    return str(int(float(number[1]))) if number and float(number[1]).is_integer() else None


def _locate(
    path: Path, names: Sequence[str], spellings: Mapping[str, Sequence[str]]
) -> dict[str, int]:
    positions = {}
    for ours, others in spellings.items():
        found = next((name for name in (ours, *others) if name in names), None)
        if found is None:
            continue
        if names.count(found) > 1:
            raise InputError(f"{path}: two columns are named {found}. Rename or remove one.")
        positions[ours] = names.index(found)
    return positions


def _data_rows(
    path: Path, lines: Iterable[str], separator: str, header_line: int, header: Sequence[str]
) -> Iterator[tuple[int, list[str]]]:
    """Each row with its line number, less blank rows, comments and repeats of the header."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    width = len(header)
    named_width = max((at for at, name in enumerate(header, 1) if name.strip()), default=0)
    line, last = header_line, [""]
    for row in reader:
        start, line = line + 1, header_line + reader.line_num
        if not (row and (row[0].strip() or "".join(row).strip())) or row == header:
            continue
        if line > start and any(part.count(separator) >= width - 1 > 0 for part in row):
            raise InputError(
                f"{path}, line {start}: a quote opens here and swallows the rows below. Close it."
            )
        if len(row) != width:
            if row[0].startswith(("#", "```")):
                continue
            if len(row) < named_width or "".join(row[width:]).strip():
                raise InputError(
                    f"{path}, line {start}: {len(row)} cells under a header of {width}. Give the "
                    f"row one cell a column, and quote any that holds {separator!r}."
                )
        last = row
        yield start, row
    if _plain(last[0]) in _TOTALS:
        raise InputError(f"{path}: the last row, {last[0]!r}, looks like totals. Delete it.")
