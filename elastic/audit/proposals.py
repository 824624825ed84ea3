"""The changes that an audit can try: to limits, overflow, time limits, GPUs and the scheduler."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from elastic.audit.counting import AuditedJobs
from elastic.audit.findings import Remedy
from elastic.clusters.eligibility import PoolEligibility
from elastic.clusters.limits import ANY, Limit
from elastic.clusters.spec import ClusterSpec, Pool
from elastic.common.defaults import GPUS_PER_NODE, MONTH_H, PRICE_PER_GPU_HOUR
from elastic.common.errors import InputError, require_positive, suggest
from elastic.common.formatting import counted, format_duration
from elastic.compare.what_if import what_if
from elastic.profiles.batching import fewest_nodes
from elastic.profiles.measurements import MAX_GPUS
from elastic.sched.sim.config import ReplayConfig
from elastic.sites.slurm import changes
from elastic.traces.trace import Trace, grouping_by

CHECK_INFERRED = (
    "The limit is inferred from the log. First check that it exists, and whether it is set on an "
    "association or on a QOS."
)
_ELASTIC_SHARE = 0.2
_MIN_TIME_LIMIT_S = 900
_MIN_LOWERED_SHARE = 0.1  # of the jobs, for a change to time limits to be worth a replay


class Proposal(NamedTuple):
    """One change: the replay that tries it, and its description, which has no figures yet."""

    config: ReplayConfig
    remedy: Remedy


def elastic_scheduling(spec: ClusterSpec) -> Proposal:
    """Replace Slurm's scheduling with `greedy`, and make some of the jobs elastic."""
    action = f"Schedule elastically, with {_ELASTIC_SHARE:.0%} of the suitable jobs resizable"
    caveat = (
        "It needs another scheduler than Slurm's own, and jobs that can resume on more or fewer "
        "GPUs. Part of the gain is from starting small jobs first. How jobs scale is assumed: "
        "`elastic compare` tries other assumptions."
    )
    remedy = Remedy("elastic", "all", action, caveat=caveat)
    return Proposal(what_if(spec, elastic_share=_ELASTIC_SHARE), remedy)


def raised_limit(spec: ClusterSpec, index: int, usual_qos: str) -> Iterator[Proposal]:
    """Double one of the cluster's limits, or lift it."""
    limit = spec.limits[index]
    bounds = {"max_gpus": limit.max_gpus, "max_jobs": limit.max_jobs}
    doubled: dict[str, Any] = {key: 2 * most for key, most in bounds.items() if most is not None}
    for verb, raised in (("Double", doubled), ("Lift", dict.fromkeys(doubled))):
        limits = (*spec.limits[:index], replace(limit, **raised), *spec.limits[index + 1 :])
        setting, caveat = _sacctmgr_line(limit, raised, usual_qos)
        if limit.is_inferred:
            caveat = CHECK_INFERRED
        action = f"{verb} the limit of {limit_name(limit)}"
        remedy = Remedy("limit", owner_of(limit), action, setting=setting, caveat=caveat)
        yield Proposal(what_if(replace(spec, limits=limits)), replace(remedy, limit=limit))


def limit_name(limit: Limit) -> str:
    """A limit in words, which say so if it was inferred."""
    return f"{limit} (inferred)" if limit.is_inferred else str(limit)


def owner_of(limit: Limit) -> str:
    """The name that best says whose a limit is: a user's if it has one, and `*` only at need."""
    label = min(limit.on, key=lambda label: (ANY in limit.on[label], label != "user"))
    return limit.on[label][0]


def _sacctmgr_line(
    limit: Limit, bounds: dict[str, int | None], usual_qos: str
) -> tuple[str | None, str | None]:
    """The command that gives a limit these bounds, if there is one, and what it assumes."""
    shared = {label for label, names in limit.on.items() if len(names) > 1}
    on = {label: names[0] for label, names in limit.on.items()}
    line = changes.limit_line(on, bounds, usual_qos)
    if line is None or shared - {"account"}:
        return None, None
    if shared:  # accounts share a limit by having a parent, which `elastic cluster` lists first
        return line, "The line takes the first of these accounts for the parent of the others."
    if list(on.values()) == [ANY]:
        return line, "The line takes the limit to be set on the log's usual QOS."
    return line, None


