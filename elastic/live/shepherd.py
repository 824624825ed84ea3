"""Supervises one run: `python -m elastic.live.shepherd MAILBOX [LOCK...]`.

It outlives the controller. Under Slurm it is the batch script, and passes on the request to save.
The command itself is started by a `keeper`, so that either may be killed and the other still notes
how the command ended. Each LOCK is an open descriptor that holds a device for the run.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

from elastic.live.mailbox import MARK, SUPERVISOR, Mailbox

_SET_CHILD_SUBREAPER = 36


def main() -> None:
    mark, *locks = sys.argv[1:]
    os.environ[MARK] = mark
    mailbox = Mailbox.of_this_process()
    assert mailbox
    signals: list[int] = []
    signal.signal(signal.SIGUSR1, lambda *_: mailbox.ask_to_save())
    # The command gets one too, and this stays to see it end.
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    if not mailbox.claim(os.getpid(), time.time()) or signals:
        return
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    keeper = subprocess.Popen(
        [sys.executable, "-P", "-m", "elastic.live.keeper", *locks],
        env=os.environ | {SUPERVISOR: str(os.getpid())},
        pass_fds=list(map(int, locks)),
    )
    os.chdir(mailbox.folder)  # by which the run's processes find it, if it is moved
    with suppress(ChildProcessError):
        while not mailbox.exit():
            pid, status = os.wait()
            if pid != keeper.pid and pid == (mailbox.read("pids") or {}).get("command"):
                mailbox.note_exit(os.waitstatus_to_exitcode(status), was_signalled=bool(signals))
    status = ending.status if (ending := mailbox.exit()) else 1
    sys.exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    main()
