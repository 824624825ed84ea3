"""The step times that running jobs report: the truth, with a little noise."""

import math
from heapq import heappop, heappush
from itertools import count
from random import Random

from elastic.sched.job import Job
from elastic.sched.state import ClusterState

NOISE = 0.03
_LEAST_S, _LEAST_STEPS = 20.0, 3  # to time a step


class Reports:
    """One from each job, soon after each change of its placement or batch."""

    def __init__(self, state: ClusterState, seed: int) -> None:
        self._state, self._random, self._turns = state, Random(seed), count()
        self._due: list[tuple[float, int, Job, float]] = []
        self._latest: dict[Job, int] = {}

    def expect(self, job: Job, now_s: float, step_s: float) -> None:
        """The job has begun to run in another way."""
        resume_s = max(now_s, job.placed_s + job.restart_delay_s)
        self._latest[job] = turn = next(self._turns)
        heappush(self._due, (resume_s + max(_LEAST_S, _LEAST_STEPS * step_s), turn, job, step_s))

    def next_s(self) -> float:
        while self._due:
            due_s, turn, job, _ = self._due[0]
            if job.gpus and self._latest.get(job) == turn:
                return due_s
            heappop(self._due)
            if self._latest.get(job) == turn:
                del self._latest[job]
        return math.inf

    def deliver(self, now_s: float) -> None:
        while self.next_s() <= now_s:
            *_, job, step_s = heappop(self._due)
            del self._latest[job]
            self._state.report_step_time(job, step_s * self._random.lognormvariate(0, NOISE))
