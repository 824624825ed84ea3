"""More than two tries: sizes a₁ < a₂ < ... < M hold a₁·T + a₂·S(a₁) + ... + M·S(the one before)."""

import numpy as np

from elastic.sizing.histogram import Histogram

_MOST_RUNGS = 256


def best_ladder(
    tasks: Histogram, maximum: float, least_first: float, most_tries: int
) -> tuple[float, ...]:
    """By dynamic programming. It is exact for up to 256 distinct sizes, and thins any more."""
    rungs = _candidates(tasks)
    rungs = rungs[tasks.sizes[rungs] < maximum]
    sizes, above_s = np.r_[tasks.sizes[rungs], maximum], np.r_[tasks.time_above_s[rungs], 0]
    # step[i, j]: what it costs to try j after i. To stay at i is free, and makes a shorter ladder.
    step = np.where(sizes[:, None] < sizes, above_s[:, None] * sizes, np.inf)
    np.fill_diagonal(step, 0)
    held = np.where(sizes >= least_first, sizes * tasks.times_s.sum(), np.inf)
    came_from = []
    for _ in range(most_tries - 1):
        through = held[:, None] + step
        came_from.append(len(sizes) - 1 - through[::-1].argmin(axis=0))  # ties go to the larger
        held = through.min(axis=0)
    path = [len(sizes) - 1]
    for earlier in reversed(came_from):
        path.append(earlier[path[-1]])
    return tuple(sorted(set(sizes[path].tolist())))


def _candidates(tasks: Histogram) -> np.ndarray:
    """Half spread over the sizes, and half over the tasks' time."""
    count = len(tasks.sizes)
    if count <= _MOST_RUNGS:
        return np.arange(count)
    shares, time_s = np.linspace(0, 1, _MOST_RUNGS // 2), np.cumsum(tasks.times_s)
    by_time = np.searchsorted(time_s, shares * time_s[-1])
    return np.unique(np.r_[np.rint(shares * (count - 1)).astype(int), by_time])
