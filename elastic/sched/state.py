"""The one owner of who has which GPUs, and the enforcer of the cluster's rules."""

import math
from collections.abc import Callable, Collection
from typing import Literal, Protocol, TypeAlias

from mypy_extensions import mypyc_attr

from elastic.clusters.limits import Labels
from elastic.clusters.spec import ClusterSpec
from elastic.sched.closures import bitmap_of
from elastic.sched.decision import Decision, PolicyError
from elastic.sched.job import Ending, Job
from elastic.sched.placement import Placement
from elastic.sched.pool import PoolState
from elastic.sched.queue import Queue
from elastic.sched.quotas import UNLIMITED, Quota, Quotas
from elastic.sched.throughput.learning import LearningScope, SpeedEstimators
from elastic.sched.throughput.scaling import Scaling

Admission: TypeAlias = Literal["queue", "drop"]
"""Whether a new job that gets no GPU at once waits, or is dropped."""

# A job is read-only to policies, so the state writes to its slots directly.
_set_batch, _set_gpus, _set_placed_s, _set_placement, _set_ending = [
    getattr(Job, name).__set__ for name in ("batch", "gpus", "placed_s", "placement", "ending")
]
_set_pool, _set_request, _set_limits, _set_scaling, _set_restart_delay_s = [
    getattr(Job, name).__set__
    for name in ("pool", "request", "limits", "scaling", "restart_delay_s")
]


class CpuLoad(Protocol):
    """The jobs with no GPU that share the cluster's nodes. A driver runs them, and no policy."""

    def is_waiting(self) -> bool:
        """Whether any waits for CPUs or memory."""

    def start_waiting(self, now_s: float) -> None:
        """Start those that wait, and now have room."""

    def next_event_s(self) -> float:
        """When the next is due to start or to end. Infinity if none is."""


@mypyc_attr(serializable=True)
class Change:
    """What a job held before it was changed, and the reason for the change."""

    __slots__ = ("batch", "gpus", "job", "placed_s", "placement", "pool", "reason")

    def __init__(self, job: Job, reason: str) -> None:
        self.job, self.reason = job, reason
        self.gpus, self.batch, self.placed_s = job.gpus, job.batch, job.placed_s
        self.pool, self.placement = job.pool, job.placement

    def has_moved(self) -> bool:
        """Whether the job now holds other GPUs than it did."""
        job = self.job
        return job.placement != self.placement or (job.pool != self.pool and self.gpus > 0)


