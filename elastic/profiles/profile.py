"""A profile: what is known of how one workload scales. It evaluates with NumPy alone."""

from collections.abc import Callable, Iterable
from functools import cached_property
from statistics import median
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, computed_field

from elastic.common.diagnostics import DOUBT, Diagnostic, sentences
from elastic.common.tables import Floats
from elastic.profiles import predictors
from elastic.profiles.batching import (
    LocalRange,
    is_whole_replicas,
    local_range_on,
    replicas_on,
    split_batch,
)
from elastic.profiles.documents import Document, Record
from elastic.profiles.gpu_types import gpu_type_of
from elastic.profiles.link import Link
from elastic.profiles.measurements import (
    Count,
    Coverage,
    Device,
    MergedPoint,
    PrecisionFlags,
    Restart,
    Setup,
    Sharding,
)
from elastic.profiles.model import ScalingModel
from elastic.profiles.noise import NoiseTable
from elastic.profiles.parallel import Numbers, ParallelConfig, ShardingStage
from elastic.profiles.predictors import Packing, Prediction, StepTimePredictor, Transfer

StepTimes: TypeAlias = Callable[[ArrayLike, ArrayLike, ArrayLike], tuple[Floats, Floats]]
"""A function like `Profile.step_and_sync_time`."""

LEAST_VALIDATED_POINTS = 6
"""With fewer, each point that is left out takes a whole feature of the curve with it."""
_POOR_ERROR = 0.25
_MOST_OPTIMIZER_SHARE = 0.9  # of the compute in a step that was not measured


class Validation(Record):
    """The cross-validated error of step time, as a share of the measured time."""

    points: int
    folds: int
    mean_error: float
    worst_error: float

    @computed_field  # type: ignore[prop-decorator]
    @property
    def has_enough_points(self) -> bool:
        return self.points >= LEAST_VALIDATED_POINTS

    @property
    def is_poor(self) -> bool:
        return self.mean_error > _POOR_ERROR


class Bandwidth(Record):
    """Bus bandwidth, as nccl-tests defines it, at the most GPUs measured on one node or several."""

    gpus: Count
    nodes: Count
    fitted_gb_per_s: PositiveFloat
    """The bandwidth that the fit infers from step times."""
    timed_gb_per_s: PositiveFloat | None = None
    """The bandwidth of an all-reduce that was timed by itself, which the fit does not see."""


class MemoryModel(Record):
    """A GPU's peak memory: weights, gradients and optimizer state, plus activations by batch."""

    fixed_bytes: NonNegativeFloat
    sample_bytes: NonNegativeFloat
    capacity_bytes: PositiveFloat | None = None
    sharded_bytes: NonNegativeFloat = 0.0
    """The fixed part that FSDP divides among the GPUs."""

    def peak_bytes(self, local_batch: int, gpus: int = 1) -> float:
        """The predicted peak on each of so many GPUs."""
        return self.fixed_bytes + self.sharded_bytes / gpus + self.sample_bytes * local_batch

    def largest_batch(self, gpus: int = 1) -> int | None:
        """The largest local batch that is predicted to fit, or None if that is unknown."""
        if self.capacity_bytes is None or not self.sample_bytes:
            return None
        return max(0, int((self.capacity_bytes - self.peak_bytes(0, gpus)) / self.sample_bytes))


class FitOptions(Record):
    """The options that `elastic fit` was given for a profile, and a digest of what it fitted."""

    names: tuple[str, ...]
    source_sha256: str


