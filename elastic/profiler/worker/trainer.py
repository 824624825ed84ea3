"""One rank's model, and a step of forward, backward and optimizer."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from elastic.profiler.launch.messages import Facts
from elastic.profiler.recipe import Recipe
from elastic.profiler.worker.strategies import Ddp, Fsdp, local
from elastic.profiles.measurements import ProfiledWorkload, Sharding

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Small, so that no architecture diverges: NaNs and denormals change the speed of arithmetic.
_LEARNING_RATE = 1e-3


class Trainer:
    def __init__(self, recipe: Recipe, workload: ProfiledWorkload, device: torch.device) -> None:
        self.recipe = recipe
        self._workload = workload
        self._device = device
        self._strategy = (Fsdp if workload.strategy == "fsdp" else Ddp)(recipe, workload, device)
        self._model = self._strategy.model
        self._trainable = [weight for weight in self._model.parameters() if weight.requires_grad]
        self._forward: Any = None
        self._new_optimizer()

    def begin_point(self, *, compiled: bool) -> None:
        self._strategy.agree()
        self._new_optimizer()
        self._forward = self._strategy.wrapped
        if compiled:
            # After a few shapes the compiler would silently fall back to eager mode.
            torch.compiler.reset()
            self._forward = torch.compile(self._forward, dynamic=False)

    def recover(self) -> None:
        """After a trial ran out of memory, which only DDP on one rank can come back from."""
        assert isinstance(self._strategy, Ddp)
        self._forward = None
        self._strategy.recover()

    def step(self, batch: Any, *, sync: bool = True) -> None:
        precision = _AUTOCAST.get(self._workload.precision)
        self._optimizer.zero_grad()
        with nullcontext() if sync else self._strategy.without_communication():
            with torch.autocast(self._device.type, precision, enabled=precision is not None):
                loss = self.recipe.loss(self._forward, batch)
            if not isinstance(loss, Tensor):
                raise TypeError(f"Recipe's loss gave a {type(loss).__name__}, not a tensor")
            self._scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
        self._scaler.step(self._optimizer)
        self._scaler.update()

    def checksum(self) -> int | None:
        return None if isinstance(self._strategy, Fsdp) else checksum_of(self._trainable)

    def facts(self) -> Facts:
        """Ask after a step, so that the optimizer has its state."""
        gradient_bytes = _bytes_of(self._trainable)
        sharding = None
        if traffic_bytes := self._strategy.traffic_bytes:
            state_bytes = gradient_bytes + _bytes_of(self._state())
            sharding = Sharding(traffic_bytes=traffic_bytes, state_bytes=state_bytes)
        return Facts(
            parameters=sum(weight.numel() for weight in self._trainable),
            gradient_bytes=gradient_bytes,
            tokens_per_sample=self.recipe.tokens_per_sample,
            epoch_samples=self.recipe.epoch_samples,
            sharding=sharding,
        )

    def checkpoint(self) -> list[Tensor]:
        """This rank's part of what a restart must carry over."""
        return [local(tensor) for tensor in self._state()]

    def _state(self) -> list[Tensor]:
        held = (value for state in self._optimizer.state.values() for value in state.values())
        tensors = (*self._model.parameters(), *self._model.buffers(), *held)
        return [tensor for tensor in tensors if isinstance(tensor, Tensor)]

    def _new_optimizer(self) -> None:
        if self.recipe.optimizer:
            self._optimizer = self.recipe.optimizer(self._model)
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


def checksum_of(weights: Iterable[Tensor]) -> int:
    """A sum over their bits, equal on ranks whose weights are equal."""
    return sum(int(weight.detach().float().view(torch.int32).sum()) for weight in weights)


def _bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
