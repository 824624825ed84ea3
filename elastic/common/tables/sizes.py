"""Amounts of memory or disk. As in Slurm and Nextflow, every prefix is binary: 1 GB is 1,024 MB."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import product

import numpy as np

from elastic.common.tables.cells import CellError, Floats, Parser

BYTE_MB = 2.0**-20
_ENDINGS = product(enumerate("kmgtp", -1), ("", "b", "i", "ib"))
UNIT_MB = {prefix + ending: 1024.0**power for (power, prefix), ending in _ENDINGS}
UNIT_MB |= dict.fromkeys(("b", "byte", "bytes"), BYTE_MB)
_WITH_UNIT = re.compile(rf"(.*\d)\s*({'|'.join(UNIT_MB)})", re.I | re.A)


def split_unit(cell: str) -> tuple[str, float | None]:
    """`1.5 GB` is 1.5, of 1024 MB each."""
    parts = _WITH_UNIT.fullmatch(cell.strip())
    return (parts[1], UNIT_MB[parts[2].lower()]) if parts else (cell, None)


def parse_sizes_mb(unit_mb: float, parse_numbers: Parser, cells: Sequence[str]) -> Floats:
    """`unit_mb` is that of a bare number."""
    with suppress(CellError):
        return parse_numbers(cells) * unit_mb
    numbers, units = zip(*map(split_unit, cells), strict=True)
    for row, number in enumerate(numbers):
        if number[-1:].isalpha() and number[:1].isdigit():
            raise CellError(row, "has an unknown unit. Use B, KB, MB, GB or TB.")
    return parse_numbers(numbers) * np.fromiter((unit or unit_mb for unit in units), np.float64)
