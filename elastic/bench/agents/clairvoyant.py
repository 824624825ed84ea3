"""A reference that is told every arrival and true length, and pays the same delays as agents.

It is a schedule that was really run, and so shows what could be had. A better one may exist.

At each time, the worker-seconds supplied so far must lie between two curves: the least that keeps
every job on time, and the most that the jobs could have used. The smoothest size that does so is
the slope of a string pulled taut between the curves.
"""

import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from elastic.bench.episode import Episode
from elastic.bench.interface import Action, Agent, Observation
from elastic.bench.metrics import SLA_TARGET, measure, score
from elastic.bench.stages import SimulatedJob
from elastic.common.tables import Floats

NAME = "clairvoyant"
_HORIZON = 260  # the intervals that a plan looks ahead
_LATE_EXTENSION = 1.3  # a job that cannot be on time gets this multiple of its allowed time more
_IDLE_SHARE = 0.12  # of an order's cost, which is worth spending on idling to spare a change
_MARGIN_STEPS = (0.08, 0.04)
_REPLANS = 12  # in the time to the next deadline


class PlanSettings(NamedTuple):
    """How cautiously and how smoothly the clairvoyant plans."""

    margin: float
    """The share of a job's time within which it is planned to finish."""
    max_speedup: float
    """How many times faster than that it may run, to smooth the load. That makes it wider."""
    padding: float
    """A factor on each job's work, since the policy will not share out workers just as planned."""
    kept_share: float
    """The share of the workers held by training jobs that is never given back."""


_NARROW = PlanSettings(margin=0.84, max_speedup=1.0, padding=1.1, kept_share=1.0)
_SMOOTH = PlanSettings(margin=0.8, max_speedup=1.7, padding=1.0, kept_share=0.75)


def best_episode(fresh_episodes: Iterator[Episode], planner: Agent) -> Episode:
    """Run a few plans and the planner, each on a new episode of the same jobs. Return the best."""
    planners_episode = next(fresh_episodes)
    jobs = [_KnownJob(job) for job in planners_episode.jobs]

    def run(settings: PlanSettings) -> Episode:
        episode = next(fresh_episodes)
        episode.run_with(Clairvoyant(episode, jobs, settings).decide)
        return episode

    episodes = {settings: run(settings) for settings in (_NARROW, _SMOOTH)}
    for step in _MARGIN_STEPS:
        best = min(episodes, key=lambda settings: _score(episodes[settings]))
        is_short = (measure(episodes[best])["sla"]["attainment"] or 0) < SLA_TARGET
        adjusted = best._replace(margin=best.margin - step if is_short else best.margin + step)
        episodes[adjusted] = run(adjusted)
    planners_episode.run_with(planner.decide)
    return min(*episodes.values(), planners_episode, key=_score)


def _score(episode: Episode) -> float:
    return score([measure(episode)])


class _KnownJob:
    """One job's true run times, by stage and by count of workers."""

    def __init__(self, job: SimulatedJob) -> None:
        stages, counts = job.spec.stages, range(1, job.width + 1)
        self._job = job
        self._times_s = np.array([[stage.time_s(count) for count in counts] for stage in stages])
        self._busy_workers = np.minimum([[stage.width] for stage in stages], [counts])
        self.submit_s = job.spec.submit_s
        self.allowed_s = job.deadline_s - self.submit_s
        self.span_s = max((1 + _LATE_EXTENSION) * self.allowed_s, self._times_s[:, -1].sum())
        """The longest that any plan keeps the job in the system."""

    def work_bounds(
        self, stage: int, share_left: float, now_s: float, ahead_s: Floats, settings: PlanSettings
    ) -> Floats:
        """Two rows: the least and the most worker-seconds for the job by each time `ahead_s`."""
        times_s, busy = self._times_s[stage:].copy(), self._busy_workers[stage:]
        times_s[0] *= share_left
        totals_s, time_s = times_s.sum(axis=0), self._job.deadline_s - now_s
        if totals_s[-1] > time_s:
            time_s = max(self.allowed_s, time_s + _LATE_EXTENSION * self.allowed_s)
        time_s = settings.margin * time_s - self._job.spec.resize_s
        narrow = _first_within(totals_s, time_s)
        wide = _first_within(totals_s, time_s / settings.max_speedup)
        # The curves have the shape of a wide run, scaled to the work of a narrow one.
        ends_s = [0.0, *times_s[:, wide].cumsum()]
        work_s = [0.0, *(times_s[:, wide] * busy[:, wide]).cumsum()]
        scale = settings.padding * times_s[:, narrow].dot(busy[:, narrow]) / (work_s[-1] or 1)
        interval_s = ahead_s[1] - ahead_s[0]
        if self.allowed_s < interval_s:
            scale *= interval_s / max(time_s, ends_s[-1], 1e-3)
        slack_s = max(0.0, time_s - ends_s[-1])
        return np.asarray(scale * np.interp(np.array([ahead_s - slack_s, ahead_s]), ends_s, work_s))


