"""Starts a run's command for its `shepherd`, and notes how it ends."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

from elastic.live.mailbox import Mailbox, Orders

_NOT_FOUND = 127  # as a shell would have it


def main() -> None:
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    mailbox = Mailbox.of_this_process()
    assert mailbox
    orders = mailbox.orders()
    with mailbox.log().open("a") as log:
        if signals:
            return
        try:
            command = subprocess.Popen(
                _command(orders),
                cwd=orders.directory,
                env=os.environ | orders.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=list(map(int, sys.argv[1:])),
            )
        except OSError as error:
            print(f"elastic: the command cannot be started: {error}", file=log)
            status = _NOT_FOUND
        else:
            with suppress(OSError):
                pids = {"shepherd": os.getppid(), "keeper": os.getpid(), "command": command.pid}
                mailbox.write("pids", pids)
            status = command.wait()
    mailbox.note_exit(status, was_signalled=bool(signals))


def _command(orders: Orders) -> list[str]:
    if not orders.is_elastic:
        return orders.command
    launcher = [sys.executable, "-P", "-m", "elastic.live.launcher"]
    if orders.nodes == 1:
        return launcher
    each_node = f"--nodes={orders.nodes}", f"--ntasks={orders.nodes}", "--ntasks-per-node=1"
    return [
        "srun",
        *each_node,
        f"--gpus={orders.gpus}",
        "--kill-on-bad-exit",
        "--export=ALL",
        *launcher,
    ]


if __name__ == "__main__":
    main()
