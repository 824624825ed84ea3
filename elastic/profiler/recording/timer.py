"""Timing a user's steps without ever waiting for the device, and saving them as a point.

This is not `timing.protocol`, which stops training between its rounds, throws batches away and
turns communication off. A recorder may do none of those to a real run. It shares the clock, the
watch on loaders and the mean.
"""

import itertools
import logging
import multiprocessing
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from elastic.common.errors import InputError
from elastic.common.files import lock_for
from elastic.common.tables import Floats
from elastic.profiler import machine
from elastic.profiler.launch.nodes import launch_environment
from elastic.profiler.machine import Mark, RankDevice
from elastic.profiler.timing.batches import LoaderMonitor
from elastic.profiler.timing.steady import LEAST_SAMPLES, Sustained, iqr, sustained, warnings_for
from elastic.profiler.timing.weights import ModelSize
from elastic.profiles.measurements import Measurements, Point, Sharding
from elastic.profiles.store import ProfileStore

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
    passes: float
    """The mean number of passes in a step."""
    data_s: float | None
    """What a batch waits for a DataLoader. None if the loop has none."""
    exposed_s: float
    """What a pass that ends in a step takes beyond the others, waits for data aside."""

    def step_and_sync_s(self, *, may_sync: bool) -> tuple[float, float | None]:
        """The time of a pass that communicates, and of that communication if it can be seen."""
        batch_s = self.steps.step_s / self.passes
        if not (may_sync and self.accumulating_s):
            return batch_s, None
        sync_s = self.exposed_s
        step_s = batch_s + sync_s * (1 - 1 / self.passes)
        # Any less, and every batch may be communicating.
        is_sync = 0 < _LEAST_SYNC_SHARE * step_s < sync_s < step_s
        return (step_s, sync_s) if is_sync else (batch_s, None)


class LoopTimer:
    """Sets a mark after each batch, and reads the marks only once the device has passed them.

    The timings are offered early, in case the run is killed, and again as they grow: only a long
    series shows a rare stall, or tells one from a stray pause.
    """

    def __init__(self, weight: torch.Tensor, device: torch.device, timed_steps: int) -> None:
        if device.type not in ("cuda", "cpu"):
            raise InputError(f"only CUDA and CPU devices can be timed, not {device.type}.")
        self._device, self._timed_steps = RankDevice(device), timed_steps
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
        self._batches_since_step = self._passes = 0
        self._hook = weight.register_hook(self._count_pass)  # type: ignore[no-untyped-call]

    @property
    def is_done(self) -> bool:
        """Whether the last timings have been offered, so that no more marks are needed."""
        return not self._multiples and self._due is None

    def step(self, has_stepped: bool) -> Callable[[], LoopTimes] | None:
        """Note the end of a batch. When timings are ready, return a function that reads them."""
        if self._multiples:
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
        self._batches_since_step += 1
        if has_stepped:
            self._step_count, self._batches_since_step = self._step_count + 1, 0
            warm, timed = self._wanted_steps(len(self._ends_a_step) / self._step_count)
            if self._step_count >= warm + self._multiples[0] * timed:
                self._due = len(self._ends_a_step)
                del self._multiples[0]
                if not self._multiples:
                    self._monitor.detach()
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
        passes, last = np.diff(ends)[steps.counted].mean(), ends[-timed - 1 :]
        stepping, accumulating = last[1:] - 1, np.setdiff1d(np.arange(last[0], last[-1]), last - 1)
        # A loader that serves only for validation says nothing of the training's own data.
        has_loader = np.median(np.diff(np.take(counts, ends))) > 0
        data_s = float(np.diff(waited_s[ends])[steps.counted].mean() / passes)
        # Other ranks' stalls may favour one kind of batch, so compare the quick ones.
        busy_s = spans_s - np.diff(waited_s)
        quick_s = [np.quantile(busy_s[own], 0.25) for own in (stepping, accumulating) if len(own)]
        return LoopTimes(
            stepping_s=spans_s[stepping].tolist(),
            accumulating_s=spans_s[accumulating].tolist(),
            steps=steps,
            passes=float(passes),
            data_s=data_s if has_loader else None,
            exposed_s=float(quick_s[0] - quick_s[-1]),
        )

    def detach(self) -> None:
        """Take the hooks off the model and the DataLoaders."""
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


