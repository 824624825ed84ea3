"""How a global batch is split into passes on each GPU, and which batches are worth trying."""

from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from elastic.common.tables import Bools, Ints

LocalRange: TypeAlias = tuple[int, Any]
"""The least and the largest local batch. The second may be an array, by GPU count."""
BatchLimits: TypeAlias = tuple[tuple[int, int], ...]
"""For a sharded model: from each GPU count on, the largest local batch known to fit."""
Counts = TypeVar("Counts", int, Ints)

_CANDIDATES_PER_RANGE = 16


def fewest_nodes(gpus: Counts, gpus_per_node: int) -> Counts:
    """The nodes that these GPUs take, when each node is filled before the next is used."""
    return -(-gpus // gpus_per_node)


def local_range_on(gpus: ArrayLike, usual: tuple[int, int], limits: BatchLimits) -> LocalRange:
    """The range of local batches on these GPU counts, which is `usual` if there are no `limits`.

    A model that is sharded over more GPUs leaves room for a larger batch on each.
    """
    if not limits:
        return usual
    counts, largest = np.transpose(limits)
    return usual[0], largest[np.searchsorted(counts[1:], gpus, side="right")]


def split_batch(batch: Counts, gpus: Counts | int, max_local_batch: Any) -> tuple[Counts, Counts]:
    """Split a global batch into a local batch, and the fewest passes that fit in memory."""
    per_gpu = -(-batch // gpus)
    passes = -(-per_gpu // max_local_batch)
    return -(-per_gpu // passes), passes


def is_runnable(batch: Ints, gpus: Ints, local_range: LocalRange) -> Bools:
    """Whether a global batch gives every GPU a sample, and a local batch within the range."""
    least, most = local_range
    local_batch, _ = split_batch(batch, gpus, most)
    return (local_batch >= least) & (batch >= gpus)


def candidate_batches(
    gpus: Ints, batch_range: tuple[int, int], local_range: tuple[int, int]
) -> Ints:
    """Global batches worth comparing, a row for each GPU count. Some may not be runnable."""
    low, high = batch_range
    if low == high:
        return np.full((len(gpus), 1), low)
    counts = gpus[:, None]
    # Samples for each GPU: across the global range, in whole full passes, and in a single pass.
    spread = np.geomspace(low, high, _CANDIDATES_PER_RANGE).round().astype(np.int64) // counts
    full_passes = local_range[1] * np.maximum(1, spread // local_range[1])
    one_pass = np.geomspace(*local_range, _CANDIDATES_PER_RANGE).round().astype(np.int64)
    per_gpu = np.hstack([spread, full_passes, np.tile(one_pass, (len(gpus), 1))])
    batches = np.hstack([per_gpu * counts, np.full_like(counts, high)])
    return np.sort(np.clip(batches, low, high), axis=1)
