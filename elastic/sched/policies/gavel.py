"""Gavel (Narayanan et al., OSDI 2020): rigid jobs take turns on each type of GPU, fairly."""

from collections import Counter
from typing import TypeAlias

import numpy as np

from elastic.common.errors import require_positive
from elastic.common.tables import Floats
from elastic.profiles.batching import fewest_nodes
from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policy import Policy

_Demand: TypeAlias = tuple[int, tuple[float, ...]]
"""A job's GPUs, and its speed in each pool over its best. Equal demands get equal shares."""

_FOR_THROUGHPUT = 1e-3  # of the objective, so that what fairness leaves over is used well
_FOR_OVERFLOW = 1e-3  # of its speed, so that such a pool is a job's last choice
_REASON = "its turn on this type of GPU"


class Gavel(Policy):
    """Turns last `round_s`. Between them, free GPUs go to the jobs that are next in turn."""

    event_driven = True
    resizes_jobs = False
    pool_router = None

    def __init__(self, *, round_s: float = 360.0) -> None:
        require_positive("round_s", round_s)
        self._round_s, self._turn_ends_s, self._counted_s = round_s, 0.0, 0.0
        self._demands: dict[Job, _Demand] = {}
        self._had_s: dict[Job, Floats] = {}
        self._pools: dict[Job, int] = {}
        """Of the running jobs."""
        self._solved: tuple[object, dict[_Demand, Floats]] = None, {}

    def schedule(self, cluster: Cluster) -> None:
        self._take_stock(cluster)
        jobs = [job for job in cluster.jobs if job.is_pausable or not job.gpus]
        pools, now_s = range(len(cluster.spec.pools)), cluster.now_s
        room = [cluster.free_gpus_in(pool) for pool in pools]
        for job in filter(self._pools.__contains__, jobs):
            room[self._pools[job]] += job.gpus
        is_turn_over = now_s >= self._turn_ends_s
        has_choice = len(pools) > 1 or not all(job.gpus for job in jobs)
        if has_choice and (is_turn_over or cluster.free_gpus):
            order = self._in_turn(jobs, room)
            if is_turn_over:
                self._end_turn(order, room, cluster)
            for job, pool in order:
                if not job.gpus and cluster.start(job, pool, reason=_REASON):
                    self._pools[job] = pool
        if is_turn_over:
            # A turn is always mostly work.
            delay_s = max((job.restart_delay_s for job in self._pools), default=0.0)
            self._turn_ends_s = now_s + max(self._round_s, 2 * delay_s)
        if has_choice and any(job.is_pausable for job in self._pools):
            cluster.wake_at(self._turn_ends_s)

    def _take_stock(self, cluster: Cluster) -> None:
        for job, pool in self._pools.items():
            self._had_s[job][pool] += cluster.now_s - self._counted_s
        self._counted_s = cluster.now_s
        self._pools = {job: pool for job, pool in self._pools.items() if job.gpus}
        known, pools = self._had_s, len(cluster.spec.pools)
        self._had_s = {job: known[job] if job in known else np.zeros(pools) for job in cluster.jobs}
        for job in (*cluster.arrived, *cluster.rescaled):
            self._demands[job] = _demand_of(job, cluster)
        self._demands = {job: self._demands[job] for job in cluster.jobs}

    def _in_turn(self, jobs: list[Job], room: list[int]) -> list[tuple[Job, int]]:
        """Each job in each of its pools, by how far it is behind its share of the time there."""
        counts = Counter(self._demands[job] for job in jobs)
        if self._solved[0] != (counts, room):
            self._solved = (counts, room.copy()), _fair_shares(counts, room)
        ranked = [
            (-share / (self._had_s[job][pool] + 1), -speeds[pool], job.index, pool, job)
            for job in jobs
            for _, speeds in [self._demands[job]]
            for pool, share in enumerate(self._solved[1][self._demands[job]].tolist())
            if speeds[pool]
        ]
        return [(job, pool) for *_, pool, job in sorted(ranked)]

    def _end_turn(self, order: list[tuple[Job, int]], room: list[int], cluster: Cluster) -> None:
        chosen: dict[Job, int] = {}
        for job, pool in order:
            if job not in chosen and job.request.gpus <= room[pool]:
                chosen[job] = pool
                room[pool] -= job.request.gpus
        for job, pool in list(self._pools.items()):
            if job.is_pausable and chosen.get(job) != pool:
                cluster.preempt(job, reason="its turn is over")
                del self._pools[job]
        order[:0] = chosen.items()


def _demand_of(job: Job, cluster: Cluster) -> _Demand:
    gpus, speeds = job.request.gpus, np.zeros(len(cluster.spec.pools))
    for pool in job.constraints.pools:
        nodes = fewest_nodes(gpus, cluster.spec.pools[pool].gpus_per_node)
        speeds[pool] = cluster.scaling_in(job, pool).goodput(gpus, nodes, job.request.batch)
        if job.constraints.is_overflow(pool):
            speeds[pool] *= _FOR_OVERFLOW
    return gpus, tuple((np.ceil(100 * speeds / speeds.max()) / 100).tolist())


def _fair_shares(counts: Counter[_Demand], room: list[int]) -> dict[_Demand, Floats]:
    """Shares of time in each pool that maximise the least service that any job gets.

    Service is a job's GPUs times its speed, over its speed on an even share of every pool.
    """
    from scipy.optimize import linprog

    if not counts:
        return {}
    gpus, speeds = map(np.array, zip(*counts, strict=True))
    jobs, (kinds, pools) = np.array(list(counts.values())), speeds.shape
    service = gpus[:, None] * speeds / (speeds @ np.add(room, 1e-9) / (sum(room) + 1e-9))[:, None]
    by_kind = np.kron(np.eye(kinds), np.ones(pools))
    rows = [
        [-by_kind * service.ravel(), np.ones((kinds, 1))],
        [by_kind, np.zeros((kinds, 1))],
        [np.kron(jobs * gpus, np.eye(pools)), np.zeros((pools, 1))],
    ]
    total = (jobs[:, None] * service).ravel() / (jobs @ gpus)
    most = np.r_[np.zeros(kinds), np.ones(kinds), room]
    shares = linprog(-np.r_[_FOR_THROUGHPUT * total, 1], np.block(rows), most).x[:-1]
    return dict(zip(counts, shares.reshape(kinds, pools).round(6), strict=True))
