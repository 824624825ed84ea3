"""The measurement file that `elastic profile` writes, and what a profile keeps of its points."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, Self, TypeAlias

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from elastic.common.defaults import GPUS_PER_NODE
from elastic.common.formatting import counted
from elastic.profiles.documents import Document, Record
from elastic.profiles.parallel import Numbers, ParallelConfig

MAX_GPUS = 1_000_000

Device: TypeAlias = Literal["cuda", "cpu"]
Precision: TypeAlias = Literal["default", "fp32", "tf32", "bf16", "fp16"]
Strategy: TypeAlias = Literal["ddp", "fsdp"]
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
    strategy: Strategy = "ddp"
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

    @property
    def config(self) -> ParallelConfig:
        return ParallelConfig(self.gpus, self.nodes, self.local_batch)


class Point(ConfigRecord):
    """The timings of one configuration, in seconds. What was not measured is None."""

    step_time: PositiveFloat
    """The mean that a long run sustains. The next three fields add up to it."""
    compute_time: NonNegativeFloat | None = None
    sync_time: NonNegativeFloat | None = None
    data_time: NonNegativeFloat | None = None
    step_time_iqr: NonNegativeFloat | None = None
    samples_per_s: PositiveFloat | None = None
    tokens_per_s: PositiveFloat | None = None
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

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.nodes > self.gpus:
            raise ValueError("there are more nodes than gpus")
        if (self.sync_time or 0) >= self.step_time:
            raise ValueError("sync_time must be less than step_time")
        return self


class AllReduce(Record):
    """An all-reduce timed by itself. Bandwidths are as nccl-tests defines them."""

    gpus: Count
    nodes: Count = 1
    size_bytes: PositiveInt
    time_s: PositiveFloat
    algbw_gb_per_s: float
    busbw_gb_per_s: float
    times_s: tuple[float, ...] = ()

    @classmethod
    def timed(
        cls, gpus: int, nodes: int, size_bytes: int, time_s: float, times_s: Sequence[float] = ()
    ) -> Self:
        """The record of an all-reduce that took `time_s`, with its bandwidths worked out."""
        algbw = size_bytes / time_s / 1e9
        return cls(
            gpus=gpus,
            nodes=nodes,
            size_bytes=size_bytes,
            time_s=time_s,
            algbw_gb_per_s=algbw,
            busbw_gb_per_s=algbw * 2 * (gpus - 1) / gpus,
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
    """What FSDP spreads over the GPUs, and what it costs to do so."""

    traffic_bytes: PositiveFloat
    """The all-reduce that would move as much as one pass's all-gathers and reduce-scatter do."""
    state_bytes: PositiveFloat | None = None
    """Weights, gradients and optimizer state, over all the GPUs."""

    @classmethod
    def usual(cls, gradient_bytes: float) -> Self:
        """FSDP's default traffic: two all-gathers and a reduce-scatter, each half an all-reduce."""
        return cls(traffic_bytes=1.5 * gradient_bytes)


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
    gradient_bytes: PositiveInt | None = None
    tokens_per_sample: PositiveFloat | None = None
    epoch_samples: PositiveInt | None = None
    """The size of an epoch, as the user's own code gives it. A dataset's is in `setup`."""
    sharding: Sharding | None = None
    batch_limit: BatchLimit | None = None
    points: tuple[Point, ...]
    failures: tuple[Failure, ...] = ()
    all_reduce: tuple[AllReduce, ...] = ()
    restarts: tuple[Restart, ...] = ()
    assumptions: tuple[str, ...] = ()
    """What had to be assumed to read a table."""


class MergedPoint(ConfigRecord):
    """A measured configuration as a profile keeps it: the median of its repeats."""

    nodes: Count
    step_time: PositiveFloat
    sync_time: NonNegativeFloat | None = None
    data_time: NonNegativeFloat | None = None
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
