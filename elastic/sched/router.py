"""Running a policy that knows only one pool, on a cluster with several pools, limits or tiers."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from heapq import heapify, heappop, heappush
from itertools import islice
from typing import Any, ClassVar, Protocol

from elastic.sched.cluster import AllPoolsView, Cluster, PoolView
from elastic.sched.job import Job
from elastic.sched.queue import Queue
from elastic.sched.quotas import Quota
from elastic.sched.state import ClusterState
from elastic.sched.tier_gate import TierGate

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

    passes_on_limits: ClassVar[bool] = False
    """Whether a job with no room to start gives its share of a limit to a later one that has."""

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
        self._slices: dict[Job, None] = {}
        """The jobs that wait in a pool for part of a card."""
        self._unstarted: dict[Job, None] = {}
        """The jobs that wait in a pool for their first start, and hold a share of some limit."""
        self._gate = TierGate(state, self) if state.has_tiers else None

    def schedule(self) -> None:
        """Run one round of the whole cluster, which may take several rounds of each pool."""
        cluster = self.cluster
        self._forward_events()
        self._admit(cluster.arrived)
        for job in cluster.departed:
            self._offer_freed_quotas(job)
        if self._gate:
            self._gate.start_higher_tiers()
        self.run_pools(is_tick=self._is_ticking)
        if self._gate:
            self._gate.release_held_back()
        while self._slices and self._share_cards():
            self.run_pools()
        while self._declined:
            self._try_other_pools(*self._declined.popitem())
        if cluster.admission == "queue":
            self.rebalance()
            for job in list(islice(self._unstarted, _MOST_CANDIDATES)):
                if job in self._unstarted:
                    self._give_way(job)
        else:
            for job in cluster.arrived:
                if not job.gpus and (job in self._routed or (self._gate and self._gate.holds(job))):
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
        if self._gate:
            self._gate.note_routed(job, 1)
        self._note_waiting(job)

    def release(self, job: Job) -> None:
        """Forget a job that has ended or was turned away, and free its share of the limits."""
        if job in self._routed:
            self.unroute(job)
        else:
            self.pools[job.pool].queue.has_new_room |= self._state.has_node_rules
            if self._gate:
                self._gate.forget(job)
        self._quotas.release(job)
        for quota in self._quotas.charged_to(job):
            self._unblocked_groups += self._groups_blocked_by.pop(quota, ())

    # What a subclass may call.

    def move(self, job: Job, index: int) -> None:
        """Stop a job if it is running, and put it in another pool's queue."""
        if job.gpus:
            self._state.preempt(job, "waits for another type of GPU")
        self.unroute(job)
        # Its old pool's policy must see it depart while it is still the job that it knew.
        self._run_pool(self.pools[job.pool])
        self.route(job, index)

    def unroute(self, job: Job) -> None:
        """Take a job that holds no GPUs out of its pool's queue."""
        if self._gate:
            self._gate.note_routed(job, -1)
        pool = self.pools[job.pool]
        if job in pool.queue.jobs:
            pool.queue.remove(job)
        pool.requested_gpus -= job.request.gpus
        self._routed.remove(job)
        self._movable.pop(job, None)
        self._slices.pop(job, None)
        self._unstarted.pop(job, None)

    def start_directly(self, job: Job, reason: str) -> None:
        """Start a waiting job as it asked, where it has room, without its pool's policy."""
        self.unroute(job)
        self._run_pool(self.pools[job.pool])
        nodes = job.constraints.nodes if job.constraints.node_share else 0
        if not self._state.start(job, job.pool, nodes, (), reason, False):
            self.route(job, job.pool)

    def run_pools(self, *, is_tick: bool = False) -> None:
        """Give a round to each pool's policy that is due one."""
        for pool in self.pools:
            self._run_pool(pool, is_tick=is_tick)

    def run_pool(self, index: int) -> None:
        """Give one pool's policy a round, if it is due one."""
        self._run_pool(self.pools[index])

    def is_routed(self, job: Job) -> bool:
        """Whether a job is in a pool's queue."""
        return job in self._routed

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
                    self.unroute(job)
                    self._declined[job] = reason
            for job in self._state.date_changes():
                self._note_waiting(job)

    def _note_waiting(self, job: Job) -> None:
        """Keep the lists of waiting jobs up to date with whether this one waits."""
        if job not in self._routed:
            return
        if self._gate:
            self._gate.note_waiting(job, is_waiting=not job.gpus)
        if job.gpus:
            self._movable.pop(job, None)
            self._slices.pop(job, None)
            self._unstarted.pop(job, None)
            return
        if self.passes_on_limits and self._quotas.of(job) and job.placed_s == job.submit_s:
            self._unstarted[job] = None
        if self.moves_while_waiting(job):
            self._movable[job] = None
        if job.constraints.card_share < 1:
            self._slices[job] = None

    def _share_cards(self) -> bool:
        """Put waiting jobs on cards with room to share, which no policy counts. True if any."""
        has_started = False
        for job in list(islice(self._slices, _MOST_CANDIDATES)):
            if job in self._slices and self._state.pools[job.pool].has_shared_room(job):
                self.start_directly(job, "it shares a card")
                has_started |= job.gpus > 0
        return has_started

    def _forward_events(self) -> None:
        cluster = self.cluster
        for job in cluster.departed:
            self.release(job)
        for job in cluster.evicted:
            if job not in self._routed:  # a higher tier preempted it, or it was started directly
                self.pools[job.pool].queue.has_new_room = True
                (self._gate.offer if self._gate else self.route)(job, job.pool)
            else:
                self.pools[job.pool].queue.evicted.append(job)
                self._note_waiting(job)
        if cluster.has_new_room:
            for pool in self.pools:
                pool.queue.has_new_room = True
            for quota in cluster.freed_quotas:
                self._unblocked_groups += self._groups_blocked_by.pop(quota, ())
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
        heads = [(group[0].index, group[0].key, group) for group in groups]
        heapify(heads)
        while heads:
            _, _, group = heappop(heads)
            if not group[0].ending and (quota := self._quotas.blocking(group[0])):
                self._groups_blocked_by[quota].append(group)
                continue
            if not (job := group.popleft()).ending:
                self._admit_to(job, self.choose_pool(job))
            if group:
                heappush(heads, (group[0].index, group[0].key, group))

    def _admit_to(self, job: Job, index: int) -> None:
        self._reserve(job)
        (self._gate.offer if self._gate else self.route)(job, index)

    def _give_way(self, job: Job) -> None:
        """Let a blocked job that has room take the share of a limit that this one cannot use."""
        quotas = self._quotas.of(job)
        groups = [group for quota in quotas for group in self._groups_blocked_by.get(quota, ())]
        if not groups or self._has_room(job):
            return
        self._quotas.release(job)
        for group in sorted(groups, key=lambda group: group[0].key):
            if self._has_room(group[0]):
                self.release(job)
                self.run_pool(job.pool)
                rival = group.popleft()
                self._admit_to(rival, self.choose_pool(rival))
                self._requeue(job)
                return
        self._quotas.reserve(job)

    def _requeue(self, job: Job) -> None:
        """Have a job that was admitted wait for its limits again, at the head of its group."""
        self._unblocked_groups = list(filter(None, self._unblocked_groups))
        if not (group := self._groups[self._quotas.of(job), job.request.gpus]):
            self._unblocked_groups.append(group)
        group.appendleft(job)
        self._admit(())
        self.run_pools()

    def _has_room(self, job: Job) -> bool:
        """Whether a waiting job could start now, within its limits."""
        rooms = (self._state.make_room(job, index, False) for index in job.constraints.pools)
        return not job.ending and any(room is not None for room in rooms)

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
        for quota in self._quotas.charged_to(departed):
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
