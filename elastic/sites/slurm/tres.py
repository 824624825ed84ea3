"""Parsing trackable resources (TRES), as in `cpu=8,mem=32G,gres/gpu=1`, and the older fields."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from elastic.common.tables import Floats, Table
from elastic.common.tables.cells import BYTE_MB

GPU_FIELDS = ("AllocTRES", "AllocGRES", "ReqTRES", "ReqGRES")
"""The fields of sacct that may give a job's GPUs, the most reliable first."""
_COUNT = r"\d{1,12}(?:\.\d\d?)?[KM]|\d{1,12}"
_GRES = re.compile(rf"(?:gres[/:])?(gpu|shard|mps)(?::([^=]+?))??[=:]({_COUNT})(?:\(.*)?", re.I)
_NODES = re.compile(rf"(?:^|,)\s*node=({_COUNT})", re.I)
_CPUS = re.compile(rf"(?:^|,)\s*cpu=({_COUNT})", re.I)
_MEMORY = re.compile(r"(?:^|,)\s*mem=(\d{1,12}(?:\.\d{1,9})?)([KMGTP]?)", re.I)
_MIG_PROFILE = re.compile(r"(?<![a-z\d])([1-7])g[._](\d{1,3})gb", re.I)
_TRES_ID = re.compile(r"(?:^|,)\s*(\d{1,9})=")
_NAMES_BY_ID = {1: "cpu", 2: "mem", 4: "node"}
_FIRST_GRES_ID = 1001
# Old releases flag a request for each CPU with the top bit, and some print that bit as well.
_PER_CPU_FLAG_MB = 2**31


class JobGpus(NamedTuple):
    """The GPUs that a job holds over all its nodes."""

    number: int = 0
    types: tuple[str, ...] = ()
    card_share: float = 1.0
    """The part of a whole card that each is, or NaN for a share whose size only the site knows."""
    shards: float = np.nan
    """That share, in shards or units of MPS on each node."""


def expand_count(count: str) -> str:
    """Write out a count that sacct shortened as it does sizes: `1.50K` gives `1536`."""
    if count[-1:].isalpha() and re.fullmatch(_COUNT, count, re.I):
        return str(round(float(count[:-1]) * (2**10 if count[-1] in "kK" else 2**20)))
    return count


def node_count(resources: str) -> str:
    """The count of nodes in a list of TRES, or "" if it has none."""
    found = _NODES.search(resources)
    return expand_count(found[1]) if found else ""


def cpus_and_memory_gb(resources: str) -> tuple[str, str]:
    """The CPUs and the memory in a list of TRES, each as a number or else as ""."""
    cpus, memory = _CPUS.search(resources), _MEMORY.search(resources)
    memory_gb = memory and float(memory[1]) * 1024.0 ** (
        "KMGTP".index(memory[2].upper() or "M") - 2
    )
    return expand_count(cpus[1]) if cpus else "", str(memory_gb or "")


def parse_gpus(resources: str, gres: str = "gpu") -> tuple[int, tuple[str, ...]]:
    """The count of GPUs in a list of TRES, and their types. `gres/gpu:a100=1,gres/gpu=1` is one."""
    by_type = stated_counts(resources, gres)
    total = by_type.pop("", sum(by_type.values()))
    return total, tuple(by_type)


def gpus_by_type(resources: str) -> dict[str, int]:
    """The count of each type of GPU in a list of TRES or GRES. The key "" has those of no type."""
    by_type = stated_counts(resources)
    by_type[""] = by_type.get("", 0) - sum(count for kind, count in by_type.items() if kind)
    return {kind: count for kind, count in by_type.items() if count > 0}


