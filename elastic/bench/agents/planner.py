"""The planner, our own agent. It keeps each job narrow, which wastes least, and orders seldom."""

import math
from collections import deque
from dataclasses import dataclass

from elastic.bench.interface import Action, Agent, JobView, Observation


class _Constants:
    """The parameters that are the same on every workload. A search on 120 seeds found them."""

    safety_factor = 1.64
    """A job is planned to run this many times faster than its deadline needs. `pooling` does not
    cancel it, since a job that is nearly at its full width gets relatively more."""
    restart_safety_factor = 1.36
    """The safety factor of a job that must restart to be resized."""
    hopeless_ratio = 1.38
    """A job is given up as late when its fastest run needs this multiple of the time it has."""
    late_extension = 1.86
    """Such a job gets this multiple of its allowed time, beyond its deadline."""
    width_exponent = 0.25
    """How strongly wide jobs are cut back. They waste more, and their misses count no more."""
    fade_in_leads = 0.35
    """An order counts in full for a job that is due this many lead times after it would arrive."""
    load_window_s = 2400.0
    """The time over which the load of urgent work is averaged."""
    load_sigmas = 2.24
    """The peak of that load is this many standard deviations above its mean."""
    borrowed_share = 0.32
    """The share of the other jobs' workers that urgent jobs can borrow."""
    target_miss_rate = 0.037
    """The share of deadlines that the planner aims to miss at most."""
    miss_gain = 0.06
    """How strongly the spare workers follow the misses, above or below that rate."""
    alarm_gain = 0.22
    """How strongly all needs rise once there are more misses than chance explains."""
    min_release = 1.38
    """A surplus of up to this many workers is kept."""
    release_share = 0.53
    """The share of a larger surplus that is given back at each decision."""
    min_growth = 1.016
    """Nothing is ordered unless the target is above this multiple of the size."""


@dataclass
class Planner(Agent):
    """Sizes the cluster for the moment when an order placed now would arrive.

    The target is what the present jobs will need then to meet their deadlines, plus spare workers
    for new jobs that will be due before any order could help them.
    """

    pooling: float = 0.8
    """The share of the jobs' summed needs to provide. They are seldom all at their widest."""
    reserve: float = 0.6
    """The spare workers, as a share of the peak load of work that cannot wait for an order."""
    least_reserve: float = 0.0
    """The fewest spare workers."""
    patience_s: float = 60.0
    """How long a need is remembered, since the next job may want its workers."""

    def __post_init__(self) -> None:
        self._urgent_load = _UrgentLoad()
        self._misses = _MissCounter()
        self._recent_needs: deque[tuple[float, float]] = deque()
        self._sum_of_needs, self._count_of_needs = 0.0, 0
        self._last_time_s = -math.inf

    def decide(self, seen: Observation) -> Action:
        late_need = present_need = held_by_restarting = 0.0
        elastic_needs, restarting_needs = [], []
        for job in seen.jobs:
            if job.fastest_s > _Constants.hopeless_ratio * job.deadline_in_s:
                late_need += _need_of_late_job(job)
            elif job.resize_s:
                restarting_needs.append(_need_with_restart(job, seen))
                held_by_restarting += job.workers
            else:
                need = job.need_within(job.deadline_in_s / _Constants.safety_factor)
                present_need += min(job.demand, need)
                if job.deadline_in_s >= seen.terms.lead_s:
                    elastic_needs.append(_need_after_order(job, need, seen))
        if seen.time_s > self._last_time_s:  # a probe asks twice about the same moment
            self._last_time_s = seen.time_s
            self._urgent_load.update(seen)
            self._misses.update(seen)
            self._sum_of_needs += sum(elastic_needs)
            self._count_of_needs += len(elastic_needs)

        alarm = math.exp(_Constants.alarm_gain * max(0.0, self._misses.excess - 1))
        share = self.pooling * math.sqrt(alarm)
        elastic_need = share * self._sum_favouring_narrow_jobs(elastic_needs)
        needed = self._recent_maximum(elastic_need + share * sum(restarting_needs), seen.time_s)
        spare = max(self.least_reserve, self.reserve * self._urgent_load.peak)
        spare = spare * math.exp(_Constants.miss_gain * self._misses.excess) * alarm
        target = needed + max(late_need, spare - _Constants.borrowed_share * min(needed, spare))
        # Workers that are in use stay. To take one from a training job would restart it.
        target = max(target, min(seen.size, max(present_need, elastic_need) + held_by_restarting))

        if elastic_needs or restarting_needs:
            reason = f"the jobs' deadlines need {needed:.0f}, and {spare:.0f} are spare"
        else:
            reason = f"{spare:.0f} are spare, and {needed + late_need:.0f} are for earlier jobs"
        is_steady = bool(restarting_needs) and not (present_need or elastic_needs)
        return Action.towards(_damp(target, seen.size, is_steady=is_steady), seen, reason)

    def _sum_favouring_narrow_jobs(self, needs: list[float]) -> float:
        """The sum of the needs, each moved a little towards the mean need of the run so far."""
        mean, exponent = self._sum_of_needs / (self._count_of_needs or 1), _Constants.width_exponent
        return sum(need * math.pow((mean + 1) / (need + 1), exponent) for need in needs)

    def _recent_maximum(self, need: float, now_s: float) -> float:
        """Record a need, and return the highest of the last `patience_s`."""
        recent = self._recent_needs  # pairs of a time and a need, in falling order of need
        while recent and recent[-1][1] <= need:
            recent.pop()
        recent.append((now_s, need))
        while recent[0][0] < now_s - self.patience_s:
            recent.popleft()
        return recent[0][1]


