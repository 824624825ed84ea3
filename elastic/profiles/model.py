"""The fitted scaling model: the equations, the corrections to them, and their uncertainty.

A **correction** is a piecewise-linear curve that is added to log compute time or to log network
time. The model's **parameters** are one vector: the unconstrained coefficients, and then the rises
between each correction's knots. The rises are scaled so that equal priors on them make a
correction a Brownian motion.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from elastic.common.tables import Bools, Floats
from elastic.profiles import equations
from elastic.profiles.documents import Record, is_increasing
from elastic.profiles.equations import Coefficients
from elastic.profiles.parallel import Numbers, ParallelConfig

COEFFICIENT_COUNT = len(Coefficients._fields)
Z90 = 1.645
"""The standard deviations from the middle of a normal 90% interval to either end."""
STUDENT_T_WIDENING = 1.25
"""From the scale of the fit's noise, a Student's t, to a normal with a similar 90% interval."""
# No measurement shows how fast a correction changes beyond them all, so it is assumed to be faster.
_EXTRAPOLATION_VARIANCE_FACTOR = 3.0
_CHUNK_ROWS = 10_000  # derivatives take a few kB a row
_FINITE_DIFFERENCE = 1e-6


def correction_axes(config: ParallelConfig) -> dict[str, tuple[Floats, Bools]]:
    """For each correction: the variable that it runs along, and the rows that it applies to.

    The first word of its name says which of the two times it corrects.
    """
    ranks = config.as_replicas
    everywhere, several, across = config.gpus > 0, ranks.gpus > 1, ranks.nodes > 1
    return {
        "compute_by_batch": (config.local_batch, everywhere),
        "compute_by_per_node": (config.gpus_per_node, everywhere),
        "network_by_batch": (config.local_batch, several),
        "network_inside_by_gpus": (ranks.gpus, several & ~across),
        "network_across_by_gpus": (ranks.gpus, across),
        "network_across_by_nodes": (ranks.nodes, across),
        "network_across_by_per_node": (ranks.gpus_per_node, across),
    }


class Linearised(NamedTuple):
    """A log time at each row, with its derivatives."""

    log_time: Floats
    by_parameter: Floats
    by_log_compute: Floats
    by_log_network: Floats


class ModelFunction:
    """Step and compute time at fixed configurations, as a function of the parameters."""

    def __init__(
        self, config: ParallelConfig, knots: Mapping[str, Sequence[float]], reference_batch: float
    ) -> None:
        self._config, self._reference_batch = config, reference_batch
        axes = correction_axes(config)
        columns, is_network = [np.empty((len(config.gpus), 0))], []
        for name, own_knots in knots.items():
            if len(own_knots) > 1:
                columns.append(_ramps(*axes[name], np.log(own_knots)))
                is_network += [name.startswith("network")] * (len(own_knots) - 1)
        self._ramps, self._is_network = np.hstack(columns), np.array(is_network, dtype=bool)

    def times_s(self, parameters: Floats) -> tuple[Floats, Floats]:
        """Step time, and the compute time within it."""
        return self._times_s(parameters[:COEFFICIENT_COUNT], *self._corrections(parameters))

    def network_s(self, parameters: Floats) -> Numbers:
        """The whole time of the communication, whether compute hides it or not."""
        c = equations.constrain(parameters[:COEFFICIENT_COUNT])
        return equations.network_s(c, self._config) * np.exp(self._corrections(parameters)[1])

    def linearise(self, parameters: Floats) -> tuple[Linearised, Linearised]:
        """Log step time and log compute time, with derivatives by finite differences.

        One broadcast evaluation moves each coefficient in turn, and then the two log times.
        """
        start = np.r_[parameters[:COEFFICIENT_COUNT], 0.0, 0.0]
        moves = _FINITE_DIFFERENCE * np.eye(len(start), len(start) + 1, k=1)
        moved = (start[:, None] + moves)[:, :, None]
        on_compute, on_network = self._corrections(parameters)
        on_compute, on_network = on_compute + moved[-2], on_network + moved[-1]
        step_s, compute_s = self._times_s(moved[:-2], on_compute, on_network)
        return self._differentiate(np.log(step_s)), self._differentiate(np.log(compute_s))

    def _differentiate(self, log_times: Floats) -> Linearised:
        slopes = ((log_times[1:] - log_times[0]) / _FINITE_DIFFERENCE).T
        by_rise = self._ramps * np.where(self._is_network, slopes[:, -1:], slopes[:, -2:-1])
        by_parameter = np.hstack([slopes[:, :-2], by_rise])
        return Linearised(log_times[0], by_parameter, slopes[:, -2], slopes[:, -1])

    def _corrections(self, parameters: Floats) -> tuple[Floats, Floats]:
        """What the corrections add to log compute time, and to log network time."""
        rises = parameters[COEFFICIENT_COUNT:]
        return self._ramps @ (rises * ~self._is_network), self._ramps @ (rises * self._is_network)

    def _times_s(
        self, unconstrained: Floats, on_compute: Floats, on_network: Floats
    ) -> tuple[Floats, Floats]:
        c = equations.constrain(unconstrained)
        compute_s = equations.compute_s(c, self._config, self._reference_batch) * np.exp(on_compute)
        network_s = equations.network_s(c, self._config) * np.exp(on_network)
        return equations.step_s(c, compute_s, network_s), compute_s


def _ramps(values: Floats, applies: Bools, log_knots: Floats) -> Numbers:
    """A column for each gap between knots, rising across it and level on both sides."""
    gaps = np.diff(log_knots)
    progress = np.clip((np.log(values)[:, None] - log_knots[:-1]) / gaps, 0, 1)
    return (progress - 0.5) * np.sqrt(gaps) * applies[:, None]


class Correction(Record):
    """A fitted piecewise-linear curve along one of `correction_axes`."""

    knots: tuple[PositiveFloat, ...] = Field(min_length=1)
    rises: tuple[float, ...]
    span: tuple[PositiveFloat, PositiveFloat]
    """The least and the largest value that was measured."""
    scale: PositiveFloat
    """The standard deviation of its change over one unit of log distance."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.rises) != len(self.knots) - 1 or not is_increasing(self.knots):
            raise ValueError("knots must increase, with one rise between each pair")
        return self


