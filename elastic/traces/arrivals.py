"""When jobs arrive."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from elastic.common.tables import Floats
from elastic.traces.distributions import Distribution, Part


class ArrivalPattern(Part):
    pattern: Literal["poisson", "bursty", "daily", "periodic", "gaps"] = "poisson"
    jobs_per_hour: PositiveFloat = 60.0
    """On average, whatever the pattern."""
    peak: float = Field(default=3.0, ge=1, le=1000)
    """For `bursty` and `daily`: the highest rate over the lowest."""
    burst_s: float = Field(default=300.0, ge=1)
    burst_share: float = Field(default=0.2, gt=0, lt=1)
    """Of the time. Bursts and the lulls between them have exponential lengths."""
    day_s: PositiveFloat = 86_400.0
    gaps: Distribution | None = None
    persistence: float = Field(default=0.0, ge=0, lt=1)
    """For `gaps`: how like the last each gap is, which is what makes busy hours and quiet ones."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.pattern == "gaps" and self.gaps is None:
            raise ValueError("the pattern `gaps` needs their distribution")
        return self

    def times_s(self, span_s: float, random: np.random.Generator) -> Floats:
        mean = self.jobs_per_hour / 3600
        if self.pattern == "periodic":
            return np.arange(random.uniform(), mean * span_s) / mean
        if self.pattern == "gaps":
            return self._by_gaps(round(mean * span_s), random)
        if self.pattern == "daily":
            swing, turn = (self.peak - 1) / (self.peak + 1), 2 * math.pi / self.day_s
            highest = mean * (1 + swing)
            return thinned(lambda t: mean * (1 - swing * np.cos(turn * t)), highest, span_s, random)
        if self.pattern == "bursty":
            lowest = mean / (1 + self.burst_share * (self.peak - 1))
            lengths_s = [self.burst_s * (1 / self.burst_share - 1), self.burst_s]
            turns = 20 + int(3 * span_s / sum(lengths_s))
            edges_s = np.cumsum(random.exponential(np.tile(lengths_s, turns)))
            rates = np.array([lowest, lowest * self.peak])
            return thinned(
                lambda t: rates[np.searchsorted(edges_s, t) % 2], rates[1], span_s, random
            )
        return thinned(lambda t: np.full(len(t), mean), mean, span_s, random)

    def _by_gaps(self, count: int, random: np.random.Generator) -> Floats:
        """An autoregressive series only orders the gaps, so that they keep their distribution."""
        assert self.gaps
        kept, shocks = self.persistence, random.normal(size=count).tolist()
        fresh = math.sqrt(1 - kept**2)
        series = np.fromiter(accumulate(shocks, lambda last, new: kept * last + fresh * new), float)
        return np.cumsum(self.gaps.at(levels_by_rank(series, random)))


def thinned(
    rate_at: Callable[[Floats], Floats], highest: float, span_s: float, random: np.random.Generator
) -> Floats:
    """A Poisson process whose rate changes, by thinning one at the highest."""
    times_s = np.sort(random.uniform(0, span_s, random.poisson(highest * span_s)))
    kept: Floats = times_s[random.uniform(0, highest, len(times_s)) < rate_at(times_s)]
    return kept


def levels_by_rank(scores: Floats, random: np.random.Generator) -> Floats:
    """One from each of as many equal slices of 0 to 1, in the order of the scores."""
    ranks = np.argsort(np.argsort(scores))
    levels: Floats = (ranks + random.uniform(size=len(scores))) / max(1, len(scores))
    return levels
