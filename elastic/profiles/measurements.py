"""The measurement file that `elastic profile` writes."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from elastic.common.phrases import counted
from elastic.profiles.documents import Document, Record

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
    """Random tensors of the dataset's shape were timed, not its samples."""
    image_size: PositiveInt | None = None
    classes: PositiveInt | None = None
    epoch_samples: PositiveInt | None = None
    seq_len: PositiveInt | None = None
    definition_digest: str | None = None
    """Of the user's file, or of a language model's configuration."""
    strategy: Strategy = "ddp"
    precision: Precision
    channels_last: bool
    compile: bool
    threads: PositiveInt
    loader_workers: int
    memory_limit_bytes: PositiveInt | None = None


class Hardware(Record):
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

    def least_version(self) -> int:
        """Version 1 knows only classifiers under DDP, and version 2 no `default` precision."""
        if self.workload.precision == "default":
            return 3
        return 2 if self.workload.classes is None or self.workload.strategy != "ddp" else 1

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
        ways = {"matrix products": self.cuda_matmul, "convolutions": self.cudnn_conv}
        if device == "cpu":
            ways = {"matrix products": self.mkldnn_matmul, "convolutions": self.mkldnn_conv}
        return " and ".join(
            f"{'full fp32' if way == 'ieee' else way.upper()} for {work}"
            for work, way in ways.items()
        )


class Point(Record):
    """One configuration's timings, in seconds. What was not measured is None."""

    gpus: Count
    nodes: Count = 1
    local_batch: Count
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
    """As they stood after the steps, since a recipe may set them."""
    steady: bool | None = None
    weights_agree: bool | None = None
    peak_memory_bytes: int | None = None
    """On the fullest GPU."""
    power_w: float | None = None
    """Summed over the GPUs, as `step_energy_j` is."""
    step_energy_j: float | None = None
    utilisation: float | None = None
    warnings: tuple[str, ...] = ()
    passes: Count = 1
    """The batches that a script accumulates. Its raw times are each of so many."""
    step_times: tuple[float, ...] = ()
    data_times: tuple[float, ...] = ()
    no_sync_step_times: tuple[float, ...] = ()

    @model_validator(mode="after")
    def _possible(self) -> Self:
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


class Failure(Record):
    gpus: Count
    nodes: Count = 1
    local_batch: Count
    kind: FailureKind
    message: str


class BatchLimit(Record):
    """The bracket around the largest local batch that fits one device."""

    fits: int = 0
    too_large: int | None = None
    gpus: Count | None = None
    """Where it was searched for, which matters to a sharded model."""


class Sharding(Record):
    """What FSDP spreads over the GPUs, and what it costs to do so."""

    traffic_bytes: PositiveFloat
    """The all-reduce that would move as much as one pass's all-gathers and reduce-scatter do."""
    state_bytes: PositiveFloat | None = None
    """Weights, gradients and optimizer state, over all the GPUs."""

    @classmethod
    def usual(cls, gradient_bytes: float) -> Self:
        """Two all-gathers and a reduce-scatter, each of them half an all-reduce."""
        return cls(traffic_bytes=1.5 * gradient_bytes)


class Restart(Record):
    """The time that a job loses in moving to other GPUs."""

    gpus: Count
    nodes: Count = 1
    checkpoint_s: NonNegativeFloat
    start_s: NonNegativeFloat
    """New processes, imports, the process group and the model."""
    load_s: NonNegativeFloat
    first_step_s: NonNegativeFloat
    """What it takes beyond a steady step."""
    checkpoint_bytes: int

    @property
    def total_s(self) -> float:
        return self.checkpoint_s + self.start_s + self.load_s + self.first_step_s


class Measurements(Document):
    """Timings of one workload on one kind of hardware. A CSV gives the points alone."""

    kind: Literal["measurements"] = "measurements"
    format_version: int = 1
    name: str = ""
    setup: Setup | None = None
    parameters: PositiveInt | None = None
    gradient_bytes: PositiveInt | None = None
    tokens_per_sample: PositiveFloat | None = None
    epoch_samples: PositiveInt | None = None
    """As the user's own code gives it; a dataset's is in `setup`."""
    sharding: Sharding | None = None
    batch_limit: BatchLimit | None = None
    points: tuple[Point, ...]
    failures: tuple[Failure, ...] = ()
    all_reduce: tuple[AllReduce, ...] = ()
    restarts: tuple[Restart, ...] = ()
    assumptions: tuple[str, ...] = ()
    """What had to be assumed to read a table."""

    def _least_version(self) -> int:
        return max(2 if self.sharding else 1, self.setup.least_version() if self.setup else 1)


def device_count(count: int, device: str | None, nodes: int = 1) -> str:
    """`2 GPUs`, or `2 CPU workers`: CPU timings are never shown as a GPU's."""
    kind = "CPU worker" if device == "cpu" else "GPU"
    return counted(count, kind) + f" on {nodes} nodes" * (nodes > 1)
