"""What a second of a job's work is worth, given the crowd that it shares a pool with.

The crowd sets a price on GPUs: the waiting that one GPU-second causes others. What counts for a
job is the price when it ends, and by then only the jobs that are longer than it are left. At that
price, a second of its work costs the least of (1 + price x GPUs) / speed-up, over its layouts.
"""

import math
from bisect import bisect_left, insort
from typing import Final

from mypy_extensions import mypyc_attr

from elastic.sched.policies.greedy.curves import SpeedCurve

_PRICE: Final = 0.34  # of the whole pool, for each job in the crowd
_NEWCOMERS: Final = 0.85  # jobs that have yet to come
_TRUST, _BLIND_TRUST = 0.9, 0.3  # in the order of the jobs' lengths
_BY_PACE: Final = 0.7  # a fast type's GPUs are dearer, but less than in proportion
_BY_WASTE: Final = 0.45  # a job that would waste GPUs at that price counts for less
# A change in size that is worth reappraising every job, which is dearer in a large crowd.
_LEAST_NEWS, _MOST_NEWS, _NEWS_BY_JOB = 0.1, 0.4, 0.002


@mypyc_attr(serializable=True)
class Crowd:
    def __init__(self, gpus: int, priority_exponent: float, *, is_blind: bool) -> None:
        """It is blind if no job's length says anything of another's."""
        self._trust = _BLIND_TRUST if is_blind else _TRUST
        self._price_by_job, self._exponent = _PRICE / gpus, priority_exponent
        self.size = self._known_size = 0
        self._news = 0.0
        self._left_s: list[float] = []

    def enter(self, left_s: float) -> None:
        insort(self._left_s, left_s)
        self.size += 1

    def leave(self, left_s: float) -> None:
        del self._left_s[bisect_left(self._left_s, left_s)]
        self.size -= 1

    def take_news(self) -> bool:
        """Whether its size has changed by much since this was last so."""
        if abs(self.size - self._known_size) <= self._news:
            return False
        self._known_size = size = self.size
        self._news = size * min(_MOST_NEWS, max(_LEAST_NEWS, _NEWS_BY_JOB * size))
        return True

    @property
    def price(self) -> float:
        return self._price_by_job * self.size

    def weight(self, curve: SpeedCurve, pace: float, left_s: float) -> float:
        """Of a job that has not entered. Shorter jobs count for more, to finish one by one."""
        longer = self.size - bisect_left(self._left_s, left_s)
        outlasting = _NEWCOMERS + self._trust * longer + (1 - self._trust) * self.size / 2
        dearness = math.pow(pace, _BY_PACE)
        price = self._price_by_job * outlasting * dearness
        cost, gpus_by_speed, speeds = math.inf, 1.0, curve.speeds
        fastest = speeds[-1]
        for at, gpus in enumerate(curve.counts):
            if (paid := 1 + price * gpus) / fastest >= cost:
                break  # no larger count can cost less
            if (there := paid / speeds[at]) < cost:
                cost, gpus_by_speed = there, gpus / speeds[at]
        priority = math.pow(left_s, -self._exponent) * math.pow(gpus_by_speed, -_BY_WASTE)
        return cost / dearness * priority
