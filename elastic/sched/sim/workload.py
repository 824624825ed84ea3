"""A trace made ready for one cluster: every job's request complete, and its work known.

Jobs with one request and one profile are of one **kind**, and share what is believed and what is
true of their speeds in each pool.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from elastic.clusters.eligibility import PoolEligibility
from elastic.clusters.log_rows import has_own_slices
from elastic.clusters.spec import ClusterSpec, Pool
from elastic.common.errors import InputError
from elastic.common.files import StrPath
from elastic.common.tables import Bools, Floats, Ints
from elastic.profiles.batching import fewest_nodes, replicas_on, round_up_to_replicas
from elastic.profiles.profile import Profile
from elastic.sched.limits import Limits, Request
from elastic.sched.sim.truth import GroundTruth, TrueThroughput, TruthTable
from elastic.sched.throughput.kalman import Assumed
from elastic.sched.throughput.model import Speeds, ThroughputModel
from elastic.sched.throughput.scaling import Scaling
from elastic.traces.assignment import Assignment, could_be_elastic, of_accounts, uniform_per_job
from elastic.traces.times import MAX_TIME_S
from elastic.traces.trace import Trace

USUAL_RESTART_S = 30.0
"""The restart delay of a job whose profile measured none."""
STAND_IN = "a stand-in"
"""The `source` of a profile that nothing was measured for."""
_Key = TypeVar("_Key", bound=Hashable)


class JobKind(NamedTuple):
    """What all the jobs with one request and one profile share, in the first pool that they use."""

    limits: Limits
    scalings: Sequence[Scaling]
    """How fast policies are told that the jobs run, in each phase of training."""
    truth: GroundTruth
    restart_delay_s: float
    time_ratio: float = 1.0
    """Their run time in this pool as they asked, over the duration that the log gives."""
    by_pool: Mapping[int, "JobKind"] | None = None
    """The same kind in each pool that it may use, by index. None in a cluster of one pool."""
    is_overflow: bool = False
    """Whether the jobs should use this pool only when their own pools have no room."""

    def in_each_pool(self) -> Mapping[int, "JobKind"]:
        """The same kind in each pool that it may use, even if the cluster has only one."""
        return self.by_pool or {0: self}


class LoggedRequest(NamedTuple):
    """A job's request as its row of the trace has it, with 0 for what the row does not say."""

    gpus: int
    batch: int
    min_gpus: int
    max_gpus: int
    min_batch: int
    max_batch: int
    is_rigid: int


class AllowedPools(NamedTuple):
    """Where some jobs may run. The fields are those of the same names in a `JobClass`."""

    pools: tuple[int, ...]
    overflow: tuple[int, ...]
    most_gpus: int
    is_named: bool


