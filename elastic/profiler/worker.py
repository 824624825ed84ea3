"""A worker process: `python -m elastic.profiler.worker SOCKET_FD SCRATCH_FOLDER`."""

import os
import shutil
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection

from elastic.profiler.messages import Done, Failed, Heartbeat, Start


def _end_with_parent(scratch: str) -> None:
    """The parent never writes to our standard input, which closes however the parent dies."""
    os.read(0, 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # our own group, so that data loaders go too


def _failure(error: Exception) -> Failed:
    from elastic.profiler.devices import is_out_of_memory

    lines = "".join(traceback.format_exception_only(error)).strip().splitlines()
    # A data loader wraps its error in a traceback, whose last line is the cause.
    summary = lines[-1] if "Original Traceback" in str(error) else lines[0]
    return Failed("out_of_memory" if is_out_of_memory(error) else "crash", summary[:1000])


def _serve(parent: Connection) -> None:
    from elastic.profiler.rank import Rank  # only now: torch takes seconds to import

    start: Start = parent.recv()
    rank = Rank(start, lambda activity: parent.send(Heartbeat(activity)))
    parent.send(Done(rank.model_size()))
    while True:
        request = parent.recv()
        try:
            parent.send(Done(rank.serve(request)))
            continue
        except Exception as error:
            failure = _failure(error)
            # With several ranks the others are now stuck in a collective.
            if failure.kind != "out_of_memory" or start.ranks > 1:
                raise
        rank.device.release_memory()
        rank.trainer.recover()
        parent.send(Failed(failure.kind, failure.message, recovered=True))


def main() -> None:
    socket_fd, scratch = sys.argv[1:]
    lifeline = threading.Thread(target=_end_with_parent, args=[scratch], daemon=True)
    lifeline.start()
    parent = Connection(int(socket_fd))
    try:
        _serve(parent)
    except Exception as error:
        parent.send(_failure(error))
    finally:
        lifeline.join()  # an exit would look to the parent like this rank being killed


if __name__ == "__main__":
    main()
