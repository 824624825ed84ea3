"""Running a policy that knows only one pool, on a cluster with several pools or with limits."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from heapq import heapify, heappop, heappush
from itertools import islice
from typing import Any, Protocol

from elastic.sched.cluster import AllPoolsView, Cluster, PoolView
from elastic.sched.job import Job
from elastic.sched.queue import Queue
from elastic.sched.quotas import Quota
from elastic.sched.state import ClusterState

_MOST_CANDIDATES = 50  # waiting jobs that are considered for another pool, in one round


class _Policy(Protocol):
    @property
    def event_driven(self) -> bool: ...

    def schedule(self, cluster: Cluster) -> None: ...


class PoolScheduler:
    """One pool's own instance of the policy, with the queue of the jobs that are routed to it."""

    def __init__(self, state: ClusterState, index: int, policy: _Policy, **setting: Any) -> None:
        self.policy, self.queue = policy, Queue()
        self.view = PoolView(state, index, self.queue, **setting)
        self.requested_gpus = 0

    def load_with(self, job: Job) -> float:
        """The GPUs that its jobs and this one request, over the GPUs that are in service."""
        return (self.requested_gpus + job.request.gpus) / (self.view.gpus or 1e-9)


class PoolRouter:
    """Admits jobs under the cluster's limits, and routes each to the queue of one pool.

    A job is admitted once its request is within the limits, and that much is then reserved for it.
    So no pool's policy sees a job that a limit blocks. Running jobs may grow into what is left of a
    limit, and are evicted when a newly admitted job needs it.

    A policy that wants a say in where jobs go names a subclass as its `pool_router`.
    """

    def __init__(self, state: ClusterState, policies: Sequence[_Policy], **setting: Any) -> None:
        self._state, self._quotas = state, state.quotas
        self.cluster = AllPoolsView(state, **setting)
        self.pools = [PoolScheduler(state, at, one, **setting) for at, one in enumerate(policies)]
        self._is_ticking = bool(self.cluster.interval_s) and not policies[0].event_driven
        self._routed: set[Job] = set()
        # Jobs with the same quotas and size are admitted in order, so they wait as one group.
        self._groups: dict[tuple[tuple[Quota, ...], int], deque[Job]] = defaultdict(deque)
        self._groups_blocked_by: dict[Quota, list[deque[Job]]] = defaultdict(list)
        self._unblocked_groups: list[deque[Job]] = []
        self._movable: dict[Job, None] = {}
        """The jobs that wait in one pool, and are free to use another."""
        self._declined: dict[Job, str] = {}
        """The jobs that one pool has declined, and that the others have yet to be offered."""

    def schedule(self) -> None:
        """Run one round of the whole cluster, which may take several rounds of each pool."""
        cluster = self.cluster
        self._forward_events()
        self._admit(cluster.arrived)
        for job in cluster.departed:
            self._offer_freed_quotas(job)
        self.run_pools(is_tick=self._is_ticking)
        while self._declined:
            self._try_other_pools(*self._declined.popitem())
        if cluster.admission == "queue":
            self.rebalance()
        else:
            for job in cluster.arrived:
                if not job.gpus and job in self._routed:
                    self.release(job)
        wake_s = min(pool.queue.wake_s for pool in self.pools)
        if cluster.now_s < wake_s < math.inf:
            cluster.wake_at(wake_s)

    # What a subclass may override.

    def choose_pool(self, job: Job) -> int:
        """The fastest pool with room for all that its jobs request, or else the least crowded."""

        def rank(index: int) -> tuple[float, tuple[bool, float], float]:
            load = self.pools[index].load_with(job)
            return max(load, 1.0), job.constraints.preference(index), load

        return min(job.constraints.pools, key=rank)

    def moves_while_waiting(self, job: Job) -> bool:
        """Whether `rebalance` may move this job, while it waits, to a pool that has room."""
        return len(job.constraints.pools) > 1

    def rebalance(self) -> None:
        """Move waiting jobs to the fastest of their other pools that has room for them."""
        for job in list(islice(self._movable, _MOST_CANDIDATES)):
            others = [index for index in job.constraints.pools if index != job.pool]
            roomy = [index for index in others if self.pools[index].load_with(job) <= 1]
            if roomy and job in self._movable:
                self.move(job, min(roomy, key=job.constraints.preference))
        self.run_pools()

    def route(self, job: Job, index: int) -> None:
        """Put an admitted job that holds no GPUs in a pool's queue."""
        pool = self.pools[index]
        self._state.assign_pool(job, index)
        pool.queue.submit(job)
        pool.requested_gpus += job.request.gpus
        self._routed.add(job)
        self._update_movable(job)

    def release(self, job: Job) -> None:
        """Forget a job that has ended or was turned away, and free its share of the limits."""
        if job in self._routed:
            self._unroute(job)
        self._quotas.release(job)
        for quota in self._quotas.of(job):
            self._unblocked_groups += self._groups_blocked_by.pop(quota, ())

    # What a subclass may call.

    def move(self, job: Job, index: int) -> None:
        """Stop a job if it is running, and put it in another pool's queue."""
        if job.gpus:
            self._state.preempt(job, "waits for another type of GPU")
        self._unroute(job)
        # Its old pool's policy must see it depart while it is still the job that it knew.
        self._run_pool(self.pools[job.pool])
        self.route(job, index)

    def run_pools(self, *, is_tick: bool = False) -> None:
        """Give a round to each pool's policy that is due one."""
        for pool in self.pools:
            self._run_pool(pool, is_tick=is_tick)

    def _run_pool(self, pool: PoolScheduler, *, is_tick: bool = False) -> None:
        queue = pool.queue
        while is_tick or queue.has_events or queue.wake_s <= self.cluster.now_s:
            is_tick, queue.wake_s = False, math.inf
            self._state.date_changes()
            pool.policy.schedule(pool.view)
            for job, reason in queue.end_round(self.cluster.admission == "drop"):
                if reason is None:
                    self.release(job)
                else:
                    self._unroute(job)
                    self._declined[job] = reason
            for job in self._state.date_changes():
                self._update_movable(job)

    def _update_movable(self, job: Job) -> None:
        if job.gpus:
            self._movable.pop(job, None)
        elif job in self._routed and self.moves_while_waiting(job):
            self._movable[job] = None

    def _unroute(self, job: Job) -> None:
        pool = self.pools[job.pool]
        if job in pool.queue.jobs:
            pool.queue.remove(job)
        pool.requested_gpus -= job.request.gpus
        self._routed.remove(job)
        self._movable.pop(job, None)

    def _forward_events(self) -> None:
        cluster = self.cluster
        for job in cluster.departed:
            self.release(job)
        for job in cluster.evicted:
            self.pools[job.pool].queue.evicted.append(job)
            self._update_movable(job)
        for job in cluster.rescaled:
            self.pools[job.pool].queue.note_rescaled(job)
        for index, node in map(self._state.locate, cluster.nodes_lost):
            self.pools[index].queue.note_node_lost(node)
        for index, node in map(self._state.locate, cluster.nodes_joined):
            self.pools[index].queue.note_node_joined(node)

    def _admit(self, arrived: Sequence[Job]) -> None:
        """Route jobs in order of arrival, passing over those that a limit still blocks."""
        groups, self._unblocked_groups = self._unblocked_groups, []
        for job in arrived:
            group = self._groups[self._quotas.of(job), job.request.gpus]
            if not group:
                groups.append(group)
            group.append(job)
        heads = [(group[0].index, group) for group in groups]
        heapify(heads)
        while heads:
            _, group = heappop(heads)
            if not group[0].ending and (quota := self._quotas.blocking(group[0])):
                self._groups_blocked_by[quota].append(group)
                continue
            if not (job := group.popleft()).ending:
                index = self.choose_pool(job)
                self._reserve(job)
                self.route(job, index)
            if group:
                heappush(heads, (group[0].index, group))

    def _reserve(self, job: Job) -> None:
        """Reserve a job's request, and evict the jobs that had grown into it."""
        self._quotas.reserve(job)
        for quota in self._quotas.of(job):
            while quota.gpus_left < 0:
                grown = max(quota.holders, key=lambda holder: holder.gpus - holder.request.gpus)
                reason = "another job under the same limit needs what it had grown into"
                self._state.preempt(grown, reason)
                self.pools[grown.pool].queue.evicted.append(grown)

    def _offer_freed_quotas(self, departed: Job) -> None:
        """Have the running jobs that shared a limit with a departed one looked at again."""
        for quota in self._quotas.of(departed):
            if quota.gpus_left > 0:
                for job in quota.holders:
                    if 0 < job.gpus < job.request.max_gpus:
                        self.pools[job.pool].queue.note_rescaled(job)

    def _try_other_pools(self, job: Job, reason: str) -> None:
        """Decline a job for good only if each of its pools declines it."""
        others = [index for index in sorted(job.constraints.pools) if index != job.pool]
        for index in sorted(others, key=job.constraints.preference):
            self.route(job, index)
            self.run_pools()
            if self._declined.pop(job, None) is None:
                return
        self.release(job)
        self.cluster.decline(job, reason=reason)
        self._admit(())
        self.run_pools()
