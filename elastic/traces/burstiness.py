"""How far arrivals are from a steady random stream."""

import math
from dataclasses import dataclass

import numpy as np

from elastic.common.tables import Floats


@dataclass(frozen=True)
class Burstiness:
    """A CV is a standard deviation over a mean. It is None where the log is too short for one."""

    jobs_per_hour: float
    busiest_hour_jobs: int
    gap_cv: float | None
    """Of the times between arrivals. Poisson arrivals give 1."""
    hourly_cv: float | None
    """Of the arrivals in each hour, empty ones included."""
    poisson_hourly_cv: float
    """What Poisson arrivals at the same rate would give."""


def burstiness_of(submit_s: Floats) -> Burstiness:
    submit_s = np.sort(submit_s)
    gaps_s = np.diff(submit_s)
    # Only the hours with arrivals are held, however long the log.
    hour_of, counts = np.unique((submit_s - submit_s[0]) // 3600, return_counts=True)
    hours = float(hour_of[-1] + 1)
    mean = len(submit_s) / hours
    deviation = math.sqrt(max(0.0, float(counts @ counts) / hours - mean**2))
    return Burstiness(
        jobs_per_hour=mean,
        busiest_hour_jobs=int(counts.max()),
        gap_cv=float(gaps_s.std() / gaps_s.mean()) if len(gaps_s) > 1 and gaps_s.any() else None,
        hourly_cv=deviation / mean if hours > 1 else None,
        poisson_hourly_cv=mean**-0.5,
    )
