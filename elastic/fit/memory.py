"""Fitting peak memory, and the batch limit that a run really met."""

from collections.abc import Sequence

import numpy as np

from elastic.profiles.measurements import Measurements
from elastic.profiles.memory import MemoryModel
from elastic.profiles.profile import Observation


def fit_memory(points: Sequence[Observation], measurements: Measurements) -> MemoryModel | None:
    """A line through the highest peak at each batch; None with fewer than two batches."""
    peaks: dict[int, float] = {}
    for point in points:
        if point.peak_memory_bytes:
            peaks[point.local_batch] = max(peaks.get(point.local_batch, 0), point.peak_memory_bytes)
    if len(peaks) < 2:
        return None
    batches, peak_bytes = np.array(list(peaks.items())).T
    sample_bytes = max(0.0, np.polyfit(batches, peak_bytes, 1)[0])
    capacities = []
    if setup := measurements.setup:
        capacities = [setup.hardware.device_memory_bytes, setup.workload.memory_limit_bytes]
    return MemoryModel(
        fixed_bytes=max(0.0, np.mean(peak_bytes - sample_bytes * batches)),
        sample_bytes=sample_bytes,
        capacity_bytes=min(filter(None, capacities), default=None),
    )


def safe_batch(points: Sequence[Observation], measurements: Measurements) -> int | None:
    """The largest measured batch below any that ran out of memory, if one did.

    A batch that fits one GPU can fail on several, which also hold communication buffers.
    """
    failed = [f.local_batch for f in measurements.failures if f.kind == "out_of_memory"]
    if not failed:
        return None
    return max((p.local_batch for p in points if p.local_batch < min(failed)), default=None)
