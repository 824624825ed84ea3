"""Training a recipe on one rank: its batches, its passes and its optimizer."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from elastic.profiler.launch.messages import ModelFacts
from elastic.profiler.recipe import BatchSource, Recipe
from elastic.profiler.timing.weights import checksum, local_shard
from elastic.profiler.worker.strategies import Ddp, Fsdp, SplitLayers, strategy_for
from elastic.profiles.measurements import ProfiledWorkload, Sharding

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Small, so that no architecture diverges: NaNs and denormals change the speed of arithmetic.
_LEARNING_RATE = 1e-3
_END = object()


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
    """One rank's model and optimizer. Call `begin_point` before the first pass."""

    def __init__(
        self, recipe: Recipe, workload: ProfiledWorkload, device: torch.device, split: SplitLayers
    ) -> None:
        self._recipe, self._workload, self._device = recipe, workload, device
        self.strategy = strategy_for(recipe, workload, device, split)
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
        self._model.zero_grad()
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

    def run_pass(self, batch: Any) -> None:
        """One forward and backward pass over the batch, which adds to the gradients."""
        precision = _AUTOCAST.get(self._workload.precision)
        with torch.autocast(self._device.type, precision, enabled=precision is not None):
            loss = self._recipe.loss(self._forward, batch)
        if not isinstance(loss, Tensor):
            raise TypeError(f"Recipe's loss gave a {type(loss).__name__}, not a tensor")
        self._scaler.scale(loss).backward()  # type: ignore[no-untyped-call]

    def update(self) -> None:
        """Take a step of the optimizer, and clear the gradients."""
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()

    @property
    def own_gradient_bytes(self) -> int:
        """The size of this rank's part of the gradients."""
        return _bytes_of(list(map(local_shard, self._trainable)))

    def checksum(self) -> int | None:
        """A checksum of the trainable weights, or None if the ranks hold different parts."""
        return checksum(self._trainable) if isinstance(self.strategy, Ddp) else None

    def model_facts(self) -> ModelFacts:
        """The model's size and sharding. Ask after a step, so that the optimizer has its state."""
        gradient_bytes, sharding = _bytes_of(self._trainable), None
        if isinstance(self.strategy, Fsdp):
            sharding = Sharding(
                traffic_bytes=self.strategy.traffic_bytes,
                state_bytes=gradient_bytes + _bytes_of(self._state()),
                gathered_bytes=self.strategy.gathered_bytes,
            )
        return ModelFacts(
            parameters=sum(weight.numel() for weight in self._model.parameters()),
            trainable_parameters=sum(weight.numel() for weight in self._trainable),
            gradient_bytes=gradient_bytes,
            sharding=sharding,
            tokens_per_sample=self._recipe.tokens_per_sample,
            epoch_samples=self._recipe.epoch_samples,
        )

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


def map_tensors(batch: Any, change: Callable[[Tensor], Any]) -> Any:
    """A copy of the batch with `change` applied to each tensor. Containers keep their types."""
    if isinstance(batch, Tensor):
        return change(batch)
    if isinstance(batch, list | tuple):
        parts = [map_tensors(part, change) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    if isinstance(batch, Mapping):
        changed = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, part in batch.items():
            changed[key] = map_tensors(part, change)
        return changed
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        clone = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(clone, field.name, map_tensors(getattr(batch, field.name), change))
        return clone
    return batch
