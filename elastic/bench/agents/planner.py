"""Our agent: few workers on each job, since narrow jobs waste the least, and few orders."""

import math
from collections import deque
from dataclasses import dataclass, field

from elastic.bench.interface import Action, Agent, JobView, Observation

# It plans to finish early, and then orders a share of that. The two do not cancel: a job that is
# nearly on its widest gets relatively more.
_CAUTION, _CAUTION_WITH_RESTARTS = 1.64, 1.36
_HOPELESS = 1.38  # its estimated time at full width, over the time that it has
_LEISURE = 1.86  # of its whole allowance, that a hopeless job is given beyond its deadline
_AGAINST_WIDTH = 0.25  # a wide job wastes more, and a miss counts the same as a narrow one's
_FADE_LEADS = 0.35  # over which an order stops being of use to a job
_LOAD_WINDOW_S = 2400.0
_LOAD_SIGMAS = 2.24
_OVERLAP = 0.32  # urgent jobs can borrow from the others
_WORTH_RELEASING, _WORTH_ORDERING = 1.38, 1.016
_RELEASED_SHARE = 0.53  # of a surplus, at each decision
_AIMED_MISSES = 0.037
_BY_EXCESS, _BY_ALARM = 0.06, 0.22


@dataclass
class Planner(Agent):
    """Sizes the cluster for the moment when an order placed now would arrive."""

    pooling: float = 0.8
    """Of the jobs' needs. They are seldom all at their widest at once."""
    reserve: float = 0.6
    """Of the peak load of work that is too urgent to wait for an order."""
    least_reserve: float = 0.0
    """In workers."""
    patience_s: float = 60.0
    """For which a need is remembered, since the next job may want its workers."""
    _needs: deque[tuple[float, float]] = field(default_factory=deque, init=False)
    _load: "_UrgentLoad" = field(default_factory=lambda: _UrgentLoad(), init=False)
    _misses: "_Misses" = field(default_factory=lambda: _Misses(), init=False)
    _sum_of_needs: float = field(default=0.0, init=False)
    _count_of_needs: int = field(default=0, init=False)
    _heard_s: float = field(default=-math.inf, init=False)

    def decide(self, seen: Observation) -> Action:
        if is_new := seen.time_s > self._heard_s:
            self._heard_s = seen.time_s
            self._load.hear(seen)
            self._misses.hear(seen)
        excess = self._misses.excess
        alarm = math.exp(_BY_ALARM * max(0.0, excess - 1))  # more misses than chance explains
        share = self.pooling * math.sqrt(alarm)
        late = now = settled = 0.0
        free, restarting = list[float](), list[float]()
        for job in seen.jobs:
            if job.curve[-1][1] > _HOPELESS * job.deadline_in_s:
                late += _at_leisure(job)
            elif job.resize_s:
                restarting.append(_with_restart(job, seen))
                settled += job.workers
            else:
                now += min(job.demand, need := _within(job, job.deadline_in_s / _CAUTION))
                free += _after_an_order(job, need, seen)
        flowing = share * self._narrowed(free, is_new=is_new)
        needed = self._highest_lately(flowing + share * sum(restarting), seen.time_s)

        spare = max(self.least_reserve, self.reserve * self._load.peak) * math.exp(
            _BY_EXCESS * excess
        )
        spare *= alarm
        target = needed + max(late, spare - _OVERLAP * min(needed, spare))
        # Workers that are in use stay. To take one from a training job would restart it.
        target = max(target, min(seen.size, max(now, flowing) + settled))
        reason = f"the jobs' deadlines need {needed:.0f}, and {spare:.0f} are spare"
        if not (free or restarting):
            reason = f"{spare:.0f} are spare, and {needed + late:.0f} are for earlier jobs"
        is_exact = bool(restarting) and not (now or free)
        return Action.towards(_damped(target, seen.size, is_exact=is_exact), seen, reason)

    def _narrowed(self, needs: list[float], *, is_new: bool) -> float:
        if is_new:
            self._sum_of_needs += sum(needs)
            self._count_of_needs += len(needs)
        usual = self._sum_of_needs / (self._count_of_needs or 1)
        return sum(need * math.pow((usual + 1) / (need + 1), _AGAINST_WIDTH) for need in needs)

    def _highest_lately(self, need: float, now_s: float) -> float:
        needs = self._needs
        while needs and needs[-1][1] <= need:
            needs.pop()
        needs.append((now_s, need))
        while needs[0][0] < now_s - self.patience_s:
            needs.popleft()
        return needs[0][1]


