"""Parsing amounts of memory or disk. As in Slurm and Nextflow, 1 GB is 1,024 MB."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from elastic.common.tables.cells import CellError, Floats, Parser

BYTE_MB = 2.0**-20
UNIT_MB = {
    prefix + ending: 1024.0**power
    for power, prefix in enumerate("kmgtp", -1)
    for ending in ("", "b", "i", "ib")
} | dict.fromkeys(("b", "byte", "bytes"), BYTE_MB)
"""The MB in each unit of size, by its name. As in Slurm and Nextflow, every prefix is binary."""
_SIZE = re.compile(rf"(.*\d)\s*({'|'.join(UNIT_MB)})", re.I | re.A)


def split_unit(cell: str) -> tuple[str, float | None]:
    """A size's number, and the MB in its unit if it has one: `1.5 GB` gives `("1.5", 1024)`."""
    size = _SIZE.fullmatch(cell.strip())
    return (size[1], UNIT_MB[size[2].lower()]) if size else (cell, None)


def parse_sizes_mb(unit_mb: float, parse_bare: Parser, cells: Sequence[str]) -> Floats:
    """The cells as sizes in MB. A bare number is parsed by `parse_bare`, and is in `unit_mb`."""
    with suppress(CellError):
        return parse_bare(cells) * unit_mb
    numbers, units_mb = zip(*map(split_unit, cells), strict=True)
    for row, number in enumerate(numbers):
        if number[-1:].isalpha() and number[:1].isdigit():
            raise CellError(row, "has an unknown unit. Use B, KB, MB, GB or TB.")
    return parse_bare(numbers) * np.fromiter((own or unit_mb for own in units_mb), np.float64)