@mypyc_attr(serializable=True)
class ClusterState:
    """All the pools, jobs and quotas of a cluster.

    A **driver**, which is the replay engine or the live controller, tells it what happens and then
    calls `run_round`. The policy answers through a `Cluster`, which is a view of this state. A call
    that only the cluster's rules forbid is declined and counted. One that is impossible raises
    `PolicyError`. Nothing here leads to a job's length or to its true speed.
    """

    def __init__(
        self,
        spec: ClusterSpec,
        *,
        admission: Admission = "queue",
        learn: LearningScope | None = None,
        shares_cards: bool = False,
    ) -> None:
        self.spec, self.admission, self.learn = spec, admission, learn
        self.now_s = 0.0
        self.queue = Queue()
        self.pools = [PoolState(spec, index) for index in range(len(spec.pools))]
        self.quotas = Quotas(spec.limits)
        self.has_limits = bool(spec.limits)
        self.has_tiers = bool(spec.partitions or spec.qos or spec.reservations)
        has_rules = any(p.hosts is not None or p.closures is not None for p in self.pools)
        self.shares_cards = shares_cards
        self.has_node_rules = has_rules or self.has_tiers or shares_cards
        """Whether a placement is a matter of more than which GPUs are free."""
        self.declined_calls = 0
        self.displaced: dict[Job, None] = {}
        """The jobs that others have preempted in this round. They cannot start again within it."""
        self.cancelled: list[Job] = []
        """Those that the last round preempted for good. The driver must `end` them."""
        self.cpu_load: CpuLoad | None = None
        self.freed_quotas: list[Quota] = []
        """Those that jobs with no GPU have given back since the last round."""
        self._pool_of_node = [at for at, nodes in enumerate(spec.node_ranges()) for _ in nodes]
        self._estimators = SpeedEstimators() if learn else None
        self._past_gpu_seconds: dict[Job, float] = {}
        """What each job had before its present placement."""
        self._changes: dict[Job, Change] = {}
        """Of the jobs that this round has touched."""
        self._has_declined = False
        """Whether the policy may miscount GPUs: after a declined call, or under any node rules."""

    # What a driver tells it, between rounds.

    def submit(self, job: Job, *, is_eligible: bool = True) -> None:
        """Add a new job. One that is not eligible is held until `make_eligible`."""
        self.queue.submit(job, is_eligible)
        if self._estimators is not None:
            self.rescale(job, job.scaling)

    def make_eligible(self, job: Job) -> None:
        """Let a held job run."""
        self.queue.make_eligible(job)
        if self._estimators is not None:
            self.rescale(job, job.scaling)

    def end(self, job: Job, time_s: float, ending: Ending = "finished") -> float:
        """End a job that is running, waiting or held. Returns all the GPU-seconds that it had."""
        gpu_seconds = self._past_gpu_seconds.pop(job, 0.0)
        if job.gpus:
            gpu_seconds += self._vacate(job, time_s)
        self._mark_ended(job, ending)
        self.queue.remove(job)
        return gpu_seconds

    def evict(self, job: Job, time_s: float) -> None:
        """Take a running job's GPUs away, so that it waits again."""
        self._add_gpu_seconds(job, self._vacate(job, time_s))
        self.queue.evicted.append(job)

    def rescale(self, job: Job, scaling: Scaling, *, tells_policy: bool = True) -> None:
        """Change what is believed of a job's speeds. Whatever has been learned is applied to it."""
        _set_scaling(job, self._corrected(job, scaling))
        if tells_policy:
            self.queue.note_rescaled(job)

    def report_step_time(self, job: Job, step_s: float) -> None:
        """Learn from the time that a step takes a running job, on its present GPUs and batch."""
        if self._estimators is None:
            return
        workload, model = self._workload_of(job), job.scaling.prior.model
        parts = model.step_parts(job.gpus, len(job.placement), job.batch)
        if not self._estimators.observe(workload, model, parts, step_s):
            return
        for other in self.queue.jobs if self.learn == "model" else [job]:
            if other.pool == job.pool and self._workload_of(other) == workload:
                self.rescale(other, other.scaling)

    def set_restart_delay(self, job: Job, restart_delay_s: float) -> None:
        """Record what a new placement was measured to cost a job."""
        _set_restart_delay_s(job, restart_delay_s)

    def locate(self, node: int) -> tuple[int, int]:
        """The pool of a node of the whole cluster, and the node's number in that pool."""
        pool = self._pool_of_node[node]
        return pool, node - self.pools[pool].first_node

    def lose_node(self, node: int, time_s: float) -> list[Change]:
        """Take a node out of service, unless it is already. Returns the jobs that this evicts."""
        index, local = self.locate(node)
        pool, evictions = self.pools[index], list[Change]()
        if pool.is_lost(local):
            return evictions
        if not pool.is_idle(local):
            for job in self.queue.jobs:
                if job.pool == index and any(local == held for held, _ in job.placement):
                    evictions.append(Change(job, f"node {node} is out of service"))
                    self.evict(job, time_s)
        pool.lose_node(local)
        self.queue.note_node_lost(node)
        return evictions

    def restore_node(self, node: int) -> None:
        """Put a lost node back into service."""
        index, local = self.locate(node)
        self.pools[index].restore_node(local)
        self.queue.note_node_joined(node)

    def update_closures(self, time_s: float) -> list[Change]:
        """Begin and end the reservations and drains that are due. Returns the jobs evicted."""
        evictions: list[Change] = []
        self.queue.has_new_room = True
        for index, pool in enumerate(self.pools):
            if pool.closures is None:
                continue
            pool.closures.advance(time_s)
            for begun in [one for one in pool.closures.reservations if one.start_s == time_s]:
                for job in self.queue.jobs:
                    held = bitmap_of([node for node, _ in job.placement])
                    is_inside = job.pool == index and held & begun.nodes
                    if is_inside and not job.constraints.reservation:
                        evictions.append(Change(job, f"its node is reserved for {begun.name}"))
                        self.evict(job, time_s)
        return evictions

    def free_cpus(self, pool: int, node: int, millicpus: int, memory_mb: int) -> None:
        """Free what a job with no GPU held on a node."""
        hosts = self.pools[pool].hosts
        assert hosts is not None
        hosts.add_on(node, millicpus, memory_mb)
        self.queue.has_new_room = True

    def count_cpu_job(self, labels: Labels, has_started: bool) -> None:
        """Record, for the limits on running jobs, that a job with no GPU has started or ended."""
        for quota in self.quotas.charged_for(labels):
            if quota.counts_cpu_jobs:
                quota.jobs_left += -1 if has_started else 1
                if quota.jobs_left == 1 and not has_started:
                    self.freed_quotas.append(quota)
                    self.queue.has_new_room = True

    def resize(self, gpus: int, time_s: float) -> None:
        """Resize a cluster of one pool, up to its full size. No job is evicted."""
        self.pools[0].resize(gpus)
        self.queue.wake_s = time_s

    def run_round(self, now_s: float, schedule: Callable[[], None]) -> list[Change]:
        """Let the policy decide, and return the jobs whose GPUs or batch it changed.

        Its changes show at once, but count only at the end, so one that it undoes is free.
        """
        queue, resizable = self.queue, self.pools[0]
        self.now_s, queue.wake_s, self._has_declined = now_s, math.inf, self.has_node_rules
        if resizable.surplus:
            resizable.reclaim_surplus()
        schedule()
        if self.freed_quotas:
            self.freed_quotas = []
        changes = self._commit() if self._changes else []
        if resizable.surplus:
            resizable.reclaim_surplus()
        for job, reason in queue.end_round(self.admission == "drop"):
            self._mark_ended(job, "dropped" if reason is None else "declined")
            if reason is not None:
                changes.append(Change(job, reason))
        if self.displaced:
            self._settle_displaced(changes)
        return changes

    def decision(self, change: Change, time_s: float) -> Decision:
        """A change as the decision log has it, with nodes numbered through the whole cluster."""
        job = change.job
        first_node = self.pools[job.pool].first_node
        placement = tuple([(first_node + node, gpus) for node, gpus in job.placement])
        local_batch = job.limits.local_batch(job.gpus, job.batch) if job.gpus else 0
        return Decision(time_s, job.job_id, placement, job.batch, local_batch, change.reason)

    # What a policy asks of it, in a round. `Cluster` documents these.

    def run(self, job: Job, gpus: int, batch: int, nodes: int | None, reason: str) -> bool:
        """Run a job on the fewest nodes, or on exactly so many. If it holds that, it stays put."""
        free = self.pools[job.pool].free
        moves = gpus != job.gpus or (nodes is not None and nodes != len(job.placement))
        if self.has_limits or self._has_declined or not job.constraints.is_elastic:
            if self._is_forbidden(job, gpus, batch, moves):
                return self._decline_call()
            if moves and self.has_node_rules and not job.constraints.node_share:
                return self.move(job, gpus, nodes or 0, batch, (), reason) or self._decline_call()
            if moves and (job.constraints.node_share or self._nodes_closed_to(job, job.pool)):
                return self._start_where_allowed(job, reason)
            if self._has_declined and nodes is not None and not free.can_spread(gpus, nodes):
                nodes = None
        self._check(job, gpus, batch)
        self._record(job, reason)
        if moves:
            if job.gpus:
                free.release(job.placement)
            if nodes is None:
                placement = free.take_packed(gpus)
            elif free.can_spread(gpus, nodes):
                placement = free.take_spread(gpus, nodes)
            else:
                free.take(job.placement)
                raise PolicyError(f"Job {job.job_id} cannot have {gpus} GPUs on {nodes} nodes.")
            self._place(job, gpus, placement)
        if batch != job.batch:
            _set_batch(job, batch)
        return True

    def run_on(self, job: Job, placement: Placement, batch: int, reason: str) -> bool:
        """Run a job on the GPUs that are given for each node."""
        free, held = self.pools[job.pool].free, dict(job.placement)
        gpus, moves = sum([count for _, count in placement]), placement != job.placement
        if self._is_forbidden(job, gpus, batch, moves):
            return self._decline_call()
        for node, count in placement:
            exists = 0 <= node < len(free.by_node)
            if not (exists and 0 < count <= free.by_node[node] + held.get(node, 0)):
                if self._has_declined:
                    return self._decline_call()
                raise PolicyError(
                    f"Job {job.job_id} cannot have {count} GPUs on node {node}: "
                    "they are not free, or there is no such node."
                )
        is_allowed = not moves or self._is_allowed_placement(job, placement)
        if not is_allowed and (job.constraints.node_share or not self.has_node_rules):
            return self._start_where_allowed(job, reason)
        self._check(job, gpus, batch)
        if moves and not (is_allowed and self._swap(job, placement)):
            if job.constraints.node_share:
                return self._start_where_allowed(job, reason)
            return self.move(job, gpus, 0, batch, (), reason) or self._decline_call()
        self._record(job, reason)
        self._place(job, gpus, placement)
        _set_batch(job, batch)
        return True

    def start(
        self,
        job: Job,
        pool: int,
        nodes: int,
        avoid: Collection[int],
        reason: str,
        may_preempt: bool,
    ) -> bool:
        """Try to start a waiting job as it asked, on none of the nodes in `avoid`."""
        gpus = job.request.gpus
        if not (placement := self._take_request(job, pool, nodes, avoid, may_preempt)):
            return False
        self._record(job, reason)
        self.assign_pool(job, pool)
        self._place(job, gpus, placement)
        _set_batch(job, job.request.batch)
        return True

    def put_back(self, job: Job, placement: Placement, batch: int, reason: str) -> bool:
        """Give a job GPUs that it has held in this round, if they are free and limits allow."""
        gpus = sum([count for _, count in placement])
        if job in self.displaced or (gpus > job.gpus and gpus > self.most_gpus_for(job)):
            return False
        if not gpus:
            self.preempt(job, reason)
        elif self._swap(job, placement):
            self._record(job, reason)
            self._place(job, gpus, placement)
        else:
            return False
        _set_batch(job, batch)
        return True

    def move(
        self, job: Job, gpus: int, nodes: int, batch: int, avoid: Collection[int], reason: str
    ) -> bool:
        """Give a job GPUs that have its CPUs and memory: on so many nodes, or else on any."""
        pool, avoid = self.pools[job.pool], [*avoid, *self._nodes_closed_to(job, job.pool)]
        if job.gpus:
            pool.release(job, job.placement)
        if not (placement := pool.take_for(job, gpus, nodes, avoid, evenly=False)):
            if job.gpus:
                pool.take_exactly(job, job.placement)
            return False
        self._record(job, reason)
        self._place(job, gpus, placement)
        _set_batch(job, batch)
        return True

    def make_room(self, job: Job, pool: int, may_preempt: bool) -> list[Job] | None:
        """See that a waiting job could start as it asked. Returns the jobs preempted, or None."""
        before = len(self.displaced)
        nodes = job.constraints.nodes if job.constraints.node_share else 0
        if not (placement := self._take_request(job, pool, nodes, (), may_preempt)):
            return None
        self.pools[pool].release(job, placement)
        return list(self.displaced)[before:]

    def room_for(self, job: Job, enough: int) -> int:
        """The free GPUs of its pool that are open to a job, and have its CPUs and memory."""
        return self.pools[job.pool].room_for(job, self._nodes_closed_to(job, job.pool), enough)

    def preempt(self, job: Job, reason: str) -> bool:
        """Take all of a job's GPUs, unless it cannot be paused."""
        if self._is_immovable(job):
            return self._decline_call()
        self._record(job, reason)
        if job.gpus:
            self.pools[job.pool].release(job, job.placement)
        self._place(job, 0, ())
        return True

    def assign_pool(self, job: Job, pool: int) -> None:
        """Make a waiting job one of this pool's, with the limits and speeds that it has there."""
        if pool != job.pool:
            scaling = self.scaling_in(job, pool)
            _set_pool(job, pool)
            _set_scaling(job, scaling)
            _set_limits(job, scaling.limits)
            _set_request(job, scaling.limits.request)
            _set_batch(job, job.request.batch)

    def scaling_in(self, job: Job, pool: int) -> Scaling:
        """How fast a job is believed to run now, in one of the pools that may take it."""
        speeds = job.constraints.speeds
        if speeds is None or pool == job.pool:
            return job.scaling
        return self._corrected(job, speeds[pool].scaling.in_phase_of(job.scaling))

    def most_gpus_for(self, job: Job) -> int:
        """The GPUs that the limits let a job hold now."""
        return self.quotas.most_gpus_for(job) if self.has_limits else UNLIMITED

    def gpu_seconds(self, job: Job, time_s: float) -> float:
        """The GPU-seconds that a waiting or running job has had by this time."""
        if (change := self._changes.get(job)) is not None:
            present = change.gpus * (time_s - change.placed_s)
        else:
            present = job.gpus * (time_s - job.placed_s)
        return self._past_gpu_seconds.get(job, 0.0) + present

    def gpus_before_round(self, job: Job) -> int:
        """The GPUs that a job held when this round began."""
        change = self._changes.get(job)
        return job.gpus if change is None else change.gpus

    def date_changes(self) -> list[Job]:
        """Bring `placed_s` up to date in the middle of a round. Returns the jobs touched so far."""
        for job in self._changes:
            self.date_change(job)
        return list(self._changes)

    def date_change(self, job: Job) -> None:
        """Bring one job's `placed_s` up to date in the middle of a round."""
        if (change := self._changes.get(job)) is not None and change.has_moved():
            _set_placed_s(job, self.now_s)

    # The cluster's rules.

    def _is_forbidden(self, job: Job, gpus: int, batch: int, moves: bool) -> bool:
        """Whether a rule forbids this call, which a policy for a plain cluster cannot know."""
        if not job.limits.allows(gpus, batch):
            return self.has_limits or self.has_node_rules or not job.constraints.is_elastic
        if (moves and self._is_immovable(job)) or (self.displaced and job in self.displaced):
            return True
        if gpus <= job.gpus:
            return False
        if self._has_declined and gpus > self.pools[job.pool].free.total + job.gpus:
            return True
        return gpus > self.most_gpus_for(job)

    def _is_immovable(self, job: Job) -> bool:
        return not job.constraints.is_pausable and min(job.gpus, self.gpus_before_round(job)) > 0

    def _nodes_closed_to(self, job: Job, pool: int) -> list[int]:
        """The nodes that are reserved or drained.

        A job that cannot pause is also kept from those that will be reserved or out of service
        within its time limit.
        """
        constraints, state, now_s = job.constraints, self.pools[pool], self.now_s
        if not self.spec.outages and state.closures is None:
            return []
        if constraints.is_pausable or constraints.time_limit_s is None:
            return state.closed_nodes(job, now_s, now_s)
        run_s = constraints.time_limit_s * constraints.time_ratio(pool)
        end_s = now_s + job.restart_delay_s + run_s
        return state.nodes_closing(now_s, end_s) + state.closed_nodes(job, now_s, end_s)

    def _is_allowed_placement(self, job: Job, placement: Placement) -> bool:
        if share := job.constraints.node_share:
            is_even = all(gpus in (share.gpus - 1, share.gpus) for _, gpus in placement)
            if len(placement) != job.constraints.nodes or not is_even:
                return False
        change = self._changes.get(job)
        if change is not None and (change.pool, change.placement) == (job.pool, placement):
            return True  # it stays where it was, as it may on a drained node
        closed = self._nodes_closed_to(job, job.pool)
        return not closed or set(closed).isdisjoint([node for node, _ in placement])

    def _start_where_allowed(self, job: Job, reason: str) -> bool:
        """Start a job on nodes that the rules choose, whichever the policy had in mind."""
        self._check(job, job.request.gpus, job.request.batch)
        nodes = job.constraints.nodes if job.constraints.node_share else 0
        if job.gpus or self.start(job, job.pool, nodes, (), reason, False):
            return True
        return self._decline_call()

    def _swap(self, job: Job, placement: Placement) -> bool:
        """Take these GPUs in place of those that a job holds, if their CPUs and memory are free."""
        pool = self.pools[job.pool]
        if job.gpus:
            pool.release(job, job.placement)
        is_taken = pool.take_exactly(job, placement)
        if job.gpus and not is_taken:
            pool.take_exactly(job, job.placement)
        return is_taken

    def _take_request(
        self, job: Job, pool: int, nodes: int, avoid: Collection[int], may_preempt: bool
    ) -> Placement:
        """Take what a waiting job asked for. Any jobs that this preempts join `displaced`."""
        gpus, state = job.request.gpus, self.pools[pool]
        if job.gpus or pool not in job.constraints.pools or gpus > self.most_gpus_for(job):
            return ()
        if self.displaced and job in self.displaced:
            return ()
        if closed := self._nodes_closed_to(job, pool):
            avoid = [*avoid, *closed]
        placement = state.take_for(job, gpus, nodes, avoid)
        if not placement and may_preempt and state.preemptible:
            placement, victims = state.take_by_preempting(job, nodes, avoid)
            for victim in victims:
                self._record(victim, f"job {job.job_id} preempts it")
                self._place(victim, 0, ())
                self.displaced[victim] = None
        return placement

    def _settle_displaced(self, changes: list[Change]) -> None:
        """Cancel or requeue the jobs that this round has preempted, and ask for another round."""
        had_run = {change.job for change in changes}
        for job in self.displaced:
            if job in had_run and job.constraints.tier.preempt == "cancel":
                self.cancelled.append(job)
            elif not job.ending:
                self.queue.evicted.append(job)
        self.displaced, self.queue.wake_s = {}, self.now_s

    def _decline_call(self) -> bool:
        self.declined_calls += 1
        self._has_declined = True
        return False

    def _check(self, job: Job, gpus: int, batch: int) -> None:
        if not job.limits.allows(gpus, batch):
            raise PolicyError(
                f"Job {job.job_id} cannot run batch {batch} on {gpus} GPUs. Keep to its "
                f"{job.request}, and to its profile's local batches: see job.scaling.options."
            )
        if gpus > (free_gpus := self.pools[job.pool].free.total) + job.gpus:
            raise PolicyError(
                f"Job {job.job_id} cannot have {gpus} GPUs: it holds {job.gpus}, and "
                f"{free_gpus} are free. Shrink or preempt another job first."
            )

    # Bookkeeping.

    def _corrected(self, job: Job, scaling: Scaling) -> Scaling:
        if self._estimators is None:
            return scaling
        return self._estimators.corrected(self._workload_of(job), scaling)

    def _workload_of(self, job: Job) -> Job | str:
        """Jobs with one profile learn together. Nothing says that two with none are alike."""
        return job.request.profile if self.learn == "model" and job.request.profile else job

    def _record(self, job: Job, reason: str) -> None:
        """Remember what a job had before this round, and the latest reason for changing it."""
        if (change := self._changes.get(job)) is None:
            self._changes[job] = Change(job, reason)
        else:
            change.reason = reason

    def _place(self, job: Job, gpus: int, placement: Placement) -> None:
        _set_placement(job, placement)
        _set_gpus(job, gpus)
        if self.has_limits:
            self.quotas.charge(job, gpus)

    def _vacate(self, job: Job, time_s: float) -> float:
        """Free a running job's GPUs between rounds. Returns the GPU-seconds of that placement."""
        gpu_seconds = job.gpus * (time_s - job.placed_s)
        self.pools[job.pool].release(job, job.placement)
        self._place(job, 0, ())
        _set_placed_s(job, time_s)
        return gpu_seconds

    def _add_gpu_seconds(self, job: Job, gpu_seconds: float) -> None:
        self._past_gpu_seconds[job] = self._past_gpu_seconds.get(job, 0.0) + gpu_seconds

    def _mark_ended(self, job: Job, ending: Ending) -> None:
        _set_ending(job, ending)
        if self.has_limits:
            self.quotas.release(job)
        if self._estimators is not None:
            self._estimators.forget(job)

    def _commit(self) -> list[Change]:
        now_s, changes = self.now_s, []
        for job, change in self._changes.items():
            if change.has_moved():
                if change.gpus:
                    self._add_gpu_seconds(job, change.gpus * (now_s - change.placed_s))
                _set_placed_s(job, now_s)
                changes.append(change)
            else:
                _set_placed_s(job, change.placed_s)
                if change.gpus and job.batch != change.batch:
                    changes.append(change)
        self._changes.clear()
        return changes
