"""Which of a cluster's pools each job of a log may use, and which jobs could never run there."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from elastic.clusters.limits import ANY, Labels, Limit, LimitIndex
from elastic.clusters.privacy import limits_without_users
from elastic.clusters.spec import ClusterSpec, Resources
from elastic.common.diagnostics import NOTICE, WARNING, Diagnostic
from elastic.common.tables import Bools, Ints
from elastic.traces.trace import ANY_CLUSTER_GPUS, Trace

_MOST_HINTS = 200  # limits for which a near name is sought
_NO_POOL = "no pool serves its partition and GPU type"


class JobClass(NamedTuple):
    """Where jobs may run that have the same labels, and ask for the same resources."""

    labels: Labels
    needs: Resources
    pools: tuple[int, ...]
    """The indices of the pools that serve these labels and can hold such a job."""
    nodes: int
    """The nodes that it asks for, or 0 if that is not known or no pool has such nodes."""
    most_gpus: int
    """The most GPUs that the limits allow one such job, and that have its CPUs and memory."""
    is_named: bool
    """Whether it names its one pool, so that its logged run time is from there."""
    refusal: str
    """Why it could never run on this cluster. Empty if it can."""
    overflow: tuple[int, ...]
    """The indices of the pools that it may use when its own have no room."""
    reservation: str = ""
    """The reservation that it names, in lower case, if its pools have that."""


@dataclass(frozen=True)
class PoolEligibility:
    """The pools that each job of a trace may use, worked out once for each `JobClass`."""

    job_classes: list[JobClass]
    of_row: Ints
    """The index of each row's class."""
    left_out: dict[str, Bools]
    """The rows that would run on some cluster but not on this one, by the reason."""

    @classmethod
    def of(cls, trace: Trace, spec: ClusterSpec) -> "PoolEligibility":
        """Sort a trace's jobs into classes, and find where on this cluster each class may run."""
        columns = [name for name in Labels._fields if getattr(trace, name)]
        if "user" in columns and not spec.limits:
            columns.remove("user")  # it would only multiply the classes
        nodes = np.minimum(np.nan_to_num(trace.amounts("nodes")), trace.gpus).astype(np.int64)
        sizes = trace.gpus.tolist(), nodes.tolist(), *_host_needs(trace, spec)
        reservations = trace.texts("reservation") if spec.reservations else [""] * len(trace)
        has_shards = (trace.amounts("shards") > 0).tolist()
        keys = zip(*sizes, reservations, has_shards, *map(trace.texts, columns), strict=True)
        indices: dict[tuple[Any, ...], int] = {}
        of_row = np.array([indices.setdefault(key, len(indices)) for key in keys], np.int64)

        serving = cache(lambda labels: [at for at, p in enumerate(spec.pools) if p.serves(labels)])
        limits, classes = LimitIndex(spec.limits), []
        most_gpus_for, reserving = cache(limits.most_gpus_for), _pools_by_reservation(spec)
        for gpus, node_count, cpus, memory_gb, reservation, needs_shards, *names in indices:
            labels, name = Labels(**dict(zip(columns, names, strict=True))), reservation.casefold()
            served = serving(labels)
            if needs_shards:
                served = [at for at in served if spec.pools[at].shards_per_gpu] or served
            reserved = [at for at in served if at in reserving.get(name, ())]
            needs, served = Resources(gpus, cpus or None, memory_gb or None), reserved or served
            job_class = _classify(labels, needs, node_count, served, spec, most_gpus_for)
            classes.append(
                job_class._replace(reservation=name, overflow=()) if reserved else job_class
            )

        refusals, runs = np.array([one.refusal for one in classes]), trace.runs_on(ANY_CLUSTER_GPUS)
        left_out = {why: runs & (refusals == why)[of_row] for why in sorted(set(refusals) - {""})}
        return cls(classes, of_row, {str(why): own for why, own in left_out.items() if own.any()})

    def runs(self, trace: Trace) -> Bools:
        """Which rows of the trace are replayed on this cluster."""
        is_refused = np.array([bool(one.refusal) for one in self.job_classes], bool)
        return np.where(is_refused[self.of_row], False, trace.runs_on(ANY_CLUSTER_GPUS))

    def refused_by_reason(self) -> dict[str, int]:
        """How many jobs would run on some cluster but not on this one, by the reason."""
        return {why: int(rows.sum()) for why, rows in self.left_out.items()}

    def skipped_by_reason(self, trace: Trace) -> dict[str, int]:
        """How many jobs are not replayed, by the reason, whether it is the log's or this one's."""
        return trace.skipped_by_reason() | self.refused_by_reason()

    def floors(self, trace: Trace, spec: ClusterSpec) -> list[int]:
        """The fewest GPUs that each pool needs, for every job to keep a pool that holds it."""
        floors = [1] * len(spec.pools)
        for index in np.unique(self.of_row[self.runs(trace)]):
            job = self.job_classes[index]
            largest = max(job.pools, key=lambda at: spec.pools[at].gpus)
            floors[largest] = max(floors[largest], job.needs.gpus)
            pool = spec.pools[largest]
            if (usable := pool.usable_gpus(job.needs, job.nodes)[0]) < pool.gpus_per_node:
                floors[largest] = max(
                    floors[largest], math.ceil(job.needs.gpus / usable) * pool.gpus_per_node
                )
            if job.nodes:
                whole_nodes = (job.nodes - 1) * spec.pools[largest].gpus_per_node
                last_node = math.ceil(job.needs.gpus / job.nodes)
                floors[largest] = max(floors[largest], whole_nodes + last_node)
        return floors

    def warnings(self, spec: ClusterSpec) -> Iterator[Diagnostic]:
        """Signs that the cluster's description does not go with the log."""
        if _NO_POOL in self.left_out:
            asked = {self.job_classes[at].labels for at in self.of_row[self.left_out[_NO_POOL]]}
            names = {" on ".join(filter(None, (one.gpu_type, one.partition))) for one in asked}
            yield Diagnostic("clusters.unserved", WARNING, labels=sorted(names))
        labels = {one.labels for one in self.job_classes}
        yield from _about_unused_limits(spec.limits, labels)
        yield from _about_unused_tiers(spec, labels)


