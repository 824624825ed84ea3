"""Parsing what `sinfo` and `scontrol show config` say of a cluster.

Each parser takes the saved `text`, and the name `source` by which its errors call the file.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, tzinfo
from typing import NamedTuple, TypeAlias

from elastic.common.errors import InputError
from elastic.common.tables.headings import plain
from elastic.sites.slurm import tres
from elastic.sites.slurm.hostlist import MAX_NODES, expand_hostlist

Row: TypeAlias = dict[str, str]
"""A row of a table, or a record of `key=value` pairs, by its keys in lower case."""

SINFO = "sinfo --Node --format '%N %P %G %c %m'"
_MB_PER_GB = 1024
_GRES = re.compile(r"\(null\)|[\w/-]+:\S*")
_RECORD = re.compile(r"^[ \t]*(?:Partition|Reservation)Name=.*(?:\n[ \t]+\w+=.*)*", re.M | re.I)


class GpuNode(NamedTuple):
    """The GPUs of one type on one node, as one of the node's partitions lists them."""

    name: str
    partition: str
    gpu_type: str
    gpus: int
    shards: int
    """The shards, or units of MPS, of all those GPUs."""
    cpus: int | None
    memory_gb: float | None


def gpu_nodes(source: str, text: str) -> Iterator[GpuNode]:
    """Parse the output of sinfo. Without a header, its fields are in the order of `SINFO`."""
    header, count = list[str](), 0
    for number, line in enumerate(text.splitlines(), 1):
        cells = [cell.strip() for cell in line.split("|" if "|" in line else None)]
        names = ["nodelist" if name == "hostnames" else name for name in map(plain, cells)]
        if "partition" in names or "nodelist" in names:
            if not {"nodelist", "gres"} <= set(names):
                raise InputError(f"{source}: it lacks NODELIST or GRES. Run `{SINFO}`.")
            header = names
            continue
        row = dict(zip(header or _fields_by_look(cells), cells, strict=False))
        gres = row.get("gres", "")
        if gres.count("(") != gres.count(")") or gres.endswith(("+", ":")):
            raise InputError(f"{source}, line {number}: the GRES is cut short. Run `{SINFO}`.")
        gres = re.sub(r"\([^)]*\)|:no_consume", "", gres)
        by_type, partition = tres.gpus_by_type(gres), row.get("partition", "").rstrip("*")
        shards = tres.parse_gpus(gres, "shard")[0] or tres.parse_gpus(gres, "mps")[0]
        # A line for several nodes gives the least that any has, as in 64+.
        sizes = {key: row.get(key, "").rstrip("+") for key in ("cpus", "memory")}
        cpus, memory_mb = count_in(sizes, "cpus") or None, count_in(sizes, "memory") or 0
        memory_gb = memory_mb / _MB_PER_GB if memory_mb > 1 else None  # 1 is Slurm's "not set"
        for host in expand_hostlist(row.get("nodelist", "")) if by_type else ():
            count += 1
            if count > MAX_NODES:
                raise InputError(f"{source}: over the limit of {MAX_NODES:,} nodes.")
            for gpu_type, gpus in by_type.items():
                own_shards = shards * gpus // sum(by_type.values())
                yield GpuNode(host, partition, gpu_type, gpus, own_shards, cpus, memory_gb)


def _fields_by_look(cells: list[str]) -> list[str]:
    """The fields of a line of sinfo that has no header. The partition, CPUs and memory may lack."""
    has_partition = len(cells) > 1 and not _GRES.fullmatch(cells[1])
    fields = ["nodelist", "partition", "gres"] if has_partition else ["nodelist", "gres"]
    sizes = cells[len(fields) :]
    has_sizes = len(sizes) == 2 and all(size.rstrip("+").isdecimal() for size in sizes)
    return [*fields, "cpus", "memory"] if has_sizes else fields


def count_in(row: Row, field: str) -> int | None:
    """A field as a whole number, or None if it is absent or is anything else."""
    text = row.get(field, "").removesuffix(".0")
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 12 else None


def parse_config(source: str, text: str) -> tuple[Row, list[Row]]:
    """Parse Slurm's configuration, and any records of partitions and reservations among it.

    Each SchedulerParameter is a key of the configuration.
    """
    text = re.sub(r"#.*|\\\r?\n|\r", "", text)
    records = [
        {key.lower(): value.strip('"') for key, value in re.findall(r"(\w+)=(\S*)", record)}
        for record in _RECORD.findall(text)
    ]
    pairs = re.findall(r"^[ \t]*(\w+)[ \t]*=[ \t]*(.*)", _RECORD.sub("", text), re.M)
    config = {key.lower(): value.strip() for key, value in pairs}
    if not (records or any(key.startswith(("scheduler", "priority", "preempt")) for key in config)):
        raise InputError(
            f"{source}: it has no Scheduler or Priority keys. Save `scontrol show config`."
        )
    parameters = config.get("schedulerparameters", "").lower()
    return config | dict(re.findall(r"(\w+)=(-?\w+)", parameters)), records


def parse_moment_s(text: str, zone: tzinfo) -> float | None:
    """A date of Slurm's in seconds since 1970. None if it is `Unknown`, or anything else."""
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or zone).timestamp()
    return float(text) if re.fullmatch(r"[0-9]{9,11}", text) else None


def parse_time_s(time: str) -> float | None:
    """The seconds in a time of Slurm's: `m`, `m:s`, `h:m:s`, `d-h`, `d-h:m` or `d-h:m:s`."""
    if not (found := re.fullmatch(r"(?:(\d{1,6})-)?(\d{1,9}(?::\d\d?){0,2})(?: min)?", time)):
        return None
    days, parts = found[1], found[2].split(":")
    units_s = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    rest_s = sum(int(part) * unit_s for part, unit_s in zip(parts, units_s, strict=False))
    return 86_400.0 * int(days or 0) + rest_s
