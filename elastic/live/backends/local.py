"""Running jobs on this machine, as processes that outlive the controller."""

import math
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from elastic.live.backends import Gone, devices
from elastic.live.jobs_file import JobSpec
from elastic.live.ledger import Run
from elastic.live.mailbox import MARK, Mailbox

_GPU_POLL_S = 2.0
_LINGER_S = 5.0  # of processes that a failed command leaves, before they are killed


class Local:
    """It uses up to `gpus` of the devices at once."""

    is_crowded = False

    def __init__(self, all_devices: list[str], gpus: int) -> None:
        self._devices, self._gpus = all_devices, gpus
        self._shepherds: dict[str, subprocess.Popen[bytes]] = {}
        self._others: set[str] = set()
        self._polled_s = -math.inf

    def look(self, runs: Sequence[tuple[Run, Mailbox]]) -> None:
        self._shepherds = {key: one for key, one in self._shepherds.items() if one.poll() is None}
        if time.monotonic() > self._polled_s + _GPU_POLL_S:
            self._unused([run for run, _ in runs])

    def unusable_gpus(self) -> int:
        return max(0, self._gpus - len(self._devices) + len(self._others))

    def choose(self, gpus: int, runs: Sequence[Run]) -> list[str] | None:
        if gpus + sum(run.gpus for run in runs) > self._gpus:
            return None
        free = self._unused(runs)
        return free[:gpus] if len(free) >= gpus else None

    def environment(self, run: Run) -> dict[str, str]:
        listed = ",".join(run.devices)
        if listed.startswith("GPU-"):
            return {"CUDA_VISIBLE_DEVICES": listed, "ELASTIC_DEVICES": listed}
        threads = os.environ.get("OMP_NUM_THREADS", str(max(1, devices.cores() // self._gpus)))
        return {"CUDA_VISIBLE_DEVICES": "", "ELASTIC_DEVICES": listed, "OMP_NUM_THREADS": threads}

    def launch(self, spec: JobSpec, run: Run, mailbox: Mailbox) -> None:
        self._shepherds[str(mailbox.folder)] = subprocess.Popen(
            [sys.executable, "-P", "-m", "elastic.live.shepherd", mailbox.folder],
            env=os.environ | {MARK: str(mailbox.folder)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def ask_to_save(self, run: Run, mailbox: Mailbox) -> None:
        mailbox.ask_to_save()

    def kill(self, run: Run, mailbox: Mailbox, *, is_forced: bool) -> None:
        for process in _processes_of(mailbox):
            with suppress(psutil.Error):
                process.kill() if is_forced else process.terminate()

    def gone(self, run: Run, mailbox: Mailbox) -> Gone | None:
        if str(mailbox.folder) in self._shepherds:
            return None
        if mailbox.claim(0, time.time()):  # so it never started, and now never will
            return Gone()
        pid = (mailbox.read("claim") or {}).get("pid")
        with suppress(psutil.Error):
            if pid and _is_of(psutil.Process(pid), mailbox):
                return None
        ending = mailbox.read("exit") or {}
        if not _processes_of(mailbox):
            return Gone(ending.get("status"))
        if ending.get("status") and time.time() > ending["time_s"] + _LINGER_S:
            self.kill(run, mailbox, is_forced=True)
        return None

    def _unused(self, runs: Sequence[Run]) -> list[str]:
        ours = {device for run in runs for device in run.devices}
        rest = [device for device in self._devices if device not in ours]
        self._others, self._polled_s = set(filter(devices.is_in_use, rest)), time.monotonic()
        return [device for device in rest if device not in self._others]


def _processes_of(mailbox: Mailbox) -> list[psutil.Process]:
    """Known by their environment, since a process id may have passed to a stranger."""
    found: dict[psutil.Process, None] = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process not in found and _is_of(process, mailbox):
                found |= dict.fromkeys([process, *process.children(recursive=True)])
    return list(found)


def _is_of(process: psutil.Process, mailbox: Mailbox) -> bool:
    return process.environ().get(MARK) == str(mailbox.folder)
