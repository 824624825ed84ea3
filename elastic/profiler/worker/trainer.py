"""Training a recipe on one rank: its batches, its step, and what differs between DDP and FSDP."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module, ModuleDict, ModuleList, Parameter, Sequential
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parallel import DistributedDataParallel

from elastic.profiler.launch.messages import ModelFacts
from elastic.profiler.recipe import BatchSource, Recipe
from elastic.profiler.timing.batches import map_tensors
from elastic.profiler.timing.weights import checksum, local_shard
from elastic.profiles.measurements import ProfiledWorkload, Sharding

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Small, so that no architecture diverges: NaNs and denormals change the speed of arithmetic.
_LEARNING_RATE = 1e-3
_END = object()
_WEIGHT_SCALE = 0.02
_LISTS = (ModuleList, ModuleDict, Sequential)
_LARGEST_BLOCK = 0.25  # of the weights: a larger one is split, if it has layers of its own


class BatchStream:
    """An endless stream of one point's batches. When the source runs out, it is called again."""

    def __init__(
        self, source: BatchSource, local_batch: int, move: Callable[[Tensor], Tensor]
    ) -> None:
        self.dimensions: set[int] = set()
        """The sizes of all dimensions of the tensors in the source's first batch."""
        self._source, self._local_batch, self._move = source, local_batch, move
        self._batches: Iterator[Any] = iter(())

    def take(self) -> Any:
        """The next batch, with its tensors moved to the device."""
        return map_tensors(self.load(), self._move)

    def load(self) -> Any:
        """The next batch, as the source gives it."""
        batch = next(self._batches, _END)
        if batch is _END:
            self._batches = iter(self._source(self._local_batch))
            batch = next(self._batches, _END)
            if batch is _END:
                raise ValueError(f"Recipe's batches gave none of size {self._local_batch}")
            map_tensors(batch, lambda tensor: self.dimensions.update(tensor.shape))
        return batch


class Trainer:
    """One rank's model and optimizer. Call `begin_point` before the first `step`."""

    def __init__(self, recipe: Recipe, workload: ProfiledWorkload, device: torch.device) -> None:
        self._recipe, self._workload, self._device = recipe, workload, device
        self.strategy = (Fsdp if workload.strategy == "fsdp" else Ddp)(recipe, workload, device)
        self.is_compiled = False
        self._model = self.strategy.model
        self._trainable = [weight for weight in self._model.parameters() if weight.requires_grad]
        self._forward: Any = None
        self._new_optimizer()

    def stream(self, source: BatchSource, local_batch: int) -> BatchStream:
        """Batches of this size from `source`, on the model's device and in its memory layout."""

        def move(tensor: Tensor) -> Tensor:
            is_image = self._workload.channels_last and tensor.ndim == 4
            layout = torch.channels_last if is_image else torch.preserve_format
            return tensor.to(self._device, non_blocking=True, memory_format=layout)

        return BatchStream(source, local_batch, move)

    def begin_point(self, *, compiled: bool) -> None:
        """Start afresh, with equal weights on all ranks, a new optimizer and communication on."""
        self.strategy.set_syncing(True)
        if isinstance(self.strategy, Ddp):
            for weight in self._model.parameters():  # steps without communication let them drift
                dist.broadcast(weight.detach(), src=0)
        self._new_optimizer()
        self._forward, self.is_compiled = self.strategy.wrapped, compiled
        if compiled:
            # After a few shapes the compiler would silently fall back to eager mode.
            torch.compiler.reset()
            self._forward = torch.compile(self._forward, dynamic=False)

    def recover(self) -> None:
        """Make ready again after running out of memory, which only DDP on one rank can do."""
        assert isinstance(self.strategy, Ddp)
        self._forward = None
        self.strategy.recover()

    def step(self, batch: Any) -> None:
        """One forward and backward pass over the batch, and a step of the optimizer."""
        precision = _AUTOCAST.get(self._workload.precision)
        self._optimizer.zero_grad()
        with torch.autocast(self._device.type, precision, enabled=precision is not None):
            loss = self._recipe.loss(self._forward, batch)
        if not isinstance(loss, Tensor):
            raise TypeError(f"Recipe's loss gave a {type(loss).__name__}, not a tensor")
        self._scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
        self._scaler.step(self._optimizer)
        self._scaler.update()

    def checksum(self) -> int | None:
        """A checksum of the trainable weights, or None if they are sharded."""
        return None if isinstance(self.strategy, Fsdp) else checksum(self._trainable)

    def model_facts(self) -> ModelFacts:
        """The model's size and sharding. Ask after a step, so that the optimizer has its state."""
        parameters = sum(weight.numel() for weight in self._trainable)
        gradient_bytes, sharding = _bytes_of(self._trainable), None
        if isinstance(self.strategy, Fsdp):
            state_bytes = gradient_bytes + _bytes_of(self._state())
            sharding = Sharding(traffic_bytes=self.strategy.traffic_bytes, state_bytes=state_bytes)
        tokens, epoch_samples = self._recipe.tokens_per_sample, self._recipe.epoch_samples
        return ModelFacts(parameters, gradient_bytes, tokens, epoch_samples, sharding)

    def checkpoint(self) -> list[Tensor]:
        """This rank's part of what a restart must carry over."""
        return [local_shard(tensor) for tensor in self._state()]

    def _state(self) -> list[Tensor]:
        held = (value for state in self._optimizer.state.values() for value in state.values())
        tensors = (*self._model.parameters(), *self._model.buffers(), *held)
        return [tensor for tensor in tensors if isinstance(tensor, Tensor)]

    def _new_optimizer(self) -> None:
        if self._recipe.optimizer:
            self._optimizer = self._recipe.optimizer(self._model)
            held = {id(w) for group in self._optimizer.param_groups for w in group["params"]}
            if held.isdisjoint(map(id, self._trainable)):
                raise ValueError(
                    "Recipe's optimizer holds none of the model's parameters. Build it inside the "
                    "function, from the model that the function is given"
                )
        else:
            self._optimizer = torch.optim.SGD(self._trainable, lr=_LEARNING_RATE, momentum=0.9)
        # From the default scale, the first steps overflow and skip the optimizer.
        self._scaler = torch.amp.GradScaler(
            self._device.type, init_scale=256.0, enabled=self._workload.precision == "fp16"
        )


