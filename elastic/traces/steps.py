"""A step function of time, such as the count of GPUs in use."""

from typing import NamedTuple

import numpy as np

from elastic.common.tables import Bools, Floats


class Steps(NamedTuple):
    """A piecewise-constant function of time, which is zero before its first time and from its last.

    `levels[i]` holds from `times_s[i]` to `times_s[i + 1]`. The times are in order, and may repeat.
    """

    times_s: Floats
    levels: Floats

    @classmethod
    def summing(cls, starts_s: Floats, ends_s: Floats, heights: Floats) -> "Steps":
        """The sum of intervals, each of which adds its height from its start to its end."""
        return cls._from_changes(np.r_[starts_s, ends_s], np.r_[heights, -heights])

    @classmethod
    def _from_changes(cls, times_s: Floats, changes: Floats) -> "Steps":
        order = np.argsort(times_s, kind="stable")
        return cls(times_s[order], np.cumsum(changes[order])[:-1])

    def less(self, other: "Steps") -> "Steps":
        """This function minus another."""
        own, others = (
            np.diff(np.r_[0, one.levels, 0])[: len(one.times_s)] for one in (self, other)
        )
        return self._from_changes(np.r_[self.times_s, other.times_s], np.r_[own, -others])

    def at(self, times_s: Floats) -> Floats:
        """The level at each of these times, after all the changes at that time."""
        steps = np.searchsorted(self.times_s, times_s, "right") - 1
        if not len(self.levels):
            return np.zeros(steps.shape)
        is_inside = (steps >= 0) & (steps < len(self.levels))
        return np.where(is_inside, self.levels.take(steps, mode="clip"), 0)

    def means(self, edges_s: Floats) -> Floats:
        """The mean level between each of these times and the next."""
        return np.diff(self._integral(self.levels, edges_s)) / np.diff(edges_s)

    def time_within_s(self, starts_s: Floats, ends_s: Floats) -> Floats:
        """How long the level is above zero, in each of these periods."""
        before_s, through_s = self._integral(self.levels > 0, np.array([starts_s, ends_s]))
        return np.asarray(through_s - before_s)

    def percentile(self, percent: float) -> int:
        """A percentile of the level, over the time that it is above zero, rounded up."""
        lengths_s = np.diff(self.times_s)
        is_busy = (self.levels > 1e-6) & (lengths_s > 0)
        if not is_busy.any():
            return 0
        levels, weights = self.levels[is_busy], lengths_s[is_busy]
        level = np.percentile(levels, percent, weights=weights, method="inverted_cdf")
        return int(np.ceil(level - 1e-6))

    def peak(self, least_s: float = 0.0) -> float:
        """The highest level that is reached or passed for more than `least_s` in all."""
        order = np.argsort(-self.levels, kind="stable")
        is_lasting = np.cumsum(np.diff(self.times_s)[order]) > least_s
        return float(self.levels[order][is_lasting].max(initial=0))

    def changes_during(self, starts_s: Floats, ends_s: Floats) -> Floats:
        """The function's times that lie in any of these periods, and the nearest on either side."""
        firsts = np.searchsorted(self.times_s, np.sort(starts_s), "right") - 1
        stops = np.minimum(np.searchsorted(self.times_s, np.sort(ends_s)) + 1, len(self.times_s))
        # Each period's range of indices starts after the last one's, and then they are all joined.
        counts = stops - np.maximum(firsts, np.concatenate([[0], stops[:-1]]))
        indices = np.arange(counts.sum()) + np.repeat(stops - np.cumsum(counts), counts)
        return np.asarray(self.times_s[indices])

    def _integral(self, heights: Floats | Bools, until_s: Floats) -> Floats:
        """The area under these heights, one for each step, up to each of the times `until_s`."""
        if not len(self.times_s):
            return np.zeros(np.shape(until_s))
        areas = np.concatenate([[0], np.cumsum(heights * np.diff(self.times_s))])
        return np.asarray(np.interp(until_s, self.times_s, areas))
