"""Which nodes a log's jobs were on: as it says, or else as tight packing would put them."""

import math
from collections import defaultdict
from dataclasses import replace
from functools import cache
from heapq import heappop, heappush
from itertools import islice
from typing import NamedTuple

import numpy as np

from elastic.clusters.cpu_jobs import cpu_jobs_by_pools
from elastic.clusters.eligibility import PoolEligibility
from elastic.clusters.history import LoggedRuns
from elastic.clusters.node_inference import NodeLog
from elastic.clusters.spec import ClusterSpec, Outage, Reservation
from elastic.common.tables import Floats, Ints
from elastic.traces.trace import Trace

_MAX_SEATS = 2_000_000
_MOST_TRIED = 64  # of the nodes with as many free GPUs, for one that has the CPUs too


class Seats(NamedTuple):
    """The parts of jobs on single nodes, with an entry for each. CPU-only jobs are among them."""

    rows: Ints
    nodes: Ints
    start_s: Floats
    end_s: Floats
    amounts: Floats
    """Three rows: each one's GPUs, CPUs and memory in GB."""
    spec: ClusterSpec
    """The cluster, with its reservations and drains on the nodes as they are numbered here."""
    is_logged: bool
    """Whether the log names the nodes."""


def seats_of(runs: LoggedRuns, spec: ClusterSpec, eligibility: PoolEligibility) -> Seats | None:
    """Where the jobs ran. None if nodes bind no job, or if the log is too large to follow."""
    trace = runs.trace
    counts_hosts = any(pool.cpus_per_node or pool.memory_gb_per_node for pool in spec.pools)
    if not (counts_hosts or spec.reservations or any(one.nodes for one in eligibility.job_classes)):
        return None
    amounts: Floats = np.nan_to_num(
        [trace.gpus.astype(float), trace.amounts("cpus"), trace.amounts("memory_gb")]
    )
    if trace.shards is not None or trace.card_share is not None:
        sliced = np.array(
            [
                any(spec.pools[at].card_share < 1 for at in one.pools)
                for one in eligibility.job_classes
            ]
        )
        amounts[0] = np.where(sliced[eligibility.of_row], trace.gpus, trace.cards())
    node_log = NodeLog(runs)
    if node_log and (numbers := _node_numbers(node_log, spec, eligibility)):
        rows, start_s, end_s, shares = map(
            np.concatenate, zip(*node_log.usage.values(), strict=True)
        )
        nodes = np.repeat(numbers, [len(usage.rows) for usage in node_log.usage.values()])
        seats = Seats(rows, nodes, start_s, end_s, amounts[:, rows] * shares, spec, is_logged=True)
        return seats._replace(spec=spec.with_periods(lambda one: _on_emptiest(one, seats, trace)))
    smallest_node = min(pool.gpus_per_node for pool in spec.pools)
    if np.ceil(runs.gpus / smallest_node).sum() > _MAX_SEATS:
        return None
    return _packed(runs, spec, eligibility, amounts)


def _node_numbers(
    node_log: NodeLog, spec: ClusterSpec, eligibility: PoolEligibility
) -> list[int] | None:
    """Each named node's number, in a pool that all its jobs may use. None if one has no pool."""
    has_gpus, choices = node_log.trace.gpus > 0, {}
    for name, usage in node_log.usage.items():
        classes = np.unique(eligibility.of_row[usage.rows[has_gpus[usage.rows]]])
        jobs = (eligibility.job_classes[at] for at in classes)
        choices[name] = set(range(len(spec.pools))).intersection(
            *(job.pools + job.overflow for job in jobs if job.pools)
        )
    unused, numbers = [list(reversed(own)) for own in spec.node_ranges()], {}
    for name in sorted(choices, key=lambda name: len(choices[name])):
        if not (pools := [at for at in sorted(choices[name]) if unused[at]]):
            return None
        numbers[name] = unused[pools[0]].pop()
    return [numbers[name] for name in node_log.usage]


def _on_emptiest(period: Outage, seats: Seats, trace: Trace) -> Outage:
    """A period, moved within its pools to the nodes on which other jobs started and ran least.

    A cluster file numbers its nodes and a log names them, so only that can match the two.
    """
    ran = np.flatnonzero((period.start_s < seats.end_s) & (seats.start_s < period.end_s))
    if isinstance(period, Reservation) and trace.reservation:
        ran = ran[[not trace.reservation[row] for row in seats.rows[ran]]]
    started = ran[period.start_s <= seats.start_s[ran]]
    ranges = seats.spec.node_ranges()
    starts, runs = (
        np.bincount(seats.nodes[own], minlength=ranges[-1].stop) for own in (started, ran)
    )
    given, nodes = set(period.nodes), list[int]()
    for own in ranges:
        emptiest = sorted(own, key=lambda node: (starts[node], runs[node], node not in given))
        nodes += emptiest[: len(given.intersection(own))]
    return replace(period, nodes=tuple(sorted(nodes)))


