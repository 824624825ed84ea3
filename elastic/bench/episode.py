"""One run of a workload on the replay engine, which advances a decision at a time."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import get_args

import numpy as np

from elastic.bench.interface import (
    Action,
    JobView,
    Moment,
    Observation,
    Reward,
    Terms,
    validate_action,
)
from elastic.bench.stages import SimulatedJob, StagedJob
from elastic.clusters.spec import ClusterSpec
from elastic.common.errors import InputError, require_known
from elastic.sched import Cluster, Job, Policy
from elastic.sched.sim.config import ReplayConfig
from elastic.sched.sim.engine import Engine
from elastic.sched.sim.progress import SAME_TIME_S
from elastic.sched.sim.workload import Arrivals
from elastic.traces import trace_from_columns

_HISTORY_LENGTH = 41
_MAX_DECISIONS = 200_000
_CUTOFF = 1.25  # a run ends at this multiple of its last deadline
_MISS_PENALTY = 5.0  # a missed deadline weighs as this many jobs' work, in the `utility` reward
_DEADLINE_MARGIN = 0.85  # jobs aim to use this share of the time that they have, as estimates err
_MIN_GROWTH = 1.5  # a job that must restart to grow does so only by this factor or more


@dataclass
class EpisodeRecord:
    """What has happened in an episode so far, from which its metrics are worked out."""

    moments: list[Moment] = field(default_factory=list)
    actions: list[Action] = field(default_factory=list)
    """The agent's answer to each of the `moments`."""
    capacity: list[tuple[float, int]] = field(default_factory=list)
    """Each time at which the count of ready workers changed, and the new count."""
    billed_worker_s: float = 0.0
    provisioning_worker_s: float = 0.0
    """The part of the bill that is for workers on their way."""
    held_worker_s: float = 0.0
    """The part of the bill that is for workers that jobs held."""


