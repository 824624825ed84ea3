"""Giving up on code that does not return."""

import ctypes
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import TypeVar

from elastic.common.sweep.isolation import TaskTimeoutError

Result = TypeVar("Result")
_POLL_S = 0.05


class _Abandoned(BaseException):
    pass


class Watchdog:
    """A thread, and not a process, so that an agent still shares its caller's objects."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s, self._due_s = timeout_s, math.inf
        self._is_abandoned = False

    @contextmanager
    def timed(self) -> Iterator[None]:
        self._due_s = time.monotonic() + self._timeout_s
        try:
            yield
        finally:
            self._due_s = math.inf
        if self._is_abandoned:
            raise _Abandoned

    def run(self, work: Callable[[], Result]) -> Result:
        """Raises `TaskTimeoutError` once the work has been too long inside one `timed`."""
        outcome: Future[Result] = Future()

        def attempt() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        (thread := threading.Thread(target=attempt, daemon=True)).start()
        try:
            while not wait([outcome], _POLL_S).done:
                if time.monotonic() > self._due_s:
                    raise TaskTimeoutError
        except BaseException:
            # One that computes ends at its next line. One that is blocked is left behind.
            self._is_abandoned = True
            ident, kind = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Abandoned)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, kind)
            raise
        return outcome.result()
