"""Slurm's two passes over its queue: one in strict order of priority, and one that backfills."""

import math
from bisect import bisect_left, insort
from collections import defaultdict
from typing import Final

from mypy_extensions import mypyc_attr

from elastic.clusters.spec import ClusterSpec, Labels
from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policies.slurm.count_plan import CountPlan, End, Plan
from elastic.sched.policies.slurm.node_plan import NodePlan
from elastic.sched.policies.slurm.pacing import Pacing
from elastic.sched.policies.slurm.priority import Priority
from elastic.sched.quotas import Quota
from elastic.sites.slurm.settings import SlurmSettings

_MOST_UNPARKED: Final = 32  # of like jobs that a limit had blocked, beyond those that now fit it


@mypyc_attr(serializable=True)
class Pending:
    """A waiting job. The first part of a heterogeneous one stands for them all."""

    def __init__(self, job: Job, run_s: float, eligible_s: float, priority: float) -> None:
        self.job, self.eligible_s = job, eligible_s
        self.gpus: int = job.request.gpus
        self.nodes: int = job.constraints.nodes
        self.pools: tuple[int, ...] = job.constraints.pools
        if len(self.pools) > 1:
            self.pools = tuple(sorted(self.pools, key=job.constraints.preference))
        self.rank: tuple[float, float, int] = (-priority, job.submit_s, job.key)
        self.other_parts: list[Pending] = []
        self.is_gone = False
        self._run_s: list[float] = [
            job.restart_delay_s + job.constraints.time_ratio(pool) * run_s for pool in self.pools
        ]
        self.longest_s: float = max(self._run_s)
        self.cycle, self.not_before_s = -1, 0.0
        """What that cycle has found of its earliest start."""

    def run_s_in(self, pool: int) -> float:
        return self._run_s[0 if len(self.pools) == 1 else self.pools.index(pool)]