class Episode:
    """A simulated run that you drive: read `observation`, and call `step`, until `is_over`.

    The cluster begins at the jobs' mean demand, as if it had been running before.

    Args:
        jobs: The jobs to run, from `Workload.jobs`.
        terms: The timing, limits and prices. By default, `Terms()`.
        reward: What `step` charges for: worker time (`cost`), missed deadlines (`sla`), or both
            (`utility`).
        policy: A replay policy to share the workers among the jobs. By default they go to the
            earliest deadlines.

    Raises:
        InputError: The reward is unknown, or the run would take too many decisions.
    """

    def __init__(
        self,
        jobs: Sequence[StagedJob],
        terms: Terms | None = None,
        *,
        reward: Reward = "utility",
        policy: Policy | None = None,
    ) -> None:
        require_known("--reward", reward, get_args(Reward))
        self.terms = terms = terms or Terms()
        self.jobs = [SimulatedJob(job, terms.max_workers) for job in jobs]
        self.submit_s = np.array([job.submit_s for job in jobs])
        self.work_s = sum(job.work_s for job in self.jobs)
        self.record = EpisodeRecord()
        self.now_s = 0.0
        self._reward = reward
        self._deadlines = deque(sorted((job.deadline_s, key) for key, job in enumerate(self.jobs)))
        last_deadline_s = self._deadlines[-1][0]
        self.cutoff_s = _CUTOFF * last_deadline_s
        if self.cutoff_s > _MAX_DECISIONS * terms.interval_s:
            raise InputError(
                f"That is over the limit of {_MAX_DECISIONS:,} decisions a run. "
                "Raise --interval, or lower --hours."
            )
        size = min(max(round(self.work_s / last_deadline_s), terms.min_workers), terms.max_workers)
        self._pool = _WorkerPool(size, terms.provisioning_s)
        self._engine = self._new_engine(policy or EarliestDeadline(self._view_of))
        self._history: deque[Moment] = deque(maxlen=_HISTORY_LENGTH)
        self._submitted = 0
        self._resize_engine()
        self._engine.run(0.0)
        self.observation = self._observe(utilisation=1.0 if self._engine.jobs else 0.0)
        """What an agent is told for the next decision."""

    @property
    def is_over(self) -> bool:
        """Whether every job has ended, or the run has gone well past its last deadline."""
        return self._engine.is_finished or self.now_s >= self.cutoff_s

    @property
    def finish_s(self) -> list[float]:
        """When each job finished, or NaN if it has not."""
        return self._engine.finish_s

    def step(self, action: Action) -> float:
        """Apply an action, and simulate up to the next decision.

        Args:
            action: The answer to the present `observation`.

        Returns:
            The interval's reward, which is 0 or less. Worker time counts in units of the mean
            job's work. A missed deadline counts 1 under `sla`, and 5 under `utility`.

        Raises:
            AgentError: The action is not valid.
        """
        action, record = validate_action(action, self.observation), self.record
        record.moments.append(self._history[-1])
        record.actions.append(action)
        billed_before_s, held_before_s = record.billed_worker_s, record.held_worker_s
        until_s = self.now_s + self.terms.interval_s
        online_worker_s = 0.0
        self._pool.scale_to(action.target, self.now_s)
        self._resize_engine()
        while self._pool.orders and self._pool.orders[0][0] <= until_s:
            due_s, count = self._pool.orders.popleft()
            online_worker_s += self._advance(due_s)
            self._pool.ready += count
            if not self._engine.is_finished:
                self._resize_engine()
        online_worker_s += self._advance(until_s)
        record.held_worker_s = self._engine.gpu_seconds_by(until_s)
        utilisation = (record.held_worker_s - held_before_s) / (online_worker_s or 1)
        self.observation = self._observe(min(1.0, utilisation))

        cost = (record.billed_worker_s - billed_before_s) / (self.work_s / len(self.jobs))
        missed = self._count_misses(math.inf if self.is_over else until_s)
        penalties = {"cost": cost, "sla": missed, "utility": cost + _MISS_PENALTY * missed}
        return -penalties[self._reward]

    def run_with(self, decide: Callable[[Observation], Action]) -> float:
        """Run to the end with the actions that `decide` gives, and return the total reward."""
        total = 0.0
        while not self.is_over:
            total += self.step(decide(self.observation))
        return total

    def true_progress(self) -> list[tuple[int, int, float]]:
        """For each active job: its index in `jobs`, its stage, and the share of that stage left."""
        engine, now_s = self._engine, self.now_s + SAME_TIME_S
        return [
            (job.key, *self.jobs[job.key].stage_at(engine.share_done(job, now_s)))
            for job in engine.jobs
        ]

    def worker_s_by_use(self) -> dict[str, float]:
        """The billed worker-seconds, divided by what they went on.

        `work` is what the progress would have taken on one worker a job, and `width` is what was
        lost by running on more. `order` is for workers on their way.
        """
        engine, record = self._engine, self.record
        done = (~np.isnan(self.finish_s)).astype(float)
        segments = np.reshape(engine.holdings or [], (-1, 4)).tolist()
        for job in engine.jobs:
            done[job.key] = engine.share_done(job, self.now_s)
            segments.append([job.key, job.placed_s, self.now_s, job.gpus])
        work_s = float(done @ [job.work_s for job in self.jobs])
        restart_s = sum(
            workers * min(end_s - start_s, self.jobs[int(key)].spec.resize_s)
            for key, start_s, end_s, workers in segments
        )
        return {
            "work": work_s,
            "width": record.held_worker_s - work_s - restart_s,
            "restart": restart_s,
            "order": record.provisioning_worker_s,
            "idle": record.billed_worker_s - record.provisioning_worker_s - record.held_worker_s,
        }

    def _advance(self, until_s: float) -> float:
        """Simulate and bill up to a time. Returns the worker-seconds that were online meanwhile."""
        self._engine.run(self.now_s)
        online, ready = self._engine.online_gpus, self.record.capacity[-1][1]
        self._engine.run(until_s)
        if self._engine.is_finished:
            until_s = max(self.now_s, *self.finish_s)
        span_s, self.now_s = until_s - self.now_s, until_s
        # Workers that a policy has yet to give up are still online, and are still paid for.
        on_order = self._pool.size - ready
        self.record.billed_worker_s += (online + on_order) * span_s
        self.record.provisioning_worker_s += on_order * span_s
        return online * span_s

    def _count_misses(self, until_s: float) -> int:
        """Take the deadlines up to a time off the queue, and count those that were missed."""
        missed = 0
        while self._deadlines and self._deadlines[0][0] <= until_s:
            deadline_s, key = self._deadlines.popleft()
            if not self.finish_s[key] <= deadline_s + SAME_TIME_S:  # NaN if it is unfinished
                missed += 1
        return missed

    def _resize_engine(self) -> None:
        ready, capacity = self._pool.ready, self.record.capacity
        if not capacity or capacity[-1][1] != ready:
            capacity.append((self.now_s, ready))
            self._engine.resize(self.now_s, ready)

    def _observe(self, utilisation: float) -> Observation:
        jobs = tuple([self._view_of(job, self.now_s) for job in self._engine.jobs])
        demand, busy = sum(job.demand for job in jobs), sum(job.workers for job in jobs)
        arrivals = int(self.submit_s.searchsorted(self.now_s, "right")) - self._submitted
        self._submitted += arrivals
        ready, size = self._pool.ready, self._pool.size
        self._history.append(Moment(self.now_s, ready, utilisation, demand, arrivals))
        return Observation(
            self.now_s,
            ready,
            size,
            busy,
            utilisation,
            demand,
            jobs,
            tuple(self._history),
            self.terms,
        )

    def _view_of(self, job: Job, now_s: float) -> JobView:
        own = self.jobs[job.key]
        demand, curve = own.demand_and_curve(self._engine.share_done(job, now_s + SAME_TIME_S))
        age_s, due_in_s = now_s - job.submit_s, own.deadline_s - now_s
        return JobView(job.job_id, job.gpus, demand, age_s, due_in_s, own.spec.resize_s, curve)

    def _new_engine(self, policy: Policy) -> Engine:
        durations_s = [job.requested_sample_s for job in self.jobs]
        trace = trace_from_columns(
            job_id=[job.spec.job_id for job in self.jobs],
            submit_time=self.submit_s.tolist(),
            duration=durations_s,
            gpus=[job.width for job in self.jobs],
            deadline=[job.deadline_s for job in self.jobs],
        )
        rows, kinds = np.arange(len(self.jobs)), [job.kind() for job in self.jobs]
        arrivals = Arrivals(trace, rows, kinds, rows, np.array(durations_s))
        # One node: workers are alike, and the stages' speeds allow for the network.
        cluster = ClusterSpec.uniform(self.terms.max_workers, gpus_per_node=self.terms.max_workers)
        config = ReplayConfig(restart_delay_s=0.0, timeline=True)
        return Engine(arrivals, policy, cluster, config, wakes_on_phases=True)


