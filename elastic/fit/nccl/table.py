"""The runs in what nccl-tests prints: comments, then a row for each message size.

A row is bytes, count and type, then the op and the root where the version has them. Time, algbw,
busbw and errors follow twice: out of place, then in place. Other columns are passed over.
"""

import re
from bisect import bisect_right
from itertools import accumulate, chain, pairwise

from elastic.fit.nccl.lines import RANK, TYPE, own_lines
from elastic.fit.nccl.runs import REDUCTIONS, NcclRun, RankLine, TimedRow

_DECIMAL = r"\d{1,9}+\.\d{1,9}+"
_NUMBER = r"\d{1,12}+(?:\.\d{1,9}+)?+(?:e[+-]?\d\d?)?+"
_OP = f"(?:{'|'.join(REDUCTIONS)})"
_MARK = re.compile(
    "|".join(
        f"(?P<{kind}>{pattern})"
        for kind, pattern in {
            "start": r"Collective test starting:[^\S\n]*+(?P<program>\S{1,255})",
            "header": r"nThread\s++\d++\s++nGpus",
            "device": RANK,
            "cut_device": r"(?<=#  )Rank\s++\d",
            "cputime": r"cputime\s++algbw",
            "check": r"Out of bounds values\s*+:\s*+(?P<wrong>\d++)",
            "failure": r"(?P<what>Avg bus bandwidth|Bitwise mismatches)\s*+:\s*+\S++ FAILED"
            r"|Test (?:\w{1,9} )?failure",
            "row": rf"(?<![\d.])(?P<size>\d{{1,18}}+)\s++(?P<count>\d{{1,18}}+)\s++{TYPE}"
            rf"(?![a-z])(?:\s++(?P<op>{_OP}|none)(?![a-z]))?",
            # What is left of a damaged row: its first two numbers, or its type and op.
            "stump": rf"^[^\S\n]*+\d{{4,}}+"
            rf"(?:[^\S\n]++\d++(?![.:/-]|\s++{TYPE}|\s++{_DECIMAL})|\s*+\Z)",
            "tail": rf"(?<!\S)(?:{TYPE}\s{{2}}\s*+{_OP}"
            rf"|{_OP}\s++(?:-1(?!\d)|{_NUMBER}\s++{_DECIMAL}))",
        }.items()
    ),
    re.M,
)
# `errors` is a count of wrong values. Old versions print the largest error there, as 2e-07.
_FIGURES = re.compile(
    rf"(?<=\s)(?=(?P<time>{_NUMBER})\s++(?P<algbw>{_DECIMAL})\s++(?P<busbw>{_DECIMAL})"
    rf"(?P<errors>[^\S\n]++(?:\d++|{_DECIMAL}e\+\d\d)(?!\S))?)"
)
_A_FIGURE = re.compile(rf"(?<!\S){_DECIMAL}(?!\S)")
_ROWS = ("row", "stump", "tail")


def runs_in_text(text: str) -> list[NcclRun]:
    numbers, lines = zip(*own_lines(text), strict=True)
    ends, text = list(accumulate(len(line) + 1 for line in lines)), "\n".join(lines)
    runs, has_rows, last = [NcclRun()], False, None
    for mark, following in pairwise(chain(_MARK.finditer(text), [None])):
        assert mark
        kind = mark.lastgroup
        is_new = has_rows or (runs[-1].ranks and kind != "device")
        if kind in ("start", "header", "device") and is_new:
            runs.append(NcclRun())
            has_rows = False
        run = runs[-1]
        if kind == "start":
            run.program = mark["program"].rpartition("/")[2]
        elif kind == "device":
            pid = int(mark["pid"]) if mark["pid"] else None
            run.ranks.append(
                RankLine(int(mark["rank"]), int(mark["group"] or 0), pid, mark["host"])
            )
        elif kind == "cut_device":
            run.has_cut_rank |= not has_rows
        elif kind == "cputime":
            run.times_the_cpu = True
        elif kind == "check":
            run.has_wrong_values |= bool(mark["wrong"].strip("0"))
        elif kind == "failure":
            run.other_failure = f"{mark['what']} FAILED" if mark["what"] else mark[0]
        elif kind in _ROWS:
            has_rows = True
            body = text[mark.end() : following.start() if following else None]
            is_told = kind == "tail" and last == "broken"
            is_read = kind == "row" and _add_row(run, mark, body)
            if not (is_read or is_told):
                run.unread.append(f"line {numbers[bisect_right(ends, mark.start())]}")
            kind = "read" if is_read or kind == "tail" else "broken"
        last = kind
    return runs


def _add_row(run: NcclRun, head: re.Match[str], body: str) -> bool:
    """Whether it could be read. Other programs' text may stand between its head and its figures."""
    size_bytes, count = int(head["size"]), int(head["count"])
    if size_bytes == count == 0:
        return True
    if not 0 < count <= size_bytes or size_bytes % count:
        return False
    halves = []
    for found in _FIGURES.finditer(body):
        figures = map(float, found.group("time", "algbw", "busbw"))
        if (row := TimedRow(size_bytes, head["op"], False, *figures)).adds_up:
            halves.append((row, found))
            run.has_wrong_values |= float(found["errors"] or 0) > 0
    if not halves:
        return False
    row, found = halves[0]
    if _has_lost_figures(body[: found.start()]):
        return False
    has_root = re.match(r"\s++\d++\s", body[: found.start()]) is not None
    run.rows.append(row._replace(has_root=has_root))
    return True


def _has_lost_figures(gap: str) -> bool:
    """Whether what lies between a row's head and its time holds a piece of it, or an earlier time.

    A small message's bandwidths are 0.00, so any piece of its time would add up.
    """
    words = gap.split()
    if gap.endswith("\n") and any(word[0].isdigit() for word in words):
        return True
    return bool(_A_FIGURE.search(gap)) or (len(words) > 1 and words[-1].isdigit())
