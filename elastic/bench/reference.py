"""A reference that is told every arrival and true length, and pays the same delays as agents.

It is a schedule that was really run, and so shows what could be had. A better one may exist.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from elastic.bench.axes import cost, sla
from elastic.bench.episode import Episode
from elastic.bench.interface import Action, Agent, Observation
from elastic.bench.scoring import SLA_TARGET, score
from elastic.bench.stages import StagedPace
from elastic.common.tables import Floats

NAME = "clairvoyant"
_HORIZON = 260  # decisions
_LEISURE = 1.3  # of its whole allowance, that a hopeless job is given beyond its deadline
_IDLE_ORDERS = 0.12  # the share of an order's cost that is worth idling for, to spare a change
_RETRIES = (0.08, 0.04)  # changes of the margin
_REVIEWS = 12  # in the time to the next deadline


class Style(NamedTuple):
    margin: float
    """The share of a job's time within which it is planned to finish."""
    haste: float
    """How many times faster than that it may run, to smooth the load. That makes it wider."""
    padding: float
    """On its work, since the policy will not share out the workers just as planned."""
    kept: float
    """Of the workers that training jobs hold."""


_NARROW, _SMOOTH = Style(0.84, 1.0, 1.1, 1.0), Style(0.8, 1.7, 1.0, 0.75)


class _Trial(NamedTuple):
    score: float
    episode: Episode
    agent: Agent


def best_run(new_episode: Callable[[], Episode], planner: Agent) -> tuple[Episode, Agent]:
    """It knows the future, so it may try a few styles on the very same jobs, and the planner's."""
    first = new_episode()
    jobs = [_Work(pace) for pace in first.paces]

    def tried(style: Style) -> _Trial:
        return _trial(episode := new_episode(), Clairvoyant(episode, jobs, style))

    trials = {style: tried(style) for style in (_NARROW, _SMOOTH)}
    for step in _RETRIES:
        style = min(trials, key=lambda style: trials[style].score)
        sign = -1 if (sla(trials[style].episode)["attainment"] or 0) < SLA_TARGET else 1
        other = style._replace(margin=style.margin + sign * step)
        trials[other] = tried(other)
    return min(*trials.values(), _trial(first, planner), key=lambda trial: trial.score)[1:]


def _trial(episode: Episode, agent: Agent) -> _Trial:
    while not episode.is_over:
        episode.step(agent.decide(episode.observation))
    met = sla(episode)
    value = score(cost(episode, agent)["total"] or 0, met["attainment"] or 0, met["work_done"] or 0)
    return _Trial(value, episode, agent)


