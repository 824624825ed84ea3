"""Guessing a job's work left, from the work that it has done and from how far like jobs got."""

import math
from typing import Final

import numpy as np
from mypy_extensions import mypyc_attr

from elastic.common.tables import Floats
from elastic.sched.policies.greedy.parameters import GreedyParameters

_FIRST_EDGE_S: Final = 60.0
_BIN_RATIO: Final = 1.25
_BINS: Final = 80
_SETTLED_EVENTS: Final = 5000
_EDGES_S = np.r_[0, _FIRST_EDGE_S * _BIN_RATIO ** np.arange(_BINS)]
_MIDDLES_S: Final[list[float]] = ((_EDGES_S[:-1] + _EDGES_S[1:]) / 2).tolist()
# From the middle of one bin (row) to an end in another. In its own bin, half a width is left.
_LEFT_S = np.maximum(-np.subtract.outer(_MIDDLES_S, _MIDDLES_S), np.diff(_EDGES_S)[:, None] / 2)


def bin_of(work_s: float) -> int:
    """The bin of a life table that holds so many one-GPU seconds of work."""
    if work_s < _FIRST_EDGE_S:
        return 0
    return min(_BINS - 1, 1 + int(math.log(work_s / _FIRST_EDGE_S) / math.log(_BIN_RATIO)))


@mypyc_attr(serializable=True)
class LifeTable:
    """How many jobs of one kind ended in each bin of work. Unfinished ones count as survivors.

    The prior is one hazard for every bin, which is a heavy-tailed Pareto distribution.
    """

    def __init__(self, parameters: GreedyParameters, *, learns: bool = True) -> None:
        self._parameters, self._learns = parameters, learns
        self._exponent = parameters.priority_exponent if learns else parameters.unshared_exponent
        self._priorities = np.triu(_LEFT_S**-self._exponent)
        # Summed from the left, these are the jobs that have worked through each bin.
        self._survivor_steps = [0] * _BINS
        self._ended_in = [0] * _BINS
        self._new_events = self._used_events = 0
        self._left_s = self._estimate()

    def advance(self, before: int, after: int) -> None:
        """Record that a job has worked through the bins from `before` to just below `after`."""
        self._survivor_steps[before] += 1
        self._survivor_steps[after] -= 1
        self._new_events += 1

    def end(self, at: int) -> None:
        """Record that a job has ended in this bin."""
        self._ended_in[at] += 1
        self._new_events += 1

    def work_left_s(self, at: int, work_done_s: float = 0.0) -> float:
        """The work left to a job in this bin, in one-GPU seconds.

        A job's weight goes as its work left to the power -p. So this is not the plain mean over
        the lengths that it may have, but the value whose power -p is the mean of theirs.
        """
        # It is made again after a few percent more events, and less often once it has very many.
        enough = max(self._used_events // 32, (self._used_events - _SETTLED_EVENTS) // 4)
        if self._learns and self._new_events > enough:
            self._used_events, self._new_events = self._used_events + self._new_events, 0
            self._left_s = self._estimate()
        left_s = self._left_s[at]
        if self._learns and work_done_s:
            least_s = self._parameters.least_share_left * left_s
            return max(left_s - (work_done_s - _MIDDLES_S[at]), least_s)
        return left_s

    def _estimate(self) -> list[float]:
        ended, survived = np.array(self._ended_in), np.cumsum(self._survivor_steps)
        prior_jobs, prior_hazard = self._parameters.prior_jobs, self._parameters.prior_hazard
        hazard = (ended + prior_jobs * prior_hazard) / (ended + survived + prior_jobs)
        hazard[-1] = 1
        alive: Floats = np.r_[1, np.cumprod(1 - hazard[:-1])]
        mean_priority = (self._priorities * (alive * hazard)).sum(axis=1) / alive
        left_s = mean_priority ** (-1 / self._exponent)
        # A power's last digits differ between processors, and would settle ties between jobs.
        rounded_s: list[float] = left_s.astype(np.float32).tolist()
        return rounded_s