class KindFactory:
    """Makes the kinds of job for one cluster.

    Args:
        assignment: The jobs' profiles, and the same models' profiles on other types of GPU.
        spec: The cluster.
        truth: A folder of tables with the true speeds. Without one, the profiles are right.
        restart_delay_s: Overrules the restart delays that the profiles measured.
    """

    def __init__(
        self,
        assignment: Assignment,
        spec: ClusterSpec,
        truth: StrPath | None,
        restart_delay_s: float | None,
    ) -> None:
        self._by_type, self._spec, self._restart_delay_s = assignment.by_type, spec, restart_delay_s
        self._table_named: Callable[[str], TruthTable] | None = None
        if truth:
            self._table_named = cache(partial(TruthTable.named, Path(truth)))

    def make(
        self, logged: list[LoggedRequest], base: Profile, allowed: AllowedPools, has_duration: bool
    ) -> Iterator[JobKind]:
        """A kind for each request. They are made together, since each call of a profile is slow."""
        logged = [request._replace(batch=_complete_batch(request, base)) for request in logged]
        indexes = allowed.pools + allowed.overflow
        pools = [self._spec.pools[index] for index in indexes]
        # These tables have a row for each pool, and a column for each request.
        kinds = [list(self._kinds_in(pool, logged, base, allowed.most_gpus)) for pool in pools]
        if not has_duration:
            ratios = np.array([[kind.truth.requested_sample_s for kind in row] for row in kinds])
        elif allowed.is_named and len(pools) == 1:
            ratios = np.ones((1, len(logged)))
        else:
            ratios = np.array([self._slowdowns_in(pool, logged, base) for pool in pools])
        if allowed.is_named or not has_duration:  # their lengths are those in their first pool
            ratios = ratios / ratios[0]

        for column in range(len(logged)):
            by_pool = {
                index: kinds[row][column]._replace(
                    time_ratio=float(ratios[row, column]), is_overflow=index in allowed.overflow
                )
                for row, index in enumerate(indexes)
            }
            first = by_pool[indexes[0]]
            yield first._replace(by_pool=by_pool) if len(self._spec.pools) > 1 else first

    def _profile_in(self, pool: Pool, base: Profile) -> tuple[Profile, float]:
        """The profile that stands for a model in a pool, and how much faster it runs than that."""
        by_type, own_type = self._by_type.get(base.name, ({}, ""))
        if typed := by_type.get(pool.gpu_type.casefold()):
            return typed, 1.0
        if not own_type:
            return base, pool.speed
        own_pool = next(one for one in self._spec.pools if one.gpu_type.casefold() == own_type)
        return by_type[own_type], pool.speed / own_pool.speed

    def _kinds_in(
        self, pool: Pool, logged: list[LoggedRequest], base: Profile, most_gpus: int
    ) -> Iterator[JobKind]:
        profile, speed = self._profile_in(pool, base)
        table = self._table_named(profile.name) if self._table_named else None
        noise, per_node, most_gpus = profile.noise, pool.gpus_per_node, min(pool.gpus, most_gpus)
        requests = [_complete_request(one, base.name, profile, most_gpus) for one in logged]
        memory = profile.local_range, profile.batch_limits
        limits = [Limits(one, *memory, profile.replica_gpus) for one in requests]
        assumed = Assumed(
            profile.inside_node is not None,
            profile.across_nodes is not None,
            profile.source == STAND_IN,
        )
        # Policies must not reach the noise table: with it, a noise scale tells a job's progress.
        speeds: Speeds = profile.model_copy(update={"noise": None}) if noise else profile
        if speed != 1:
            speeds = _ScaledSpeeds(speeds, speed)
        delay_s = restart_delay_of(base, self._restart_delay_s)
        for model in ThroughputModel.for_requests(limits, speeds, per_node, pool.name, assumed):
            scalings = [Scaling(model)]
            if noise:
                scalings = [Scaling(model, phase, noise.base_batch) for phase in noise.phases]
            truth = TrueThroughput(model, profile, table, per_node, speed)
            yield JobKind(model.limits, scalings, truth, delay_s)

    def _slowdowns_in(self, pool: Pool, logged: list[LoggedRequest], base: Profile) -> Floats:
        """Each request's true run time in a pool, over that on the GPUs of its own profile."""
        profile, speed = self._profile_in(pool, base)
        slowdowns: Floats = np.full(len(logged), 1 / speed)
        if profile is base:
            return slowdowns
        gpus, batch = np.array([(request.gpus, request.batch) for request in logged]).T
        layouts = gpus, fewest_nodes(gpus, pool.gpus_per_node), batch
        by_type, own_type = self._by_type[base.name]
        rates: list[Floats] = []
        for one in (by_type.get(own_type, base), profile):
            if self._table_named and own_type in by_type:
                table = self._table_named(one.name)
                rates.append(one.throughput_from(table.step_and_sync_time, *layouts))
            else:
                rates.append(one.throughput(*layouts))
        return slowdowns * (rates[0] / rates[1])


class _ScaledSpeeds(NamedTuple):
    """A profile's speeds, on GPUs that are faster than its own by some factor."""

    speeds: Speeds
    factor: float

    def throughput(self, gpus: ArrayLike, nodes: ArrayLike, batch: ArrayLike) -> Floats:
        return self.factor * self.speeds.throughput(gpus, nodes, batch)

    def sync_s(self, gpus: ArrayLike, nodes: ArrayLike, batch: ArrayLike) -> Floats:
        return self.speeds.sync_s(gpus, nodes, batch) / self.factor


def restart_delay_of(profile: Profile, given_s: float | None) -> float:
    """The restart delay that was given, or else the profile's measured one, or else the usual."""
    if given_s is not None:
        return given_s
    return profile.restart.total_s if profile.restart else USUAL_RESTART_S


def _complete_batch(logged: LoggedRequest, profile: Profile) -> int:
    """The logged batch. Or else, within its range, an estimate's own or what fills its GPUs."""
    replicas = int(replicas_on(logged.gpus, profile.replica_gpus))
    usual = replicas * int(profile.local_range_on(logged.gpus)[1])
    if profile.planned_batch and profile.planned_batch >= replicas:
        usual = profile.planned_batch
    return logged.batch or max(logged.min_batch, min(usual, logged.max_batch or usual))


