"""Wrapping the libraries that open files in native code, to hand them the shadow's paths."""

import inspect
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from elastic.common.sandbox.redirect import FileFunctions, flags_of
from elastic.common.sandbox.shadow import Shadow


class Opener(NamedTuple):
    """A library's function that takes a file's path, by `position` or by `keyword`."""

    module: str
    """The one that defines it, so that it is wrapped before another module imports it."""
    name: str
    position: int
    keyword: str
    mode: str
    """A mode of `open`. Or `mode` or `shared`, the name of the next argument, if that decides."""


_OPENERS = [
    Opener("torch", "from_file", 0, "filename", "shared"),
    Opener("torch", "UntypedStorage.from_file", 0, "filename", "shared"),
    Opener("torch.serialization", "save", 1, "f", "w"),
    Opener("torch.serialization", "load", 0, "f", "r"),
    Opener("torch.jit._serialization", "save", 1, "f", "w"),
    Opener("torch.jit._serialization", "load", 0, "f", "r"),
    Opener("torch.jit._script", "RecursiveScriptModule.save", 1, "f", "w"),
    Opener("torch.export", "save", 1, "f", "w"),
    Opener("torch.export", "load", 0, "f", "r"),
    Opener("torch.autograd.profiler", "profile.export_chrome_trace", 1, "path", "w"),
    Opener("torch.distributed", "FileStore", 0, "file_name", "a"),
    Opener("torch.distributed.rendezvous", "FileStore", 0, "file_name", "a"),
    Opener("torchvision.io.image", "write_file", 0, "filename", "w"),
    Opener("torchvision.io.image", "read_file", 0, "path", "r"),
    Opener("safetensors", "serialize_file", 1, "filename", "w"),
    Opener("safetensors", "safe_open", 0, "filename", "r"),
    Opener("tokenizers", "Tokenizer.save", 1, "path", "w"),
    Opener("tokenizers", "Tokenizer.from_file", 0, "path", "r"),
    Opener("sentencepiece", "SentencePieceProcessor.LoadFromFile", 1, "arg", "r"),
    Opener("h5py._hl.files", "File.__init__", 1, "name", "mode"),
    Opener("pyarrow", "memory_map", 0, "path", "mode"),
    Opener("pyarrow", "OSFile", 0, "path", "mode"),
    Opener("pyarrow.parquet.core", "ParquetWriter.__init__", 1, "where", "w"),
    Opener("pyarrow.parquet.core", "read_table", 0, "source", "r"),
    Opener("pyarrow.feather", "write_feather", 1, "dest", "w"),
    Opener("pyarrow.feather", "read_table", 0, "source", "r"),
    Opener("cv2", "imwrite", 0, "filename", "w"),
    Opener("cv2", "imread", 0, "filename", "r"),
]
_SQLITE = "sqlite3.dbapi2"
_MODULES = {_SQLITE, *(opener.module for opener in _OPENERS)}
_SQLITE_ATTACH, _SQLITE_OK, _SQLITE_DENY = 24, 0, 1  # from sqlite3.h


