"""What the user asks the profiler to do."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from elastic.defaults import NODE_TIMEOUT_S
from elastic.errors import InputError, require_known, require_positive
from elastic.files import StrPath
from elastic.profiles.measurements import Precision, Strategy

DeviceChoice = Literal["auto", "cuda", "cpu"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `elastic profile`. None means the default for the device.

    A `precision` or `channels_last` of None is as a stored run had it, if one is resumed.
    """

    model: str = ""
    dataset: str | None = None
    name: str | None = None
    gpus: Sequence[int] | None = None
    batch_sizes: Sequence[int] | None = None
    full_grid: bool = False
    device: DeviceChoice = "auto"
    budget_s: float | None = None
    precision: Precision | None = None
    channels_last: bool | None = None
    compile: bool = False
    data_root: StrPath | None = None
    download: bool = False
    image_size: int | None = None
    threads: int = 1
    loader_workers: int | None = None
    memory_limit_gb: float | None = None
    find_largest_batch: bool | None = None
    timeout_s: float | None = None
    overwrite: bool = False
    strategy: Strategy = "ddp"
    seq_len: int | None = None
    nodes: Sequence[int] | None = None
    gpus_per_node: int | None = None
    node_timeout_s: float = NODE_TIMEOUT_S
    restart_cost: bool = True
    checkpoint_dir: StrPath | None = None
    script: Sequence[str] | None = None
    """In place of a `model`: a training script and its arguments, where `{batch}` is filled in."""
    allow_writes: Sequence[StrPath] = ()
    """Folders that the script may really change. Its other writes go to a sandbox."""
    allow_subprocesses: bool = False
    """Whether the script may start programs that the sandbox cannot keep from changing files."""

    @property
    def whole_grid(self) -> bool:
        """Whether every point is measured, however long it takes and however good the fit is."""
        return self.full_grid or self.batch_sizes is not None

    def __post_init__(self) -> None:
        if bool(self.model) == bool(self.script) or isinstance(self.script, str):
            raise InputError(
                "Give either --model, or after -- a script and its arguments, as in: "
                "elastic profile --name mine -- train.py --batch {batch}"
            )
        if self.model and (self.allow_writes or self.allow_subprocesses):
            raise InputError("--allow-writes and --allow-subprocesses are for a script. Drop them.")
        require_known("--device", self.device, get_args(DeviceChoice))
        require_known("--precision", self.precision or "default", get_args(Precision))
        require_known("--strategy", self.strategy, get_args(Strategy))
        for option, counts in (
            ("--gpus", self.gpus),
            ("--nodes", self.nodes),
            ("--batch-sizes", self.batch_sizes),
        ):
            if counts is not None and not (counts and 1 <= min(counts) <= max(counts) <= 10**9):
                raise InputError(f"{option} needs whole numbers from 1 up, such as 1,2,4.")
        for option, amount in (
            ("--budget", self.budget_s),
            ("--timeout", self.timeout_s),
            ("--memory-limit", self.memory_limit_gb),
            ("--image-size", self.image_size),
            ("--threads", self.threads),
            ("--seq-len", self.seq_len),
            ("--gpus-per-node", self.gpus_per_node),
            ("--node-timeout", self.node_timeout_s),
        ):
            require_positive(option, amount)
        if (self.loader_workers or 0) < 0:
            raise InputError("--loader-workers cannot be negative. Use 0 to load in the worker.")
        if self.channels_last and self.strategy == "fsdp":
            raise InputError("FSDP cannot shard weights that are --channels-last. Drop one.")
