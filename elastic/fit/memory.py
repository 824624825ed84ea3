"""What fits in memory: the peak's model, the batch limits, and the fewest GPUs."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, Diagnostic
from elastic.profiles.measurements import Measurements, Sharding
from elastic.profiles.memory import MemoryModel
from elastic.profiles.profile import MergedPoint


def fit_memory(
    points: Sequence[MergedPoint], measurements: Measurements, sharding: Sharding | None
) -> MemoryModel | None:
    """A line through the highest peak at each batch, less any share of the sharded state.

    None with fewer than two batches.
    """
    known = [(p.gpus, p.local_batch, p.peak_memory_bytes) for p in points if p.peak_memory_bytes]
    if len({batch for _, batch, _ in known}) < 2:
        return None
    gpus, batch, peak_bytes = np.array(known, float).T
    sharded_bytes = sharding.state_bytes if sharding else 0.0
    if sharded_bytes is None:
        terms = np.column_stack([1 / gpus, batch, np.ones_like(gpus)])
        solution, _, rank, _ = np.linalg.lstsq(terms, peak_bytes)
        sharded_bytes = max(0.0, solution[0]) if rank == 3 else 0.0
    batches, own_bytes = np.unique(batch), peak_bytes - sharded_bytes / gpus
    highest_bytes = np.array([own_bytes[batch == size].max() for size in batches])
    sample_bytes = max(0.0, np.polyfit(batches, highest_bytes, 1)[0])
    return MemoryModel(
        fixed_bytes=max(0.0, np.mean(highest_bytes - sample_bytes * batches)),
        sample_bytes=sample_bytes,
        sharded_bytes=sharded_bytes,
        capacity_bytes=_capacity_bytes(measurements),
    )


def safe_batch(points: Sequence[MergedPoint], measurements: Measurements) -> int | None:
    """The largest measured batch below any that ran out of memory, if one did.

    A batch that fits one GPU can fail on several, which also hold communication buffers.
    """
    failed = [f.local_batch for f in measurements.failures if f.kind == "out_of_memory"]
    if not failed:
        return None
    return max((p.local_batch for p in points if p.local_batch < min(failed)), default=None)


def batch_limits(
    points: Sequence[MergedPoint], min_gpus: int, memory: MemoryModel | None
) -> tuple[tuple[int, int], ...]:
    """For a sharded model, where a batch that fits some GPUs also fits more."""
    counts = sorted({point.gpus for point in points})
    largest = (max(p.local_batch for p in points if p.gpus == gpus) for gpus in counts)
    limits = list(zip(counts, accumulate(largest, max), strict=True))
    if min_gpus < counts[0] and memory and (predicted := memory.largest_batch(min_gpus)):
        least_batch = min(point.local_batch for point in points)
        limits.insert(0, (min_gpus, max(least_batch, min(predicted, limits[0][1]))))
    return tuple(limits)


def fewest_gpus(
    points: Sequence[MergedPoint],
    measurements: Measurements,
    memory: MemoryModel | None,
) -> tuple[int, list[Diagnostic]]:
    """For a sharded model: the least count, and what had to be assumed for it."""
    ran_on = min(point.gpus for point in points)
    if ran_on == 1 or any(
        f.kind == "out_of_memory" and f.gpus < ran_on for f in measurements.failures
    ):
        return ran_on, []
    if not (memory and memory.capacity_bytes and memory.sharded_bytes):
        return ran_on, [Diagnostic("fit.assumed_not_to_fit", ASSUMPTION, tried=ran_on)]
    least_batch = min(point.local_batch for point in points)
    room_bytes = memory.capacity_bytes - memory.fixed_bytes - memory.sample_bytes * least_batch
    gpus = min(ran_on, math.ceil(memory.sharded_bytes / room_bytes)) if room_bytes > 0 else ran_on
    return gpus, [Diagnostic("fit.predicted_to_fit", ASSUMPTION, tried=ran_on, gpus=gpus)]


def _capacity_bytes(measurements: Measurements) -> int | None:
    if not (setup := measurements.setup):
        return None
    limits = setup.hardware.device_memory_bytes, setup.workload.memory_limit_bytes
    return min(filter(None, limits), default=None)
