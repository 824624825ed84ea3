"""The best way to train on one GPU count, and what it takes."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from elastic.common.errors import InputError
from elastic.profiles import batching
from elastic.profiles.profile import MergedPoint, Profile

Bound: TypeAlias = Literal["compute", "communication", "data loading"]

SUPPORTED = ("measured", "interpolated", "transferred")
"""The bases on which a count may be recommended."""
_DATA_BOUND_SHARE = 0.2
# A power of two must beat a measured local batch by this, and any other batch must beat that.
_WORTH_A_CHANGE = 1.025


@dataclass(frozen=True)
class Estimate:
    """A prediction, and the ends that the step time's 90% interval gives it."""

    value: float
    low: float
    high: float

    def times(self, factor: float) -> "Estimate":
        return Estimate(factor * self.value, factor * self.low, factor * self.high)


@dataclass(frozen=True)
class Choice:
    gpus: int
    nodes: int
    batch: int
    local_batch: int
    passes: int
    basis: str
    speedup: Estimate
    """Over one GPU at its own best batch. A model's fewest GPUs count as perfectly efficient."""
    efficiency: Estimate
    time_s: Estimate
    cost: Estimate
    energy_kwh: Estimate | None
    peak_memory_bytes: float | None
    compute_share: float
    """If `data_share` is None, any waiting for data is in this."""
    communication_share: float
    data_share: float | None
    bound: Bound
    tokens_per_s: float | None = None

    @property
    def is_supported(self) -> bool:
        return self.basis in SUPPORTED


class TrainingRun(NamedTuple):
    nodes: int
    batch: int
    local_batch: int
    passes: int
    time_s: Estimate
    basis: str
    communication_share: float
    samples_per_s: float


def best_run(
    profile: Profile, gpus: int, nodes: int, least: int | None, most: int | None, samples: float
) -> TrainingRun | None:
    noise, local_range = (
        profile.noise,
        (profile.local_range[0], int(profile.local_range_on(gpus)[1])),
    )
    if least and most and least > most:
        raise InputError("--min-batch is above --max-batch. Correct one.")
    has_range = noise and noise.max_batch > noise.base_batch
    usual_most = noise.max_batch if noise and has_range else gpus * local_range[1]
    most = most or max(least or 1, usual_most, noise.base_batch if noise else 1)
    least = least or min(most, noise.base_batch if noise else local_range[0])
    if most > 10**12:
        raise InputError("A batch must be at most 10^12.")
    batches = batching.candidate_batches(np.array([gpus]), (least, most), local_range)[0]
    measured = gpus * np.array([point.local_batch for point in profile.points], dtype=np.int64)
    plain = np.concatenate([measured, gpus * 2 ** np.arange(31)])
    batches = np.union1d(batches, plain[(least <= plain) & (plain <= most)])
    batches = batches[batching.is_runnable(batches, np.array(gpus), local_range)]
    if not batches.size:
        return None
    needed = samples * (noise.phase_costs(batches).sum(axis=0) if noise else 1.0)
    times_s = needed / profile.throughput(gpus, nodes, batches)
    oddness = 2 - np.isin(batches, plain) - np.isin(batches, measured)
    best = np.argmin(times_s * _WORTH_A_CHANGE**oddness)
    batch, time_s = int(batches[best]), float(times_s[best])

    local_batch, passes = batching.split_batch(batch, gpus, local_range[1])
    step = profile.predict(gpus, nodes, local_batch)
    sync_s = profile.step_and_sync_time(gpus, nodes, local_batch)[1]
    sharded = bool(profile.sharding)
    iteration_s = batching.iteration_s(step.step_time, sync_s, np.array(passes), sharded=sharded)
    # A table may give one GPU a sync_time, which is DDP's own work.
    share = float(sync_s * (passes if sharded else 1) / iteration_s) if gpus > 1 else 0.0
    low, high = (time_s * float(end / step.step_time) for end in (step.low, step.high))
    estimate, basis = Estimate(time_s, low, high), str(step.basis)
    return TrainingRun(
        nodes, batch, local_batch, passes, estimate, basis, share, float(batch / iteration_s)
    )


