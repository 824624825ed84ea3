"""Runs one attempt's command, and records how it ends. It outlives the controller.

    python -m elastic.live.supervisor MAILBOX [LOCK...]

Under Slurm this is the batch script, and it passes on the signal to save. Each LOCK is an open
descriptor that holds a device for the attempt. The supervisor starts a **monitor**, and the monitor
starts the command. So either may be killed, and the other still records the command's exit.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

from elastic.live.mailbox import (
    MAILBOX_VARIABLE,
    SUPERVISOR_VARIABLE,
    Assignment,
    Exit,
    LaunchSpec,
    Mailbox,
    Status,
    open_mailbox,
)

COMMAND = sys.executable, "-P", "-m", "elastic.live.supervisor"
"""The command that starts a supervisor, without its arguments."""

_MONITOR_FLAG = "--monitor"
_PR_SET_CHILD_SUBREAPER = 36
_HOLD_S = 60.0  # for a controller that may be gone
_NOT_FOUND_STATUS = 127  # as a shell would have it


def main() -> None:
    """Be the supervisor, or its monitor if the first argument says so."""
    signals: list[int] = []
    # The command gets SIGTERM too, and this process stays to see it end.
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    first, *locks = sys.argv[1:]
    if first == _MONITOR_FLAG:
        _monitor(locks, signals)
    else:
        while first := _supervise(first, locks, signals):
            continue


def _supervise(mailbox_id: str, locks: list[str], signals: list[int]) -> str:
    """Claim the attempt, start the monitor, and exit as the command does.

    If the Slurm job is to serve another attempt, it returns that one's mailbox instead.
    """
    mailbox = open_mailbox(mailbox_id)
    signal.signal(signal.SIGUSR1, lambda *_: mailbox.request_save())
    signal.signal(signal.SIGUSR2, lambda *_: _end_command(mailbox))
    if not mailbox.claim(os.getpid()) or signals:
        return ""
    if sys.platform == "linux":  # if the monitor dies, the command becomes our child
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    monitor = subprocess.Popen(
        [*COMMAND, _MONITOR_FLAG, *locks],
        env=os.environ | {MAILBOX_VARIABLE: mailbox_id, SUPERVISOR_VARIABLE: str(os.getpid())},
        pass_fds=list(map(int, locks)),
    )
    os.chdir(mailbox.folder)  # by which the attempt's processes find it, if it is moved
    with suppress(ChildProcessError):
        while not mailbox.get(Exit):
            pid, status = os.wait()
            if pid != monitor.pid and pid == mailbox.pids().get("command"):
                mailbox.record_exit(os.waitstatus_to_exitcode(status), was_signalled=bool(signals))
    ending = mailbox.get(Exit)
    status = ending.status if ending else 1
    if not signals and (following := _await_next_attempt(mailbox, status)):
        return following
    sys.exit(status if status >= 0 else 128 - status)


def _end_command(mailbox: Mailbox) -> None:
    with suppress(KeyError, OSError):
        if not mailbox.get(Exit):
            os.kill(mailbox.pids()["command"], signal.SIGTERM)


def _await_next_attempt(mailbox: Mailbox, exit_status: int) -> str:
    """Hold the GPUs of an attempt that has saved or lost a loan, until another is assigned."""
    spec, status = mailbox.launch_spec(), mailbox.get(Status)
    has_saved = status is not None and status.state == "paused"
    if not (spec.holds_base and (has_saved or (spec.loans and exit_status))):
        return ""
    mailbox.mark_base_held()
    until_s = time.monotonic() + _HOLD_S
    while not (assignment := mailbox.get_afresh(Assignment)) and time.monotonic() < until_s:
        time.sleep(0.05)
    return assignment.mailbox_id if assignment else ""


def _monitor(locks: list[str], signals: list[int]) -> None:
    """Start the command with its output in the job's log, wait for it, and record its exit."""
    mailbox = open_mailbox(os.environ[MAILBOX_VARIABLE])
    spec = mailbox.launch_spec()
    with mailbox.locate(spec.log).open("a") as log:
        if signals:
            return
        try:
            command = subprocess.Popen(
                _command_line(spec),
                cwd=spec.directory,
                env=os.environ | spec.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=list(map(int, locks)),
            )
        except OSError as error:
            print(f"elastic: the command cannot be started: {error}", file=log)
            status = _NOT_FOUND_STATUS
        else:
            # The stored keys of the supervisor, the monitor and the command.
            pids = {"shepherd": os.getppid(), "keeper": os.getpid(), "command": command.pid}
            with suppress(OSError):
                mailbox.write_json("pids", pids)
            status = command.wait()
    mailbox.record_exit(status, was_signalled=bool(signals))


def _command_line(spec: LaunchSpec) -> list[str]:
    """A plain job's own command, or else one that runs the `launcher` on each node."""
    if not spec.is_elastic:
        return spec.command
    launcher = [sys.executable, "-P", "-m", "elastic.live.launcher"]
    nodes, gpus = spec.base_layout()
    if nodes == 1:
        return launcher
    srun = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
    return [*srun, f"--gpus={gpus}", "--kill-on-bad-exit", "--export=ALL", *launcher]


if __name__ == "__main__":
    main()
