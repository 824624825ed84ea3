"""A user's training script, as it is: `train.py --batch {batch}`, or `-m module`."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from elastic.errors import InputError
from elastic.profiler.launch.layouts import RankLayout
from elastic.profiler.settings import Settings
from elastic.profiler.users_code import file_of

_PLACEHOLDER = re.compile(r"\{(batch|global_batch|gpus_per_node|nodes)\}")
_PYTHON = re.compile(r"python[\d.]*")
_LAUNCHERS = (
    "torchrun",
    "accelerate",
    "deepspeed",
    "srun",
    "mpirun",
    "torch.distributed.run",
    "torch.distributed.launch",
)
_ITS_OWN_CHOICE = (
    "dataset",
    "data_root",
    "download",
    "image_size",
    "seq_len",
    "precision",
    "channels_last",
    "compile",
    "loader_workers",
)
SEEN_FIELDS = ("precision", "channels_last", "strategy", "loader_workers", "seq_len", "compile")
"""Of the workload, those that only running the script shows."""


@dataclass(frozen=True)
class Script:
    """The parent only finds the file. Its arguments may hold secrets, so they are never stored."""

    target: str
    is_module: bool
    arguments: tuple[str, ...]
    digest: str
    writable: tuple[Path, ...] = ()
    """The folders that it may really change."""
    allows_subprocesses: bool = False

    @classmethod
    def named(cls, settings: Settings) -> Self:
        words = [str(word) for word in settings.script or ()]
        if _PYTHON.fullmatch(Path(words[0]).name):
            words = words[1:]
        is_module = words[:1] == ["-m"]
        target, *arguments = words[is_module:] or [""]
        if Path(target).name in _LAUNCHERS:
            raise InputError(f"Leave out {target} and its options: elastic starts torchrun itself.")
        file = (
            (file_of(f"{target}.__main__") or file_of(target))
            if is_module and target
            else Path(target)
        )
        if file is None or not file.is_file() or file.suffix in (".sh", ".sbatch"):
            raise InputError(
                f"There is no Python {'module' if is_module else 'file'} {target!r}. After --, "
                "give the script and its arguments, as in: -- train.py --batch {batch}"
            )
        digest = hashlib.sha256(file.read_bytes() + ascii(arguments).encode()).hexdigest()[:12]
        writable = tuple(Path(folder).resolve() for folder in settings.allow_writes)
        script = cls(
            target, is_module, tuple(arguments), digest, writable, settings.allow_subprocesses
        )
        script._check(settings)
        return script

    @property
    def takes_batch(self) -> bool:
        return any("{batch}" in word or "{global_batch}" in word for word in self.arguments)

    def arguments_for(self, layout: RankLayout, local_batch: int) -> list[str]:
        values = {
            "batch": local_batch,
            "global_batch": local_batch * layout.gpus,
            "gpus_per_node": len(layout.ranks_on(0)),
            "nodes": layout.nodes,
        }
        return [_PLACEHOLDER.sub(lambda one: str(values[one[1]]), word) for word in self.arguments]

    def name(self) -> str:
        return self.target if self.is_module else Path(self.target).stem

    def fields(self) -> dict[str, Any]:
        return {
            "model": self.target if self.is_module else Path(self.target).name,
            "dataset": "its own batches",
            "synthetic_data": False,
            "definition_digest": self.digest,
        }

    def packages(self) -> tuple[str, ...]:
        return ()

    def _check(self, settings: Settings) -> None:
        given = [name for name in _ITS_OWN_CHOICE if getattr(settings, name)]
        for name in given + ["strategy"] * (settings.strategy != "ddp"):
            raise InputError(
                f"--{name.replace('_', '-')} is for the script itself to choose. Drop it, or if it "
                "is one of the script's own options, put it after the script's name."
            )
        for folder in self.writable:
            if not folder.is_dir():
                raise InputError(f"--allow-writes {folder} is not a folder. Make it first.")
        if not self.takes_batch and (settings.batch_sizes or settings.find_largest_batch):
            raise InputError(
                "The script cannot be given another batch. Put {batch} among its arguments, as in: "
                f"-- {self.target} --batch-size {{batch}}"
            )
