"""This machine's processors, and the versions of what runs on them."""

import os
import platform
import re
import sys
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

import psutil
import torch

from elastic.errors import InputError
from elastic.profiler import nvml
from elastic.profiles.measurements import Hardware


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


def cores() -> int:
    """The cores that this process may use, which under Slurm or taskset is not all of them."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return psutil.cpu_count() or 1


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return named[1].strip() if named else platform.processor() or platform.machine()