def _bytes_of(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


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


class Fsdp:
    """Data parallelism with sharded weights, gradients and optimizer state, by `fully_shard`."""

    def __init__(self, recipe: Recipe, workload: ProfiledWorkload, device: torch.device) -> None:
        from torch.distributed.device_mesh import init_device_mesh  # a second that DDP is spared
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        with register_module_parameter_registration_hook(_without_storage):  # type: ignore[arg-type]
            self.wrapped = self.model = model = _build(recipe.model)
        blocks = list(_blocks(model, recipe.blocks))
        # Batch normalisation cannot mix bf16 weights with its fp32 statistics.
        in_bf16 = workload.precision == "bf16" and not any(
            getattr(module, "running_mean", None) is not None for module in model.modules()
        )
        self.traffic_bytes = _traffic_bytes(model, blocks, in_bf16)
        policy = MixedPrecisionPolicy(*(torch.bfloat16, torch.float32) if in_bf16 else ())
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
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

    _run = staticmethod(getattr(dist, "all_gather_single", dist.all_gather_into_tensor))

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        if self.is_on:
            return self._run(output_tensor, input_tensor, **options)
        output_tensor.view(-1, input_tensor.numel()).copy_(input_tensor.clone())
        return None


class _ReduceScatter(_Collective):
    """Averages a block's gradients, and leaves each rank its shard."""

    _run = staticmethod(getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor))

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        if self.is_on:
            return self._run(output_tensor, input_tensor, **options)
        output_tensor.copy_(input_tensor[: output_tensor.numel()])
        return None


def _without_storage(module: Module, name: str, weight: Parameter) -> Parameter:
    """Move a new weight to `meta`. Building the whole model there would lose buffers' values."""
    return weight if weight.is_meta else Parameter(weight.to("meta"), weight.requires_grad)


def _materialise(model: Module, device: torch.device) -> None:
    """Give the weights storage and ordinary random values. Speed does not depend on which."""
    buffers = dict(model.named_buffers())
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


def _traffic_bytes(model: Module, blocks: Sequence[Module], in_bf16: bool) -> float:
    """The size of an all-reduce that moves as much as one pass under FSDP does.

    Blocks are gathered for each direction, and the root once. Each gather, and the gradients'
    reduce-scatter, is half an all-reduce.
    """
    weights = [*model.parameters(), *(weight for block in blocks for weight in block.parameters())]
    gathered = sum(weight.numel() * (2 if in_bf16 else weight.element_size()) for weight in weights)
    return (gathered + sum(w.nbytes for w in model.parameters() if w.requires_grad)) / 2
