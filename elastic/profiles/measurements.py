"""The measurement file that `elastic profile` writes, and what a profile keeps of its points."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, Self, TypeAlias, get_args

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from elastic.common.defaults import GPUS_PER_NODE
from elastic.common.formatting import counted
from elastic.profiles.collectives import Collective, TimedKind, all_reduces_in
from elastic.profiles.documents import Document, Record
from elastic.profiles.gpu_types import gpu_type_of
from elastic.profiles.parallel import Checkpointing, Numbers, ParallelConfig, ShardingStage

MAX_GPUS = 1_000_000
MAX_EPOCH_SAMPLES = 10**15

Device: TypeAlias = Literal["cuda", "cpu"]
Precision: TypeAlias = Literal["default", "fp32", "tf32", "bf16", "pure-bf16", "fp16"]
Strategy: TypeAlias = Literal["ddp", "fsdp"]
LoraTargets: TypeAlias = Literal["attention", "all"]
PointBasis: TypeAlias = Literal["measured", "emulated", "estimated"]
FailureKind: TypeAlias = Literal["out_of_memory", "crash", "hang"]
Count: TypeAlias = Annotated[int, Field(ge=1, le=10**9)]


class ProfiledWorkload(Record):
    """What was trained, and how."""

    model: str
    dataset: str
    synthetic_data: bool
    """Whether random tensors of the dataset's shape were timed, and not its samples."""
    image_size: PositiveInt | None = None
    classes: PositiveInt | None = None
    epoch_samples: PositiveInt | None = None
    seq_len: PositiveInt | None = None
    definition_digest: str | None = None
    """A hash of the user's file, or of a language model's configuration."""
    strategy: Strategy | ShardingStage = "ddp"
    tp: PositiveInt = 1
    """The tensor parallelism that was asked of a recipe. A script's is in each of its points."""
    checkpointing: Checkpointing = "none"
    lora_rank: PositiveInt | None = None
    lora_targets: LoraTargets | None = None
    precision: Precision
    channels_last: bool
    compile: bool
    threads: PositiveInt
    loader_workers: int
    memory_limit_bytes: PositiveInt | None = None


class Hardware(Record):
    """The device and the host that a workload was timed on."""

    device: Device
    device_name: str
    device_memory_bytes: int | None = None
    backend: str
    cpu_name: str
    cpu_cores: int


class Setup(Record):
    """Everything that must be equal for two timings to belong in one file."""

    workload: ProfiledWorkload
    hardware: Hardware
    versions: dict[str, str]

    def differences(self, other: "Setup") -> list[str]:
        """A phrase for each field that differs, giving this value and then the other."""
        theirs = other.model_dump()
        return [
            f"{field} was {ours.get(field)} and is now {theirs[part].get(field)}"
            for part, ours in self.model_dump().items()
            for field in ours | theirs[part]
            if ours.get(field) != theirs[part].get(field)
        ]


class PrecisionFlags(Record):
    """How `torch.backends` computed with fp32 tensors: in `ieee`, `tf32` or `bf16`."""

    cuda_matmul: str
    cudnn_conv: str
    cudnn_rnn: str
    mkldnn_matmul: str
    mkldnn_conv: str

    def in_words(self, device: str | None) -> str:
        """A phrase for the flags that apply on this device."""
        matmul, conv = self.cuda_matmul, self.cudnn_conv
        if device == "cpu":
            matmul, conv = self.mkldnn_matmul, self.mkldnn_conv
        matmul, conv = ("full fp32" if flag == "ieee" else flag.upper() for flag in (matmul, conv))
        return f"{matmul} for matrix products and {conv} for convolutions"


class ConfigRecord(Record):
    """The base of the records that are about one count of GPUs and nodes, at one local batch."""

    gpus: Count
    nodes: Count = 1
    local_batch: Count
    basis: PointBasis = "measured"
    """`emulated` if only the first of the `gpus` ranks ran. Its communication is then predicted."""


