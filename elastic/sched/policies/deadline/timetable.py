"""The GPUs that are not yet promised, from now on."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import TypeAlias

from mypy_extensions import mypyc_attr

Stretch: TypeAlias = tuple[float, float, int]
"""A start, an end, and the GPUs held between them."""


@mypyc_attr(serializable=True)
class Timetable:
    """`free[i]` are free from `times_s[i]` until the next time. The last time is infinite."""

    def __init__(self, now_s: float, gpus: int, interval_s: float) -> None:
        self.times_s, self.free = [now_s, math.inf], [gpus]
        self._interval_s = interval_s

    def next_round_s(self, time_s: float) -> float:
        """GPUs change hands only in a round."""
        if not self._interval_s:
            return time_s
        return math.ceil(time_s / self._interval_s - 1e-9) * self._interval_s

    def book(self, stretches: Sequence[Stretch], times: int = 1) -> None:
        """Or with `times` at -1, give them back. What is past is ignored."""
        free = self.free
        for start_s, end_s, gpus in stretches:
            for at in range(self._split(start_s), self._split(end_s)):
                free[at] -= times * gpus

    def has_room(self, stretches: Sequence[Stretch]) -> bool:
        return all(
            self.until_s(start_s, gpus, end_s) >= end_s
            for start_s, end_s, gpus in stretches
            if end_s > self.times_s[0]
        )

    def until_s(self, start_s: float, gpus: int, enough_s: float) -> float:
        """For how long so many stay free. It looks no further than `enough_s`."""
        times_s, at = self.times_s, max(0, bisect_right(self.times_s, start_s) - 1)
        while times_s[at] < enough_s and self.free[at] >= gpus:
            at += 1
        return times_s[at]

    def _split(self, time_s: float) -> int:
        at = bisect_right(self.times_s, time_s) - 1
        if at < 0 or self.times_s[at] == time_s:
            return max(at, 0)
        self.times_s.insert(at + 1, time_s)
        self.free.insert(at + 1, self.free[at])
        return at + 1
