"""How the benchmark's cluster shares out its workers, whichever agent sizes it."""

import math
from collections.abc import Callable

from elastic.bench.interface import JobView
from elastic.sched import Cluster, Job, Policy

_MARGIN = 0.85  # of the time to a deadline, since estimates err
_WORTH_A_RESTART = 1.5


class EarliestDeadline(Policy):
    """Each job that can still be on time gets what that takes, soonest first. The rest is spread.

    It sees the same estimates as agents do.
    """

    def __init__(self, view_of: Callable[[Job, float], JobView]) -> None:
        self._view_of = view_of

    def schedule(self, cluster: Cluster) -> None:
        views = {job: self._view_of(job, cluster.now_s) for job in cluster.jobs}
        room, shares = cluster.gpus, {}
        for job in sorted(views, key=lambda job: job.deadline_s or 0):
            shares[job] = share = min(room, _needed(views[job]))
            room -= share
        for job, view in views.items():
            if view.resize_s and 0 < view.workers - shares[job] <= room:
                room, shares[job] = room - (view.workers - shares[job]), view.workers

        wanting = sorted(views, key=lambda job: views[job].demand - shares[job])
        for left, job in zip(range(len(wanting), 0, -1), wanting, strict=True):
            view = views[job]
            more = min(view.demand - shares[job], -(-room // left))
            would_restart = view.resize_s and shares[job] == view.workers > 0
            if not would_restart or shares[job] + more >= _WORTH_A_RESTART * view.workers:
                room, shares[job] = room - more, shares[job] + more

        for job in sorted(shares, key=lambda job: shares[job] - job.gpus):
            if not shares[job] and job.gpus:
                cluster.preempt(job, reason="jobs that are due sooner need its workers")
            elif shares[job] != job.gpus:
                cluster.run(job, shares[job], reason="its deadline, and its share of the rest")


def _needed(view: JobView) -> int:
    """None for a job that would be late even on all that it can use."""
    if view.resize_s and view.workers_within(_MARGIN * view.deadline_in_s) <= view.workers:
        return view.workers
    needed = view.workers_within(_MARGIN * view.deadline_in_s - view.resize_s)
    if needed == math.inf:
        return view.demand if view.curve[-1][1] * _MARGIN <= view.deadline_in_s else 0
    return min(view.demand, max(1, math.ceil(needed)))
