"""How a command meets signals, and a standard output that cannot take what it prints."""

import errno
import io
import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from elastic.errors import ElasticError, ReaderGoneError

_TIDYING_S = 2.0


def interrupt_on_signals() -> None:
    """Slurm and `kill` send SIGTERM, and a lost terminal SIGHUP. They get Ctrl-C's tidy exit."""
    last_s = -math.inf

    def interrupt(*_: object) -> None:
        nonlocal last_s
        # A hangup comes from both the shell and the terminal. The second must not stop the tidying.
        if time.monotonic() - last_s > _TIDYING_S:
            last_s = time.monotonic()
            raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, interrupt)


class _StandardOutput(io.FileIO):
    """Fails once. What follows is dropped, or Python would report it again as it exits."""

    fault: ElasticError | None = None

    def write(self, content: Any, /) -> int:
        if self.fault:
            return len(content)
        try:
            return os.write(self.fileno(), content)
        except BrokenPipeError:
            self.fault = ReaderGoneError("standard output has no reader.")
        except OSError as error:
            is_closed = error.errno == errno.EBADF
            cause = "is closed" if is_closed else f"cannot be written ({error.strerror})"
            self.fault = ElasticError(
                f"standard output {cause}, so the result is incomplete. Send it somewhere else."
            )
        raise self.fault


@contextmanager
def checked_output() -> Iterator[None]:
    """Whatever prints, a failure to do so is an `ElasticError`, at the latest on leaving."""
    _fill_closed_descriptors()
    given = sys.stdout
    if isinstance(given, io.TextIOWrapper):
        given.reconfigure(errors="backslashreplace")
    if given is not sys.__stdout__:  # a caller's own stream
        yield
        return
    raw = _StandardOutput(1, "w", closefd=False)
    sys.stdout = ours = io.TextIOWrapper(
        io.BufferedWriter(raw),
        encoding=getattr(given, "encoding", None),
        errors="backslashreplace",
        line_buffering=raw.isatty() or getattr(given, "write_through", False),
    )
    try:
        yield
    finally:
        sys.stdout = given
        ours.flush()
        if raw.fault:
            raise raw.fault


def _fill_closed_descriptors() -> None:
    """Or the next file to be opened would take the number, and with it whatever is printed."""
    for descriptor, access in enumerate((os.O_RDONLY, os.O_RDONLY, os.O_WRONLY)):
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, access), True)
    sys.stdin = sys.stdin or io.TextIOWrapper(io.FileIO(0, closefd=False))
    sys.stderr = sys.stderr or io.TextIOWrapper(io.FileIO(2, "w", closefd=False), errors="replace")
