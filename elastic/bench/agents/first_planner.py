"""The planner that tunings of format version 1 were made for, and so select. It must not change."""

import math
from collections import deque
from dataclasses import dataclass, field

from elastic.bench.interface import Action, Agent, JobView, Observation

_LOAD_WINDOW_S = 1200.0
_CAUTION = 1.2  # estimates err, so it plans to finish early
_WORTH_A_RESTART = 1.6
TUNED = {
    "etl": {"pooling": 1.087, "reserve": 1.432, "patience_s": 118.855},
    "queries": {"pooling": 0.869, "reserve": 3.421, "patience_s": 68.53},
    "training": {"pooling": 0.656, "reserve": 0.343, "patience_s": 14.725},
    "graph": {"pooling": 0.959, "reserve": 1.947, "patience_s": 147.888},
    "streaming": {"pooling": 0.5, "reserve": 1.732, "patience_s": 72.168},
    "mixed": {"pooling": 0.959, "reserve": 1.947, "patience_s": 147.888},
}


@dataclass
class FirstPlanner(Agent):
    """Sizes the cluster for the moment when an order placed now would arrive."""

    pooling: float = 0.9
    """Of the needs of jobs that resize freely. They are seldom all at their widest at once."""
    reserve: float = 1.0
    """Of the load of jobs too urgent to wait for an order: so many times is kept at hand."""
    patience_s: float = 45.0
    _needs: deque[tuple[float, float]] = field(default_factory=deque, init=False)
    _urgent_s: deque[tuple[float, float]] = field(default_factory=deque, init=False)

    def decide(self, seen: Observation) -> Action:
        terms = seen.terms
        lead_s = terms.provisioning_s + terms.interval_s
        needs = [(self._need(job), job) for job in seen.jobs]
        lasting = sum(need for need, job in needs if not 0 <= job.deadline_in_s < lead_s)
        _remember(self._needs, seen.time_s, lasting, self.patience_s)
        lasting = max(need for _, need in self._needs)

        # The share of each new job's work that must be done before an order could help it.
        new = (job for job in seen.jobs if job.age_s < terms.interval_s)
        work_s = sum(j.curve[0][1] * lead_s / max(lead_s, j.age_s + j.deadline_in_s) for j in new)
        _remember(self._urgent_s, seen.time_s, work_s, _LOAD_WINDOW_S)
        load = sum(work_s for _, work_s in self._urgent_s) / len(self._urgent_s) / terms.interval_s
        if seen.time_s < 2 * lead_s:  # too little has been seen to go down on
            load = max(load, (seen.size - lasting) / self.reserve)

        target = lasting + self.reserve * load
        target = max(target, min(seen.size, sum(need for need, _ in needs)))
        if seen.size - max(1.0, 0.06 * seen.size) < target <= 1.03 * seen.size:
            target = seen.size
        cause = "the jobs' deadlines need" if lasting >= 1 and seen.jobs else "earlier jobs needed"
        reason = f"{cause} {lasting:.0f}, and {self.reserve * load:.0f} are a reserve"
        return Action.towards(target, seen, reason)

    def _need(self, job: JobView) -> float:
        within_s = job.deadline_in_s / _CAUTION
        need = job.workers_within(within_s)
        if job.resize_s and need <= job.workers <= _WORTH_A_RESTART * need + 1:
            return job.workers
        if job.resize_s:
            need = job.workers_within(within_s - job.resize_s)
        if need < math.inf:
            return math.ceil(need) if job.resize_s else self.pooling * need
        # One that cannot be on time is finished at leisure.
        return job.curve[-1][0] if job.curve[-1][1] <= 1.1 * job.deadline_in_s else 1.0


def _remember(
    series: deque[tuple[float, float]], now_s: float, value: float, window_s: float
) -> None:
    if series and series[-1][0] == now_s:
        series.pop()
    series.append((now_s, value))
    while series[0][0] < now_s - window_s:
        series.popleft()