class _WorkerPool:
    """The rented workers, of which `ready` have arrived and the rest of `size` are on order."""

    def __init__(self, size: int, provisioning_s: float) -> None:
        self.ready = self.size = size
        self.orders: deque[tuple[float, int]] = deque()
        """When each order arrives and its count of workers, soonest first."""
        self._provisioning_s = provisioning_s

    def scale_to(self, size: int, now_s: float) -> None:
        """Order workers, or shed them. The latest orders go before any ready worker does."""
        if size > self.size:
            self.orders.append((now_s + self._provisioning_s, size - self.size))
        surplus = self.size - size
        while surplus > 0 and self.orders:
            due_s, count = self.orders.pop()
            if count > surplus:
                self.orders.append((due_s, count - surplus))
            surplus -= count
        self.size, self.ready = size, min(self.ready, size)


class EarliestDeadline(Policy):
    """The default way to share workers among jobs. It sees the same estimates as agents do.

    Each job that can still be on time gets the workers that this takes, soonest deadline first.
    The rest are spread evenly.
    """

    def __init__(self, view_of: Callable[[Job, float], JobView]) -> None:
        self._view_of = view_of

    def schedule(self, cluster: Cluster) -> None:
        views = {job: self._view_of(job, cluster.now_s) for job in cluster.jobs}
        free, shares = cluster.gpus, {}
        for job in sorted(views, key=lambda job: job.deadline_s or 0):
            shares[job] = min(free, _workers_for_deadline(views[job]))
            free -= shares[job]

        # A job that must restart to shrink keeps what it has, if there is room.
        for job, view in views.items():
            surplus = view.workers - shares[job]
            if view.resize_s and 0 < surplus <= free:
                shares[job] += surplus
                free -= surplus

        # Those that can use the fewest more go first, so that what they leave goes to the others.
        by_unmet_demand = sorted(views, key=lambda job: views[job].demand - shares[job])
        for served, job in enumerate(by_unmet_demand):
            view = views[job]
            extra = min(view.demand - shares[job], math.ceil(free / (len(views) - served)))
            would_restart = view.resize_s and shares[job] == view.workers > 0
            if not would_restart or shares[job] + extra >= _MIN_GROWTH * view.workers:
                shares[job] += extra
                free -= extra

        # Jobs shrink before others grow into their workers.
        for job in sorted(shares, key=lambda job: shares[job] - job.gpus):
            if job.gpus and not shares[job]:
                cluster.preempt(job, reason="jobs that are due sooner need its workers")
            elif shares[job] != job.gpus:
                cluster.run(job, shares[job], reason="its deadline, and its share of the rest")


def _workers_for_deadline(job: JobView) -> int:
    """The workers that a job needs to be on time, or 0 if it would be late even at full width."""
    time_s = _DEADLINE_MARGIN * job.deadline_in_s
    if job.resize_s and job.workers_within(time_s) <= job.workers:
        return job.workers
    needed = job.workers_within(time_s - job.resize_s)
    if needed == math.inf:
        return job.demand if job.fastest_s * _DEADLINE_MARGIN <= job.deadline_in_s else 0
    return min(job.demand, max(1, math.ceil(needed)))
