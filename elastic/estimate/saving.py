"""Making a profile from an estimate, for `advise`, `replay` and `run`."""

from dataclasses import replace

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, Diagnostic
from elastic.common.errors import InputError
from elastic.estimate.results import Layout, TrainingEstimate
from elastic.estimate.runs import Runs
from elastic.estimate.search import MOST_GPUS, TIGHT_SHARE
from elastic.fit import fit
from elastic.fit.advice import powers_of_two
from elastic.profiles.measurements import Measurements, Point, Sharding
from elastic.profiles.profile import Profile

_LEAST_REACH_GPUS, _REACH_FACTOR = 64, 8  # the profile reaches the further of these
_MOST_LOCAL_BATCH = 256


def to_profile(found: TrainingEstimate, name: str) -> Profile:
    """A profile of the recommended layout, on any number of replicas. Its basis is `estimated`.

    Args:
        found: The result of `estimate`.
        name: The profile's name. It is not yet saved.

    Raises:
        InputError: If no layout fits.
    """
    if not found.layouts:
        raise InputError(f"No layout fits, so there is no profile to save as {name}. Drop --name.")
    best, job = found.layouts[0], found.job
    runs = _fitting_runs(found, best)
    points, ranges_s = _points(found, runs)
    trained = (
        runs.shape.layers * runs.trained_layer_weights
        if job.stack.lora_rank
        else job.model.parameters
    )
    gradient_bytes, sharding = runs.gradient_element_bytes * trained, None
    if best.config.sharding != "none":
        sharding = Sharding.usual(gradient_bytes, 2 * job.model.parameters, best.config.sharding)
    measurements = Measurements(
        parameters=job.model.parameters,
        trainable_parameters=trained,
        gradient_bytes=gradient_bytes,
        flops_per_sample=float(best.run.model_flops()[0]) / job.batch,
        tokens_per_sample=job.seq_len,
        sharding=sharding,
        points=tuple(points),
    )
    source = f"an estimate of {job.model.name} on {best.gpu.name}"
    profile = fit(measurements, name=name, source=source, min_gpus=points[0].gpus)

    estimated = {"basis": "estimated", "outlier": False}
    largest_batches = {point.gpus: point.local_batch for point in points}  # they are in order
    layout = {key: getattr(best.config, key) for key in ("tp", "pp", "sharding", "checkpointing")}
    kept = Diagnostic("estimate.saved_layout", ASSUMPTION, seq_len=job.seq_len, **layout)
    update = {
        "gpu_type": best.gpu.name,
        "planned_batch": job.batch,
        "validation": None,
        "assumptions": (str(kept),),
        "bandwidths": (),
        "safe_batch": None if sharding else min(largest_batches.values()),
        "points": tuple(
            point.model_copy(update=estimated | {"predicted_range_s": range_s})
            for point, range_s in zip(profile.points, ranges_s, strict=True)
        ),
    }
    return profile.model_copy(update=update)


def _fitting_runs(found: TrainingEstimate, best: Layout) -> Runs:
    """The layout on doubling counts of replicas and doubling local batches, wherever it fits."""
    config = best.config
    replica_gpus = config.tp * config.pp
    most = min(max(_LEAST_REACH_GPUS, _REACH_FACTOR * config.gpus), MOST_GPUS)
    counts = {config.gpus, *(replica_gpus * n for n in powers_of_two(most // replica_gpus))}
    # A profile takes the largest batch that it has, and a pipeline needs many small passes.
    largest = config.local_batch if config.pp > 1 else _MOST_LOCAL_BATCH
    batches = {config.local_batch, *powers_of_two(largest)}
    gpus, local_batch = np.array([(n, b) for n in sorted(counts) for b in sorted(batches)], float).T
    ones = np.ones(len(gpus))
    grid = replace(
        config,
        gpus=gpus,
        nodes=np.ceil(gpus / best.gpu.gpus_per_node),
        local_batch=local_batch,
        accumulation=ones * max(config.accumulation, config.pp),
        tp=ones * config.tp,
        pp=ones * config.pp,
    )
    runs = replace(best.run, config=grid, seq_len=ones * found.job.seq_len)
    most_bytes = max(TIGHT_SHARE * best.usable_bytes, best.peak_memory_bytes + 1)
    return runs.take(found.estimator.estimate(runs).peak_memory_bytes <= most_bytes)


def _points(found: TrainingEstimate, runs: Runs) -> tuple[list[Point], list[tuple[float, float]]]:
    """Each run as a step of one pass, which is how a profile keeps it; and that step's interval."""
    config, ones = runs.config, np.ones(len(runs.seq_len))
    one, two = (
        found.estimator.estimate(replace(runs, config=replace(config, accumulation=passes * ones)))
        for passes in (1, 2)
    )
    peak_bytes = found.estimator.estimate(runs).peak_memory_bytes
    # All that a second pass does not repeat counts as the optimizer's, even a pipeline's bubble.
    once_s, sync_s = 2 * one.step_time - two.step_time, one.step_parts.data_parallelism
    if config.syncs_every_pass:
        sync_s = two.step_parts.data_parallelism - sync_s
    else:
        once_s = once_s - sync_s
    points = [
        Point(
            gpus=int(config.gpus[row]),
            nodes=int(config.nodes[row]),
            local_batch=int(config.local_batch[row]),
            tp=int(config.tp[row]),
            pp=int(config.pp[row]),
            step_time=one.step_time[row],
            sync_time=max(0, sync_s[row]),
            optimizer_time=max(0, once_s[row]),
            peak_memory_bytes=round(peak_bytes[row]),
            device="cuda",
        )
        for row in range(len(ones))
    ]
    return points, list(zip(one.low.tolist(), one.high.tolist(), strict=True))
