"""A user's own workload: `path/to/file.py:factory` or `module:factory`."""

import hashlib
import inspect
import sys
from dataclasses import dataclass
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import torch

from elastic.errors import InputError
from elastic.profiler.recipe import Recipe
from elastic.profiler.settings import Settings
from elastic.profiler.users_code import file_of
from elastic.profiler.workloads import refuse_options
from elastic.profiles.measurements import ProfiledWorkload

_PASSED_ON = ("dataset", "data_root", "seq_len", "image_size")


@dataclass(frozen=True)
class OwnCode:
    """The parent only finds the file. Nothing of the user's runs outside the workers."""

    file: Path
    module: str | None
    factory: str
    options: dict[str, Any]
    digest: str

    @classmethod
    def named(cls, settings: Settings) -> Self:
        refuse_options(settings, "download", "loader_workers")
        target, _, factory = settings.model.rpartition(":")
        if not (target and factory.isidentifier()):
            raise InputError(
                f"--model {settings.model} names no function. Write it as path/to/file.py:factory."
            )
        is_path = target.endswith(".py")
        file = Path(target) if is_path else file_of(target)
        if file is None or not file.is_file():
            kind = "file" if is_path else "module"
            raise InputError(f"--model {settings.model}: there is no {kind} {target}. Correct it.")
        options = {name: value for name in _PASSED_ON if (value := getattr(settings, name))}
        digest = hashlib.sha256(file.read_bytes()).hexdigest()[:12]
        return cls(file.resolve(), None if is_path else target, factory, options, digest)

    def name(self) -> str:
        parts = self.module or self.file.stem, self.factory, self.options.get("dataset", "")
        return "-".join(Path(part).name for part in parts if part)

    def fields(self) -> dict[str, Any]:
        return {
            "model": f"{self.module or self.file.name}:{self.factory}",
            "dataset": self.options.get("dataset", "its own batches"),
            "synthetic_data": False,
            "seq_len": self.options.get("seq_len"),
            "image_size": self.options.get("image_size"),
            "definition_digest": self.digest,
        }

    def packages(self) -> tuple[str, ...]:
        return ()

    def recipe(self, workload: ProfiledWorkload, device: torch.device) -> Recipe:
        factory = getattr(self._import(), self.factory, None)
        if not callable(factory):
            raise TypeError(f"{self.file} has no function {self.factory}")
        takes = inspect.signature(factory).parameters
        # --dataset may be only a label.
        recipe = factory(**{k: v for k, v in self.options.items() if k != "dataset" or k in takes})
        if not isinstance(recipe, Recipe):
            kind = type(recipe).__name__
            raise TypeError(f"{self.factory} must return an elastic.profiler.Recipe, not a {kind}")
        return recipe

    def _import(self) -> ModuleType:
        sys.argv = [str(self.file)]  # a script may parse its arguments as it is imported
        sys.path[:0] = (
            [str(Path.cwd())] if self.module else [str(self.file.parent), str(Path.cwd())]
        )
        if self.module:
            return import_module(self.module)
        # A file called `profile.py` or `code.py` must not be taken for the library's.
        name = self.file.stem + "_" * (self.file.stem in sys.modules)
        spec = spec_from_file_location(name, self.file)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = module = module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
