"""Timing a user's steps without ever waiting for the device."""

import multiprocessing
import time
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from elastic.errors import InputError
from elastic.profiler.steady import LEAST_SAMPLES, Sustained, sustained

_WARM_UP_STEPS = 10
_MOST_BATCHES_A_STEP = 4096
_LEAST_SYNC_SHARE = 0.1
# Loaders that barely fall behind take long to use up what they have prefetched, two batches each.
_WARM_UP_BATCHES_A_LOADER = 16
_TIMED_BATCHES_A_LOADER = 32


class LoopTimes(NamedTuple):
    stepping_s: list[float]
    """Each batch that ended in a step of the optimizer."""
    accumulating_s: list[float]
    """Each of the other batches."""
    iterations: Sustained
    """From one step of the optimizer to the next."""
    passes: float
    """Batches an iteration."""

    def step_and_sync_s(self, *, may_sync: bool) -> tuple[float, float | None]:
        """What a batch takes in the long run, with any communication that the others skip."""
        batch_s = self.iterations.step_s / self.passes
        if not (may_sync and self.accumulating_s):
            return batch_s, None
        # Stalls may favour one kind of batch, so compare the quick ones.
        sync_s = float(np.quantile(self.stepping_s, 0.25) - np.quantile(self.accumulating_s, 0.25))
        step_s = batch_s + sync_s * (1 - 1 / self.passes)
        # Any less, and every batch may be communicating.
        is_sync = 0 < _LEAST_SYNC_SHARE * step_s < sync_s < step_s
        return (step_s, sync_s) if is_sync else (batch_s, None)


class StepTimer:
    """A mark after each batch. On a GPU it is an event, read only once the device has passed it."""

    def __init__(self, weight: torch.Tensor, device: torch.device, timed_steps: int) -> None:
        if device.type not in ("cuda", "cpu"):
            raise InputError(f"only CUDA and CPU devices can be timed, not {device.type}.")
        self._device = device
        self._timed_steps = timed_steps
        self._loaders = len(multiprocessing.active_children())
        self._steps = 0
        self._is_done = False
        self._marks = [self._mark()]
        self._ends_a_step: list[bool] = []
        self._batches_since_step = self._passes = 0
        self._hook = weight.register_hook(self._count_pass)  # type: ignore[no-untyped-call]

    def step(self, has_stepped: bool) -> bool:
        """Whether the timings are now all in."""
        if self._is_done:
            return self._device.type == "cpu" or bool(self._marks[-1].query())
        self._marks.append(self._mark())
        self._ends_a_step.append(has_stepped)
        self._batches_since_step += 1
        if has_stepped:
            self._steps, self._batches_since_step = self._steps + 1, 0
            self._is_done = self._steps >= sum(self._wanted_steps())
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

    def times(self) -> LoopTimes:
        if self._device.type == "cpu":
            spans_s = np.diff(self._marks)
        else:
            self._marks[-1].synchronize()
            spans_s = np.array([a.elapsed_time(b) / 1e3 for a, b in pairwise(self._marks)])
        ends = np.flatnonzero(self._ends_a_step) + 1
        if len(ends) <= LEAST_SAMPLES:
            raise InputError(f"it ended after {len(ends)} timed steps, which is too few.")
        # A run that ends early gives a third of itself to warming up.
        warm, timed = self._wanted_steps()
        ends = ends[min(warm, max(len(ends) // 3, len(ends) - timed)) - 1 :]
        iterations = sustained(np.add.reduceat(spans_s[: ends[-1]], ends[:-1]))
        accumulating = np.setdiff1d(np.arange(ends[0], ends[-1]), ends - 1)
        return LoopTimes(
            stepping_s=spans_s[ends[1:] - 1].tolist(),
            accumulating_s=spans_s[accumulating].tolist(),
            iterations=iterations,
            passes=float(np.diff(ends)[iterations.counted].mean()),
        )

    def detach(self) -> None:
        self._hook.remove()

    def _wanted_steps(self) -> tuple[int, int]:
        """To warm up, and to time."""
        each = self._loaders * self._steps / len(self._ends_a_step)
        return (
            _WARM_UP_STEPS + round(_WARM_UP_BATCHES_A_LOADER * each),
            max(self._timed_steps, round(_TIMED_BATCHES_A_LOADER * each)),
        )

    def _count_pass(self, gradient: torch.Tensor) -> None:
        self._passes += 1

    def _mark(self) -> Any:
        if self._device.type == "cpu":
            return time.perf_counter()
        event: Any = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self._device))
        return event
