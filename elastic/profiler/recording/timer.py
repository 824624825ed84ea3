"""Timing a user's steps without ever waiting for the device.

This is not `timing.protocol`, which stops training between its rounds, throws batches away and
turns communication off. A recorder may do none of those to a real run. It shares the clock, the
watch on loaders and the mean.
"""

import itertools
import multiprocessing
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from elastic.common.errors import InputError
from elastic.common.tables import Floats
from elastic.profiler.machine import Mark, RankDevice
from elastic.profiler.timing.counting import BatchSize, size_of
from elastic.profiler.timing.loaders import LoaderMonitor
from elastic.profiler.timing.steady import LEAST_SAMPLES, Sustained, sustained
from elastic.profiler.timing.steps import USUAL_SHARE, BackwardMonitor, Work

_WARM_UP_STEPS = 10
_MOST_BATCHES_A_STEP = 4096
_LEAST_SYNC_SHARE = 0.1
_SAVE_AT_MULTIPLES = (1, 3, 10)  # of the steps to time
# Loaders that barely fall behind take long to use up what they have prefetched, two batches each.
_WARM_UP_BATCHES_A_LOADER = 16
_TIMED_BATCHES_A_LOADER = 32


class LoopTimes(NamedTuple):
    """The timings of a user's loop, after its warm-up."""

    stepping_s: list[float]
    """The times of the latest passes that ended in a step of the optimizer."""
    accumulating_s: list[float]
    """The times of the passes between those, which only accumulated gradients."""
    steps: Sustained
    """The mean time from one step of the optimizer to the next."""
    passes: int
    """The passes that the loop means to accumulate in a step."""
    pass_s: float
    """The time that passed, over the passes that were made in it."""
    data_s: float | None
    """What a batch waits for a DataLoader. None if the loop has none."""
    optimizer_s: float | None
    exposed_s: float
    """What a pass that ends in a step takes beyond the others, waits for data aside."""
    local_batch: int
    mean_batch: float
    tokens_per_sample: float | None
    padding_share: float | None
    epoch_samples: int | None

    def step_and_sync_s(self, *, may_sync: bool) -> tuple[float, float | None]:
        """The time of a step of one pass, and of its communication if that can be seen."""
        other_passes = 1 - 1 / self.passes
        step_s = self.pass_s + (self.optimizer_s or 0) * other_passes
        if not (may_sync and self.accumulating_s):
            return step_s, None
        sync_s = self.exposed_s - (self.optimizer_s or 0)
        synced_s = step_s + sync_s * other_passes
        # Any less, and every batch may be communicating.
        is_sync = _LEAST_SYNC_SHARE * synced_s < sync_s and self.exposed_s < synced_s
        return (synced_s, sync_s) if is_sync else (step_s, None)


