"""Loading code that may be absent: an optional dependency, or a class of the user's own."""

import inspect
import re
import sys
import zlib
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from elastic.errors import InputError

T = TypeVar("T")

_folders: set[Path] = set()
"""Those that users' classes have come from."""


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
    try:
        loaded = _from_file(Path(module).resolve()) if module.endswith(".py") else _by_name(module)
    except (ModuleNotFoundError, ValueError) as error:
        raise InputError(f"{option} {name}: {error}. Check the name and the folder.") from None
    found = getattr(loaded, attribute, None)
    if not (isinstance(found, type) and issubclass(found, base)) or inspect.isabstract(found):
        package, methods = base.__module__.rpartition(".")[0], vars(base)["__abstractmethods__"]
        raise InputError(
            f"{option} {name}: {module} has no class {attribute} that subclasses "
            f"{package}.{base.__name__} and defines {', '.join(methods)}."
        )
    return found


def with_distinct_names(named: Iterable[tuple[str, T]]) -> dict[str, T]:
    """A repeat is dropped. Another thing of the same name becomes `name (2)`."""
    found: dict[str, T] = {}
    for name, thing in named:
        names = (f"{name} ({number})" if number > 1 else name for number in count(1))
        found.setdefault(next(one for one in names if found.get(one, thing) == thing), thing)
    return found


def _by_name(module: str) -> ModuleType:
    _add_to_path(Path.cwd())
    return import_module(module)


def _from_file(file: Path) -> ModuleType:
    """Under a name of its own, since other files and the libraries may have the same stem."""
    if not file.is_file():
        raise ModuleNotFoundError(f"there is no file {file}")
    source = file.read_bytes()
    name = f"{file.stem.replace('.', '_')}_{zlib.crc32(bytes(file) + source):08x}"
    if name not in sys.modules:
        _refuse_shadowed_imports(file, source)
        _add_to_path(file.parent)
        spec = spec_from_file_location(name, file)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = module = module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _refuse_shadowed_imports(file: Path, source: bytes) -> None:
    """Python has one module of each name, so the file would silently get another folder's."""
    for word in re.findall(rb"^\s*(?:from|import)\s+(\w+)", source, re.M):
        own = file.with_name(f"{word.decode()}.py")
        spec = find_spec(own.stem) if own.is_file() else None
        if spec and spec.origin and (other := Path(spec.origin)).parent in _folders - {own.parent}:
            raise ValueError(f"it imports {own}, but would get {other}. Rename one of the two")


def _add_to_path(folder: Path) -> None:
    _folders.add(folder)
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
