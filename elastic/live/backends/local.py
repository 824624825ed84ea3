"""Running jobs on this machine, as processes that outlive the controller."""

import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from elastic.common.phrases import counted
from elastic.live.backends import Gone, devices, locks
from elastic.live.jobs_file import JobSpec
from elastic.live.mailbox import MARK, Mailbox
from elastic.live.records import Run

_GPU_POLL_S = 2.0
_LINGER_S = 5.0  # of processes that a failed command leaves, before they are killed


class Local:
    """It uses up to `gpus` of the devices at once."""

    is_crowded = False

    def __init__(self, all_devices: list[str], gpus: int, warn: Callable[[str], None]) -> None:
        self._devices, self._gpus, self._warn = all_devices, gpus, warn
        self._shepherds: dict[str, subprocess.Popen[bytes]] = {}
        self._locks: dict[str, int] = {}
        self._unusable, self._polled_s = 0, -math.inf
        self._has_warned = False

    def close(self) -> None:
        self._release_all_but([])

    def strays(self, folder: Path, known_marks: Collection[str]) -> list[str]:
        pids = {
            mark: process.pid
            for process, mark in _marked_processes()
            if mark not in known_marks and Path(mark).is_relative_to(folder / "jobs")
        }
        return [f"process {pid}" for pid in pids.values()]

    def look(self, runs: Sequence[tuple[Run, Mailbox]]) -> None:
        self._shepherds = {key: one for key, one in self._shepherds.items() if one.poll() is None}
        ours = [run for run, _ in runs]
        if time.monotonic() > self._polled_s + _GPU_POLL_S:
            self._lock_free_devices(ours)
        self._release_all_but(ours)

    def unusable_gpus(self) -> int:
        return self._unusable

    def choose(self, gpus: int, runs: Sequence[Run]) -> list[str] | None:
        if gpus + sum(run.gpus for run in runs) > self._gpus:
            return None
        free = self._lock_free_devices(runs)
        chosen = free[:gpus] if len(free) >= gpus else []
        self._release_all_but(runs, chosen)
        return chosen or None

    def environment(self, run: Run) -> dict[str, str]:
        listed = ",".join(run.devices)
        if listed.startswith("GPU-"):
            return {"CUDA_VISIBLE_DEVICES": listed, "ELASTIC_DEVICES": listed}
        threads = os.environ.get("OMP_NUM_THREADS", str(max(1, devices.cores() // self._gpus)))
        return {"CUDA_VISIBLE_DEVICES": "", "ELASTIC_DEVICES": listed, "OMP_NUM_THREADS": threads}

    def launch(self, spec: JobSpec, run: Run, mailbox: Mailbox) -> None:
        held = [self._locks[device] for device in run.devices]
        self._shepherds[mailbox.mark] = subprocess.Popen(
            [sys.executable, "-P", "-m", "elastic.live.shepherd", mailbox.mark, *map(str, held)],
            env=os.environ | {MARK: mailbox.mark},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=held,
            start_new_session=True,
        )

    def ask_to_save(self, run: Run, mailbox: Mailbox) -> None:
        mailbox.ask_to_save()

    def kill(self, run: Run, mailbox: Mailbox, *, is_forced: bool) -> None:
        has_exited, processes = mailbox.exit(), _processes_of(mailbox)
        supervisors = (mailbox.read("pids") or {}).values()
        if has_exited and any(process.pid not in supervisors for process in processes):
            mailbox.note_cut_short()  # its work was going on in the background
        groups = set()
        for process in processes:
            with suppress(OSError):
                groups.add(os.getpgid(process.pid))
        # By the group, which also reaches a process that was started just now.
        for group in groups - {os.getpgrp()}:
            with suppress(OSError):
                os.killpg(group, signal.SIGKILL if is_forced else signal.SIGTERM)

    def gone(self, run: Run, mailbox: Mailbox) -> Gone | None:
        if mailbox.mark in self._shepherds:
            return None
        if not mailbox.read("claim") and mailbox.claim(0, time.time()):
            return Gone()  # it never started, and now never will
        for pid in (mailbox.read("pids") or {}).values():
            with suppress(psutil.Error):
                if psutil.Process(pid).environ().get(MARK) == mailbox.mark:
                    return None
        # A process that starts another and ends at once can slip through one look.
        if not (_processes_of(mailbox) or _processes_of(mailbox)):
            return Gone(mailbox.exit())
        ending = mailbox.exit()
        if ending and ending.status and time.time() > ending.time_s + _LINGER_S:
            self.kill(run, mailbox, is_forced=True)
        return None

    def _lock_free_devices(self, runs: Sequence[Run]) -> list[str]:
        """As many as we could use besides these runs', if others leave so many."""
        ours = {device for run in runs for device in run.devices}
        wanted, free = max(0, self._gpus - len(ours)), list[str]()
        self._release_all_but(runs)
        for device in self._devices:
            if len(free) == wanted:
                break
            if device in ours or (lock := locks.take(device)) is None:
                continue
            self._locks[device] = lock
            if not devices.is_in_use(device):
                free.append(device)
        self._unusable, self._polled_s = wanted - len(free), time.monotonic()
        if self._unusable and not self._has_warned:
            self._has_warned = True
            self._warn(f"Others are using {counted(self._unusable, 'device')}. Jobs may wait.")
        return free

    def _release_all_but(self, runs: Sequence[Run], chosen: Sequence[str] = ()) -> None:
        kept = {device for run in runs for device in run.devices}.union(chosen)
        for device in self._locks.keys() - kept:
            os.close(self._locks.pop(device))


def _processes_of(mailbox: Mailbox) -> set[psutil.Process]:
    """Known by their environment, since a process id may have passed to a stranger."""
    found: set[psutil.Process] = set()
    for process, mark in _marked_processes():
        with suppress(psutil.Error):
            if mark == mailbox.mark and process not in found:
                found |= {process, *process.children(recursive=True)}
    return found


def _marked_processes() -> Iterator[tuple[psutil.Process, str]]:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if mark := process.environ().get(MARK):
                yield process, mark
