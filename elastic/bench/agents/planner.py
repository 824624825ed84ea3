"""Our agent: just enough workers for every deadline, since narrow jobs waste the least."""

import math
from collections import deque
from dataclasses import dataclass, field

from elastic.bench.interface import Action, Agent, JobView, Observation

_RESERVE_WINDOW_S = 1200.0
_WORTH_A_RESTART = 1.6


@dataclass
class Planner(Agent):
    """Sizes the cluster for the moment when an order placed now would arrive."""

    caution: float = 1.15
    """It plans as if jobs had so many times the work that is estimated."""
    reserve: float = 1.0
    """Of the recent need of jobs too urgent to wait for an order: so many times is kept at hand."""
    patience_s: float = 60.0
    _needs: deque[tuple[float, float]] = field(default_factory=deque, init=False)
    _urgent: deque[tuple[float, float]] = field(default_factory=deque, init=False)

    def decide(self, seen: Observation) -> Action:
        lead_s = seen.terms.provisioning_s + seen.terms.interval_s
        lasting = urgent = 0.0
        for job in seen.jobs:
            need = self._need(job)
            # A job that was submitted with little slack stands for those that are about to be.
            share = min(1.0, 2 * lead_s / max(job.age_s + job.deadline_in_s, 1e-9))
            lasting += need * (1 - share) * (job.deadline_in_s > lead_s or job.deadline_in_s < 0)
            urgent += need * share

        _remember(self._urgent, seen.time_s, urgent, _RESERVE_WINDOW_S)
        _remember(self._needs, seen.time_s, lasting, self.patience_s)
        levels = [level for _, level in self._urgent]
        mean = sum(levels) / len(levels)
        spread = math.sqrt(sum((level - mean) ** 2 for level in levels) / len(levels))
        lately = sum(levels[-8:]) / len(levels[-8:])
        reserve = self.reserve * ((mean + lately) / 2 + spread / 2)
        lasting = max(need for _, need in self._needs)
        target = lasting + reserve
        if seen.size - max(1.0, 0.08 * seen.size) < target <= seen.size + 0.03 * seen.size:
            target = seen.size
        cause = "the jobs' deadlines need" if seen.jobs else "earlier jobs needed"
        return Action.towards(
            target, seen, f"{cause} {lasting:.0f}, and {reserve:.0f} are a reserve"
        )

    def _need(self, job: JobView) -> float:
        within_s = job.deadline_in_s / self.caution
        need = job.workers_within(within_s)
        if job.resize_s and need <= job.workers <= _WORTH_A_RESTART * need + 1:
            return job.workers
        if job.resize_s:
            need = job.workers_within(within_s - job.resize_s)
        if need < math.inf:
            return max(1.0, need) if job.resize_s else need
        # One that cannot be on time is finished at leisure.
        return job.curve[-1][0] if job.curve[-1][1] <= 1.1 * job.deadline_in_s else 1.0


def _remember(
    series: deque[tuple[float, float]], now_s: float, value: float, window_s: float
) -> None:
    series.append((now_s, value))
    while series[0][0] < now_s - window_s:
        series.popleft()
