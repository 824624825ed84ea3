"""Tasks by the size that they need, and the best first allocation for them.

After Tovar et al. (IEEE TPDS 2018). A task first gets a. If its peak is higher, it holds a for
its whole duration, fails, and runs again at M. T is the time of all n tasks; S(a) is the time of
those that do not fit a, and k(a) the number that do.
"""

from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, TypeAlias

import numpy as np

from elastic.common.tables import Floats

Mode: TypeAlias = Literal["waste", "throughput", "fixed"]

_SAME_SCORE = 1e-12


def round_up(values: Floats, resolution: float) -> Floats:
    """The least multiples that are no smaller. At a resolution of 0.1, 1.1 stays 1.1."""
    if resolution == 1:
        return np.ceil(values)
    numerator, denominator = map(float, Fraction(str(resolution)).as_integer_ratio())
    steps = np.rint(values / resolution)
    steps += steps * numerator / denominator < values
    return np.maximum(steps * numerator / denominator, values)


@dataclass(frozen=True)
class Histogram:
    sizes: Floats
    """Distinct and ascending."""
    counts: Floats
    times_s: Floats

    @classmethod
    def of(cls, sizes: Floats, times_s: Floats) -> "Histogram":
        if sizes.max() <= 4 * len(sizes) and ((places := sizes.astype(np.intp)) == sizes).all():
            distinct = np.arange(places.max() + 1.0)  # small whole numbers need no sort
        else:
            distinct, places = np.unique(sizes, return_inverse=True)
        counts = np.bincount(places).astype(float)
        seen = counts > 0
        return cls(distinct[seen], counts[seen], np.bincount(places, times_s)[seen].astype(float))

    @property
    def time_above_s(self) -> Floats:
        """S(a), for each size."""
        return _sums_above(self.times_s)

    @property
    def count_above(self) -> Floats:
        """n − k(a), for each size."""
        return _sums_above(self.counts)

    def held(self, maximum: float) -> Floats:
        """a·T + M·S(a), for each size: the waste, plus the usage, which no choice changes."""
        total_s: float = self.times_s.sum()
        return self.sizes * total_s + maximum * self.time_above_s

    def best(self, mode: Mode, maximum: float, least: float = 0) -> float:
        """The first allocation, of the sizes from `least` up. Ties go to the larger."""
        a, total_s = self.sizes, self.times_s.sum()
        if mode == "fixed" or total_s == 0:
            return maximum
        if mode == "waste":
            cost = self.held(maximum)
        else:
            fitting = np.cumsum(self.counts)
            cost = (total_s + self.time_above_s) / (fitting * maximum / a + self.count_above)
        cost[a < least] = np.inf
        return float(a[cost <= cost.min() * (1 + _SAME_SCORE)][-1])


def _sums_above(values: Floats) -> Floats:
    return np.append(np.cumsum(values[:0:-1])[::-1], 0.0)