class RunRecord(ConfigRecord):
    """The base of the records of a configuration that ran, and so showed its layout."""

    tp: Count = 1
    pp: Count = 1
    cp: Count = 1
    """The degrees of tensor, pipeline and context parallelism."""

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        if self.gpus % self.replica_gpus:
            raise ValueError("gpus must be a multiple of tp, pp and cp together")
        return self

    @property
    def replica_gpus(self) -> int:
        """The GPUs that share each batch."""
        return self.tp * self.pp * self.cp

    @property
    def layout(self) -> str | None:
        """The degrees that are above 1, as in `tp 4, pp 2`. None under plain data parallelism."""
        degrees = {"tp": self.tp, "pp": self.pp, "cp": self.cp}
        return ", ".join(f"{name} {n}" for name, n in degrees.items() if n > 1) or None

    @property
    def config(self) -> ParallelConfig:
        """The configuration as a fit sees it, in which all that share a batch count as `tp`."""
        return ParallelConfig(self.gpus, self.nodes, self.local_batch, tp=self.replica_gpus)


class Point(RunRecord):
    """The timings of one configuration, in seconds. What was not measured is None."""

    step_time: PositiveFloat
    """The mean that a long run sustains, for a step of one pass. The next three add up to it."""
    compute_time: NonNegativeFloat | None = None
    sync_time: NonNegativeFloat | None = None
    data_time: NonNegativeFloat | None = None
    optimizer_time: NonNegativeFloat | None = None
    """The part of compute that a step spends only once, however many passes it accumulates."""
    step_time_iqr: NonNegativeFloat | None = None
    mean_batch: PositiveFloat | None = None
    """The mean samples of a replica's pass, where that is not `local_batch`."""
    samples_per_s: PositiveFloat | None = None
    """The samples that passed, over the time that they took, with any accumulation as it was."""
    tokens_per_s: PositiveFloat | None = None
    """Likewise, without padding."""
    padding_share: float | None = None
    """The share of the batches' positions that were padding."""
    mfu: float | None = None
    """Model FLOPs utilisation, if the GPU's type and the model's FLOPs are known."""
    device: Device | None = None
    recorded_on: str | None = None
    """The device's name, if the point comes from a `Recorder` in a user's own loop."""
    precision_flags: PrecisionFlags | None = None
    """The flags as they stood after the steps, since a recipe may set them."""
    steady: bool | None = None
    weights_agree: bool | None = None
    peak_memory_bytes: int | None = None
    """The peak of the fullest GPU."""
    power_w: float | None = None
    """The power of all the GPUs together. `step_energy_j` is their sum too."""
    step_energy_j: float | None = None
    utilisation: float | None = None
    warnings: tuple[str, ...] = ()
    passes: Count = 1
    """The passes that a script accumulates in a step. Each raw time below covers them all."""
    step_times: tuple[float, ...] = ()
    data_times: tuple[float, ...] = ()
    no_sync_step_times: tuple[float, ...] = ()
    collectives: tuple[Collective, ...] = ()
    """Those of an emulated step's last pass, from which its `sync_time` is predicted."""
    network: str | None = None
    """The links that this prediction assumes, in words."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.nodes > self.gpus:
            raise ValueError("there are more nodes than gpus")
        if self.basis == "estimated":
            raise ValueError("an estimate is not a measurement")
        if (self.sync_time or 0) >= self.step_time:
            raise ValueError("sync_time must be less than step_time")
        if (self.optimizer_time or 0) + (self.sync_time or 0) >= self.step_time:
            raise ValueError("optimizer_time and sync_time must be less than step_time together")
        return self


class AllReduce(Record):
    """An all-reduce, all-gather or reduce-scatter timed by itself, in nccl-tests' terms."""

    gpus: Count
    nodes: Count = 1
    size_bytes: PositiveInt
    time_s: PositiveFloat
    algbw_gb_per_s: float
    busbw_gb_per_s: float
    times_s: tuple[float, ...] = ()

    @classmethod
    def timed(
        cls,
        gpus: int,
        nodes: int,
        size_bytes: int,
        time_s: float,
        times_s: Sequence[float] = (),
        kind: TimedKind = "all_reduce",
    ) -> Self:
        """The record of a collective that took `time_s`, with its bandwidths worked out."""
        algbw = size_bytes / time_s / 1e9
        return cls(
            gpus=gpus,
            nodes=nodes,
            size_bytes=size_bytes,
            time_s=time_s,
            algbw_gb_per_s=algbw,
            busbw_gb_per_s=algbw * all_reduces_in(kind) * 2 * (gpus - 1) / gpus,
            times_s=tuple(times_s),
        )


