"""Whether the latest tasks differ from those before, so that the past misleads."""

import math
from dataclasses import dataclass

import numpy as np

from elastic.common.tables import Floats

_LATEST_SHARES = (1 / 3, 1 / 10)
_FEWEST_LATEST = 5
_CHANCE = 0.001
_LEAST_CHANGE = 0.1


@dataclass(frozen=True)
class Drift:
    latest: int
    """So many of the last tasks."""
    change: float
    """Of their mean peak over that of the tasks before: 0.3 is 30% more."""


def drift_in(peaks: Floats) -> Drift | None:
    """The larger change that is both worth acting on and too large for chance, if there is one."""
    found = []
    for share in _LATEST_SHARES:
        if (count := round(share * len(peaks))) < _FEWEST_LATEST:
            continue
        earlier, latest = peaks[:-count], peaks[-count:]
        change = float(latest.mean() / max(earlier.mean(), 1e-3) - 1)
        if abs(change) >= _LEAST_CHANGE and _differ(np.sort(earlier), np.sort(latest)):
            found.append(Drift(count, change))
    return max(found, key=lambda drift: abs(drift.change), default=None)


def _differ(one: Floats, other: Floats) -> bool:
    """Kolmogorov and Smirnov's test of two sorted samples, by its large-sample bound."""
    both = np.r_[one, other]
    below = [np.searchsorted(sample, both, "right") / len(sample) for sample in (one, other)]
    bound = math.sqrt(-math.log(_CHANCE / 2) / 2 * (1 / len(one) + 1 / len(other)))
    return bool(np.abs(below[0] - below[1]).max() > bound)
