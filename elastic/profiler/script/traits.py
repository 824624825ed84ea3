"""What a script trains, and how, from the objects that it has made by its first step."""

import gc
import time
from collections.abc import Iterator
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from elastic.profiler.launch.messages import Facts
from elastic.profiler.recording.weights import whole_model
from elastic.profiler.script.batches import tensors_in
from elastic.profiler.worker.strategies import local
from elastic.profiler.worker.trainer import checksum_of
from elastic.profiles.measurements import Sharding

_HALVES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_MIXED_PRECISION = ("MixedPrecisionPolicy", "MixedPrecision")  # of the two FSDPs


class Traits:
    """Make it before the script runs, and call `look` after the first step."""

    def __init__(self) -> None:
        self.first_forward_at_s: float | None = None
        self.input_size: int | None = None
        """The first dimension of what the model was first given."""
        self.wrappers: list[DistributedDataParallel] = []
        self._optimizers: list[torch.optim.Optimizer] = []
        self._dtypes: set[torch.dtype] = set()
        self._is_compiled = False
        self._hook = register_module_forward_pre_hook(self._on_forward)
        real = torch.autocast.__init__

        @wraps(real)
        def noting(autocast: Any, *given: Any, **named: Any) -> None:
            real(autocast, *given, **named)
            self._dtypes.update([autocast.fast_dtype] * autocast._enabled)

        self._real_autocast, torch.autocast.__init__ = real, noting  # type: ignore[method-assign,assignment]

    def look(self) -> None:
        torch.autocast.__init__ = self._real_autocast  # type: ignore[method-assign]
        self._hook.remove()
        for thing in gc.get_objects():
            # By type alone, since lazy modules load when `isinstance` asks them for theirs.
            if issubclass(kind := type(thing), DistributedDataParallel):
                self.wrappers.append(thing)
            elif issubclass(kind, torch.optim.Optimizer) and "param_groups" in vars(thing):
                self._optimizers.append(thing)
            elif kind.__name__ in _MIXED_PRECISION:
                self._dtypes.add(getattr(thing, "param_dtype", None) or torch.float32)
            self._is_compiled |= kind.__name__ == "OptimizedModule"
        held = (
            w for one in self._optimizers for group in one.param_groups for w in group["params"]
        )
        self._weights = [weight for weight in dict.fromkeys(held) if weight.requires_grad]
        self.whole = whole_model(self._weights)

    def checksum(self) -> int | None:
        return None if self.whole.is_sharded else checksum_of(self._weights)

    def checkpoint(self) -> list[Tensor]:
        """This rank's part of the weights that train, and of the optimizers' state."""
        return [local(tensor) for tensor in (*self._weights, *self._state())]

    def facts(self, ranks: int, loader_workers: int, sequence_lengths: set[int]) -> Facts:
        whole, sharding = self.whole, None
        if whole.is_sharded:
            state_bytes = ranks * sum(local(tensor).nbytes for tensor in self._state())
            sharding = Sharding.usual(whole.gradient_bytes).model_copy(
                update={"state_bytes": 2.0 * whole.gradient_bytes + state_bytes}
            )
        seq_len = min(sequence_lengths) if len(sequence_lengths) == 1 else None
        dtypes = {*self._dtypes, max(self._weights, key=Tensor.numel).dtype}
        halves = [name for dtype, name in _HALVES.items() if dtype in dtypes]
        workload = {
            "strategy": "fsdp" if sharding else "ddp",
            "loader_workers": loader_workers,
            "seq_len": seq_len,
            "compile": self._is_compiled,
        } | ({"precision": halves[0]} if halves else {})
        return Facts(whole.parameters, whole.gradient_bytes, seq_len, None, sharding, workload)

    def _state(self) -> Iterator[Tensor]:
        for optimizer in self._optimizers:
            for state in optimizer.state.values():
                yield from tensors_in(state)

    def _on_forward(self, module: torch.nn.Module, given: tuple[Any, ...]) -> None:
        if torch.is_grad_enabled():
            self._hook.remove()  # before a compiler can see it
            self.first_forward_at_s = time.time()
            self.input_size = next((len(one) for one in tensors_in(given) if one.ndim), None)


def collectives_so_far() -> int:
    """In all of this rank's process groups."""
    groups: Any = dist.distributed_c10d._world.pg_map if dist.is_initialized() else ()
    return sum(group._get_sequence_number_for_group() for group in groups)
