"""What a profile takes straight from the measured points: repeats, coverage and memory."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from statistics import median

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, WARNING, Diagnostic
from elastic.common.errors import InputError
from elastic.profiles.batching import BatchLimits, fewest_nodes
from elastic.profiles.measurements import (
    Coverage,
    Measurements,
    MergedPoint,
    Point,
    RunRecord,
    Sharding,
    device_count,
)
from elastic.profiles.model import STUDENT_T_WIDENING, Z90, ScalingModel
from elastic.profiles.parallel import ParallelConfig
from elastic.profiles.predictors import Packing
from elastic.profiles.profile import MemoryModel

_DISAGREEING_RATIO = 1.25


def merge_repeats(points: Iterable[Point]) -> list[MergedPoint]:
    """One point for each configuration, sorted, so that a fit does not depend on a file's order."""
    repeats = defaultdict(list)
    for point in map(_at_whole_batch, points):
        repeats[point.config].append(point)
    return [_merged(repeats[config]) for config in sorted(repeats)]


def _at_whole_batch(point: Point) -> Point:
    """A point of uneven batches as one of the nearest whole batch, at the same throughput."""
    if not point.mean_batch:
        return point
    local_batch = max(1, round(point.mean_batch))
    update: dict[str, float | None] = {"local_batch": local_batch, "mean_batch": None}
    for name in ("step_time", "sync_time", "data_time", "optimizer_time"):
        if time_s := getattr(point, name):
            update[name] = time_s * local_batch / point.mean_batch
    return point.model_copy(update=update)


def _merged(repeats: Sequence[Point]) -> MergedPoint:
    times_s = [p.step_time for p in repeats]
    step_s = median(times_s)
    sync_shares = [p.sync_time / p.step_time for p in repeats if p.sync_time is not None]
    optimizer_share = median_of_known(
        p.optimizer_time and p.optimizer_time / p.step_time for p in repeats
    )
    return MergedPoint(
        **{name: getattr(repeats[0], name) for name in RunRecord.model_fields},
        step_time=step_s,
        sync_time=step_s * median(sync_shares) if sync_shares else None,
        data_time=median_of_known(p.data_time for p in repeats),
        optimizer_time=optimizer_share and step_s * optimizer_share,
        passes=repeats[0].passes,
        peak_memory_bytes=median_of_known(p.peak_memory_bytes for p in repeats),
        power_w=median_of_known(p.power_w for p in repeats),
        repeats=len(repeats),
        repeat_range_s=_disagreement_s(times_s) if len(repeats) > 1 else None,
    )


def behind_loaders(point: MergedPoint) -> MergedPoint:
    """A point whose loaders work ahead. While they set the pace, the optimizer costs nothing."""
    if not (point.optimizer_time and point.data_time):
        return point
    optimizer_s = max(0.0, point.optimizer_time - point.data_time)
    return point.model_copy(update={"optimizer_time": optimizer_s})


def median_of_known(values: Iterable[float | None]) -> float | None:
    """The median of the values that are not None, or None if there are none."""
    known = [value for value in values if value is not None]
    return median(known) if known else None


def _disagreement_s(times_s: Sequence[float]) -> tuple[float, float] | None:
    """The quickest and the slowest repeat, if they are far apart. Of many, the middle 90% count."""
    quick_s, slow_s = np.quantile(times_s, [0.05, 0.95], method="nearest").tolist()
    return (quick_s, slow_s) if slow_s > _DISAGREEING_RATIO * quick_s else None


def with_repeat_noise(model: ScalingModel, points: Sequence[MergedPoint]) -> ScalingModel:
    """The model with more noise if repeats usually disagree, as then any other run would too."""
    distances = [
        float(np.abs(np.log(np.divide(p.repeat_range_s or p.step_time, p.step_time))).max())
        for p in points
        if p.repeats > 1
    ]
    if not (usual := median_of_known(distances)):
        return model
    noise = float(np.hypot(model.step_noise, usual / Z90 / STUDENT_T_WIDENING))
    return model.model_copy(update={"step_noise": noise})


def repeat_warnings(points: Sequence[MergedPoint], device: str | None) -> Iterator[Diagnostic]:
    """A warning that quotes the point whose repeats disagree the most, if any do."""
    ranges = [(*p.repeat_range_s, p) for p in points if p.repeat_range_s]
    if ranges:
        quick_s, slow_s, worst = max(ranges, key=lambda one: one[1] / one[0])
        counts = {"count": len(ranges), "points": len(points), "batch": worst.local_batch}
        times = {"quick_s": quick_s, "slow_s": slow_s, "ratio": slow_s / quick_s}
        devices = device_count(worst.gpus, device, worst.nodes)
        yield Diagnostic("fit.repeats_differ", WARNING, devices=devices, **counts, **times)


