"""Looking at every operator of one step, to count its model FLOPs and to list its collectives."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode_stack,
    _pop_mode,
    _push_mode,
)
from torch.utils.flop_counter import flop_registry

from elastic.profiler.timing.collectives import read_any_call
from elastic.profiles.collectives import CollectiveKind

_aten = torch.ops.aten
# PyTorch's counter lacks the CPU's attention, whose arguments begin as the GPU's do.
_FORMULAS: dict[Any, Callable[..., int]] = flop_registry | {
    _aten._scaled_dot_product_flash_attention_for_cpu: flop_registry[
        _aten._scaled_dot_product_flash_attention
    ],
    _aten._scaled_dot_product_flash_attention_for_cpu_backward: flop_registry[
        _aten._scaled_dot_product_flash_attention_backward
    ],
}
# Of the five products in a fused attention's backward pass, one only repeats the forward pass.
_ATTENTION_BACKWARD_SHARE = 4 / 5


class SeenCollective(NamedTuple):
    """A collective that a surveyed step ran."""

    kind: CollectiveKind
    size_bytes: int
    ranks: tuple[int, ...]
    is_of_activations: bool
    """Whether it was of a matrix, during a forward pass."""


class StepSurvey(TorchDispatchMode):
    """While `watching`, counts FLOPs by `FlopCounterMode`'s formulas, and notes collectives.

    It slows the step, and a compiled model cannot run under it. Unlike `FlopCounterMode`, it leaves
    out what checkpointing computes again, and counts only this rank's part of a DTensor's work.
    """

    supports_higher_order_operators = True

    def __init__(self, is_in_forward: Callable[[], bool]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.flops = 0.0
        self.collectives: list[SeenCollective] = []
        self._is_in_forward = is_in_forward

    @contextmanager
    def watching(self) -> Iterator[Self]:
        """Enter this mode beneath the script's own, which it may enter or leave meanwhile."""
        _set_modes([self, *_get_current_dispatch_mode_stack()])
        try:
            yield self
        finally:
            _set_modes([mode for mode in _get_current_dispatch_mode_stack() if mode is not self])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented  # which brings the operator back here, on the local tensors
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        packet = getattr(func, "overloadpacket", func)
        if call := read_any_call(func, args, kwargs, result):
            is_of_activations = self._is_in_forward() and any(one.ndim > 1 for one in call.inputs)
            seen = SeenCollective(call.kind, call.size_bytes, call.ranks, is_of_activations)
            self.collectives.append(seen)
        elif packet in _FORMULAS and _is_model_work(args):
            flops, name = _FORMULAS[packet](*args, **kwargs, out_val=result), str(packet)
            is_fused_backward = "attention" in name and "backward" in name
            self.flops += flops * (_ATTENTION_BACKWARD_SHARE if is_fused_backward else 1)
        return result


def _set_modes(modes: Sequence[TorchDispatchMode]) -> None:
    for _ in _get_current_dispatch_mode_stack():
        _pop_mode()
    for mode in modes:
        _push_mode(mode)


def _is_model_work(args: Any) -> bool:
    """Whether an operator is neither a recomputation, nor a trial on tensors with no values."""
    is_in_backward = torch._C._current_graph_task_id() != -1
    is_trial = any(isinstance(one, FakeTensor) for one in args)
    return not (is_trial or (is_in_backward and torch.is_grad_enabled()))