class Clairvoyant(Agent):
    """Follows the taut string for one episode, and plans it again as jobs come and go."""

    def __init__(self, episode: Episode, jobs: list[_KnownJob], settings: PlanSettings) -> None:
        self._episode, self._jobs, self._settings = episode, jobs, settings
        interval_s = episode.terms.interval_s
        self._ahead_s: Floats = interval_s * np.arange(1.0, _HORIZON + 1, dtype=float)
        lead = min(_HORIZON // 2, math.ceil(episode.terms.provisioning_s / interval_s))
        self._recent_sizes = deque([episode.observation.size] * lead, maxlen=lead)
        """The target of each decision whose order may still be on its way."""
        self._submitted = self._active = 0
        self._replan_s = 0.0
        self._future_work: Floats = np.zeros((2, int(episode.cutoff_s / interval_s) + _HORIZON + 2))
        """The work of the jobs yet to come in each interval, if done latest and if done soonest."""
        for job in jobs:
            self._add_future_work(job, 1)

    def decide(self, seen: Observation) -> Action:
        has_changed = len(seen.jobs) != self._active
        self._active = len(seen.jobs)
        while self._next_submit_s() <= seen.time_s:
            self._add_future_work(self._jobs[self._submitted], -1)
            self._submitted += 1
            has_changed = True
        size = float(seen.size)
        if has_changed or seen.time_s >= self._replan_s:
            size = self._plan_size(seen) - 0.3  # a small fraction of a worker is not rounded up
            # A plan for long jobs holds for a while.
            valid_s = min((job.deadline_in_s for job in seen.jobs), default=0.0) / _REPLANS
            prepare_s = self._next_submit_s() - 2 * seen.terms.provisioning_s
            self._replan_s = min(seen.time_s + valid_s, prepare_s)
        action = Action.towards(size, seen, "")
        self._recent_sizes.append(action.target)
        return action

    def _next_submit_s(self) -> float:
        if self._submitted == len(self._jobs):
            return math.inf
        return self._jobs[self._submitted].submit_s

    def _plan_size(self, seen: Observation) -> float:
        now_s, interval_s = seen.time_s, seen.terms.interval_s
        tick = round(now_s / interval_s)
        bounds: Floats = self._future_work[:, tick : tick + _HORIZON].cumsum(axis=1)
        for key, stage, left in self._episode.true_progress():
            bounds += self._jobs[key].work_bounds(stage, left, now_s, self._ahead_s, self._settings)
        least_s, most_s = bounds
        idle_s = _IDLE_SHARE * seen.terms.provisioning_s * seen.size

        def size_from(start: int, done_s: float, preferred: int) -> float:
            """The size from `start` intervals ahead, if `done_s` of work is done by then."""
            lower, upper = least_s[start:] - done_s, most_s[start:] + (idle_s - done_s)
            return _taut_string_slope(lower, upper, self._ahead_s[: _HORIZON - start], preferred)

        # Until an order could arrive, there are only the workers that are here or on their way.
        keep, done_s, sizes = 0.0, 0.0, list(self._recent_sizes)
        for start in range(len(sizes)):
            ready = min(sizes[start:])
            keep = max(keep, size_from(start, done_s, ready))
            done_s = min(most_s[start], done_s + interval_s * min(ready, math.ceil(keep)))
        training = sum(job.workers for job in seen.jobs if job.resize_s)
        keep = max(keep, self._settings.kept_share * training)
        return max(size_from(len(sizes), done_s, seen.size), min(seen.size, keep))

    def _add_future_work(self, job: _KnownJob, sign: int) -> None:
        """Add a job's work to that of the jobs to come, or with a `sign` of -1 take it away."""
        interval_s = self._episode.terms.interval_s
        first = int(job.submit_s / interval_s)
        count = min(int(job.span_s / interval_s) + 2, self._future_work.shape[1] - first)
        ahead_s = interval_s * np.arange(first, first + count + 1) - job.submit_s
        work_s = np.diff(job.work_bounds(0, 1.0, job.submit_s, ahead_s, self._settings))
        if job.allowed_s < interval_s:  # the size holds for a whole interval
            work_s[:] = np.where(work_s[0] > 0, work_s[0].sum(), 0.0)
        self._future_work[:, first : first + count] += sign * work_s


def _first_within(times_s: Floats, limit_s: float) -> int:
    """The index of the first time that is within a limit, or else of the last time."""
    index = int((times_s <= limit_s).argmax())
    return index if times_s[index] <= limit_s else len(times_s) - 1


def _taut_string_slope(lower: Floats, upper: Floats, times_s: Floats, preferred: float) -> float:
    """The first slope of a taut string from the origin between two curves.

    If a straight line fits between them, it is the slope of that line nearest to `preferred`.
    """
    min_slopes = np.maximum.accumulate(lower / times_s)
    max_slopes = np.minimum.accumulate(upper / times_s)
    if min_slopes[-1] <= max_slopes[-1]:
        return float(max(min_slopes[-1], min(max_slopes[-1], preferred)))
    bend = int((min_slopes > max_slopes).argmax())
    if bend == 0:
        return float(max(min_slopes[0], min(max_slopes[-1], preferred)))
    if min_slopes[bend] > max_slopes[bend - 1]:  # it must bend upwards, around the upper curve
        return float(max_slopes[bend - 1])
    return float(min_slopes[bend - 1])