def overflow(spec: ClusterSpec, index: int, spare_gpus: Sequence[float]) -> Iterator[Proposal]:
    """Let one pool's jobs use the pool with the most `spare_gpus` that is no lesser, if any is."""
    pool, pools = spec.pools[index], list(spec.pools)
    others = [
        at
        for at, other in enumerate(pools)
        if at != index and other.name not in pool.overflow
        if other.speed >= pool.speed and other.card_share >= pool.card_share
    ]
    if not others:
        return
    other = pools[max(others, key=lambda at: spare_gpus[at])]
    pools[index] = replace(pool, overflow=(*pool.overflow, other.name))
    partitions, setting = [_own_partition(pool, other), _own_partition(other, pool)], None
    if partitions[0] != partitions[1] and ANY not in partitions:
        setting = changes.partitions_line(partitions)
    action = f"Let the jobs of {pool.name} overflow to {other.name}"
    caveat = _overflow_caveat(pool, other)
    remedy = Remedy("overflow", pool.name, action, setting=setting, caveat=caveat)
    yield Proposal(what_if(replace(spec, pools=tuple(pools))), remedy)


def _own_partition(pool: Pool, other: Pool) -> str:
    """A partition of the pool's: one that the other lacks, if there is any."""
    return min(pool.partitions, key=other.partitions.__contains__)


def _overflow_caveat(pool: Pool, other: Pool) -> str:
    if pool.gpu_type and pool.gpu_type.casefold() == other.gpu_type.casefold():
        return "Jobs must name both partitions."
    times = "" if pool.speed == other.speed else f"{other.speed / pool.speed:.3g} times "
    return (
        f"Jobs must ask for GPUs of no type. It assumes that they fit the memory of {other.name}, "
        f"and run {times}as fast there."
    )


@dataclass(frozen=True)
class _AccurateTimeLimits:
    """An edit that cuts each job's time limit to twice its run time."""

    def __call__(self, trace: Trace, _: ClusterSpec) -> Trace:
        max_s = np.maximum(2 * trace.duration, _MIN_TIME_LIMIT_S)
        return replace(trace, time_limit=np.minimum(trace.amounts("time_limit"), max_s))


@dataclass(frozen=True)
class _PartitionMaxTimes:
    """An edit that cuts each job's time limit to its partition's MaxTime."""

    hours_by_partition: tuple[tuple[str, int], ...]

    def __call__(self, trace: Trace, _: ClusterSpec) -> Trace:
        hours, partitions = dict(self.hours_by_partition), grouping_by(trace, "partition")
        max_s = np.array([3600 * hours.get(name, math.inf) for name in partitions.names])
        limit_s = np.minimum(trace.amounts("time_limit"), max_s[partitions.of_row])
        return replace(trace, time_limit=limit_s)


def tighter_time_limits(jobs: AuditedJobs) -> Iterator[Proposal]:
    """Have users ask for less time, or cap what they may ask, where many jobs would be affected."""
    accurate = _AccurateTimeLimits()
    if _lowered_share(jobs, accurate) >= _MIN_LOWERED_SHARE:
        action = "Have users ask for at most twice the time that they use"
        caveat = (
            "Slurm has no setting for this. It assumes that users know their run times, and no "
            f"limit is cut below {format_duration(_MIN_TIME_LIMIT_S)}."
        )
        remedy = Remedy("time_limits", "all", action, caveat=caveat)
        yield Proposal(what_if(jobs.spec, accurate), remedy)
    hours = dict(_longest_runs_h(jobs))
    capped = _PartitionMaxTimes(tuple(hours.items()))
    if (share := _lowered_share(jobs, capped)) >= _MIN_LOWERED_SHARE:
        action = "Cap each partition's time limit at its longest run"
        setting = "\n".join(filter(None, map(changes.max_time_line, hours, hours.values()))) or None
        caveat = (
            f"Warn users first: {share:.0%} of the log's jobs asked for more than this MaxTime, "
            "and Slurm would reject such jobs or never start them. In slurm.conf, add it to the "
            "partition's own line."
        )
        remedy = Remedy("time_limits", ",".join(hours), action, setting=setting, caveat=caveat)
        yield Proposal(what_if(jobs.spec, capped), remedy)


