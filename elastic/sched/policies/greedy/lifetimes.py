"""How much work a job has left, guessed from the work it has done and from its kind's past."""

import math
from typing import Final

import numpy as np
from mypy_extensions import mypyc_attr

from elastic.tables import Floats

_FIRST_EDGE_S: Final = 60.0
_BIN_RATIO: Final = 1.25
_BINS: Final = 80
_EDGES_S = np.r_[0, _FIRST_EDGE_S * _BIN_RATIO ** np.arange(_BINS)]
_MIDDLES_S: Final[list[float]] = ((_EDGES_S[:-1] + _EDGES_S[1:]) / 2).tolist()
# From the middle of one bin (row) to an end in another; in its own bin, half a width is left.
_LEFT_S = np.maximum(-np.subtract.outer(_MIDDLES_S, _MIDDLES_S), np.diff(_EDGES_S)[:, None] / 2)
# Until jobs teach otherwise, this share of them ends in each bin: a heavy-tailed Pareto.
_PRIOR_HAZARD: Final = 0.085
_PRIOR_JOBS: Final = 0.035
_LEAST_SHARE_LEFT: Final = 0.3  # of its bin's, for a job that has all but outlived it


def bin_of(work_s: float) -> int:
    if work_s < _FIRST_EDGE_S:
        return 0
    return min(_BINS - 1, 1 + int(math.log(work_s / _FIRST_EDGE_S) / math.log(_BIN_RATIO)))


@mypyc_attr(serializable=True)
class Lifetimes:
    """A life table over bins of work, in one-GPU seconds. Unfinished jobs count as survivors."""

    def __init__(self, priority_exponent: float, *, learns: bool = True) -> None:
        self._learns = learns
        self._exponent, self._priorities = priority_exponent, _LEFT_S**-priority_exponent
        # Summed from the left, these are the jobs that have worked through each bin.
        self._survivor_steps = [0] * _BINS
        self._ended_in = [0] * _BINS
        self._news = self._seen = 0
        self._left_s = self._estimate()

    def advance(self, before: int, after: int) -> None:
        """A job has worked through the bins from `before` up to, not including, `after`."""
        self._survivor_steps[before] += 1
        self._survivor_steps[after] -= 1
        self._news += 1

    def end(self, at: int) -> None:
        self._ended_in[at] += 1
        self._news += 1

    def left_s(self, at: int, work_s: float = 0.0) -> float:
        """The work left to a job in this bin, averaged so that its priority is the expected one."""
        if self._learns and self._news > self._seen // 32:
            self._seen, self._news = self._seen + self._news, 0
            self._left_s = self._estimate()
        left_s = self._left_s[at]
        if self._learns and work_s:
            return max(left_s - (work_s - _MIDDLES_S[at]), _LEAST_SHARE_LEFT * left_s)
        return left_s

    def _estimate(self) -> list[float]:
        ended, survived = np.array(self._ended_in), np.cumsum(self._survivor_steps)
        hazard = (ended + _PRIOR_JOBS * _PRIOR_HAZARD) / (ended + survived + _PRIOR_JOBS)
        hazard[-1] = 1
        alive: Floats = np.r_[1, np.cumprod(1 - hazard[:-1])]
        ends_in = np.triu(alive * hazard / alive[:, None])
        left_s = (ends_in * self._priorities).sum(axis=1) ** (-1 / self._exponent)
        # A power's last digits differ between processors, and would settle ties between jobs.
        rounded_s: list[float] = left_s.astype(np.float32).tolist()
        return rounded_s
