"""Kinds of job: a request and a profile, with what is believed and what is true in each pool."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from elastic.clusters.spec import ClusterSpec, Pool
from elastic.common.tables import Floats
from elastic.profiles.batching import fewest_nodes
from elastic.profiles.profile import Profile
from elastic.sched.limits import Limits, Request
from elastic.sched.sim.pace import Pace, Paced
from elastic.sched.sim.truth import Truth, TruthTable
from elastic.sched.throughput.kalman import Assumed
from elastic.sched.throughput.model import Speeds, ThroughputModel
from elastic.sched.throughput.scaling import Scaling

USUAL_RESTART_S = 30.0
STAND_IN = "a stand-in"
"""The `source` of a profile that nothing was measured for."""


class Asked(NamedTuple):
    """A job's columns of the trace, where 0 is what it does not say."""

    gpus: int
    batch: int
    min_gpus: int
    max_gpus: int
    min_batch: int
    max_batch: int
    is_rigid: int


class Reach(NamedTuple):
    """Where some jobs may run. See `Seat`."""

    pools: tuple[int, ...]
    overflow: tuple[int, ...]
    most_gpus: int
    is_named: bool
    has_duration: bool = True


class JobKind(NamedTuple):
    """All the jobs with one request and one profile, in the first pool that they may use."""

    limits: Limits
    beliefs: Sequence[Scaling]
    """What policies are told, in each phase of training."""
    pace: Paced
    restart_delay_s: float
    time_ratio: float = 1.0
    """Their run time here as they asked, over the duration that the log gives."""
    by_pool: Mapping[int, "JobKind"] | None = None
    """In a cluster of several pools: the same in each that they may use."""
    is_overflow: bool = False


class ProfileByType(NamedTuple):
    """A profile, and the same workload's on each type of GPU."""

    profile: Profile
    by_type: Mapping[str, Profile]
    own_type: str
    """Which of those the profile is, if it is one."""

    def on(self, pool: Pool, spec: ClusterSpec) -> tuple[Profile, float]:
        """The profile that stands for it there, and how much faster than that it runs."""
        if typed := self.by_type.get(pool.gpu_type.casefold()):
            return typed, 1.0
        if not self.own_type:
            return self.profile, pool.speed
        home = next(one for one in spec.pools if one.gpu_type.casefold() == self.own_type)
        return self.by_type[self.own_type], pool.speed / home.speed


class _Faster(NamedTuple):
    speeds: Speeds
    factor: float

    def throughput(self, gpus: ArrayLike, nodes: ArrayLike, batch: ArrayLike) -> Floats:
        return self.factor * self.speeds.throughput(gpus, nodes, batch)

    def sync_s(self, gpus: ArrayLike, nodes: ArrayLike, batch: ArrayLike) -> Floats:
        return self.speeds.sync_s(gpus, nodes, batch) / self.factor


def kinds_of(
    jobs: Sequence[Asked],
    workload: ProfileByType,
    reach: Reach,
    spec: ClusterSpec,
    truth: Truth | None,
    restart_delay_s: float | None,
) -> list[JobKind]:
    base = workload.profile
    jobs = [job._replace(batch=_batch(base, job)) for job in jobs]
    delay_s = restart_delay_of(base, restart_delay_s)
    places, by_pool = reach.pools + reach.overflow, {}
    is_as_logged = reach.is_named and len(places) == 1
    logged_ratios = np.ones(len(jobs))
    for place in places:
        pool = spec.pools[place]
        profile, speed = workload.on(pool, spec)
        most = min(pool.gpus, reach.most_gpus)
        requests = [_request(base.name, profile, most, job) for job in jobs]
        table = truth(profile.name) if truth else None
        ratios = np.full(len(jobs), 1.0 if is_as_logged else 1 / speed)
        if profile is not base and not is_as_logged:
            gpus, batch = np.array([job[:2] for job in jobs]).T
            asked = gpus, fewest_nodes(gpus, pool.gpus_per_node), batch
            home = workload.by_type.get(workload.own_type)
            rates = _true_rates(home or base, truth if home else None, asked)
            ratios *= rates / _true_rates(profile, truth if home else None, asked)
        if reach.is_named and place == places[0]:
            logged_ratios = ratios
        made = _in_pool(requests, profile, speed, table, pool)
        by_pool[place] = [
            JobKind(
                *parts, delay_s, ratio if reach.has_duration else 1.0, None, place in reach.overflow
            )
            for parts, ratio in zip(made, (ratios / logged_ratios).tolist(), strict=True)
        ]
    if len(spec.pools) == 1:
        return by_pool[0]
    return [
        _in_each(dict(zip(by_pool, kinds, strict=True)), reach.has_duration)
        for kinds in zip(*by_pool.values(), strict=True)
    ]


