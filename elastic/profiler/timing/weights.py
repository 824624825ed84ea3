"""A model's weights as one rank holds them: their shards, a checksum, and a checkpoint."""

import io
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's shard of a tensor, which under DDP is all of it."""
    shard: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return shard.detach()


def checksum(weights: Iterable[Tensor]) -> int:
    """A sum over the weights' bits, which is equal on ranks whose weights are equal."""
    return sum(int(weight.detach().float().view(torch.int32).sum()) for weight in weights)


def time_checkpoint(
    tensors: Sequence[Tensor], folder: Path, heartbeat: Callable[[str], None]
) -> tuple[float, float, int]:
    """Save the tensors and load them again. Returns the seconds for each, and the bytes.

    They go one at a time, so that a model that fills the memory can still be timed. The file has
    no name, so none can be left behind.
    """
    with tempfile.TemporaryFile(dir=folder) as file:
        began_s, offsets = time.perf_counter(), [0]
        for tensor in tensors:
            heartbeat("saving")
            torch.save(tensor.to("cpu", copy=True), file)  # a view would bring all its storage
            offsets.append(file.tell())
        file.flush()
        os.fsync(file.fileno())
        save_s = time.perf_counter() - began_s
        if sys.platform == "linux":  # a job that has moved would not find it in the page cache
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.seek(0)

        began_s = time.perf_counter()
        for tensor, (start, end) in zip(tensors, pairwise(offsets), strict=True):
            heartbeat("loading")
            tensor.copy_(torch.load(io.BytesIO(file.read(end - start))))
        return save_s, time.perf_counter() - began_s, offsets[-1]
