"""Reading a cluster file."""

import tomllib
from datetime import UTC, date, datetime, time
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from elastic.clusters.spec import ClusterSpec, Labels, Limit, Outage, Pool
from elastic.common.errors import InputError, suggest
from elastic.common.files import StrPath, open_text, shown
from elastic.profiles.measurements import MAX_GPUS
from elastic.sites.slurm.settings import SlurmSettings

_MOST_POOLS = 256


def _as_names(value: Any) -> Any:
    names = value if isinstance(value, list) else [value]
    return [str(name) if type(name) is int else name for name in names]


def _as_moment(value: Any) -> Any:
    """A date with no zone is in UTC, as a log's is."""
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
    return int(value) if type(value) is float and value.is_integer() else value


_Name = Annotated[str, Field(min_length=1)]
_Names = Annotated[list[_Name], BeforeValidator(_as_names), Field(min_length=1)]
_Size = Annotated[int, Field(ge=1, le=MAX_GPUS), BeforeValidator(_as_count)]
_Bound = Annotated[int, Field(ge=0, le=10**12), BeforeValidator(_as_count)]
_Moment = Annotated[datetime | float, BeforeValidator(_as_moment)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    inferred: bool = False


class _PoolTable(_Table):
    name: _Name
    gpu_type: str = ""
    nodes: _Size
    gpus_per_node: _Size
    gpus: _Size | None = None
    partitions: _Names | None = None
    speed: Annotated[float, Field(ge=1e-3, le=1e3)] = 1.0
    price: Annotated[float, Field(ge=0, le=1e9)] | None = None
    overflow: _Names | None = None


class _LimitTable(_Table):
    user: _Names | None = None
    account: _Names | None = None
    qos: _Names | None = None
    partition: _Names | None = None
    gpu_type: _Names | None = None
    max_gpus: _Bound | None = None
    max_jobs: _Bound | None = None
    max_gpus_per_job: _Bound | None = None


class _OutageTable(_Table):
    start: _Moment
    end: _Moment
    pool: str | None = None
    nodes: _Size | list[int] | None = None


class _ClusterFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    pools: Annotated[list[_PoolTable], Field(min_length=1, max_length=_MOST_POOLS)]
    limits: list[_LimitTable] = []
    outages: list[_OutageTable] = []
    slurm: SlurmSettings = SlurmSettings()


_TABLES: dict[str, type[BaseModel]] = {
    "pools": _PoolTable,
    "limits": _LimitTable,
    "outages": _OutageTable,
    "slurm": SlurmSettings,
}


class _KeyError(Exception):
    """Takes the key, and what is wrong with it."""


def read_cluster(path: StrPath) -> ClusterSpec:
    source = shown(Path(path))
    with open_text(Path(path)) as stream:
        text = stream.read()
    try:
        return _spec_of(_ClusterFile.model_validate(tomllib.loads(text)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{source}: not a cluster file in TOML ({error}). Correct it.") from None
    except ValidationError as error:
        raise InputError("{}, {}: {}".format(source, *_fault_in(error))) from None
    except _KeyError as error:
        raise InputError("{}, {}: {}".format(source, *error.args)) from None


def _fault_in(error: ValidationError) -> tuple[str, str]:
    """A misspelt key comes first, since it is why the right one is missing."""
    fault = min(error.errors(), key=lambda one: one["type"] != "extra_forbidden")
    table, *rest = fault["loc"]
    keys = [str(part) for part in rest if isinstance(part, str)][:1]
    number = [f"[[{table}]] {rest[0] + 1}"] if rest and isinstance(rest[0], int) else [str(table)]
    where = ", key ".join([*number, *keys])
    if fault["type"] == "extra_forbidden":
        known = _TABLES[str(table)].model_fields if keys else _TABLES
        return where, f"no such key is known. {suggest([str(table), *keys][-1], known)}"
    if fault["type"] == "missing":
        return where, "it is missing. Add it."
    if not rest and fault["type"] == "list_type":
        return where, f"write each one under [[{table}]], with two brackets."
    return where, f"{fault['msg'].removeprefix('Value error, ')}. Correct it."


def _spec_of(file: _ClusterFile) -> ClusterSpec:
    pools = [_pool(f"[[pools]] {number}", one) for number, one in enumerate(file.pools, 1)]
    names = [pool.name.casefold() for pool in pools]
    for number, name in enumerate(names, 1):
        if names.index(name) + 1 < number:
            raise _KeyError(f"[[pools]] {number}, key name", f"another pool is {name}. Rename one.")
        for other in pools[number - 1].overflow:
            if other.casefold() not in names:
                problem = f"no pool is named {other}. {suggest(other, names)}"
                raise _KeyError(f"[[pools]] {number}, key overflow", problem)
    if (spec := ClusterSpec(tuple(pools))).gpus > MAX_GPUS:
        raise _KeyError("pools", f"the nodes have over {MAX_GPUS:,} GPUs in all. Correct them.")
    return ClusterSpec(
        spec.pools,
        tuple(_outage(f"[[outages]] {n}", one, spec) for n, one in enumerate(file.outages, 1)),
        tuple(_limit(f"[[limits]] {n}", one) for n, one in enumerate(file.limits, 1)),
        file.slurm.model_dump(exclude_unset=True),
    )


def _pool(where: str, table: _PoolTable) -> Pool:
    whole = table.nodes * table.gpus_per_node
    if not whole - table.gpus_per_node < (gpus := table.gpus or whole) <= whole:
        raise _KeyError(f"{where}, key gpus", "only the last node may have fewer. Correct nodes.")
    partitions = tuple(table.partitions or [table.name])
    facts = table.gpus_per_node, table.gpu_type, partitions, table.speed, table.price
    return Pool(table.name, gpus, *facts, table.inferred, tuple(table.overflow or ()))


def _limit(where: str, table: _LimitTable) -> Limit:
    on = {label: tuple(names) for label in Labels._fields if (names := getattr(table, label))}
    if not on:
        raise _KeyError(where, "it limits nobody. Add account, user, qos or partition.")
    bounds = table.max_gpus, table.max_jobs, table.max_gpus_per_job
    if bounds == (None, None, None):
        raise _KeyError(where, "it sets no bound. Add max_gpus or max_jobs.")
    return Limit(on, *bounds, table.inferred)


def _outage(where: str, table: _OutageTable, spec: ClusterSpec) -> Outage:
    is_dated = isinstance(table.start, datetime)
    if is_dated != isinstance(table.end, datetime):
        raise _KeyError(f"{where}, key end", "start and end must both be dates, or both seconds.")
    start_s, end_s = (
        t.timestamp() if isinstance(t, datetime) else t for t in (table.start, table.end)
    )
    if end_s <= start_s:
        raise _KeyError(f"{where}, key end", "it is not after the start. Correct it.")
    ranges = {p.name.casefold(): own for p, own in zip(spec.pools, spec.node_ranges(), strict=True)}
    own = range(spec.node_ranges()[-1].stop)
    if table.pool is not None:
        if table.pool.casefold() not in ranges:
            raise _KeyError(
                f"{where}, key pool", f"no pool has that name. {suggest(table.pool, ranges)}"
            )
        own = ranges[table.pool.casefold()]
    nodes = own if table.nodes is None else table.nodes
    if isinstance(nodes, int):
        nodes = range(own.start, own.start + nodes)
    if not (nodes and all(node in own for node in nodes)):
        raise _KeyError(
            f"{where}, key nodes",
            f"give a count up to {len(own):,}, or a list of nodes from {own.start} to {own[-1]}.",
        )
    return Outage(start_s, end_s, tuple(sorted(set(nodes))), is_dated, table.inferred)