def _packed(
    runs: LoggedRuns, spec: ClusterSpec, eligibility: PoolEligibility, amounts: Floats
) -> Seats | None:
    """Put each job, at its logged start, on the fullest nodes that have room for it."""
    trace, packer = runs.trace, _Packer(spec)
    start_s = trace.submit_time + trace.amounts("logged_wait_s")
    end_s = start_s + trace.duration
    end_s[runs.rows] = runs.end_s
    jobs = [eligibility.job_classes[at] for at in eligibility.of_row.tolist()]
    pools_of_row = {row: jobs[row].pools + jobs[row].overflow for row in runs.rows.tolist()}
    for pools, own in cpu_jobs_by_pools(trace, spec).items():
        pools_of_row |= dict.fromkeys(own.tolist(), pools)

    starts_s, ends_s, needs = start_s.tolist(), end_s.tolist(), amounts.T.tolist()
    ran = [row for row, pools in pools_of_row.items() if pools and ends_s[row] > starts_s[row]]
    rows, nodes, counts = list[int](), list[int](), list[int]()
    for row in sorted(ran, key=starts_s.__getitem__):
        pools, (gpus, cpus, memory_gb) = pools_of_row[row], needs[row]
        count = jobs[row].nodes or max(1, math.ceil(gpus / spec.pools[pools[0]].gpus_per_node))
        share = gpus / count, cpus / count, memory_gb / count
        packer.advance(starts_s[row])
        for _ in range(count):
            nodes.append(packer.seat(pools, share, jobs[row].reservation, ends_s[row]))
        rows += [row] * count
        counts += [count] * count
    if not rows:
        return None
    shares = amounts[:, rows] / counts
    return Seats(np.array(rows), np.array(nodes), start_s[rows], end_s[rows], shares, spec, False)


class _Packer:
    """What is free on each node, as jobs are seated in the order of their starts."""

    def __init__(self, spec: ClusterSpec) -> None:
        self._spec, self._now_s = spec, -math.inf
        self._pool_of_node = [at for at, own in enumerate(spec.node_ranges()) for _ in own]
        self._free = [
            [size, pool.cpus_per_node or math.inf, pool.memory_gb_per_node or math.inf]
            for pool in spec.pools
            for size in pool.node_sizes()
        ]
        self._by_free_gpus: list[dict[int, dict[int, None]]] = [
            defaultdict(dict) for _ in spec.pools
        ]
        """For each pool, its nodes by how many whole GPUs they have free."""
        for node, (gpus, _, _) in enumerate(self._free):
            self._by_free_gpus[self._pool_of_node[node]][int(gpus)][node] = None
        self._ends: list[tuple[float, int, tuple[float, float, float]]] = []
        self._reserved = cache(
            lambda name: [r for r in spec.reservations if r.name.casefold() != name]
        )

    def advance(self, now_s: float) -> None:
        """Free what the jobs that have ended by this time held."""
        self._now_s = now_s
        while self._ends and self._ends[0][0] <= now_s:
            _, node, share = heappop(self._ends)
            self._add(node, share, 1)

    def seat(
        self,
        pools: tuple[int, ...],
        share: tuple[float, float, float],
        reservation: str,
        end_s: float,
    ) -> int:
        """Take a job's share of one node until it ends, and return that node."""
        closed = {
            node
            for one in self._reserved(reservation)
            if one.start_s < end_s and self._now_s < one.end_s
            for node in one.nodes
        }
        node = self._fullest_with_room(pools, share, closed)
        if node is None:  # the real scheduler packed otherwise, and found room
            buckets = (one for at in pools for one in self._by_free_gpus[at].items())
            node = next(iter(max((one for one in buckets if one[1]), key=lambda one: one[0])[1]))
        self._add(node, share, -1)
        heappush(self._ends, (end_s, node, share))
        return node

    def _fullest_with_room(
        self, pools: tuple[int, ...], share: tuple[float, float, float], closed: set[int]
    ) -> int | None:
        gpus, cpus, memory_gb = share
        for at in pools:
            for whole_gpus in range(int(gpus), self._spec.pools[at].gpus_per_node + 1):
                for node in islice(self._by_free_gpus[at][whole_gpus], _MOST_TRIED):
                    free = self._free[node]
                    has_room = gpus <= free[0] and cpus <= free[1] and memory_gb <= free[2]
                    if has_room and node not in closed:
                        return node
        return None

    def _add(self, node: int, share: tuple[float, float, float], sign: int) -> None:
        free, by_free_gpus = self._free[node], self._by_free_gpus[self._pool_of_node[node]]
        del by_free_gpus[math.floor(free[0])][node]
        for at, amount in enumerate(share):
            free[at] = round(free[at] + sign * amount, 6)
        by_free_gpus[math.floor(free[0])][node] = None
