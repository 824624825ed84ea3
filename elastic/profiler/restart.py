"""Timing a checkpoint's trip to disk and back."""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch


def round_trip(
    tensors: Sequence[torch.Tensor], folder: Path, heartbeat: Callable[[str], None]
) -> tuple[float, float, int]:
    """The seconds to save and to load, and the bytes. The file has no name, so none can be left."""
    heartbeat("saving")
    with tempfile.TemporaryFile(dir=folder) as file:
        began_s = time.perf_counter()
        torch.save(list(tensors), file)
        file.flush()
        os.fsync(file.fileno())
        save_s, size_bytes = time.perf_counter() - began_s, file.tell()
        if sys.platform == "linux":  # a job that has moved would not find it in the page cache
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.seek(0)
        heartbeat("loading")

        began_s = time.perf_counter()
        for tensor, saved in zip(tensors, torch.load(file, map_location="cpu"), strict=True):
            tensor.copy_(saved)
        return save_s, time.perf_counter() - began_s, size_bytes