class _UrgentLoad:
    """The workers that new jobs use before an order could reach them. Campbell's theorem gives
    its mean and variance from the jobs that have come."""

    def __init__(self) -> None:
        self._mean = self._variance = 0.0
        self._decisions = 0

    @property
    def peak(self) -> float:
        return self._mean + _LOAD_SIGMAS * math.sqrt(self._variance)

    def hear(self, seen: Observation) -> None:
        mean, variance, interval_s = 0.0, 0.0, seen.terms.interval_s
        for job in seen.jobs:
            if job.age_s < interval_s and (allowed_s := job.age_s + job.deadline_in_s) > 0:
                rate, urgent_s = job.curve[0][1] / allowed_s, min(allowed_s, _lead_s(seen))
                mean += rate * urgent_s / interval_s
                variance += rate**2 * urgent_s / interval_s
        self._decisions += 1
        weight = min(1.0, max(1 / self._decisions, interval_s / _LOAD_WINDOW_S))
        self._mean += weight * (mean - self._mean)
        self._variance += weight * (variance - self._variance)


class _Misses:
    """As far as it can tell, since a job may end between two decisions."""

    def __init__(self) -> None:
        self._jobs = self._missed = 0
        self._late: set[str] = set()

    @property
    def excess(self) -> float:
        """Over its aim, in roughly 2.5 standard deviations."""
        return max(
            -1.0,
            min(5.0, 2 * (self._missed - _AIMED_MISSES * self._jobs) / math.sqrt(self._jobs + 20)),
        )

    def hear(self, seen: Observation) -> None:
        late = {
            job.job_id
            for job in seen.jobs
            if job.deadline_in_s < seen.terms.interval_s
            and (job.job_id in self._late or _left_s(job, job.workers) > 1.1 * job.deadline_in_s)
        }
        self._jobs += seen.history[-1].arrivals if seen.history else 0
        self._missed, self._late = self._missed + len(late - self._late), late


def _lead_s(seen: Observation) -> float:
    return seen.terms.provisioning_s + seen.terms.interval_s


def _within(job: JobView, time_s: float) -> float:
    return min(job.curve[-1][0], job.workers_within(time_s))


def _left_s(job: JobView, workers: float) -> float:
    """The inverse of `workers_within`."""
    fewer, slower = 0, 0.0
    for count, left_s in job.curve:
        if count >= workers and left_s:
            speed = slower + (1 / left_s - slower) * (workers - fewer) / (count - fewer)
            return 1 / speed if speed else math.inf
        fewer, slower = count, 1 / left_s if left_s else 0.0
    return job.curve[-1][1]


def _at_leisure(job: JobView) -> float:
    allowed_s = max(1.0, job.age_s + job.deadline_in_s)
    time_s = max(allowed_s, job.deadline_in_s + _LEISURE * allowed_s)
    return min(job.curve[-1][0], job.curve[0][1] / time_s)


def _with_restart(job: JobView, seen: Observation) -> float:
    if job.deadline_in_s < _lead_s(seen) + job.resize_s:
        return job.workers
    time_s = job.deadline_in_s / _CAUTION_WITH_RESTARTS
    return _within(job, time_s - job.resize_s - seen.terms.provisioning_s)


def _after_an_order(job: JobView, need_now: float, seen: Observation) -> list[float]:
    """What it will need then, having gone on as it is. Nothing if it is due by then."""
    delay_s, lead_s, time_s = seen.terms.provisioning_s, _lead_s(seen), job.deadline_in_s
    if time_s < lead_s:
        return []
    pace = max(job.workers, need_now) if job.workers >= job.demand else job.workers
    if (share_left := 1 - delay_s / (_left_s(job, pace) or 1e-9)) <= 0.01:
        return [0.0]
    need = _within(job, (time_s - delay_s) / _CAUTION / share_left)
    # A narrow stage says more of what comes next, the nearer that the job is to its end.
    need -= max(0.0, need - job.demand) * lead_s / time_s
    return [need * min(1.0, (time_s - lead_s) / (_FADE_LEADS * lead_s))]


def _damped(target: float, size: int, *, is_exact: bool) -> int:
    """A worker that is given back costs an order to get again."""
    if target < size and not is_exact:
        is_worth_it = size - target > _WORTH_RELEASING
        target = size - _RELEASED_SHARE * (size - target) * is_worth_it
    return size if size <= target <= _WORTH_ORDERING * size else math.ceil(target - 0.5)
