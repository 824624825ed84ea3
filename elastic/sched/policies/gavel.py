"""Gavel (Narayanan et al., OSDI 2020): rigid jobs take turns on each type of GPU, fairly."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from elastic.common.errors import require_positive
from elastic.common.tables import Floats
from elastic.profiles.batching import fewest_nodes
from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policy import Policy

_THROUGHPUT_WEIGHT = 1e-3  # in the objective, so that what fairness leaves over is used well
_OVERFLOW_WEIGHT = 1e-3  # on a job's speed in an overflow pool, so that it is its last choice


class _Demand(NamedTuple):
    """A job's GPUs, and its speed in each pool over its best. Equal demands get equal shares."""

    gpus: int
    speeds: tuple[float, ...]


class Gavel(Policy):
    """Gives each job a max-min fair share of the time in each pool, in turns of `round_s`.

    Between turns, free GPUs go to the jobs that are furthest behind their shares.
    """

    event_driven = True
    resizes_jobs = False
    pool_router = None

    def __init__(self, *, round_s: float = 360.0) -> None:
        require_positive("round_s", round_s)
        self._round_s = round_s
        self._turn_end_s = self._last_round_s = 0.0
        self._demands: dict[Job, _Demand] = {}
        self._received_s: dict[Job, Floats] = {}
        """The time that each job has run in each pool."""
        self._running: dict[Job, int] = {}
        """The pool of each running job."""
        self._shares: dict[_Demand, Floats] = {}
        self._solved_for: tuple[Counter[_Demand], list[int]] | None = None

    def schedule(self, cluster: Cluster) -> None:
        self._follow_events(cluster)
        jobs = [job for job in cluster.jobs if job.is_pausable or not job.gpus]
        capacity = [cluster.free_gpus_in(pool) for pool in range(len(cluster.spec.pools))]
        for job in jobs:
            if job in self._running:
                capacity[self._running[job]] += job.gpus
        is_turn_over = cluster.now_s >= self._turn_end_s
        has_choice = len(capacity) > 1 or not all(job.gpus for job in jobs)
        if has_choice and (is_turn_over or cluster.free_gpus or cluster.has_tiers):
            order = self._by_priority(jobs, capacity)
            if is_turn_over:
                order = [*self._end_turn(order, capacity, cluster).items(), *order]
            for job, pool in order:
                if not job.gpus and cluster.start(job, pool, reason="its turn on this type of GPU"):
                    self._running[job] = pool
        if is_turn_over:
            # A turn is always mostly work, however slow the restarts.
            delay_s = max((job.restart_delay_s for job in self._running), default=0.0)
            self._turn_end_s = cluster.now_s + max(self._round_s, 2 * delay_s)
        if has_choice and any(job.is_pausable for job in self._running):
            cluster.wake_at(self._turn_end_s)

    def _follow_events(self, cluster: Cluster) -> None:
        for job, pool in self._running.items():
            self._received_s[job][pool] += cluster.now_s - self._last_round_s
        self._last_round_s = cluster.now_s
        self._running = {job: pool for job, pool in self._running.items() if job.gpus}
        for job in cluster.arrived:
            self._received_s[job] = np.zeros(len(cluster.spec.pools))
        for job in (*cluster.arrived, *cluster.rescaled):
            self._demands[job] = _demand_of(job, cluster)
        # Dropped jobs never show as departed.
        self._received_s = {job: self._received_s[job] for job in cluster.jobs}
        self._demands = {job: self._demands[job] for job in cluster.jobs}

    def _by_priority(self, jobs: list[Job], capacity: list[int]) -> list[tuple[Job, int]]:
        """Each job in each of its pools, by how far it is behind its share of the time there."""
        counts = Counter(self._demands[job] for job in jobs)
        if self._solved_for != (counts, capacity):
            self._solved_for, self._shares = (counts, capacity), _fair_shares(counts, capacity)
        ranked = []
        for job in jobs:
            demand = self._demands[job]
            for pool, share in enumerate(self._shares[demand].tolist()):
                if speed := demand.speeds[pool]:
                    priority = share / (self._received_s[job][pool] + 1)
                    tier = job.constraints.tier.precedence
                    ranked.append((-tier, -priority, -speed, job.index, pool, job))
        return [(job, pool) for *_, pool, job in sorted(ranked)]

    def _end_turn(
        self, order: list[tuple[Job, int]], capacity: list[int], cluster: Cluster
    ) -> dict[Job, int]:
        """Choose the jobs of the next turn, with their pools, and preempt the others."""
        spare_gpus = capacity.copy()
        chosen: dict[Job, int] = {}
        for job, pool in order:
            if job not in chosen and job.request.gpus <= spare_gpus[pool]:
                chosen[job] = pool
                spare_gpus[pool] -= job.request.gpus
        for job, pool in list(self._running.items()):
            if job.is_pausable and chosen.get(job) != pool:
                cluster.preempt(job, reason="its turn is over")
                del self._running[job]
        return chosen


def _demand_of(job: Job, cluster: Cluster) -> _Demand:
    """Speeds are rounded up to hundredths, so that many jobs have equal demands."""
    gpus, speeds = job.request.gpus, np.zeros(len(cluster.spec.pools))
    for pool in job.constraints.pools:
        nodes = fewest_nodes(gpus, cluster.spec.pools[pool].gpus_per_node)
        speeds[pool] = cluster.scaling_in(job, pool).goodput(gpus, nodes, job.request.batch)
        if job.constraints.is_overflow(pool):
            speeds[pool] *= _OVERFLOW_WEIGHT
    return _Demand(gpus, tuple((np.ceil(100 * speeds / speeds.max()) / 100).tolist()))


def _fair_shares(counts: Counter[_Demand], capacity: list[int]) -> dict[_Demand, Floats]:
    """The shares of time in each pool that maximise the least service that any job gets.

    Service is a job's GPUs times its speed, over its speed on an even share of every pool. The
    linear program's variables are a share for each demand and pool, and then the least service.
    """
    from scipy.optimize import linprog

    if not counts:
        return {}
    gpus, speeds = map(np.array, zip(*counts, strict=True))
    jobs, (demands, pools) = np.array(list(counts.values())), speeds.shape
    even_speeds = speeds @ np.add(capacity, 1e-9) / (sum(capacity) + 1e-9)
    service = gpus[:, None] * speeds / even_speeds[:, None]
    over_pools = np.kron(np.eye(demands), np.ones(pools))
    constraints = [
        [-over_pools * service.ravel(), np.ones((demands, 1))],  # each gets the least service
        [over_pools, np.zeros((demands, 1))],  # a job's shares sum to at most 1
        [np.kron(jobs * gpus, np.eye(pools)), np.zeros((pools, 1))],  # no pool is overbooked
    ]
    upper_bounds = np.r_[np.zeros(demands), np.ones(demands), capacity]
    mean_service = (jobs[:, None] * service).ravel() / (jobs @ gpus)
    objective = -np.r_[_THROUGHPUT_WEIGHT * mean_service, 1]
    shares = linprog(objective, np.block(constraints), upper_bounds).x[:-1]
    return dict(zip(counts, shares.reshape(demands, pools).round(6), strict=True))