def _true_rates(
    profile: Profile, truth: Truth | None, layout: tuple[ArrayLike, ArrayLike, ArrayLike]
) -> Floats:
    if truth is None:
        return profile.throughput(*layout)
    return profile.throughput_by(truth(profile.name).step_and_sync_time, *layout)


def _in_each(by_pool: dict[int, JobKind], has_duration: bool) -> JobKind:
    first = next(iter(by_pool.values()))
    if not has_duration:
        sample_s = first.pace.requested_sample_s
        by_pool = {
            place: kind._replace(time_ratio=kind.pace.requested_sample_s / sample_s)
            for place, kind in by_pool.items()
        }
    return first._replace(by_pool=by_pool)


def _in_pool(
    requests: list[Request], profile: Profile, speed: float, truth: TruthTable | None, pool: Pool
) -> Iterator[tuple[Limits, list[Scaling], Pace]]:
    noise, per_node = profile.noise, pool.gpus_per_node
    assumed = Assumed(
        profile.inside_node is not None,
        profile.across_nodes is not None,
        profile.source == STAND_IN,
    )
    # With the noise table, a job's noise scale would tell how far along the job is.
    speeds: Speeds = profile.model_copy(update={"noise": None}) if noise else profile
    speeds = speeds if speed == 1 else _Faster(speeds, speed)
    limits = [Limits(request, profile.local_range, profile.batch_limits) for request in requests]
    for predicted in ThroughputModel.for_requests(limits, speeds, per_node, pool.name, assumed):
        beliefs = [Scaling(predicted)]
        if noise:
            beliefs = [Scaling(predicted, phase, noise.base_batch) for phase in noise.phases]
        yield predicted.limits, beliefs, Pace(predicted, profile, truth, per_node, speed)


def restart_delay_of(profile: Profile, given_s: float | None) -> float:
    if given_s is not None:
        return given_s
    return profile.restart.total_s if profile.restart else USUAL_RESTART_S


def _batch(profile: Profile, job: Asked) -> int:
    full = job.gpus * int(profile.local_range_on(job.gpus)[1])
    return job.batch or max(job.min_batch, min(full, job.max_batch or full))


def _request(name: str, profile: Profile, most_gpus: int, job: Asked) -> Request:
    gpus, batch, min_gpus, max_gpus, min_batch, max_batch, is_rigid = job
    if is_rigid:
        min_gpus, max_gpus, min_batch, max_batch = gpus, gpus, batch, batch
    max_batch, least_local = max_batch or batch, int(profile.local_range_on(gpus)[0])
    # On more GPUs than this, even the largest batch splits below the profile's range.
    usable_gpus = max_batch if least_local == 1 else (max_batch - 1) // (least_local - 1)
    return Request(
        profile=name,
        gpus=gpus,
        batch=batch,
        min_gpus=min(gpus, max(min_gpus, profile.min_gpus)),
        max_gpus=max(gpus, min(max_gpus or most_gpus, most_gpus, usable_gpus)),
        min_batch=min_batch or batch,
        max_batch=max_batch,
    )
