"""Starts one run's command, and notes how it ends: `python -m elastic.live.shepherd MAILBOX`.

It outlives the controller. Under Slurm it is the batch script, and passes on the request to save.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from elastic.live.mailbox import MARK, Mailbox, Orders

_NOT_FOUND = 127  # as a shell would have it


def main() -> None:
    mailbox = Mailbox(sys.argv[1])
    signal.signal(signal.SIGUSR1, lambda *_: mailbox.ask_to_save())
    signal.signal(signal.SIGTERM, lambda *_: None)  # the command gets one too, and this sees it end
    if not mailbox.claim(os.getpid(), time.time()):
        return
    orders = mailbox.orders()
    env = os.environ | orders.environment | {MARK: str(mailbox.folder)}
    with Path(orders.log).open("a") as log:
        try:
            status = subprocess.call(
                _command(orders),
                cwd=orders.directory,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        except OSError as error:
            print(f"elastic: the command cannot be started: {error}", file=log)
            status = _NOT_FOUND
    _note(mailbox, {"status": status, "time_s": time.time()})
    sys.exit(status if status >= 0 else 128 - status)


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


def _note(mailbox: Mailbox, ending: object) -> None:
    """Without it a finished job would count as lost, so this waits out a full disk."""
    while mailbox.folder.is_dir():
        try:
            mailbox.write("exit", ending)
            return
        except OSError:
            time.sleep(5)


if __name__ == "__main__":
    main()
