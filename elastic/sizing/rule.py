"""From past tasks to the sizes that a new one tries, within what the operator allows."""

import math
from dataclasses import dataclass

import numpy as np

from elastic.common.tables import Floats
from elastic.sizing.histogram import Histogram, Mode, round_up
from elastic.sizing.ladder import best_ladder
from elastic.sizing.samples import Sample
from elastic.sizing.usage import Doubt

# These four were chosen on made-up usage; benchmarks/sizing.py scores the result.
_HEADROOM_ERRORS = 0.6
_PRIOR_SPREAD, _MOST_SPREAD = 0.3, 0.5
_PRIOR_TASKS = 10

_STEPS_AN_OCTAVE = 128
_TAIL_STEPS = 12


@dataclass(frozen=True)
class _Doubted(Histogram):
    """S(a) is a standard error higher, so that retries are risked only for a clear gain."""

    tasks: int

    @property
    def time_above_s(self) -> Floats:
        total_s = float(self.times_s.sum())
        share: Floats = np.minimum(super().time_above_s / total_s, 1)
        return total_s * np.minimum(share + np.sqrt(share * (1 - share) / self.tasks), 1)


@dataclass(frozen=True)
class Lesson:
    """What a rule took from some tasks."""

    histogram: Histogram
    mode: Mode
    maximum: float
    least_first: float
    median: float
    headroom: float

    def tries(self, most: int = 2) -> tuple[float, ...]:
        """Ascending, and ending in the maximum."""
        if most == 1:
            return (self.maximum,)
        first = self.histogram.best(self.mode, self.maximum, self.least_first)
        if most == 2:
            return tuple(sorted({first, self.maximum}))
        # A tiny first try costs almost nothing, but nearly every task would queue twice for it.
        least = max(self.least_first, min(first, self.median))
        return best_ladder(self.histogram, self.maximum, least, most)


@dataclass(frozen=True)
class Rule:
    """With a `mode`, the paper's formula. With none, the least waste to expect on new tasks."""

    mode: Mode | None = None
    resolution: float | None = None
    time_resolution_s: float = 1.0
    headroom: float | None = None
    node: float | None = None
    sizes: tuple[float, ...] = ()
    """The allowed ones, ascending, and none above the node's."""
    max_retry_rate: float | None = None

    @property
    def ceiling(self) -> float:
        return self.sizes[-1] if self.sizes else self.node or math.inf

    def learn(self, tasks: Sample) -> Lesson:
        if self.mode:
            peaks, times_s = tasks.peak, round_up(tasks.time_s, self.time_resolution_s)
            headroom = self.headroom or 0.0
        else:
            peaks, times_s = tasks.peak + tasks.readings.rounding, _tempered(tasks.time_s)
            error = _HEADROOM_ERRORS * _spread(peaks) / math.sqrt(len(peaks))
            headroom = error if self.headroom is None else self.headroom
        if headroom:
            peaks = np.maximum(np.round(peaks * (1 + headroom), 9), peaks)
        histogram = Histogram.of(np.minimum(self.allowed(peaks), self._enough(tasks)), times_s)
        least_first = self._least_first(histogram)
        median = float(histogram.sizes[histogram.count_above <= len(tasks) / 2][0])
        if not self.mode:
            seen = self._with_tail(histogram, _spread(peaks)) if self.node else histogram
            histogram = _Doubted(seen.sizes, seen.counts, seen.times_s, len(tasks))
        maximum = self.ceiling if self.node else float(histogram.sizes[-1])
        return Lesson(histogram, self.mode or "waste", maximum, least_first, median, headroom)

    def allowed(self, peaks: Floats) -> Floats:
        """The least size that may be asked for and holds each peak, or else the largest."""
        peaks = np.minimum(peaks, self.ceiling)
        if self.sizes:
            return np.array(self.sizes)[np.searchsorted(self.sizes, peaks)]
        if resolution := self.resolution or (self.mode and 1):
            sizes = np.maximum(round_up(peaks, resolution), resolution)
        else:
            peaks = np.maximum(peaks, 1)
            step = np.maximum(2 ** np.floor(np.log2(peaks)) / _STEPS_AN_OCTAVE, 1)
            sizes = np.ceil(peaks / step) * step
        return np.minimum(sizes, self.ceiling)

    def beyond(self, size: float) -> float | None:
        """What to try if even this was too small: the next allowed size, or twice as much."""
        if size >= self.ceiling:
            return None
        return next((s for s in self.sizes if s > size), min(2 * size, self.ceiling))

    def _enough(self, tasks: Sample) -> Floats | float:
        """A task that filled its limit and finished is no reason to ask for more, unless told."""
        if self.mode or self.headroom is not None or self.resolution or self.sizes:
            return math.inf
        found = tasks.readings
        is_full = (found.doubt == Doubt.AT_LIMIT) | (found.doubt == Doubt.PARTS_OVER_LIMIT)
        limit = np.ceil(np.fmax(found.requested, found.peak))
        return np.where(is_full & ~tasks.is_assumed, limit, np.inf)

    def _least_first(self, histogram: Histogram) -> float:
        """If r of n past tasks exceed a size, a new one does so with chance (r + 1) / (n + 1)."""
        if self.max_retry_rate is None:
            return 0
        chance = (histogram.count_above + 1) / (histogram.counts.sum() + 1)
        return float(
            histogram.sizes[chance <= self.max_retry_rate].min(initial=histogram.sizes[-1])
        )

    def _with_tail(self, seen: Histogram, spread: float) -> Histogram:
        """Adds one task's time above the largest peak, which is dear when it takes a whole node."""
        steps = np.arange(1, _TAIL_STEPS + 1)
        sizes = self.allowed(seen.sizes[-1] * np.exp(steps * spread / 2))
        times_s = seen.times_s.sum() / seen.counts.sum() * 0.5**steps
        return Histogram.of(np.r_[seen.sizes, sizes], np.r_[seen.times_s, times_s])


def _spread(peaks: Floats) -> float:
    """Of the logarithms. The prior keeps a few equal peaks from passing for certainty."""
    logs = np.log(np.maximum(peaks, 1))
    return min(math.sqrt(logs.var() + _PRIOR_SPREAD**2 / len(logs)), _MOST_SPREAD)


def _tempered(times_s: Floats) -> Floats:
    """Durations drawn towards their mean, the more so the fewer tasks hold most of the time."""
    if not times_s.any():
        return np.ones(len(times_s))
    weights: Floats = times_s / times_s.max()
    pull: float = _PRIOR_TASKS / (_PRIOR_TASKS + weights.sum() ** 2 / (weights @ weights))
    return (1 - pull) * weights + pull * float(weights.mean())
