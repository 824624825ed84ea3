"""Saving a loop's timings as a point, in a file that other jobs may be adding to."""

import itertools
import logging
import math
from collections.abc import Callable
from pathlib import Path

from elastic.common.errors import InputError
from elastic.common.files import lock_for
from elastic.profiler import machine
from elastic.profiler.grid import RankLayout
from elastic.profiler.machine import RankDevice
from elastic.profiler.recording.timer import LoopTimes
from elastic.profiler.timing.layout import Layout
from elastic.profiler.timing.steady import iqr, warnings_for
from elastic.profiles.measurements import Measurements, Point
from elastic.profiles.store import ProfileStore

_WORK_SIZES = "tokens_per_sample", "flops_per_sample", "epoch_samples"
_SAME_LENGTH = 0.2  # two runs on the same data may see samples whose mean lengths differ by this


class PointWriter:
    """Saves a loop's timings as its one point, which each later save revises.

    `model` holds what is known of the workload beforehand, and no points.
    """

    def __init__(
        self,
        store: ProfileStore,
        model: Measurements,
        device: RankDevice,
        ranks: RankLayout,
        layout: Layout,
    ) -> None:
        self._store, self._model, self._device = store, model, device
        self._ranks, self._layout = ranks, layout
        self._saved: Point | None = None

    def save(self, read: Callable[[], LoopTimes]) -> None:
        """Read the timings and save them. Both may wait, so this belongs in another thread."""
        times = read()
        counted = {
            "tokens_per_sample": times.tokens_per_sample,
            "epoch_samples": times.epoch_samples,
        }
        unknown = {name: size for name, size in counted.items() if not getattr(self._model, name)}
        model = self._model.model_copy(update=unknown)
        earlier, self._saved = self._saved, model.with_mfu(self._point(times, model))
        path = add_point(self._store, model, self._saved, in_place_of=earlier)
        if path != self._store.measurements_path(model.name) and not earlier:
            logging.getLogger("elastic").warning(
                f"elastic saved this run to {path}: the file of {model.name} is damaged, or is not "
                f"of {model.parameters} parameters on {self._saved.recorded_on} with this strategy "
                "and length of sample."
            )

    def _point(self, times: LoopTimes, model: Measurements) -> Point:
        device, replicas = self._device, self._ranks.gpus // self._layout.replica_gpus
        syncs_once = not model.sharding or model.sharding.stage == "zero1"
        step_s, sync_s = times.step_and_sync_s(may_sync=replicas > 1 and syncs_once)
        samples_per_s = replicas * times.mean_batch / times.pass_s
        compute_s = None
        if times.data_s is not None and (self._ranks.gpus == 1 or sync_s is not None):
            compute_s = max(0.0, step_s - (sync_s or 0) - times.data_s)
        is_whole = math.isclose(times.mean_batch, times.local_batch)
        return Point(
            **self._ranks._asdict(),
            **self._layout._asdict(),
            local_batch=times.local_batch,
            step_time=step_s,
            compute_time=compute_s,
            sync_time=sync_s,
            data_time=times.data_s,
            optimizer_time=times.optimizer_s,
            step_time_iqr=iqr(times.stepping_s),
            mean_batch=None if is_whole else times.mean_batch,
            samples_per_s=samples_per_s,
            tokens_per_s=model.tokens_per_sample and model.tokens_per_sample * samples_per_s,
            padding_share=times.padding_share,
            device="cuda" if device.is_cuda else "cpu",
            recorded_on=device.name(),
            precision_flags=device.precision_flags(),
            steady=times.steps.is_steady,
            warnings=tuple(warnings_for(times.steps)),
            passes=times.passes,
            step_times=tuple(times.stepping_s),
            no_sync_step_times=tuple(times.accumulating_s),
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
                sizes = {key: getattr(stored, key) or getattr(model, key) for key in _WORK_SIZES}
                stored.model_copy(update={"name": name, "points": points, **sizes}).save(path)
                break
    return path


def _belongs(point: Point, model: Measurements, stored: Measurements) -> bool:
    devices = {other.recorded_on for other in stored.points if other.recorded_on}
    if stored.setup:
        devices.add(stored.setup.hardware.device_name)
    if point.device == "cpu":
        devices.discard(machine.cpu_family())
    # Older files count only the weights that are trained.
    parameters = model.parameters if stored.trainable_parameters else model.trainable_parameters
    theirs, ours = stored.tokens_per_sample, model.tokens_per_sample
    return (
        devices <= {point.recorded_on}
        and stored.parameters in (None, parameters or model.parameters)
        and stored.trainable_parameters in (None, model.trainable_parameters)
        and (stored.sharding and stored.sharding.stage) == (model.sharding and model.sharding.stage)
        and (not (theirs and ours) or math.isclose(theirs, ours, rel_tol=_SAME_LENGTH))
    )
