"""This machine's processors and software, and the device on which one rank computes."""

import os
import platform
import re
import shutil
import subprocess
import sys
import time
import warnings
from collections.abc import Collection, Iterable
from importlib import import_module
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import psutil
import torch

from elastic.common.errors import InputError
from elastic.profiler import nvml
from elastic.profiles.measurements import MAX_GPUS, Hardware, PrecisionFlags
from elastic.sites.slurm.allocation import gpus_on_node

Mark: TypeAlias = Any
"""A moment in a device's queue of work: a CUDA event, or on a CPU a reading of the clock."""

_SHARED_MEMORY = Path("/dev/shm")
_USABLE_SHARE = 0.85  # of a GPU's memory, given its context and the allocator's fragments
_CPU_MEMORY_SHARE = 0.8  # of the free memory, for all of a node's CPU workers together


class RankDevice:
    """The GPU or CPU of one rank, with its clock and its memory.

    A GPU is timed by events, so that the host runs ahead of it as it does in real training.
    """

    def __init__(self, device: torch.device, limit_bytes: int | None = None) -> None:
        self.torch, self.is_cuda = device, device.type == "cuda"
        self._limit_bytes = limit_bytes

    def stream(self) -> Any:
        """The CUDA stream that work now goes to. None for a CPU."""
        return torch.cuda.current_stream(self.torch) if self.is_cuda else None

    def mark(self, stream: Any = None) -> Mark:
        """Mark this moment in a stream, by default the current, without waiting for the device."""
        if not self.is_cuda:
            return time.perf_counter()
        event: Any = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record(stream or self.stream())
        return event

    def has_reached(self, mark: Mark) -> bool:
        """Whether the device has done all of the work that was queued before the mark."""
        return not self.is_cuda or mark.query()

    def seconds_between(self, start: Mark, end: Mark) -> float:
        """The time between two marks. This waits for the device to reach the second."""
        if not self.is_cuda:
            return float(end - start)
        start.synchronize()  # it may be on another stream
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def name(self) -> str:
        """The GPU's or the CPU's model name."""
        return torch.cuda.get_device_name(self.torch) if self.is_cuda else cpu_name()

    def uuid(self) -> str | None:
        """The GPU's UUID, by which NVML finds it. None for a CPU."""
        if not self.is_cuda:
            return None
        return str(torch.cuda.get_device_properties(self.torch.index).uuid)

    def limit_memory(self, ranks_on_node: int) -> None:
        """Make allocations past the limit fail.

        A CPU worker always gets a limit, by default its share of the free memory. Without one,
        the kernel would kill something.
        """
        limit_bytes = self._limit_bytes
        if self.is_cuda and limit_bytes:
            total_bytes = torch.cuda.get_device_properties(self.torch.index).total_memory
            share = min(1.0, limit_bytes / total_bytes)
            torch.cuda.set_per_process_memory_fraction(share, self.torch.index)
        elif not self.is_cuda and sys.platform == "linux":
            import resource

            import_module("torch._dynamo")  # optimizers will, and it must not count as the model's
            share_bytes = int(_CPU_MEMORY_SHARE * psutil.virtual_memory().available / ranks_on_node)
            limit = psutil.Process().memory_info().data + (limit_bytes or share_bytes)
            _, hard = resource.getrlimit(resource.RLIMIT_DATA)
            if hard == resource.RLIM_INFINITY or limit < hard:
                resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))

    def has_room_for(self, size_bytes: float) -> bool:
        """Whether so much surely fits. A CPU's use is unknown, so there it must have no limit."""
        if not self.is_cuda:
            return self._limit_bytes is None
        total_bytes = torch.cuda.get_device_properties(self.torch.index).total_memory
        return bool(
            size_bytes <= _USABLE_SHARE * min(total_bytes, self._limit_bytes or total_bytes)
        )

    def reset_peak_memory(self) -> None:
        """Start the count of `peak_memory_bytes` again."""
        if self.is_cuda:
            torch.cuda.reset_peak_memory_stats()

    def peak_memory_bytes(self) -> int | None:
        """The most that PyTorch has had allocated on the current GPU. None for a CPU."""
        return torch.cuda.max_memory_allocated() if self.is_cuda else None

    def precision_flags(self) -> PrecisionFlags:
        """How fp32 is computed now. PyTorch's newer API can be read whichever one has set it."""
        has_tf32 = os.environ.get("NVIDIA_TF32_OVERRIDE") != "0" and (
            not self.is_cuda or torch.cuda.get_device_capability(self.torch)[0] >= 8
        )
        flags = {}
        for name in PrecisionFlags.model_fields:
            backend, operation = name.split("_")
            flag = getattr(getattr(torch.backends, backend), operation).fp32_precision
            is_full = flag == "none" or (backend != "mkldnn" and not has_tf32)
            flags[name] = "ieee" if is_full else flag
        return PrecisionFlags(**flags)