class Profile(Document):
    """How long one workload's steps take on any GPUs at any batch, and what that rests on.

    `elastic.fit.fit` makes one, and docs/files.md describes its fields. The methods take numbers
    or arrays, which broadcast against each other.
    """

    kind: Literal["profile"] = "profile"
    name: str
    source: str
    fitted_by: str
    fitted_with: FitOptions | None = None
    device: Device | None = None
    setup: Setup | None = None
    precision_flags: PrecisionFlags | None = None
    parameters: PositiveInt | None = None
    """The model's size, if it was counted or given."""
    trainable_parameters: PositiveInt | None = None
    flops_per_sample: PositiveFloat | None = None
    gpu_type: str | None = None
    """The GPU's name in gpu_types.toml, if it has one there."""
    coverage: Coverage
    """How far the points reach, emulated ones included."""
    real_coverage: Coverage | None = None
    """If some points are emulated, how far the others reach."""
    validation: Validation | None = None
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """What may have spoilt the measurements."""
    gradient_bytes: PositiveFloat
    inside_node: Link | None = None
    """The link that is assumed between the GPUs of a node, if no such run was measured."""
    across_nodes: Link | None = None
    """The link that is assumed between nodes, if no such run was measured."""
    packing: Packing | None = None
    transfer: Transfer | None = None
    safe_batch: Count | None = None
    """The largest measured local batch below one that ran out of memory."""
    planned_batch: PositiveInt | None = None
    """The global batch that an estimate was made for, which advice and jobs keep by default."""
    min_gpus: Count = 1
    """The fewest GPUs that hold the model."""
    sharding: Sharding | None = None
    batch_limits: tuple[tuple[Count, Count], ...] = ()
    """For a sharded model: from each GPU count on, the largest local batch known to fit."""
    restart: Restart | None = None
    tokens_per_sample: PositiveFloat | None = None
    epoch_samples: PositiveInt | None = None
    bandwidths: tuple[Bandwidth, ...] = ()
    memory: MemoryModel | None = None
    noise: NoiseTable | None = None
    model: ScalingModel
    points: tuple[MergedPoint, ...] = ()

    @property
    def validated(self) -> Validation | None:
        """The cross-validated error, if it rests on enough points to be quoted."""
        return self.validation if self.validation and self.validation.has_enough_points else None

    @property
    def supported_gpus(self) -> int:
        """The most GPUs measured, here or in the profiles that this one was transferred from."""
        return max(self.coverage.max_gpus, self.transfer.max_gpus if self.transfer else 0)

    @property
    def replica_gpus(self) -> int:
        """The GPUs that share each batch. A job grows by whole replicas of so many."""
        return self.coverage.replica_gpus

    @cached_property
    def predicted_points(self) -> list[MergedPoint]:
        """The points of which only one rank ran, or that were only estimated."""
        return [point for point in self.points if point.basis != "measured"]

    @property
    def is_estimated(self) -> bool:
        """Whether `elastic estimate` made it, so that nothing in it was measured."""
        return any(point.basis == "estimated" for point in self.predicted_points)

    @property
    def hides_communication(self) -> bool:
        """Whether no point tells it from compute: all are on one count, and none has timed it."""
        counts = {point.gpus for point in self.points}
        is_timed = any(point.sync_time is not None for point in self.points)
        return len(counts) == 1 and min(counts) > self.replica_gpus and not is_timed

    @property
    def measured_gpus(self) -> int:
        """The most GPUs that really ran together. It is 0 if no point was measured."""
        coverage = self.real_coverage if self.predicted_points else self.coverage
        return coverage.max_gpus if coverage else 0

    @property
    def is_poor(self) -> bool:
        """Whether the measured points predict each other poorly."""
        return bool(self.validation and self.validation.is_poor)

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """The doubts that should stand beside any answer from this profile, the gravest first."""
        name, found = self.name, []
        for text in self.warnings:
            found.append(Diagnostic("profiles.stored_warning", DOUBT, name=name, text=text))
        if self.hides_communication:
            found.append(Diagnostic("profiles.one_count", DOUBT, name=name))
        if self.is_estimated:
            found.append(Diagnostic("profiles.estimated", DOUBT, name=name))
        elif self.validation and self.is_poor:
            figures = {"error": self.validation.mean_error, "is_validated": bool(self.validated)}
            found.append(Diagnostic("profiles.poor_fit", DOUBT, name=name, **figures))
        elif not self.validated:
            least = LEAST_VALIDATED_POINTS
            found.append(Diagnostic("profiles.too_few_points", DOUBT, name=name, least=least))
        return found

    @property
    def doubts(self) -> list[str]:
        """Sentences that say why this profile may mislead, such as a poor fit or too few points."""
        return sentences(self.diagnostics)

    @property
    def local_range(self) -> tuple[int, int]:
        """The least and the largest local batch that were measured and fit in memory."""
        return self.coverage.min_local_batch, self.safe_batch or self.coverage.max_local_batch

    def why_not_on(self, gpus: int) -> str | None:
        """Why the model cannot run on so many GPUs, as a phrase to follow its name; or None."""
        if gpus < self.min_gpus:
            return f"does not fit in fewer than {self.min_gpus}"
        if not is_whole_replicas(gpus, self.replica_gpus):
            return f"runs on whole replicas of {self.replica_gpus}"
        return None

    def may_fit(self, gpus: int, local_batch: int) -> bool:
        """False if such a pass is likely to run out of memory on so many GPUs."""
        largest = self.memory.largest_batch(gpus) if self.memory else None
        if largest is None and (self.safe_batch or self.is_estimated):
            largest = int(self.local_range_on(gpus)[1])
        return largest is None or local_batch <= largest

    def local_range_on(self, gpus: ArrayLike) -> LocalRange:
        """The least and the largest local batch on `gpus` GPUs.

        This differs from `local_range` only for a sharded model, whose largest batch grows with the
        GPUs and then has the shape of `gpus`.
        """
        return local_range_on(gpus, self.local_range, self.batch_limits)

    @cached_property
    def predictor(self) -> StepTimePredictor:
        """The source of this profile's step times: its measurements, and what it assumes."""
        measured = predictors.MeasuredPredictor(
            self.model, self.points, self.coverage, self._sharding_mode
        )
        size_bytes = self.sharding.traffic_bytes if self.sharding else self.gradient_bytes
        inside, across = self.inside_node, self.across_nodes
        links = predictors.AssumedLinkPredictor(measured, inside, across, size_bytes)
        predictor: StepTimePredictor = measured
        if self.transfer:
            predictor = predictors.TransferredPredictor(links, self.transfer)
        elif inside or across:
            predictor = links
        if self.packing:
            model = None if across else self.model
            predictor = predictors.PackedPredictor(predictor, self.packing, model)
        if predicted := self.predicted_points:
            predictor = predictors.UnmeasuredPredictor(predictor, predicted, self.real_coverage)
        return predictor

    def step_time(self, gpus: ArrayLike, nodes: ArrayLike, local_batch: ArrayLike) -> Floats:
        """Predict the seconds for a step of one pass. The arguments are those of `predict`."""
        return self.step_and_sync_time(gpus, nodes, local_batch)[0]

    def step_and_sync_time(
        self, gpus: ArrayLike, nodes: ArrayLike, local_batch: ArrayLike
    ) -> tuple[Floats, Floats]:
        """Predict the seconds for a step of one pass, and the part of them that communication adds.

        The arguments are those of `predict`.
        """
        config = self._config(gpus, nodes, local_batch)
        step_s, compute_s = self.predictor.times_s(config.flattened())
        shape = np.broadcast(gpus, nodes, local_batch).shape
        return step_s.reshape(shape), np.maximum(step_s - compute_s, 0).reshape(shape)

    def predict(self, gpus: ArrayLike, nodes: ArrayLike, local_batch: ArrayLike) -> Prediction:
        """Predict the time of a step of one pass, with its 90% interval and what it rests on.

        Args:
            gpus: The GPUs of all the nodes together.
            nodes: The nodes that they are spread over.
            local_batch: The samples that each replica takes. A replica is usually one GPU.

        Returns:
            Arrays in the shape that the arguments broadcast to.

        Raises:
            InputError: If an argument is below 1, or there are more nodes than GPUs.
        """
        config = self._config(gpus, nodes, local_batch)
        rows = self.predictor.predict(config.flattened())
        shape = np.broadcast(gpus, nodes, local_batch).shape
        return Prediction(*(column.reshape(shape) for column in vars(rows).values()))

    def config_for(self, gpus: ArrayLike, nodes: ArrayLike, batch: ArrayLike) -> ParallelConfig:
        """How a global batch is run: in the fewest passes that fit in memory.

        A local batch below the measured range is raised to the least that was measured.
        """
        least, most = self.local_range_on(gpus)
        batch, counts = np.asarray(batch, np.int64), np.asarray(gpus, np.int64)
        local_batch, passes = split_batch(batch, replicas_on(counts, self.replica_gpus), most)
        return self._config(gpus, nodes, np.maximum(local_batch, least), passes)

    def accumulated_step_s(self, config: ParallelConfig, pass_s: Floats, sync_s: Floats) -> Floats:
        """The seconds for all of a step's passes, from what `step_and_sync_time` gives for one."""
        optimizer_s = self._optimizer_s(config, pass_s - sync_s) if self.times_optimizer else 0.0
        step_s: Floats = config.accumulated_step_s(pass_s, sync_s, optimizer_s)
        return step_s

    @cached_property
    def times_optimizer(self) -> bool:
        """Whether the optimizer was timed apart. If not, it is charged for every pass."""
        return bool(self._optimizer_times_s)

    def mfu(self, samples_per_s: Numbers, gpus: Numbers) -> Numbers:
        """Model FLOPs utilisation at a speed. None if the GPU or the model's FLOPs are unknown."""
        gpu_type = gpu_type_of(self.gpu_type)
        if not (gpu_type and self.flops_per_sample):
            return None
        return gpu_type.mfu(self.flops_per_sample * samples_per_s, gpus)

    def throughput(self, gpus: ArrayLike, nodes: ArrayLike, batch: ArrayLike) -> Floats:
        """Predict the samples a second, accumulating gradients where the batch needs it.

        Args:
            gpus: The GPUs of all the nodes together.
            nodes: The nodes that they are spread over.
            batch: The global batch, which is the samples of one step over all the GPUs.
        """
        return self.throughput_from(self.step_and_sync_time, gpus, nodes, batch)

    def throughput_from(
        self, times: StepTimes, gpus: ArrayLike, nodes: ArrayLike, batch: ArrayLike
    ) -> Floats:
        """The samples a second at a global batch, with `times` in place of the profile's own."""
        config = self.config_for(gpus, nodes, batch)
        step_s = self.accumulated_step_s(config, *times(gpus, nodes, config.local_batch))
        return np.asarray(batch, dtype=np.int64) / step_s

    def sync_s(self, gpus: ArrayLike, nodes: ArrayLike, batch: ArrayLike) -> Floats:
        """The seconds that communication adds to a step at a global batch."""
        config = self.config_for(gpus, nodes, batch)
        _, pass_sync_s = self.step_and_sync_time(gpus, nodes, config.local_batch)
        sync_s: Floats = config.accumulated_sync_s(pass_sync_s)
        return sync_s

    def without_points(self) -> "Profile":
        """A copy that answers from the fitted curve, even where a point was measured."""
        ignored = tuple(point.model_copy(update={"outlier": True}) for point in self.points)
        return self.model_copy(update={"points": ignored})

    @property
    def _sharding_mode(self) -> Literal["none"] | ShardingStage:
        return self.sharding.stage if self.sharding else "none"

    def _config(
        self, gpus: Numbers, nodes: Numbers, local_batch: Numbers, passes: Numbers = 1
    ) -> ParallelConfig:
        tp = self.coverage.tp_on(gpus)
        return ParallelConfig(gpus, nodes, local_batch, passes, tp, sharding=self._sharding_mode)

    @cached_property
    def _optimizer_times_s(self) -> dict[tuple[int, int], float]:
        """The optimizer's measured times, by GPUs and local batch."""
        times_s = ((p, p.optimizer_time) for p in self.points if not p.outlier)
        return {(p.gpus, p.local_batch): time_s for p, time_s in times_s if time_s is not None}

    def _optimizer_s(self, config: ParallelConfig, compute_s: Floats) -> Floats:
        """The optimizer's time as it was measured there, or else its median over the batches."""
        known = self._optimizer_times_s
        counts = sorted({gpus for gpus, _ in known})
        medians_s = [median(s for (gpus, _), s in known.items() if gpus == n) for n in counts]
        gpus, local_batch = np.asarray(config.gpus), np.asarray(config.local_batch)
        usual_s = np.interp(np.log(gpus), np.log(counts), medians_s)
        if self.sharding:  # each GPU updates only its own shard
            usual_s = usual_s * np.clip(gpus, counts[0], counts[-1]) / gpus
        optimizer_s: Floats = np.minimum(usual_s, _MOST_OPTIMIZER_SHARE * compute_s)
        for (count, batch), time_s in known.items():
            is_measured = (gpus == count) & (local_batch == batch) & (time_s < compute_s)
            optimizer_s = np.where(is_measured, time_s, optimizer_s)
        return optimizer_s


def profile_doubts(profiles: Iterable[Profile]) -> list[Diagnostic]:
    """The doubts about each of these profiles once, in the order of their names."""
    by_name = {profile.name: profile for profile in profiles}
    return [doubt for name in sorted(by_name) for doubt in by_name[name].diagnostics]
