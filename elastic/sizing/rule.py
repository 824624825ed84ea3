"""Choosing the sizes that a new task tries, from past tasks and within the user's constraints."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from elastic.common.tables import Floats
from elastic.sizing.first_allocation import Histogram, Mode, round_up
from elastic.sizing.samples import Sample
from elastic.sizing.usage import Flag

# These four were chosen on made-up usage; benchmarks/sizing.py scores the result.
_HEADROOM_STANDARD_ERRORS = 0.6  # the default headroom, in standard errors of the log peak
_PRIOR_SPREAD = 0.3  # the standard deviation of the log peak that is assumed with no evidence
_MAX_SPREAD = 0.5
_PRIOR_TASKS = 10  # with so many tasks, durations are shrunk halfway to their mean

_SIZES_PER_DOUBLING = 128  # the default resolution, which grows with the size
_TAIL_BINS = 12


@dataclass(frozen=True)
class _UpperBoundHistogram(Histogram):
    """A histogram whose S(a) is one standard error higher, so that a retry needs a clear gain."""

    tasks: int

    @property
    def time_above_s(self) -> Floats:
        total_s = float(self.times_s.sum())
        share: Floats = np.minimum(super().time_above_s / total_s, 1)
        return total_s * np.minimum(share + np.sqrt(share * (1 - share) / self.tasks), 1)


@dataclass(frozen=True)
class FittedRule:
    """A rule that has been fitted to some tasks, and gives the sizes that a new one should try."""

    histogram: Histogram
    mode: Mode
    maximum: float
    """The size of the last try."""
    min_first: float
    """The smallest first try that keeps to the rule's `max_retry_rate`."""
    median: float
    """The smallest size that holds half of the tasks."""
    headroom: float

    def tries(self, max_tries: int = 2) -> tuple[float, ...]:
        """The sizes to try in turn. They ascend, and the last is the maximum."""
        if max_tries == 1:
            return (self.maximum,)
        first = self.histogram.best_first_try(self.mode, self.maximum, self.min_first)
        if max_tries == 2:
            return tuple(sorted({first, self.maximum}))
        # A tiny first try costs almost nothing, but nearly every task would queue twice for it.
        min_first = max(self.min_first, min(first, self.median))
        return self.histogram.best_ladder(self.maximum, min_first, max_tries)


