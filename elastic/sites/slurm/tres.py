"""Trackable resources, as in `cpu=8,mem=32G,gres/gpu=1`, and the older fields beside them."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from elastic.common.tables import Floats, Table
from elastic.common.tables.sizes import BYTE_MB

GPU_FIELDS = ("AllocTRES", "AllocGRES", "ReqTRES", "ReqGRES")
"""Where a job's GPUs may stand, the best first."""
_COUNT = r"\d{1,12}(?:\.\d\d?)?[KM]|\d{1,12}"
_GRES = re.compile(rf"(?:gres[/:])?(gpu|shard|mps)(?::([^=]+?))??[=:]({_COUNT})(?:\(.*)?", re.I)
_NODES = re.compile(rf"(?:^|,)\s*node=({_COUNT})", re.I)
_MIG = re.compile(r"(?<![a-z\d])([1-7])g[._](\d{1,3})gb", re.I)
_NUMBERED = re.compile(r"(?:^|,)\s*(\d{1,9})=")
_NAMES_BY_NUMBER = {1: "cpu", 2: "mem", 4: "node"}
_FIRST_GRES_NUMBER = 1001
# Old releases flag a request for each CPU with the top bit, and some print that bit as well.
_PER_CPU_FLAG_MB = 2**31


class Gpus(NamedTuple):
    number: int = 0
    types: tuple[str, ...] = ()
    card_share: float = 1.0
    """Of a whole card, that each of them is. NaN for a share whose size only the site knows."""


def in_full(count: str) -> str:
    """sacct shortens large counts as it does sizes: 1.50K is 1536."""
    if count[-1:].isalpha() and re.fullmatch(_COUNT, count, re.I):
        return str(round(float(count[:-1]) * (2**10 if count[-1] in "kK" else 2**20)))
    return count


def nodes_in(resources: str) -> str:
    return in_full(found[1]) if (found := _NODES.search(resources)) else ""


def gpus_in(resources: str, gres: str = "gpu") -> tuple[int, tuple[str, ...]]:
    """The count and the types in `gres/gpu:a100=1,gres/gpu=1`, which is one GPU."""
    by_type = _by_type(resources, gres)
    total = by_type.pop("", None)
    return sum(by_type.values()) if total is None else total, tuple(by_type)


def gpus_by_type(resources: str, *, with_total: bool = False) -> dict[str, int]:
    """Under "", those of no stated type; or `with_total`, the count that covers every type."""
    by_type = _by_type(resources, "gpu")
    if not with_total:
        by_type[""] = by_type.get("", 0) - sum(n for kind, n in by_type.items() if kind)
    return {kind: count for kind, count in by_type.items() if count > 0 or with_total}


def gpus_held(field: str, resources: str, nodes: str) -> Gpus:
    """Of the whole job. A job with shards or MPS has a part of one GPU on each of its nodes."""
    node_count = int(nodes) if re.fullmatch("[1-9][0-9]{0,8}", nodes) else 1
    count, types = gpus_in(resources)
    if count:
        sliced = sum(n * (1 - _card_share(kind)) for kind, n in _by_type(resources, "gpu").items())
        # ReqGRES counts the GPUs of one node, and the others the whole job's.
        return Gpus(count * (node_count if field == "ReqGRES" else 1), types, 1 - sliced / count)
    for gres in ("shard", "mps"):
        if (parts := gpus_in(resources, gres))[0]:
            return Gpus(node_count, parts[1], np.nan)
    return Gpus()


def _by_type(resources: str, gres: str) -> dict[str, int]:
    found = filter(None, (_GRES.fullmatch(part.strip()) for part in resources.split(",")))
    return {one[2] or "": int(in_full(one[3])) for one in found if one[1].lower() == gres}


def _card_share(gpu_type: str) -> float:
    """A MIG slice such as 3g.40gb has three of a card's seven parts. An A30 has four, of 6 GB."""
    if not (mig := _MIG.search(gpu_type)):
        return 1.0
    return min(1.0, int(mig[1]) / (4 if int(mig[2]) == 6 * int(mig[1]) else 7))


def gres_numbers(cells: Iterable[str]) -> set[int]:
    """The database writes `1=8,4=1,1001=2`, where each site numbers its own from 1001."""
    numbers = {int(number) for cell in cells for number in _NUMBERED.findall(cell)}
    return {number for number in numbers if number >= _FIRST_GRES_NUMBER}


def named(resources: str, gpu_types: Mapping[int, str]) -> str:
    """`gpu_types` has the numbers that are GPUs, each with its type or none."""
    gpus = {number: f"gres/gpu:{kind}".rstrip(":") for number, kind in gpu_types.items()}
    names = _NAMES_BY_NUMBER | gpus
    return _NUMBERED.sub(lambda one: f",{names.get(int(one[1]), one[1])}=", resources)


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