def _complete_request(logged: LoggedRequest, name: str, profile: Profile, most: int) -> Request:
    """Fill in the ranges that the log leaves out, for a job that may hold up to `most` GPUs."""
    gpus, batch, min_gpus, max_gpus, min_batch, max_batch, is_rigid = logged
    if is_rigid:
        return Request(name, gpus, batch, gpus, gpus, batch, batch)
    max_batch, least_local = max_batch or batch, int(profile.local_range_on(gpus)[0])
    # On more replicas than this, even the largest batch splits below the profile's range.
    replicas = max_batch if least_local == 1 else (max_batch - 1) // (least_local - 1)
    size = profile.replica_gpus
    min_gpus = round_up_to_replicas(max(min_gpus, profile.min_gpus), size)
    max_gpus = min(max_gpus or most, most, replicas * size)
    if max_gpus > size:
        max_gpus -= max_gpus % size
    min_gpus, max_gpus = min(gpus, min_gpus), max(gpus, max_gpus)
    return Request(name, gpus, batch, min_gpus, max_gpus, min_batch or batch, max_batch)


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
    eligibility: PoolEligibility | None = None
    """Where each row of the trace may run. With None, the cluster has no rules."""
    is_rigid: Bools | None = None
    """For each row of the trace, whether it must run as it asked. With None, none must."""

    def per_job(self, by_kind: Sequence[float]) -> Floats:
        """Expand a value for each kind into one for each job."""
        return np.array(by_kind, float)[self.kind_of_job]

    def is_elastic(self) -> Bools:
        """Whether each job may be resized."""
        return np.ones(len(self.rows), bool) if self.is_rigid is None else ~self.is_rigid[self.rows]

    def card_shares(self, spec: ClusterSpec) -> Floats:
        """The part of a GPU of its pool that each job takes. In a pool of slices, that is 1."""
        if self.trace.card_share is None:
            return np.ones(len(self.rows))
        is_part = (
            (self.trace.card_share < 1) & (self.trace.gpus == 1) & ~has_own_slices(self.trace, spec)
        )
        return np.where(is_part, self.trace.card_share, 1)[self.rows]

    def one_gpu_length_s(self) -> Floats:
        """Each job's run time on one GPU, at its best allowed batch."""
        ratios = [
            kind.truth.one_gpu_sample_s / kind.truth.requested_sample_s for kind in self.kinds
        ]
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
        gpu_seconds = self.length_s * self.trace.cards()[self.rows]
        return float(gpu_seconds[self.is_elastic()].sum() / (gpu_seconds.sum() or 1))


def rigid_rows(
    trace: Trace,
    elastic_share: float,
    seed: int,
    *,
    guesses: bool = True,
    accounts: Sequence[str] = (),
) -> Bools | None:
    """Mark the rows whose jobs must run as they asked. None if there are no such rows.

    Of the jobs that could be elastic, `elastic_share` are drawn to be. With one seed, those of a
    smaller share are among those of a larger. `guesses` lets states and names rule jobs out. If
    `accounts` are given, only their jobs could be.
    """
    is_rigid = ~could_be_elastic(trace, guesses=guesses) | (trace.amounts("card_share") < 1)
    if accounts:
        is_rigid |= ~of_accounts(trace, accounts)
    if elastic_share < 1:
        is_rigid |= uniform_per_job(trace, seed, "elastic") >= elastic_share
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
    eligibility = PoolEligibility.of(trace, spec)
    rows = np.flatnonzero(eligibility.runs(trace))
    rows = rows[np.argsort(trace.submit_time[rows], kind="stable")]
    allowed, allowed_of_seat = _factorize(
        AllowedPools(job_class.pools, job_class.overflow, job_class.most_gpus, job_class.is_named)
        for job_class in eligibility.job_classes
    )
    # Jobs that agree in all these columns are of one kind. Kinds that agree in the first three are
    # made together, and the rest are a `LoggedRequest`.
    columns = [assignment.profile_index, allowed_of_seat[eligibility.of_row], trace.duration >= 0]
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

    sample_s = np.array([kind.truth.requested_sample_s for kind in kinds])[kind_of_job]
    duration_s = trace.duration[rows] * np.array([kind.time_ratio for kind in kinds])[kind_of_job]
    length_s = np.where(np.isnan(duration_s), trace.samples[rows] * sample_s, duration_s)
    if (length_s > MAX_TIME_S).any():
        raise InputError(
            f"{trace.source}, line {trace.lines[rows[length_s.argmax()]]}, column samples: "
            "the job would run for thousands of years. Correct it."
        )
    return Arrivals(trace, rows, kinds, kind_of_job, length_s, eligibility, is_rigid)


def _factorize(values: Iterable[_Key]) -> tuple[list[_Key], Ints]:
    """The distinct values in order of first appearance, and each value's index among them."""
    index_of: dict[_Key, int] = {}
    indexes = np.array([index_of.setdefault(value, len(index_of)) for value in values], np.int64)
    return list(index_of), indexes
