"""The moment at which a replay's queue was longest, and who held the GPUs then."""

from itertools import pairwise
from typing import TypedDict

import numpy as np

from elastic.common.tables import Floats, Ints
from elastic.sched.sim.metrics import JobResults
from elastic.sched.sim.progress import SAME_TIME_S
from elastic.traces.steps import Steps

_MOST_HOLDERS = 5
_EDGE_ROUNDING_S = 5e-4  # a timeline gives its edges to the millisecond


# These are plain dictionaries, since a comparison keeps its timelines as JSON.
class Holder(TypedDict):
    job_id: str
    gpus: int
    start_s: float
    """When the job first ran. Times are from the first submission."""
    finish_s: float


class Peak(TypedDict):
    time_s: float
    """The first moment with so many waiting."""
    waiting: int
    held_gpus: int
    running: int
    holders: list[Holder]
    """The largest few, with the GPUs that each held at that moment."""


class Queue:
    """The jobs that have arrived and hold no GPU, of those that complete."""

    def __init__(self, jobs: JobResults, zero_s: float, rows: Ints, holdings: Floats) -> None:
        """For each time that the job in `rows` held GPUs, `holdings` has a start, end and count."""
        self._jobs, self._zero_s = jobs, zero_s
        done = jobs.status == "completed"
        self._rows = rows[done[rows]]
        self._starts_s, self._ends_s, self._gpus = holdings[done[rows]].T
        self.steps = Steps.summing(
            np.r_[jobs.submit_time[done], self._starts_s],
            np.r_[jobs.finish_time[done], self._ends_s],
            np.r_[np.ones(done.sum()), -np.ones(len(self._rows))],
        )
        # Between the events of one moment, a job that starts at once would seem to wait.
        lasts = np.diff(self.steps.times_s) > SAME_TIME_S
        self._from_s, self._to_s = self.steps.times_s[:-1][lasts], self.steps.times_s[1:][lasts]
        self._levels = self.steps.levels[lasts]

    def most(self, edges_s: Floats) -> Floats:
        """The most that waited between each edge and the next."""
        periods = (self._steps_in(*period) for period in pairwise(edges_s))
        return np.array([self._levels[steps].max(initial=0) for steps in periods])

    def peak(self, start_s: float, end_s: float) -> tuple[Peak | None, list[int]]:
        """Within a period, and with the rows of its largest holders."""
        steps = self._steps_in(start_s, end_s)
        if not self._levels[steps].any():
            return None, []
        at = steps.start + self._levels[steps].argmax()
        now_s = (self._from_s[at] + self._to_s[at]) / 2
        running = (self._starts_s <= now_s) & (now_s < self._ends_s)
        rows, gpus = self._rows[running], self._gpus[running]
        largest = np.lexsort((rows, -gpus))[:_MOST_HOLDERS]
        peak = Peak(
            time_s=float(self._from_s[at] - self._zero_s),
            waiting=int(self._levels[at]),
            held_gpus=int(gpus.sum()),
            running=len(rows),
            holders=[self.holder(rows[one], gpus[one]) for one in largest],
        )
        return peak, rows[largest].tolist()

    def holder(self, row: int, gpus: float) -> Holder:
        return Holder(
            job_id=self._jobs.job_id[row],
            gpus=int(gpus),
            start_s=float(self._jobs.start_time[row] - self._zero_s),
            finish_s=float(self._jobs.finish_time[row] - self._zero_s),
        )

    def _steps_in(self, start_s: float, end_s: float) -> slice:
        first = np.searchsorted(self._to_s, start_s + _EDGE_ROUNDING_S, "right")
        return slice(first, np.searchsorted(self._from_s, end_s - _EDGE_ROUNDING_S))
