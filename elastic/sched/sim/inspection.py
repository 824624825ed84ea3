"""What a job log asks of a cluster, before any policy."""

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
from elastic.common.tables import Floats, Ints
from elastic.profiles.measurements import MAX_GPUS
from elastic.profiles.store import DEFAULT_DIRECTORY, ProfileStore
from elastic.sched.sim.demand import demand_of
from elastic.sched.sim.workload import prepare
from elastic.traces.assignment import assign_profiles
from elastic.traces.burstiness import Burstiness, burstiness_of
from elastic.traces.reader import nothing_to_replay
from elastic.traces.trace import Trace

Spread: TypeAlias = dict[str, float]
"""`mean`, `p50`, `p90`, `p99` and `max`."""

_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}


@dataclass(frozen=True)
class SizeClass:
    min_gpus: int
    max_gpus: int
    jobs: int
    gpu_hours: float
    median_duration_s: float


@dataclass(frozen=True)
class Inspection(Diagnosed):
    """Every figure but `jobs` and `skipped` is over the jobs that can be replayed."""

    source: str
    jobs: int
    usable: int
    skipped: int
    skipped_by_reason: dict[str, int]
    users: int
    first_submit: str | None
    """In ISO 8601, if the log has dates."""
    span_s: float
    """From the first submission to the last."""
    gpu_hours: float
    demand_gpus: Spread
    """The GPUs in use if no job waited. Percentiles are over the time that any are."""
    duration_s: Spread
    logged_wait_s: Spread | None
    sizes: list[SizeClass]
    burstiness: Burstiness
    jobs_by_model: dict[str, int]

    def summary(self) -> dict[str, Any]:
        """What `elastic inspect --json` prints."""
        return self._summary("assumptions", "warnings")


def inspect_trace(trace: Trace, *, profiles: StrPath = DEFAULT_DIRECTORY) -> Inspection:
    """Profiles are needed only to time the jobs whose work is given in samples."""
    assignment = assign_profiles(trace, ProfileStore(profiles), seed=0)
    arrivals = prepare(trace, assignment, ClusterSpec.uniform(MAX_GPUS, GPUS_PER_NODE))
    rows, length_s = arrivals.rows, arrivals.length_s
    if not len(rows):
        raise nothing_to_replay(trace, skipped=trace.skipped_by_reason(MAX_GPUS))
    gpus, submit_s, demand = trace.gpus[rows], trace.submit_time[rows], demand_of(arrivals)
    gpu_seconds = float(gpus @ length_s)
    busy_s = np.ptp(demand.times_s)
    notes = [*trace.diagnostics, *assignment.select(*ANY_WARNING)]
    if jobs := np.isnan(trace.duration[rows]).sum():
        notes.append(
            Diagnostic("sim.predicted_durations", ASSUMPTION, jobs=jobs, gpus=GPUS_PER_NODE)
        )
        notes += assignment.select(*ANY_ASSUMPTION)
    first = None
    if trace.epoch_s is not None:
        first = datetime.fromtimestamp(trace.epoch_s + submit_s[0], UTC).isoformat()
    # Jobs left over from before an export are no sample of arrivals, unless there are no others.
    in_window_s = submit_s[submit_s >= (trace.window_start_s or -np.inf)]
    models = Counter(trace.profile[row] or trace.model[row] for row in rows.tolist())
    return Inspection(
        source=trace.source,
        jobs=len(trace),
        usable=len(rows),
        skipped=len(trace) - len(rows),
        skipped_by_reason=trace.skipped_by_reason(MAX_GPUS),
        users=len({trace.user[row] for row in rows.tolist()} - {""}),
        first_submit=first,
        span_s=float(submit_s[-1] - submit_s[0]),
        gpu_hours=gpu_seconds / 3600,
        demand_gpus={"mean": float(demand.levels @ np.diff(demand.times_s) / (busy_s or 1))}
        | {name: demand.percentile(percent) for name, percent in _PERCENTILES.items()},
        duration_s=_spread(length_s),
        logged_wait_s=logged_wait_s(trace, rows),
        sizes=_sizes(gpus, length_s),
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


def _sizes(gpus: Ints, length_s: Floats) -> list[SizeClass]:
    """1, 2, 3 to 4, 5 to 8, and so on."""
    powers = np.ceil(np.log2(gpus))
    return [
        SizeClass(
            min_gpus=int(gpus[mine].min()),
            max_gpus=int(gpus[mine].max()),
            jobs=int(mine.sum()),
            gpu_hours=float(gpus[mine] @ length_s[mine]) / 3600,
            median_duration_s=float(np.median(length_s[mine])),
        )
        for mine in (powers == power for power in np.unique(powers))
    ]
