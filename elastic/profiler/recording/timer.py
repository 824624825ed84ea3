"""Timing a user's steps without ever waiting for the device."""

import multiprocessing
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from elastic.errors import InputError
from elastic.profiler.loader_watch import LoaderWatch
from elastic.profiler.steady import LEAST_SAMPLES, Sustained, sustained
from elastic.tables import Floats

_WARM_UP_STEPS = 10
_MOST_BATCHES_A_STEP = 4096
_LEAST_SYNC_SHARE = 0.1
_MULTIPLES_OFFERED = (1, 3, 10)  # of the steps to time
# Loaders that barely fall behind take long to use up what they have prefetched, two batches each.
_WARM_UP_BATCHES_A_LOADER = 16
_TIMED_BATCHES_A_LOADER = 32


class LoopTimes(NamedTuple):
    stepping_s: list[float]
    """The latest batches that ended in a step of the optimizer."""
    accumulating_s: list[float]
    """The batches between those."""
    iterations: Sustained
    """From one step of the optimizer to the next."""
    passes: float
    """Batches an iteration."""
    data_s: float | None
    """What a batch waits for a DataLoader. None if the loop has none."""
    exposed_s: float
    """What the batches that end in a step take beyond the others, but for those waits."""

    def step_and_sync_s(self, *, may_sync: bool) -> tuple[float, float | None]:
        """What a batch takes in the long run, with any communication that the others skip."""
        batch_s = self.iterations.step_s / self.passes
        if not (may_sync and self.accumulating_s):
            return batch_s, None
        sync_s = self.exposed_s
        step_s = batch_s + sync_s * (1 - 1 / self.passes)
        # Any less, and every batch may be communicating.
        is_sync = 0 < _LEAST_SYNC_SHARE * step_s < sync_s < step_s
        return (step_s, sync_s) if is_sync else (batch_s, None)


class StepTimer:
    """A mark after each batch. On a GPU it is an event, read only once the device has passed it.

    The timings are offered early, in case the run is killed, and again as they grow: only a long
    series shows a rare stall, or tells one from a stray pause.
    """

    def __init__(self, weight: torch.Tensor, device: torch.device, timed_steps: int) -> None:
        if device.type not in ("cuda", "cpu"):
            raise InputError(f"only CUDA and CPU devices can be timed, not {device.type}.")
        self._device = device
        self._timed_steps = timed_steps
        # Data loaders are daemons, unlike most other children.
        self._loaders = sum(child.daemon for child in multiprocessing.active_children())
        self._multiples = list(_MULTIPLES_OFFERED)
        self._due: int | None = None
        """How many batches make up the timings that wait for the device."""
        self._offered = self._steps = 0
        self._marks = [self._mark()]
        self._ends_a_step: list[bool] = []
        self._watch, self._waits_so_far = LoaderWatch(self._mark), [0]
        self._batches_since_step = self._passes = 0
        self._hook = weight.register_hook(self._count_pass)  # type: ignore[no-untyped-call]

    @property
    def is_done(self) -> bool:
        return not self._multiples and self._due is None

    def step(self, has_stepped: bool) -> Callable[[], LoopTimes] | None:
        """At times, gives a function that reads the timings so far."""
        if self._multiples:
            self._note(has_stepped)
        if self._due is None or (self._device.type != "cpu" and not self._marks[self._due].query()):
            return None
        self._offered, self._due = self._due, None
        return partial(self._times, self._offered)

    def rest(self) -> Callable[[], LoopTimes] | None:
        """The same at the end of a run, unless they have all been offered."""
        batches = len(self._ends_a_step)
        return None if 0 < self._offered == batches else partial(self._times, batches)

    def _note(self, has_stepped: bool) -> None:
        self._marks.append(self._mark())
        self._ends_a_step.append(has_stepped)
        self._waits_so_far.append(len(self._watch.waits))
        self._batches_since_step += 1
        if has_stepped:
            self._steps, self._batches_since_step = self._steps + 1, 0
            warm, timed = self._wanted_steps(len(self._ends_a_step) / self._steps)
            if self._steps >= warm + self._multiples[0] * timed:
                self._due = len(self._ends_a_step)
                del self._multiples[0]
                if not self._multiples:
                    self._watch.detach()
        if len(self._ends_a_step) == LEAST_SAMPLES:
            self._hook.remove()
            if self._passes >= 2 * LEAST_SAMPLES:
                raise InputError(
                    "there are several backward passes to each call of step(). Call it after every "
                    "batch, also those whose gradients are only accumulated."
                )
        if self._batches_since_step > _MOST_BATCHES_A_STEP:
            raise InputError("the optimizer that it was given never takes a step.")

    def _times(self, batches: int) -> LoopTimes:
        marks = self._marks[: batches + 1]
        if self._device.type != "cpu":
            marks[-1].synchronize()
        spans_s, counts = self._between_s(pairwise(marks)), self._waits_so_far[: batches + 1]
        waited_s = np.r_[0, self._between_s(self._watch.waits[: counts[-1]]).cumsum()][counts]
        ends = np.flatnonzero(self._ends_a_step[:batches]) + 1
        if len(ends) <= LEAST_SAMPLES:
            raise InputError(f"it ended after {len(ends)} timed steps, which is too few.")
        # A run that ends early gives a third of itself to warming up.
        warm, timed = self._wanted_steps(batches / len(ends))
        ends = ends[min(warm, max(len(ends) // 3, len(ends) - timed)) - 1 :]
        iterations = sustained(np.add.reduceat(spans_s[: ends[-1]], ends[:-1]))
        passes, last = np.diff(ends)[iterations.counted].mean(), ends[-timed - 1 :]
        stepping, accumulating = last[1:] - 1, np.setdiff1d(np.arange(last[0], last[-1]), last - 1)
        # A loader that serves only for validation says nothing of the training's own data.
        has_loader = np.median(np.diff(np.take(counts, ends))) > 0
        data_s = float(np.diff(waited_s[ends])[iterations.counted].mean() / passes)
        # Other ranks' stalls may favour one kind of batch, so compare the quick ones.
        busy_s = spans_s - np.diff(waited_s)
        quick_s = [np.quantile(busy_s[own], 0.25) for own in (stepping, accumulating) if len(own)]
        return LoopTimes(
            stepping_s=spans_s[stepping].tolist(),
            accumulating_s=spans_s[accumulating].tolist(),
            iterations=iterations,
            passes=float(passes),
            data_s=data_s if has_loader else None,
            exposed_s=float(quick_s[0] - quick_s[-1]),
        )

    def detach(self) -> None:
        self._hook.remove()
        self._watch.detach()

    def _between_s(self, pairs: Iterable[tuple[Any, Any]]) -> Floats:
        if self._device.type == "cpu":
            return np.array([end - start for start, end in pairs], float)
        return np.array([start.elapsed_time(end) / 1e3 for start, end in pairs], float)

    def _wanted_steps(self, passes: float) -> tuple[int, int]:
        """To warm up, and to time."""
        each = self._loaders / passes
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
