"""What the parent and its workers say to each other."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from elastic.profiler.launch.layouts import RankLayout
from elastic.profiles.measurements import (
    FailureKind,
    Hardware,
    Point,
    ProfiledWorkload,
    Restart,
    Sharding,
)

if TYPE_CHECKING:
    from elastic.profiler.workloads import Blueprint
    from elastic.profiler.workloads.script import Script

NEVER = timedelta(days=1)  # a worker's timeout, since the parent decides what counts as a hang


class TrainingSpec(NamedTuple):
    workload: ProfiledWorkload
    blueprint: "Blueprint | Script"
    checkpoint_dir: Path


class WorkerSpec(NamedTuple):
    """What all of one node's workers are for."""

    hardware: Hardware
    training: TrainingSpec | None
    """With none, they can only time and check all-reduces."""
    timeout_s: float
    start_timeout_s: float = 300.0
    """Importing torch from a network disk can take minutes."""
    log_dir: Path | None = None
    """Where to keep the logs of workers that fail; by default, among the temporary files."""


class Meeting(NamedTuple):
    """Where the ranks of several nodes find each other."""

    host: str
    port: int
    prefix: str


@dataclass(frozen=True)
class Start:
    spec: WorkerSpec
    layout: RankLayout
    rank: int
    local_rank: int
    rendezvous: Meeting | str
    """On one node, a file's path."""


@dataclass(frozen=True)
class TimePoint:
    """Answered by a `Point`."""

    local_batch: int
    allowance_s: float
    with_restart: bool = False
    """A script is not there to be asked afterwards."""


@dataclass(frozen=True)
class TimeAllReduce:
    """Answered by an `AllReduce`."""

    size_bytes: int


@dataclass(frozen=True)
class TryBatch:
    """Answered by None, if two whole steps fit in memory."""

    local_batch: int


@dataclass(frozen=True)
class Describe:
    """Answered by `Facts`."""


@dataclass(frozen=True)
class TimeRestart:
    """Answered by a `Restart`. Only the parent knows how long the workers took to start."""

    start_s: float


Request: TypeAlias = TimePoint | TimeAllReduce | TryBatch | Describe | TimeRestart


class Facts(NamedTuple):
    """Fields of the measurement file that only a built model shows."""

    parameters: int
    gradient_bytes: int
    tokens_per_sample: float | None
    epoch_samples: int | None
    sharding: Sharding | None
    workload: dict[str, Any] | None = None
    """The fields of it that a script turned out to have."""


class ScriptOrder(NamedTuple):
    """One run of a script, on one node."""

    spec: WorkerSpec
    layout: RankLayout
    node: int
    meeting: Meeting | None
    request: TimePoint | TryBatch
    launched_at_s: float
    checkpoint_folder: Path | None
    """Where a checkpoint can be timed, outside the sandbox."""


class ScriptAnswer(NamedTuple):
    point: Point
    facts: Facts
    restart: Restart | str | None
    """Or why it could not be measured."""


@dataclass(frozen=True)
class Heartbeat:
    activity: str


@dataclass(frozen=True)
class Done:
    answer: Any


@dataclass(frozen=True)
class Failed:
    kind: FailureKind
    message: str
    recovered: bool = False
    """The worker can take another request."""
    traceback: str | None = None
    """If the fault is in the user's own code, which ends the run. It may be empty."""
    is_death: bool = False
    logs: str | None = None
    """The folder, on the node that failed, where the workers' logs were kept."""

    @property
    def weight(self) -> tuple[bool, ...]:
        """Of several ranks' failures, the heaviest is the cause and the others follow from it."""
        return (
            self.kind == "out_of_memory",
            self.is_death,
            self.traceback is not None,
            self.kind != "hang",
        )
