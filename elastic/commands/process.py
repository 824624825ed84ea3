"""How a command ends on a signal, a broken pipe, or a standard output that cannot be written."""

import io
import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from elastic.common.errors import ElasticError
from elastic.common.files import WRITE_ERRNOS

_CLEANUP_S = 2.0


def interrupt_on_signals() -> None:
    """Treat SIGTERM, from Slurm or `kill`, and SIGHUP, from a lost terminal, as Ctrl-C."""
    last_s = -math.inf

    def interrupt(*_: object) -> None:
        nonlocal last_s
        # A hangup comes from both the shell and the terminal. The second must not stop the cleanup.
        if time.monotonic() - last_s > _CLEANUP_S:
            last_s = time.monotonic()
            raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, interrupt)


@contextmanager
def checked_output() -> Iterator[None]:
    """Exit 141 if a pipe's reader leaves, and turn any other failed write into an `ElasticError`.

    SIGPIPE's default action would not do: a lost worker or socket would end the command too.
    """
    # Python has None for a stream that the shell closed. Printing to this standard output fails.
    sys.stdin = sys.stdin or os.fdopen(_null_descriptor(os.O_RDONLY))
    sys.stdout = sys.stdout or os.fdopen(_null_descriptor(os.O_RDONLY), "w")
    sys.stderr = sys.stderr or os.fdopen(_null_descriptor(os.O_WRONLY), "w")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except (OSError, SystemExit) as error:
        # Typer and Rich each catch a broken pipe, and exit 1.
        if isinstance(error, BrokenPipeError) or isinstance(error.__context__, BrokenPipeError):
            _discard(1, 2)
            sys.exit(141)  # what a shell reports of a tool that SIGPIPE ended
        if isinstance(error, OSError) and error.errno in WRITE_ERRNOS:
            _discard(1)
            raise ElasticError(
                f"{error.filename or 'standard output or a file'} cannot be written "
                f"({error.strerror}), so the result is incomplete. Send it somewhere else."
            ) from None
        raise


def _discard(*descriptors: int) -> None:
    """Drop what is still buffered for these, or Python would fail on it again as it exits."""
    for descriptor in descriptors:
        os.dup2(_null_descriptor(os.O_WRONLY), descriptor)


def _null_descriptor(access: int) -> int:
    """Open the null device on the lowest free descriptor, for worker processes to inherit too."""
    descriptor = os.open(os.devnull, access)
    os.set_inheritable(descriptor, True)
    return descriptor
