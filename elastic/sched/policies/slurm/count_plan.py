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
        # A cycle asks of one job after each reservation: its GPUs, and when there will be fewer.
        self._watched, self._short_s = 0, math.inf
        # Like jobs come in crowds, and none can start before the last one did.
        self._not_before_s: dict[int, tuple[float, float]] = {}

    def fits_now(self, gpus: int, nodes: int, run_s: float) -> bool:
        if gpus != self._watched:
            self._watched, self._short_s = gpus, math.inf
            for at, free in enumerate(self._free):
                if free < gpus:
                    self._short_s = self._times[at]
                    break
        return self._now_s < self._short_s >= self._now_s + run_s

    def earliest_s(self, gpus: int, nodes: int, run_s: float, latest_s: float) -> float:
        times, free, start_s, first = self._times, self._free, math.inf, 0
        if gpus in self._not_before_s:
            last_run_s, last_start_s = self._not_before_s[gpus]
            first = bisect_left(times, last_start_s) if run_s >= last_run_s else 0
        for at in range(first, len(free)):
            if start_s != math.inf and times[at] >= start_s + run_s:
                break
            if free[at] < gpus:
                start_s = math.inf
            elif start_s == math.inf:
                if times[at] > latest_s:
                    break
                start_s = times[at]
        self._not_before_s[gpus] = run_s, min(start_s, latest_s)
        return start_s

    def reserve(self, gpus: int, nodes: int, start_s: float, run_s: float) -> None:
        first, free, watched = self._step_at(start_s), self._free, self._watched
        for at in range(first, self._step_at(start_s + run_s)):
            free[at] = left = free[at] - gpus
            if left < watched:
                self._short_s, watched = min(self._short_s, self._times[at]), -(2**60)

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
