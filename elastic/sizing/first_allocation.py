"""Tovar et al.'s method for one resource, with the interface of their library."""

import math
from array import array
from typing import get_args

import numpy as np
from numpy.typing import ArrayLike

from elastic.common.errors import InputError, require_known
from elastic.common.tables import Floats
from elastic.sizing.histogram import Histogram, Mode, round_up


class FirstAllocation:
    """Collects tasks' peaks and durations, and chooses what a task should first be given.

    A task that needs more is run again at `maximum_seen`. To choose, peaks and durations are
    rounded up to their resolutions, and a peak of zero to one step. To score a first allocation
    `a`, they are taken as they came.
    """

    def __init__(self, name: str, value_resolution: float = 1, time_resolution: float = 1) -> None:
        self._name = name
        self.value_resolution = _checked("value_resolution", value_resolution, zero=False)
        self.time_resolution = _checked("time_resolution", time_resolution, zero=False)
        self._values, self._times = array("d"), array("d")
        self._largest = 0.0

    @property
    def name(self) -> str:
        return self._name

    @property
    def count(self) -> int:
        return len(self._values)

    @property
    def maximum_seen(self) -> float | None:
        """The largest peak, rounded up. None before any is added."""
        return self._maximum() if self.count else None

    def add_data_point(self, value: float, time: float) -> int:
        """Add a task's peak and duration, and return how many tasks there now are."""
        value, time = _checked("value", value), _checked("time", time)
        self._values.append(value)
        self._times.append(time)
        self._largest = max(self._largest, value)
        return self.count

    def add_data_points(self, values: ArrayLike, times: ArrayLike) -> int:
        """Add many at once. If one is refused, none is added."""
        values, times = _all_checked("value", values), _all_checked("time", times)
        if len(values) != len(times):
            raise InputError(f"There are {len(values):,} values, but {len(times):,} times.")
        self._values.frombytes(values.tobytes())
        self._times.frombytes(times.tobytes())
        self._largest = float(values.max(initial=self._largest))
        return self.count

    def first_allocation(self, mode: Mode = "throughput") -> float:
        """The one with the most `throughput` or the least `waste`; or `fixed`, the maximum."""
        require_known("The mode", mode, get_args(Mode))
        self._need_data()
        values, times = self._points()
        tasks = Histogram.of(self._sizes(values), round_up(times, self.time_resolution))
        return tasks.best(mode, self._maximum())

    def usage(self) -> float:
        """The sum of peak × duration."""
        return float(np.dot(*self._points()))

    def waste(self, a: float) -> float:
        """What is held and not used, × time. All that a failed try holds is waste."""
        values, times = self._points()
        unused = np.where(values > _checked("a", a), a + self._maximum(), a) - values
        return float(unused @ times)

    def wastepercentage(self, a: float) -> float:
        """Of all that is held; 0 if nothing is."""
        waste = self.waste(a)
        return 100 * waste / (waste + self.usage()) if waste else 0.0

    def retries(self, a: float) -> int:
        values, _ = self._points()
        return int(np.count_nonzero(values > _checked("a", a)))

    def throughput(self, a: float) -> float:
        """The paper's score, in tasks a unit of time; infinite if no task took any.

        It ranks allocations, but its ratios overstate the speed-up that a node allows.
        """
        self._need_data()
        values, times = self._points()
        fails = values > _checked("a", a, zero=False)
        retries, time = int(fails.sum()), float(times.sum() + times[fails].sum())
        tasks = (self.count - retries) * self._maximum() / a + retries
        return tasks / time if time else math.inf

    def _points(self) -> tuple[Floats, Floats]:
        # Copies, since an array that is being viewed cannot grow.
        return np.array(self._values), np.array(self._times)

    def _sizes(self, values: Floats) -> Floats:
        return np.maximum(round_up(values, self.value_resolution), self.value_resolution)

    def _maximum(self) -> float:
        return float(self._sizes(np.array([self._largest]))[0])

    def _need_data(self) -> None:
        if not self.count:
            raise InputError(f"{self.name} has no data. Call add_data_point first.")


def _checked(name: str, number: float, *, zero: bool = True) -> float:
    try:
        if 0 < number < math.inf or (zero and number == 0):
            return float(number)
    except TypeError:
        pass
    least = "from zero up" if zero else "above zero"
    raise InputError(f"{name} must be a finite number {least}, not {number!r}.")


def _all_checked(name: str, numbers: ArrayLike) -> Floats:
    values = np.asarray(numbers, float).ravel()
    if len(values):
        _checked(name, float(values.min()))
        _checked(name, float(values.max()))
    return values