class Failure(ConfigRecord):
    """A configuration that could not be timed, and why."""

    kind: FailureKind
    message: str


class BatchLimit(Record):
    """The bracket around the largest local batch that fits one device."""

    fits: int = 0
    too_large: int | None = None
    gpus: Count | None = None
    """The GPU count of the search, which matters to a sharded model."""


class Sharding(Record):
    """What FSDP or ZeRO spreads over the GPUs, and what it costs to do so."""

    stage: ShardingStage = "fsdp"
    """ZeRO's third stage is `fsdp`."""
    traffic_bytes: PositiveFloat
    """The all-reduce that would move as much as one pass's all-gathers and reduce-scatter do."""
    state_bytes: PositiveFloat | None = None
    """What is divided of the weights, gradients and optimizer state, over all the GPUs."""
    gathered_bytes: PositiveFloat | None = None
    """The weights, frozen ones included, that are gathered for each direction of a pass."""

    @classmethod
    def usual(
        cls, gradient_bytes: float, weight_bytes: float, stage: ShardingStage = "fsdp"
    ) -> Self:
        """The default traffic, in which each all-gather or reduce-scatter is half an all-reduce.

        FSDP gathers all weights twice. The lower stages gather the trainable ones once.
        """
        if stage != "fsdp":
            return cls(stage=stage, traffic_bytes=gradient_bytes)
        return cls(traffic_bytes=weight_bytes + gradient_bytes / 2, gathered_bytes=weight_bytes)


class Restart(Record):
    """The time that a job loses in moving to other GPUs."""

    gpus: Count
    nodes: Count = 1
    checkpoint_s: NonNegativeFloat
    start_s: NonNegativeFloat
    """The time to start new processes, import, join the process group and build the model."""
    load_s: NonNegativeFloat
    first_step_s: NonNegativeFloat
    """How much longer the first step takes than a steady one."""
    checkpoint_bytes: int

    @property
    def total_s(self) -> float:
        return self.checkpoint_s + self.start_s + self.load_s + self.first_step_s


class Measurements(Document):
    """The timings of one workload on one kind of hardware. A CSV gives only `points`.

    docs/files.md describes each field.
    """

    kind: Literal["measurements"] = "measurements"
    name: str = ""
    setup: Setup | None = None
    parameters: PositiveInt | None = None
    """All of the model's weights, frozen ones included."""
    trainable_parameters: PositiveInt | None = None
    gradient_bytes: PositiveInt | None = None
    flops_per_sample: PositiveFloat | None = None
    """The model FLOPs of one sample, forward and backward, without padding or recomputation."""
    tokens_per_sample: PositiveFloat | None = None
    """The mean, without padding."""
    epoch_samples: PositiveInt | None = None
    """The size of an epoch, as the user's own code gives it. A dataset's is in `setup`."""
    sharding: Sharding | None = None
    batch_limit: BatchLimit | None = None
    points: tuple[Point, ...]
    failures: tuple[Failure, ...] = ()
    all_reduce: tuple[AllReduce, ...] = ()
    all_gather: tuple[AllReduce, ...] = ()
    reduce_scatter: tuple[AllReduce, ...] = ()
    restarts: tuple[Restart, ...] = ()
    assumptions: tuple[str, ...] = ()
    """What had to be assumed to read a table."""

    @property
    def device_name(self) -> str | None:
        """The name of the GPU or CPU that was timed, if that is known."""
        if self.setup:
            return self.setup.hardware.device_name
        return next((point.recorded_on for point in self.points if point.recorded_on), None)

    def with_mfu(self, point: Point) -> Point:
        """A point of this workload with its MFU, if the FLOPs and the type of GPU are known."""
        gpu_type = gpu_type_of(point.recorded_on or self.device_name)
        if not (
            gpu_type and self.flops_per_sample and point.samples_per_s and point.device == "cuda"
        ):
            return point
        mfu = gpu_type.mfu(self.flops_per_sample * point.samples_per_s, point.gpus)
        return point.model_copy(update={"mfu": mfu})

    @property
    def timed_collectives(self) -> dict[TimedKind, tuple[AllReduce, ...]]:
        """The collectives that were timed by themselves, by kind."""
        return {kind: getattr(self, kind) for kind in get_args(TimedKind)}


