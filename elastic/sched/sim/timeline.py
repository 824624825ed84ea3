"""A replay over time, in a size that does not grow with the log."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from elastic.common.tables import Floats, Ints
from elastic.sched.sim.metrics import JobResults
from elastic.sched.sim.peak import Holder, Peak, Queue
from elastic.traces.steps import Steps

_MOST_PERIODS = 500
_MOST_JOBS = 60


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
    submit_s = jobs.submit_time[done]
    zero_s = jobs.submit_time[rows[0]] if len(rows) else 0.0
    edges_s = np.unique(np.concatenate([[zero_s], submit_s, starts_s, ends_s]).round(3))
    if not 1 < len(edges_s) <= _MOST_PERIODS:
        edges_s = np.linspace(zero_s, max(edges_s[-1], zero_s + 1), _MOST_PERIODS + 1)

    def held(chosen: Sequence[int] | Ints) -> Floats:
        mine = np.isin(row_of, chosen)
        return Steps.summing(starts_s[mine], ends_s[mine], gpus[mine]).means(edges_s)

    queue = Queue(jobs, zero_s, row_of, np.c_[starts_s, ends_s, gpus])
    means = queue.steps.means(edges_s)
    peak, largest = queue.peak(edges_s[0], edges_s[-1])
    # A burst of submissions may top the queue for a minute, and hide the day that hurt most.
    sustained, also = queue.peak(*edges_s[means.argmax() :][:2])
    if len(edges_s) <= _MOST_PERIODS or also[:1] == largest[:1]:
        sustained, also = None, []

    # By the work asked for, so that every policy shows much the same jobs.
    is_holder = np.isin(done, largest + also)
    ranks = np.lexsort((-jobs.one_gpu_length_s[done], ~is_holder))
    shown, others = done[np.sort(ranks[:_MOST_JOBS])], done[ranks[_MOST_JOBS:]]
    return Timeline(
        edges_s=(edges_s - edges_s[0]).tolist(),
        job_ids=[jobs.job_id[row] for row in shown],
        gpus_by_job=[_tidy(held([row])) for row in shown],
        other_jobs=len(others),
        other_gpus=_tidy(held(others)),
        waiting=_tidy(means),
        most_waiting=_tidy(queue.most(edges_s)),
        runs=[queue.holder(row, gpus[row_of == row].max(initial=0)) for row in shown],
        peak=peak,
        sustained_peak=sustained,
        first_submit_s=float(zero_s),
        epoch_s=epoch_s,
    )


def _tidy(levels: Floats) -> list[float]:
    tidied: list[float] = np.maximum(levels, 0).round(2).tolist()
    return tidied
