"""When jobs arrive: the patterns that a workload may follow, and how bursty real arrivals are."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, Self

import numpy as np
from numpy.random import Generator
from pydantic import Field, PositiveFloat, model_validator

from elastic.common.tables import Floats
from elastic.traces.distributions import Distribution, SpecModel, stratified_levels


class ArrivalPattern(SpecModel):
    """The `arrivals` of a workload's parameters."""

    pattern: Literal["poisson", "bursty", "daily", "periodic", "gaps"] = "poisson"
    jobs_per_hour: PositiveFloat = 60.0
    """The mean rate, whatever the pattern."""
    peak: float = Field(default=3.0, ge=1, le=1000)
    """For `bursty` and `daily`: the highest rate over the lowest."""
    burst_s: float = Field(default=300.0, ge=1)
    """For `bursty`: a burst's mean length. Bursts and lulls have exponential lengths."""
    burst_share: float = Field(default=0.2, gt=0, lt=1)
    """For `bursty`: the share of the time that is in bursts."""
    day_s: PositiveFloat = 86_400.0
    """For `daily`: the length of a cycle, which starts at the lowest rate."""
    gaps: Distribution | None = None
    """For `gaps`: the distribution of the seconds between arrivals."""
    persistence: float = Field(default=0.0, ge=0, lt=1)
    """For `gaps`: how like the last each gap is, which is what makes busy hours and quiet ones."""

    @model_validator(mode="after")
    def _check_gaps(self) -> Self:
        if self.pattern == "gaps" and self.gaps is None:
            raise ValueError("the pattern `gaps` needs their distribution")
        return self

    def times_s(self, span_s: float, random: Generator) -> Floats:
        """Draw the times, in order, of the arrivals in `span_s` seconds."""
        rate = self.jobs_per_hour / 3600
        if self.pattern == "periodic":
            return np.arange(random.uniform(), rate * span_s) / rate
        if self.pattern == "gaps" and self.gaps:
            # An autoregressive series only orders the gaps, so that they keep their distribution.
            scores = _autoregressive(self.persistence, round(rate * span_s), random)
            return np.cumsum(self.gaps.at(stratified_levels(scores, random)))
        if self.pattern == "daily":
            swing, radians_per_s = (self.peak - 1) / (self.peak + 1), 2 * math.pi / self.day_s
            highest = rate * (1 + swing)
            return poisson_times_s(
                lambda t: rate * (1 - swing * np.cos(radians_per_s * t)), highest, span_s, random
            )
        if self.pattern == "bursty":
            lowest = rate / (1 + self.burst_share * (self.peak - 1))
            rates = np.array([lowest, lowest * self.peak])
            mean_lengths_s = [self.burst_s * (1 / self.burst_share - 1), self.burst_s]
            cycles = 20 + int(3 * span_s / sum(mean_lengths_s))  # enough to outlast the span
            switches_s = np.cumsum(random.exponential(np.tile(mean_lengths_s, cycles)))
            return poisson_times_s(
                lambda t: rates[np.searchsorted(switches_s, t) % 2], rates[1], span_s, random
            )
        return poisson_times_s(lambda t: np.full(len(t), rate), rate, span_s, random)


def poisson_times_s(
    rate_at: Callable[[Floats], Floats], max_rate: float, span_s: float, random: Generator
) -> Floats:
    """Draw a Poisson process whose rate a second changes, by thinning one at the `max_rate`."""
    times_s = np.sort(random.uniform(0, span_s, random.poisson(max_rate * span_s)))
    return times_s[random.uniform(0, max_rate, len(times_s)) < rate_at(times_s)]


def _autoregressive(correlation: float, count: int, random: Generator) -> Floats:
    """An AR(1) series of standard normal scores, each with this correlation to the last."""
    noise, noise_weight = random.normal(size=count).tolist(), math.sqrt(1 - correlation**2)
    series = accumulate(noise, lambda last, new: correlation * last + noise_weight * new)
    return np.fromiter(series, float)


@dataclass(frozen=True)
class Burstiness:
    """How far arrivals are from a steady random stream.

    A CV is a standard deviation over a mean. It is None where the log is too short for one.
    """

    jobs_per_hour: float
    busiest_hour_jobs: int
    gap_cv: float | None
    """The CV of the times between arrivals. Poisson arrivals give 1."""
    hourly_cv: float | None
    """The CV of the count of arrivals in each hour, including the empty hours."""
    poisson_hourly_cv: float
    """The `hourly_cv` that Poisson arrivals at the same rate would give."""


def burstiness_of(submit_s: Floats) -> Burstiness:
    """Measure how bursty these submit times are. They may be in any order."""
    submit_s = np.sort(submit_s)
    gaps_s = np.diff(submit_s)
    # Only the hours with arrivals are held, however long the log.
    busy_hours, counts = np.unique((submit_s - submit_s[0]) // 3600, return_counts=True)
    hours = float(busy_hours[-1] + 1)
    mean = len(submit_s) / hours
    deviation = math.sqrt(max(0.0, float(counts @ counts) / hours - mean**2))
    return Burstiness(
        jobs_per_hour=mean,
        busiest_hour_jobs=int(counts.max()),
        gap_cv=float(gaps_s.std() / gaps_s.mean()) if len(gaps_s) > 1 and gaps_s.any() else None,
        hourly_cv=deviation / mean if hours > 1 else None,
        poisson_hourly_cv=mean**-0.5,
    )
