"""The method of Tovar et al. (IEEE TPDS 2018) for one resource, and their library's interface.

A task first gets the size a. If its peak is higher, it holds a for its whole duration, fails, and
runs again at the maximum M. T is the time of all n tasks. S(a) is the time of those that do not
fit a, and k(a) is the number that do.
"""

import math
from array import array
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike

from elastic.common.errors import InputError, require_known
from elastic.common.tables import Floats, Ints

Mode: TypeAlias = Literal["waste", "throughput", "fixed"]

_TIE_TOLERANCE = 1e-12  # costs that differ by less than this share are equal
_MAX_LADDER_CANDIDATES = 256


def round_up(values: Floats, resolution: float) -> Floats:
    """Round up to multiples of `resolution`, exactly: at a resolution of 0.1, 1.1 stays 1.1."""
    if resolution == 1:
        return np.ceil(values)
    numerator, denominator = map(float, Fraction(str(resolution)).as_integer_ratio())
    steps = np.rint(values / resolution)
    steps += steps * numerator / denominator < values
    return np.maximum(steps * numerator / denominator, values)


@dataclass(frozen=True)
class Histogram:
    """The number and the total duration of the tasks that need each size, the smallest first."""

    sizes: Floats
    counts: Floats
    times_s: Floats

    @staticmethod
    def of(sizes: Floats, times_s: Floats) -> "Histogram":
        """Count tasks, given the size that each needs and its duration."""
        if sizes.max() <= 4 * len(sizes) and ((bins := sizes.astype(np.intp)) == sizes).all():
            distinct = np.arange(bins.max() + 1.0)  # small whole numbers need no sort
        else:
            distinct, bins = np.unique(sizes, return_inverse=True)
        counts = np.bincount(bins).astype(float)
        bin_times_s = np.bincount(bins, times_s).astype(float)
        is_seen = counts > 0
        return Histogram(distinct[is_seen], counts[is_seen], bin_times_s[is_seen])

    @property
    def time_above_s(self) -> Floats:
        """S(a): for each size, the total duration of the tasks that need more."""
        return _sums_above(self.times_s)

    @property
    def count_above(self) -> Floats:
        """n − k(a): for each size, the number of tasks that need more."""
        return _sums_above(self.counts)

    def held(self, maximum: float) -> Floats:
        """a·T + M·S(a): the size × seconds that all tasks hold, with each size as the first try.

        That is the waste plus the usage, and no choice changes the usage.
        """
        return self.sizes * float(self.times_s.sum()) + maximum * self.time_above_s

    def best_first_try(self, mode: Mode, maximum: float, min_first: float = 0) -> float:
        """The best first allocation under `mode`, from `min_first` up. Ties go to the larger."""
        total_s = self.times_s.sum()
        if mode == "fixed" or total_s == 0:
            return maximum
        if mode == "waste":
            cost = self.held(maximum)
        else:
            # The inverse of the throughput, (k·M/a + n − k) / (T + S(a)).
            tasks = np.cumsum(self.counts) * maximum / self.sizes + self.count_above
            cost = (total_s + self.time_above_s) / tasks
        cost[self.sizes < min_first] = np.inf
        return float(self.sizes[cost <= cost.min() * (1 + _TIE_TOLERANCE)][-1])

    def best_ladder(self, maximum: float, min_first: float, max_tries: int) -> tuple[float, ...]:
        """The sizes a₁ < a₂ < ... < M that waste least, by dynamic programming.

        They hold a₁·T + a₂·S(a₁) + ... + M·S(the size before M). The result is exact for up to
        256 distinct sizes.
        """
        candidates = self._ladder_candidates()
        candidates = candidates[self.sizes[candidates] < maximum]
        sizes = np.r_[self.sizes[candidates], maximum]
        above_s = np.r_[self.time_above_s[candidates], 0]
        # What it costs to try size j after size i. To stay at i is free, and shortens the ladder.
        retry_cost = np.where(sizes[:, None] < sizes, above_s[:, None] * sizes, np.inf)
        np.fill_diagonal(retry_cost, 0)
        held = np.where(sizes >= min_first, sizes * self.times_s.sum(), np.inf)
        predecessors = []
        for _ in range(max_tries - 1):
            costs = held[:, None] + retry_cost
            predecessors.append(len(sizes) - 1 - costs[::-1].argmin(axis=0))  # ties: the larger
            held = costs.min(axis=0)
        path = [len(sizes) - 1]
        for predecessor in reversed(predecessors):
            path.append(predecessor[path[-1]])
        return tuple(sorted(set(sizes[path].tolist())))

    def _ladder_candidates(self) -> Ints:
        """Indices of the sizes to consider. Of too many, half are picked by rank, half by time."""
        count = len(self.sizes)
        if count <= _MAX_LADDER_CANDIDATES:
            return np.arange(count)
        shares = np.linspace(0, 1, _MAX_LADDER_CANDIDATES // 2)
        cumulative_s = np.cumsum(self.times_s)
        by_time = np.searchsorted(cumulative_s, shares * cumulative_s[-1])
        return np.union1d(np.rint(shares * (count - 1)).astype(int), by_time)


def _sums_above(values: Floats) -> Floats:
    return np.append(np.cumsum(values[:0:-1])[::-1], 0.0)


class FirstAllocation:
    """Collects tasks' peaks and durations, and chooses what a task should first be given.

    A task that needs more is run again at `maximum_seen`. To choose, peaks and durations are
    rounded up to their resolutions, and a peak of zero to one step. To score a first allocation
    `a`, they are taken as they came. A negative or non-finite number raises `InputError`.

    Args:
        name: What the resource is called in error messages.
        value_resolution: Allocations are multiples of this, in the unit of the peaks.
        time_resolution: Durations are rounded up to multiples of this.
    """

    def __init__(self, name: str, value_resolution: float = 1, time_resolution: float = 1) -> None:
        self._name = name
        self.value_resolution = _checked("value_resolution", value_resolution, allow_zero=False)
        self.time_resolution = _checked("time_resolution", time_resolution, allow_zero=False)
        self._values, self._times = array("d"), array("d")
        self._largest = 0.0

    @property
    def name(self) -> str:
        """The resource's name, as it was given."""
        return self._name

    @property
    def count(self) -> int:
        """The number of tasks that have been added."""
        return len(self._values)

    @property
    def maximum_seen(self) -> float | None:
        """The largest peak, rounded up to the resolution. None before any task is added."""
        return self._maximum() if self.count else None

    def add_data_point(self, value: float, time: float) -> int:
        """Add a task with the peak `value` and the duration `time`, and return the new `count`."""
        value, time = _checked("value", value), _checked("time", time)
        self._values.append(value)
        self._times.append(time)
        self._largest = max(self._largest, value)
        return self.count

    def add_data_points(self, values: ArrayLike, times: ArrayLike) -> int:
        """Add tasks with the peaks `values` and the durations `times`, and return the new `count`.

        If one is refused, none is added.
        """
        values, times = _all_checked("value", values), _all_checked("time", times)
        if len(values) != len(times):
            raise InputError(f"There are {len(values):,} values, but {len(times):,} times.")
        self._values.frombytes(values.tobytes())
        self._times.frombytes(times.tobytes())
        self._largest = float(values.max(initial=self._largest))
        return self.count

    def first_allocation(self, mode: Mode = "throughput") -> float:
        """Choose the size that a task should first be given.

        Args:
            mode: `throughput` finishes the most tasks in a given time, `waste` leaves the least
                unused, and `fixed` always gives `maximum_seen`.

        Raises:
            InputError: The mode is unknown, or no task has been added.
        """
        require_known("The mode", mode, get_args(Mode))
        self._require_data()
        values, times = self._points()
        histogram = Histogram.of(self._rounded(values), round_up(times, self.time_resolution))
        return histogram.best_first_try(mode, self._maximum())

    def usage(self) -> float:
        """What the tasks really used: the sum of peak × duration."""
        return float(np.dot(*self._points()))

    def waste(self, a: float) -> float:
        """The size × time that is held and not used, with `a` as the first allocation.

        All that a failed try holds is waste.
        """
        values, times = self._points()
        unused = np.where(values > _checked("a", a), a + self._maximum(), a) - values
        return float(unused @ times)

    def wastepercentage(self, a: float) -> float:
        """The waste of the first allocation `a`, from 0 to 100% of all that is held."""
        waste = self.waste(a)
        return 100 * waste / (waste + self.usage()) if waste else 0.0

    def retries(self, a: float) -> int:
        """The number of tasks whose peak is above the first allocation `a`."""
        return int(np.count_nonzero(np.array(self._values) > _checked("a", a)))

    def throughput(self, a: float) -> float:
        """The paper's score of the first allocation `a`, in tasks for each unit of time.

        It ranks allocations, but its ratios overstate the speed-up that a node allows. It is
        infinite if no task took any time.

        Raises:
            InputError: `a` is not above zero, or no task has been added.
        """
        self._require_data()
        values, times = self._points()
        is_retried = values > _checked("a", a, allow_zero=False)
        retries, time = int(is_retried.sum()), float(times.sum() + times[is_retried].sum())
        tasks = (self.count - retries) * self._maximum() / a + retries
        return tasks / time if time else math.inf

    def _points(self) -> tuple[Floats, Floats]:
        """Copies of the peaks and durations. An `array` that NumPy is viewing cannot grow."""
        return np.array(self._values), np.array(self._times)

    def _rounded(self, values: Floats) -> Floats:
        return np.maximum(round_up(values, self.value_resolution), self.value_resolution)

    def _maximum(self) -> float:
        return float(self._rounded(np.array([self._largest]))[0])

    def _require_data(self) -> None:
        if not self.count:
            raise InputError(f"{self.name} has no data. Call add_data_point first.")


def _checked(name: str, number: float, *, allow_zero: bool = True) -> float:
    try:
        if 0 < number < math.inf or (allow_zero and number == 0):
            return float(number)
    except TypeError:
        pass
    bound = "from zero up" if allow_zero else "above zero"
    raise InputError(f"{name} must be a finite number {bound}, not {number!r}.")


def _all_checked(name: str, numbers: ArrayLike) -> Floats:
    values = np.asarray(numbers, float).ravel()
    _checked(name, float(values.min(initial=0)))
    _checked(name, float(values.max(initial=0)))
    return values