class MergedPoint(RunRecord):
    """A measured configuration as a profile keeps it: the median of its repeats."""

    nodes: Count
    step_time: PositiveFloat
    sync_time: NonNegativeFloat | None = None
    data_time: NonNegativeFloat | None = None
    optimizer_time: NonNegativeFloat | None = None
    passes: Count = 1
    """The passes that were accumulated in each of the measured steps."""
    replica_sync_time: NonNegativeFloat | None = None
    """If emulated: the communication inside a replica. It is not in `sync_time`."""
    predicted_range_s: tuple[PositiveFloat, PositiveFloat] | None = None
    """If emulated or estimated: the quickest and the slowest step time that is likely."""
    peak_memory_bytes: NonNegativeFloat | None = None
    power_w: NonNegativeFloat | None = None
    repeats: Count = 1
    repeat_range_s: tuple[PositiveFloat, PositiveFloat] | None = None
    """The quickest and the slowest repeat, if they disagree."""
    outlier: bool = False
    """Whether it is so far from the other points that the model's time is used in its place."""


class Coverage(Record):
    """How far the measurements reach. A zero means that there were none of that kind."""

    min_local_batch: Count
    max_local_batch: Count
    min_gpus: Count
    max_gpus_per_node: PositiveFloat
    max_gpus_on_one_node: int
    max_gpus_across_nodes: int
    max_nodes: Count
    replica_gpus: Count = 1
    """The most GPUs that shared a batch. A run on fewer than that is one replica."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_local_batch > self.max_local_batch:
            raise ValueError("min_local_batch is above max_local_batch")
        return self

    @property
    def max_gpus(self) -> int:
        return max(self.max_gpus_on_one_node, self.max_gpus_across_nodes)

    @property
    def likely_gpus_per_node(self) -> int:
        """The probable size of a node. Runs on a single node do not show that it was full."""
        most = max(self.max_gpus_on_one_node, math.ceil(self.max_gpus_per_node))
        return most if self.max_nodes > 1 else max(most, GPUS_PER_NODE)

    def tp_on(self, gpus: Numbers) -> Numbers:
        """The GPUs that share each batch, in a run on so many."""
        return 1 if self.replica_gpus == 1 else np.minimum(gpus, self.replica_gpus)

    def contains_batch(self, config: ParallelConfig) -> Numbers:
        """Whether each row's local batch lies within those that were measured."""
        batch = config.local_batch
        return (self.min_local_batch <= batch) & (batch <= self.max_local_batch)

    def contains(self, config: ParallelConfig) -> Numbers:
        """Whether each row lies within the measured GPUs, nodes and local batches."""
        max_gpus = np.where(config.nodes > 1, self.max_gpus_across_nodes, self.max_gpus_on_one_node)
        has_gpus = (self.min_gpus <= config.gpus) & (config.gpus <= max_gpus)
        has_node_size = config.gpus_per_node <= self.max_gpus_per_node
        has_nodes = config.nodes <= self.max_nodes
        return has_gpus & has_nodes & has_node_size & self.contains_batch(config)


def device_count(count: int, device: str | None, nodes: int = 1) -> str:
    """A phrase such as `8 GPUs on 2 nodes` or `2 CPU workers`. A CPU is never called a GPU."""
    devices = counted(count, "CPU worker" if device == "cpu" else "GPU")
    return f"{devices} on {nodes} nodes" if nodes > 1 else devices
