"""A trace made ready for one cluster: every job's request complete, and its work known."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import TypeVar

import numpy as np

from elastic.clusters.seating import Seating
from elastic.clusters.spec import ClusterSpec
from elastic.common.errors import InputError
from elastic.common.files import StrPath
from elastic.common.tables import Bools, Floats, Ints
from elastic.sched.sim.kinds import AllowedPools, JobKind, KindFactory, LoggedRequest
from elastic.traces.assignment import Assignment
from elastic.traces.clock import MAX_TIME_S
from elastic.traces.draws import draws_for
from elastic.traces.elasticity import could_be_elastic
from elastic.traces.trace import Trace

_Key = TypeVar("_Key", bound=Hashable)


@dataclass(frozen=True)
class Arrivals:
    """The jobs of a trace that can run on a cluster. Arrays of jobs are in order of arrival."""

    trace: Trace
    rows: Ints
    """Each job's row in the trace."""
    kinds: Sequence[JobKind]
    kind_of_job: Ints
    """Each job's index in `kinds`."""
    length_s: Floats
    """Each job's run time as it asked, on the fewest nodes of its first pool."""
    seating: Seating | None = None
    """Where each row of the trace may run. With None, the cluster has no rules."""
    is_rigid: Bools | None = None
    """For each row of the trace, whether it must run as it asked. With None, none must."""

    def per_job(self, by_kind: Sequence[float]) -> Floats:
        """Expand a value for each kind into one for each job."""
        return np.array(by_kind, float)[self.kind_of_job]

    def is_elastic(self) -> Bools:
        """Whether each job may be resized."""
        return np.ones(len(self.rows), bool) if self.is_rigid is None else ~self.is_rigid[self.rows]

    def one_gpu_length_s(self) -> Floats:
        """Each job's run time on one GPU, at its best allowed batch."""
        ratios = [kind.pace.one_gpu_sample_s / kind.pace.requested_sample_s for kind in self.kinds]
        return self.length_s * self.per_job(ratios)

    def restart_delay_s(self) -> Floats:
        """Each job's restart delay: its own in the trace, or else its kind's."""
        usual_s = self.per_job([kind.restart_delay_s for kind in self.kinds])
        own_s = self.trace.amounts("restart_delay")[self.rows]
        return np.where(np.isnan(own_s), usual_s, own_s)

    def elastic_work_share(self) -> float:
        """The elastic jobs' share of the GPU-hours that all the jobs ask for."""
        if self.is_rigid is None:
            return 1.0
        gpu_seconds = self.length_s * self.trace.gpus[self.rows]
        return float(gpu_seconds[self.is_elastic()].sum() / (gpu_seconds.sum() or 1))


def rigid_rows(
    trace: Trace, elastic_share: float, seed: int, *, guesses: bool = True
) -> Bools | None:
    """Mark the rows whose jobs must run as they asked. None if there are no such rows.

    Of the jobs that could be elastic, `elastic_share` are drawn to be. With one seed, those of a
    smaller share are among those of a larger. `guesses` lets states and names rule jobs out.
    """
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
    """Put the jobs that a cluster can run in order of arrival, and give each its kind and length.

    `is_rigid` marks the rows that may run only as they asked, whatever their ranges. The other
    arguments are those of `KindFactory`.
    """
    seating = Seating.of(trace, spec)
    rows = np.flatnonzero(seating.runs(trace))
    rows = rows[np.argsort(trace.submit_time[rows], kind="stable")]
    allowed, allowed_of_seat = _factorize(
        AllowedPools(seat.pools, seat.overflow, seat.most_gpus, seat.is_named)
        for seat in seating.seats
    )
    # Jobs that agree in all these columns are of one kind. Kinds that agree in the first three are
    # made together, and the rest are a `LoggedRequest`.
    columns = [assignment.of_job, allowed_of_seat[seating.of_row], trace.duration >= 0]
    columns += [getattr(trace, name) for name in LoggedRequest._fields[:-1]]
    columns.append(np.zeros(len(trace), bool) if is_rigid is None else is_rigid)
    keys, kind_of_job = _factorize(zip(*(column[rows].tolist() for column in columns), strict=True))

    factory = KindFactory(assignment, spec, truth, restart_delay_s)
    kind_by_key: dict[tuple[int, ...], JobKind] = {}
    for (profile, pools, has_duration), group in groupby(sorted(keys), key=itemgetter(0, 1, 2)):
        group_keys = list(group)
        logged = [LoggedRequest(*key[3:]) for key in group_keys]
        made = factory.make(logged, assignment.profiles[profile], allowed[pools], has_duration)
        kind_by_key.update(zip(group_keys, made, strict=True))
    kinds = [kind_by_key[key] for key in keys]

    sample_s = np.array([kind.pace.requested_sample_s for kind in kinds])[kind_of_job]
    duration_s = trace.duration[rows] * np.array([kind.time_ratio for kind in kinds])[kind_of_job]
    length_s = np.where(np.isnan(duration_s), trace.samples[rows] * sample_s, duration_s)
    if (length_s > MAX_TIME_S).any():
        raise InputError(
            f"{trace.source}, line {trace.lines[rows[length_s.argmax()]]}, column samples: "
            "the job would run for thousands of years. Correct it."
        )
    return Arrivals(trace, rows, kinds, kind_of_job, length_s, seating, is_rigid)


def _factorize(values: Iterable[_Key]) -> tuple[list[_Key], Ints]:
    """The distinct values in order of first appearance, and each value's index among them."""
    index_of: dict[_Key, int] = {}
    indexes = np.array([index_of.setdefault(value, len(index_of)) for value in values], np.int64)
    return list(index_of), indexes