def _lowered_share(jobs: AuditedJobs, edit: _AccurateTimeLimits | _PartitionMaxTimes) -> float:
    """The share of the jobs whose time limit an edit lowers."""
    edited_s = edit(jobs.trace, jobs.spec).amounts("time_limit")
    return float((edited_s < jobs.trace.amounts("time_limit"))[jobs.rows].mean())


def _longest_runs_h(jobs: AuditedJobs) -> Iterator[tuple[str, int]]:
    """Each partition's longest run in whole hours, if some job there asked for more."""
    trace, partitions = jobs.trace, grouping_by(jobs.trace, "partition")
    run_s, limit_s = trace.duration[jobs.rows], trace.amounts("time_limit")[jobs.rows]
    for at, name in enumerate(partitions.names):
        own = partitions.of_row[jobs.rows] == at
        hours = math.ceil(np.fmax.reduce(run_s[own], initial=0) / 3600)
        if name and "," not in name and hours and (limit_s[own] > 3600 * hours).any():
            yield name, hours


@dataclass(frozen=True)
class NewType:
    """A type of GPU that the cluster does not have, for an audit to try buying.

    Args:
        name: What the audit calls it. No pool, type or partition may have that name already.
        speed: How fast jobs run on it, against a pool of speed 1.
        price: The price of a GPU-hour.
        gpus_per_node: The GPUs of each of its nodes.

    Raises:
        InputError: The name is empty, or a figure is out of range.
    """

    name: str
    speed: float
    price: float
    gpus_per_node: int = GPUS_PER_NODE

    def __post_init__(self) -> None:
        require_positive(f"--new-type {self.name}: price", self.price)
        if not (self.name and 1e-3 <= self.speed <= 1e3 and 1 <= self.gpus_per_node <= MAX_GPUS):
            raise InputError(
                f"--new-type {self.name} needs a name, a speed from 0.001 to 1,000, and at least "
                "one GPU a node."
            )


def purchases(
    spec: ClusterSpec, pools: Sequence[int], buy_gpus: Sequence[int], new_types: Sequence[NewType]
) -> Iterator[Proposal]:
    """Add each count of `buy_gpus`, in whole nodes, to each of these pools or as each new type."""
    for at in pools:
        pool, sizes = spec.pools[at], [one.gpus for one in spec.pools]
        where = f" to {pool.name}" if len(sizes) > 1 or new_types else ""
        for gpus in _purchase_sizes(spec, buy_gpus, pool.gpus_per_node):
            sizes[at] = pool.gpus + gpus
            yield _purchase(spec.with_sizes(sizes), pool, gpus, where)
    taken = {name.casefold() for p in spec.pools for name in (p.name, p.gpu_type, *p.partitions)}
    for new in new_types:
        name, per_node = new.name, new.gpus_per_node
        if name.casefold() in taken:
            raise InputError(f"--new-type {name}: the cluster has that already. Use --price.")
        caveat = (
            f"It assumes that any job may overflow to {name}, and runs there at the speed given, "
            f"{new.speed:g}. Part of the gain is from that sharing."
        )
        for gpus in _purchase_sizes(spec, buy_gpus, per_node):
            pool = Pool(name, gpus, per_node, name, (name,), new.speed, new.price)
            yield _purchase(_with_shared_pool(spec, pool), pool, gpus, f" of {name}", caveat)


