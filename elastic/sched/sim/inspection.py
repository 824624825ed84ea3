"""What a job log asks of a cluster, before any policy.

Its **demand** is the GPUs that would be in use if no job that may run ever waited.
"""

from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeAlias

import numpy as np

from elastic.clusters.spec import ClusterSpec
from elastic.common.defaults import GPUS_PER_NODE
from elastic.common.diagnostics import (
    ANY_ASSUMPTION,
    ANY_WARNING,
    ASSUMPTION,
    Diagnosed,
    Diagnostic,
)
from elastic.common.files import StrPath
from elastic.common.tables import Bools, Floats, Ints
from elastic.profiles.batching import fewest_nodes
from elastic.profiles.measurements import MAX_GPUS
from elastic.profiles.store import DEFAULT_DIRECTORY, ProfileStore
from elastic.sched.sim.workload import Arrivals, prepare
from elastic.traces.arrivals import Burstiness, burstiness_of
from elastic.traces.assignment import Assignment, assign_profiles
from elastic.traces.reader import nothing_to_replay
from elastic.traces.steps import Steps
from elastic.traces.trace import Trace

Spread: TypeAlias = dict[str, float]
"""A distribution, under the keys `mean`, `p50`, `p90`, `p99` and `max`."""

_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
_PERCENTILE = 90  # of the time, for which a cluster of an assumed size meets the demand


@dataclass(frozen=True)
class SizeClass:
    """The jobs of similar size in a log, from the smallest of them to the largest."""

    min_gpus: int
    max_gpus: int
    jobs: int
    gpu_hours: float
    median_duration_s: float


@dataclass(frozen=True)
class Inspection(Diagnosed):
    """A summary of a job log, with its `assumptions` and `warnings`.

    Every figure but `jobs` and `skipped` is over the jobs that can be replayed. Each distribution
    is a dictionary with the keys `mean`, `p50`, `p90`, `p99` and `max`.

    Attributes:
        source: Where the log came from.
        jobs: The jobs of the log. A requeued one counts once, with the hours of all its runs.
        usable: The jobs that can be replayed.
        skipped: The jobs that cannot, such as those that asked for no GPU.
        skipped_by_reason: How many were skipped for each reason.
        users: The count of distinct users.
        first_submit: The first submission in ISO 8601, if the log has dates.
        span_s: The time from the first submission to the last.
        gpu_hours: The jobs' GPUs times their durations.
        demand_gpus: The GPUs that would be in use if no job waited. Its percentiles are over the
            time that any would be.
        duration_s: The jobs' run times.
        logged_wait_s: The jobs' waits, if the log has them.
        sizes: The jobs in classes of 1 GPU, 2, 3 to 4, 5 to 8, and so on.
        burstiness: How evenly the jobs arrived.
        jobs_by_model: The count of jobs that name each profile or model, the commonest first.
    """

    source: str
    jobs: int
    usable: int
    skipped: int
    skipped_by_reason: dict[str, int]
    users: int
    first_submit: str | None
    span_s: float
    gpu_hours: float
    demand_gpus: Spread
    duration_s: Spread
    logged_wait_s: Spread | None
    sizes: list[SizeClass]
    burstiness: Burstiness
    jobs_by_model: dict[str, int]

    def summary(self) -> dict[str, Any]:
        """What `elastic inspect --json` prints."""
        return self._summary("assumptions", "warnings")