class ScalingModel(Record):
    """A fitted model as it is stored. Its methods take flattened configurations."""

    reference_batch: PositiveFloat
    coefficients: dict[str, float]
    corrections: dict[str, Correction]
    step_noise: PositiveFloat
    """The scale of run-to-run variation in log step time."""
    network_noise: PositiveFloat
    """The scale of that in log network time, which counts as far as the network is exposed."""
    covariance: tuple[tuple[float, ...], ...]
    """The posterior covariance of the parameters."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if set(self.coefficients) != set(Coefficients._fields):
            raise ValueError(f"coefficients must be {', '.join(Coefficients._fields)}")
        known = correction_axes(ParallelConfig(1, 1, 1).flattened())
        if unknown := set(self.corrections) - set(known):
            raise ValueError(f"there is no correction {unknown.pop()}")
        with np.errstate(all="ignore"):
            if not np.isfinite(self._parameters).all():
                raise ValueError("a coefficient is outside its range")
        size = len(self._parameters)
        if len(self.covariance) != size or any(len(row) != size for row in self.covariance):
            raise ValueError(f"covariance must be {size} by {size}")
        return self

    def times_s(self, config: ParallelConfig) -> tuple[Floats, Floats]:
        """Step time, and the compute time within it."""
        return self._function(config).times_s(np.array(self._parameters))

    def network_s(self, config: ParallelConfig) -> Numbers:
        """The whole time of the communication, whether compute hides it or not."""
        return self._function(config).network_s(np.array(self._parameters))

    def spreading_s(self, packed: ParallelConfig, nodes: Floats) -> Numbers:
        """What a step gains in length on more nodes, if nothing is saved inside each."""
        c = Coefficients(**self.coefficients)
        spread_s = equations.across_nodes_s(c, packed.gpus, nodes, packed.gpus_per_node)
        packed_s = equations.across_nodes_s(c, packed.gpus, packed.nodes, packed.gpus_per_node)
        before_s, compute_s = self.times_s(packed)
        after_s = equations.step_s(c, compute_s, self.network_s(packed) + spread_s - packed_s)
        return np.maximum(after_s - before_s, 0)

    def linearise(self, config: ParallelConfig) -> Linearised:
        """Log step time, with its derivatives."""
        return self._function(config).linearise(np.array(self._parameters))[0]

    def log_sigma(self, config: ParallelConfig) -> Floats:
        """The standard deviation of one run's log step time: the curve's own, and the noise."""
        sigma, covariance = np.empty(len(config.gpus)), np.array(self.covariance)
        for start in range(0, len(sigma), _CHUNK_ROWS):
            rows = slice(start, start + _CHUNK_ROWS)
            chunk = config.take(rows)
            step = self.linearise(chunk)
            fitted = np.einsum("ij,ij->i", step.by_parameter @ covariance, step.by_parameter)
            variance = np.maximum(fitted, 0) + self._extrapolation_variance(chunk, step)
            sigma[rows] = np.hypot(np.sqrt(variance), self.noise_sigma(step))
        return sigma

    def noise_sigma(self, step: Linearised) -> Numbers:
        """The standard deviation of one run's log step time about the curve."""
        scale = np.hypot(self.step_noise, self.network_noise * step.by_log_network)
        return STUDENT_T_WIDENING * scale

    def _extrapolation_variance(self, config: ParallelConfig, step: Linearised) -> Floats:
        """The variance of log step time that corrections gather beyond what was measured."""
        variance, axes = np.zeros(len(config.gpus)), correction_axes(config)
        for name, correction in self.corrections.items():
            values, applies = axes[name]
            distance = np.abs(np.log(values / np.clip(values, *correction.span)))
            weight = step.by_log_network if name.startswith("network") else step.by_log_compute
            variance += applies * (weight * correction.scale) ** 2 * distance
        return _EXTRAPOLATION_VARIANCE_FACTOR * variance

    def _function(self, config: ParallelConfig) -> ModelFunction:
        knots = {name: correction.knots for name, correction in self.corrections.items()}
        return ModelFunction(config, knots, self.reference_batch)

    @cached_property
    def _parameters(self) -> tuple[float, ...]:
        """The parameter vector. It is a tuple since Pydantic's `==` fails on a cached array."""
        rises = [rise for correction in self.corrections.values() for rise in correction.rises]
        return *equations.unconstrain(Coefficients(**self.coefficients)).tolist(), *rises
