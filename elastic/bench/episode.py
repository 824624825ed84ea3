"""One run of one workload, a decision at a time, on the replay engine."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import get_args

import numpy as np

from elastic.bench.interface import Action, JobView, Moment, Observation, Reward, Terms, checked
from elastic.bench.provider import Provider
from elastic.bench.sharing import EarliestDeadline
from elastic.bench.stages import StagedJob, StagedPace
from elastic.clusters.spec import ClusterSpec
from elastic.common.errors import InputError, require_known
from elastic.sched import Job, Policy
from elastic.sched.sim.config import ReplayConfig
from elastic.sched.sim.engine import Engine
from elastic.sched.sim.progress import SAME_TIME_S
from elastic.sched.sim.workload import Arrivals
from elastic.traces import trace_from_columns

_HISTORY = 41
_MOST_DECISIONS = 200_000
_GRACE = 0.25  # of the time to the last deadline, after which unfinished jobs have failed
_MISS_IN_JOBS = 5.0


@dataclass
class EpisodeRecord:
    """What happened, for the axes to be worked out from."""

    seen: list[Moment] = field(default_factory=list)
    actions: list[Action] = field(default_factory=list)
    capacity: list[tuple[float, int]] = field(default_factory=list)
    """The ready workers, from each time on."""
    billed_worker_s: float = 0.0
    ordered_worker_s: float = 0.0
    """Of those, the ones spent on the way."""


class Episode:
    """Look at `observation`, and call `step` until `is_over`.

    The cluster begins at the jobs' mean demand, as if it had been running before.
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
        self.paces = [StagedPace(job, terms.max_workers) for job in jobs]
        self.record, self.now_s = EpisodeRecord(), 0.0
        self._reward = reward
        self._deadlines = deque(sorted((p.deadline_s, at) for at, p in enumerate(self.paces)))
        self.ends_s = (1 + _GRACE) * self._deadlines[-1][0]
        if self.ends_s > _MOST_DECISIONS * terms.interval_s:
            raise InputError(
                f"That is over the limit of {_MOST_DECISIONS:,} decisions a run. "
                "Raise --interval, or lower --hours."
            )
        self._submits_s = np.array([job.submit_s for job in jobs])
        work_s = sum(pace.one_gpu_sample_s for pace in self.paces)
        self._job_worker_s = work_s / len(jobs)
        first = round(work_s / self._deadlines[-1][0])
        self._provider = Provider(
            min(max(first, terms.min_workers), terms.max_workers), terms.provisioning_s
        )
        self._engine = self._engine_for(jobs, policy or EarliestDeadline(self._view_of))
        self._history: deque[Moment] = deque(maxlen=_HISTORY)
        self._arrived, self._held_s, self._online_s = 0, 0.0, 0.0
        self._resize(0.0)
        self._engine.run(0.0)
        self.observation = self._observe(1.0 * bool(self._engine.jobs))

    @property
    def is_over(self) -> bool:
        return self._engine.is_finished or self.now_s >= self.ends_s

    @property
    def finish_s(self) -> list[float]:
        """NaN for a job that has not."""
        return self._engine.finish_s

    def true_progress(self) -> list[tuple[int, int, float]]:
        """Of each job in the system: its place in `paces`, its stage, and the share left."""
        engine, now_s = self._engine, self.now_s + SAME_TIME_S
        return [
            (job.key, *self.paces[job.key].place(engine.share_done(job, now_s)))
            for job in engine.jobs
        ]

    def uses_s(self) -> dict[str, float]:
        """What became of the worker-seconds that were billed."""
        engine, paces, record = self._engine, self.paces, self.record
        done = (~np.isnan(self.finish_s)).astype(float)
        stints = np.reshape(engine.holdings or [], (-1, 4)).tolist()
        for job in engine.jobs:
            done[job.key] = engine.share_done(job, self.now_s)
            stints.append([job.key, job.placed_s, self.now_s, job.gpus])
        work_s = float(done @ [pace.one_gpu_sample_s for pace in paces])
        restarts_s = sum(
            workers * min(until_s - since_s, paces[int(key)].restart_delay_s)
            for key, since_s, until_s, workers in stints
        )
        return {
            "work": work_s,
            "width": self._held_s - work_s - restarts_s,
            "restart": restarts_s,
            "order": record.ordered_worker_s,
            "idle": record.billed_worker_s - record.ordered_worker_s - self._held_s,
        }

    def step(self, action: Action) -> float:
        """Go on to the next decision. The reward's unit is the cost of the mean job's work."""
        action = checked(action, self.observation)
        self.record.seen.append(self._history[-1])
        self.record.actions.append(action)
        until_s, billed_s = self.now_s + self.terms.interval_s, self.record.billed_worker_s
        held_s, self._online_s = self._held_s, 0.0
        self._provider.aim_for(action.target, self.now_s)
        self._resize(self.now_s)
        while (due_s := self._provider.deliver_by(until_s)) is not None:
            self._advance(due_s)
            if not self._engine.is_finished:
                self._resize(due_s)
        self._advance(until_s)
        self._held_s = self._engine.gpu_seconds_by(until_s)
        self.observation = self._observe(min(1.0, (self._held_s - held_s) / (self._online_s or 1)))

        cost, missed = (self.record.billed_worker_s - billed_s) / self._job_worker_s, 0
        while self._deadlines and self._deadlines[0][0] <= (math.inf if self.is_over else until_s):
            deadline_s, at = self._deadlines.popleft()
            missed += not self.finish_s[at] <= deadline_s + SAME_TIME_S
        return -{"cost": cost, "sla": missed, "utility": cost + _MISS_IN_JOBS * missed}[
            self._reward
        ]

    def _advance(self, until_s: float) -> None:
        # Workers that a policy has yet to give up are still paid for.
        self._engine.run(self.now_s)
        online = self._engine.online_gpus
        self._engine.run(until_s)
        if self._engine.is_finished:
            until_s = max(self.now_s, *self.finish_s)
        draining, span_s = online - self.record.capacity[-1][1], until_s - self.now_s
        self.record.billed_worker_s += (self._provider.size + draining) * span_s
        self.record.ordered_worker_s += (self._provider.size - self.record.capacity[-1][1]) * span_s
        self._online_s += online * span_s
        self.now_s = until_s

    def _resize(self, now_s: float) -> None:
        ready, capacity = self._provider.ready, self.record.capacity
        if not capacity or capacity[-1][1] != ready:
            capacity.append((now_s, ready))
            self._engine.resize(now_s, ready)

    def _observe(self, utilisation: float) -> Observation:
        jobs = tuple([self._view_of(job, self.now_s) for job in self._engine.jobs])
        demand, ready = sum(job.demand for job in jobs), self._provider.ready
        before, self._arrived = (
            self._arrived,
            int(self._submits_s.searchsorted(self.now_s, "right")),
        )
        self._history.append(Moment(self.now_s, ready, utilisation, demand, self._arrived - before))
        return Observation(
            time_s=self.now_s,
            workers=ready,
            size=self._provider.size,
            busy=sum(job.workers for job in jobs),
            utilisation=utilisation,
            demand=demand,
            jobs=jobs,
            history=tuple(self._history),
            terms=self.terms,
        )

    def _view_of(self, job: Job, now_s: float) -> JobView:
        pace = self.paces[job.key]
        demand, curve = pace.outlook(self._engine.share_done(job, now_s + SAME_TIME_S))
        age_s, slack_s = now_s - job.submit_s, pace.deadline_s - now_s
        return JobView(job.job_id, job.gpus, demand, age_s, slack_s, pace.restart_delay_s, curve)

    def _engine_for(self, jobs: Sequence[StagedJob], policy: Policy) -> Engine:
        lengths_s = [pace.requested_sample_s for pace in self.paces]
        trace = trace_from_columns(
            job_id=[job.job_id for job in jobs],
            submit_time=self._submits_s.tolist(),
            duration=lengths_s,
            gpus=[pace.request.gpus for pace in self.paces],
            deadline=[pace.deadline_s for pace in self.paces],
        )
        order, most = np.arange(len(jobs)), self.terms.max_workers
        kinds = [pace.kind() for pace in self.paces]
        # One node: workers are alike, and the stages' speeds allow for the network.
        spec = ClusterSpec.uniform(most, gpus_per_node=most)
        arrivals = Arrivals(trace, order, kinds, order, np.array(lengths_s))
        config = ReplayConfig(restart_delay_s=0.0, timeline=True)
        return Engine(arrivals, policy, spec, config, wakes_on_phases=True)
