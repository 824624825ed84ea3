"""A replay over time, in a size that does not grow with the log."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from elastic.sim.metrics import JobResults
from elastic.sim.peak import Holder, Peak, highest, lasting
from elastic.tables import Floats, Ints
from elastic.traces.steps import Steps

_MOST_PERIODS = 500
_MOST_JOBS = 60
_MOST_HOLDERS = 5


@dataclass(frozen=True)
class Timeline:
    """Each list of levels has the average between each edge and the next.

    A short replay has an edge at every change, so that its levels are exact.
    """

    edges_s: list[float]
    """From the first submission."""
    job_ids: list[str]
    """The largest holders at the peaks, and the jobs with the most work, in order of arrival."""
    gpus_by_job: list[list[float]]
    other_jobs: int
    other_gpus: list[float]
    waiting: list[float]
    """Jobs that have arrived and hold no GPU."""
    most_waiting: list[float] = field(default_factory=list)
    """Not the average, but the most between each edge and the next."""
    runs: list[Holder] = field(default_factory=list)
    """For each of `job_ids`, with the most GPUs that it ever held."""
    peak: Peak | None = None
    """Of the queue, from every event. None if no job waited."""
    sustained_peak: Peak | None = None
    """The peak of the period with the highest average, if another job was the largest then."""
    first_submit_s: float = 0.0
    """On the trace's clock."""
    epoch_s: float | None = None
    """The trace's: its time zero in seconds since 1970, if that is known."""

    @property
    def peaks(self) -> list[Peak]:
        return [one for one in (self.peak, self.sustained_peak) if one]

    @property
    def start_epoch_s(self) -> float | None:
        return None if self.epoch_s is None else self.epoch_s + self.first_submit_s


def timeline_of(
    jobs: JobResults, rows: Ints, holdings: Sequence[float], epoch_s: float | None = None
) -> Timeline:
    """`rows` has the trace's row for each job index in the engine's `holdings`."""
    index, starts_s, ends_s, gpus = np.asarray(holdings).reshape(-1, 4).T
    row_of = rows[index.astype(int)]
    done = rows[jobs.status[rows] == "completed"]
    submit_s, finish_s = jobs.submit_time[done], jobs.finish_time[done]
    zero_s = jobs.submit_time[rows[0]] if len(rows) else 0.0
    edges_s = np.unique(np.concatenate([[zero_s], submit_s, starts_s, ends_s]).round(3))
    if not 1 < len(edges_s) <= _MOST_PERIODS:
        edges_s = np.linspace(zero_s, max(edges_s[-1], zero_s + 1), _MOST_PERIODS + 1)

    def held(chosen: Sequence[int] | Ints) -> Floats:
        mine = np.isin(row_of, chosen)
        return Steps.summing(starts_s[mine], ends_s[mine], gpus[mine]).means(edges_s)

    def holder(row: int, count: float) -> Holder:
        start_s, end_s = (float(at[row] - zero_s) for at in (jobs.start_time, jobs.finish_time))
        return Holder(job_id=jobs.job_id[row], gpus=int(count), start_s=start_s, finish_s=end_s)

    is_done = jobs.status[row_of] == "completed"
    waiting = Steps.summing(
        np.r_[submit_s, starts_s[is_done]],
        np.r_[finish_s, ends_s[is_done]],
        np.r_[np.ones(len(done)), -np.ones(is_done.sum())],
    )
    from_s, to_s, levels = lasting(waiting)
    means = waiting.means(edges_s)

    def peak_among(steps: Ints) -> tuple[Peak | None, Ints]:
        """With the rows of its largest holders."""
        if not levels[steps].any():
            return None, steps[:0]
        at = steps[levels[steps].argmax()]
        now_s = (from_s[at] + to_s[at]) / 2
        running = np.flatnonzero(is_done & (starts_s <= now_s) & (now_s < ends_s))
        largest = running[np.lexsort((row_of[running], -gpus[running]))][:_MOST_HOLDERS]
        return Peak(
            time_s=float(from_s[at] - zero_s),
            waiting=int(levels[at]),
            held_gpus=int(gpus[running].sum()),
            running=len(running),
            holders=[holder(row_of[one], gpus[one]) for one in largest],
        ), row_of[largest]

    peak, largest = peak_among(np.arange(len(levels)))
    # A burst of submissions may top the queue for a minute, and hide the day that hurt most.
    worst = means.argmax()
    sustained, also = peak_among(
        np.flatnonzero((from_s < edges_s[worst + 1]) & (to_s > edges_s[worst]))
    )
    is_even = len(edges_s) > _MOST_PERIODS
    if not is_even or list(also[:1]) == list(largest[:1]):
        sustained, also = None, also[:0]

    # By the work asked for, so that every policy shows much the same jobs.
    is_holder = np.isin(done, np.r_[largest, also])
    ranks = np.lexsort((-jobs.one_gpu_length_s[done], ~is_holder))
    shown, others = done[np.sort(ranks[:_MOST_JOBS])], done[ranks[_MOST_JOBS:]]
    return Timeline(
        edges_s=(edges_s - edges_s[0]).tolist(),
        job_ids=[jobs.job_id[row] for row in shown],
        gpus_by_job=[_tidy(held([row])) for row in shown],
        other_jobs=len(others),
        other_gpus=_tidy(held(others)),
        waiting=_tidy(means),
        most_waiting=_tidy(highest(waiting, edges_s)),
        runs=[holder(row, gpus[row_of == row].max(initial=0)) for row in shown],
        peak=peak,
        sustained_peak=sustained,
        first_submit_s=float(zero_s),
        epoch_s=epoch_s,
    )


def _tidy(levels: Floats) -> list[float]:
    tidied: list[float] = np.maximum(levels, 0).round(2).tolist()
    return tidied
