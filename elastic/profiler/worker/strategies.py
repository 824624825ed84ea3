"""All that differs between DDP and FSDP."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module, ModuleDict, ModuleList, Parameter, Sequential
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parallel import DistributedDataParallel

from elastic.profiler.recipe import Recipe
from elastic.profiles.measurements import ProfiledWorkload

_WEIGHT_SCALE = 0.02
_LISTS = (ModuleList, ModuleDict, Sequential)
_LARGEST_BLOCK = 0.25  # of the weights: a larger one is split, if it has layers of its own


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a tensor, which under DDP is all of it."""
    shard: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return shard.detach()


def _built(model: Module | Callable[[], Module]) -> Module:
    built = model if isinstance(model, Module) else model()
    if not isinstance(built, Module):
        raise TypeError(f"Recipe's model gave a {type(built).__name__}, not a torch.nn.Module")
    return built.train()


class Ddp:
    """Every rank holds the whole model, and gradients are all-reduced."""

    traffic_bytes = None

    def __init__(self, recipe: Recipe, workload: ProfiledWorkload, device: torch.device) -> None:
        self.model = _built(recipe.model).to(device)
        if workload.channels_last:
            self.model.to(memory_format=torch.channels_last)
        self._finds_unused = recipe.find_unused_parameters
        self.wrapped = self._wrap()

    def agree(self) -> None:
        """Steps without communication let the ranks drift apart."""
        for weight in self.model.parameters():
            dist.broadcast(weight.detach(), src=0)

    def without_communication(self) -> AbstractContextManager[None]:
        context: AbstractContextManager[None] = self.wrapped.no_sync()
        return context

    def recover(self) -> None:
        """Start anew after an error inside a step, which leaves the reducer half way."""
        self.model.zero_grad()
        del self.wrapped
        gc.collect()  # the old reducer's hooks go with it
        self.wrapped = self._wrap()

    def _wrap(self) -> Any:
        return DistributedDataParallel(self.model, find_unused_parameters=self._finds_unused)


class Fsdp:
    """Weights, gradients and optimizer state are sharded, and each block is gathered for use."""

    def __init__(self, recipe: Recipe, workload: ProfiledWorkload, device: torch.device) -> None:
        from torch.distributed.device_mesh import init_device_mesh  # a second that DDP is spared
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        with register_module_parameter_registration_hook(_without_storage):  # type: ignore[arg-type]
            self.wrapped = self.model = model = _built(recipe.model)
        blocks = list(_blocks(model, recipe.blocks))
        # Batch normalisation cannot mix bf16 weights with its fp32 statistics.
        halves = workload.precision == "bf16" and not any(
            getattr(module, "running_mean", None) is not None for module in model.modules()
        )
        self.traffic_bytes = _traffic_bytes(model, blocks, halves)
        policy = MixedPrecisionPolicy(*(torch.bfloat16, torch.float32) if halves else ())
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        self._collectives = _AllGather(), _ReduceScatter()
        for unit in (*blocks, model):
            sharded: Any = fully_shard(unit, mesh=mesh, mp_policy=policy)
            sharded.set_custom_all_gather(self._collectives[0])
            sharded.set_custom_reduce_scatter(self._collectives[1])
        if any(weight.is_meta for weight in model.parameters()):
            _materialise(model, device)

    def agree(self) -> None:
        """Each weight has one owner, so there is nothing to agree on."""

    @contextmanager
    def without_communication(self) -> Iterator[None]:
        """FSDP's own switch skips only the reduce-scatter, and then holds whole gradients."""
        for collective in self._collectives:
            collective.is_skipped = True
        try:
            yield
        finally:
            for collective in self._collectives:
                collective.is_skipped = False


class _Collective:
    """FSDP's usual one, or else a local copy of the same shape."""

    is_skipped = False

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _AllGather(_Collective):
    _run = staticmethod(getattr(dist, "all_gather_single", dist.all_gather_into_tensor))

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **how: Any) -> Any:
        if not self.is_skipped:
            return self._run(output_tensor, input_tensor, **how)
        output_tensor.view(-1, input_tensor.numel()).copy_(input_tensor.clone())
        return None


class _ReduceScatter(_Collective):
    _run = staticmethod(getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor))

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **how: Any) -> Any:
        if not self.is_skipped:
            return self._run(output_tensor, input_tensor, **how)
        output_tensor.copy_(input_tensor[: output_tensor.numel()])
        return None


def _without_storage(module: Module, name: str, weight: Parameter) -> Parameter:
    """Buffers keep their values, as they would not if the whole model were built on `meta`."""
    return weight if weight.is_meta else Parameter(weight.to("meta"), weight.requires_grad)


def _materialise(model: Module, device: torch.device) -> None:
    """Any ordinary values do, since speed does not depend on them."""
    buffers = dict(model.named_buffers())
    model.to_empty(device=device)
    for name, values in buffers.items():
        model.get_buffer(name).copy_(
            torch.zeros_like(values, device=device) if values.is_meta else values
        )
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            local(weight).normal_(std=_WEIGHT_SCALE)
        else:
            local(weight).fill_(name.endswith("weight"))


def _blocks(model: Module, kinds: tuple[type, ...] | None) -> Iterator[Module]:
    """Those whose weights are all their own: a tied weight must stay with the root."""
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


def _traffic_bytes(model: Module, blocks: Sequence[Module], halves: bool) -> float:
    """Blocks are gathered for each direction, and the root once. Each is half an all-reduce."""
    weights = [*model.parameters(), *(weight for block in blocks for weight in block.parameters())]
    gathered = sum(weight.numel() * (2 if halves else weight.element_size()) for weight in weights)
    return (gathered + sum(w.nbytes for w in model.parameters() if w.requires_grad)) / 2
