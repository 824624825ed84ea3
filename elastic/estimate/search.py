"""Searching the layouts that can run a job at its global batch, on one type of GPU."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from elastic.common.tables import Floats
from elastic.estimate.architectures import Model
from elastic.estimate.estimator import Estimator, RunEstimates
from elastic.estimate.memory import peak_memory, usable_bytes
from elastic.estimate.runs import Kernels, Runs, Stack
from elastic.profiles.gpu_types import GpuType
from elastic.profiles.parallel import Checkpointing, Numbers, ParallelConfig, ShardingStage

Framework: TypeAlias = Literal["transformers", "torchtitan", "megatron"]

MOST_GPUS = 4096
"""The largest count that is searched, unless the user names one."""
NEAR_TIE = 1.05
"""Layouts that are within this factor of each other cannot be told apart."""
TIGHT_SHARE = 0.95
"""A run that needs more than this share of the usable memory may run out after all."""
_MOST_STAGES, _MOST_MICRO_BATCH = 64, 1024
_KEPT_FOR_A_COUNT = 10
_SHARDINGS_FROM_SIMPLEST = ("none", "zero1", "fsdp", "zero2")


class _Abilities(NamedTuple):
    """What a framework's own settings can do."""

    kernels: Kernels
    shardings: tuple[Literal["none"] | ShardingStage, ...]
    checkpointings: tuple[Checkpointing, ...]


_ABILITIES: dict[Framework, _Abilities] = {
    "transformers": _Abilities("eager", ("none", "fsdp", "zero2"), ("none", "full")),
    "torchtitan": _Abilities("eager", ("fsdp", "zero2"), ("none", "selective", "full")),
    "megatron": _Abilities("fused", ("none", "zero1"), ("none", "full")),
}


@dataclass(frozen=True)
class Job:
    """What is to be trained, apart from where."""

    model: Model
    stack: Stack
    frameworks: tuple[Framework, ...]
    seq_len: int
    batch: int
    """The sequences of a step, over all the GPUs."""


class Candidate(NamedTuple):
    """One layout, as a row of the runs that were estimated with it."""

    framework: Framework
    runs: Runs
    estimates: RunEstimates
    row: int

    @property
    def config(self) -> ParallelConfig:
        """The layout, with whole numbers for its counts."""
        config = self.runs.config
        names = "gpus", "nodes", "local_batch", "accumulation", "tp", "pp"
        counts: dict[str, Numbers] = {name: int(getattr(config, name)[self.row]) for name in names}
        return replace(config, **counts)


class Found(NamedTuple):
    """The outcome of a search, by count of GPUs. A count that has no layout is in neither."""

    fitting: dict[int, list[Candidate]]
    """The best few layouts that fit."""
    too_large: dict[int, Candidate]
    """Where none fits, the layout that needs least memory."""


def usual_counts(gpu: GpuType, batch: int) -> list[int]:
    """The counts worth trying: 1, 2, 3, 4, 6, 8... nodes, parts of one, and batch divisors."""
    per_node = gpu.gpus_per_node
    doublings = [2**power for power in range(MOST_GPUS.bit_length())]
    counts = {count for count in doublings if count < per_node}
    counts |= {per_node * nodes * factor for nodes in doublings for factor in (1, 3)}
    counts |= {n for n in _divisors(batch, MOST_GPUS) if n < per_node or n % per_node == 0}
    return sorted(count for count in counts if count <= MOST_GPUS)


def complexity(config: ParallelConfig) -> tuple[int, ...]:
    """A key that sorts layouts from the easiest to set up and to keep running."""
    splits = config.pp > 1, config.tp > 1, config.nodes > 1
    sharding = _SHARDINGS_FROM_SIMPLEST.index(config.sharding)
    return *splits, sharding, config.checkpointing != "none", config.gpus, config.tp * config.pp


def search(job: Job, gpu: GpuType, counts: Sequence[int], estimator: Estimator) -> Found:
    """Estimate every layout of the job on each count of GPUs, and keep those worth showing."""
    groups = [
        (framework, runs, estimator.estimate(runs))
        for framework in job.frameworks
        for runs in _every_run(job, framework, gpu, counts)
    ]
    found = Found({}, {})
    if not groups:
        return found
    sizes = [len(runs.seq_len) for _, runs, _ in groups]
    group_of = np.repeat(np.arange(len(groups)), sizes)
    row_of = np.concatenate([np.arange(size) for size in sizes])
    gpus, tp, pp, step_s, fullness = np.hstack([_sort_keys(*group[1:]) for group in groups])

    def candidate(index: int) -> Candidate:
        framework, runs, estimates = groups[group_of[index]]
        return Candidate(framework, runs, estimates, int(row_of[index]))

    for count in np.unique(gpus).astype(int).tolist():
        own = np.flatnonzero(gpus == count)
        if not (fitting := own[fullness[own] <= 1]).size:
            found.too_large[count] = candidate(own[fullness[own].argmin()])
            continue
        fitting = fitting[np.lexsort([step_s[fitting], fullness[fitting] > TIGHT_SHARE])]
        # Of layouts that differ only in their micro-batch, the first is enough.
        kinds = np.c_[group_of[fitting], tp[fitting], pp[fitting]]
        best = fitting[np.sort(np.unique(kinds, axis=0, return_index=True)[1])]
        is_near = (step_s[best] <= NEAR_TIE * step_s[best[0]]) & (fullness[best] <= TIGHT_SHARE)
        near = best[is_near].tolist()
        simplest = min(near, key=lambda index: complexity(candidate(index).config), default=best[0])
        kept = dict.fromkeys([simplest, *best[:_KEPT_FOR_A_COUNT]])
        found.fitting[count] = list(map(candidate, kept))
    return found


