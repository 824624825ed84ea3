"""Loading code that may be absent: an optional dependency, or a class of the user's own."""

import inspect
import re
import sys
import zlib
from collections.abc import Iterable
from contextlib import redirect_stdout
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from elastic.common.errors import InputError
from elastic.common.files import will_read

T = TypeVar("T")

_folders: set[Path] = set()
"""The folders that were put on `sys.path` to load users' classes."""


def import_extra(extra: str, module: str, needed_by: str) -> Any:
    """Import a module of an optional extra, or else say that `needed_by` needs it installed."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"{needed_by} needs the {extra} extra ({error}). "
            f"Install it: pip install '.[{extra}]' in elastic's folder."
        ) from None


def load_class(name: str, base: type[T], option: str) -> type[T]:
    """Import a user's subclass of `base`, named as `module:Class` or `path/to/file.py:Class`.

    Its file becomes an input of the run, and what it prints as it loads goes to standard error.
    `option` is the flag that gave the name, for messages.
    """
    module, _, attribute = name.rpartition(":")
    try:
        with redirect_stdout(sys.stderr):
            loaded = _import_file(module) if module.endswith(".py") else _import_name(module)
    except (ModuleNotFoundError, ValueError) as error:
        raise InputError(f"{option} {name}: {error}. Check the name and the folder.") from None
    # It may import the Python files beside it at any time, so those are inputs too.
    if file := getattr(loaded, "__file__", None):
        for source in (Path(file), *Path(file).parent.glob("*.py")):
            will_read(source)
    found = getattr(loaded, attribute, None)
    if not (isinstance(found, type) and issubclass(found, base)) or inspect.isabstract(found):
        package, methods = base.__module__.rpartition(".")[0], vars(base)["__abstractmethods__"]
        raise InputError(
            f"{option} {name}: {module} has no class {attribute} that subclasses "
            f"{package}.{base.__name__} and defines {', '.join(methods)}."
        )
    return found


def with_distinct_names(named: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Key things by name. An exact repeat is dropped, and a different namesake is `name (2)`."""
    found: dict[str, T] = {}
    for name, thing in named:
        distinct, number = name, 1
        while found.setdefault(distinct, thing) != thing:
            number += 1
            distinct = f"{name} ({number})"
    return found


def _import_name(module: str) -> ModuleType:
    _add_to_path(Path.cwd())
    return import_module(module)


def _import_file(path: str) -> ModuleType:
    """Import a file under a unique name, since other files and libraries may have the same stem."""
    file = Path(path).resolve()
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
    """Refuse a file that would silently import another plug-in's module of the same name."""
    for word in re.findall(rb"^\s*(?:from|import)\s+(\w+)", source, re.M):
        own = file.with_name(f"{word.decode()}.py")
        spec = find_spec(own.stem) if own.is_file() else None
        if spec and spec.origin and (other := Path(spec.origin)).parent in _folders - {own.parent}:
            raise ValueError(f"it imports {own}, but would get {other}. Rename one of the two")


def _add_to_path(folder: Path) -> None:
    _folders.add(folder)
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
