"""How a recipe's model is spread over the ranks: DDP, tensor parallelism, and FSDP."""

import gc
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module, ModuleDict, ModuleList, Parameter, Sequential
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parallel import DistributedDataParallel

from elastic.profiler.recipe import Recipe
from elastic.profiler.timing.weights import local_shard
from elastic.profiles.measurements import ProfiledWorkload

SplitLayers: TypeAlias = Callable[[Module, Any], None]
"""A function that splits a model's layers over a device mesh, for tensor parallelism."""

# PyTorch has renamed these two.
ALL_GATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

_WEIGHT_SCALE = 0.02
_LISTS = (ModuleList, ModuleDict, Sequential)
_LARGEST_BLOCK = 0.25  # of the weights: a larger one is split, if it has layers of its own


def strategy_for(
    recipe: Recipe, workload: ProfiledWorkload, device: torch.device, split: SplitLayers
) -> "Ddp | TensorParallel | Fsdp":
    """Build the recipe's model on this rank, spread as the workload says."""
    if workload.strategy == "fsdp":
        return Fsdp(recipe, workload, device, split)
    if workload.tp > 1:
        return TensorParallel(recipe, workload, device, split)
    return Ddp(recipe, workload, device)


def _build(model: Module | Callable[[], Module]) -> Module:
    built = model if isinstance(model, Module) else model()
    if not isinstance(built, Module):
        raise TypeError(f"Recipe's model gave a {type(built).__name__}, not a torch.nn.Module")
    return built.train()


class Ddp:
    """Data parallelism in which every rank holds the whole model, and gradients are all-reduced."""

    def __init__(self, recipe: Recipe, workload: ProfiledWorkload, device: torch.device) -> None:
        self.model = _build(recipe.model).to(device)
        if workload.channels_last:
            self.model.to(memory_format=torch.channels_last)
        self._options: dict[str, Any] = {"find_unused_parameters": recipe.find_unused_parameters}
        self.wrapped: Any = DistributedDataParallel(self.model, **self._options)

    def set_syncing(self, is_on: bool) -> None:
        """Turn the gradients' all-reduce on or off, as `no_sync` does."""
        self.wrapped.require_backward_grad_sync = is_on

    def recover(self) -> None:
        """Wrap the model anew after an error inside a step, which leaves the reducer half way."""
        self.model.zero_grad()
        del self.wrapped
        gc.collect()  # the old reducer's hooks go with it
        self.wrapped = DistributedDataParallel(self.model, **self._options)


class TensorParallel:
    """Replicas whose layers are split over `tp` ranks each, and which all-reduce their gradients.

    DDP cannot wrap DTensors. So a hook starts each gradient's all-reduce, as soon as it is made.
    """

    def __init__(
        self, recipe: Recipe, workload: ProfiledWorkload, device: torch.device, split: SplitLayers
    ) -> None:
        self.model, mesh = _build_empty(recipe, workload.tp, device, split)
        self.wrapped = self.model
        _materialise(self.model, device)
        self._group, self._is_syncing = mesh.get_group(), True
        self._running: list[Any] = []
        for weight in self.model.parameters():
            if weight.requires_grad and mesh.size() > 1:
                weight.register_post_accumulate_grad_hook(self._all_reduce)  # type: ignore[no-untyped-call]

    def set_syncing(self, is_on: bool) -> None:
        """Turn the gradients' all-reduce on or off. The collectives within a replica stay."""
        self._is_syncing = is_on

    def _all_reduce(self, weight: Tensor) -> None:
        if not self._is_syncing or weight.grad is None:
            return
        if not self._running:
            torch.autograd.Variable._execution_engine.queue_callback(self._wait)
        gradient = local_shard(weight.grad).div_(self._group.size())
        self._running.append(dist.all_reduce(gradient, group=self._group, async_op=True))

    def _wait(self) -> None:
        while self._running:
            self._running.pop(0).wait()


