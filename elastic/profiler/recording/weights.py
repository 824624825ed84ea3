"""The whole model, from the part of it that one rank's optimizer holds."""

import gc
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class WholeModel(NamedTuple):
    parameters: int
    gradient_bytes: int
    is_sharded: bool
    device: torch.device
    """Where it computes, though FSDP may keep the weights on the CPU."""


def whole_model(weights: Sequence[Any]) -> WholeModel:
    """No other rank is asked."""
    is_flat = [getattr(weight, "_fsdp_flattened", False) for weight in weights]
    # FSDP2's weights are DTensors, which know their whole size.
    meshes = [weight.device_mesh for weight in weights if hasattr(weight, "device_mesh")]
    sizes = [
        (w.numel(), w.element_size()) for w, flat in zip(weights, is_flat, strict=True) if not flat
    ]
    device, is_sharded = weights[0].device, bool(meshes)
    if meshes and meshes[0].device_type == "cuda" != device.type:
        device = torch.device("cuda", torch.cuda.current_device())
    held = {id(weight) for weight in weights}
    for handle in _fsdp1_handles() if any(is_flat) else ():
        if own := _fsdp1_sizes(handle.flat_param, held):
            sizes += own
            # On one rank FSDP1 calls itself NO_SHARD, whatever was asked for.
            is_sharded |= handle.uses_sharded_strategy or handle.world_size == 1
            device = handle.device
    return WholeModel(
        parameters=sum(count for count, _ in sizes),
        gradient_bytes=sum(count * each_bytes for count, each_bytes in sizes),
        is_sharded=is_sharded,
        device=device,
    )


def _fsdp1_handles() -> list[Any]:
    """FSDP1's weights are plain slices of a shard, with no way back to what they were cut from."""
    from torch.distributed.fsdp._flat_param import FlatParamHandle

    return [thing for thing in gc.get_objects() if type(thing) is FlatParamHandle]


def _fsdp1_sizes(flat: Any, held: set[int]) -> list[tuple[int, int]]:
    """Of those weights in one flat parameter that are held. With `use_orig_params`, each may be."""
    originals: Sequence[Tensor] = flat._params or [flat] * len(flat._numels)
    return [
        (count, flat.element_size())
        for weight, count in zip(originals, flat._numels, strict=True)
        if id(weight) in held
    ]