def _about_unused_limits(limits: Sequence[Limit], labels: set[Labels]) -> Iterator[Diagnostic]:
    """The limits that cover no job of the log, each with the log's nearest name if it has one."""
    index = LimitIndex(limits)
    used = {at for one in labels for at, _ in index.charged_shares_of(one)}
    # A partition's QOS is in use, even if no job names it.
    attached = {(limit.partition_qos,) for limit in limits}
    unused = [
        one for at, one in enumerate(limits) if at not in used and one.on.get("qos") not in attached
    ]
    if not unused:
        return
    logged = {by: {name for one in labels for name in one.names(by)} for by in Labels._fields}
    hints = []
    for limit in unused[:_MOST_HINTS]:
        for by, names in limit.on.items():
            if ANY not in names and logged[by].isdisjoint(map(str.casefold, names)):
                nearest = get_close_matches(names[0].casefold(), logged[by], n=1)
                hints += [f"{by} {one}" for one in nearest]
    # A real site has many accounts that ran nothing, so only a likely slip stands by the answer.
    severity = WARNING if hints or not used else NOTICE
    figures = {"limits": limits_without_users(unused), "hints": list(dict.fromkeys(hints))}
    yield Diagnostic("clusters.unused_limits", severity, **figures)


def _about_unused_tiers(spec: ClusterSpec, labels: set[Labels]) -> Iterator[Diagnostic]:
    """Each partition or QOS that has rules but no job, if its name is very like a logged one."""
    victims = [name for one in spec.qos for name in one.preempts]
    for by, names in (
        ("partition", [one.name for one in spec.partitions]),
        ("qos", [*(one.name for one in spec.qos), *victims]),
    ):
        logged = {name for one in labels for name in one.names(by)}
        known = logged.union(*(map(str.casefold, pool.partitions) for pool in spec.pools))
        for name in sorted(set(map(str.casefold, names)) - known):
            if slips := [one for one in sorted(logged) if _is_slip(name, one)]:
                yield Diagnostic("clusters.unused_tier", WARNING, by=by, name=name, near=slips[0])


def _is_slip(typed: str, name: str) -> bool:
    """Whether one name has another's letters in another order, or is otherwise very like it."""
    return sorted(typed) == sorted(name) or bool(get_close_matches(typed, [name], cutoff=0.88))


def _host_needs(trace: Trace, spec: ClusterSpec) -> tuple[list[int], list[float]]:
    """Each job's CPUs and memory. They are 0 where the log or the cluster does not count them."""
    cpus, memory_gb = np.zeros((2, len(trace)))
    if any(pool.cpus_per_node for pool in spec.pools):
        cpus = np.nan_to_num(trace.amounts("cpus"))
    if any(pool.memory_gb_per_node for pool in spec.pools):
        memory_gb = np.nan_to_num(trace.amounts("memory_gb"))
    return np.ceil(cpus).astype(np.int64).tolist(), memory_gb.tolist()


def _pools_by_reservation(spec: ClusterSpec) -> dict[str, set[int]]:
    """For each reservation's name in lower case, the pools in which it has nodes."""
    pools: dict[str, set[int]] = {}
    ranges = spec.node_ranges()
    for reservation in spec.reservations:
        own = {at for at, nodes in enumerate(ranges) if any(n in nodes for n in reservation.nodes)}
        pools.setdefault(reservation.name.casefold(), set()).update(own)
    return pools


def _classify(
    labels: Labels,
    needs: Resources,
    nodes: int,
    served: list[int],
    spec: ClusterSpec,
    most_gpus_for: Callable[[Labels, int], int],
) -> JobClass:
    """Where one class of job may run, given the indices of the pools that serve its labels."""
    is_named = len(served) == 1 and bool(labels.partition or labels.gpu_type)
    gpu_types = {spec.pools[at].gpu_type for at in served}
    if len(gpu_types) == 1 and not labels.gpu_type:
        labels = labels._replace(gpu_type=gpu_types.pop())  # so that limits on the type cover it
    most_gpus = most_gpus_for(labels, spec.gpus)

    if not any(spec.pools[at].holds(needs, nodes) for at in served):
        nodes = 0
    pools = tuple(at for at in served if spec.pools[at].holds(needs, nodes))
    names = {name.casefold() for at in pools for name in spec.pools[at].overflow}
    overflow = tuple(
        at
        for at, pool in enumerate(spec.pools)
        if pool.name.casefold() in names and at not in pools and pool.holds(needs, nodes)
    )
    refusals = {
        _NO_POOL: not served,
        "larger than the cluster": needs.gpus > spec.gpus,
        "more CPUs or memory than its nodes have": not pools
        and any(spec.pools[at].holds(Resources(needs.gpus)) for at in served),
        "larger than any pool that it may use": not pools,
        "over a limit by itself": needs.gpus > most_gpus,
    }
    refusal = next((why for why, applies in refusals.items() if applies), "")
    for pool in (spec.pools[at] for at in pools + overflow):
        if (usable_gpus := pool.usable_gpus(needs, nodes)[1]) < pool.gpus:
            most_gpus = min(most_gpus, usable_gpus)
    return JobClass(labels, needs, pools, nodes, most_gpus, is_named, refusal, overflow)