class Clairvoyant(Agent):
    """The work done must stay between the soonest that it can be, and the latest that it may be.

    The smoothest size that does so is the slope of a string pulled taut between those two.
    """

    def __init__(self, episode: Episode, jobs: list["_Work"], style: Style) -> None:
        self._episode, self._style, terms = episode, style, episode.terms
        self._lead = min(_HORIZON // 2, math.ceil(terms.provisioning_s / terms.interval_s))
        self._ahead_s: Floats = terms.interval_s * np.arange(1.0, _HORIZON + 1, dtype=float)
        self._sizes = deque([episode.observation.size] * self._lead, maxlen=self._lead)
        self._jobs, self._present, self._review_s = jobs, 0, 0.0
        # The latest and the soonest work of the jobs to come, in each interval.
        self._to_come: Floats = np.zeros((2, int(episode.ends_s / terms.interval_s) + _HORIZON + 2))
        self._come = 0
        for job in self._jobs:
            self._expect(job, 1)

    def decide(self, seen: Observation) -> Action:
        jobs, before = self._jobs, (self._come, self._present)
        while self._come < len(jobs) and jobs[self._come].submit_s <= seen.time_s:
            self._expect(jobs[self._come], -1)
            self._come += 1
        self._present, size = len(seen.jobs), float(seen.size)
        if seen.time_s >= self._review_s or before != (self._come, self._present):
            size = self._size(seen) - 0.3
            # A plan for long jobs holds for a while.
            calm_s = min((job.deadline_in_s for job in seen.jobs), default=0.0) / _REVIEWS
            next_s = jobs[self._come].submit_s if self._come < len(jobs) else math.inf
            self._review_s = min(seen.time_s + calm_s, next_s - 2 * seen.terms.provisioning_s)
        self._sizes.append((action := Action.towards(size, seen, "")).target)
        return action

    def _size(self, seen: Observation) -> float:
        jobs, terms, lead = self._jobs, seen.terms, self._lead
        tick = round(seen.time_s / terms.interval_s)
        bounds: Floats = self._to_come[:, tick : tick + _HORIZON].cumsum(axis=1)
        for at, stage, left in self._episode.true_progress():
            bounds += jobs[at].bounds(stage, left, seen.time_s, self._ahead_s, self._style)
        latest, soonest = bounds

        idle_s = _IDLE_ORDERS * terms.provisioning_s * seen.size

        def level(at: int, done_s: float, usual: int) -> float:
            """From so many intervals ahead, with so much done by then."""
            most_s = soonest[at:] + (idle_s - done_s)
            return _taut(latest[at:] - done_s, most_s, self._ahead_s[: _HORIZON - at], usual)

        # Until an order could arrive, there are only the workers that are here or on their way.
        kept, done_s, sizes = 0.0, 0.0, list(self._sizes)
        for at in range(lead):
            ready = min(sizes[at:])
            kept = max(kept, level(at, done_s, ready))
            done_s = min(soonest[at], done_s + terms.interval_s * min(ready, math.ceil(kept)))
        settled = self._style.kept * sum(job.workers for job in seen.jobs if job.resize_s)
        return max(level(lead, done_s, seen.size), min(seen.size, max(kept, settled)))

    def _expect(self, job: "_Work", sign: int) -> None:
        interval_s = self._episode.terms.interval_s
        first = int(job.submit_s / interval_s)
        count = min(int(job.span_s / interval_s) + 2, self._to_come.shape[1] - first)
        after_s = interval_s * np.arange(first, first + count + 1) - job.submit_s
        work_s = np.diff(job.bounds(0, 1.0, job.submit_s, after_s, self._style))
        if job.allowed_s < interval_s:  # the size holds for a whole interval
            work_s[:] = (work_s[0] > 0) * work_s[0].sum()
        self._to_come[:, first : first + count] += sign * work_s


class _Work:
    """One job's true seconds and worker-seconds, by stage and by its count of workers."""

    def __init__(self, pace: StagedPace) -> None:
        job, counts = pace.job, range(1, pace.request.gpus + 1)
        self.submit_s, self._deadline_s, self._resize_s = (
            job.submit_s,
            pace.deadline_s,
            job.resize_s,
        )
        self.allowed_s = pace.deadline_s - job.submit_s
        self._times_s = np.array([[stage.time_s(n) for n in counts] for stage in job.stages])
        self._used = np.minimum([[stage.width] for stage in job.stages], [counts])
        self.span_s = max((1 + _LEISURE) * self.allowed_s, self._times_s[:, -1].sum())

    def bounds(
        self, stage: int, left: float, now_s: float, after_s: Floats, style: Style
    ) -> Floats:
        """The worker-seconds that it must have had by each time, and that it can have had."""
        times_s, used = self._times_s[stage:].copy(), self._used[stage:]
        times_s[0] *= left
        totals_s, time_s = times_s.sum(axis=0), self._deadline_s - now_s
        if totals_s[-1] > time_s:
            time_s = max(self.allowed_s, time_s + _LEISURE * self.allowed_s)
        time_s = style.margin * time_s - self._resize_s
        narrow, wide = _fewest(totals_s, time_s), _fewest(totals_s, time_s / style.haste)
        ends_s, works_s = [0.0], [0.0]
        for one_s, workers in zip(times_s[:, wide].tolist(), used[:, wide].tolist(), strict=True):
            ends_s.append(ends_s[-1] + one_s)
            works_s.append(works_s[-1] + one_s * workers)
        scale = style.padding * times_s[:, narrow].dot(used[:, narrow]) / (works_s[-1] or 1)
        if self.allowed_s < (interval_s := after_s[1] - after_s[0]):
            scale *= interval_s / max(time_s, ends_s[-1], 1e-3)
        shifted_s = np.array([after_s - max(0.0, time_s - ends_s[-1]), after_s])
        found: Floats = scale * np.interp(shifted_s, ends_s, works_s)
        return found


def _fewest(totals_s: Floats, time_s: float) -> int:
    """The place of the fewest workers that are in time, or else of the most."""
    at = int((totals_s <= time_s).argmax())
    return at if totals_s[at] <= time_s else len(totals_s) - 1


def _taut(least: Floats, most: Floats, after_s: Floats, slope: float) -> float:
    """The first slope of a string between two curves. It is `slope` if that never meets either."""
    low, high = np.maximum.accumulate(least / after_s), np.minimum.accumulate(most / after_s)
    if low[-1] <= high[-1] or not (at := int((low > high).argmax())):
        return float(max(low[-1] if low[-1] <= high[-1] else low[0], min(high[-1], slope)))
    return float(high[at - 1] if low[at] > high[at - 1] else low[at - 1])