class GpuInfo(NamedTuple):
    """What PyTorch and NVML say of one GPU."""

    name: str
    memory_bytes: int
    capability: tuple[int, int]
    card: nvml.Card


class MachineInfo(NamedTuple):
    """The facts about this machine that `elastic doctor` judges."""

    python: str
    torch: str
    torch_cuda: str | None
    cuda_warning: str | None
    """What PyTorch warned of, if it found no usable GPU."""
    architectures: tuple[str, ...]
    nccl: str | None
    driver: nvml.Driver
    visible_devices: str | None
    gpus: tuple[GpuInfo, ...]
    links: tuple[str, ...]
    """How each pair of GPUs is linked, in words."""
    pairs_without_peer_access: int
    cpu: str
    cores: int
    shared_memory_bytes: int | None
    busy_cores: float = 0.0
    slurm_gpus: int = 0
    """The GPUs that the Slurm job has on this node."""


def inspect(most_gpus: int = MAX_GPUS) -> MachineInfo:
    """Look at this machine and at its first `most_gpus` GPUs."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cuda = torch.cuda.is_available()
        count = min(most_gpus, torch.cuda.device_count()) if cuda else 0
        cards = [torch.cuda.get_device_properties(index) for index in range(count)]
    uuids = [str(card.uuid) for card in cards]
    pairs = list(combinations(range(count), 2))
    return MachineInfo(
        python=platform.python_version(),
        torch=str(torch.__version__),
        torch_cuda=torch.version.cuda,
        cuda_warning=str(caught[0].message).splitlines()[0] if caught and not cuda else None,
        architectures=tuple(torch.cuda.get_arch_list()),
        nccl=versions(True)["nccl"] if cuda and torch.distributed.is_nccl_available() else None,
        driver=nvml.driver(),
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
        gpus=tuple(
            GpuInfo(card.name, card.total_memory, (card.major, card.minor), nvml.card(uuid))
            for card, uuid in zip(cards, uuids, strict=True)
        ),
        links=tuple(nvml.link(uuids[one], uuids[other]) for one, other in pairs),
        pairs_without_peer_access=sum(not torch.cuda.can_device_access_peer(*p) for p in pairs),
        cpu=cpu_name(),
        cores=cores(),
        shared_memory_bytes=free_shared_memory_bytes(),
        slurm_gpus=min(most_gpus, gpus_on_node()),
    )


def hardware(cuda: bool, gpus: int) -> Hardware:
    """The hardware that a measurement file records. The first `gpus` GPUs must be of one kind."""
    host: dict[str, Any] = {"cpu_name": cpu_name(), "cpu_cores": cores()}
    if not cuda:
        return Hardware(device="cpu", device_name=host["cpu_name"], backend="gloo", **host)
    cards = [torch.cuda.get_device_properties(index) for index in range(gpus)]
    if len(names := {card.name for card in cards}) > 1:
        raise InputError(
            f"The GPUs differ ({', '.join(sorted(names))}). "
            "Choose one kind with CUDA_VISIBLE_DEVICES."
        )
    name, memory_bytes = cards[0].name, cards[0].total_memory
    return Hardware(
        device="cuda", device_name=name, device_memory_bytes=memory_bytes, backend="nccl", **host
    )


def versions(cuda: bool, packages: Iterable[str] = ()) -> dict[str, str]:
    """The versions of Python, PyTorch and these packages, and with `cuda` those of its stack."""
    found = {
        "python": ".".join(platform.python_version_tuple()[:2]),
        "torch": str(torch.__version__),
        **{name: import_module(name).__version__ for name in packages},
    }
    if cuda:
        found["cuda"] = str(torch.version.cuda)
        found["cudnn"] = str(torch.backends.cudnn.version())  # type: ignore[no-untyped-call]
        found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))  # type: ignore[no-untyped-call]
        if driver := nvml.driver_version():
            found["driver"] = driver
    return found


def cores() -> int:
    """The cores that this process may use, which under Slurm or taskset is not all of them."""
    return len(_own_cores())


def busy_cores(window_s: float) -> float:
    """How many of this process's cores other processes keep busy, while it sleeps."""
    shares = psutil.cpu_percent(window_s, percpu=True)
    return sum(shares[core] for core in _own_cores() if core < len(shares)) / 100


def _own_cores() -> Collection[int]:
    return os.sched_getaffinity(0) if sys.platform == "linux" else range(psutil.cpu_count() or 1)


def free_shared_memory_bytes() -> int | None:
    """The room in /dev/shm, or None where there is no such folder."""
    return shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else None


def cpu_name() -> str:
    """The CPU's model name, or failing that its family."""
    if platform.system() == "Darwin":  # where Python says only "arm" or "i386"
        ask = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(ask, capture_output=True, text=True).stdout.strip() or cpu_family()
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return named[1].strip() if named else cpu_family()


def cpu_family() -> str:
    """The kind of CPU, such as "arm". Some stored files name a Mac's chip by this alone."""
    return platform.processor() or platform.machine()
