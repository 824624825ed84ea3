"""Splitting `sacct --parsable2`, which quotes nothing, though free text may hold bars and lines."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise

from elastic.common.errors import InputError
from elastic.common.tables.headings import plain
from elastic.common.tables.layout import refuse_second_header

_FREE_TEXT = {
    *("jobname", "comment", "admincomment", "systemcomment", "submitline", "constraints"),
    *("workdir", "extra", "container", "licenses", "stdin", "stdout", "stderr"),
}
_FIELDS_BY_SHAPE = {
    r"\d[\w+.,%\[\]:-]*": "jobid jobidraw",
    r"[A-Z_]{4,}\+?( by \d+)?": "state",
    r"[\w ,/.:+-]*\d[\w ,/.:+-]*|Unknown|None": "submit eligible start end",
    r"[\d:.-]+|INVALID": "elapsed elapsedraw suspended totalcpu",
    r"[\d:-]*|UNLIMITED|Partition_Limit|INVALID": "timelimit timelimitraw",
    r"([\d.]+[KMGTP]?)?": "nnodes ncpus alloccpus ntasks maxrss",
    r"([\w/:.-]+=[\w:.-]+(,|$))*": "alloctres reqtres tresusageinmax tresusageintot",
    r"(\d+:\d+)?": "exitcode derivedexitcode",
    r"\S*": "user group account partition qos nodelist",
}
_SHAPES = {
    field: re.compile(shape)
    for shape, fields in _FIELDS_BY_SHAPE.items()
    for field in fields.split()
}
_MOST_LINES, _MOST_SURPLUS_BARS = 500, 500


class BarredRows:
    """`used` are the places of the columns whose cells must be right."""

    def __init__(self, source: str, header: Sequence[str], used: Collection[int]) -> None:
        self._source, self._header, self._used = source, list(header), used
        names = list(map(plain, header))
        self._shapes = [_SHAPES.get(name) for name in names]
        self._shapes[-1] = self._shapes[-1] if names[-1] else re.compile("")
        self._free = [at for at, name in enumerate(names) if name in _FREE_TEXT]

    def split(self, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, list[str]]]:
        """Each row with the number of its first line."""
        start, cells, is_joined, width = 0, list[str](), False, len(self._header)
        names = set(self._header)
        for number, line in lines:
            more = line.rstrip("\r\n").split("|")
            is_noise = more == self._header or line.startswith(("#", "```"))
            if not line.strip() or (
                (is_noise or not line.strip("| \t\r\n")) and not 0 < len(cells) < width
            ):
                continue
            if more[0] in names and not is_noise:
                refuse_second_header(f"{self._source}, line {number}", more, self._header)
            if cells and number - start < _MOST_LINES and self._continues(cells, more):
                cells[-1] += " " + more[0]
                cells, is_joined = cells + more[1:], True
                continue
            if cells:
                yield start, self._row(start, cells, is_joined)
            start, cells, is_joined = number, more, False
        if cells:
            yield start, self._row(start, cells, is_joined)

    def _continues(self, cells: list[str], more: list[str]) -> bool:
        """Whether a line is the rest of a text in the row above, and not a row of its own."""
        free, width = self._free, len(self._header)
        if not free or len(cells) <= free[0]:
            return False
        if len(more) == width == len(cells):
            return False
        if len(cells) < width and len(more) < width:
            return True
        if free[0]:
            return len(more) == 1 or not self._fits(more[: free[0]], 0)
        after = free[-1] + 1
        return len(cells) < width or not self._fits(cells[len(cells) - width + after :], after)

    def _fits(self, cells: Sequence[str], first: int) -> bool:
        pairs = zip(self._shapes[first:], cells, strict=False)
        return all(not shape or shape.fullmatch(cell.strip()) for shape, cell in pairs)

    def _row(self, line: int, cells: list[str], is_joined: bool) -> list[str]:
        width = len(self._header)
        if len(cells) == width and not is_joined:
            return cells
        if len(cells) == width - 1 and not self._header[-1].strip():  # --parsable's last bar
            return [*cells, ""]
        if len(cells) == width + 1 and not cells[-1].strip() and not self._free:
            return cells[:width]
        where = f"{self._source}, line {line}"
        if not (self._free and width <= len(cells) <= width + _MOST_SURPLUS_BARS):
            raise InputError(
                f"{where}: {len(cells)} cells under a header of {width}. Correct the row. If it "
                "is the rest of a name or a submit line, export without that field."
            )
        early, late = (self._aligned(cells, from_left=side) for side in (True, False))
        fixed = set(self._used) - set(self._free)
        if early and late and self._fits(late, 0) and all(early[at] == late[at] for at in fixed):
            return late
        texts = " and ".join(self._header[at].strip() for at in self._free)
        raise InputError(
            f"{where}: bars or line breaks leave it unclear which field is which. Delete any "
            f"line that is not sacct's. If they are in {texts}, put those last in --format."
        )

    def _aligned(self, cells: list[str], *, from_left: bool) -> list[str] | None:
        """With each stretch of fields between two texts as early as it fits, or as late."""
        free, surplus = self._free, len(cells) - len(self._header)
        stretches = [(a + 1, b) for a, b in pairwise(free)]
        shifts, shift = [], 0 if from_left else surplus
        for first, end in stretches if from_left else reversed(stretches):
            tried = range(shift, surplus + 1) if from_left else range(shift, -1, -1)
            fitting = (s for s in tried if self._fits(cells[first + s : end + s], first))
            if (shift := next(fitting, -1)) < 0:
                return None
            shifts.append(shift)
        shifts = [0, *sorted(shifts), surplus]
        row = list(cells)
        for at, before, after in zip(free, shifts, shifts[1:], strict=False):
            row[at : at + 1 + after - before] = ["|".join(row[at : at + 1 + after - before])]
        return row
