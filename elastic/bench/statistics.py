"""Intervals and paired tests over seeds, since jobs that share a cluster are not independent."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_RESAMPLES = 2000


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds, and its 95% BCa bootstrap interval."""

    mean: float
    low: float
    high: float


def estimate(values: Sequence[float | None]) -> Estimate | None:
    from scipy.stats import bootstrap

    known = np.array([value for value in values if value is not None], float)
    if not known.size:
        return None
    mean = float(known.mean())
    if np.ptp(known) <= 1e-12 * abs(mean):
        return Estimate(mean, mean, mean)
    with warnings.catch_warnings(action="ignore"):
        found = bootstrap([known], np.mean, n_resamples=_RESAMPLES, method="BCa", random_state=0)
    low, high = found.confidence_interval
    # With two or three values BCa can be undefined, and their range is all that is known.
    if not np.isfinite(low + high):
        low, high = known.min(), known.max()
    return Estimate(mean, float(low), float(high))


def paired_p(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """Wilcoxon's signed-rank test, two-sided."""
    from scipy.stats import wilcoxon

    differences = np.subtract(ours, theirs).round(12)
    differences = differences[differences != 0]
    return float(wilcoxon(differences).pvalue) if len(differences) > 1 else 1.0


def holm(p_values: Sequence[float]) -> list[float]:
    """Each raised so that the chance of any false finding among them all is what it says."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(p_values), 0, -1))
    return [min(1.0, p) for p in adjusted.tolist()]
