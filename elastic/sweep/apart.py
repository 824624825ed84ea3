"""Making one run in a process of its own, so that a hang or a crash costs that run alone."""

import faulthandler
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from joblib.externals.loky import ProcessPoolExecutor

from elastic.sweep.backends import follow_the_parent
from elastic.sweep.parcel import call

_IDLE_S = 3  # after which the process goes, and the next run starts another
_stacks: list[IO[str]] = []


class HungError(Exception):
    """A timed stretch took too long."""


class CrashedError(Exception):
    """The run's process died."""


def call_apart(parcel: bytes, task: object) -> Any:
    with tempfile.NamedTemporaryFile() as stacks:
        try:
            return _executor(parcel, Path.cwd()).submit(_call, parcel, task, stacks.name).result()
        except BaseException as error:
            _executor(parcel, Path.cwd()).shutdown(kill_workers=True)
            _executor.cache_clear()
            if isinstance(error, BrokenExecutor):
                raise (HungError if stacks.read() else CrashedError) from None
            raise


@contextmanager
def fatally_timed(timeout_s: float) -> Iterator[None]:
    """Inside such a run. It ends the process, even from within an extension's code."""
    faulthandler.dump_traceback_later(timeout_s, exit=True, file=_stacks[-1])
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


@lru_cache(maxsize=1)
def _executor(parcel: bytes, folder: Path) -> Any:
    return ProcessPoolExecutor(
        1, timeout=_IDLE_S, initializer=follow_the_parent, initargs=(os.getpid(),)
    )


def _call(parcel: bytes, task: object, stacks: str) -> Any:
    with Path(stacks).open("w") as stream:
        _stacks[:] = [stream]
        return call(parcel, task)[1]
