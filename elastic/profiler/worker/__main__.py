"""A worker process: `python -m elastic.profiler.worker SOCKET_FD SCRATCH_FOLDER`."""

import sys
import traceback
from dataclasses import replace
from multiprocessing.connection import Connection

from elastic.profiler.launch.messages import Done, Heartbeat, Start
from elastic.profiler.worker.lifeline import end_with_parent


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
    lifeline = end_with_parent(scratch)
    parent = Connection(int(socket_fd))
    _serve(parent, parent.recv())
    lifeline.join()  # an exit would look to the parent like this rank being killed


if __name__ == "__main__":
    main()
