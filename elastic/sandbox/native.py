"""The libraries that open files in native code. Each is handed the path of the shadow's copy."""

import inspect
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NamedTuple

from elastic.sandbox import sqlite
from elastic.sandbox.redirect import FileFunctions, flags_of
from elastic.sandbox.shadow import Shadow


class Opener(NamedTuple):
    """A function that takes a file's path."""

    name: str
    position: int
    keyword: str
    mode: str
    """As `open` takes it. Or `mode` or `shared`, if the next argument has that name, and says."""


# By the module that defines them, so that they are replaced before another imports them.
_OPENERS = {
    "torch": [
        Opener("from_file", 0, "filename", "shared"),
        Opener("UntypedStorage.from_file", 0, "filename", "shared"),
    ],
    "torch.serialization": [Opener("save", 1, "f", "w"), Opener("load", 0, "f", "r")],
    "torch.jit._serialization": [Opener("save", 1, "f", "w"), Opener("load", 0, "f", "r")],
    "torch.jit._script": [Opener("RecursiveScriptModule.save", 1, "f", "w")],
    "torch.export": [Opener("save", 1, "f", "w"), Opener("load", 0, "f", "r")],
    "torch.autograd.profiler": [Opener("profile.export_chrome_trace", 1, "path", "w")],
    "torch.distributed": [Opener("FileStore", 0, "file_name", "a")],
    "torch.distributed.rendezvous": [Opener("FileStore", 0, "file_name", "a")],
    "torchvision.io.image": [
        Opener("write_file", 0, "filename", "w"),
        Opener("read_file", 0, "path", "r"),
    ],
    "safetensors": [
        Opener("serialize_file", 1, "filename", "w"),
        Opener("safe_open", 0, "filename", "r"),
    ],
    "tokenizers": [
        Opener("Tokenizer.save", 1, "path", "w"),
        Opener("Tokenizer.from_file", 0, "path", "r"),
    ],
    "sentencepiece": [Opener("SentencePieceProcessor.LoadFromFile", 1, "arg", "r")],
    "h5py._hl.files": [Opener("File.__init__", 1, "name", "mode")],
    "pyarrow": [Opener("memory_map", 0, "path", "mode"), Opener("OSFile", 0, "path", "mode")],
    "pyarrow.parquet.core": [
        Opener("ParquetWriter.__init__", 1, "where", "w"),
        Opener("read_table", 0, "source", "r"),
    ],
    "pyarrow.feather": [
        Opener("write_feather", 1, "dest", "w"),
        Opener("read_table", 0, "source", "r"),
    ],
    "cv2": [Opener("imwrite", 0, "filename", "w"), Opener("imread", 0, "filename", "r")],
}
_SQLITE = "sqlite3.dbapi2"
_MODULES = {*_OPENERS, _SQLITE}


class NativeOpeners:
    """An import hook, which wraps a library's functions as soon as their module has run."""

    def __init__(self, shadow: Shadow) -> None:
        self._shadow, self._files = shadow, FileFunctions(shadow)

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        for name in _MODULES & sys.modules.keys():
            self._wrap_all(sys.modules[name])

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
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
            vars(module)["connect"] = partial(sqlite.connect, self._shadow, module.connect)
        for opener in _OPENERS.get(module.__name__, ()):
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
        def function(*given: Any, **named: Any) -> Any:
            mode, said = opener.mode, named.get(opener.mode, (*given[at + 1 :], None)[0])
            if mode == "mode":
                mode = said or "r"
            elif mode == "shared":
                mode = "a" if said else "r"
            if opener.keyword in named:
                named[opener.keyword] = self._redirected(named[opener.keyword], mode)
            elif len(given) > at:
                given = (*given[:at], self._redirected(given[at], mode), *given[at + 1 :])
            return real(*given, **named)

        return function

    def _redirected(self, path: Any, mode: str) -> Any:
        if not isinstance(path, str | os.PathLike):
            return path
        if not (text := os.fsdecode(path)) or "://" in text:
            return path
        return self._files.path_to_open(path, flags_of(mode.replace("w-", "x")))


def _constructor(make: Callable[..., Any]) -> Callable[..., Any]:
    return lambda cls, *given, **named: make(*given, **named)
