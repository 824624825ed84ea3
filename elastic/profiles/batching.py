"""How a global batch becomes passes on each GPU."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from elastic.common.tables import Bools, Floats, Ints

# (gpus, nodes, local batch) -> (step time, the part of it that communication adds), in seconds.
StepTimes: TypeAlias = Callable[[ArrayLike, ArrayLike, ArrayLike], tuple[Floats, Floats]]
LocalRange: TypeAlias = tuple[int, Any]
"""The least and the largest local batch. The second may be an array, by GPU count."""
BatchLimits: TypeAlias = tuple[tuple[int, int], ...]
"""For a sharded model: from each GPU count on, the largest local batch known to fit."""
Counts = TypeVar("Counts", int, Ints)

_SPREAD_BATCHES = 16
_ONE_PASS_BATCHES = 16


def fewest_nodes(gpus: Counts, gpus_per_node: int) -> Counts:
    return -(-gpus // gpus_per_node)


def local_range_on(gpus: ArrayLike, usual: tuple[int, int], limits: BatchLimits) -> LocalRange:
    """Sharded over more GPUs, a model leaves room for a larger batch on each."""
    if not limits:
        return usual
    counts, largest = np.transpose(limits)
    return usual[0], largest[np.searchsorted(counts[1:], gpus, side="right")]


def split_batch(batch: Counts, gpus: Counts | int, max_local_batch: Any) -> tuple[Counts, Counts]:
    """The samples of one pass on one GPU, and the fewest passes that fit in memory."""
    per_gpu = -(-batch // gpus)
    passes = -(-per_gpu // max_local_batch)
    return -(-per_gpu // passes), passes


def iteration_s(step_s: Floats, sync_s: Floats, passes: Ints, *, sharded: bool) -> Floats:
    """Gradients are accumulated, so only the last pass communicates. Under FSDP, each does."""
    return passes * step_s if sharded else step_s + (passes - 1) * (step_s - sync_s)


def is_runnable(batch: Ints, gpus: Ints, local_range: LocalRange) -> Bools:
    """Whether every GPU gets a sample, and the local batch stays within the range."""
    least, most = local_range
    return (split_batch(batch, gpus, most)[0] >= least) & (batch >= gpus)


def candidate_batches(
    gpus: Ints, batch_range: tuple[int, int], local_range: tuple[int, int]
) -> Ints:
    """Global batches worth comparing, a row for each GPU count. Some may not be runnable."""
    low, high = batch_range
    if low == high:
        return np.full((len(gpus), 1), low)
    counts = gpus[:, None]
    spread = np.geomspace(low, high, _SPREAD_BATCHES).round().astype(np.int64) // counts
    one_pass = np.geomspace(*local_range, _ONE_PASS_BATCHES).round().astype(np.int64)
    full_passes = local_range[1] * np.maximum(1, spread // local_range[1])
    per_gpu = np.hstack([spread, full_passes, np.tile(one_pass, (len(gpus), 1))])
    batches = np.hstack([per_gpu * counts, np.full_like(counts, high)])
    return np.sort(np.clip(batches, low, high), axis=1)
