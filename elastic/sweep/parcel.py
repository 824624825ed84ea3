"""What all the runs of a sweep share, packed once so that a worker needs none of our files."""

import gc
import hashlib
import inspect
import pickle
import sys
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import cloudpickle

import elastic
from elastic.defaults import ALLOCATIONS_A_COLLECTION
from elastic.errors import ElasticError


def pack(function: Callable[[Any, Any], Any], shared: object, classes: Iterable[type]) -> bytes:
    """A user's `classes` travel as code, since the worker may be unable to import them."""
    names = {kind.__module__ for kind in classes} - {"__main__"}
    modules = [sys.modules[name] for name in names if name.partition(".")[0] != elastic.__name__]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return zlib.compress(cloudpickle.dumps((function, shared, own_code_digest())), level=1)
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def call(parcel: bytes, task: object) -> tuple[Any, Any]:
    """In a worker: the task, and its result."""
    function, shared, digest = _unpack(parcel)
    if digest != own_code_digest():
        raise ElasticError(
            "A worker has another release of elastic, which could give other results. "
            "Install this one on every worker."
        )
    gc.set_threshold(ALLOCATIONS_A_COLLECTION)
    return task, function(shared, task)


@lru_cache(maxsize=1)
def _unpack(parcel: bytes) -> Any:
    return pickle.loads(zlib.decompress(parcel))


@cache
def own_code_digest() -> str:
    """The version number stays the same between releases, where the code does not."""
    return _digest(sorted(Path(elastic.__file__).parent.rglob("*.py")))


def digest_of(classes: Sequence[type], *inputs: object) -> str | None:
    """Of our code, the files of these classes and their bases, and the inputs' `repr`.

    None if a file does not tell what a class is: it has none, or was made inside a function.
    """
    names = [kind.__qualname__ for kind in classes]
    bases = (base for kind in classes for base in kind.__mro__[:-1])
    try:
        code = _digest(Path(inspect.getfile(base)) for base in bases)
    except (OSError, TypeError):
        return None
    if any("<locals>" in name for name in names):
        return None
    return hashlib.sha256(ascii((own_code_digest(), code, names, inputs)).encode()).hexdigest()


def _digest(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
