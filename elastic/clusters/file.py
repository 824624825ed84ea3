"""Reading and writing a cluster file."""

import textwrap
import tomllib
from collections import Counter
from dataclasses import replace
from datetime import UTC, date, datetime, time
from pathlib import Path
from typing import Annotated, Any, TextIO

import tomli_w
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from elastic.clusters.limits import Labels, Limit, SlurmLimit
from elastic.clusters.spec import (
    USUAL_TIER,
    ClusterSpec,
    Outage,
    Partition,
    Pool,
    PreemptMode,
    Qos,
    Reservation,
)
from elastic.common.errors import InputError, suggest
from elastic.common.files import StrPath, open_text, shown
from elastic.profiles.measurements import MAX_GPUS
from elastic.sites.slurm.settings import SlurmSettings

_MAX_POOLS = 256
_OPTIONAL_POOL_KEYS = ("cpus_per_node", "memory_gb_per_node", "shards_per_gpu", "price")
_HEADER = (
    "A cluster, for the --cluster of elastic audit, replay and compare. Correct what you know."
)
_HOW_INFERRED = {
    "pools": "Inferred from the most GPUs that the log shows in use. The real pool may be larger.",
    "limits": "Inferred: these jobs never held more, and waited at that level beside idle GPUs.",
    "outages": "Inferred: nothing ran, although jobs waited.",
    "partitions": "Inferred: some of these jobs were preempted.",
    "qos": "Inferred from which jobs were preempted, and which started in their place.",
    "reservations": "Inferred from where its jobs ran, and from when no others ran there.",
}


def _as_names(value: Any) -> Any:
    """Take one name for a list of one, and a whole number for a name."""
    names = value if isinstance(value, list) else [value]
    return [str(name) if type(name) is int else name for name in names]


def _as_moment(value: Any) -> Any:
    """Take seconds, or a date. One with no zone is in UTC, as a log's is."""
    if isinstance(value, str):
        value = datetime.fromisoformat(value)
    if type(value) is date:
        value = datetime.combine(value, time())
    if isinstance(value, datetime):
        return value if value.tzinfo else value.replace(tzinfo=UTC)
    if type(value) not in (int, float) or not abs(value) < 1e11:
        raise ValueError("it must be a date, as 2026-06-03T08:00:00Z, or seconds")
    return value


def _as_count(value: Any) -> Any:
    """Take 8.0 for 8."""
    return int(value) if type(value) is float and value.is_integer() else value


_Name = Annotated[str, Field(min_length=1)]
_Names = Annotated[list[_Name], BeforeValidator(_as_names), Field(min_length=1)]
_Size = Annotated[int, Field(ge=1, le=MAX_GPUS), BeforeValidator(_as_count)]
_Bound = Annotated[int, Field(ge=0, le=10**12), BeforeValidator(_as_count)]
_Preempt = Annotated[PreemptMode, BeforeValidator(lambda value: str(value).lower())]
_Moment = Annotated[datetime | float, BeforeValidator(_as_moment)]


