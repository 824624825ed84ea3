"""Slurm's two passes over its queue: one in strict order of priority, and one that backfills."""

import math

from mypy_extensions import mypyc_attr

from elastic.sched.closures import nodes_in
from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policies.slurm.loans import split_placement
from elastic.sched.policies.slurm.pending import PendingJob, PendingQueue
from elastic.sched.policies.slurm.releases import Release, insert_release, remove_release
from elastic.sched.policies.slurm.reservations import Downtime, GpuPlan, NodePlan
from elastic.sched.policies.slurm.timer import Timer
from elastic.sites.slurm.settings import SlurmSettings


@mypyc_attr(serializable=True)
class Scheduler:
    """Starts pending jobs as Slurm would, and knows when the running ones are due to end."""

    def __init__(self, cluster: Cluster, settings: SlurmSettings) -> None:
        self._cluster, self._settings, self._now_s = cluster, settings, 0.0
        self._queue, self._timer = PendingQueue(settings, cluster), Timer(settings)
        self.loans = self._queue.loans
        self.started: list[Job] = []
        """The elastic jobs that the last round started."""
        self._max_job_test: int = settings.bf_max_job_test
        self._window_s: float = settings.bf_window_s
        self._pending: dict[Job, PendingJob] = {}
        self._running: dict[Job, tuple[int, Release]] = {}
        """Each running job's pool, and its entry in that pool's `_releases`."""
        self._pool_count, self._has_tiers = len(cluster.spec.pools), bool(cluster.has_tiers)
        self._has_limits = bool(cluster.has_limits)
        # These have an entry for each pool.
        self._releases: list[list[Release]] = []
        self._downtimes: list[list[Downtime]] = []
        self._closures = [cluster.closures_in(pool) for pool in range(self._pool_count)]
        self._plans_by_node = [cluster.has_tiers or one is not None for one in self._closures]
        for pool in range(self._pool_count):
            spec = cluster.spec.of_pool(pool)
            self._releases.append([])
            self._downtimes.append([Downtime(outage, spec.node_sizes()) for outage in spec.outages])
        self._requeued: list[tuple[float, Job]] = []
        """The evicted jobs that are not yet eligible again, each after the time when it will be."""
        self._needs_backfill = False
        self._cycle = 0
        self._plans: list[GpuPlan | NodePlan | None] = []
        """The present backfill cycle's plan of each pool that it has looked at."""

    def schedule(self, cluster: Cluster) -> None:
        """Follow the round's events, and run whichever of the two passes are due."""
        self._cluster, self._now_s = cluster, cluster.now_s
        if self.started:
            self.started = []
        # A job that has lost only a loan keeps its place in the queue.
        evicted = [job for job in cluster.evicted if job in self._running]
        for job in [*cluster.departed, *evicted]:
            self._forget(job)
            if self._has_limits:
                self._queue.note_limits_freed(cluster.quotas_of(job))
        if self._has_limits:
            self._queue.note_limits_freed(cluster.freed_quotas)
        requeued = self._requeue_due(evicted) if evicted or self._requeued else []
        if cluster.arrived or requeued:
            self._enqueue([*requeued, *cluster.arrived])
        self._queue.recalculate(self._now_s)

        is_pass_due = self._timer.is_pass_due(cluster)
        while is_pass_due:
            has_more_parked = self._queue.unpark(self._now_s)
            is_pass_due = self._main_pass() and has_more_parked

        may_fit = any(not job.gpus and self._may_fit(job) for job in cluster.arrived)
        has_freed = cluster.departed or cluster.evicted or cluster.nodes_joined
        if may_fit or has_freed or cluster.has_new_room or requeued:
            self._needs_backfill = self._settings.backfill
        if cluster.admission == "drop":
            if self._needs_backfill:
                self._backfill()
            for job in cluster.arrived:
                if not job.gpus:
                    self._forget(job)
        elif self._timer.is_backfill_due(cluster, self._needs_backfill and bool(self._queue.jobs)):
            self._backfill()

    def _requeue_due(self, evicted: list[Job]) -> list[Job]:
        """Hold the jobs that were just evicted, and return those whose hold is over."""
        due_s = self._now_s + self._settings.requeue_delay_s
        self._requeued += [(due_s, job) for job in evicted]
        due = [job for time_s, job in self._requeued if time_s <= self._now_s]
        del self._requeued[: len(due)]
        if self._requeued:
            self._cluster.wake_at(self._requeued[0][0])
        return [job for job in due if not job.ending]

    def _may_fit(self, job: Job) -> bool:
        return job.request.gpus <= sum(self._free_gpus()) or not self._pending[job].needs_free_gpus

    def _enqueue(self, jobs: list[Job]) -> None:
        first_parts: dict[str, PendingJob] = {}
        for job in jobs:
            self._pending[job] = pending = PendingJob(job, self._time_limit_s(job), self._now_s)
            self._queue.prioritise(pending, self._now_s)
            self._queue.record_usage(job, 0, self._now_s)  # so that its owner gets a rank
            if pending.nodes:
                for pool in pending.pools:
                    self._plans_by_node[pool] = True
            gang = job.constraints.gang
            if gang and first_parts.setdefault(gang, pending) is not pending:
                first_parts[gang].other_parts.append(pending)
            else:
                self._queue.insert(pending)

    def _time_limit_s(self, job: Job) -> float:
        return job.constraints.time_limit_s or self._cluster.remaining_s(job)

    def _forget(self, job: Job) -> None:
        if job in self._running:
            pool, release = self._running.pop(job)
            remove_release(self._releases[pool], release)
            self._queue.record_usage(job, -job.request.gpus, self._now_s)
        elif pending := self._pending.pop(job, None):
            pending.is_gone = True
            self._queue.jobs = [other for other in self._queue.jobs if other is not pending]
            for part in pending.other_parts:
                if not part.is_gone:
                    self._queue.insert(part)

    # For the lender of idle GPUs.

    @property
    def is_settled(self) -> bool:
        """Whether the passes have seen all that has happened, so that what is free is spare."""
        return not (self._timer.is_waiting() or self._has_preempted())

    def base_gpus(self, job: Job) -> int:
        """The GPUs that a job is sure of: its request, once it has been started."""
        return job.request.gpus if job.gpus and job in self._running else 0

    def rebase(self, job: Job, used_s: float) -> None:
        """Follow a started job that may have moved, and has used so much of its time limit."""
        (pool, old), rules = self._running[job], job.constraints
        due_s = old.due_s
        if job.placed_s == self._now_s:
            left_s = self._time_limit_s(job) * rules.time_ratio(pool)
            left_s -= min(used_s, left_s) if rules.time_limit_s else 0.0
            due_s = self._now_s + job.restart_delay_s + left_s
        release = Release(due_s, old.gpus, split_placement(job.placement, old.gpus)[0], rules)
        remove_release(self._releases[pool], old)
        insert_release(self._releases[pool], release)
        self._running[job] = pool, release

    def nodes_closing(self, job: Job) -> list[int]:
        """The nodes that a started job must not move to, since they close before it is due."""
        if job not in self._running:
            return []
        pool, release = self._running[job]
        return self._nodes_closing(pool, job.constraints.reservation, release.due_s)

    # The main pass.

    def _main_pass(self) -> bool:
        """Start jobs until one does not fit, and then none in its pools. True if any started."""
        jobs, place, any_started = self._queue.jobs, 0, False
        closed_pools: set[int] = set()
        while place < min(len(jobs), self._max_job_test) and len(closed_pools) < self._pool_count:
            pending = jobs[place]
            if self._queue.is_blocked(pending):
                self._queue.park(place)
            elif closed_pools.issuperset(pending.pools):
                place += 1
            elif self._start(pending, closed_pools, is_backfill=False):
                del jobs[place]
                any_started = True
            else:
                parts = [pending, *pending.other_parts]
                self._split_if_stuck(pending)
                # One that waits for its reservation, or for nodes to return, holds no other back.
                has_nodes = sum([one.gpus for one in parts]) <= self._cluster.gpus
                if has_nodes and not pending.reservation:
                    for part in (pending, *pending.other_parts):
                        closed_pools.update(part.pools)
                place += 1
        return any_started

    def _split_if_stuck(self, pending: PendingJob) -> None:
        """Queue a heterogeneous job's parts one by one, if the empty cluster cannot hold it."""
        cluster = self._cluster
        if pending.other_parts and not self._running and cluster.gpus == cluster.most_gpus:
            for part in pending.other_parts:
                self._queue.insert(part)
            pending.other_parts = []
            cluster.wake_at(self._now_s + 1e-3)

    # Starting a job, in either pass.

    def _start(self, first: PendingJob, closed_pools: set[int], *, is_backfill: bool) -> bool:
        """Start all the parts of a job, or none. Returns whether they started."""
        parts = [first, *[part for part in first.other_parts if not part.is_gone]]
        for place, part in enumerate(parts):
            # It preempts only where no pool has room, and never for a part that may be undone.
            may_preempt = part.victims != 0 and len(parts) == 1
            if not (
                self._start_part(part, closed_pools, is_backfill, False)
                or (may_preempt and self._start_part(part, closed_pools, is_backfill, True))
            ):
                for started in parts[:place]:
                    self._cluster.preempt(started.job, reason="its other parts cannot start")
                return False
        for part in parts:
            job, pool, rules = part.job, part.job.pool, part.job.constraints
            due_s = self._now_s + part.run_s_in(pool)
            held = job.placement if part.taken_gpus else ()
            release = Release(due_s, part.taken_gpus, held, rules)
            insert_release(self._releases[pool], release)
            self._running[job] = pool, release
            del self._pending[job]
            if rules.is_elastic:
                self.started.append(job)
            part.is_gone = True
            if is_backfill:
                self._plan(pool).note_started(release)
            self._queue.record_usage(job, part.gpus, self._now_s)
        return True

    def _start_part(
        self, pending: PendingJob, closed_pools: set[int], is_backfill: bool, may_preempt: bool
    ) -> bool:
        """Start a job in its first pool with room, off the nodes that it would hold too long."""
        for pool in pending.pools:
            free_gpus = self._free_in(pool)
            if pool in closed_pools or (pending.gpus > free_gpus and pending.needs_free_gpus):
                continue
            run_s, reason = pending.run_s_in(pool), "highest in priority"
            avoid: list[int] = []
            if is_backfill:
                if not self._plan(pool).fits_now(pending, run_s):
                    continue
                avoid = self._plan(pool).nodes_to_avoid(run_s)
                reason = "backfilled, since it delays no job of higher priority"
            closing = self._nodes_closing(pool, pending.reservation, self._now_s + run_s)
            if closing and len(set(closing)) == self._cluster.spec.pools[pool].nodes:
                continue
            if self.loans.start(pending.job, pool, reason, avoid + closing, may_preempt):
                if pending.job.constraints.card_share < 1:
                    pending.taken_gpus = max(0, free_gpus - self._free_in(pool))
                return True
        return False

    def _nodes_closing(self, pool: int, reservation: str, until_s: float) -> list[int]:
        """The nodes that are reserved for others, or go out of service, before this time."""
        nodes: list[int] = []
        if (closures := self._closures[pool]) is not None:
            nodes += nodes_in(closures.closed_to(reservation, self._now_s, until_s))
        for downtime in self._downtimes[pool]:
            if self._now_s < downtime.start_s < until_s:
                nodes += downtime.nodes
        return nodes

    # The backfill cycle.

    def _backfill(self) -> None:
        """Start each job that delays none above it.

        Slurm reserves the earliest start for every job in turn. The plans are thrown away
        afterwards, so here a job gets its reservation only if that could stop a later one.
        """
        if self._has_preempted():
            return
        self._needs_backfill, self._plans = False, [None for _ in range(self._pool_count)]
        self._cycle += 1
        tested, free_gpus = self._jobs_to_test(), self._free_gpus()
        reserved, any_started = 0, False  # the jobs before `reserved` have their reservations
        for place, pending in enumerate(tested):
            most_free = free_gpus[pending.only_pool] if pending.only_pool >= 0 else max(free_gpus)
            if pending.gpus > most_free and not pending.victims:
                continue
            if any_started and self._has_preempted():
                break
            self._timer.note_backfill(self._now_s)
            end_s = math.inf if pending.other_parts else self._now_s + pending.longest_run_s
            while self._fits_now(pending):
                rival = reserved  # the first job above this one that may start before it ends
                while rival < place and not self._may_start_before(tested[rival], end_s):
                    rival += 1
                if rival == place:
                    if self._start(pending, set(), is_backfill=True):
                        free_gpus, any_started = self._free_gpus(), True
                    break
                while reserved <= rival:
                    if not tested[reserved].is_gone:
                        self._reserve(tested[reserved])
                    reserved += 1
        if any_started:
            self._queue.jobs[: len(tested)] = [pending for pending in tested if not pending.is_gone]

    def _has_preempted(self) -> bool:
        """If so, plans are wrong until the next round, which comes at once, names the victims."""
        return self._has_tiers and self._cluster.has_preempted

    def _jobs_to_test(self) -> list[PendingJob]:
        """The first `bf_max_job_test` jobs that no limit blocks."""
        queue, place = self._queue, 0
        if self._cluster.has_limits:
            while place < min(len(queue.jobs), self._max_job_test):
                if queue.is_blocked(queue.jobs[place]):
                    queue.park(place)
                else:
                    place += 1
        return queue.jobs[: self._max_job_test]

    def _free_gpus(self) -> list[int]:
        return [self._free_in(pool) for pool in range(self._pool_count)]

    def _free_in(self, pool: int) -> int:
        """The GPUs of a pool that are free, or only lent."""
        free_gpus: int = self._cluster.free_gpus_in(pool)
        return free_gpus + self.loans.gpus_by_pool[pool]

    def _fits_now(self, pending: PendingJob) -> bool:
        if pending.only_pool >= 0:
            return self._plan(pending.only_pool).fits_now(pending, pending.longest_run_s)
        for pool in pending.pools:
            if self._plan(pool).fits_now(pending, pending.run_s_in(pool)):
                return True
        return False

    def _may_start_before(self, pending: PendingJob, time_s: float) -> bool:
        """Whether the plans let a job start before this time. If not, no reservation can help."""
        if pending.is_gone or (pending.cycle == self._cycle and time_s <= pending.not_before_s):
            return False
        for pool in pending.pools:
            if self._earliest_s(pending, pool, time_s) < time_s:
                return True
        pending.cycle, pending.not_before_s = self._cycle, time_s
        return len(pending.other_parts) > 0

    def _reserve(self, pending: PendingJob) -> None:
        """Reserve the earliest start of each part of a job, if that is within `bf_window_s`."""
        if self._queue.is_blocked(pending):
            return
        best_s, best_pool = self._now_s + self._window_s, -1
        for pool in pending.pools:
            start_s = self._earliest_s(pending, pool, best_s)
            if start_s < best_s or (start_s == best_s and best_pool < 0):
                best_s, best_pool = start_s, pool
        if best_pool >= 0:
            run_s = pending.run_s_in(best_pool)
            self._plan(best_pool).reserve(pending, best_s, run_s)
        for part in pending.other_parts:
            self._reserve(part)

    def _earliest_s(self, pending: PendingJob, pool: int, latest_s: float) -> float:
        run_s = pending.run_s_in(pool)
        return self._plan(pool).earliest_s(pending, run_s, latest_s)

    def _plan(self, pool: int) -> GpuPlan | NodePlan:
        """This cycle's plan of a pool, which is made when it is first needed."""
        if (plan := self._plans[pool]) is None:
            plan = self._plans[pool] = self._new_plan(pool)
        return plan

    def _new_plan(self, pool: int) -> GpuPlan | NodePlan:
        cluster, now_s, releases = self._cluster, self._now_s, self._releases[pool]
        for downtime in self._downtimes[pool]:
            if downtime.start_s <= now_s < downtime.end_s:
                releases = releases.copy()
                insert_release(releases, downtime.release)
        plan: GpuPlan | NodePlan
        if self._plans_by_node[pool]:
            plan = NodePlan(
                now_s,
                cluster.free_by_node_in(pool),
                releases,
                self.loans.by_pool[pool],
                cluster.spec.pools[pool].gpus_per_node,
                cluster.hosts_in(pool),
                self._closures[pool],
            )
        else:
            plan = GpuPlan(now_s, self._free_in(pool), releases)
        for downtime in self._downtimes[pool]:
            if now_s < downtime.start_s:
                plan.reserve_downtime(downtime)
        return plan
