"""A level that changes in steps, such as the GPUs in use."""

from typing import NamedTuple

import numpy as np

from elastic.common.tables import Floats


class Steps(NamedTuple):
    """A level that holds from each of these times to the next."""

    times_s: Floats
    levels: Floats

    @classmethod
    def summing(cls, starts_s: Floats, ends_s: Floats, heights: Floats) -> "Steps":
        times_s = np.concatenate([starts_s, ends_s])
        order = np.argsort(times_s, kind="stable")
        return cls(times_s[order], np.cumsum(np.concatenate([heights, -heights])[order])[:-1])

    def means(self, edges_s: Floats) -> Floats:
        """The average level between each edge and the next."""
        if not len(self.times_s):
            return np.zeros(len(edges_s) - 1)
        areas = np.concatenate([[0], np.cumsum(self.levels * np.diff(self.times_s))])
        means: Floats = np.diff(np.interp(edges_s, self.times_s, areas)) / np.diff(edges_s)
        return means

    def percentile(self, percent: float) -> int:
        """Over the time that the level is above zero."""
        busy_s = np.diff(self.times_s) * (self.levels > 0)
        if not busy_s.any():
            return 0
        levels, busy_s = self.levels[busy_s > 0], busy_s[busy_s > 0]
        return int(np.percentile(levels, percent, weights=busy_s, method="inverted_cdf"))

    def at(self, times_s: Floats) -> Floats:
        """After all the changes at each of these times."""
        places = np.searchsorted(self.times_s, times_s, "right") - 1
        if not len(self.levels):
            return np.zeros(places.shape)
        is_inside = (places >= 0) & (places < len(self.levels))
        return np.where(is_inside, self.levels.take(places, mode="clip"), 0)

    def less(self, other: "Steps") -> "Steps":
        times_s = np.concatenate([self.times_s, other.times_s])
        rises = [np.diff(np.r_[0, one.levels, 0])[: len(one.times_s)] for one in (self, other)]
        order = np.argsort(times_s, kind="stable")
        return Steps(times_s[order], np.cumsum(np.r_[rises[0], -rises[1]][order])[:-1])

    def changes_during(self, starts_s: Floats, ends_s: Floats) -> Floats:
        """The times that are in any of these periods, or next to one."""
        firsts = np.searchsorted(self.times_s, np.sort(starts_s), "right") - 1
        stops = np.minimum(np.searchsorted(self.times_s, np.sort(ends_s)) + 1, len(self.times_s))
        firsts = np.maximum(firsts, np.concatenate([[0], stops[:-1]]))
        counts = stops - firsts
        places = np.arange(counts.sum()) + np.repeat(stops - np.cumsum(counts), counts)
        times_s: Floats = self.times_s[places]
        return times_s

    def peak(self, least_s: float = 0.0) -> float:
        """The most that it was for longer than this, in all."""
        order = np.argsort(-self.levels, kind="stable")
        is_lasting = np.cumsum(np.diff(self.times_s)[order]) > least_s
        return float(self.levels[order][is_lasting].max(initial=0))

    def time_within_s(self, starts_s: Floats, ends_s: Floats) -> Floats:
        """How long the level is above zero, in each of these periods."""
        if not len(self.times_s):
            return np.zeros(len(starts_s))
        so_far_s = np.concatenate([[0], np.cumsum((self.levels > 0) * np.diff(self.times_s))])
        within_s: Floats = np.diff(np.interp([starts_s, ends_s], self.times_s, so_far_s), axis=0)[0]
        return within_s
