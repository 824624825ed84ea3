"""A replay over time, in a size that does not grow with the log."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from elastic.sim.metrics import JobResults
from elastic.tables import Floats, Ints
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
    """The jobs with the most work, in order of arrival."""
    gpus_by_job: list[list[float]]
    other_jobs: int
    other_gpus: list[float]
    waiting: list[float]
    """Jobs that have arrived and hold no GPU."""


def timeline_of(jobs: JobResults, rows: Ints, holdings: Sequence[float]) -> Timeline:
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

    # By the work asked for, so that every policy shows the same jobs.
    by_work = np.argsort(-jobs.one_gpu_length_s[done], kind="stable")
    shown, others = done[np.sort(by_work[:_MOST_JOBS])], done[by_work[_MOST_JOBS:]]
    present = Steps.summing(submit_s, finish_s, np.ones(len(done))).means(edges_s)
    running = Steps.summing(starts_s, ends_s, np.ones(len(gpus))).means(edges_s)
    return Timeline(
        edges_s=(edges_s - edges_s[0]).tolist(),
        job_ids=[jobs.job_id[row] for row in shown],
        gpus_by_job=[_tidy(held([row])) for row in shown],
        other_jobs=len(others),
        other_gpus=_tidy(held(others)),
        waiting=_tidy(present - running),
    )


def _tidy(levels: Floats) -> list[float]:
    tidied: list[float] = np.maximum(levels, 0).round(2).tolist()
    return tidied
