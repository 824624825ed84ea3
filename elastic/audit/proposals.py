"""The changes that an audit can try: to limits, sharing, requests and the scheduler."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from elastic.audit.counting import AuditedJobs
from elastic.audit.findings import Remedy
from elastic.clusters.eligibility import PoolEligibility
from elastic.clusters.limits import ANY, Limit
from elastic.clusters.spec import ClusterSpec, Partition, Pool
from elastic.common.formatting import counted, format_duration
from elastic.compare.what_if import what_if
from elastic.sched.sim.config import ReplayConfig
from elastic.sites.slurm import changes
from elastic.traces.trace import Trace, grouping_by

CHECK_INFERRED = (
    "The limit is inferred from the log. First check that it exists, and whether it is set on an "
    "association or on a QOS."
)
_SHARED_QOS = "A QOS is shared by every cluster in Slurm's database."
_ELASTIC_SHARE = 0.2
_MIN_CAPPED_SHARE = 0.005  # of the GPU-hours, for a cap to be worth a replay
_MIN_TIME_LIMIT_S = 900
_MIN_LOWERED_SHARE = 0.1  # of the jobs, for a change to time limits to be worth a replay


class Proposal(NamedTuple):
    """One change: the replay that tries it, and its description, which has no figures yet."""

    config: ReplayConfig
    remedy: Remedy


def elastic_scheduling(spec: ClusterSpec) -> Proposal:
    """Keep Slurm's rules, and lend the GPUs that they leave idle to some of the jobs."""
    action = f"Make {_ELASTIC_SHARE:.0%} of the suitable jobs elastic, and lend them idle GPUs"
    caveat = (
        "It needs jobs that can resume on more or fewer GPUs, and a preemptible partition: see "
        "`elastic run --slurm`. How jobs scale is assumed, and `elastic compare` varies that."
    )
    remedy = Remedy("elastic", "all", action, caveat=caveat)
    return Proposal(what_if(spec, elastic_share=_ELASTIC_SHARE), remedy)


def raised_limit(spec: ClusterSpec, index: int, usual_qos: str) -> Iterator[Proposal]:
    """Double one of the cluster's limits, or lift it."""
    limit = spec.limits[index]
    bounds = {"max_gpus": limit.max_gpus, "max_jobs": limit.max_jobs}
    doubled: dict[str, Any] = {key: 2 * most for key, most in bounds.items() if most is not None}
    for verb, raised in (("Double", doubled), ("Lift", dict.fromkeys(doubled))):
        limits = [replace(one, **raised) if _is_same(one, limit) else one for one in spec.limits]
        setting, caveat = _sacctmgr_line(limit, raised, usual_qos, spec.name)
        if limit.is_inferred:
            caveat = CHECK_INFERRED
        action = f"{verb} the limit of {limit_name(limit)}"
        remedy = Remedy(
            "limit", owner_of(limit), action, setting=setting, caveat=caveat, limit=limit
        )
        yield Proposal(what_if(replace(spec, limits=tuple(limits))), remedy)


def _is_same(one: Limit, other: Limit) -> bool:
    """Whether two limits are one setting, as a QOS's is for its jobs and for its partition's."""
    if not (one.slurm_kind and _qos_of(one)):
        return one is other
    return (one.slurm_kind, _qos_of(one)) == (other.slurm_kind, _qos_of(other))


def _qos_of(limit: Limit) -> str:
    return limit.partition_qos or limit.on.get("qos", ("",))[0]


def limit_name(limit: Limit) -> str:
    """A limit in words, which say so if it was inferred."""
    return f"{limit} (inferred)" if limit.is_inferred else str(limit)


def owner_of(limit: Limit) -> str:
    """The name that best says whose a limit is: a user's if it has one, and `*` only at need."""
    label = min(limit.on, key=lambda label: (ANY in limit.on[label], label != "user"))
    return limit.on[label][0]


def _sacctmgr_line(
    limit: Limit, bounds: dict[str, int | None], usual_qos: str, cluster: str
) -> tuple[str | None, str | None]:
    """The command that gives a limit these bounds, if there is one, and what it assumes."""
    scope = dict(limit.on)
    if limit.partition_qos:
        scope["qos"] = (limit.partition_qos,)
        scope.pop("partition", None)
    shared = {label for label, names in scope.items() if len(names) > 1}
    on = {label: names[0] for label, names in scope.items()}
    line = changes.limit_line(on, bounds, usual_qos, limit.slurm_limit, cluster)
    if line is None or shared - {"account"}:
        return None, None
    if shared and not limit.slurm_limit:
        return line, "The line takes the first of these accounts for the parent of the others."
    if list(on.values()) == [ANY]:
        return line, f"The line takes the limit to be set on the log's usual QOS. {_SHARED_QOS}"
    return line, _SHARED_QOS if "qos" in on else None


def sharing(spec: ClusterSpec, index: int, spare_gpus: Sequence[float]) -> Iterator[Proposal]:
    """Let one pool's jobs use the pool with the most `spare_gpus` that is no lesser, if any is.

    They may do so as equals, or only until that pool's own jobs need it.
    """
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
    shared = replace(spec, pools=tuple(pools))
    partitions, setting = [_own_partition(pool, other), _own_partition(other, pool)], None
    if partitions[0] != partitions[1] and ANY not in partitions:
        setting = changes.partitions_line(partitions)
    action = f"Let the jobs of {pool.name} overflow to {other.name}"
    caveat = _overflow_caveat(pool, other)
    yield Proposal(
        what_if(shared), Remedy("overflow", pool.name, action, setting=setting, caveat=caveat)
    )
    if pool.gpu_type.casefold() == other.gpu_type.casefold():
        yield from _scavenging(shared, pool, other)