@mypyc_attr(serializable=True)
class Passes:
    def __init__(self, cluster: Cluster, settings: SlurmSettings) -> None:
        self._spec = spec = cluster.spec
        self._settings, self._priority = settings, Priority(settings, cluster.most_gpus)
        self._queue: list[Pending] = []
        """By rank. Those that a limit blocks are parked instead, since they reserve nothing."""
        self._parked: dict[tuple[Labels, int], list[Pending]] = {}
        self._parked_by: dict[Quota, list[tuple[Labels, int]]] = defaultdict(list)
        self._to_recheck: list[tuple[Labels, int]] = []
        self._pending: dict[Job, Pending] = {}
        self._ends: list[list[End]] = [[] for _ in spec.pools]
        self._running: dict[Job, tuple[int, End]] = {}
        self._by_node = [False] * len(spec.pools)
        self._outages = [_outages_in(spec.of_pool(pool)) for pool in range(len(spec.pools))]
        self._now_s = 0.0
        self._calculated_s = -math.inf
        self._needs_cycle = False
        self._cycle = 0
        self._pacing = Pacing(settings)
        self._has_limits: bool = cluster.has_limits
        self._window_s: float = settings.bf_window_s

    def round(self, cluster: Cluster) -> None:
        self._now_s = cluster.now_s
        for job in [*cluster.departed, *cluster.evicted]:
            self._forget(job)
            if self._parked:
                for quota in cluster.quotas_of(job):
                    self._to_recheck += self._parked_by.pop(quota, [])
        if cluster.arrived or cluster.evicted:
            self._enqueue([*cluster.evicted, *cluster.arrived], cluster)
        if self._priority.drifts:
            self._recalculate()
        if self._pacing.is_pass_due(cluster):
            while True:
                has_more = bool(self._to_recheck) and self._unpark(cluster)
                if not (self._main_pass(cluster) and has_more):
                    break
        may_fit = any(not j.gpus and j.request.gpus <= cluster.free_gpus for j in cluster.arrived)
        if may_fit or cluster.departed or cluster.evicted or cluster.nodes_joined:
            self._needs_cycle = self._settings.backfill
        if cluster.admission == "drop":
            if self._needs_cycle:
                self._backfill(cluster)
            for job in cluster.arrived:
                if not job.gpus:
                    self._forget(job)
        elif self._pacing.is_cycle_due(cluster, self._needs_cycle and bool(self._queue)):
            self._backfill(cluster)

    def _enqueue(self, jobs: list[Job], cluster: Cluster) -> None:
        firsts: dict[str, Pending] = {}
        for job in jobs:
            constraints = job.constraints
            run_s = constraints.time_limit_s or cluster.remaining_s(job)
            self._pending[job] = one = Pending(job, run_s, self._now_s, self._priority.of(job, 0))
            if one.nodes:
                for pool in one.pools:
                    self._by_node[pool] = True
            if self._priority.fair_share:
                self._priority.fair_share.note(job, 0, self._now_s)
            if constraints.gang and firsts.setdefault(constraints.gang, one) is not one:
                firsts[constraints.gang].other_parts.append(one)
            else:
                self._insert(one)

    def _insert(self, one: Pending) -> None:
        if not self._queue or self._queue[-1].rank < one.rank:
            self._queue.append(one)
        else:
            insort(self._queue, one, key=_rank_of)

    def _forget(self, job: Job) -> None:
        if job in self._running:
            pool, end = self._running.pop(job)
            del self._ends[pool][bisect_left(self._ends[pool], end[:2])]
            if self._priority.fair_share:
                self._priority.fair_share.note(job, -end[2], self._now_s)
        elif one := self._pending.pop(job, None):
            one.is_gone = True
            self._queue = [other for other in self._queue if other is not one]
            for part in one.other_parts:
                if not part.is_gone:
                    self._insert(part)

    def _recalculate(self) -> None:
        passed_s, priority = self._now_s - self._calculated_s, self._priority
        if passed_s >= self._settings.priority_calc_period_s:
            self._calculated_s = self._now_s
            if priority.fair_share:
                priority.fair_share.recalculate(self._now_s, passed_s)
            for one in self._queue:
                self._rerank(one)
            self._queue.sort(key=_rank_of)

    def _rerank(self, one: Pending) -> None:
        priority = self._priority.of(one.job, self._now_s - one.eligible_s)
        one.rank = -priority, one.rank[1], one.rank[2]

    def _park(self, one: Pending) -> None:
        if (key := (one.job.constraints.labels, one.gpus)) not in self._parked:
            self._parked[key] = []
            self._to_recheck.append(key)
        insort(self._parked[key], one, key=_age_of)

    def _unpark(self, cluster: Cluster) -> bool:
        """Gives whether any stay parked that their limits would now let run."""
        keys, self._to_recheck = self._to_recheck, []
        for key in keys:
            like = self._parked[key]
            if quota := cluster.blocking_quota(like[0].job):
                self._parked_by[quota].append(key)
                continue
            count = cluster.most_for(like[0].job) // key[1] + _MOST_UNPARKED
            for one in like[:count]:
                if not one.is_gone:
                    self._rerank(one)
                    self._insert(one)
            del like[:count]
            if like:
                self._to_recheck.append(key)
            else:
                del self._parked[key]
        return bool(self._to_recheck)

    def _main_pass(self, cluster: Cluster) -> bool:
        """Start jobs until one does not fit, and then none in its pools. Gives whether any did."""
        queue, at, any_started = self._queue, 0, False
        blocked: set[int] = set()
        while at < len(queue) and at < self._settings.bf_max_job_test:
            one = queue[at]
            if self._has_limits and cluster.most_for(one.job) < one.gpus:
                self._park(queue.pop(at))
                continue
            if not blocked.issuperset(one.pools):
                if self._start(one, cluster, blocked, None, "highest in priority"):
                    del queue[at]
                    any_started = True
                    continue
                if self._is_too_large(one, cluster):
                    at += 1
                    continue
                for part in (one, *one.other_parts):
                    blocked.update(part.pools)
                if len(blocked) == len(self._ends):
                    break
            at += 1
        return any_started

    def _is_too_large(self, one: Pending, cluster: Cluster) -> bool:
        """For the nodes in service; or else in all its parts, which then start one by one."""
        parts = [one, *one.other_parts]
        if one.other_parts and not self._running and cluster.gpus == cluster.most_gpus:
            for part in one.other_parts:
                self._insert(part)
            one.other_parts = []
            cluster.wake_at(self._now_s + 1e-3)
        return sum([part.gpus for part in parts]) > cluster.gpus

    def _start(
        self,
        first: Pending,
        cluster: Cluster,
        blocked: set[int],
        plans: dict[int, Plan] | None,
        reason: str,
    ) -> bool:
        """All its parts, or none."""
        parts = [first, *[part for part in first.other_parts if not part.is_gone]]
        pools: list[int] = []
        for one in parts:
            if (pool := self._start_part(one, cluster, blocked, plans, reason)) < 0:
                for started in parts[: len(pools)]:
                    cluster.preempt(started.job, reason="its other parts cannot start")
                return False
            pools.append(pool)
        for at, one in enumerate(parts):
            job, pool = one.job, pools[at]
            end: End = (self._now_s + one.run_s_in(pool), job.key, one.gpus, job.placement)
            insort(self._ends[pool], end)
            self._running[job], one.is_gone = (pool, end), True
            del self._pending[job]
            if plans:
                plans[pool].started(end)
            if self._priority.fair_share:
                self._priority.fair_share.note(job, one.gpus, self._now_s)
        return True

    def _start_part(
        self,
        one: Pending,
        cluster: Cluster,
        blocked: set[int],
        plans: dict[int, Plan] | None,
        reason: str,
    ) -> int:
        """Gives the pool, or -1."""
        for pool in one.pools:
            if pool in blocked or one.gpus > cluster.free_gpus_in(pool):
                continue
            run_s, avoid = one.run_s_in(pool), list[int]()
            if plans is not None:
                if not (plan := self._plan(pool, plans, cluster)).fits_now(
                    one.gpus, one.nodes, run_s
                ):
                    continue
                avoid = plan.to_avoid(run_s)
            is_open = True
            for start_s, back in self._outages[pool]:
                if self._now_s < start_s < self._now_s + run_s:
                    is_open = is_open and len(back[3]) < self._spec.pools[pool].nodes
                    avoid += [node for node, _ in back[3]] if is_open else []
            if is_open and cluster.start(one.job, pool, reason=reason, avoid=avoid):
                return pool
        return -1

    def _backfill(self, cluster: Cluster) -> None:
        """Start each job that delays none above it.

        The plan is thrown away afterwards, so it is made only as far as some job might yet start.
        """
        self._needs_cycle, self._cycle = False, self._cycle + 1
        tested = self._tested(cluster)
        free = [cluster.free_gpus_in(pool) for pool in range(len(self._ends))]
        plans: dict[int, Plan] = {}
        planned, any_started = 0, False
        for at, one in enumerate(tested):
            if one.gpus > (free[one.pools[0]] if len(one.pools) == 1 else max(free)):
                continue
            self._pacing.note_cycle(self._now_s)
            clear = planned
            while self._fits_now(one, plans, cluster):
                # Jobs that cannot start before this one ends need no reservation yet.
                until_s = math.inf if one.other_parts else self._now_s + one.longest_s
                while clear < at and not self._may_start_by(tested[clear], until_s, plans, cluster):
                    clear += 1
                if clear == at:
                    reason = "backfilled, since it delays no job of higher priority"
                    if self._start(one, cluster, set(), plans, reason):
                        free = [cluster.free_gpus_in(pool) for pool in range(len(free))]
                        any_started = True
                    break
                clear += 1
                while planned < clear:
                    if not tested[planned].is_gone:
                        self._reserve(tested[planned], plans, cluster)
                    planned += 1
        if any_started:
            self._queue[: len(tested)] = [one for one in tested if not one.is_gone]

    def _tested(self, cluster: Cluster) -> list[Pending]:
        most = self._settings.bf_max_job_test
        if self._has_limits:
            at = 0
            while at < min(len(self._queue), most):
                if cluster.most_for(self._queue[at].job) < self._queue[at].gpus:
                    self._park(self._queue.pop(at))
                else:
                    at += 1
        return self._queue[:most]

    def _fits_now(self, one: Pending, plans: dict[int, Plan], cluster: Cluster) -> bool:
        for pool in one.pools:
            if self._plan(pool, plans, cluster).fits_now(one.gpus, one.nodes, one.run_s_in(pool)):
                return True
        return False

    def _may_start_by(
        self, one: Pending, until_s: float, plans: dict[int, Plan], cluster: Cluster
    ) -> bool:
        """If not, then nor can it once more is reserved."""
        if one.is_gone or (one.cycle == self._cycle and until_s <= one.not_before_s):
            return False
        for pool in one.pools:
            plan = self._plan(pool, plans, cluster)
            if plan.earliest_s(one.gpus, one.nodes, one.run_s_in(pool), until_s) < until_s:
                return True
        one.cycle, one.not_before_s = self._cycle, until_s
        return len(one.other_parts) > 0

    def _reserve(self, one: Pending, plans: dict[int, Plan], cluster: Cluster) -> None:
        if self._has_limits and cluster.most_for(one.job) < one.gpus:
            return
        best_s, best = self._now_s + self._window_s, -1
        for pool in one.pools:
            plan = self._plan(pool, plans, cluster)
            start_s = plan.earliest_s(one.gpus, one.nodes, one.run_s_in(pool), best_s)
            if start_s < best_s or (start_s == best_s and best < 0):
                best_s, best = start_s, pool
        if best >= 0:
            plans[best].reserve(one.gpus, one.nodes, best_s, one.run_s_in(best))
        for part in one.other_parts:
            self._reserve(part, plans, cluster)

    def _plan(self, pool: int, plans: dict[int, Plan], cluster: Cluster) -> Plan:
        if pool in plans:
            return plans[pool]
        now_s = self._now_s
        ends, coming = self._ends[pool], []
        for start_s, back in self._outages[pool]:
            if start_s <= now_s < back[0]:
                ends = sorted([*ends, back])
            elif now_s < start_s:
                coming.append((start_s, back))
        plan: Plan
        if self._by_node[pool]:
            free = dict(enumerate(cluster.free_by_node_in(pool)))
            plan = NodePlan(now_s, free, ends, self._spec.pools[pool].gpus_per_node)
        else:
            plan = CountPlan(now_s, cluster.free_gpus_in(pool), ends)
        for start_s, back in coming:
            plan.close(start_s, back)
        plans[pool] = plan
        return plan


def _outages_in(spec: ClusterSpec) -> list[tuple[float, End]]:
    """Each one's start; and its end, as if it were a job's."""
    sizes, found = spec.node_sizes(), []
    for outage in spec.outages:
        nodes = tuple([(node, sizes[node]) for node in outage.nodes])
        back: End = (outage.end_s, -1, sum([size for _, size in nodes]), nodes)
        found.append((outage.start_s, back))
    return found


def _rank_of(one: Pending) -> tuple[float, float, int]:
    return one.rank


def _age_of(one: Pending) -> tuple[float, int]:
    return one.rank[1], one.rank[2]
