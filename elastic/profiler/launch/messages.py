"""What the parent and its workers say to each other."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from elastic.profiler.grid import RankLayout
from elastic.profiler.workloads import WorkloadFactory
from elastic.profiler.workloads.user_code import Script
from elastic.profiles.collectives import TimedKind
from elastic.profiles.measurements import Hardware, Point, ProfiledWorkload, Restart, Sharding

NO_TIMEOUT = timedelta(days=1)
"""The timeout of a worker's collectives and stores. The parent decides what counts as a hang."""
LAUNCH_FILE = "launch.pickle"
"""The file in the workers' scratch folder that holds their `WorkerLaunch`."""


@dataclass(frozen=True, kw_only=True)
class WorkerSpec:
    """What all of a run's workers share. With no more than this, they can time collectives."""

    hardware: Hardware
    timeout_s: float
    start_timeout_s: float = 300.0
    """Importing torch from a network disk can take minutes."""
    log_dir: Path | None = None
    """Where to keep the logs of workers that fail; by default, among the temporary files."""


@dataclass(frozen=True, kw_only=True)
class TrainingSpec(WorkerSpec):
    """A `WorkerSpec` for workers that train."""

    workload: ProfiledWorkload
    factory: WorkloadFactory | Script
    checkpoint_dir: Path

    @property
    def script(self) -> Script | None:
        """The user's script, if that is what trains."""
        return self.factory if isinstance(self.factory, Script) else None


class Rendezvous(NamedTuple):
    """The key-value store at which the ranks of several nodes find each other."""

    host: str
    port: int
    prefix: str


def connect_to_store(rendezvous: Rendezvous) -> Any:
    """A client of that store, whose keys all get the rendezvous's prefix."""
    from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

    host, port, prefix = rendezvous
    return PrefixStore(prefix, TCPStore(host, port, timeout=NO_TIMEOUT))


@dataclass(frozen=True)
class WorkerLaunch:
    """What one node's workers are started with."""

    spec: WorkerSpec
    layout: RankLayout
    node: int
    rendezvous: Rendezvous | None
    """None if the layout has only one node."""

    @property
    def ranks(self) -> range:
        """The ranks that run on this node."""
        return self.layout.real.ranks_on(self.node)


class TimePoint(NamedTuple):
    """A request to time training at one batch for about so long. A `PointResult` answers it."""

    local_batch: int
    allowance_s: float
    with_restart: bool = False
    """Whether a script should time a restart too, since it cannot be asked afterwards."""


class TryBatch(NamedTuple):
    """A request to take two steps at one batch. None answers it, if they fit in memory."""

    local_batch: int


class TimeCollective(NamedTuple):
    """A request to time one kind of collective at one size. An `AllReduce` answers it."""

    size_bytes: int
    kind: TimedKind = "all_reduce"


class TimeRestart(NamedTuple):
    """A request to time a recipe's checkpoint. A `Restart` answers it."""

    start_s: float
    """How long the workers took to start, which only the parent knows."""


Request: TypeAlias = TimePoint | TryBatch | TimeCollective | TimeRestart


@dataclass(frozen=True)
class ScriptLaunch(WorkerLaunch):
    """What one node's ranks of a script are started with. They serve one request, and end."""

    spec: TrainingSpec
    script: Script
    request: TimePoint | TryBatch
    launched_at_s: float
    checkpoint_folder: Path | None
    """Where a checkpoint can be timed, outside the sandbox."""
    hides_torchrun: bool = False
    """Whether the script is to see none of torchrun's variables, as if it were run by itself."""


class ModelFacts(NamedTuple):
    """The fields of the measurement file that only a built model shows."""

    parameters: int
    trainable_parameters: int
    gradient_bytes: int
    sharding: Sharding | None
    tokens_per_sample: float | None = None
    flops_per_sample: float | None = None
    epoch_samples: int | None = None
    workload: dict[str, Any] | None = None
    """The fields of `ProfiledWorkload` that a script turned out to have."""


class PointResult(NamedTuple):
    """A measured point, and what was learnt with it."""

    point: Point
    facts: ModelFacts
    restart: Restart | str | None = None
    """From a script that was asked for it: the cost of a restart, or why that is unknown."""


class Heartbeat(NamedTuple):
    """A worker's sign of progress, with what it is doing."""

    activity: str


class Done(NamedTuple):
    """A worker's answer to a request, or its word that it has started."""

    answer: Any
