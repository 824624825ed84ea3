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


def replicas_on(gpus: Any, replica_gpus: int) -> Any:
    """The whole replicas, of `replica_gpus` each, that so many GPUs hold. There is at least one."""
    return gpus if replica_gpus == 1 else np.maximum(gpus // replica_gpus, 1)


def is_whole_replicas(gpus: Any, replica_gpus: int) -> Any:
    """Whether a count of GPUs is one replica, or is filled by replicas with none left over."""
    return (gpus <= replica_gpus) | (gpus % replica_gpus == 0)


def round_up_to_replicas(gpus: int, replica_gpus: int) -> int:
    """The least count, from `gpus` up, that `is_whole_replicas`."""
    return gpus if gpus <= replica_gpus else gpus + -gpus % replica_gpus


def local_range_on(gpus: ArrayLike, usual: tuple[int, int], limits: BatchLimits) -> LocalRange:
    """The range of local batches on these GPU counts, which is `usual` if there are no `limits`.

    A model that is sharded over more GPUs leaves room for a larger batch on each.
    """
    if not limits:
        return usual
    counts, largest = np.transpose(limits)
    return usual[0], largest[np.searchsorted(counts[1:], gpus, side="right")]


def split_batch(batch: Counts, replicas: Counts | int, most_local: Any) -> tuple[Counts, Counts]:
    """Split a global batch into a local batch, and the fewest passes that fit in memory."""
    per_replica = -(-batch // replicas)
    passes = -(-per_replica // most_local)
    return -(-per_replica // passes), passes


def is_runnable(batch: Ints, gpus: Ints, local_range: LocalRange, replica_gpus: int) -> Bools:
    """Whether a global batch gives whole replicas a sample each, at a local batch within range."""
    least, most = local_range
    replicas = replicas_on(gpus, replica_gpus)
    local_batch, _ = split_batch(batch, replicas, most)
    is_split: Bools = (local_batch >= least) & (batch >= replicas)
    return is_split if replica_gpus == 1 else is_split & is_whole_replicas(gpus, replica_gpus)


def candidate_batches(
    replicas: Ints, batch_range: tuple[int, int], local_range: tuple[int, int]
) -> Ints:
    """Global batches worth comparing, a row for each count of replicas. Some may not run."""
    low, high = batch_range
    if low == high:
        return np.full((len(replicas), 1), low)
    counts = replicas[:, None]
    # Samples for each one: across the global range, in whole full passes, and in a single pass.
    spread = np.geomspace(low, high, _CANDIDATES_PER_RANGE).round().astype(np.int64) // counts
    full_passes = local_range[1] * np.maximum(1, spread // local_range[1])
    one_pass = np.geomspace(*local_range, _CANDIDATES_PER_RANGE).round().astype(np.int64)
    per_replica = np.hstack([spread, full_passes, np.tile(one_pass, (len(replicas), 1))])
    batches = np.hstack([per_replica * counts, np.full_like(counts, high)])
    return np.sort(np.clip(batches, low, high), axis=1)
