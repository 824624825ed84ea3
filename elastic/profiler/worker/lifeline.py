"""What each process that the profiler starts does first."""

import faulthandler
import os
import shutil
import signal
import threading


def end_with_parent(scratch: str) -> threading.Thread:
    """The parent never writes to our standard input, which closes however the parent dies."""
    pipe = os.dup(0)

    def watch() -> None:
        os.read(pipe, 1)
        shutil.rmtree(scratch, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)  # our own group, so that data loaders go too

    # So that the log shows where a rank crashed, or where it hung.
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    lifeline = threading.Thread(target=watch, daemon=True)
    lifeline.start()
    return lifeline
