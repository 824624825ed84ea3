"""A worker process: `python -m elastic.profiler.worker SOCKET_FD SCRATCH_FOLDER`."""

import faulthandler
import os
import shutil
import signal
import sys
import threading
import traceback
from dataclasses import replace
from multiprocessing.connection import Connection

from elastic.profiler.launch.messages import Done, Heartbeat, Start


def _end_with_parent(scratch: str) -> None:
    """The parent never writes to our standard input, which closes however the parent dies."""
    os.read(0, 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # our own group, so that data loaders go too


def _serve(parent: Connection, start: Start) -> None:
    # Only now, since torch takes seconds to import.
    from elastic.profiler.worker.collective import Collective
    from elastic.profiler.worker.failures import failure_of
    from elastic.profiler.worker.training_timer import TrainingTimer

    def heartbeat(activity: str) -> None:
        parent.send(Heartbeat(activity))

    training = start.spec.training
    try:
        timer = TrainingTimer(start, training, heartbeat) if training else None
        serve = (timer or Collective(start, heartbeat)).serve
        parent.send(Done(None))
        while True:
            request = parent.recv()
            try:
                parent.send(Done(serve(request)))
                continue
            except Exception as error:
                failure = failure_of(error, training)
                if not (failure.kind == "out_of_memory" and timer and timer.can_recover(request)):
                    raise
            timer.recover()  # out here, where the error no longer holds the step's tensors
            parent.send(replace(failure, recovered=True))
    except BaseException as error:  # a user's script may call sys.exit
        traceback.print_exc()
        parent.send(failure_of(error, training))


def main() -> None:
    socket_fd, scratch = sys.argv[1:]
    lifeline = threading.Thread(target=_end_with_parent, args=[scratch], daemon=True)
    lifeline.start()
    # So that the log shows where a rank crashed, or where it hung.
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    parent = Connection(int(socket_fd))
    _serve(parent, parent.recv())
    lifeline.join()  # an exit would look to the parent like this rank being killed


if __name__ == "__main__":
    main()
