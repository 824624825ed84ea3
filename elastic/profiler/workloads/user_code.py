"""A user's own code: a factory of a `Recipe`, or a whole training script.

The parent only finds the file. Nothing of the user's runs outside the workers.
"""

import hashlib
import inspect
import math
import re
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from elastic.common.errors import InputError
from elastic.profiler.recipe import Recipe
from elastic.profiler.settings import Settings
from elastic.profiler.workloads import WorkloadFactory, refuse_options
from elastic.profiles.measurements import ProfiledWorkload
from elastic.profiles.parallel import ParallelConfig

OBSERVED_FIELDS = ("precision", "channels_last", "strategy", "loader_workers", "seq_len", "compile")
"""The fields of `ProfiledWorkload` that a script chooses, and that only running it shows."""
_DATA_OPTIONS = ("dataset", "data_root", "download", "image_size", "seq_len")
_FACTORY_OPTIONS = ("dataset", "data_root", "seq_len", "image_size")
# `${batch}` is Hydra's own, or a shell's.
_PLACEHOLDER = re.compile(r"(?<!\$)\{(batch|global_batch|gpus|gpus_per_node|nodes)\}")
_PYTHON = re.compile(r"python[\d.]*")
_LAUNCHERS = re.compile(
    r"torchrun|accelerate|deepspeed|srun|mpirun|torch\.distributed\.(run|launch)"
)


class UserFactory(WorkloadFactory):
    """A user's function that returns a `Recipe`: `path/to/file.py:factory` or `module:factory`."""

    is_user_code = True

    def __init__(self, settings: Settings) -> None:
        refuse_options(settings, "download", "loader_workers")
        target, _, self.function = settings.model.rpartition(":")
        if not (target and self.function.isidentifier()):
            raise InputError(
                f"--model {settings.model} names no function. Write it as path/to/file.py:factory."
            )
        self.module = None if target.endswith(".py") else target
        file = _find_module(target) if self.module else Path(target)
        if file is None or not file.is_file():
            kind = "module" if self.module else "file"
            raise InputError(f"--model {settings.model}: there is no {kind} {target}. Correct it.")
        self.file = file.resolve()
        self.options = {k: v for k, v in vars(settings).items() if k in _FACTORY_OPTIONS and v}
        parts = self.module or self.file.stem, self.function, settings.dataset
        self.name = "-".join(Path(part).name for part in parts if part)
        self.fields = {
            "model": f"{self.module or self.file.name}:{self.function}",
            "dataset": settings.dataset or "its own batches",
            "synthetic_data": False,
            "seq_len": settings.seq_len,
            "image_size": settings.image_size,
            "definition_digest": hashlib.sha256(file.read_bytes()).hexdigest()[:12],
        }

    def recipe(self, workload: ProfiledWorkload, device: Any) -> Recipe:
        factory = getattr(self._import(), self.function, None)
        if not callable(factory):
            raise TypeError(f"{self.file} has no function {self.function}")
        takes = inspect.signature(factory).parameters
        # --dataset may be only a label.
        recipe = factory(**{k: v for k, v in self.options.items() if k != "dataset" or k in takes})
        if not isinstance(recipe, Recipe):
            kind = type(recipe).__name__
            raise TypeError(f"{self.function} must return an elastic.profiler.Recipe, not a {kind}")
        return recipe

    def _import(self) -> ModuleType:
        sys.argv = [str(self.file)]  # a script may parse its arguments as it is imported
        sys.path.insert(0, str(Path.cwd()))
        if self.module:
            return import_module(self.module)
        sys.path.insert(0, str(self.file.parent))
        # A file called `profile.py` or `code.py` must not be taken for the library's.
        name = f"{self.file.stem}_" if self.file.stem in sys.modules else self.file.stem
        spec = spec_from_file_location(name, self.file)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = module = module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


class Script:
    """A training script as it is: `train.py --batch {batch}`, or `-m module`.

    It makes no `Recipe`, but otherwise has the attributes of a `WorkloadFactory`. Its arguments may
    hold secrets, so only a digest of them is stored.
    """

    packages: tuple[str, ...] = ()
    is_user_code = True

    def __init__(self, settings: Settings) -> None:
        words = [str(word) for word in settings.script or ()]
        if _PYTHON.fullmatch(Path(words[0]).name):
            del words[0]
        self.is_module = words[:1] == ["-m"]
        if self.is_module:
            del words[0]
        target, *arguments = words or [""]
        if _LAUNCHERS.fullmatch(Path(target).name):
            raise InputError(f"Leave out {target} and its options: elastic starts torchrun itself.")
        file: Path | None = Path(target)
        if self.is_module and target:
            file = _find_module(f"{target}.__main__") or _find_module(target)
        if file is None or not file.is_file() or file.suffix in (".sh", ".sbatch"):
            raise InputError(
                f"There is no Python {'module' if self.is_module else 'file'} {target!r}. After "
                "--, give the script and its arguments, as in: -- train.py --batch {batch}"
            )
        self.target, self._arguments = target, arguments
        placeholders = {name for word in arguments for name in _PLACEHOLDER.findall(word)}
        self.takes_batch = bool(placeholders & {"batch", "global_batch"})
        self.writable = [Path(folder).resolve() for folder in settings.allow_writes]
        """The folders that the script may really change."""
        self.allows_subprocesses = settings.allow_subprocesses
        self._check(settings)
        digest = hashlib.sha256(file.read_bytes() + ascii(arguments).encode()).hexdigest()[:12]
        self.name = target if self.is_module else file.stem
        self.fields: dict[str, Any] = {
            "model": target if self.is_module else file.name,
            "dataset": "its own batches",
            "synthetic_data": False,
            "definition_digest": digest,
        }

    def arguments_for(self, config: ParallelConfig) -> list[str]:
        """The script's arguments, with `{batch}` and the other placeholders filled in."""
        values = {
            "batch": config.local_batch,
            "global_batch": config.global_batch,
            "gpus": config.gpus,
            "gpus_per_node": math.ceil(config.gpus_per_node),
            "nodes": config.nodes,
        }
        return [_PLACEHOLDER.sub(lambda one: str(values[one[1]]), word) for word in self._arguments]

    def _check(self, settings: Settings) -> None:
        for name in (*_DATA_OPTIONS, *OBSERVED_FIELDS):
            is_given = settings.strategy != "ddp" if name == "strategy" else getattr(settings, name)
            if is_given:
                raise InputError(
                    f"--{name.replace('_', '-')} is for the script itself to choose. Drop it, or "
                    "if it is one of the script's own options, put it after the script's name."
                )
        for folder in self.writable:
            if not folder.is_dir():
                raise InputError(f"--allow-writes {folder} is not a folder. Make it first.")
        if not self.takes_batch and (settings.batch_sizes or settings.find_largest_batch):
            raise InputError(
                "The script cannot be given another batch. Put {batch} among its arguments, as in: "
                f"-- {self.target} --batch-size {{batch}}"
            )


def _find_module(module: str) -> Path | None:
    """The file of a module, found without running it or the packages above it."""
    top, *rest = module.split(".")
    spec = PathFinder.find_spec(top, [str(Path.cwd()), *sys.path]) or (
        find_spec(top) if top.isidentifier() else None
    )
    for part in rest:
        folders = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(part, list(folders)) if folders else None
    return Path(spec.origin) if spec and spec.origin else None
