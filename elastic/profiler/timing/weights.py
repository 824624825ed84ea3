"""A model's weights as one rank holds them: their whole size, a checksum, and a checkpoint."""

import gc
import io
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor


def trainable_weights(optimizers: Iterable[Any]) -> list[Tensor]:
    """The weights that these optimizers hold and that need a gradient, each listed once."""
    held = (w for one in optimizers for group in one.param_groups for w in group["params"])
    return [weight for weight in dict.fromkeys(held) if weight.requires_grad]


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


class ModelSize(NamedTuple):
    """The size of a whole model's trainable weights, over all of their shards."""

    parameters: int
    gradient_bytes: int
    is_sharded: bool
    device: torch.device
    """Where the model computes, though FSDP may keep the weights on the CPU."""


def model_size(weights: Sequence[Any]) -> ModelSize:
    """Work out the whole model's size from one rank's weights, without asking another rank."""
    unflattened = [weight for weight in weights if not getattr(weight, "_fsdp_flattened", False)]
    sizes = [(weight.numel(), weight.element_size()) for weight in unflattened]
    # FSDP2's weights are DTensors, which know their whole size.
    meshes = [weight.device_mesh for weight in weights if hasattr(weight, "device_mesh")]
    device, is_sharded = weights[0].device, bool(meshes)
    if meshes and meshes[0].device_type == "cuda" and device.type != "cuda":
        device = torch.device("cuda", torch.cuda.current_device())
    held = {id(weight) for weight in weights}
    for handle in _fsdp1_handles() if len(unflattened) < len(weights) else ():
        if own := _fsdp1_sizes(handle.flat_param, held):
            sizes += own
            # On one rank FSDP1 calls itself NO_SHARD, whatever was asked for.
            is_sharded |= handle.uses_sharded_strategy or handle.world_size == 1
            device = handle.device
    gradient_bytes = sum(count * element_bytes for count, element_bytes in sizes)
    return ModelSize(sum(count for count, _ in sizes), gradient_bytes, is_sharded, device)


def _fsdp1_handles() -> list[Any]:
    """FSDP1's weights are plain slices of a shard, with no way back to what they were cut from."""
    from torch.distributed.fsdp._flat_param import FlatParamHandle

    return [thing for thing in gc.get_objects() if type(thing) is FlatParamHandle]


def _fsdp1_sizes(flat: Any, held: set[int]) -> list[tuple[int, int]]:
    """The length and element size of each weight in a flat parameter whose id is in `held`."""
    originals: Sequence[Tensor] = flat._params or [flat] * len(flat._numels)
    return [
        (count, flat.element_size())
        for weight, count in zip(originals, flat._numels, strict=True)
        if id(weight) in held
    ]
