"""The distributions that a workload's sizes, durations and gaps may follow."""

from statistics import NormalDist
from typing import Annotated, Any, Literal, Self, TypeAlias

import numpy as np
from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    model_validator,
)

from elastic.common.tables import Floats
from elastic.profiles.documents import Record

_MOST_CHOICES = 40
# Denser towards the top, where a few values carry most of the sum.
_LEVELS = np.r_[
    np.linspace(0, 0.95, 39), 0.965, 0.98, 0.99, 0.995, 0.998, 0.999, 0.9997, 1.0
].round(4)


class Part(Record):
    """Of a file that people write, where a misspelt key must not pass."""

    model_config = ConfigDict(extra="forbid")


class Constant(Part):
    kind: Literal["constant"] = "constant"
    value: NonNegativeFloat

    def at(self, levels: Floats) -> Floats:
        """The values below which these shares of all values lie."""
        return np.full(len(levels), self.value)


class Uniform(Part):
    kind: Literal["uniform"] = "uniform"
    low: NonNegativeFloat
    high: NonNegativeFloat

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low > self.high:
            raise ValueError("low is above high")
        return self

    def at(self, levels: Floats) -> Floats:
        return self.low + (self.high - self.low) * levels


class LogNormal(Part):
    kind: Literal["lognormal"] = "lognormal"
    median: PositiveFloat
    sigma: float = Field(ge=0, le=10)
    max: PositiveFloat = 1e15

    def at(self, levels: Floats) -> Floats:
        scores = np.fromiter(map(NormalDist().inv_cdf, levels.clip(1e-12, 1 - 1e-12)), float)
        values: Floats = np.minimum(self.median * np.exp(self.sigma * scores), self.max)
        return values


class Pareto(Part):
    kind: Literal["pareto"] = "pareto"
    min: PositiveFloat
    alpha: float = Field(ge=0.1)
    max: PositiveFloat = 1e15

    def at(self, levels: Floats) -> Floats:
        values: Floats = self.min * (1 - levels.clip(0, 1 - 1e-12)) ** (-1 / self.alpha)
        return values.clip(max=self.max)


class OneOf(Part):
    kind: Literal["choice"] = "choice"
    values: tuple[NonNegativeFloat, ...] = Field(min_length=1)
    weights: tuple[PositiveFloat, ...] | None = None

    @model_validator(mode="after")
    def _paired(self) -> Self:
        if self.weights and len(self.weights) != len(self.values):
            raise ValueError("there must be one weight for each value")
        return self

    def at(self, levels: Floats) -> Floats:
        order = np.argsort(self.values)
        shares = np.cumsum(np.array(self.weights or [1.0] * len(order))[order])
        return np.array(self.values)[order][np.searchsorted(shares / shares[-1], levels)]


class Quantiles(Part):
    """Between two of them, log(1 + value) is linear in the level."""

    kind: Literal["quantiles"] = "quantiles"
    levels: tuple[Annotated[float, Field(ge=0, le=1)], ...] = Field(min_length=2)
    values: tuple[NonNegativeFloat, ...]
    whole: bool = False

    @model_validator(mode="after")
    def _rising(self) -> Self:
        if len(self.levels) != len(self.values) or (np.diff([self.levels, self.values]) < 0).any():
            raise ValueError("levels and values must rise, and be as many")
        return self

    def at(self, levels: Floats) -> Floats:
        values: Floats = np.expm1(np.interp(levels, self.levels, np.log1p(self.values)))
        return values.round(0 if self.whole else 6)


def _from_text(value: Any) -> Any:
    """A number, or text such as `lognormal:median=8,sigma=1` or `choice:values=1/2/4`."""
    if isinstance(value, int | float) or (isinstance(value, str) and value[:1].isdigit()):
        return {"kind": "constant", "value": value}
    if not isinstance(value, str):
        return value
    kind, _, rest = value.partition(":")
    pairs = (part.partition("=") for part in rest.split(",") if part)
    lists = ("values", "weights", "levels")
    return {"kind": kind} | {k: v.split("/") if k in lists else v for k, _, v in pairs}


Distribution: TypeAlias = Annotated[
    Constant | Uniform | LogNormal | Pareto | OneOf | Quantiles,
    Field(discriminator="kind"),
    BeforeValidator(_from_text),
]


def fitted_to(sample: Floats) -> OneOf | Quantiles:
    """No family of a few parameters holds the spikes of real logs, such as jobs of 8 GPUs."""
    values, counts = np.unique(sample, return_counts=True)
    if len(values) <= _MOST_CHOICES:
        return OneOf(values=values.tolist(), weights=counts.tolist())
    at_levels = np.quantile(sample, _LEVELS, method="inverted_cdf")
    return Quantiles(
        levels=_LEVELS.tolist(), values=at_levels.tolist(), whole=not (values % 1).any()
    )
