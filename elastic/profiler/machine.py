"""This machine's processors, and the versions of what runs on them."""

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil
import torch

from elastic.errors import InputError
from elastic.profiler import nvml
from elastic.profiles.measurements import Hardware, PrecisionFlags

_SHARED_MEMORY = Path("/dev/shm")


def hardware(cuda: bool, gpus: int) -> Hardware:
    cpu = cpu_name()
    if not cuda:
        return Hardware(
            device="cpu",
            device_name=cpu,
            backend="gloo",
            cpu_name=cpu,
            cpu_cores=cores(),
        )
    cards = [torch.cuda.get_device_properties(index) for index in range(gpus)]
    if len(names := {card.name for card in cards}) > 1:
        raise InputError(
            f"The GPUs differ ({', '.join(sorted(names))}). "
            "Choose one kind with CUDA_VISIBLE_DEVICES."
        )
    return Hardware(
        device="cuda",
        device_name=cards[0].name,
        device_memory_bytes=cards[0].total_memory,
        backend="nccl",
        cpu_name=cpu,
        cpu_cores=cores(),
    )


def versions_of(cuda: bool, packages: Iterable[str] = ()) -> dict[str, str]:
    versions = {
        "python": ".".join(platform.python_version_tuple()[:2]),
        "torch": str(torch.__version__),
        **{name: import_module(name).__version__ for name in packages},
    }
    if cuda:
        versions["cuda"] = str(torch.version.cuda)
        versions["cudnn"] = str(torch.backends.cudnn.version())  # type: ignore[no-untyped-call]
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))  # type: ignore[no-untyped-call]
        if driver := nvml.driver_version():
            versions["driver"] = driver
    return versions


def precision_flags(device: torch.device) -> PrecisionFlags:
    """By the newer API, which can be read whichever of the two has set them."""
    backends: Any = torch.backends
    has_tf32 = os.environ.get("NVIDIA_TF32_OVERRIDE") != "0" and (
        device.type != "cuda" or torch.cuda.get_device_capability(device)[0] >= 8
    )
    ways = {}
    for name in PrecisionFlags.model_fields:
        backend, work = name.split("_")
        way = getattr(getattr(backends, backend), work).fp32_precision
        ways[name] = "ieee" if way == "none" or (backend != "mkldnn" and not has_tf32) else way
    return PrecisionFlags(**ways)


def cores() -> int:
    """The cores that this process may use, which under Slurm or taskset is not all of them."""
    return len(_own_cores())


def busy_cores(window_s: float) -> float:
    """How many of those other processes keep busy, while this one sleeps."""
    shares = psutil.cpu_percent(window_s, percpu=True)
    return sum(shares[core] for core in _own_cores() if core < len(shares)) / 100


def _own_cores() -> Collection[int]:
    return os.sched_getaffinity(0) if sys.platform == "linux" else range(psutil.cpu_count() or 1)


def free_shared_memory_bytes() -> int | None:
    return shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else None


def cpu_name() -> str:
    if platform.system() == "Darwin":  # where Python says only "arm" or "i386"
        ask = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(ask, capture_output=True, text=True).stdout.strip() or cpu_family()
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return named[1].strip() if named else cpu_family()


def cpu_family() -> str:
    """Some stored files name a Mac's chip by this alone."""
    return platform.processor() or platform.machine()
