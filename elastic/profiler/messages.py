"""What the parent and its workers say to each other."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from elastic.profiles.measurements import FailureKind, Setup

if TYPE_CHECKING:
    from elastic.profiler.datasets import Source


@dataclass(frozen=True)
class Start:
    """Answered by the model's parameter count and its gradients' size in bytes."""

    setup: Setup
    source: "Source"
    rank: int
    ranks: int
    rendezvous: str


@dataclass(frozen=True)
class TimePoint:
    """Answered by a `Point`."""

    local_batch: int
    allowance_s: float


@dataclass(frozen=True)
class TimeAllReduce:
    """Answered by an `AllReduce`."""

    size_bytes: int


@dataclass(frozen=True)
class TryBatch:
    """Answered by None, if two whole steps fit in memory."""

    local_batch: int


Request: TypeAlias = TimePoint | TimeAllReduce | TryBatch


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