class PointWriter:
    """Saves a loop's timings as its one point, which each later save revises."""

    def __init__(
        self,
        store: ProfileStore,
        name: str,
        size: ModelSize,
        gpus: int,
        nodes: int | None,
        local_batch: int,
        tokens_per_sample: float | None,
    ) -> None:
        self._store, self._device, self._local_batch = store, RankDevice(size.device), local_batch
        self._gpus, self._nodes = gpus, nodes or min(gpus, launch_environment().nodes)
        self._model = Measurements(
            name=name,
            parameters=size.parameters,
            gradient_bytes=size.gradient_bytes,
            tokens_per_sample=tokens_per_sample,
            sharding=Sharding.usual(size.gradient_bytes) if size.is_sharded else None,
            points=(),
        )
        self._saved: Point | None = None

    def save(self, read: Callable[[], LoopTimes]) -> None:
        """Read the timings and save them. Both may wait, so this belongs in another thread."""
        times, model, device = read(), self._model, self._device
        step_s, sync_s = times.step_and_sync_s(may_sync=self._gpus > 1 and not model.sharding)
        samples_per_s = self._gpus * self._local_batch / step_s
        compute_s = None
        if times.data_s is not None and (self._gpus == 1 or sync_s is not None):
            compute_s = max(0.0, step_s - (sync_s or 0) - times.data_s)
        point = Point(
            gpus=self._gpus,
            nodes=self._nodes,
            local_batch=self._local_batch,
            step_time=step_s,
            compute_time=compute_s,
            sync_time=sync_s,
            data_time=times.data_s,
            step_time_iqr=iqr(times.stepping_s),
            samples_per_s=samples_per_s,
            tokens_per_s=model.tokens_per_sample and model.tokens_per_sample * samples_per_s,
            device="cuda" if device.is_cuda else "cpu",
            recorded_on=device.name(),
            precision_flags=device.precision_flags(),
            steady=times.steps.is_steady,
            warnings=tuple(warnings_for(times.steps)),
            step_times=tuple(times.stepping_s),
            no_sync_step_times=tuple(times.accumulating_s),
        )
        earlier, self._saved = self._saved, point
        path = add_point(self._store, model, point, in_place_of=earlier)
        if path != self._store.measurements_path(model.name) and not earlier:
            logging.getLogger("elastic").warning(
                f"elastic saved this run to {path}: the file of {model.name} is damaged, or is not "
                f"of {model.parameters} parameters on {point.recorded_on} under this strategy."
            )


def add_point(
    store: ProfileStore, model: Measurements, point: Point, in_place_of: Point | None = None
) -> Path:
    """Add a point to the model's file, which other jobs may be adding to, and return its path.

    If that file is damaged or is of another model or device, NAME-2 is tried, and so on.
    """
    for number in itertools.count(1):
        name = f"{model.name}-{number}" if number > 1 else model.name
        with lock_for(path := store.measurements_path(name), "write-lock"):
            try:
                stored = Measurements.load(path) if path.exists() else model
            except InputError:
                continue
            if _belongs(point, model, stored):
                points = (*(other for other in stored.points if other != in_place_of), point)
                stored.model_copy(update={"name": name, "points": points}).save(path)
                break
    return path


def _belongs(point: Point, model: Measurements, stored: Measurements) -> bool:
    devices = {other.recorded_on for other in stored.points if other.recorded_on}
    if stored.setup:
        devices.add(stored.setup.hardware.device_name)
    if point.device == "cpu":
        devices.discard(machine.cpu_family())
    return (
        devices <= {point.recorded_on}
        and stored.parameters in (None, model.parameters)
        and bool(stored.sharding) == bool(model.sharding)
        and (stored.tokens_per_sample == model.tokens_per_sample or not model.tokens_per_sample)
    )