def priced(
    profile: Profile,
    gpus: int,
    run: TrainingRun,
    alone: TrainingRun,
    price: float,
    watts: float | None,
) -> Choice:
    alone_s = alone.time_s.value * profile.min_gpus
    time_s = _within_evidence(profile, run, gpus, alone)
    speedup = Estimate(alone_s / time_s.value, alone_s / time_s.high, alone_s / time_s.low)
    if gpus == profile.min_gpus:
        speedup = Estimate(1.0, 1.0, 1.0).times(gpus)

    data_share = None
    if near := _nearest([p for p in profile.points if p.data_time is not None], gpus, run):
        busy_s = near.step_time - (near.sync_time or 0) * (near.gpus > 1)
        data_share = (1 - run.communication_share) * min(1, (near.data_time or 0) / busy_s)
    if not watts and (near := _nearest([p for p in profile.points if p.power_w], gpus, run)):
        watts = (near.power_w or 0) / near.gpus
    compute_share = 1 - run.communication_share - (data_share or 0)
    bound: Bound = "compute"
    # Loaders work ahead of the GPU, so any sizeable wait means that they set the pace.
    if (data_share or 0) > max(_DATA_BOUND_SHARE, run.communication_share):
        bound = "data loading"
    elif run.communication_share > compute_share:
        bound = "communication"
    return Choice(
        gpus=gpus,
        nodes=run.nodes,
        batch=run.batch,
        local_batch=run.local_batch,
        passes=run.passes,
        basis=run.basis,
        speedup=speedup,
        efficiency=speedup.times(1 / gpus),
        time_s=time_s,
        cost=time_s.times(gpus * price / 3600),
        energy_kwh=time_s.times(gpus * watts / 3.6e6) if watts else None,
        peak_memory_bytes=profile.memory.peak_bytes(run.local_batch, gpus)
        if profile.memory
        else None,
        compute_share=compute_share,
        communication_share=run.communication_share,
        data_share=data_share,
        bound=bound,
        tokens_per_s=profile.tokens_per_sample
        and profile.tokens_per_sample * run.samples_per_s * run.time_s.value / time_s.value,
    )


def _within_evidence(profile: Profile, run: TrainingRun, gpus: int, alone: TrainingRun) -> Estimate:
    """The run's time, but no more efficient than 100%, or than some measured run was."""
    time_s, least = run.time_s, profile.min_gpus
    if gpus == least or run.basis == alone.basis == "measured":
        return time_s
    most = 1.0
    if run.basis in SUPPORTED:
        rates = (
            p.local_batch / p.step_time for p in profile.points if p.gpus > least and not p.outlier
        )
        most = max(most, max(rates, default=0) / (alone.samples_per_s / least))
    least_s = alone.time_s.value * least / gpus / most
    time_s = time_s.times(max(1.0, least_s / time_s.value))
    if run.basis in SUPPORTED:
        return time_s
    return Estimate(time_s.value, max(time_s.low, min(least_s, time_s.value)), time_s.high)


def held_back_by(profile: Profile, choice: Choice, samples: float) -> float:
    """The choice's time over the profile's own: above 1 where its efficiency was capped."""
    run = best_run(profile, choice.gpus, choice.nodes, choice.batch, choice.batch, samples)
    return choice.time_s.value / run.time_s.value if run else 1.0


def _nearest(points: list[MergedPoint], gpus: int, run: TrainingRun) -> MergedPoint | None:
    def distance(point: MergedPoint) -> float:
        per_node = point.gpus / point.nodes / (gpus / run.nodes)
        return abs(math.log(per_node)) + abs(math.log(point.local_batch / run.local_batch))

    return min(points, key=distance, default=None)
