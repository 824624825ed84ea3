"""The search for the smallest cluster that meets a target."""

import math
from collections.abc import Mapping

from elastic.profiles.batching import fewest_nodes

_MOST_TIMES_TODAY = 8
_LEAST_STEP = 0.2  # of the bracket, or a curve that bends sharply would be crept along


def next_size(
    excess: Mapping[int, float], least_gpus: int, today_gpus: int, gpus_per_node: int
) -> int | None:
    """The cluster to try next, in whole nodes, or None when the search is over.

    `excess` has, for each size tried, how far it misses the target: 0 or less if it meets it. The
    search ends on a size that meets it, where the next smaller does not or is below `least_gpus`.
    """
    least_nodes = fewest_nodes(least_gpus, gpus_per_node)
    enough = smallest_meeting(excess)
    if enough is None:
        most = max(excess)
        return (
            None
            if most >= _MOST_TIMES_TODAY * today_gpus
            else 2 * fewest_nodes(most, gpus_per_node) * gpus_per_node
        )
    too_few = max((gpus for gpus in excess if gpus < enough), default=None)
    first = max(least_nodes, (too_few or 0) // gpus_per_node + 1)
    last = (enough - 1) // gpus_per_node
    if first > last:
        return None
    if too_few is None:
        return max(first, 2 * last // 3) * gpus_per_node
    span = excess[too_few] - excess[enough]
    share = excess[too_few] / span if math.isfinite(span) and excess[enough] < 0 else 0.5
    guess = too_few + (enough - too_few) * min(max(share, _LEAST_STEP), 1 - _LEAST_STEP)
    return min(max(round(guess / gpus_per_node), first), last) * gpus_per_node


def smallest_meeting(excess: Mapping[int, float]) -> int | None:
    return min((gpus for gpus, missed_by in excess.items() if missed_by <= 0), default=None)
