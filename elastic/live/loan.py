"""The batch script of a loan: GPUs of one node that a job borrows from a preemptible partition.

    python -m elastic.live.loan FOLDER

It says in its folder that it has been granted, and then runs one node's ranks of each attempt that
the controller assigns to it. If none comes, it ends by itself.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

from elastic.live.mailbox import MAILBOX_VARIABLE, Assignment, Exit, Grant, Mailbox

COMMAND = sys.executable, "-P", "-m", "elastic.live.loan"
"""The command that holds a loan, without its arguments."""

# Slurm's warning of preemption is a SIGTERM to a job's steps, but not to its script. So the ranks
# run in the script, where they live on to save, and this idle step takes the signal.
_SENTINEL = "srun", "--overlap", "--ntasks=1", "--quiet", "sleep", "infinity"
_POLL_S = 0.1


def main() -> None:
    """Serve attempts until Slurm gives warning, or none has come for a while."""
    folder, patience_s = Mailbox(sys.argv[1]), float(sys.argv[2])
    signals: list[int] = []
    for number in signal.SIGTERM, signal.SIGUSR1:
        signal.signal(number, lambda number, _: signals.append(number))
    sentinel = subprocess.Popen(_SENTINEL, stdin=subprocess.DEVNULL)
    grant = Grant(os.environ["SLURMD_NODENAME"])
    folder.put(grant)

    served, attempt, ranks, idle_since_s = None, None, None, time.monotonic()
    while time.monotonic() < idle_since_s + patience_s:
        if (signals or sentinel.poll() is not None) and not grant.is_recalled:
            folder.put(grant := grant._replace(is_recalled=True))
            if attempt:
                attempt.request_save()
        if attempt and not attempt.get_afresh(Exit):
            idle_since_s = time.monotonic()
        elif grant.is_recalled:
            break
        elif (assignment := folder.get_afresh(Assignment)) and assignment != served:
            _end(ranks)
            served, attempt = assignment, Mailbox(assignment.mailbox_id)
            ranks = _start_ranks(attempt, assignment.node)
        time.sleep(_POLL_S)
    _end(ranks)


def _start_ranks(attempt: Mailbox, node: int) -> subprocess.Popen[bytes]:
    spec = attempt.launch_spec()
    with attempt.locate(spec.log).open("a") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "elastic.live.launcher", str(node)],
            cwd=spec.directory,
            env=os.environ | spec.environment | {MAILBOX_VARIABLE: attempt.id},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )


def _end(ranks: subprocess.Popen[bytes] | None) -> None:
    """See that the last attempt's ranks are gone, since they may still hold the GPUs."""
    if ranks:
        with suppress(subprocess.TimeoutExpired):
            ranks.wait(1)
        ranks.terminate()
        ranks.wait()


if __name__ == "__main__":
    main()
