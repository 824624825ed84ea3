"""Loading code that may be absent: an optional dependency, or a class of the user's own."""

import inspect
import sys
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from elastic.errors import InputError

T = TypeVar("T")


def from_extra(extra: str, module: str, needed_by: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"{needed_by} needs the {extra} extra ({error}). "
            f"Install it: pip install '.[{extra}]' in elastic's folder."
        ) from None


def users_class(name: str, base: type[T], option: str) -> type[T]:
    """Named as `module:Class` or `path/to/file.py:Class`."""
    module, _, attribute = name.rpartition(":")
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).resolve().parent, Path(module).stem
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        found = getattr(import_module(module), attribute, None)
    except (ModuleNotFoundError, ValueError) as error:
        raise InputError(f"{option} {name}: {error}. Check the name and the folder.") from None
    if not (isinstance(found, type) and issubclass(found, base)) or inspect.isabstract(found):
        package, methods = base.__module__.rpartition(".")[0], vars(base)["__abstractmethods__"]
        raise InputError(
            f"{option} {name}: {module} has no class {attribute} that subclasses "
            f"{package}.{base.__name__} and defines {', '.join(methods)}."
        )
    return found
