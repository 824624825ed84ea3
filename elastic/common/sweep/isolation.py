"""Running one task in a subprocess, so that a hang or a crash costs that task alone."""

import faulthandler
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from joblib.externals.loky import ProcessPoolExecutor

from elastic.common.sweep.backends import exit_with_parent
from elastic.common.sweep.payload import run_task

_IDLE_S = 3  # then the subprocess exits, and the next task starts another
_traceback_file: ContextVar[IO[str]] = ContextVar("traceback_file")
"""Where the subprocess dumps its stack on a timeout. That is how a hang is told from a crash."""


class TaskTimeoutError(Exception):
    """A block of code that had a timeout did not finish in time."""


class CrashedError(Exception):
    """The subprocess died while it ran a task."""


def run_in_subprocess(payload: bytes, task: object) -> Any:
    """Run a payload's function on one task in a subprocess, and return its result.

    Raises:
        TaskTimeoutError: The task ran out of time inside `exit_on_timeout`.
        CrashedError: The subprocess died in any other way.
    """
    executor = _executor(payload, Path.cwd())
    with tempfile.NamedTemporaryFile() as dump:
        try:
            return executor.submit(_run_in_subprocess, payload, task, dump.name).result()
        except BaseException as error:
            executor.shutdown(kill_workers=True)
            _executor.cache_clear()
            if isinstance(error, BrokenExecutor):
                raise (TaskTimeoutError if dump.read() else CrashedError) from None
            raise


@contextmanager
def exit_on_timeout(timeout_s: float) -> Iterator[None]:
    """Exit a child of `run_in_subprocess` if this block takes too long, even in native code."""
    faulthandler.dump_traceback_later(timeout_s, exit=True, file=_traceback_file.get())
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


@lru_cache(maxsize=1)
def _executor(payload: bytes, folder: Path) -> Any:
    """A pool of one subprocess, reused while the payload and the working folder stay the same."""
    return ProcessPoolExecutor(
        1, timeout=_IDLE_S, initializer=exit_with_parent, initargs=(os.getpid(),)
    )


def _run_in_subprocess(payload: bytes, task: object, dump_path: str) -> Any:
    with Path(dump_path).open("w") as stream:
        _traceback_file.set(stream)
        return run_task(payload, task)[1]
