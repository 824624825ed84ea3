"""A backfill cycle's plan of one pool, for jobs that may use any of its GPUs."""

import math
from bisect import bisect_left
from typing import TypeAlias

from mypy_extensions import mypyc_attr

from elastic.sched.placement import Placement

End: TypeAlias = tuple[float, int, int, Placement]
"""When some GPUs are due back, what breaks ties, how many they are, and where."""


@mypyc_attr(serializable=True)
class Plan:
    """A job is so many GPUs, on so many nodes or with 0 on any, for so long."""

    def fits_now(self, gpus: int, nodes: int, run_s: float) -> bool:
        """Without delaying anything that is reserved."""
        raise NotImplementedError

    def earliest_s(self, gpus: int, nodes: int, run_s: float, latest_s: float) -> float:
        """Infinity if that is later than `latest_s`."""
        raise NotImplementedError

    def reserve(self, gpus: int, nodes: int, start_s: float, run_s: float) -> None:
        raise NotImplementedError

    def close(self, start_s: float, back: End) -> None:
        """For an outage."""
        raise NotImplementedError

    def to_avoid(self, run_s: float) -> list[int]:
        """The nodes that a job which starts now must keep off."""
        raise NotImplementedError

    def started(self, end: End) -> None:
        raise NotImplementedError


@mypyc_attr(serializable=True)
class CountPlan(Plan):
    """The GPUs that are free from each of some times to the next."""

    def __init__(self, now_s: float, free_gpus: int, ends: list[End]) -> None:
        self._now_s = now_s
        self._times, self._free = [now_s], [free_gpus]
        for end in ends:
            free_gpus += end[2]
            # What should have ended by now has not, so it cannot be used now.
            if (end_s := max(end[0], now_s + 1e-3)) > self._times[-1]:
                self._times.append(end_s)
                self._free.append(free_gpus)
            else:
                self._free[-1] = free_gpus
        self._short_from_s: dict[int, float] = {}
        """By a count of GPUs, when there will first be fewer."""

    def fits_now(self, gpus: int, nodes: int, run_s: float) -> bool:
        if (short_s := self._short_from_s.get(gpus)) is None:
            short_s = math.inf
            for at, free in enumerate(self._free):
                if free < gpus:
                    short_s = self._times[at]
                    break
            self._short_from_s[gpus] = short_s
        return self._now_s < short_s >= self._now_s + run_s

    def earliest_s(self, gpus: int, nodes: int, run_s: float, latest_s: float) -> float:
        times, start_s = self._times, math.inf
        for at, free in enumerate(self._free):
            time_s = times[at]
            if time_s >= start_s + run_s:
                break
            if free < gpus:
                start_s = math.inf
            elif start_s == math.inf:
                if time_s > latest_s:
                    break
                start_s = time_s
        return start_s

    def reserve(self, gpus: int, nodes: int, start_s: float, run_s: float) -> None:
        first, free = self._step_at(start_s), self._free
        for at in range(first, self._step_at(start_s + run_s)):
            free[at] -= gpus
        self._short_from_s.clear()

    def close(self, start_s: float, back: End) -> None:
        self.reserve(back[2], 0, start_s, back[0] - start_s)

    def to_avoid(self, run_s: float) -> list[int]:
        return []

    def started(self, end: End) -> None:
        self.reserve(end[2], 0, self._now_s, max(end[0] - self._now_s, 1e-3))

    def _step_at(self, time_s: float) -> int:
        at = bisect_left(self._times, time_s)
        if at == len(self._times) or self._times[at] != time_s:
            self._times.insert(at, time_s)
            self._free.insert(at, self._free[at - 1])
        return at
