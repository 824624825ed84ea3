"""A trace made ready for one cluster: every job's request complete, and its work known."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from elastic.errors import InputError
from elastic.profiles.measurements import MAX_GPUS
from elastic.profiles.profile import Profile
from elastic.sched.pace import Pace
from elastic.sched.scaling import Request
from elastic.sched.truth import TruthTable
from elastic.tables import Floats, Ints
from elastic.traces.assignment import Assignment
from elastic.traces.reader import MAX_TIME_S
from elastic.traces.trace import Trace

DEMAND_PERCENTILE = 90


@dataclass(frozen=True)
class Workload:
    """The jobs that can run, in order of arrival."""

    trace: Trace
    rows: Ints
    """Each job's row in the trace."""
    paces: list[Pace]
    pace_of_job: Ints
    length_s: Floats
    """Run time on the requested GPUs and batch, on the fewest nodes."""

    def one_gpu_length_s(self) -> Floats:
        ratios = np.array([pace.one_gpu_sample_s / pace.requested_sample_s for pace in self.paces])
        length_s: Floats = self.length_s * ratios[self.pace_of_job]
        return length_s


def prepare(
    trace: Trace, assignment: Assignment, gpus: int, gpus_per_node: int, truth: Path | None
) -> Workload:
    rows = np.flatnonzero((trace.gpus > 0) & (trace.gpus <= gpus))
    rows = rows[np.argsort(trace.submit_time[rows], kind="stable")]
    fields = (
        assignment.of_job,
        trace.gpus,
        trace.batch,
        trace.min_gpus,
        trace.max_gpus,
        trace.min_batch,
        trace.max_batch,
    )
    places: dict[tuple[int, ...], int] = {}
    keys = zip(*(field[rows].tolist() for field in fields), strict=True)
    pace_of_job = np.array([places.setdefault(key, len(places)) for key in keys], dtype=np.int64)

    profiles = assignment.profiles
    used = {key[0] for key in places}
    tables = {at: TruthTable.named(truth, profiles[at].name) for at in used} if truth else {}
    paces = [
        Pace(_complete(profiles[at], gpus, *asked), profiles[at], tables.get(at), gpus_per_node)
        for at, *asked in places
    ]
    sample_s = np.array([pace.requested_sample_s for pace in paces])[pace_of_job]
    duration_s = trace.duration[rows]
    length_s = np.where(np.isnan(duration_s), trace.samples[rows] * sample_s, duration_s)
    if (length_s > MAX_TIME_S).any():
        raise InputError(
            f"{trace.source}, line {trace.lines[rows[length_s.argmax()]]}, column samples: "
            "the job would run for thousands of years. Correct it."
        )
    return Workload(trace, rows, paces, pace_of_job, length_s)


def _complete(
    profile: Profile,
    cluster_gpus: int,
    gpus: int,
    batch: int,
    min_gpus: int,
    max_gpus: int,
    min_batch: int,
    max_batch: int,
) -> Request:
    """Fill in the zeros, which are what the trace does not say."""
    least_local, most_local = profile.local_range
    if not batch:
        batch = max(min_batch, min(gpus * most_local, max_batch or gpus * most_local))
    max_batch = max_batch or batch
    # On more GPUs than this, even the largest batch splits below the profile's range.
    usable_gpus = max_batch if least_local == 1 else (max_batch - 1) // (least_local - 1)
    return Request(
        profile=profile.name,
        gpus=gpus,
        batch=batch,
        min_gpus=min_gpus or 1,
        max_gpus=max(gpus, min(max_gpus or cluster_gpus, cluster_gpus, usable_gpus)),
        min_batch=min_batch or batch,
        max_batch=max_batch,
    )


def size_for_demand(trace: Trace, assignment: Assignment, gpus_per_node: int) -> int:
    """Whole nodes that hold the largest job, and the demand for 90% of the time that there is any.

    Demand is the GPUs that would be in use if no job ever waited.
    """
    workload = prepare(trace, assignment, MAX_GPUS, gpus_per_node, None)
    starts_s, gpus = trace.submit_time[workload.rows], trace.gpus[workload.rows]
    times_s = np.concatenate([starts_s, starts_s + workload.length_s])
    order = np.argsort(times_s, kind="stable")
    demand = np.cumsum(np.concatenate([gpus, -gpus])[order])[:-1]
    busy_s = np.diff(times_s[order]) * (demand > 0)
    size = int(gpus.max(initial=1))
    if busy_s.any():
        usual = np.percentile(demand, DEMAND_PERCENTILE, weights=busy_s, method="inverted_cdf")
        size = max(size, int(usual))
    return min(MAX_GPUS, -(-size // gpus_per_node) * gpus_per_node)