class LoopTimer:
    """Sets a mark after each batch, and reads the marks only once the device has passed them.

    The timings are offered early, in case the run is killed, and again as they grow: only a long
    series shows a rare stall, or tells one from a stray pause.
    """

    def __init__(
        self, weight: torch.Tensor, device: torch.device, local_batch: int, timed_steps: int
    ) -> None:
        if device.type not in ("cuda", "cpu"):
            raise InputError(f"only CUDA and CPU devices can be timed, not {device.type}.")
        self._device, self._timed_steps = RankDevice(device), timed_steps
        self._local_batch = local_batch
        # Data loaders are daemons, unlike most other children.
        self._loaders = sum(child.daemon for child in multiprocessing.active_children())
        self._multiples = list(_SAVE_AT_MULTIPLES)
        self._due: int | None = None
        """How many batches make up the timings that wait for the device."""
        self._offered = self._step_count = 0
        self._marks = [self._device.mark()]
        self._ends_a_step: list[bool] = []
        self._waits: list[tuple[Mark, Mark]] = []
        self._waits_so_far = [0]
        self._monitor = LoaderMonitor(self._device.mark, self._waits.append)
        self._batches: list[list[BatchSize]] = []
        """For each call of `step`, the new batches that were trained on."""
        self._updates: list[tuple[int, Mark, Mark]] = []
        """Each span from a backward pass to the end of an optimizer's step, with its call."""
        self._updating_since: Mark | None = None
        self._backward = BackwardMonitor(lambda: None, self._after_backward)
        self._batches_since_step = self._passes = self._optimizer_steps = 0
        self._hook = weight.register_hook(self._count_pass)  # type: ignore[no-untyped-call]

    @property
    def is_done(self) -> bool:
        """Whether the last timings have been offered, so that no more marks are needed."""
        return not self._multiples and self._due is None

    def on_optimizer_step(self) -> None:
        """Note the end of a step of the optimizer."""
        self._optimizer_steps += 1
        if self._multiples and self._updating_since is not None:
            since, self._updating_since = self._updating_since, self._device.mark()
            self._updates.append((len(self._ends_a_step), since, self._updating_since))

    def step(self, has_stepped: bool, batch: Any = None) -> Callable[[], LoopTimes] | None:
        """Note the end of a batch. When timings are ready, return a function that reads them.

        With no `batch` to count, a DataLoader's is counted.
        """
        if self._multiples:
            loaded = self._monitor.take(1, self._local_batch)
            size = None if batch is None else size_of(batch)
            self._batches.append([size] if size else loaded)
            self._note(has_stepped)
        if self._due is None or not self._device.has_reached(self._marks[self._due]):
            return None
        self._offered, self._due = self._due, None
        return partial(self._times, self._offered)

    def rest(self) -> Callable[[], LoopTimes] | None:
        """At the end of a run, a function that reads the timings, unless all have been offered."""
        batches = len(self._ends_a_step)
        return None if 0 < self._offered == batches else partial(self._times, batches)

    def _note(self, has_stepped: bool) -> None:
        self._marks.append(self._device.mark())
        self._ends_a_step.append(has_stepped)
        self._waits_so_far.append(len(self._waits))
        self._updating_since = None
        self._batches_since_step += 1
        if has_stepped:
            self._step_count, self._batches_since_step = self._step_count + 1, 0
            warm, timed = self._wanted_steps(len(self._ends_a_step) / self._step_count)
            if self._step_count >= warm + self._multiples[0] * timed:
                self._due = len(self._ends_a_step)
                del self._multiples[0]
                if not self._multiples:
                    self.detach()
        if len(self._ends_a_step) == LEAST_SAMPLES:
            self._hook.remove()
            # A GAN, for one, makes several passes over each batch that its loader gives.
            is_one_batch_each = all(len(one) == 1 for one in self._batches)
            is_one_batch_each &= not self._monitor.has_batches
            if (
                self._passes >= 2 * max(LEAST_SAMPLES, self._optimizer_steps)
                and not is_one_batch_each
            ):
                raise InputError(
                    "there are several backward passes to each call of step(). Call it after every "
                    "batch, also those whose gradients are only accumulated."
                )
        if self._batches_since_step > _MOST_BATCHES_A_STEP:
            raise InputError("the optimizer that it was given never takes a step.")

    def _times(self, batches: int) -> LoopTimes:
        spans_s = self._between_s(itertools.pairwise(self._marks[: batches + 1]))
        counts = self._waits_so_far[: batches + 1]
        waited_s = np.r_[0, self._between_s(self._waits[: counts[-1]]).cumsum()][counts]
        ends = np.flatnonzero(self._ends_a_step[:batches]) + 1
        if len(ends) <= LEAST_SAMPLES:
            raise InputError(f"it ended after {len(ends)} timed steps, which is too few.")
        # A run that ends early gives a third of itself to warming up.
        warm, timed = self._wanted_steps(batches / len(ends))
        ends = ends[min(warm, max(len(ends) // 3, len(ends) - timed)) - 1 :]
        steps = sustained(np.add.reduceat(spans_s[: ends[-1]], ends[:-1]))
        calls = [call for step in steps.counted for call in range(ends[step], ends[step + 1])]
        passes, local_batch, mean_batch = self._count(calls)
        # A step that is skipped, as after an overflow, only ever adds to the passes of the next.
        usual_passes = int(np.quantile(np.diff(ends), 0.25, method="lower"))
        if passes < len(calls):  # several steps were taken on each batch
            usual_passes = 1
        pass_s = float(spans_s[calls].sum() / passes)

        last = ends[-timed - 1 :]
        stepping, accumulating = last[1:] - 1, np.setdiff1d(np.arange(last[0], last[-1]), last - 1)
        if usual_passes == 1:
            accumulating = accumulating[:0]
        # A loader that serves only for validation says nothing of the training's own data.
        has_loader = np.median(np.diff(np.take(counts, ends))) > 0 or passes < len(calls)
        # Other ranks' stalls may favour one kind of batch, so compare the quick ones.
        busy_s = spans_s - np.diff(waited_s)
        quick_s = [np.quantile(busy_s[own], 0.25) for own in (stepping, accumulating) if len(own)]
        work = Work.of(itertools.chain(*self._batches[:batches]))
        return LoopTimes(
            stepping_s=spans_s[stepping].tolist(),
            accumulating_s=spans_s[accumulating].tolist(),
            steps=steps,
            passes=usual_passes,
            pass_s=pass_s,
            data_s=float(np.diff(waited_s)[calls].sum() / passes) if has_loader else None,
            optimizer_s=self._optimizer_s(stepping.tolist(), usual_passes * pass_s),
            exposed_s=float(quick_s[0] - quick_s[-1]),
            local_batch=local_batch,
            mean_batch=mean_batch,
            tokens_per_sample=work.tokens_per_sample,
            padding_share=work.padding_share,
            epoch_samples=self._monitor.epoch_samples,
        )

    def _count(self, calls: Sequence[int]) -> tuple[int, int, float]:
        """The passes on new samples in these calls of `step`, their local batch, and its mean."""
        sizes = Counter(int(batch.samples) for call in calls for batch in self._batches[call])
        quarters = np.array_split(calls, 4)
        if all(any(self._batches[call] for call in part) for part in quarters if len(part)):
            passes = min(len(calls), sizes.total())
            ((usual, count),) = sizes.most_common(1)
            mean_batch = sum(sizes.elements()) / passes
            if count < USUAL_SHARE * sizes.total():
                return passes, max(1, round(mean_batch)), mean_batch
            if usual == self._local_batch and sizes.total() <= len(calls):
                return passes, usual, mean_batch
        # The loader has fallen silent, or its batches are divided or joined. The user knows best.
        return len(calls), self._local_batch, self._local_batch

    def _optimizer_s(self, stepping: Sequence[int], step_s: float) -> float | None:
        """The median time from the last backward pass to the end of the optimizer's step."""
        by_call = dict.fromkeys(stepping, 0.0)
        for call, since, until in self._updates[:]:  # training may be adding more
            if call in by_call:
                by_call[call] += self._device.seconds_between(since, until)
        optimizer_s = float(np.median(list(by_call.values())))
        return optimizer_s if self._updates and optimizer_s < step_s else None

    def _after_backward(self) -> None:
        self._updating_since = self._device.mark()

    def detach(self) -> None:
        """Take the hooks off the model, autograd and the DataLoaders."""
        self._backward.detach()
        self._hook.remove()
        self._monitor.detach()

    def _between_s(self, pairs: Iterable[tuple[Mark, Mark]]) -> Floats:
        return np.array([self._device.seconds_between(*pair) for pair in pairs], float)

    def _wanted_steps(self, passes: float) -> tuple[int, int]:
        """How many steps to warm up for, and how many to time. Data loaders lengthen both."""
        each = self._loaders / passes
        warm = _WARM_UP_STEPS + round(_WARM_UP_BATCHES_A_LOADER * each)
        return warm, max(self._timed_steps, round(_TIMED_BATCHES_A_LOADER * each))

    def _count_pass(self, gradient: torch.Tensor) -> None:
        self._passes += 1
