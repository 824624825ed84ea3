"""The lines that nccl-tests printed, without what launchers and NCCL itself put among them.

A row is printed in pieces, so a prefix or a message can land anywhere in it, even in a number.
"""

import re
import string
from collections import Counter
from collections.abc import Iterator
from functools import cache, partial

TYPE = r"(?:u?int\d{0,2}|char|half|b?float\d{0,2}|double|(?:bf|fp?)\d\w{0,12})"
RANK = (
    r"Rank\s++(?P<rank>\d{1,9})\s++(?:Group\s++(?P<group>-?\d{1,10})\s++)?"
    r"(?:Pid\s++(?P<pid>\d{1,10})\s++)?on\s++(?P<host>\S{1,255}+)\s++device"
)
_COMMENT = re.compile(r"#\s{0,3}(?:Rank\s|nThread\s|Using devices|Collective test|Out of bounds)")
_COLOUR = re.compile(r"\x1b\[[\d;]{0,20}[A-Za-z]")
_LEVEL = re.compile(r"NCCL (?:INFO|WARN|TRACE|CALL)\b")
_SENDER = re.compile(r":\d{1,10}:\d{1,10} (?:\[\d{1,4}\] (?:\S+ ){0,2})?$")
_STAMP = re.compile(
    r"(?:\[[^\[\]]{1,60}\]|(?:\d{4}[-/]\d\d[-/]\d\d[ T_])?\d\d:\d\d:\d\d(?:[.,]\d{1,9})?"
    r"(?:Z|[-+]\d\d:?\d\d)?|\d{10}\.\d{3,9}) ?$"
)
# Another rank's message may itself be cut short by what the test prints.
_PRINTED = re.compile(
    rf"{_COMMENT.pattern}|(?<!\s)\s++(?:\d++\s++\d++\s++{TYPE}\s|[\d.]++(?:\s++\d++\.\d++){{2}}\s)"
)
_IN_A_HOST = string.ascii_letters + string.digits + "._-"
_LONGEST_PREFIX = 300
_MOST_PREFIXES = 8


def own_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each whole line, with the number of the line in the file on which it starts."""
    text = _COLOUR.sub("", text).replace("\xa0", " ")
    lines = re.split(r"\r{0,2}\n|\r", text)
    at_start, inside = _prefixes(lines)
    hosts = {found["host"] for found in re.finditer(RANK, text)}
    before_host = cache(partial(_before_host, hosts | {host.split(".")[0] for host in hosts}))

    def bare(line: str) -> str:
        return inside.sub("", at_start.sub("", line))

    first, pieces, is_ended = 1, list[str](), False
    for number, line in enumerate(lines, 1):
        piece, level = line, _LEVEL.search(line)
        if level:
            piece = line[: level.start()]
            if sender := _SENDER.search(piece, max(0, len(piece) - _LONGEST_PREFIX)):
                start = piece[: sender.start()].rstrip(_IN_A_HOST)
                piece = start + before_host(piece[len(start) : sender.start()])
            piece = bare(piece)
            if sender and (stamp := _STAMP.search(piece, max(0, len(piece) - 64))):
                piece = piece[: stamp.start()]
        else:
            piece = bare(piece)
        # A warning begins with a line end of its own.
        if is_ended and not (level and level[0].endswith("WARN") and not piece):
            yield first, "".join(pieces)
            pieces = []
        if not (pieces and pieces[0]):
            first, pieces = number, []
        printed = level and _PRINTED.search(rest := bare(line[level.end() :]))
        pieces.append(piece + rest[printed.start() :] if printed else piece)
        is_ended = bool(printed or not level)
    yield first, "".join(pieces)


def _before_host(hosts: set[str], word: str) -> str:
    """A message starts with its host, which is glued to whatever was printed last."""
    for start in range(max(0, len(word) - 255), len(word)):
        if word[start:] in hosts:
            return word[:start]
    return word[: len(word) - len(word.lstrip("-." + string.digits))]


def _prefixes(lines: list[str]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Whatever stands before the test's own comments: as it starts a line, and inside one."""
    seen = Counter(
        _pattern_of(line[: comment.start()])
        for line in lines
        if (comment := _COMMENT.search(line, 0, _LONGEST_PREFIX))
        and line[: comment.start()].strip()
        and not _LEVEL.search(line, 0, comment.start())
    )
    # Longest first, since one may be another's beginning.
    usual = sorted(dict(seen.most_common(_MOST_PREFIXES)), key=lambda pair: -len(pair[0]))
    at_start = "|".join(pattern for pattern, _ in usual) or "(?!)"
    inside = "|".join(pattern for _, pattern in usual if pattern) or "(?!)"
    return re.compile(f"^(?:{at_start})"), re.compile(inside)


def _pattern_of(prefix: str) -> tuple[str, str]:
    """Its numbers are ranks or times, and vary. Inside a line it must not pass for figures."""
    padded_number = r" {0,9}+\d{1,20}+"
    lead = found[0] if (found := re.match(r" *\d+", prefix)) else ""
    rest = padded_number.join(map(re.escape, re.split(r" {0,9}\d{1,20}", prefix[len(lead) :])))
    if not lead:
        return rest, rest if re.search(r"[^\d\s.-]", prefix) else ""
    # Inside a line, only its width parts a leading number from the digits before it.
    is_distinct = re.search(r"[^\d\s.-]|\d{10}\.", prefix)
    return padded_number + rest, rf"[ \d]{{{len(lead) - 1}}}\d{rest}" if is_distinct else ""