def coverage_of(config: ParallelConfig) -> Coverage:
    """How far these measured configurations reach."""
    return Coverage(
        min_local_batch=int(config.local_batch.min()),
        max_local_batch=int(config.local_batch.max()),
        min_gpus=int(config.gpus.min()),
        max_gpus_per_node=config.gpus_per_node.max(),
        max_gpus_on_one_node=int(config.gpus[config.nodes == 1].max(initial=0)),
        max_gpus_across_nodes=int(config.gpus[config.nodes > 1].max(initial=0)),
        max_nodes=int(config.nodes.max()),
        replica_gpus=int(np.max(config.tp)),
    )


def require_one_layout(points: Sequence[MergedPoint], source: str) -> None:
    """Raise unless every point is made of replicas of one size, or is one smaller replica."""
    most = max(points, key=lambda point: point.replica_gpus)
    for point in points:
        if point.replica_gpus != min(point.gpus, most.replica_gpus):
            raise InputError(
                f"{source}: a batch is shared by {most.replica_gpus} of {most.gpus} GPUs in one "
                f"run, and by {point.replica_gpus} of {point.gpus} in another. A profile has one "
                "layout. Give each its own file, or its own --name."
            )


def packing_of(points: Sequence[MergedPoint]) -> Packing | None:
    """How the points were packed onto nodes, unless they show what spreading does, or had no need.

    They show it if some GPU count ran on two node counts. There is no need with one GPU a node.
    """
    layouts = sorted({(p.gpus, p.nodes) for p in points})
    per_node = max(math.ceil(gpus / nodes) for gpus, nodes in layouts)
    if per_node == 1 or len({gpus for gpus, _ in layouts}) < len(layouts):
        return None
    spread = [(gpus, nodes) for gpus, nodes in layouts if nodes > fewest_nodes(gpus, per_node)]
    return Packing(gpus_per_node=per_node, exceptions=tuple(spread))


def fit_memory(
    points: Sequence[MergedPoint], measurements: Measurements, sharding: Sharding | None
) -> MemoryModel | None:
    """Fit a line to the highest peak memory at each batch, less any share of the sharded state.

    Returns None if memory was measured at fewer than two batches.
    """
    known = [(p.gpus, p.local_batch, p.peak_memory_bytes) for p in points if p.peak_memory_bytes]
    # Smaller replicas than the largest hold more on each GPU, by no rule that is known here.
    replica_gpus = max(p.replica_gpus for p in points)
    known = [one for one in known if one[0] >= replica_gpus]
    if len({batch for _, batch, _ in known}) < 2:
        return None
    gpus, batch, peak_bytes = np.array(known, float).T
    sharded_bytes = sharding.state_bytes if sharding else 0.0
    if sharded_bytes is None:  # a table does not say, so regress the peaks on 1 / gpus too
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
) -> BatchLimits:
    """A sharded model's largest local batch at each GPU count. What fits some GPUs fits more."""
    counts = sorted({point.gpus for point in points})
    largest = (max(p.local_batch for p in points if p.gpus == gpus) for gpus in counts)
    limits = list(zip(counts, accumulate(largest, max), strict=True))
    if min_gpus < counts[0] and memory and (predicted := memory.largest_batch(min_gpus)):
        least_batch = min(point.local_batch for point in points)
        limits.insert(0, (min_gpus, max(least_batch, min(predicted, limits[0][1]))))
    return tuple(limits)


def fewest_gpus(
    points: Sequence[MergedPoint], measurements: Measurements, memory: MemoryModel | None
) -> tuple[int, list[Diagnostic]]:
    """The fewest GPUs that hold a sharded model, and what had to be assumed to say so."""
    ran_on, replica_gpus = min((point.gpus, point.replica_gpus) for point in points)
    failed_on = [f.gpus for f in measurements.failures if f.kind == "out_of_memory"]
    if ran_on == replica_gpus or any(gpus < ran_on for gpus in failed_on):
        return ran_on, []
    if not (memory and memory.capacity_bytes and memory.sharded_bytes):
        return ran_on, [Diagnostic("fit.assumed_not_to_fit", ASSUMPTION, tried=ran_on)]
    least_batch = min(point.local_batch for point in points)
    room_bytes = memory.capacity_bytes - memory.fixed_bytes - memory.sample_bytes * least_batch
    gpus = min(ran_on, math.ceil(memory.sharded_bytes / room_bytes)) if room_bytes > 0 else ran_on
    gpus += -gpus % replica_gpus
    return gpus, [Diagnostic("fit.predicted_to_fit", ASSUMPTION, tried=ran_on, gpus=gpus)]


def _capacity_bytes(measurements: Measurements) -> int | None:
    if not (setup := measurements.setup):
        return None
    limits = setup.hardware.device_memory_bytes, setup.workload.memory_limit_bytes
    return min(filter(None, limits), default=None)