class _Table(BaseModel):
    """What every `[[table]]` of the file has."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    inferred: bool = False


class _PoolTable(_Table):
    """The keys under `[[pools]]`."""

    name: _Name
    gpu_type: str = ""
    nodes: _Size
    gpus_per_node: _Size
    gpus: _Size | None = None
    partitions: _Names | None = None
    speed: Annotated[float, Field(ge=1e-3, le=1e3)] = 1.0
    price: Annotated[float, Field(ge=0, le=1e9)] | None = None
    overflow: _Names | None = None
    cpus_per_node: _Size | None = None
    memory_gb_per_node: Annotated[float, Field(ge=1e-3, le=1e9)] | None = None
    shards_per_gpu: _Size | None = None


class _PartitionTable(_Table):
    """The keys under `[[partitions]]`."""

    name: _Name
    priority_tier: _Bound = USUAL_TIER
    preempt: _Preempt | None = None


class _QosTable(_Table):
    """The keys under `[[qos]]`."""

    name: _Name
    preempts: _Names | None = None
    preempt: _Preempt = "cancel"


class _LimitTable(_Table):
    """The keys under `[[limits]]`."""

    user: _Names | None = None
    account: _Names | None = None
    qos: _Names | None = None
    partition: _Names | None = None
    gpu_type: _Names | None = None
    max_gpus: _Bound | None = None
    max_jobs: _Bound | None = None
    max_gpus_per_job: _Bound | None = None
    slurm_limit: SlurmLimit | None = None
    partition_qos: str = ""


class _OutageTable(_Table):
    """The keys under `[[outages]]` and `[[drains]]`."""

    start: _Moment
    end: _Moment
    pool: str | None = None
    nodes: _Size | list[int] | None = None


class _ReservationTable(_OutageTable):
    """The keys under `[[reservations]]`."""

    name: _Name


class _ClusterFile(BaseModel):
    """The whole file."""

    model_config = ConfigDict(extra="forbid")

    pools: Annotated[list[_PoolTable], Field(min_length=1, max_length=_MAX_POOLS)]
    limits: list[_LimitTable] = []
    outages: list[_OutageTable] = []
    partitions: list[_PartitionTable] = []
    qos: list[_QosTable] = []
    reservations: list[_ReservationTable] = []
    drains: list[_OutageTable] = []
    name: str = ""
    slurm: SlurmSettings = SlurmSettings()


_TABLES: dict[str, type[BaseModel]] = {
    "pools": _PoolTable,
    "limits": _LimitTable,
    "outages": _OutageTable,
    "partitions": _PartitionTable,
    "qos": _QosTable,
    "reservations": _ReservationTable,
    "drains": _OutageTable,
    "slurm": SlurmSettings,
}


def read_cluster(path: StrPath) -> ClusterSpec:
    """Read a cluster file.

    Args:
        path: A TOML file, as `elastic cluster` writes it.

    Returns:
        The cluster that it describes.

    Raises:
        InputError: The file is wrong. The message names the table and the key.
    """
    source = shown(Path(path))
    with open_text(Path(path)) as stream:
        text = stream.read()
    try:
        return _spec_of(_ClusterFile.model_validate(tomllib.loads(text)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{source}: not a cluster file in TOML ({error}). Correct it.") from None
    except ValidationError as error:
        raise InputError(f"{source}, {_explain(error)}") from None
    except InputError as error:
        raise InputError(f"{source}, {error}") from None


def _explain(error: ValidationError) -> str:
    """The table and key of the first fault that pydantic found, and how to mend it."""
    # A misspelt key comes first, since it is why the right one is missing.
    fault = min(error.errors(), key=lambda one: one["type"] != "extra_forbidden")
    table, *rest = fault["loc"]
    where = f"[[{table}]] {rest[0] + 1}" if rest and isinstance(rest[0], int) else str(table)
    name, known = str(table), list(_TABLES)
    if keys := [part for part in rest if isinstance(part, str)]:
        where += f", key {keys[0]}"
        name, known = keys[0], list(_TABLES[name].model_fields)
    if fault["type"] == "extra_forbidden":
        return f"{where}: no such key is known. {suggest(name, known)}"
    if fault["type"] == "missing":
        return f"{where}: it is missing. Add it."
    if not rest and fault["type"] == "list_type":
        return f"{where}: write each one under [[{table}]], with two brackets."
    return f"{where}: {fault['msg'].removeprefix('Value error, ')}. Correct it."


def _spec_of(file: _ClusterFile) -> ClusterSpec:
    """The cluster that well-formed tables describe, once they are checked against each other."""
    pools = tuple(_read_pool(f"[[pools]] {n}", table) for n, table in enumerate(file.pools, 1))
    names = [pool.name.casefold() for pool in pools]
    for at, name in enumerate(names):
        where = f"[[pools]] {at + 1}"
        if name in names[:at]:
            raise InputError(f"{where}, key name: another pool is {name}. Rename one.")
        for other in pools[at].overflow:
            if other.casefold() not in names:
                hint = suggest(other, names)
                raise InputError(f"{where}, key overflow: no pool is named {other}. {hint}")
    spec = ClusterSpec(pools)
    if spec.gpus > MAX_GPUS:
        raise InputError(f"pools: the nodes have over {MAX_GPUS:,} GPUs in all. Correct them.")
    outages = [_read_outage(f"[[outages]] {n}", one, spec) for n, one in enumerate(file.outages, 1)]
    limits = [_read_limit(f"[[limits]] {n}", table) for n, table in enumerate(file.limits, 1)]
    slurm = file.slurm.model_dump(exclude_unset=True)
    drains = [_read_outage(f"[[drains]] {n}", one, spec) for n, one in enumerate(file.drains, 1)]
    for kind, tables in (("partitions", file.partitions), ("qos", file.qos)):
        counts = Counter(table.name.casefold() for table in tables)
        if twice := [name for name, count in counts.items() if count > 1]:
            raise InputError(f"[[{kind}]], key name: {twice[0]} is there twice. Delete one.")
    return ClusterSpec(
        pools,
        tuple(outages),
        tuple(limits),
        slurm,
        partitions=tuple(
            Partition(t.name, t.priority_tier, t.preempt, t.inferred) for t in file.partitions
        ),
        qos=tuple(Qos(t.name, tuple(t.preempts or ()), t.preempt, t.inferred) for t in file.qos),
        reservations=_read_reservations(file.reservations, spec),
        drains=tuple(drains),
        name=file.name,
    )


def _read_pool(where: str, table: _PoolTable) -> Pool:
    full_gpus = table.nodes * table.gpus_per_node
    gpus = table.gpus or full_gpus
    if not full_gpus - table.gpus_per_node < gpus <= full_gpus:
        raise InputError(f"{where}, key gpus: only the last node may have fewer. Correct nodes.")
    partitions, overflow = tuple(table.partitions or [table.name]), tuple(table.overflow or ())
    pool = Pool(table.name, gpus, table.gpus_per_node, table.gpu_type, partitions, table.speed)
    optional = {key: getattr(table, key) for key in _OPTIONAL_POOL_KEYS}
    return replace(pool, is_inferred=table.inferred, overflow=overflow, **optional)


def _read_limit(where: str, table: _LimitTable) -> Limit:
    on = {label: tuple(names) for label in Labels._fields if (names := getattr(table, label))}
    if not on:
        raise InputError(f"{where}: it limits nobody. Add account, user, qos or partition.")
    bounds = table.max_gpus, table.max_jobs, table.max_gpus_per_job
    if bounds == (None, None, None):
        raise InputError(f"{where}: it sets no bound. Add max_gpus or max_jobs.")
    return Limit(on, *bounds, table.inferred, table.slurm_limit, table.partition_qos)


def _read_outage(where: str, table: _OutageTable, spec: ClusterSpec) -> Outage:
    is_dated = isinstance(table.start, datetime)
    if is_dated != isinstance(table.end, datetime):
        raise InputError(f"{where}, key end: start and end must both be dates, or both seconds.")
    start_s, end_s = _seconds(table.start), _seconds(table.end)
    if end_s <= start_s:
        raise InputError(f"{where}, key end: it is not after the start. Correct it.")
    allowed = range(len(spec.node_sizes()))
    if table.pool is not None:
        names = [pool.name.casefold() for pool in spec.pools]
        if table.pool.casefold() not in names:
            hint = suggest(table.pool, names)
            raise InputError(f"{where}, key pool: no pool has that name. {hint}")
        allowed = spec.node_ranges()[names.index(table.pool.casefold())]
    nodes = allowed if table.nodes is None else table.nodes
    if isinstance(nodes, int):
        nodes = range(allowed.start, allowed.start + nodes)
    if not nodes or any(node not in allowed for node in nodes):
        raise InputError(
            f"{where}, key nodes: give a count up to {len(allowed):,}, or a list of nodes from "
            f"{allowed.start} to {allowed[-1]}."
        )
    return Outage(start_s, end_s, tuple(sorted(set(nodes))), is_dated, table.inferred)


def _read_reservations(
    tables: list[_ReservationTable], spec: ClusterSpec
) -> tuple[Reservation, ...]:
    """A count of nodes takes the first ones that no earlier table has reserved for that time."""
    found: list[Reservation] = []
    for number, table in enumerate(tables, 1):
        where = f"[[reservations]] {number}"
        period = _read_outage(where, table, spec)
        if isinstance(table.nodes, int):
            allowed = _read_outage(where, table.model_copy(update={"nodes": None}), spec).nodes
            rivals = [r for r in found if r.start_s < period.end_s and period.start_s < r.end_s]
            taken = {node for rival in rivals for node in rival.nodes}
            nodes = sorted(allowed, key=taken.__contains__)[: table.nodes]
            period = replace(period, nodes=tuple(sorted(nodes)))
        found.append(Reservation(**vars(period), name=table.name))
    return tuple(found)


def _seconds(moment: datetime | float) -> float:
    return moment.timestamp() if isinstance(moment, datetime) else moment


def write_cluster(spec: ClusterSpec, stream: TextIO) -> None:
    """Write a cluster file, with comments that say how far to trust each part.

    Args:
        spec: The cluster.
        stream: An open text stream to write to.
    """
    blocks = [_comment(text) for text in (_HEADER, *spec.notes)]
    if spec.name:
        blocks.append(f"name = {_toml(spec.name)}\n")
    for kind, tables in _tables_of(spec).items():
        for table in tables:
            comment = _comment(_HOW_INFERRED.get(kind, "")) if table.get("inferred") else ""
            lines = "".join(f"{key} = {_toml(value)}\n" for key, value in table.items())
            blocks.append(f"{comment}[[{kind}]]\n{lines}")
    if spec.slurm:
        settings = tomli_w.dumps({"slurm": dict(spec.slurm)})
        blocks.append(_comment("For the policy slurm.") + settings)
    stream.write("\n".join(blocks))


def cluster_summary(spec: ClusterSpec) -> dict[str, Any]:
    """The content of a cluster's file, as JSON can hold it."""
    tables = _tables_of(spec)
    for period in (table for kind in tables.values() for table in kind):
        if isinstance(period.get("start"), datetime):
            period.update(start=period["start"].isoformat(), end=period["end"].isoformat())
    return tables | {"slurm": dict(spec.slurm), "name": spec.name or None}