def fewest_that_fit(
    job: Job, gpu: GpuType, counts: Sequence[int], estimator: Estimator
) -> int | None:
    """The least of these counts on which some layout of the job fits, or None."""
    fitting = []
    for framework in job.frameworks:
        for runs in _every_run(job, framework, gpu, counts):
            fits = peak_memory(runs, estimator.constants).total_bytes <= usable_bytes(gpu)
            fitting += runs.config.gpus[fits].tolist()
    return int(min(fitting)) if fitting else None


def _sort_keys(runs: Runs, estimates: RunEstimates) -> Floats:
    config, fullness = runs.config, estimates.peak_memory_bytes / estimates.usable_bytes
    return np.array([config.gpus, config.tp, config.pp, estimates.step_time, fullness])


def _every_run(
    job: Job, framework: Framework, gpu: GpuType, counts: Sequence[int]
) -> Iterator[Runs]:
    """The runs that a framework can make, for each kind of its sharding and checkpointing."""
    abilities = _ABILITIES[framework]
    if not (splits := list(_splits(job, framework, gpu, counts))):
        return
    gpus, micro_batch, accumulation, tp, pp = np.array(splits, dtype=float).T
    nodes, has_replicas = np.ceil(gpus / gpu.gpus_per_node), gpus > tp * pp
    stack = replace(
        job.stack, kernels=abilities.kernels, sequence_parallel=framework != "transformers"
    )
    for sharding, checkpointing in product(abilities.shardings, abilities.checkpointings):
        config = ParallelConfig(
            gpus, nodes, micro_batch, accumulation, tp, pp, sharding, checkpointing
        )
        runs = Runs(job.model.shape, stack, gpu, config, np.full(len(gpus), float(job.seq_len)))
        # With one replica all shardings are alike, and in a pipeline so are FSDP's two.
        is_distinct = has_replicas | (sharding == abilities.shardings[0])
        if sharding == "zero2":
            is_distinct &= pp == 1
        if is_distinct.any():
            yield runs.take(is_distinct)


def _splits(
    job: Job, framework: Framework, gpu: GpuType, counts: Sequence[int]
) -> Iterator[tuple[int, int, int, int, int]]:
    """Each GPU count, micro-batch, accumulation, `tp` and `pp` that make exactly the batch."""
    shape, degrees = job.model.shape, [(1, 1)]
    if framework != "transformers":
        tps = _divisors(
            math.gcd(shape.kv_heads, shape.ffn, job.seq_len, gpu.gpus_per_node), shape.heads
        )
        pps = set(_divisors(shape.layers, _MOST_STAGES))
        uneven = _divisors(_MOST_STAGES, shape.layers)
        pps |= {pp for pp in uneven if framework == "torchtitan" or end_layers(shape.layers, pp)}
        degrees = list(product(tps, sorted(pps)))
        if "transformers" in job.frameworks:
            degrees.remove((1, 1))
    micro_batches = _divisors(job.batch, _MOST_MICRO_BATCH)
    for gpus, (tp, pp) in product(counts, degrees):
        replicas, spare_gpus = divmod(gpus, tp * pp)
        if spare_gpus or job.batch % replicas:
            continue
        for micro_batch in micro_batches:
            accumulation, spare_sequences = divmod(job.batch // replicas, micro_batch)
            if not spare_sequences and accumulation >= pp:  # fewer passes cannot fill a pipeline
                yield gpus, micro_batch, accumulation, tp, pp


def end_layers(layers: int, stages: int) -> tuple[int, int] | None:
    """The layers of a pipeline's first and last stages, if the others must all have as many.

    That is Megatron's rule. It is None if the others would leave too few for both.
    """
    left = layers - (stages - 2) * math.ceil(layers / stages)
    return (math.ceil(left / 2), left // 2) if left >= 2 else None


def _divisors(number: int, most: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, most) + 1) if number % divisor == 0]
