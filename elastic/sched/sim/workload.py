"""A trace made ready for one cluster: every job's request complete, and its work known."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from elastic.clusters.seating import Seating
from elastic.clusters.spec import ClusterSpec
from elastic.common.errors import InputError
from elastic.common.files import StrPath
from elastic.common.tables import Bools, Floats, Ints
from elastic.sched.sim.kinds import Asked, JobKind, ProfileByType, Reach, kinds_of
from elastic.sched.sim.truth import truth_in
from elastic.traces.assignment import Assignment
from elastic.traces.clock import MAX_TIME_S
from elastic.traces.draws import draws_for
from elastic.traces.elasticity import could_be_elastic
from elastic.traces.trace import Trace


@dataclass(frozen=True)
class Arrivals:
    """The jobs that can run, in order of arrival."""

    trace: Trace
    rows: Ints
    """Each job's row in the trace."""
    kinds: Sequence[JobKind]
    kind_of_job: Ints
    length_s: Floats
    """Run time on the requested GPUs and batch, on the fewest nodes of its first pool."""
    seating: Seating | None = None
    is_rigid: Bools | None = None
    """By row."""

    def one_gpu_length_s(self) -> Floats:
        paces = (kind.pace for kind in self.kinds)
        ratios = np.array([pace.one_gpu_sample_s / pace.requested_sample_s for pace in paces])
        length_s: Floats = self.length_s * ratios[self.kind_of_job]
        return length_s

    def restart_delay_s(self) -> Floats:
        usual_s = np.array([kind.restart_delay_s for kind in self.kinds])[self.kind_of_job]
        own_s = self.trace.amounts("restart_delay")[self.rows]
        return np.where(np.isnan(own_s), usual_s, own_s)

    def elastic_work_share(self) -> float:
        """Of the GPU-hours that the jobs ask for."""
        gpu_s = self.length_s * self.trace.gpus[self.rows]
        if self.is_rigid is None or not gpu_s.any():
            return float(self.is_rigid is None)
        return float(gpu_s[~self.is_rigid[self.rows]].sum() / gpu_s.sum())


def rigid_rows(
    trace: Trace, elastic_share: float, seed: int, *, guesses: bool = True
) -> Bools | None:
    """With one seed, the elastic jobs of a smaller share are among those of a larger."""
    is_rigid = ~could_be_elastic(trace, guesses=guesses)
    if elastic_share < 1:
        is_rigid |= draws_for(trace, seed, "elastic") >= elastic_share
    return is_rigid if is_rigid.any() else None


def prepare(
    trace: Trace,
    assignment: Assignment,
    spec: ClusterSpec,
    truth: StrPath | None = None,
    is_rigid: Bools | None = None,
    restart_delay_s: float | None = None,
) -> Arrivals:
    """`is_rigid` marks the rows that may run only as they asked, whatever their ranges."""
    seating = Seating.of(trace, spec)
    rows = np.flatnonzero(seating.runs(trace))
    rows = rows[np.argsort(trace.submit_time[rows], kind="stable")]
    reaches: dict[Reach, int] = {}
    reach_of_seat = [
        reaches.setdefault(
            Reach(seat.pools, seat.overflow, seat.most_gpus, seat.is_named), len(reaches)
        )
        for seat in seating.seats
    ]
    fields = (
        assignment.of_job,
        np.array(reach_of_seat, int)[seating.of_row],
        trace.duration >= 0,
        *(getattr(trace, name) for name in Asked._fields[:-1]),
        np.zeros(len(trace), bool) if is_rigid is None else is_rigid,
    )
    places: dict[tuple[int, ...], int] = {}
    keys = zip(*(field[rows].tolist() for field in fields), strict=True)
    kind_of_job = np.array([places.setdefault(key, len(places)) for key in keys], dtype=np.int64)

    tables = truth_in(Path(truth)) if truth else None
    kind_at: dict[int, JobKind] = {}
    for (at, reach_at, has_duration), alike in groupby(sorted(places), key=itemgetter(0, 1, 2)):
        own_keys, profile = list(alike), assignment.profiles[at]
        workload = ProfileByType(profile, *assignment.by_type.get(profile.name, ({}, "")))
        reach = list(reaches)[reach_at]._replace(has_duration=bool(has_duration))
        jobs = [Asked(*key[3:]) for key in own_keys]
        made = kinds_of(jobs, workload, reach, spec, tables, restart_delay_s)
        kind_at.update(zip((places[key] for key in own_keys), made, strict=True))
    kinds = [kind_at[place] for place in range(len(places))]
    sample_s = np.array([kind.pace.requested_sample_s for kind in kinds])[kind_of_job]
    duration_s = trace.duration[rows] * np.array([kind.time_ratio for kind in kinds])[kind_of_job]
    length_s = np.where(np.isnan(duration_s), trace.samples[rows] * sample_s, duration_s)
    if (length_s > MAX_TIME_S).any():
        raise InputError(
            f"{trace.source}, line {trace.lines[rows[length_s.argmax()]]}, column samples: "
            "the job would run for thousands of years. Correct it."
        )
    return Arrivals(trace, rows, kinds, kind_of_job, length_s, seating, is_rigid)