def job_gpus(field: str, resources: str, nodes: str) -> JobGpus:
    """A job's GPUs, from its cell in one of the `GPU_FIELDS` and its cell of nodes."""
    nodes_held = int(nodes) if re.fullmatch("[1-9][0-9]{0,8}", nodes) else 1
    count, types = parse_gpus(resources)
    if count:
        by_type = stated_counts(resources)
        cards_short = sum(n * (1 - card_share(gpu_type)) for gpu_type, n in by_type.items())
        # ReqGRES counts the GPUs of one node, and the others the whole job's.
        total = count * nodes_held if field == "ReqGRES" else count
        return JobGpus(total, types, 1 - cards_short / count)
    for gres in ("shard", "mps"):  # either is a part of one GPU on each node
        count, types = parse_gpus(resources, gres)
        if count:
            return JobGpus(nodes_held, types, np.nan, count / nodes_held)
    return JobGpus()


def stated_counts(resources: str, gres: str = "gpu") -> dict[str, int]:
    """The counts of `gres` in a list of TRES, by type. The key "" has that stated for all types."""
    found = filter(None, (_GRES.fullmatch(part.strip()) for part in resources.split(",")))
    return {one[2] or "": int(expand_count(one[3])) for one in found if one[1].lower() == gres}


def card_share(gpu_type: str) -> float:
    """The part of a card that a GPU of this type is: 3/7 for the MIG slice 3g.40gb."""
    if not (mig := _MIG_PROFILE.search(gpu_type)):
        return 1.0
    slices, memory_gb = int(mig[1]), int(mig[2])
    slices_in_card = 4 if memory_gb == 6 * slices else 7  # an A30 has four, of 6 GB each
    return min(1.0, slices / slices_in_card)


def gres_ids(cells: Iterable[str]) -> set[int]:
    """The ids that a site gave its own resources, in the database's lists such as `1=8,1001=2`."""
    ids = {int(number) for cell in cells for number in _TRES_ID.findall(cell)}
    return {number for number in ids if number >= _FIRST_GRES_ID}


def decode(resources: str, gpu_types: Mapping[int, str]) -> str:
    """Put names for the ids in the database's list. `gpu_types` has each id of GPUs, and a type."""
    gpus = {number: f"gres/gpu:{kind}".rstrip(":") for number, kind in gpu_types.items()}
    names = _NAMES_BY_ID | gpus
    return _TRES_ID.sub(lambda found: f",{names.get(int(found[1]), found[1])}=", resources)


# Whole columns of sacct's rows.


def size_mb(table: Table, column: str, name: str, unit_mb: float = BYTE_MB) -> Floats:
    """Each row's size of the resource `name` in a column of TRES, or NaN where it has none."""
    pattern = re.compile(rf"(?:^|,)\s*{name}=([^,]*)", re.I)
    return table.extracted(column, pattern).sizes_mb(column, unit_mb)


def count(table: Table, column: str, tres: str = "", *, default: float) -> Floats:
    """Each row's count in a column, or else of the resource `tres` in AllocTRES, or `default`."""
    counts = table.sizes_mb(column, BYTE_MB) / BYTE_MB  # sacct shortens them as it does sizes
    if tres:
        counts = np.where(counts > 0, counts, size_mb(table, "AllocTRES", tres) / BYTE_MB)
    return np.where(counts > 0, counts, default)


def requested_mb(jobs: Table, cpus: Floats, nodes: Floats) -> Floats:
    """The memory that each job was given on one node, from AllocTRES or else from ReqMem."""
    cells = jobs.text("ReqMem")
    amounts = jobs.derived("ReqMem", "ReqMem", [cell.rstrip("cn?") for cell in cells])
    amount_mb = amounts.sizes_mb("ReqMem")
    # ReqMem is the job's total. Before release 21.08 it is for each CPU or node, as `4Gc` or `4Gn`.
    suffix = np.array([cell[-1:] for cell in cells], str)
    multiple = np.select([suffix == "c", suffix == "n"], [cpus, nodes], 1)
    asked_mb = np.where(amount_mb < _PER_CPU_FLAG_MB, amount_mb, np.nan) * multiple
    held_mb = size_mb(jobs, "AllocTRES", "mem", unit_mb=1)
    return np.where(held_mb > 0, held_mb, asked_mb) / nodes