class Fsdp:
    """Data parallelism with sharded weights, gradients and optimizer state, by `fully_shard`."""

    def __init__(
        self, recipe: Recipe, workload: ProfiledWorkload, device: torch.device, split: SplitLayers
    ) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # which takes a second

        model, mesh = _build_empty(recipe, workload.tp, device, split)
        self.wrapped = self.model = model
        blocks = list(_blocks(model, recipe.blocks))
        # Batch normalisation cannot mix bf16 weights with its fp32 statistics.
        in_bf16 = workload.precision == "bf16" and not any(
            getattr(module, "running_mean", None) is not None for module in model.modules()
        )
        self.gathered_bytes = _gathered_bytes(model, in_bf16)
        # Blocks are gathered for each direction, and the root once. Each gather, and the gradients'
        # reduce-scatter, is half an all-reduce.
        regathered_bytes = sum(_gathered_bytes(block, in_bf16) for block in blocks)
        gradient_bytes = sum(
            w.numel() * w.element_size() for w in model.parameters() if w.requires_grad
        )
        self.traffic_bytes = (self.gathered_bytes + regathered_bytes + gradient_bytes) / 2
        policy = MixedPrecisionPolicy(*(torch.bfloat16, torch.float32) if in_bf16 else ())
        self._all_gather, self._reduce_scatter = _AllGather(), _ReduceScatter()
        for unit in (*blocks, model):
            sharded: Any = fully_shard(unit, mesh=mesh, mp_policy=policy)
            sharded.set_custom_all_gather(self._all_gather)
            sharded.set_custom_reduce_scatter(self._reduce_scatter)
        if any(weight.is_meta for weight in model.parameters()):
            _materialise(model, device)

    def set_syncing(self, is_on: bool) -> None:
        """Turn both collectives on or off. FSDP's own switch would skip only the reduce-scatter."""
        self._all_gather.is_on = self._reduce_scatter.is_on = is_on


class _Collective:
    """One of FSDP's collectives. Turned off, it makes a local copy of the same shape instead."""

    is_on = True

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _AllGather(_Collective):
    """Gathers a block's weights."""

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        if self.is_on:
            return ALL_GATHER(output_tensor, input_tensor, **options)
        output_tensor.view(-1, input_tensor.numel()).copy_(input_tensor.clone())
        return None


class _ReduceScatter(_Collective):
    """Averages a block's gradients, and leaves each rank its shard."""

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        if self.is_on:
            return REDUCE_SCATTER(output_tensor, input_tensor, **options)
        output_tensor.copy_(input_tensor[: output_tensor.numel()])
        return None


def _build_empty(
    recipe: Recipe, tp: int, device: torch.device, split: SplitLayers
) -> tuple[Module, Any]:
    """The model with no storage yet, split `tp` ways; and the mesh of its data parallelism."""
    with register_module_parameter_registration_hook(_without_storage):  # type: ignore[arg-type]
        model = _build(recipe.model)
    ranks = dist.get_world_size()
    if tp == 1:
        return model, dist.init_device_mesh(device.type, (ranks,))  # type: ignore[attr-defined]
    mesh = dist.init_device_mesh(device.type, (ranks // tp, tp), mesh_dim_names=("dp", "tp"))  # type: ignore[attr-defined]
    with _keeping_ties(model):
        split(model, mesh["tp"])
    return model, mesh["dp"]


@contextmanager
def _keeping_ties(model: Module) -> Iterator[None]:
    """Afterwards, tie again any weights that were tied and have been replaced one by one."""
    names_by_weight = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        names_by_weight[id(weight)].append(name)
    yield
    for first, *others in names_by_weight.values():
        for owner, _, name in (other.rpartition(".") for other in others):
            setattr(model.get_submodule(owner), name, model.get_parameter(first))


def _without_storage(module: Module, name: str, weight: Parameter) -> Parameter:
    """Move a new weight to `meta`. Building the whole model there would lose buffers' values."""
    return weight if weight.is_meta else Parameter(weight.to("meta"), weight.requires_grad)


def _materialise(model: Module, device: torch.device) -> None:
    """Give the weights storage and ordinary random values. Speed does not depend on which."""
    buffers = dict(model.named_buffers())
    with _keeping_ties(model):
        model.to_empty(device=device)
    for name, values in buffers.items():
        known = torch.zeros_like(values, device=device) if values.is_meta else values
        model.get_buffer(name).copy_(known)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            local_shard(weight).normal_(std=_WEIGHT_SCALE)
        else:
            local_shard(weight).fill_(1.0 if name.endswith("weight") else 0.0)


def _blocks(model: Module, kinds: tuple[type, ...] | None) -> Iterator[Module]:
    """The modules that FSDP gathers one at a time. One with a tied weight stays with the root."""
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    total = _size(model)

    def is_block(module: Module, parent: Module) -> bool:
        if kinds is not None:
            return isinstance(module, kinds)
        if not isinstance(parent, ModuleList | Sequential) or isinstance(module, _LISTS):
            return False
        is_stack = any(isinstance(part, _LISTS) for part in module.modules())
        return not (is_stack and _size(module) > _LARGEST_BLOCK * total)

    def within(parent: Module) -> Iterator[Module]:
        for child in parent.children():
            yield from [child] if is_block(child, parent) else within(child)

    for block in within(model):
        own = Counter(id(weight) for _, weight in block.named_parameters(remove_duplicate=False))
        if own and all(uses[weight] == count for weight, count in own.items()):
            yield block


def _size(module: Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _gathered_bytes(module: Module, in_bf16: bool) -> int:
    return sum(w.numel() * (2 if in_bf16 else w.element_size()) for w in module.parameters())