class NativeOpeners:
    """An import hook, which wraps a library's functions as soon as their module has run."""

    def __init__(self, shadow: Shadow) -> None:
        self._shadow, self._files = shadow, FileFunctions(shadow)

    def install(self) -> None:
        """Wrap the libraries that are loaded already, and the others when they are imported."""
        sys.meta_path.insert(0, self)
        for name in _MODULES & sys.modules.keys():
            self._wrap_all(sys.modules[name])

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Find one of the libraries as usual, and have its loader wrap it after it has run."""
        if name not in _MODULES or not (spec := PathFinder.find_spec(name, path, target)):
            return None
        if loader := spec.loader:
            run = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                run(module)
                self._wrap_all(module)

            vars(loader)["exec_module"] = exec_module
        return spec

    def _wrap_all(self, module: ModuleType) -> None:
        if module.__name__ == _SQLITE:
            vars(module)["connect"] = partial(_connect_sqlite, self._shadow, module.connect)
        for opener in (one for one in _OPENERS if one.module == module.__name__):
            *owners, name = opener.name.split(".")
            owner = getattr(module, owners[0], None) if owners else module
            if (real := getattr(owner, name, None)) is None:  # not in this version
                continue
            wrapped: Any = self._wrapped(real, opener)
            if isinstance(real, type):  # it may be named in a type annotation
                wrapped = type(name, (), {"__new__": _constructor(wrapped)})
            elif isinstance(inspect.getattr_static(owner, name), staticmethod):
                wrapped = staticmethod(wrapped)
            setattr(owner, name, wrapped)

    def _wrapped(self, real: Callable[..., Any], opener: Opener) -> Callable[..., Any]:
        at = opener.position

        @wraps(real, updated=())
        def function(*args: Any, **kwargs: Any) -> Any:
            mode = opener.mode
            next_argument = args[at + 1] if len(args) > at + 1 else kwargs.get(mode)
            if mode == "mode":
                mode = next_argument or "r"
            elif mode == "shared":
                mode = "a" if next_argument else "r"
            if opener.keyword in kwargs:
                kwargs[opener.keyword] = self._redirected(kwargs[opener.keyword], mode)
            elif len(args) > at:
                args = (*args[:at], self._redirected(args[at], mode), *args[at + 1 :])
            return real(*args, **kwargs)

        return function

    def _redirected(self, path: Any, mode: str) -> Any:
        if not isinstance(path, str | os.PathLike):
            return path
        if not (text := os.fsdecode(path)) or "://" in text:
            return path
        return self._files.path_to_open(path, flags_of(mode.replace("w-", "x")))


def _constructor(make: Callable[..., Any]) -> Callable[..., Any]:
    return lambda cls, *args, **kwargs: make(*args, **kwargs)


def _connect_sqlite(
    shadow: Shadow, real: Callable[..., Any], database: Any, *args: Any, **kwargs: Any
) -> Any:
    """Replace `sqlite3.connect`, which also opens files beside the database, and attached ones."""
    name = os.fsdecode(database)
    path, options = _parse_sqlite_name(name)
    if path:
        resolved = shadow.find(path)
        has_wal = os.access(f"{resolved.path}-wal", os.F_OK)
        if shadow.is_direct(resolved) and "mode=ro" in options:
            actual = resolved.path
        elif "mode=ro" in options and not (has_wal or resolved.is_shadowed):
            # Even a reader would make files beside it, and a dataset is too large to copy.
            actual, options = resolved.path, [*options, "immutable=1"]
        else:
            actual = shadow.path_to_write(resolved, os.O_RDWR | os.O_CREAT)
            if has_wal:
                shadow.path_to_change(shadow.find(f"{resolved.path}-wal"))
        is_uri = name.startswith("file:")
        name = f"file:{quote(actual)}?{'&'.join(options)}" if is_uri else actual
    connection = real(name, *args, **kwargs)

    def authorize(action: int, attached: str | None, *_: object) -> int:
        """Refuse an ATTACH that could do harm: a path in a statement cannot be redirected."""
        if action != _SQLITE_ATTACH:
            return _SQLITE_OK
        if attached is None:  # it is a parameter, which is not shown
            return _SQLITE_DENY
        path, options = _parse_sqlite_name(attached)
        is_harmless = not path or "mode=ro" in options or shadow.is_direct(shadow.find(path))
        return _SQLITE_OK if is_harmless else _SQLITE_DENY

    if not shadow.is_airtight:
        connection.set_authorizer(authorize)
    return connection


def _parse_sqlite_name(name: str) -> tuple[str, list[str]]:
    """Split a database's name into its path, which is empty if in memory, and a URI's options."""
    options = []
    if name.startswith("file:"):
        parts = urlsplit(name)
        name, options = unquote(parts.path), parts.query.split("&")
    return "" if name == ":memory:" or "mode=memory" in options else name, options
