"""The changes that cost no money: to limits, to where jobs may run, and to time limits."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from elastic.audit.counting import Counted
from elastic.audit.findings import Remedy
from elastic.clusters.spec import ANY, ClusterSpec, Limit, Pool
from elastic.common.phrases import long_time
from elastic.compare.what_if import what_if
from elastic.sched.sim.config import ReplayConfig
from elastic.sites.slurm import changes
from elastic.traces.groups import grouping_by
from elastic.traces.trace import Trace

ELASTIC_SHARE = 0.2
CHECK_INFERRED = (
    "The limit is inferred from the log. First check that it exists, and whether it is set on an "
    "association or on a QOS."
)
_SLACK, _SHORTEST_LIMIT_S = 2, 900
_FEWEST_LOWERED = 0.1  # of the jobs, for a change to time limits to be worth a replay


class Proposal(NamedTuple):
    variant: ReplayConfig
    remedy: Remedy
    """With none of the replay's figures yet."""


def raised_limits(spec: ClusterSpec, places: Sequence[int], qos: str) -> Iterator[Proposal]:
    """Each of these limits doubled, and lifted. `qos` is the log's usual one."""
    for at in places:
        limit = spec.limits[at]
        today = {"max_gpus": limit.max_gpus, "max_jobs": limit.max_jobs}
        for verb, factor in (("Double", 2), ("Lift", None)):
            bounds = {k: factor and factor * most for k, most in today.items() if most is not None}
            changed = replace(limit, **bounds)  # type: ignore[arg-type]
            limits = (*spec.limits[:at], changed, *spec.limits[at + 1 :])
            setting, caveat = _limit_setting(limit, bounds, qos)
            remedy = Remedy(
                kind="limit",
                subject=subject_of(limit),
                action=f"{verb} the limit of {named(limit)}",
                setting=setting,
                caveat=CHECK_INFERRED if limit.is_inferred else caveat,
                limit=limit,
            )
            yield Proposal(what_if(replace(spec, limits=limits)), remedy)


def named(limit: Limit) -> str:
    return f"{limit}{' (inferred)' * limit.is_inferred}"


def subject_of(limit: Limit) -> str:
    labels = sorted(limit.on, key=lambda label: (ANY in limit.on[label], label != "user"))
    return limit.on[labels[0]][0]


def _limit_setting(
    limit: Limit, bounds: dict[str, int | None], qos: str
) -> tuple[str | None, str | None]:
    """Several accounts share a limit by having a parent, which `elastic cluster` lists first."""
    is_shared = {label for label, names in limit.on.items() if len(names) > 1}
    if is_shared - {"account"}:
        return None, None
    on = {label: names[0] for label, names in limit.on.items()}
    doubts = {
        "The line takes the first of these accounts for the parent of the others.": bool(is_shared),
        "The line takes the limit to be set on the log's usual QOS.": (
            ANY in on.values() and len(on) == 1
        ),
    }
    line = changes.limit_line(on, bounds, qos)
    return line, line and next((doubt for doubt, holds in doubts.items() if holds), None)


def overflows(
    spec: ClusterSpec, places: Sequence[int], spare_gpus: Sequence[float]
) -> Iterator[Proposal]:
    """From each of these pools, to the one with the most to spare that is no slower."""
    for at in places:
        pool = spec.pools[at]
        others = [
            (spare_gpus[to], other)
            for to, other in enumerate(spec.pools)
            if to != at and other.speed >= pool.speed and other.name not in pool.overflow
        ]
        if not others:
            continue
        other = max(others, key=lambda one: one[0])[1]
        pools = list(spec.pools)
        pools[at] = replace(pool, overflow=(*pool.overflow, other.name))
        partitions = list(dict.fromkeys((pool.partitions[0], other.partitions[0])))
        is_nameable = len(partitions) == 2 and ANY not in partitions
        remedy = Remedy(
            kind="overflow",
            subject=pool.name,
            action=f"Let the jobs of {pool.name} overflow to {other.name}",
            setting=changes.partitions_line(partitions) if is_nameable else None,
            caveat=_about_overflow(pool, other),
        )
        yield Proposal(what_if(replace(spec, pools=tuple(pools))), remedy)


