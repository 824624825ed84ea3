"""The search for the smallest cluster that meets a target."""

import math
from collections.abc import Mapping

from elastic.profiles.batching import fewest_nodes

_MOST_TIMES_TODAY = 8
_MOST_GUESSES = 4  # that fail to halve the range, or a curve that bends sharply is crept along


def next_size(
    excess: Mapping[int, float], least_gpus: int, today_gpus: int, gpus_per_node: int
) -> int | None:
    """The cluster to try next, in whole nodes, or None when the search is over.

    `excess` has, for each size in the order tried, how far it misses the target: 0 or less if it
    meets it. The search ends on a size that meets it, where the next smaller does not or is below
    `least_gpus`.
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
    lowest = first if too_few else max(first, 2 * last // 3)
    guess = _crossing(excess) / gpus_per_node
    if _is_creeping(excess) or not first - 1 <= guess <= enough / gpus_per_node:
        guess = (first + last) / 2 if too_few else lowest
    return min(max(round(guess), lowest), last) * gpus_per_node


def _crossing(excess: Mapping[int, float]) -> float:
    """Where the line through the two nearest misses meets the target, or else NaN."""
    nearest = sorted(excess.items(), key=lambda tried: abs(tried[1]))
    (a, miss_a), (b, miss_b) = (nearest * 2)[:2]
    if not 0 < abs(miss_b - miss_a) < math.inf:
        return math.nan
    # Times go roughly as a power of the size.
    return a * math.exp(min(1.0, math.log(b / a) * miss_a / (miss_a - miss_b)))


def _is_creeping(excess: Mapping[int, float]) -> bool:
    def open_gpus(tried: Mapping[int, float]) -> float:
        enough = smallest_meeting(tried) or math.inf
        return enough - max((gpus for gpus in tried if gpus < enough), default=0)

    return 2 * open_gpus(excess) > open_gpus(dict(list(excess.items())[:-_MOST_GUESSES]))


def smallest_meeting(excess: Mapping[int, float]) -> int | None:
    return min((gpus for gpus, missed_by in excess.items() if missed_by <= 0), default=None)