def _tables_of(spec: ClusterSpec) -> dict[str, list[dict[str, Any]]]:
    """The file's tables, without the keys that have their defaults."""
    node_count = len(spec.node_sizes())
    tables = {
        "pools": [_table(pool, _pool_keys(pool)) for pool in spec.pools],
        "partitions": [_table(one, _partition_keys(one)) for one in spec.partitions],
        "qos": [_table(one, _qos_keys(one)) for one in spec.qos],
        "limits": [_table(limit, _limit_keys(limit)) for limit in spec.limits],
    }
    for kind in ("outages", "reservations", "drains"):
        tables[kind] = [_table(one, _outage_keys(one, node_count)) for one in getattr(spec, kind)]
    return tables


def _partition_keys(partition: Partition) -> dict[str, Any]:
    return {key: getattr(partition, key) for key in ("name", "priority_tier", "preempt")}


def _qos_keys(qos: Qos) -> dict[str, Any]:
    return {"name": qos.name, "preempts": list(qos.preempts) or None, "preempt": qos.preempt}


def _table(part: Pool | Partition | Qos | Limit | Outage, keys: dict[str, Any]) -> dict[str, Any]:
    keys = keys | {"inferred": part.is_inferred or None}
    return {key: value for key, value in keys.items() if value is not None}