def _purchase_sizes(spec: ClusterSpec, buy_gpus: Sequence[int], gpus_per_node: int) -> list[int]:
    """The GPUs of each purchase to try, in whole nodes."""
    if not buy_gpus:  # a large one, of a third of the cluster or more, and a quarter of that
        nodes = 2 ** max(0, math.ceil(math.log2(spec.gpus / 3 / spec.gpus_per_node)))
        buy_gpus = [max(1, nodes // 4) * spec.gpus_per_node, nodes * spec.gpus_per_node]
    sizes = {fewest_nodes(gpus, gpus_per_node) * gpus_per_node for gpus in buy_gpus}
    return sorted(gpus for gpus in sizes if spec.gpus + gpus <= MAX_GPUS)


def _with_shared_pool(spec: ClusterSpec, new: Pool) -> ClusterSpec:
    """A copy with a pool that all others overflow to. An outage of every node takes it too."""
    pools = [replace(pool, overflow=(*pool.overflow, new.name)) for pool in spec.pools]
    old_nodes = len(spec.node_sizes())
    every = tuple(range(old_nodes + new.nodes))
    outages = [replace(o, nodes=every) if len(o.nodes) == old_nodes else o for o in spec.outages]
    return replace(spec, pools=(*pools, new), outages=tuple(outages))


def _purchase(
    spec: ClusterSpec, pool: Pool, gpus: int, where: str, caveat: str | None = None
) -> Proposal:
    """The proposal to add GPUs to a pool. `spec` is the cluster that has them."""
    action = f"Add {counted(gpus, 'GPU')} ({counted(gpus // pool.gpus_per_node, 'node')}){where}"
    cost = monthly_cost(pool, gpus)
    remedy = Remedy("gpus", pool.name, action, gpus=gpus, monthly_cost=cost, caveat=caveat)
    return Proposal(what_if(spec), remedy)


def monthly_cost(pool: Pool, gpus: int) -> float:
    """What so many of a pool's GPUs cost a month, at its price or else at the assumed one."""
    price = PRICE_PER_GPU_HOUR if pool.price is None else pool.price
    return gpus * pool.card_share * MONTH_H * price


def with_prices(
    spec: ClusterSpec, prices: Mapping[str, float], eligibility: PoolEligibility
) -> ClusterSpec:
    """A copy whose pools have `prices`, by pool, type or partition. `*` is for those with none."""
    given = {name.casefold(): price for name, price in prices.items()}
    partitions = [set(map(str.casefold, pool.partitions)) for pool in spec.pools]
    # A pool that serves any partition lists none, so the log's own are added.
    for job in eligibility.job_classes:
        if len(asked := job.labels.names("partition")) == 1:
            for at in job.pools:
                partitions[at].update(asked)
    pool_names = {name.casefold() for p in spec.pools for name in (p.name, p.gpu_type) if name}
    known = pool_names.union(*partitions) - {ANY}
    for name, price in given.items():
        require_positive("--price", price)
        if name != ANY and name not in known:
            hint = suggest(name, known)
            raise InputError(
                f"--price {name}=: no pool, GPU type or partition has that name. {hint}"
            )
    pools = [
        replace(pool, price=_price_of(pool, own - pool_names - {ANY}, given))
        for pool, own in zip(spec.pools, partitions, strict=True)
    ]
    return replace(spec, pools=tuple(pools))


def _price_of(pool: Pool, partitions: set[str], given: dict[str, float]) -> float | None:
    """The price given for a pool's name, or its type, or its partitions; or else its own."""
    for name in (pool.name.casefold(), pool.gpu_type.casefold()):
        if name in given:
            return given[name]
    priced = sorted(partitions.intersection(given))
    if len({given[name] for name in priced}) > 1:
        names = " and ".join(priced)
        raise InputError(f"--price: {names} share the GPUs of {pool.name}. Give one price.")
    if priced:
        return given[priced[0]]
    return given.get(ANY) if pool.price is None else pool.price