class _UrgentLoad:
    """A moving estimate of the workers that new jobs use before an order could reach them.

    Campbell's theorem gives its mean and variance from the jobs that have arrived.
    """

    def __init__(self) -> None:
        self._mean = self._variance = 0.0
        self._decisions = 0

    @property
    def peak(self) -> float:
        return self._mean + _Constants.load_sigmas * math.sqrt(self._variance)

    def update(self, seen: Observation) -> None:
        mean, variance, interval_s = 0.0, 0.0, seen.terms.interval_s
        for job in seen.jobs:
            if job.age_s < interval_s and job.allowed_s > 0:
                workers = job.work_left_s / job.allowed_s
                urgent_s = min(job.allowed_s, seen.terms.lead_s)
                mean += workers * urgent_s / interval_s
                variance += workers**2 * urgent_s / interval_s
        self._decisions += 1
        weight = min(1.0, max(1 / self._decisions, interval_s / _Constants.load_window_s))
        self._mean += weight * (mean - self._mean)
        self._variance += weight * (variance - self._variance)


class _MissCounter:
    """Counts the deadlines that seem missed. A job may end between decisions, so it must guess."""

    def __init__(self) -> None:
        self._jobs = self._missed = 0
        self._late_ids: set[str] = set()

    @property
    def excess(self) -> float:
        """The misses above the target rate, in units of about 2.5 standard deviations."""
        surplus = self._missed - _Constants.target_miss_rate * self._jobs
        return max(-1.0, min(5.0, 2 * surplus / math.sqrt(self._jobs + 20)))

    def update(self, seen: Observation) -> None:
        late_ids = set()
        for job in seen.jobs:
            if job.deadline_in_s >= seen.terms.interval_s:
                continue
            if (
                job.job_id in self._late_ids
                or _time_left_s(job, job.workers) > 1.1 * job.deadline_in_s
            ):
                late_ids.add(job.job_id)
        self._jobs += seen.history[-1].arrivals
        self._missed += len(late_ids - self._late_ids)
        self._late_ids = late_ids


def _time_left_s(job: JobView, workers: float) -> float:
    """A job's estimated time left on this many workers: the inverse of `workers_within`."""
    fewer, slower = 0, 0.0
    for count, left_s in job.curve:
        if count >= workers and left_s:
            speed = slower + (1 / left_s - slower) * (workers - fewer) / (count - fewer)
            return 1 / speed if speed else math.inf
        fewer, slower = count, 1 / left_s if left_s else 0.0
    return job.fastest_s


def _need_of_late_job(job: JobView) -> float:
    """The few workers that finish a job in good time after a deadline that it cannot meet."""
    allowed_s = max(1.0, job.allowed_s)
    time_s = max(allowed_s, job.deadline_in_s + _Constants.late_extension * allowed_s)
    return min(job.max_workers, job.work_left_s / time_s)


def _need_with_restart(job: JobView, seen: Observation) -> float:
    """The workers that a job needs if it must wait for an order, and then restart."""
    if job.deadline_in_s < seen.terms.lead_s + job.resize_s:
        return job.workers
    time_s = job.deadline_in_s / _Constants.restart_safety_factor
    return job.need_within(time_s - job.resize_s - seen.terms.provisioning_s)


def _need_after_order(job: JobView, present_need: float, seen: Observation) -> float:
    """The workers that a job will need when an order arrives, if it goes on as it is until then."""
    delay_s, lead_s, time_s = seen.terms.provisioning_s, seen.terms.lead_s, job.deadline_in_s
    workers = max(job.workers, present_need) if job.workers >= job.demand else job.workers
    share_left = 1 - delay_s / (_time_left_s(job, workers) or 1e-9)
    if share_left <= 0.01:
        return 0.0
    need = job.need_within((time_s - delay_s) / _Constants.safety_factor / share_left)
    # A narrow stage says more of what comes next, the nearer that the job is to its end.
    need -= max(0.0, need - job.demand) * lead_s / time_s
    return need * min(1.0, (time_s - lead_s) / (_Constants.fade_in_leads * lead_s))


def _damp(target: float, size: int, *, is_steady: bool) -> int:
    """The next size on the way to a target. A worker given back costs an order to get again.

    A surplus goes at once only if the need `is_steady`, as when all the jobs are training.
    """
    if target < size and not is_steady:
        if size - target <= _Constants.min_release:
            return size
        target = size - _Constants.release_share * (size - target)
    return size if size <= target <= _Constants.min_growth * size else math.ceil(target - 0.5)
