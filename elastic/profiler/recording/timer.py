"""Timing a user's steps without ever waiting for the device."""

import time
from itertools import pairwise
from typing import Any

import torch

from elastic.errors import InputError
from elastic.profiler.steady import LEAST_SAMPLES

_WARM_UP_STEPS = 10
_MOST_BATCHES_A_STEP = 4096


class StepTimer:
    """A mark after each batch. On a GPU it is an event, read only once the device has passed it."""

    def __init__(self, weight: torch.Tensor, timed_steps: int) -> None:
        if weight.device.type not in ("cuda", "cpu"):
            raise InputError(f"only CUDA and CPU devices can be timed, not {weight.device.type}.")
        self._device = weight.device
        self._steps_left = _WARM_UP_STEPS + timed_steps
        self._marks = [self._mark()]
        self._ends_a_step: list[bool] = []
        self._batches_since_step = self._passes = 0
        self._hook = weight.register_hook(self._count_pass)  # type: ignore[no-untyped-call]

    def step(self, has_stepped: bool) -> bool:
        """Whether the timings are now all in."""
        if not self._steps_left:
            return self._device.type == "cpu" or bool(self._marks[-1].query())
        self._marks.append(self._mark())
        self._ends_a_step.append(has_stepped)
        self._batches_since_step += 1
        if has_stepped:
            self._steps_left, self._batches_since_step = self._steps_left - 1, 0
        if len(self._ends_a_step) == LEAST_SAMPLES:
            self.detach()
            if self._passes >= 2 * LEAST_SAMPLES:
                raise InputError(
                    "there are several backward passes to each call of step(). Call it after every "
                    "batch, also those whose gradients are only accumulated."
                )
        if self._batches_since_step > _MOST_BATCHES_A_STEP:
            raise InputError("the optimizer that it was given never takes a step.")
        return False

    def times_s(self) -> tuple[list[float], list[float]]:
        """Of the batches that ended in an optimizer's step, and of those that only accumulated."""
        if self._device.type == "cpu":
            spans_s = [end - start for start, end in pairwise(self._marks)]
        else:
            self._marks[-1].synchronize()
            spans_s = [start.elapsed_time(end) / 1e3 for start, end in pairwise(self._marks)]
        steps = [at for at, is_end in enumerate(self._ends_a_step) if is_end]
        if len(steps) <= LEAST_SAMPLES:
            raise InputError(f"it ended after {len(steps)} timed steps, which is too few.")
        warm = steps[min(_WARM_UP_STEPS, len(steps) // 3) - 1] + 1
        kept = list(zip(spans_s, self._ends_a_step, strict=True))[warm:]
        return [s for s, is_end in kept if is_end], [s for s, is_end in kept if not is_end]

    def detach(self) -> None:
        self._hook.remove()

    def _count_pass(self, gradient: torch.Tensor) -> None:
        self._passes += 1

    def _mark(self) -> Any:
        if self._device.type == "cpu":
            return time.perf_counter()
        event: Any = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self._device))
        return event