@dataclass(frozen=True)
class Rule:
    """How to size one resource. The fields are the options of `size`, for this resource alone."""

    resource: str
    mode: Mode | None
    """With a mode, the paper's formula. With None, the least waste to expect on new tasks."""
    resolution: float | None
    time_resolution_s: float
    headroom: float | None
    node_size: float | None
    allowed_sizes: tuple[float, ...]
    """Ascending, with none above the node's size. Empty if any size is allowed."""
    max_retry_rate: float | None

    @property
    def ceiling(self) -> float:
        """The largest size that may be requested, which is infinite if nothing limits it."""
        return self.allowed_sizes[-1] if self.allowed_sizes else self.node_size or math.inf

    def fit(self, tasks: Sample) -> FittedRule:
        """Learn from past tasks. Without a mode, allow for new tasks that differ from them."""
        if self.mode:
            peaks, times_s = tasks.peak, round_up(tasks.time_s, self.time_resolution_s)
            headroom = self.headroom or 0.0
        else:
            peaks, times_s = tasks.peak + tasks.undercount, _shrunk_to_mean(tasks.time_s)
            by_spread = _HEADROOM_STANDARD_ERRORS * _spread(peaks) / math.sqrt(len(peaks))
            headroom = by_spread if self.headroom is None else self.headroom
        if headroom:
            peaks = np.maximum(np.round(peaks * (1 + headroom), 9), peaks)
        histogram = Histogram.of(np.minimum(self._rounded(peaks), self._caps(tasks)), times_s)
        min_first = self._min_first_try(histogram)
        median = float(histogram.sizes[histogram.count_above <= len(tasks) / 2][0])
        if not self.mode:
            if self.node_size:
                histogram = self._with_tail(histogram, _spread(peaks))
            histogram = _UpperBoundHistogram(**vars(histogram), tasks=len(tasks))
        maximum = self.ceiling if self.node_size else float(histogram.sizes[-1])
        return FittedRule(histogram, self.mode or "waste", maximum, min_first, median, headroom)

    def size_above(self, size: float) -> float:
        """The next size that may be requested."""
        return float(self._rounded(np.array([size * (1 + 1e-6)]))[0])

    def fallbacks(self, size: float) -> Iterator[float]:
        """What to try in turn if `size` is too small: each larger allowed size, or its doubles."""
        while size < self.ceiling:
            larger = [allowed for allowed in self.allowed_sizes if allowed > size]
            size = larger[0] if larger else min(2 * size, self.ceiling)
            yield size

    def _rounded(self, peaks: Floats) -> Floats:
        """For each peak, the smallest size that may be requested and holds it, or the ceiling."""
        peaks = np.minimum(peaks, self.ceiling)
        if self.allowed_sizes:
            return np.array(self.allowed_sizes)[np.searchsorted(self.allowed_sizes, peaks)]
        if self.resolution or self.mode:
            resolution = self.resolution or 1
            sizes = np.maximum(round_up(peaks, resolution), resolution)
        else:
            peaks = np.maximum(peaks, 1)
            step = np.maximum(2 ** np.floor(np.log2(peaks)) / _SIZES_PER_DOUBLING, 1)
            sizes = np.ceil(peaks / step) * step
        return np.minimum(sizes, self.ceiling)

    def _caps(self, tasks: Sample) -> Floats | float:
        """The most that each task may count as needing.

        A task that filled its limit and finished is no reason to request more than that limit,
        unless the user's options say how to round or pad it.
        """
        if self.mode or self.headroom is not None or self.resolution or self.allowed_sizes:
            return math.inf
        is_full = (tasks.flag == Flag.AT_LIMIT) | (tasks.flag == Flag.PARTS_OVER_LIMIT)
        limit = np.ceil(np.fmax(tasks.requested, tasks.peak))
        return np.where(is_full & ~tasks.is_assumed, limit, np.inf)

    def _min_first_try(self, histogram: Histogram) -> float:
        """The smallest size that keeps new tasks to `max_retry_rate`, or else the largest."""
        if self.max_retry_rate is None:
            return 0
        # If r of n past tasks exceed a size, a new one does so with chance (r + 1) / (n + 1).
        chance = (histogram.count_above + 1) / (histogram.counts.sum() + 1)
        safe_sizes = histogram.sizes[chance <= self.max_retry_rate]
        return float(safe_sizes.min(initial=histogram.sizes[-1]))

    def _with_tail(self, seen: Histogram, spread: float) -> Histogram:
        """Add one task's time above the largest peak, since its retry would take a whole node."""
        bins = np.arange(1, _TAIL_BINS + 1)
        sizes = self._rounded(seen.sizes[-1] * np.exp(bins * spread / 2))
        times_s = seen.times_s.sum() / seen.counts.sum() * 0.5**bins
        return Histogram.of(np.r_[seen.sizes, sizes], np.r_[seen.times_s, times_s])


def _spread(peaks: Floats) -> float:
    """The standard deviation of the log peaks. A prior keeps a few equal peaks from giving zero."""
    logs = np.log(np.maximum(peaks, 1))
    return min(math.sqrt(logs.var() + _PRIOR_SPREAD**2 / len(logs)), _MAX_SPREAD)


def _shrunk_to_mean(times_s: Floats) -> Floats:
    """Relative durations, drawn towards their mean so that a few long tasks do not decide."""
    if not times_s.any():
        return np.ones(len(times_s))
    weights: Floats = times_s / times_s.max()
    effective_tasks: float = weights.sum() ** 2 / (weights @ weights)
    shrinkage = _PRIOR_TASKS / (_PRIOR_TASKS + effective_tasks)
    return (1 - shrinkage) * weights + shrinkage * float(weights.mean())
