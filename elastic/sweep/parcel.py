"""What all the runs of a sweep share, packed once so that a worker needs none of our files."""

import gc
import hashlib
import inspect
import pickle
import sys
import zlib
from collections.abc import Callable, Iterable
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


def code_digest(classes: Iterable[type]) -> str | None:
    """Of our code and the files that define these classes; None if one has no file."""
    try:
        return own_code_digest() + _digest(Path(inspect.getfile(kind)) for kind in classes)
    except (OSError, TypeError):
        return None


def _digest(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
