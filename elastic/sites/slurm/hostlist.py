"""Slurm's short form of a list of nodes, as in `gpu[01-02,7],big`."""

import re
from collections.abc import Iterator
from itertools import islice, product

MAX_NODES = 10**6
_NO_NODES = ("", "none", "none assigned", "(null)", "unknown")


def expand_hostlist(hostlist: str) -> list[str]:
    """Each name in a hostlist, up to one more than `MAX_NODES`."""
    if hostlist.lower() in _NO_NODES:
        return []
    return list(islice(_names(hostlist), MAX_NODES + 1))


def _names(hostlist: str) -> Iterator[str]:
    for name in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", hostlist):
        parts = re.split(r"\[([^\]]*)\]", name.strip())  # those at odd positions were in brackets
        choices = [_numbers(part) if at % 2 else [part] for at, part in enumerate(parts)]
        yield from map("".join, product(*choices))


def _numbers(ranges: str) -> Iterator[str]:
    for first, last in re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", ranges):
        for number in range(int(first), int(last or first) + 1)[: MAX_NODES + 1]:
            yield str(number).zfill(len(first))
