"""Reading the text that nccl-tests prints: comments, and then a row for each message size.

A row is bytes, count and type, then the op and the root where the version has them. Time, algbw,
busbw and errors follow twice: out of place, then in place. Other columns are passed over.

A row is printed in pieces, so a launcher's prefix or a message from NCCL can land anywhere in it,
even in a number. Those are removed first, and the clean text is then scanned for tokens.
"""

import re
import string
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import cache, partial
from itertools import accumulate, zip_longest

from elastic.fit.nccl.runs import REDUCTIONS, NcclRun, RankLine, TimedRow

_TYPE = r"(?:u?int\d{0,2}|char|half|b?float\d{0,2}|double|(?:bf|fp?)\d\w{0,12})"
_RANK = (
    r"Rank\s++(?P<rank>\d{1,9})\s++(?:Group\s++(?P<group>-?\d{1,10})\s++)?"
    r"(?:Pid\s++(?P<pid>\d{1,10})\s++)?on\s++(?P<host>\S{1,255}+)\s++device"
)
_DECIMAL = r"\d{1,9}+\.\d{1,9}+"
_NUMBER = r"\d{1,12}+(?:\.\d{1,9}+)?+(?:e[+-]?\d\d?)?+"
_OP = f"(?:{'|'.join(REDUCTIONS)})"
_TOKEN = re.compile(
    "|".join(
        f"(?P<{kind}>{pattern})"
        for kind, pattern in {
            "start": r"Collective test starting:[^\S\n]*+(?P<program>\S{1,255})",
            "header": r"nThread\s++\d++\s++nGpus",
            "device": _RANK,
            "cut_device": r"(?<=#  )Rank\s++\d",
            "cputime": r"cputime\s++algbw",
            "check": r"Out of bounds values\s*+:\s*+(?P<wrong>\d++)",
            "failure": r"(?P<what>Avg bus bandwidth|Bitwise mismatches)\s*+:\s*+\S++ FAILED"
            r"|Test (?:\w{1,9} )?failure",
            "row": rf"(?<![\d.])(?P<size>\d{{1,18}}+)\s++(?P<count>\d{{1,18}}+)\s++{_TYPE}"
            rf"(?![a-z])(?:\s++(?P<op>{_OP}|none)(?![a-z]))?",
            # What is left of a damaged row: its first two numbers, or its type and op.
            "row_start": rf"^[^\S\n]*+\d{{4,}}+"
            rf"(?:[^\S\n]++\d++(?![.:/-]|\s++{_TYPE}|\s++{_DECIMAL})|\s*+\Z)",
            "row_end": rf"(?<!\S)(?:{_TYPE}\s{{2}}\s*+{_OP}"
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
_ROW_TOKENS = ("row", "row_start", "row_end")

# What launchers and NCCL put among the lines.
_COMMENT = re.compile(r"#\s{0,3}(?:Rank\s|nThread\s|Using devices|Collective test|Out of bounds)")
_COLOUR = re.compile(r"\x1b\[[\d;]{0,20}[A-Za-z]")
_LOG_LEVEL = re.compile(r"NCCL (?:INFO|WARN|TRACE|CALL)\b")
_SENDER = re.compile(r":\d{1,10}:\d{1,10} (?:\[\d{1,4}\] (?:\S+ ){0,2})?$")
_TIMESTAMP = re.compile(
    r"(?:\[[^\[\]]{1,60}\]|(?:\d{4}[-/]\d\d[-/]\d\d[ T_])?\d\d:\d\d:\d\d(?:[.,]\d{1,9})?"
    r"(?:Z|[-+]\d\d:?\d\d)?|\d{10}\.\d{3,9}) ?$"
)
# Another rank's message may itself be cut short by what the test prints.
_TEST_OUTPUT = re.compile(
    rf"{_COMMENT.pattern}|(?<!\s)\s++(?:\d++\s++\d++\s++{_TYPE}\s|[\d.]++(?:\s++\d++\.\d++){{2}}\s)"
)
_HOST_CHARACTERS = string.ascii_letters + string.digits + "._-"
_LONGEST_PREFIX = 300
_MOST_PREFIXES = 8


def runs_in_text(text: str) -> list[NcclRun]:
    """Every run in a log, of whichever collective. A header after any rows starts a new run."""
    line_numbers, lines = zip(*_clean_lines(text), strict=True)
    line_ends, text = list(accumulate(len(line) + 1 for line in lines)), "\n".join(lines)
    tokens = list(_TOKEN.finditer(text))
    runs, has_rows, follows_damage = [NcclRun()], False, False
    for token, following in zip_longest(tokens, tokens[1:]):
        kind = token.lastgroup
        is_over = has_rows or (runs[-1].ranks and kind != "device")
        if kind in ("start", "header", "device") and is_over:
            runs.append(NcclRun())
            has_rows = False
        run, is_damaged = runs[-1], False
        if kind == "start":
            run.program = token["program"].rpartition("/")[2]
        elif kind == "device":
            rank, group = int(token["rank"]), int(token["group"] or 0)
            pid = int(token["pid"]) if token["pid"] else None
            run.ranks.append(RankLine(rank, group, pid, token["host"]))
        elif kind == "cut_device":
            run.has_cut_rank |= not has_rows
        elif kind == "cputime":
            run.times_the_cpu = True
        elif kind == "check":
            run.has_wrong_values |= bool(token["wrong"].strip("0"))
        elif kind == "failure":
            run.other_failure = f"{token['what']} FAILED" if token["what"] else token[0]
        elif kind in _ROW_TOKENS:
            has_rows = True
            body = text[token.end() : following.start() if following else None]
            is_damaged = kind == "row_start" or (kind == "row" and not _add_row(run, token, body))
            # The end of a row whose start was just counted as damaged is not counted again.
            if is_damaged or (kind == "row_end" and not follows_damage):
                run.unread.append(f"line {line_numbers[bisect_right(line_ends, token.start())]}")
        follows_damage = is_damaged
    return runs


def _add_row(run: NcclRun, head: re.Match[str], body: str) -> bool:
    """Add a row to the run, and return whether it could be read.

    Other programs' text may stand in `body`, between the row's head and its figures.
    """
    size_bytes, count = int(head["size"]), int(head["count"])
    if size_bytes == count == 0:
        return True
    if not 0 < count <= size_bytes or size_bytes % count:
        return False
    timings = []
    for found in _FIGURES.finditer(body):
        figures = map(float, found.group("time", "algbw", "busbw"))
        row = TimedRow(size_bytes, head["op"], False, *figures)
        if row.is_consistent:
            timings.append((row, found))
            run.has_wrong_values |= float(found["errors"] or 0) > 0
    if not timings:
        return False
    row, found = timings[0]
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


def _clean_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line as the test printed it, with the number of the file's line on which it starts."""
    text = _COLOUR.sub("", text).replace("\xa0", " ")
    lines = re.split(r"\r{0,2}\n|\r", text)
    prefixes = _find_prefixes(lines)
    hosts = {found["host"] for found in re.finditer(_RANK, text)}
    before_host = cache(partial(_before_host, hosts | {host.split(".")[0] for host in hosts}))

    first, pieces, is_ended = 1, list[str](), False
    for number, line in enumerate(lines, 1):
        # Where NCCL logged a message, keep only what stands before its time, host and process.
        level = _LOG_LEVEL.search(line)
        piece = line[: level.start()] if level else line
        sender = level and _SENDER.search(piece, max(0, len(piece) - _LONGEST_PREFIX))
        if sender:
            start = piece[: sender.start()].rstrip(_HOST_CHARACTERS)
            piece = start + before_host(piece[len(start) : sender.start()])
        piece = _remove_prefixes(piece, *prefixes)
        if sender and (timestamp := _TIMESTAMP.search(piece, max(0, len(piece) - 64))):
            piece = piece[: timestamp.start()]
        # A warning begins with a line end of its own.
        if is_ended and not (level and level[0].endswith("WARN") and not piece):
            yield first, "".join(pieces)
            pieces = []
        if not (pieces and pieces[0]):
            first, pieces = number, []
        is_ended = level is None  # otherwise the line end is the message's
        if level:
            message = _remove_prefixes(line[level.end() :], *prefixes)
            if output := _TEST_OUTPUT.search(message):
                piece, is_ended = piece + message[output.start() :], True
        pieces.append(piece)
    yield first, "".join(pieces)


def _before_host(hosts: set[str], word: str) -> str:
    """Remove from a word the host name that starts a message, and was glued to what came before."""
    for start in range(max(0, len(word) - 255), len(word)):
        if word[start:] in hosts:
            return word[:start]
    return word[: len(word) - len(word.lstrip("-." + string.digits))]


def _remove_prefixes(line: str, at_start: re.Pattern[str], inside: re.Pattern[str]) -> str:
    return inside.sub("", at_start.sub("", line))


def _find_prefixes(lines: list[str]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Patterns for a launcher's prefixes: one for the start of a line, and one for inside it.

    A prefix is whatever stands before the test's own comments.
    """
    seen = Counter[tuple[str, str]]()
    for line in lines:
        comment = _COMMENT.search(line, 0, _LONGEST_PREFIX)
        prefix = line[: comment.start()] if comment else ""
        if prefix.strip() and not _LOG_LEVEL.search(prefix):
            seen[_prefix_patterns(prefix)] += 1
    # Longest first, since one may be another's beginning.
    usual = sorted(dict(seen.most_common(_MOST_PREFIXES)), key=lambda pair: -len(pair[0]))
    at_start = "|".join(pattern for pattern, _ in usual) or "(?!)"
    inside = "|".join(pattern for _, pattern in usual if pattern) or "(?!)"
    return re.compile(f"^(?:{at_start})"), re.compile(inside)


def _prefix_patterns(prefix: str) -> tuple[str, str]:
    """Patterns for one prefix, whose numbers may vary: at the start of a line, and inside one.

    The second is empty if the prefix could be mistaken for a row's figures.
    """
    padded_number = r" {0,9}+\d{1,20}+"
    leading_number = re.match(r" *\d+", prefix)
    lead = leading_number[0] if leading_number else ""
    rest = padded_number.join(map(re.escape, re.split(r" {0,9}\d{1,20}", prefix[len(lead) :])))
    if not lead:
        return rest, rest if re.search(r"[^\d\s.-]", prefix) else ""
    # Inside a line, only its width parts a leading number from the digits before it.
    is_distinct = re.search(r"[^\d\s.-]|\d{10}\.", prefix)
    return padded_number + rest, rf"[ \d]{{{len(lead) - 1}}}\d{rest}" if is_distinct else ""
