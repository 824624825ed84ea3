"""Trackable resources, as in `cpu=8,mem=32G,gres/gpu=1`, and the older fields beside them."""

import re

import numpy as np

from elastic.tables import Floats, Table
from elastic.tables.sizes import BYTE_MB

GPU_FIELDS = ("AllocTRES", "AllocGRES", "ReqTRES", "ReqGRES")
"""Where a job's GPUs may stand, the best first."""
_GPUS = re.compile(r"(?:gres[/:])?gpu(?::([^=]+?))??[=:](\d+)(?:\(.*)?", re.I)
# Old releases flag a request for each CPU with the top bit, and some print that bit as well.
_PER_CPU_FLAG_MB = 2**31


def gpus_in(resources: str) -> tuple[int, tuple[str, ...]]:
    """The count and the types in `gres/gpu:a100=1,gres/gpu=1`, which is one GPU."""
    found = filter(None, (_GPUS.fullmatch(part.strip()) for part in resources.split(",")))
    by_type = {match[1]: int(match[2]) for match in found}
    total = by_type.pop(None, None)
    return sum(by_type.values()) if total is None else total, tuple(by_type)


def times_counted(field: str, nodes: str) -> int:
    """ReqGRES counts the GPUs of one node, and the others the whole job's."""
    return int(nodes) if field == "ReqGRES" and nodes.isdecimal() else 1


def _column(table: Table, column: str, name: str) -> Table:
    """With a column `name`, taken from cells such as `cpu=8,mem=32G`."""
    pattern = re.compile(rf"(?:^|,)\s*{name}=([^,]*)", re.I)
    found = map(pattern.search, table.text(column))
    return table.derived(name, column, [match[1] if match else "" for match in found])


def size_mb(table: Table, column: str, name: str, unit_mb: float = BYTE_MB) -> Floats:
    return _column(table, column, name).sizes_mb(name, unit_mb)


def count(table: Table, column: str, tres: str = "", *, default: float) -> Floats:
    """sacct shortens large counts as it does sizes: 2K is 2,048."""
    counts = table.sizes_mb(column, BYTE_MB) / BYTE_MB
    if tres:
        counts = np.where(counts > 0, counts, size_mb(table, "AllocTRES", tres) / BYTE_MB)
    return np.where(counts > 0, counts, default)


def requested_mb(jobs: Table, cpus: Floats, nodes: Floats) -> Floats:
    """For a node. ReqMem is the job's total, or before release 21.08 each CPU's or each node's."""
    cells = jobs.text("ReqMem")
    amount_mb = jobs.derived("ReqMem", "ReqMem", [c.rstrip("cn?") for c in cells]).sizes_mb(
        "ReqMem"
    )
    each = np.array([cell[-1:] for cell in cells], str)
    asked_mb = np.where(amount_mb < _PER_CPU_FLAG_MB, amount_mb, np.nan) * np.select(
        [each == "c", each == "n"], [cpus, nodes], 1
    )
    held_mb = size_mb(jobs, "AllocTRES", "mem", unit_mb=1)
    return np.where(held_mb > 0, held_mb, asked_mb) / nodes
