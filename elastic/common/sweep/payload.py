"""A sweep's payload: its function and shared inputs, pickled so that workers need no files."""

import gc
import hashlib
import inspect
import pickle
import sys
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import cloudpickle

import elastic
from elastic.common.defaults import GC_THRESHOLD
from elastic.common.errors import ElasticError


def pack(function: Callable[[Any, Any], Any], shared: object, classes: Iterable[type]) -> bytes:
    """Pickle a payload. A user's `classes` go as code, since a worker may fail to import them."""
    names = {kind.__module__ for kind in classes} - {"__main__"}
    modules = [sys.modules[name] for name in names if name.partition(".")[0] != elastic.__name__]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return zlib.compress(cloudpickle.dumps((function, shared, _own_code_digest())), level=1)
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def run_task(payload: bytes, task: object) -> tuple[Any, Any]:
    """Call a payload's function on one task, in a worker. Returns the task and its result."""
    function, shared, digest = _unpack(payload)
    if digest != _own_code_digest():
        raise ElasticError(
            "A worker has another release of elastic, which could give other results. "
            "Install this one on every worker."
        )
    gc.set_threshold(GC_THRESHOLD)
    with redirect_stdout(sys.stderr):  # a user's policy or agent must not print into --json
        return task, function(shared, task)


@lru_cache(maxsize=1)
def _unpack(payload: bytes) -> Any:
    return pickle.loads(zlib.decompress(payload))


@cache
def _own_code_digest() -> str:
    """A digest of elastic's source, which changes even where the version number stays."""
    return _digest(sorted(Path(elastic.__file__).parent.rglob("*.py")))


def digest_of(classes: Sequence[type], *inputs: object) -> str | None:
    """A digest of elastic's code, the files of these classes and their bases, and the inputs.

    None if no file defines one of the classes: it has none, or was made inside a function.
    Each input is known by its `repr`.
    """
    names = [kind.__qualname__ for kind in classes]
    bases = (base for kind in classes for base in kind.__mro__[:-1])
    try:
        code = _digest(Path(inspect.getfile(base)) for base in bases)
    except (OSError, TypeError):
        return None
    if any("<locals>" in name for name in names):
        return None
    return hashlib.sha256(ascii((_own_code_digest(), code, names, inputs)).encode()).hexdigest()


def _digest(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
