"""What a caller gives to `profile`: the settings of the run, and an observer of its progress."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from elastic.common.defaults import NODE_TIMEOUT_S
from elastic.common.errors import InputError, require_known, require_positive
from elastic.common.files import StrPath
from elastic.profiles.measurements import (
    Failure,
    LoraTargets,
    Measurements,
    Point,
    Precision,
    Strategy,
)
from elastic.profiles.parallel import Checkpointing

DeviceChoice = Literal["auto", "cuda", "cpu"]
MAX_EMULATED_GPUS = 16_384


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `elastic profile`. Give either `model` or `script`.

    Raises:
        InputError: A value is out of range, or two options do not go together.
    """

    model: str = ""
    """A torchvision classifier, `timm:NAME`, `hf:NAME`, `file.py:factory` or `module:factory`."""
    dataset: str | None = None
    """`food101`, `cifar100` or a folder of images. A user's factory gets it as an argument."""
    name: str | None = None
    """The name to save the measurements under. By default it is made from the model's."""
    gpus: Sequence[int] | None = None
    """The counts of GPUs, or CPU workers, to measure. By default, powers of two and all of them."""
    batch_sizes: Sequence[int] | None = None
    """The local batches to measure, all of them. By default some are chosen to fill the budget."""
    full_grid: bool = False
    """Whether to measure every default batch, and not only those that would improve the fit."""
    device: DeviceChoice = "auto"
    """`cuda`, `cpu`, or `auto`, which takes the GPUs if there are any."""
    budget_s: float | None = None
    """About how long to run. By default 600 s on GPUs and 180 s on CPU, for up to four counts."""
    precision: Precision | None = None
    """`default`, `fp32`, `tf32`, `bf16`, `fp16` or, for `hf:NAME`, `pure-bf16`. None is a resumed
    run's, or else `default`."""
    channels_last: bool | None = None
    """Whether images use the NHWC layout. None is as a resumed run had it, or else on for a stock
    classifier under DDP on a GPU, with `tf32`, `bf16` or `fp16`."""
    compile: bool = False
    """Whether to use `torch.compile`. It triples the default budget."""
    data_root: StrPath | None = None
    """The folder that holds the dataset. By default, `./data`."""
    download: bool = False
    """Whether to fetch `food101` or `cifar100` if it is absent, and not time random tensors."""
    image_size: int | None = None
    """The side of each image in pixels. By default, as suits the dataset and the model."""
    threads: int = 1
    """The CPU threads of each worker."""
    loader_workers: int | None = None
    """Each worker's data loaders. By default its share of the spare cores up to 8, or 0 on CPU."""
    memory_limit_gb: float | None = None
    """The memory that each worker may use. By default the GPU's, or a share of the free RAM."""
    find_largest_batch: bool | None = None
    """Whether to search for the largest batch that fits. By default, on a GPU with no
    `batch_sizes`."""
    timeout_s: float | None = None
    """So long with no progress is a hang. By default 120; 300 for a script; 900 with `compile`."""
    overwrite: bool = False
    """Whether to start again, in place of resuming the run that is stored under this name."""
    strategy: Strategy = "ddp"
    """`ddp`, or `fsdp` to shard the model over the GPUs."""
    seq_len: int | None = None
    """The tokens of each sample: 512 by default for `hf:NAME`. A user's factory gets it too."""
    nodes: Sequence[int] | None = None
    """The node counts to measure, under torchrun or Slurm. By default several, up to all."""
    gpus_per_node: int | None = None
    """The GPUs to use on each node. By default one for each of the launcher's tasks, or all. It is
    also the size of an emulated node, which is 8 by default."""
    node_timeout_s: float = NODE_TIMEOUT_S
    """Another node that is silent for so long counts as lost."""
    restart_cost: bool = True
    """Whether to time a restart too: a checkpoint, a start, a load and a first step."""
    checkpoint_dir: StrPath | None = None
    """The folder in which that checkpoint is timed. By default, the measurement file's."""
    script: Sequence[str] | None = None
    """In place of a `model`: a training script and its arguments, where `{batch}` is filled in."""
    allow_writes: Sequence[StrPath] = ()
    """Folders that the script may really change. Its other writes go to a sandbox."""
    allow_subprocesses: bool = False
    """Whether the script may start programs that the sandbox cannot keep from changing files."""
    lora_rank: int | None = None
    """For `hf:NAME`: freeze the model, and train LoRA adapters of this rank."""
    lora_targets: LoraTargets = "attention"
    """The linear layers that get adapters: those of `attention`, or `all`."""
    checkpointing: Checkpointing = "none"
    """For `hf:NAME`: compute each layer's activations again in the backward pass. `full` keeps
    none of them, and `selective` keeps the results of the weights' matrix products."""
    tp: int = 1
    """For `hf:NAME`: the GPUs that share each layer, by tensor parallelism."""
    emulate_gpus: Sequence[int] = ()
    """Counts of GPUs of which only the first rank runs, on one device. With these, real runs are
    made only if `gpus` or `nodes` asks for some."""
    networks: Sequence[StrPath] = ()
    """The links that price an emulated rank's collectives, as in `elastic.fit.fit`."""

    @property
    def has_real_runs(self) -> bool:
        """Whether any point is to run on all of its GPUs."""
        return bool(self.gpus or self.nodes or not self.emulate_gpus)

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
        require_known("--checkpointing", self.checkpointing, get_args(Checkpointing))
        require_known("--lora-targets", self.lora_targets, get_args(LoraTargets))
        lists = {"--gpus": self.gpus, "--nodes": self.nodes, "--batch-sizes": self.batch_sizes}
        for option, counts in lists.items():
            if counts is not None and not (counts and 1 <= min(counts) <= max(counts) <= 10**9):
                raise InputError(f"{option} needs whole numbers from 1 up, such as 1,2,4.")
        require_positive("--budget", self.budget_s)
        require_positive("--timeout", self.timeout_s)
        require_positive("--memory-limit", self.memory_limit_gb)
        require_positive("--image-size", self.image_size)
        require_positive("--threads", self.threads)
        require_positive("--seq-len", self.seq_len)
        require_positive("--gpus-per-node", self.gpus_per_node)
        require_positive("--node-timeout", self.node_timeout_s)
        if (self.loader_workers or 0) < 0:
            raise InputError("--loader-workers cannot be negative. Use 0 to load in the worker.")
        if self.channels_last and self.strategy == "fsdp":
            raise InputError("FSDP cannot shard weights that are --channels-last. Drop one.")
        self._check_language_options()
        self._check_emulation()

    def _check_language_options(self) -> None:
        require_positive("--lora", self.lora_rank)
        require_positive("--tp", self.tp)
        given = {
            "--lora": self.lora_rank,
            "--checkpointing": self.checkpointing != "none",
            "--tp": self.tp > 1,
            "--precision pure-bf16": self.precision == "pure-bf16",
        }
        for option, is_given in given.items():
            if is_given and not self.model.startswith("hf:"):
                raise InputError(
                    f"{option} is for --model hf:NAME. Drop it: your own code chooses for itself."
                )
        if self.lora_targets != "attention" and not self.lora_rank:
            raise InputError("--lora-targets needs --lora RANK.")
        if self.tp > 1 and self.precision == "fp16":
            raise InputError("--tp cannot scale the loss for --precision fp16. Use bf16.")
        for option, counts in {"--gpus": self.gpus, "--emulate-gpus": self.emulate_gpus}.items():
            if split := [count for count in counts or () if count % self.tp]:
                raise InputError(f"{option} {split[0]} is not a multiple of --tp {self.tp}.")

    def _check_emulation(self) -> None:
        if not all(2 <= count <= MAX_EMULATED_GPUS for count in self.emulate_gpus):
            raise InputError(
                f"--emulate-gpus takes counts from 2 to {MAX_EMULATED_GPUS:,}, such as 8,64. For "
                "one GPU, give --gpus 1."
            )
        if self.networks and not self.emulate_gpus:
            raise InputError("--network is for --emulate-gpus. Otherwise give it to `elastic fit`.")


class Observer:
    """Follows a profiling run. Override the methods that you need; by default they do nothing."""

    def started(self, measurements: Measurements, budget_s: float | None) -> None:
        """Called once, when the setup is known and measuring is about to begin.

        Args:
            measurements: The setup, and the points of any run that is being resumed.
            budget_s: About how long the run will take, or None if it measures a whole grid.
        """

    def working(self, activity: str) -> None:
        """Called with a line that says what the run is doing, whenever it makes progress."""

    def measured(self, point: Point) -> None:
        """Called with each point, once it has been saved."""

    def failed(self, failure: Failure) -> None:
        """Called with each point that ran out of memory, crashed or hung. The run goes on."""

    def warning(self, message: str) -> None:
        """Called with each sentence that the user should read about the run as a whole."""
