"""When a series of timings is long enough, and what to say when it is not to be trusted."""

import math
from collections.abc import Sequence

import numpy as np

PREFETCH_BATCHES = 2
"""By each data loader. A warm-up must use them up, or they would hide a slow one."""
LEAST_SAMPLES = 3
_STEADY_SAMPLES = 5
_MOST_SAMPLES = 1000
_MEDIAN_ERROR = 0.01
_DRIFT = 0.03
_NOISY_IQR = 0.10
_ROUND_S = 0.25


def iqr(times_s: Sequence[float]) -> float:
    low, high = np.percentile(times_s, [25, 75])
    return float(high - low)


def is_steady(times_s: Sequence[float]) -> bool:
    """The median's standard error is within 1% of it, and the two halves agree within 3%."""
    count = len(times_s)
    if count < _STEADY_SAMPLES:
        return False
    median_s = np.median(times_s)
    # For normal noise, sigma is IQR / 1.349 and the median's error is 1.253 sigma / sqrt(n).
    error_s = 0.929 * iqr(times_s) / math.sqrt(count)
    drift_s = abs(np.median(times_s[: count // 2]) - np.median(times_s[count // 2 :]))
    return bool(error_s <= _MEDIAN_ERROR * median_s and drift_s <= _DRIFT * median_s)


def next_round(times_s: Sequence[float], least_s: float, most_s: float) -> int:
    """How many more samples to take before looking again; 0 when there are enough.

    It depends on the timings alone, so ranks that share them stop together.
    """
    if len(times_s) < LEAST_SAMPLES:
        return 1
    spent_s, typical_s = sum(times_s), float(np.median(times_s))
    if spent_s + typical_s > most_s or (spent_s >= least_s and is_steady(times_s)):
        return 0
    return min(round_size(typical_s), _MOST_SAMPLES - len(times_s))


def round_size(typical_s: float) -> int:
    """Enough steps that the pause between two rounds touches few of them."""
    return min(_MOST_SAMPLES, math.ceil(_ROUND_S / max(typical_s, 1e-9)))


def warnings_for(times_s: Sequence[float]) -> list[str]:
    spread = iqr(times_s) / float(np.median(times_s))
    if spread > _NOISY_IQR:
        return [
            f"noisy: the interquartile range is {spread:.0%} of the median. "
            "Stop other work on this machine, then measure again with --overwrite."
        ]
    return []
