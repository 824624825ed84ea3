"""The distributions that a workload's sizes, durations and gaps may follow.

Each has a method `at`, its quantile function: for each level from 0 to 1, it gives the value below
which that share of all values lies.
"""

from statistics import NormalDist
from typing import Annotated, Any, Literal, Self, TypeAlias

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from elastic.common.tables import Floats
from elastic.profiles.documents import Record

_MAX_CHOICES = 40
# Denser towards the top, where a few values carry most of the sum.
_TAIL_LEVELS = (0.965, 0.98, 0.99, 0.995, 0.998, 0.999, 0.9997, 1.0)
_FITTED_LEVELS = [*np.linspace(0, 0.95, 39).round(4).tolist(), *_TAIL_LEVELS]


class SpecModel(Record, extra="forbid"):
    """The base of each part of a workload's parameters. People write them, so keys are checked."""


class Constant(SpecModel):
    """Always the same value."""

    kind: Literal["constant"] = "constant"
    value: NonNegativeFloat

    def at(self, levels: Floats) -> Floats:
        return np.full(len(levels), self.value)


class Uniform(SpecModel):
    """Any value from `low` to `high`, all equally likely."""

    kind: Literal["uniform"] = "uniform"
    low: NonNegativeFloat
    high: NonNegativeFloat

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low > self.high:
            raise ValueError("low is above high")
        return self

    def at(self, levels: Floats) -> Floats:
        return self.low + (self.high - self.low) * levels


class LogNormal(SpecModel):
    """A value whose logarithm is normal with the deviation `sigma`, capped at `max`."""

    kind: Literal["lognormal"] = "lognormal"
    median: PositiveFloat
    sigma: float = Field(ge=0, le=10)
    max: PositiveFloat = 1e15

    def at(self, levels: Floats) -> Floats:
        scores = np.fromiter(map(NormalDist().inv_cdf, levels.clip(1e-12, 1 - 1e-12)), float)
        values: Floats = np.minimum(self.median * np.exp(self.sigma * scores), self.max)
        return values


class Pareto(SpecModel):
    """A power law from `min` up, whose tail is heavier for a smaller `alpha`, capped at `max`."""

    kind: Literal["pareto"] = "pareto"
    min: PositiveFloat
    alpha: float = Field(ge=0.1)
    max: PositiveFloat = 1e15

    def at(self, levels: Floats) -> Floats:
        values: Floats = self.min * (1 - levels.clip(0, 1 - 1e-12)) ** (-1 / self.alpha)
        return values.clip(max=self.max)


class Choice(SpecModel):
    """One of a few `values`, by their `weights` or else evenly."""

    kind: Literal["choice"] = "choice"
    values: tuple[NonNegativeFloat, ...] = Field(min_length=1)
    weights: tuple[PositiveFloat, ...] | None = None

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.weights and len(self.weights) != len(self.values):
            raise ValueError("there must be one weight for each value")
        return self

    def at(self, levels: Floats) -> Floats:
        order = np.argsort(self.values)
        shares = np.cumsum(np.array(self.weights or [1.0] * len(order))[order])
        return np.array(self.values)[order][np.searchsorted(shares / shares[-1], levels)]


class Quantiles(SpecModel):
    """A table of quantiles, between which log(1 + value) is linear in the level."""

    kind: Literal["quantiles"] = "quantiles"
    levels: tuple[Annotated[float, Field(ge=0, le=1)], ...] = Field(min_length=2)
    values: tuple[NonNegativeFloat, ...]
    whole: bool = False
    """Whether to round each value to a whole number."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if len(self.levels) != len(self.values) or (np.diff([self.levels, self.values]) < 0).any():
            raise ValueError("levels and values must rise, and be as many")
        return self

    def at(self, levels: Floats) -> Floats:
        values: Floats = np.expm1(np.interp(levels, self.levels, np.log1p(self.values)))
        return values.round(0 if self.whole else 6)


def _from_text(value: Any) -> Any:
    """The fields of a distribution that is given as a number, or as `choice:values=1/2/4`."""
    if isinstance(value, int | float) or (isinstance(value, str) and value[:1].isdigit()):
        return {"kind": "constant", "value": value}
    if not isinstance(value, str):
        return value
    kind, _, parameters = value.partition(":")
    fields: dict[str, Any] = {"kind": kind}
    for parameter in filter(None, parameters.split(",")):
        key, _, text = parameter.partition("=")
        fields[key] = text.split("/") if key in ("values", "weights", "levels") else text
    return fields


Distribution: TypeAlias = Annotated[
    Constant | Uniform | LogNormal | Pareto | Choice | Quantiles,
    Field(discriminator="kind"),
    BeforeValidator(_from_text),
]


def empirical_distribution(sample: Floats) -> Choice | Quantiles:
    """A sample's own distribution. No family would keep its spikes, such as jobs of 8 GPUs."""
    values, counts = np.unique(sample, return_counts=True)
    if len(values) <= _MAX_CHOICES:
        return Choice(values=values.tolist(), weights=counts.tolist())
    quantiles = np.quantile(sample, _FITTED_LEVELS, method="inverted_cdf").tolist()
    return Quantiles(levels=tuple(_FITTED_LEVELS), values=quantiles, whole=not (values % 1).any())


def stratified_levels(scores: Floats, random: np.random.Generator) -> Floats:
    """A level from 0 to 1 for each score, in the scores' order, and one from each equal slice."""
    ranks = np.argsort(np.argsort(scores))
    return (ranks + random.uniform(size=len(scores))) / max(1, len(scores))