def _about_overflow(pool: Pool, other: Pool) -> str:
    if pool.gpu_type and pool.gpu_type.casefold() == other.gpu_type.casefold():
        return "Jobs must name both partitions."
    pace = (
        "as fast" if pool.speed == other.speed else f"{other.speed / pool.speed:.3g} times as fast"
    )
    return (
        f"Jobs must ask for GPUs of no type. It assumes that they fit the memory of {other.name}, "
        f"and run {pace} there."
    )


@dataclass(frozen=True)
class _HonestLimits:
    def __call__(self, trace: Trace, _: ClusterSpec) -> Trace:
        honest_s = np.maximum(_SLACK * trace.duration, _SHORTEST_LIMIT_S)
        return replace(trace, time_limit=np.minimum(trace.amounts("time_limit"), honest_s))


@dataclass(frozen=True)
class _MaxTimes:
    hours_by_partition: tuple[tuple[str, int], ...]

    def __call__(self, trace: Trace, _: ClusterSpec) -> Trace:
        hours, partitions = dict(self.hours_by_partition), grouping_by(trace, "partition")
        most_s = np.array([3600 * hours.get(name, math.inf) for name in partitions.names])
        limit_s = np.minimum(trace.amounts("time_limit"), most_s[partitions.of_row])
        return replace(trace, time_limit=limit_s)


def tighter_time_limits(jobs: Counted, spec: ClusterSpec) -> Iterator[Proposal]:
    trace = jobs.trace

    def lowered_share(edit: _HonestLimits | _MaxTimes) -> float:
        before_s, after_s = (one.amounts("time_limit") for one in (trace, edit(trace, spec)))
        return float((after_s < before_s)[jobs.rows].mean())

    if lowered_share(honest := _HonestLimits()) >= _FEWEST_LOWERED:
        remedy = Remedy(
            kind="time_limits",
            subject="all",
            action="Have users ask for at most twice the time that they use",
            caveat="Slurm has no setting for this. It assumes that users know their run times, "
            f"and no limit is cut below {long_time(_SHORTEST_LIMIT_S)}.",
        )
        yield Proposal(what_if(spec, honest), remedy)
    capped = _MaxTimes(tuple(_longest_runs(jobs)))
    if (over := lowered_share(capped)) >= _FEWEST_LOWERED:
        lines = [changes.max_time_line(*one) for one in capped.hours_by_partition]
        remedy = Remedy(
            kind="time_limits",
            subject=",".join(name for name, _ in capped.hours_by_partition),
            action="Cap each partition's time limit at its longest run",
            setting="\n".join(filter(None, lines)) or None,
            caveat=f"Warn users first: {over:.0%} of the log's jobs asked for more than this "
            "MaxTime, and Slurm would reject such jobs or never start them. In slurm.conf, add it "
            "to the partition's own line.",
        )
        yield Proposal(what_if(spec, capped), remedy)


def _longest_runs(jobs: Counted) -> Iterator[tuple[str, int]]:
    """In whole hours, for each partition where some job asked for more."""
    trace, partitions = jobs.trace, grouping_by(jobs.trace, "partition")
    run_s, limit_s = trace.duration[jobs.rows], trace.amounts("time_limit")[jobs.rows]
    for at, name in enumerate(partitions.names):
        own = partitions.of_row[jobs.rows] == at
        hours = math.ceil(np.fmax.reduce(run_s[own], initial=0) / 3600)
        if name and "," not in name and hours and (limit_s[own] > 3600 * hours).any():
            yield name, hours


def elastic_scheduling(spec: ClusterSpec) -> Proposal:
    remedy = Remedy(
        kind="elastic",
        subject="all",
        action=f"Schedule elastically, with {ELASTIC_SHARE:.0%} of the suitable jobs resizable",
        caveat="It needs another scheduler than Slurm's own, and jobs that can resume on more or "
        "fewer GPUs. Part of the gain is from starting small jobs first. How jobs scale is "
        "assumed: `elastic compare` tries other assumptions.",
    )
    return Proposal(what_if(spec, elastic_share=ELASTIC_SHARE), remedy)
