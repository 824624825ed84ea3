"""Which batch sizes and message sizes to measure. Nothing here touches a worker."""

import math
from collections.abc import Iterable, Sequence

from elastic.profiles.measurements import BatchLimit, Point

SMALLEST_BATCH = 2  # batch normalisation cannot train on one sample
USUAL_TOP = {"cuda": 256, "cpu": 64}
"""Of the ladder, where the largest batch that fits is not known."""
_LARGEST_BATCH = 65_536
_BRACKET = 1 / 16
_MEMORY_MARGIN = 0.9


def next_trial(limit: BatchLimit, *, is_dear: bool = False) -> int | None:
    """The next batch to try in the search for the largest: double, then bisect to within 1/16.

    Where each trial starts a script anew, it goes up fourfold from 8, and ends within a half.
    """
    first, growth, bracket = (8, 4, 1 / 2) if is_dear else (SMALLEST_BATCH, 2, _BRACKET)
    if limit.too_large is None:
        return max(first, growth * limit.fits) if limit.fits < _LARGEST_BATCH else None
    if limit.too_large - limit.fits <= max(1, bracket * limit.fits):
        return None
    return (limit.fits + limit.too_large) // 2


def batch_ladder(limit: BatchLimit | None, cuda: bool, least: int = SMALLEST_BATCH) -> list[int]:
    """Powers of two, topped by a batch near the largest that fits if that is known.

    The small ones matter too: they are what a fixed global batch leaves each of many GPUs.
    """
    if limit is None or not limit.fits:
        top = USUAL_TOP["cuda" if cuda else "cpu"] * least // SMALLEST_BATCH
    else:
        # Several ranks, or tuned kernels, need a little more memory than the trial did.
        top = max(min(limit.fits, 2 * SMALLEST_BATCH), int(_MEMORY_MARGIN * limit.fits))
        top -= top % 8 if top > 32 else 0
    powers = [2**power for power in range(top.bit_length()) if least <= 2**power <= top / 1.2]
    powers = powers or [1] * (top > 1)  # a fit needs two
    return [*powers, top]


def distance(batch: int, others: Iterable[int]) -> float:
    """To the nearest of them, as a ratio."""
    return min(max(batch / other, other / batch) for other in others)


def guess_step_s(points: Sequence[Point], local_batch: int) -> float:
    """A cautious guess from the nearest point, good enough to share out the budget."""
    if not points:
        return 0.0
    near = min(points, key=lambda p: (abs(math.log(local_batch / p.local_batch)), -p.gpus))
    return near.step_time * max(1.0, local_batch / near.local_batch)


def message_sizes_bytes(gradient_bytes: int, cuda: bool, *, sharded: bool = False) -> list[int]:
    """The gradient's size first, then from latency-bound messages to bandwidth-bound ones."""
    powers = (12, 15, 18, 21, 24, 26, 28) if cuda else (12, 16, 20, 24)
    if sharded:  # the gradients need not fit one device
        gradient_bytes = min(gradient_bytes, 2 ** powers[-1])
    return list(dict.fromkeys([gradient_bytes, *(2**power for power in powers)]))
