"""Recognising batches that come sorted by length, of which a few say little about the rest.

Transformers' `group_by_length` sorts the samples of each 50 steps from the longest. So the lengths
fall slowly and then jump back, and only a whole **cycle** from jump to jump has the true mean.
Each function takes the tokens a sample of a series of steps.
"""

from collections.abc import Sequence

import numpy as np

from elastic.common.tables import Floats

MOST_STEPS = 128
"""How long timing goes on for a cycle's sake."""
_LEAST_MOVES = 8  # one way. Shuffled batches make so many about once in 2,000 series
_CONTRARY_SHARE = 0.1  # of the moves, besides one jump


def may_be_sorted(lengths: Sequence[float]) -> bool:
    """Whether the lengths have so far moved nearly all one way."""
    moves = np.diff(_falling(lengths))
    falls, rises = (moves < 0).sum(), (moves > 0).sum()
    return bool(falls and rises <= 1 + _CONTRARY_SHARE * falls)


def is_sorted(lengths: Sequence[float]) -> bool:
    """Whether they have done so for too long to be chance."""
    return may_be_sorted(lengths) and bool((np.diff(_falling(lengths)) < 0).sum() >= _LEAST_MOVES)


def steps_in_whole_cycles(lengths: Sequence[float]) -> int:
    """How many of the first steps make whole cycles. It is 0 unless the lengths are sorted."""
    if not is_sorted(lengths):
        return 0
    falling = _falling(lengths)
    tops = np.flatnonzero(np.diff(falling) > np.ptp(falling) / 2) + 1
    if len(tops) != 1:
        return int(np.ptp(tops)) if len(tops) else 0
    # After one jump, a cycle is over when the lengths are back at the first.
    (back,) = np.nonzero(falling[tops[0] :] <= falling[0])
    steps = int(tops[0] + back[0]) if back.size else 0
    return steps if steps > _LEAST_MOVES else 0


def _falling(lengths: Sequence[float]) -> Floats:
    """The lengths, with their signs turned if they mostly rise."""
    series = np.asarray(lengths, float)
    return -series if np.sign(np.diff(series)).sum() > 0 else series
