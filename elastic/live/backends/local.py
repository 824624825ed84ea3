"""Running attempts on this machine's GPUs or CPU slots, as processes that outlive the controller.

All controllers on a machine, whoever runs them, keep off each other's devices by file locks. A lock
is an open descriptor. An attempt inherits those of its devices, so they last as long as it does.
"""

import fcntl
import math
import os
import signal
import subprocess
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from elastic.common.errors import ElasticError, InputError
from elastic.common.formatting import counted
from elastic.live import supervisor
from elastic.live.backends import Backend, Termination
from elastic.live.jobs_file import JobSpec
from elastic.live.mailbox import MAILBOX_VARIABLE, Claim, Exit, Mailbox
from elastic.live.records import Attempt
from elastic.profiler import nvml

_DEVICE_POLL_S = 2.0
_LINGER_S = 5.0  # before the processes that a failed command left behind are killed
_MAX_IDLE_BYTES = 2**30  # a container hides other processes, but not their GPU memory
_SPARE_CPU_SLOTS = 4096


class LocalBackend(Backend):
    """Runs attempts on up to `gpus` of these devices at once."""

    def __init__(self, devices: list[str], gpus: int, warn: Callable[[str], None]) -> None:
        self._devices, self._gpus, self._warn = devices, gpus, warn
        self._supervisors: dict[str, subprocess.Popen[bytes]] = {}
        """The supervisors that this process started and that are running, by mailbox id."""
        self._locks: dict[str, int] = {}
        """The descriptor of each device's lock that this process holds."""
        self._unusable_gpus, self._polled_s = 0, -math.inf
        self._has_warned = False

    def find_orphans(self, jobs_folder: Path, known_ids: Collection[str]) -> list[str]:
        orphans = {}
        for process, mailbox_id in _job_processes():
            if mailbox_id not in known_ids and Path(mailbox_id).is_relative_to(jobs_folder):
                orphans[mailbox_id] = f"process {process.pid}"
        return list(orphans.values())

    def refresh(self, active: Sequence[Attempt]) -> None:
        self._supervisors = {k: one for k, one in self._supervisors.items() if one.poll() is None}
        if time.monotonic() > self._polled_s + _DEVICE_POLL_S:
            self._lock_free_devices(_devices_of(active))
        self._unlock_all_but(_devices_of(active))

    def allocate(self, gpus: int, active: Sequence[Attempt]) -> list[str] | None:
        if gpus + sum(attempt.gpus for attempt in active) > self._gpus:
            return None
        busy = _devices_of(active)
        free = self._lock_free_devices(busy)
        chosen = free[:gpus] if len(free) >= gpus else []
        self._unlock_all_but(busy.union(chosen))
        return chosen or None

    def launch(self, spec: JobSpec, attempt: Attempt, mailbox: Mailbox) -> None:
        locks = [self._locks[device] for device in attempt.devices]
        self._supervisors[mailbox.id] = subprocess.Popen(
            [*supervisor.COMMAND, mailbox.id, *map(str, locks)],
            env=os.environ | {MAILBOX_VARIABLE: mailbox.id},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=locks,
            start_new_session=True,
        )

    def poll(self, mailbox: Mailbox) -> Termination | None:
        if mailbox.id in self._supervisors:
            return None
        if not mailbox.get(Claim) and mailbox.call_off():
            return Termination()  # it never started, and now never will
        for pid in mailbox.pids().values():
            with suppress(psutil.Error):
                if psutil.Process(pid).environ().get(MAILBOX_VARIABLE) == mailbox.id:
                    return None
        # Look twice, since a process that starts another and ends at once can slip through a scan.
        if not (_processes_of(mailbox) or _processes_of(mailbox)):
            return Termination(mailbox.get(Exit))
        ending = mailbox.get(Exit)
        if ending and ending.status and time.time() > ending.time_s + _LINGER_S:
            _signal_processes(mailbox, signal.SIGKILL)
        return None

    def kill(self, attempt: Attempt, mailbox: Mailbox, *, force: bool) -> None:
        _signal_processes(mailbox, signal.SIGKILL if force else signal.SIGTERM)

    def unusable_gpus(self) -> int:
        return self._unusable_gpus

    def environment(self, attempt: Attempt) -> dict[str, str]:
        devices = ",".join(attempt.devices)
        if devices.startswith("GPU-"):
            return {"CUDA_VISIBLE_DEVICES": devices, "ELASTIC_DEVICES": devices}
        threads = os.environ.get("OMP_NUM_THREADS", str(max(1, _cores() // self._gpus)))
        return {"CUDA_VISIBLE_DEVICES": "", "ELASTIC_DEVICES": devices, "OMP_NUM_THREADS": threads}

    def close(self) -> None:
        self._unlock_all_but(set())

    def _lock_free_devices(self, busy: set[str]) -> list[str]:
        """Lock and return as many idle devices as the run could use besides its busy ones."""
        wanted = max(0, self._gpus - len(busy))
        free: list[str] = []
        self._unlock_all_but(busy)
        for device in self._devices:
            if len(free) == wanted:
                break
            if device not in busy and (lock := lock_device(device)) is not None:
                self._locks[device] = lock
                if not is_in_use(device):
                    free.append(device)
        self._unusable_gpus, self._polled_s = wanted - len(free), time.monotonic()
        if self._unusable_gpus and not self._has_warned:
            self._has_warned = True
            self._warn(f"Others are using {counted(self._unusable_gpus, 'device')}. Jobs may wait.")
        return free

    def _unlock_all_but(self, kept: set[str]) -> None:
        for device in self._locks.keys() - kept:
            os.close(self._locks.pop(device))


# Devices.


def find_devices(device: str, count: int | None) -> list[str]:
    """The UUIDs of the visible GPUs, or the numbers of CPU slots. There are at least `count`."""
    if device == "cpu":
        # A count is not bound to the cores, so it may take whichever numbers are free.
        return [str(slot) for slot in range(count + _SPARE_CPU_SLOTS if count else _cores())]
    from torch import cuda  # which alone knows the GPUs that CUDA_VISIBLE_DEVICES leaves

    uuids = [f"GPU-{cuda.get_device_properties(at).uuid}" for at in range(cuda.device_count())]
    if not uuids:
        raise InputError(
            "PyTorch finds no GPU here. Give --device cpu for CPU workers, or --slurm."
        )
    if (count or 0) > len(uuids):
        raise InputError(f"--gpus {count} is more than the {len(uuids)} that this machine shows.")
    return uuids


def is_in_use(device: str) -> bool:
    """Whether some other process is using this GPU. A CPU slot is never in use."""
    if not device.startswith("GPU-"):
        return False
    card = nvml.card(device.removeprefix("GPU-"))
    return card.other_processes > 0 or (card.used_bytes or 0) > _MAX_IDLE_BYTES


def lock_device(device: str) -> int | None:
    """Lock a device, and return the descriptor whose closing unlocks it. None if it is taken."""
    folder = Path(os.environ.get("ELASTIC_LOCK_DIR") or "/tmp/elastic-devices")
    try:
        descriptor = _open_lock_file(folder / f"{device}.lock")
    except OSError as error:
        raise ElasticError(
            f"Devices cannot be locked in {folder} ({error.strerror}). Set ELASTIC_LOCK_DIR to a "
            "folder that all who run jobs on this machine can write to."
        ) from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def _open_lock_file(path: Path) -> int:
    """Open a lock file. If it is new, make it and its folder so that any user can lock it."""
    with suppress(FileExistsError):
        path.parent.mkdir(parents=True)
        path.parent.chmod(0o1777)
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
    except FileExistsError:
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    os.fchmod(descriptor, 0o644)
    return descriptor


def _devices_of(attempts: Sequence[Attempt]) -> set[str]:
    return {device for attempt in attempts for device in attempt.devices}


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


# Processes. They are known by their environment, since a process id may have passed to a stranger.


def _signal_processes(mailbox: Mailbox, signal_number: int) -> None:
    has_exited = mailbox.get(Exit)
    processes = _processes_of(mailbox)
    recorded_pids = mailbox.pids().values()
    if has_exited and any(process.pid not in recorded_pids for process in processes):
        mailbox.mark_cut_short()  # its work was going on in the background
    groups = set()
    for process in processes:
        with suppress(OSError):
            groups.add(os.getpgid(process.pid))
    # By the group, which also reaches a process that was started just now.
    for group in groups - {os.getpgrp()}:
        with suppress(OSError):
            os.killpg(group, signal_number)


def _processes_of(mailbox: Mailbox) -> set[psutil.Process]:
    """The processes that have this mailbox's id in their environment, and their descendants."""
    found: set[psutil.Process] = set()
    for process, mailbox_id in _job_processes():
        with suppress(psutil.Error):
            if mailbox_id == mailbox.id and process not in found:
                found |= {process, *process.children(recursive=True)}
    return found


def _job_processes() -> Iterator[tuple[psutil.Process, str]]:
    """Each process on this machine that has a mailbox's id in its environment, with that id."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if mailbox_id := process.environ().get(MAILBOX_VARIABLE):
                yield process, mailbox_id
