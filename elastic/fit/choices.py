"""The best way to train on one GPU count, and the time, cost and energy that it takes."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from elastic.common.errors import InputError
from elastic.profiles import batching
from elastic.profiles.measurements import MergedPoint
from elastic.profiles.parallel import ParallelConfig
from elastic.profiles.profile import Profile

Bound: TypeAlias = Literal["compute", "communication", "data loading"]

SUPPORTED_BASES = ("measured", "interpolated", "emulated", "estimated", "transferred")
"""The bases on which a count may be recommended."""
RESTS_ON_A_LINK = ("emulated", "estimated", "transferred", "assumed")
"""The bases whose communication comes from the network model, as the profile's assumptions say."""
_DATA_BOUND_SHARE = 0.2
# A power of two must beat a measured local batch by this, and any other batch must beat that.
_UNUSUAL_BATCH_PENALTY = 1.025


@dataclass(frozen=True)
class Estimate:
    """A predicted `value`, with the `low` and `high` that the step time's 90% interval gives it."""

    value: float
    low: float
    high: float

    def times(self, factor: float) -> "Estimate":
        """This estimate multiplied by an exact factor."""
        return Estimate(factor * self.value, factor * self.low, factor * self.high)

    def as_rate(self, rate: float) -> "Estimate":
        """A rate, with the interval that follows from this estimate of the time behind it."""
        return Estimate(1, self.value / self.high, self.value / self.low).times(rate)


@dataclass(frozen=True)
class Choice:
    """Training on one count of GPUs, at the batch that is best for that count."""

    gpus: int
    nodes: int
    batch: int
    """The global batch."""
    local_batch: int
    passes: int
    """The passes whose gradients are accumulated in each step."""
    basis: str
    """What the step time rests on, as in `Prediction`."""
    speedup: Estimate
    """The speed over that of one GPU. A model's fewest GPUs count as perfectly efficient."""
    efficiency: Estimate
    """The speed-up divided by the GPUs."""
    time_s: Estimate
    cost: Estimate
    energy_kwh: Estimate | None
    peak_memory_bytes: float | None
    compute_share: float
    """Compute's share of a step. If `data_share` is None, any waiting for data is in this."""
    communication_share: float
    data_share: float | None
    bound: Bound
    """What limits the speed."""
    tokens_per_s: float | None = None
    mfu: float | None = None
    """Model FLOPs utilisation while it trains. None if the GPU or the FLOPs are unknown."""

    @property
    def is_supported(self) -> bool:
        """Whether measurements back this choice well enough for it to be recommended."""
        return self.basis in SUPPORTED_BASES


class TrainingRun(NamedTuple):
    """The whole of a job's work in one configuration, as the profile predicts it."""

    config: ParallelConfig
    batch: int
    """The global batch that was asked for. The configuration's own may be rounded up from it."""
    time_s: Estimate
    basis: str
    """What a step of one pass rests on."""
    communication_share: float
    samples_per_s: float


def best_run(
    profile: Profile, gpus: int, nodes: int, least: int | None, most: int | None, samples: float
) -> TrainingRun | None:
    """The quickest run over the global batches from `least` to `most`, or None if none can run."""
    least, most = _batch_range(profile, gpus, least, most)
    local_range = profile.local_range[0], int(profile.local_range_on(gpus)[1])
    replicas = batching.replicas_on(gpus, profile.replica_gpus)
    batches = batching.candidate_batches(np.array([replicas]), (least, most), local_range)[0]
    measured = replicas * np.array([point.local_batch for point in profile.points], dtype=np.int64)
    usual = np.concatenate([measured, replicas * 2 ** np.arange(31)])
    batches = np.union1d(batches, usual[(least <= usual) & (usual <= most)])
    batches = batches[
        batching.is_runnable(batches, np.array(gpus), local_range, profile.replica_gpus)
    ]
    if not batches.size:
        return None
    needed = samples * (profile.noise.phase_costs(batches).sum(axis=0) if profile.noise else 1.0)
    times_s = needed / profile.throughput(gpus, nodes, batches)
    penalties = np.select([np.isin(batches, measured), np.isin(batches, usual)], [0, 1], 2)
    best = np.argmin(times_s * _UNUSUAL_BATCH_PENALTY**penalties)
    batch, time_s = int(batches[best]), float(times_s[best])

    config = profile.config_for(gpus, nodes, batch)
    one_pass = profile.predict(gpus, nodes, config.local_batch)
    _, sync_s = profile.step_and_sync_time(gpus, nodes, config.local_batch)
    step_s = profile.accumulated_step_s(config, one_pass.step_time, sync_s)
    # A table may give one GPU a sync_time, which is DDP's own work.
    share = float(config.accumulated_sync_s(sync_s) / step_s) if gpus > 1 else 0.0
    if near := _nearest([p for p in profile.points if p.replica_sync_time], config):
        share += (
            (1 - share) * (near.replica_sync_time or 0) / (near.step_time - (near.sync_time or 0))
        )
    low, high = (float(end / one_pass.step_time) for end in (one_pass.low, one_pass.high))
    estimate = Estimate(1, low, high).times(time_s)
    return TrainingRun(config, batch, estimate, str(one_pass.basis), share, float(batch / step_s))


