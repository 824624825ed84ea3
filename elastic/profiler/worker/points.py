"""A point, from the timings of all its ranks."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from elastic.profiler import nvml, steady
from elastic.profiler.launch.layouts import RankLayout
from elastic.profiles.measurements import Device, Point, PrecisionFlags


class TimedSteps(NamedTuple):
    """Each time is from one step of the optimizer to the next."""

    times_s: Sequence[float]
    waits_s: Sequence[float] | None
    """For data, if that was seen."""
    alone_s: Sequence[float] = ()
    """Of steps with no communication, less their waits."""
    passes: int = 1
    """Batches a step."""
    synced_passes: int = 1
    """Those of them that communicate."""


class RankState(NamedTuple):
    """As it stood after the timed steps."""

    checksum: int | None
    peak_memory_bytes: int | None
    telemetry: nvml.Telemetry


def point_of(
    layout: RankLayout,
    local_batch: int,
    steps: TimedSteps,
    ranks: Sequence[RankState],
    *,
    device: Device,
    flags: PrecisionFlags,
    tokens_per_sample: float | None,
    warnings: Sequence[str],
) -> Point:
    """Its step is one batch, with the communication of a batch that ends an optimizer's step."""
    found = steady.sustained(steps.times_s)
    busy_s = np.subtract(steps.times_s, steps.waits_s or 0).clip(0)
    working_s, typical_s = float(busy_s[found.counted].mean()), float(np.median(busy_s))
    all_sync_s = 0.0
    if steps.alone_s and typical_s > (compute_s := statistics.median(steps.alone_s)):
        all_sync_s = working_s * (1 - compute_s / typical_s)
    sync_s, is_split = all_sync_s / steps.synced_passes, layout.gpus == 1 or bool(steps.alone_s)
    step_s = found.step_s / steps.passes + (sync_s - all_sync_s / steps.passes)
    checksums, peaks, readings = zip(*ranks, strict=True)
    gpus, rate = nvml.Telemetry.combined(readings), layout.gpus * local_batch / step_s
    shared = "another process was on the GPU. If it was working, this is too slow."
    has_waits = steps.waits_s is not None
    return Point(
        **layout._asdict(),
        local_batch=local_batch,
        step_time=step_s,
        compute_time=(working_s - all_sync_s) / steps.passes if is_split and has_waits else None,
        sync_time=sync_s if is_split else None,
        data_time=max(0.0, found.step_s - working_s) / steps.passes if has_waits else None,
        step_time_iqr=steady.iqr(steps.times_s) / steps.passes,
        samples_per_s=rate,
        tokens_per_s=tokens_per_sample and tokens_per_sample * rate,
        device=device,
        precision_flags=flags,
        steady=found.is_steady,
        weights_agree=None if None in checksums else len(set(checksums)) == 1,
        peak_memory_bytes=None if None in peaks else max(peaks),
        power_w=gpus.power_w,
        step_energy_j=gpus.power_w and gpus.power_w * step_s,
        utilisation=gpus.utilisation,
        warnings=(*steady.warnings_for(found, busy_s), *warnings, *[shared] * gpus.is_shared),
        passes=steps.passes,
        step_times=tuple(steps.times_s),
        data_times=tuple(steps.waits_s or ()),
        no_sync_step_times=tuple(steps.alone_s),
    )