def _scavenging(spec: ClusterSpec, pool: Pool, owned: Pool) -> Iterator[Proposal]:
    """Have the owners of a pool preempt the jobs that overflow to it from another."""
    guests = [name for name in pool.partitions if name not in owned.partitions]
    owners = [name for name in owned.partitions if name not in pool.partitions]
    if not (guests and owners) or ANY in guests + owners:
        return
    # The owners never use the guests' pool, so only a job that has overflowed can be preempted.
    tiers = {name.casefold(): Partition(name) for name in guests + owners}
    tiers |= {one.name.casefold(): one for one in spec.partitions}
    top = 1 + max(one.priority_tier for one in tiers.values())
    for name in guests:
        tiers[name.casefold()] = replace(tiers[name.casefold()], preempt="requeue")
    for name in owners:
        tiers[name.casefold()] = replace(tiers[name.casefold()], priority_tier=top)
    action = f"Let the jobs of {pool.name} borrow {owned.name}'s nodes until its owners need them"
    caveat = (
        "Users must name both partitions, and a job that is preempted begins again. slurm.conf "
        "needs PreemptType=preempt/partition_prio and a PreemptMode, and the new partition too."
    )
    setting = changes.scavenger_lines(guests[0], owners)
    remedy = Remedy("scavenger", pool.name, action, setting=setting, caveat=caveat)
    yield Proposal(what_if(replace(spec, partitions=tuple(tiers.values()))), remedy)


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


def no_reservation(jobs: AuditedJobs) -> Iterator[Proposal]:
    """Do without the largest reservation that jobs used. One that none used is for maintenance."""
    spec, node_s = jobs.spec, Counter[str]()
    used = {one.reservation for one in jobs.eligibility.job_classes}
    for one in spec.reservations:
        if one.name.casefold() in used:
            node_s[one.name] += len(one.nodes) * round(one.end_s - one.start_s)
    for name, _ in node_s.most_common(1):
        kept = tuple(one for one in spec.reservations if one.name != name)
        caveat = "Its own jobs then queue with the rest, so ask its owners if they can."
        remedy = Remedy("reservation", name, f"Do without the reservation {name}", caveat=caveat)
        yield Proposal(what_if(replace(spec, reservations=kept)), remedy)


@dataclass(frozen=True)
class _CapPerGpu:
    """An edit that cuts the CPUs and memory of one pool's jobs to so much for each GPU."""

    pool: int
    cpus: int | None
    memory_gb: int | None

    def __call__(self, trace: Trace, spec: ClusterSpec) -> Trace:
        eligibility = PoolEligibility.of(trace, spec)
        may_use = np.array([self.pool in one.pools for one in eligibility.job_classes])
        gpus = np.where(may_use[eligibility.of_row] & (trace.gpus > 0), trace.gpus, np.inf)
        cpus = np.minimum(trace.amounts("cpus"), gpus * (self.cpus or np.inf))
        memory_gb = np.minimum(trace.amounts("memory_gb"), gpus * (self.memory_gb or np.inf))
        return replace(trace, cpus=cpus, memory_gb=memory_gb)


def cap_per_gpu(jobs: AuditedJobs, index: int) -> Iterator[Proposal]:
    """Cap the CPUs or the memory of a pool's jobs at their GPUs' share of a node."""
    pool, trace, rows = jobs.spec.pools[index], jobs.trace, jobs.rows
    share = [int((size or 0) // pool.gpus_per_node) or None for size in pool.node[1:]]
    capped, hours = _CapPerGpu(index, *share)(trace, jobs.spec), np.nan_to_num(jobs.gpu_hours)
    are_cut = [(capped.amounts(name) < trace.amounts(name))[rows] for name in ("cpus", "memory_gb")]
    cpus, memory_gb = (
        most if hours @ is_cut > _MIN_CAPPED_SHARE * hours.sum() else None
        for most, is_cut in zip(share, are_cut, strict=True)
    )
    if not (cpus or memory_gb):
        return
    caps = [counted(cpus, "CPU") if cpus else "", f"{memory_gb:,} GB" if memory_gb else ""]
    where = f" on {pool.name}" if len(jobs.spec.pools) > 1 else ""
    action = f"Cap jobs{where} at {' and '.join(filter(None, caps))} for each GPU"
    is_cut = (are_cut[0] & bool(cpus)) | (are_cut[1] & bool(memory_gb))
    caveat = (
        f"It assumes that the {counted(int(is_cut.sum()), 'job')} that asked for more would run as "
        "fast with less, so ask their owners first. The lines are a job_submit.lua, to put beside "
        "slurm.conf with JobSubmitPlugins=lua. If you have one already, add them to it."
    )
    partitions = () if ANY in pool.partitions else pool.partitions
    setting = changes.cap_script(cpus, memory_gb, pool.gpus_per_node, partitions)
    kind = "cpus_per_gpu" if cpus else "memory_per_gpu"
    remedy = Remedy(kind, pool.name, action, setting=setting, caveat=caveat)
    yield Proposal(what_if(jobs.spec, _CapPerGpu(index, cpus, memory_gb)), remedy)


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