def _batch_range(
    profile: Profile, gpus: int, least: int | None, most: int | None
) -> tuple[int, int]:
    """The global batches to search. An end that is not given is the noise table's, or a GPU's."""
    if least and most and least > most:
        raise InputError("--min-batch is above --max-batch. Correct one.")
    default_least = profile.local_range[0]
    replicas = int(batching.replicas_on(gpus, profile.replica_gpus))
    default_most = replicas * int(profile.local_range_on(gpus)[1])
    if noise := profile.noise:
        default_least = noise.base_batch
        has_range = noise.max_batch > noise.base_batch
        default_most = noise.max_batch if has_range else max(default_most, noise.base_batch)
    most = most or max(least or 1, default_most)
    if most > 10**12:
        raise InputError("A batch must be at most 10^12.")
    return least or min(most, default_least), most


def to_choice(
    profile: Profile, run: TrainingRun, baseline: TrainingRun, price: float, watts: float | None
) -> Choice:
    """Add to a run its cost, its energy, what limits it, and its speed-up.

    `baseline` is the best run on the model's fewest GPUs. `price` is of a GPU-hour, and `watts` is
    one GPU's power, which is taken from the measurements if it is None.
    """
    config, gpus, local_batch = run.config, run.config.gpus, int(run.config.local_batch)
    one_gpu_s = baseline.time_s.value * profile.min_gpus
    time_s = _capped_time_s(profile, run, baseline)
    speedup = Estimate(one_gpu_s / time_s.value, one_gpu_s / time_s.high, one_gpu_s / time_s.low)
    if gpus == profile.min_gpus:
        speedup = Estimate(1.0, 1.0, 1.0).times(gpus)

    data_share = None
    if near := _nearest([p for p in profile.points if p.data_time is not None], config):
        busy_s = near.step_time - (near.sync_time or 0) if near.gpus > 1 else near.step_time
        data_share = (1 - run.communication_share) * min(1, (near.data_time or 0) / busy_s)
    compute_share = 1 - run.communication_share - (data_share or 0)
    bound: Bound = "compute"
    # Loaders work ahead of the GPU, so any sizeable wait means that they set the pace.
    if (data_share or 0) > max(_DATA_BOUND_SHARE, run.communication_share):
        bound = "data loading"
    elif run.communication_share > compute_share:
        bound = "communication"

    if not watts and (near := _nearest([p for p in profile.points if p.power_w], config)):
        watts = (near.power_w or 0) / near.gpus
    tokens = profile.tokens_per_sample
    samples_per_s = run.samples_per_s * run.time_s.value / time_s.value
    return Choice(
        gpus=gpus,
        nodes=config.nodes,
        batch=run.batch,
        local_batch=local_batch,
        passes=int(config.accumulation),
        basis=basis_of(profile, run),
        speedup=speedup,
        efficiency=speedup.times(1 / gpus),
        time_s=time_s,
        cost=time_s.times(gpus * price / 3600),
        energy_kwh=time_s.times(gpus * watts / 3.6e6) if watts else None,
        peak_memory_bytes=profile.memory.peak_bytes(local_batch, gpus) if profile.memory else None,
        compute_share=compute_share,
        communication_share=run.communication_share,
        data_share=data_share,
        bound=bound,
        tokens_per_s=tokens and tokens * samples_per_s,
        mfu=profile.mfu(samples_per_s, gpus),
    )


def basis_of(profile: Profile, run: TrainingRun) -> str:
    """What a run's whole step rests on. It is `measured` only with as many passes as were timed."""
    config = run.config
    if run.basis != "measured" or config.accumulation == 1:
        return run.basis
    timed = {(p.gpus, p.nodes, p.local_batch, p.passes) for p in profile.points}
    was_timed = (
        config.gpus,
        config.nodes,
        int(config.local_batch),
        int(config.accumulation),
    ) in timed
    return "measured" if was_timed else "interpolated"


def _capped_time_s(profile: Profile, run: TrainingRun, baseline: TrainingRun) -> Estimate:
    """The run's time, raised so that it is no more efficient than 100%, or than a measured run."""
    gpus, min_gpus = run.config.gpus, profile.min_gpus
    if gpus == min_gpus or {run.basis, baseline.basis} <= {"measured", "emulated", "estimated"}:
        return run.time_s
    max_efficiency = 1.0
    if run.basis in SUPPORTED_BASES:
        points = [p for p in profile.points if p.gpus > min_gpus and not p.outlier]
        best_per_gpu = max((p.config.batch_per_gpu / p.step_time for p in points), default=0)
        max_efficiency = max(1.0, best_per_gpu / (baseline.samples_per_s / min_gpus))
    least_s = baseline.time_s.value * min_gpus / gpus / max_efficiency
    time_s = run.time_s.times(max(1.0, least_s / run.time_s.value))
    if run.basis in SUPPORTED_BASES:
        return time_s
    return Estimate(time_s.value, max(time_s.low, min(least_s, time_s.value)), time_s.high)


def cap_slowdown(profile: Profile, choice: Choice, samples: float) -> float:
    """A choice's time over the profile's own prediction: above 1 if its efficiency was capped."""
    run = best_run(profile, choice.gpus, choice.nodes, choice.batch, choice.batch, samples)
    return choice.time_s.value / run.time_s.value if run else 1.0


def _nearest(points: list[MergedPoint], config: ParallelConfig) -> MergedPoint | None:
    """The point that is most like this configuration in its GPUs a node and its local batch."""

    def distance(point: MergedPoint) -> float:
        per_node = point.gpus / point.nodes / config.gpus_per_node
        return abs(math.log(per_node)) + abs(math.log(point.local_batch / config.local_batch))

    return min(points, key=distance, default=None)
