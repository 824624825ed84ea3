"""A replay over time, in a size that does not grow with the log: who held GPUs, and who waited."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypedDict

import numpy as np

from elastic.common.tables import Floats, Ints
from elastic.sched.sim.metrics import JobResults
from elastic.sched.sim.progress import SAME_TIME_S
from elastic.traces.steps import Steps

_MOST_PERIODS = 500
_MOST_JOBS = 60
_MOST_HOLDERS = 5
_EDGE_ROUNDING_S = 5e-4  # a timeline gives its edges to the millisecond


# These two are plain dictionaries, since a comparison keeps its timelines as JSON.
class Holder(TypedDict):
    """A job that held GPUs, with its first start and its finish from the first submission."""

    job_id: str
    gpus: int
    start_s: float
    finish_s: float


class Peak(TypedDict):
    """The first moment at which the queue was longest, and the jobs that were running then."""

    time_s: float
    waiting: int
    held_gpus: int
    running: int
    holders: list[Holder]
    """The largest few running jobs, with the GPUs that each held at that moment."""


@dataclass(frozen=True)
class Timeline:
    """The GPUs that jobs held, and the length of the queue, over the time of a replay.

    Time is cut into at most 500 periods, and each list of levels has a value for each period. A
    short replay has an edge at every change, so its levels are exact. Only completed jobs count.

    Attributes:
        edges_s: The edges of the periods, in seconds from the first submission.
        job_ids: Up to 60 jobs that are shown one by one, in order of arrival. They are the largest
            at the queue's peak, and those with the most work.
        gpus_by_job: For each of `job_ids`, the average GPUs that it held in each period.
        other_jobs: The count of the jobs that are not in `job_ids`.
        other_gpus: The average GPUs that those held together, in each period.
        waiting: The average count of jobs that had arrived and held no GPU, in each period.
        most_waiting: The highest such count in each period.
        runs: For each of `job_ids`, its start, its finish and the most GPUs that it held.
        peak: The moment at which the queue was longest. None if no job waited.
        first_submit_s: The first submission, on the trace's clock.
        epoch_s: The trace's time zero in seconds since 1970, if that is known.
    """

    edges_s: list[float]
    job_ids: list[str]
    gpus_by_job: list[list[float]]
    other_jobs: int
    other_gpus: list[float]
    waiting: list[float]
    most_waiting: list[float]
    runs: list[Holder]
    peak: Peak | None
    first_submit_s: float
    epoch_s: float | None

    @property
    def start_epoch_s(self) -> float | None:
        """The first submission in seconds since 1970, if the trace has dates."""
        return None if self.epoch_s is None else self.epoch_s + self.first_submit_s


def timeline_of(
    jobs: JobResults, rows: Ints, holdings: Sequence[float], epoch_s: float | None = None
) -> Timeline:
    """Build the timeline of a replay or of a live run.

    Args:
        jobs: Each job's results.
        rows: Each job's row in `jobs`, in order of arrival.
        holdings: Four numbers for each placement: its job's index in `rows`, start, end and GPUs.
        epoch_s: The trace's time zero in seconds since 1970, if that is known.
    """
    placements = np.asarray(holdings).reshape(-1, 4)
    completed = rows[jobs.status[rows] == "completed"]
    zero_s = jobs.submit_time[rows[0]] if len(rows) else 0.0
    changes_s = np.r_[zero_s, jobs.submit_time[completed], placements[:, 1:3].ravel()]
    edges_s = np.unique(changes_s.round(3))
    if not 1 < len(edges_s) <= _MOST_PERIODS:
        edges_s = np.linspace(zero_s, max(edges_s[-1], zero_s + 1), _MOST_PERIODS + 1)

    history = _History(jobs, zero_s, rows[placements[:, 0].astype(int)], placements[:, 1:])
    mean_waiting = history.waiting.means(edges_s)
    peak, peak_rows = history.peak(edges_s[0], edges_s[-1])

    # By the work asked for, so that every policy shows much the same jobs.
    is_at_peak = np.isin(completed, peak_rows)
    ranks = np.lexsort((-jobs.one_gpu_length_s[completed], ~is_at_peak))
    shown, others = completed[np.sort(ranks[:_MOST_JOBS])], completed[ranks[_MOST_JOBS:]]
    return Timeline(
        edges_s=(edges_s - edges_s[0]).tolist(),
        job_ids=[jobs.job_id[row] for row in shown],
        gpus_by_job=[_rounded(history.held_by([row]).means(edges_s)) for row in shown],
        other_jobs=len(others),
        other_gpus=_rounded(history.held_by(others).means(edges_s)),
        waiting=_rounded(mean_waiting),
        most_waiting=[history.most_waiting(*period) for period in pairwise(edges_s)],
        runs=[history.holder(row, history.most_held_by(row)) for row in shown],
        peak=peak,
        first_submit_s=float(zero_s),
        epoch_s=epoch_s,
    )


class _History:
    """The completed jobs' placements and waits, event by event.

    Each row of `placements` has a start, an end and a count of GPUs, and `rows` has its job's row.
    """

    def __init__(self, jobs: JobResults, zero_s: float, rows: Ints, placements: Floats) -> None:
        self._jobs, self._zero_s = jobs, zero_s
        is_completed = jobs.status == "completed"
        self._rows = rows[is_completed[rows]]
        self._starts_s, self._ends_s, self._gpus = placements[is_completed[rows]].T
        self.waiting = Steps.summing(
            np.r_[jobs.submit_time[is_completed], self._starts_s],
            np.r_[jobs.finish_time[is_completed], self._ends_s],
            np.r_[np.ones(is_completed.sum()), -np.ones(len(self._rows))],
        )
        # Between the events of one moment, a job that starts at once would seem to wait.
        times_s, lasts = self.waiting.times_s, np.diff(self.waiting.times_s) > SAME_TIME_S
        self._from_s, self._to_s = times_s[:-1][lasts], times_s[1:][lasts]
        self._queue_lengths = self.waiting.levels[lasts]

    def held_by(self, rows: Sequence[int] | Ints) -> Steps:
        """The GPUs that the jobs of these rows held together, over time."""
        is_theirs = np.isin(self._rows, rows)
        starts_s, ends_s = self._starts_s[is_theirs], self._ends_s[is_theirs]
        return Steps.summing(starts_s, ends_s, self._gpus[is_theirs])

    def most_held_by(self, row: int) -> float:
        return float(self._gpus[self._rows == row].max(initial=0))

    def most_waiting(self, start_s: float, end_s: float) -> float:
        return float(self._queue_lengths[self._steps_in(start_s, end_s)].max(initial=0))

    def peak(self, start_s: float, end_s: float) -> tuple[Peak | None, list[int]]:
        """The queue's peak within a period, and the rows of the largest jobs that ran then."""
        steps = self._steps_in(start_s, end_s)
        if not self._queue_lengths[steps].any():
            return None, []
        step = steps.start + self._queue_lengths[steps].argmax()
        now_s = (self._from_s[step] + self._to_s[step]) / 2
        is_running = (self._starts_s <= now_s) & (now_s < self._ends_s)
        rows, gpus = self._rows[is_running], self._gpus[is_running]
        largest = np.lexsort((rows, -gpus))[:_MOST_HOLDERS]
        peak = Peak(
            time_s=float(self._from_s[step] - self._zero_s),
            waiting=int(self._queue_lengths[step]),
            held_gpus=int(gpus.sum()),
            running=len(rows),
            holders=[self.holder(rows[index], gpus[index]) for index in largest],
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


def _rounded(levels: Floats) -> list[float]:
    rounded: list[float] = np.maximum(levels, 0).round(2).tolist()
    return rounded
