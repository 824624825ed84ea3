"""Timing a checkpoint's trip to disk and back."""

import io
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

import torch


def round_trip(
    tensors: Sequence[torch.Tensor], folder: Path, heartbeat: Callable[[str], None]
) -> tuple[float, float, int]:
    """The seconds to save and to load, and the bytes. The file has no name, so none can be left.

    A tensor goes at a time, so that a model that fills the memory can still be timed.
    """
    with tempfile.TemporaryFile(dir=folder) as file:
        began_s, edges = time.perf_counter(), [0]
        for tensor in tensors:
            heartbeat("saving")
            torch.save(tensor.to("cpu", copy=True), file)  # a view would bring all its storage
            edges.append(file.tell())
        file.flush()
        os.fsync(file.fileno())
        save_s = time.perf_counter() - began_s
        if sys.platform == "linux":  # a job that has moved would not find it in the page cache
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.seek(0)

        began_s = time.perf_counter()
        for tensor, (start, end) in zip(tensors, pairwise(edges), strict=True):
            heartbeat("loading")
            tensor.copy_(torch.load(io.BytesIO(file.read(end - start))))
        return save_s, time.perf_counter() - began_s, edges[-1]
