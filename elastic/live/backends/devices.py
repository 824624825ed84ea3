"""This machine's GPUs, by UUID, or its CPU workers."""

import os

from elastic.common.errors import InputError
from elastic.profiler import nvml

_IDLE_BYTES = 2**30  # a container hides other processes, but not their memory
_SPARE_SLOTS = 4096


def devices_of(device: str, count: int | None) -> list[str]:
    """All that this process may see. There are at least `count`."""
    if device == "cpu":
        # A count is not bound to the cores, so it may take whichever numbers are free.
        return [str(slot) for slot in range(count + _SPARE_SLOTS if count else cores())]
    import torch

    # PyTorch alone knows which GPUs CUDA_VISIBLE_DEVICES leaves.
    uuids = [
        f"GPU-{torch.cuda.get_device_properties(at).uuid}"
        for at in range(torch.cuda.device_count())
    ]
    if not uuids:
        raise InputError(
            "PyTorch finds no GPU here. Give --device cpu for CPU workers, or --slurm."
        )
    if (count or 0) > len(uuids):
        raise InputError(f"--gpus {count} is more than the {len(uuids)} that this machine shows.")
    return uuids


def is_in_use(device: str) -> bool:
    if not device.startswith("GPU-"):
        return False
    card = nvml.card(device.removeprefix("GPU-"))
    return card.other_processes > 0 or (card.used_bytes or 0) > _IDLE_BYTES


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