def inspect_trace(trace: Trace, *, profiles: StrPath = DEFAULT_DIRECTORY) -> Inspection:
    """Summarise a job log: its demand for GPUs, and its jobs' sizes, durations and arrivals.

    Args:
        trace: The jobs, from `read_trace`, `trace_from_columns` or `generate`.
        profiles: The folder of profiles. They time the jobs whose work is given in samples.

    Returns:
        The figures that `elastic inspect` prints.

    Raises:
        InputError: No job can be replayed, or a job names a profile that is not there.
    """
    assignment = assign_profiles(trace, ProfileStore(profiles), seed=0)
    arrivals = prepare(trace, assignment, ClusterSpec.uniform(MAX_GPUS, GPUS_PER_NODE))
    rows, length_s = arrivals.rows, arrivals.length_s
    if not len(rows):
        raise nothing_to_replay(trace, skipped=trace.skipped_by_reason(MAX_GPUS))
    is_job, earlier_runs = ~trace.is_earlier_run()[rows], int(trace.is_earlier_run().sum())
    gpus, submit_s, demand = trace.gpus[rows], trace.submit_time[rows], demand_of(arrivals)
    cards = trace.cards()[rows]
    mean_demand = float(demand.levels @ np.diff(demand.times_s) / (np.ptp(demand.times_s) or 1))
    demand_percentiles = {key: demand.percentile(percent) for key, percent in _PERCENTILES.items()}
    notes = [*trace.diagnostics, *assignment.select(*ANY_WARNING)]
    if jobs := np.isnan(trace.duration[rows]).sum():
        note = Diagnostic("sim.predicted_durations", ASSUMPTION, jobs=jobs, gpus=GPUS_PER_NODE)
        notes += [note, *assignment.select(*ANY_ASSUMPTION)]
    first_submit = None
    if trace.epoch_s is not None:
        first_submit = datetime.fromtimestamp(trace.epoch_s + submit_s[0], UTC).isoformat()
    # Jobs left over from before an export are no sample of arrivals, unless there are no others.
    in_window_s = submit_s[submit_s >= (trace.window_start_s or -np.inf)]
    models = Counter(trace.profile[row] or trace.model[row] for row in rows.tolist())
    return Inspection(
        source=trace.source,
        jobs=len(trace) - earlier_runs,
        usable=int(is_job.sum()),
        skipped=len(trace) - earlier_runs - int(is_job.sum()),
        skipped_by_reason=trace.skipped_by_reason(MAX_GPUS),
        users=len({trace.user[row] for row in rows.tolist()} - {""}),
        first_submit=first_submit,
        span_s=float(submit_s[-1] - submit_s[0]),
        gpu_hours=float(cards @ length_s) / 3600,
        demand_gpus={"mean": mean_demand, **demand_percentiles},
        duration_s=_spread(length_s),
        logged_wait_s=logged_wait_s(trace, rows),
        sizes=_size_classes(gpus, cards, length_s, is_job),
        burstiness=burstiness_of(in_window_s if in_window_s.size else submit_s),
        jobs_by_model={model: count for model, count in models.most_common() if model},
        diagnostics=notes,
    )


def logged_wait_s(trace: Trace, rows: Ints) -> Spread | None:
    """How long these rows' jobs really waited, if the log says."""
    if trace.logged_wait_s is None:
        return None
    wait_s = trace.logged_wait_s[rows]
    return None if np.isnan(wait_s).all() else _spread(wait_s[~np.isnan(wait_s)])


def _spread(values: Floats) -> Spread:
    percentiles = np.percentile(values, list(_PERCENTILES.values())).tolist()
    return {"mean": float(values.mean()), **dict(zip(_PERCENTILES, percentiles, strict=True))}


def _size_classes(gpus: Ints, cards: Floats, length_s: Floats, is_job: Bools) -> list[SizeClass]:
    """Class the jobs by the power of two that their GPUs round up to."""
    powers, classes = np.ceil(np.log2(gpus)), []
    for power in np.unique(powers):
        counts, lengths_s = gpus[powers == power], length_s[powers == power]
        gpu_hours, median_s = (
            float(cards[powers == power] @ lengths_s) / 3600,
            float(np.median(lengths_s)),
        )
        least, most = int(counts.min()), int(counts.max())
        classes.append(
            SizeClass(least, most, int(is_job[powers == power].sum()), gpu_hours, median_s)
        )
    return classes


def demand_of(arrivals: Arrivals) -> Steps:
    """The demand over the log's window. Too few jobs are known from before that."""
    trace, rows = arrivals.trace.in_window(), arrivals.rows
    starts_s, run_s = trace.ready_s()[rows], trace.duration[rows]
    ends_s = starts_s + np.where(np.isnan(run_s), arrivals.length_s, run_s)
    return Steps.summing(starts_s, ends_s, trace.cards()[rows])


def size_for_demand(
    trace: Trace, assignment: Assignment, gpus_per_node: int
) -> tuple[int, Diagnostic]:
    """A cluster's size, for a user who gives none, and the assumption that says so."""
    if stated := trace.stated_gpus():
        return stated, Diagnostic("sim.stated_size", ASSUMPTION, gpus=stated)
    arrivals = prepare(trace, assignment, ClusterSpec.uniform(MAX_GPUS, gpus_per_node))
    largest = int(trace.gpus[arrivals.rows].max(initial=1))
    size = max(largest, demand_of(arrivals).percentile(_PERCENTILE))
    gpus = min(MAX_GPUS, fewest_nodes(size, gpus_per_node) * gpus_per_node)
    return gpus, Diagnostic("sim.size_for_demand", ASSUMPTION, gpus=gpus, percentile=_PERCENTILE)
