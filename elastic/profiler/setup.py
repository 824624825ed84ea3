"""Resolving the user's settings against this machine."""

import os
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
import torchvision

from elastic.errors import InputError
from elastic.profiler import datasets, models, nvml
from elastic.profiler.settings import Settings
from elastic.profiles.measurements import Hardware, Setup, Workload

_DEFAULT_CPU_WORKERS = 4


@dataclass(frozen=True)
class Resolved:
    setup: Setup
    source: datasets.Source
    gpu_counts: list[int]


def resolve(settings: Settings) -> Resolved:
    """Check everything that can be checked without starting a worker."""
    if sys.platform == "win32":
        raise InputError("Profiling needs Linux or macOS. On Windows, run it under WSL.")
    model = models.check_model(settings.model)
    cuda = _use_cuda(settings)
    gpu_counts = _gpu_counts(settings, cuda)
    hardware = _hardware(cuda, max(gpu_counts))
    _check_precision(settings, cuda)
    data_root = None if settings.data_root is None else Path(settings.data_root)
    source = datasets.locate(settings.dataset, data_root, download=settings.download)

    loader_workers = settings.loader_workers
    if loader_workers is None:
        # On CPU, loader processes would take the cores that are being timed.
        spare_cores = hardware.cpu_cores // torch.cuda.device_count() - 1 if cuda else 0
        loader_workers = min(8, max(0, spare_cores))
    limit_gb = settings.memory_limit_gb
    workload = Workload(
        model=model,
        dataset=source.name,
        synthetic_data=source.root is None,
        image_size=models.input_size(model, source.image_size, settings.image_size),
        classes=source.classes,
        epoch_samples=source.samples,
        precision=settings.precision,
        channels_last=cuda if settings.channels_last is None else settings.channels_last,
        compile=settings.compile,
        threads=settings.threads,
        loader_workers=loader_workers if source.root else 0,
        memory_limit_bytes=None if limit_gb is None else max(1, int(limit_gb * 1e9)),
    )
    setup = Setup(workload=workload, hardware=hardware, versions=_versions(cuda))
    return Resolved(setup, source, gpu_counts)


def _use_cuda(settings: Settings) -> bool:
    if settings.device == "cpu":
        return False
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise InputError(
            "--device cuda was asked for, but PyTorch sees no CUDA GPU. "
            "Check the driver with nvidia-smi, or use --device cpu."
        )
    return torch.cuda.is_available()


def _gpu_counts(settings: Settings, cuda: bool) -> list[int]:
    if cuda:
        most = torch.cuda.device_count()
    else:
        most = min(_DEFAULT_CPU_WORKERS, max(2, _cores() // settings.threads))
    if settings.gpus is None:
        return sorted({2**power for power in range(most.bit_length())} | {most})
    asked = max(settings.gpus)
    if cuda and asked > most:
        raise InputError(
            f"--gpus asks for {asked}, and this machine shows {most}. Ranks cannot share a GPU: "
            f"use at most {most}, and let `elastic fit` predict the rest."
        )
    if not cuda and asked > (limit := 4 * _cores()):
        raise InputError(f"--gpus asks for {asked} CPU workers; use at most {limit}, four a core.")
    return sorted(set(settings.gpus))


def _check_precision(settings: Settings, cuda: bool) -> None:
    if not cuda and settings.precision in ("tf32", "fp16"):
        raise InputError(f"--precision {settings.precision} needs a GPU. On CPU use fp32 or bf16.")
    if (
        cuda
        and settings.precision in ("tf32", "bf16")
        and torch.cuda.get_device_capability()[0] < 8
    ):
        raise InputError(
            f"--precision {settings.precision} needs an Ampere GPU or newer. Use fp16 or fp32."
        )


def _hardware(cuda: bool, gpus: int) -> Hardware:
    cpu_name = _cpu_name()
    if not cuda:
        return Hardware(
            device="cpu",
            device_name=cpu_name,
            backend="gloo",
            cpu_name=cpu_name,
            cpu_cores=_cores(),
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
        cpu_name=cpu_name,
        cpu_cores=_cores(),
    )


def _versions(cuda: bool) -> dict[str, str]:
    versions = {
        "python": ".".join(platform.python_version_tuple()[:2]),
        "torch": str(torch.__version__),
        "torchvision": torchvision.__version__,
    }
    if cuda:
        versions["cuda"] = str(torch.version.cuda)
        versions["cudnn"] = str(torch.backends.cudnn.version())  # type: ignore[no-untyped-call]
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))  # type: ignore[no-untyped-call]
        if driver := nvml.driver_version():
            versions["driver"] = driver
    return versions


def _cores() -> int:
    """The cores that this process may use, which under Slurm or taskset is not all of them."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return psutil.cpu_count() or 1


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return named[1].strip() if named else platform.processor() or platform.machine()