def _pool_keys(pool: Pool) -> dict[str, Any]:
    return {
        "name": pool.name,
        "gpu_type": pool.gpu_type or None,
        "nodes": pool.nodes,
        "gpus_per_node": pool.gpus_per_node,
        "gpus": pool.gpus if pool.gpus % pool.gpus_per_node else None,
        "partitions": None if pool.partitions == (pool.name,) else list(pool.partitions),
        "speed": None if pool.speed == 1 else pool.speed,
        **{key: getattr(pool, key) for key in _OPTIONAL_POOL_KEYS},
        "overflow": list(pool.overflow) or None,
    }


def _limit_keys(limit: Limit) -> dict[str, Any]:
    on = {label: list(names) if len(names) > 1 else names[0] for label, names in limit.on.items()}
    keys = "max_gpus", "max_jobs", "max_gpus_per_job", "slurm_limit"
    return (
        on
        | {key: getattr(limit, key) for key in keys}
        | {"partition_qos": limit.partition_qos or None}
    )


def _outage_keys(outage: Outage, node_count: int) -> dict[str, Any]:
    keys: dict[str, Any] = {"start": outage.start_s, "end": outage.end_s}
    if outage.is_dated:
        keys = {key: datetime.fromtimestamp(time_s, UTC) for key, time_s in keys.items()}
    if isinstance(outage, Reservation):
        keys = {"name": outage.name} | keys
    return keys | {"nodes": None if len(outage.nodes) == node_count else list(outage.nodes)}


def _toml(value: Any) -> str:
    """A value in TOML. A list stays on one line, where `tomli_w` would give each item its own."""
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return tomli_w.dumps({"x": value}).removeprefix("x = ").strip()


def _comment(text: str) -> str:
    printable = "".join(char if char.isprintable() else " " for char in text)
    return "".join(f"# {line}\n" for line in textwrap.wrap(printable, 96))
