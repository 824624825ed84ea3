"""A trace made ready for one cluster: every job's request complete, and its work known."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from elastic.errors import InputError
from elastic.profiles.profile import Profile
from elastic.sched.pace import Pace, Paced
from elastic.sched.scaling import Request
from elastic.sched.truth import TruthTable
from elastic.tables import Bools, Floats, Ints
from elastic.traces.assignment import Assignment
from elastic.traces.clock import MAX_TIME_S
from elastic.traces.trace import Trace

USUAL_RESTART_S = 30.0


@dataclass(frozen=True)
class Workload:
    """The jobs that can run, in order of arrival."""

    trace: Trace
    rows: Ints
    """Each job's row in the trace."""
    paces: Sequence[Paced]
    pace_of_job: Ints
    length_s: Floats
    """Run time on the requested GPUs and batch, on the fewest nodes."""

    def one_gpu_length_s(self) -> Floats:
        ratios = np.array([pace.one_gpu_sample_s / pace.requested_sample_s for pace in self.paces])
        length_s: Floats = self.length_s * ratios[self.pace_of_job]
        return length_s


def prepare(
    trace: Trace,
    assignment: Assignment,
    gpus: int,
    gpus_per_node: int,
    truth: Path | None = None,
    is_rigid: Bools | None = None,
    restart_delay_s: float | None = None,
) -> Workload:
    """`is_rigid` marks the rows that may run only as they asked, whatever their ranges."""
    rows = np.flatnonzero(trace.runs_on(gpus))
    rows = rows[np.argsort(trace.submit_time[rows], kind="stable")]
    fields = (
        assignment.of_job,
        trace.gpus,
        trace.batch,
        trace.min_gpus,
        trace.max_gpus,
        trace.min_batch,
        trace.max_batch,
        np.zeros(len(trace), bool) if is_rigid is None else is_rigid,
    )
    places: dict[tuple[int, ...], int] = {}
    keys = zip(*(field[rows].tolist() for field in fields), strict=True)
    pace_of_job = np.array([places.setdefault(key, len(places)) for key in keys], dtype=np.int64)

    profiles = assignment.profiles
    used = {key[0] for key in places}
    tables = {at: TruthTable.named(truth, profiles[at].name) for at in used} if truth else {}
    delays_s = [restart_delay_of(profile, restart_delay_s) for profile in profiles]
    paces = [
        Pace(
            _complete(profiles[at], gpus, *asked),
            profiles[at],
            tables.get(at),
            gpus_per_node,
            delays_s[at],
        )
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


def restart_delay_of(profile: Profile, given_s: float | None) -> float:
    if given_s is not None:
        return given_s
    return profile.restart.total_s if profile.restart else USUAL_RESTART_S


def _complete(
    profile: Profile,
    cluster_gpus: int,
    gpus: int,
    batch: int,
    min_gpus: int,
    max_gpus: int,
    min_batch: int,
    max_batch: int,
    is_rigid: int,
) -> Request:
    """Fill in the zeros, which are what the trace does not say."""
    least_local, most_local = map(int, profile.local_range_on(gpus))
    if not batch:
        batch = max(min_batch, min(gpus * most_local, max_batch or gpus * most_local))
    if is_rigid:
        min_gpus, max_gpus, min_batch, max_batch = gpus, gpus, batch, batch
    max_batch = max_batch or batch
    # On more GPUs than this, even the largest batch splits below the profile's range.
    usable_gpus = max_batch if least_local == 1 else (max_batch - 1) // (least_local - 1)
    return Request(
        profile=profile.name,
        gpus=gpus,
        batch=batch,
        min_gpus=max(min_gpus, profile.min_gpus),
        max_gpus=max(gpus, min(max_gpus or cluster_gpus, cluster_gpus, usable_gpus)),
        min_batch=min_batch or batch,
        max_batch=max_batch,
    )
