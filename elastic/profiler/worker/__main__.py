"""A worker process: `python -m elastic.profiler.worker SOCKET_FD SCRATCH_FOLDER`."""

import os
import re
import shutil
import signal
import sys
import threading
import traceback
from dataclasses import replace
from multiprocessing.connection import Connection

from elastic.profiler.launch.messages import Done, Failed, Heartbeat, Start

_OF_THE_NETWORK = re.compile(r"gloo|nccl|Dist(Backend|Network|Store)?Error", re.I)


def _end_with_parent(scratch: str) -> None:
    """The parent never writes to our standard input, which closes however the parent dies."""
    os.read(0, 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # our own group, so that data loaders go too


def _failure(error: BaseException, start: Start) -> Failed:
    from elastic.profiler.worker.devices import is_out_of_memory
    from elastic.profiler.workloads.own import OwnCode, users_traceback

    lines = "".join(traceback.format_exception_only(error)).strip().splitlines()
    # A data loader wraps its error in a traceback, whose last line is the cause.
    is_wrapped = "Original Traceback" in str(error) or isinstance(error, SyntaxError)
    summary = (lines[-1] if is_wrapped else lines[0])[:1000]
    if is_out_of_memory(error):
        return Failed("out_of_memory", summary)
    is_own = start.spec.training and isinstance(start.spec.training.blueprint, OwnCode)
    if is_own and not _OF_THE_NETWORK.search(summary):
        return Failed("crash", summary, traceback=users_traceback(error))
    return Failed("crash", summary)


def _serve(parent: Connection, start: Start) -> None:
    from elastic.profiler.worker.collective import (
        Collective,  # only now: torch takes seconds to import
    )
    from elastic.profiler.worker.training_timer import TrainingTimer

    def heartbeat(activity: str) -> None:
        parent.send(Heartbeat(activity))

    training = start.spec.training
    rank = TrainingTimer(start, training, heartbeat) if training else Collective(start, heartbeat)
    parent.send(Done(None))
    while True:
        request = parent.recv()
        try:
            parent.send(Done(rank.serve(request)))
            continue
        except Exception as error:
            failure = _failure(error, start)
            if not (
                failure.kind == "out_of_memory"
                and isinstance(rank, TrainingTimer)
                and rank.can_recover(request)
            ):
                raise
        rank.recover()  # out here, where the error no longer holds the step's tensors
        parent.send(replace(failure, recovered=True))


def main() -> None:
    socket_fd, scratch = sys.argv[1:]
    lifeline = threading.Thread(target=_end_with_parent, args=[scratch], daemon=True)
    lifeline.start()
    parent = Connection(int(socket_fd))
    start: Start = parent.recv()
    try:
        _serve(parent, start)
    except BaseException as error:  # a user's script may call sys.exit
        parent.send(_failure(error, start))
    finally:
        lifeline.join()  # an exit would look to the parent like this rank being killed


if __name__ == "__main__":
    main()
