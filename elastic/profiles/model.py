"""A fitted scaling model as it is stored, with its uncertainty."""

from itertools import pairwise
from typing import Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from elastic.common.tables import Floats
from elastic.profiles import equations
from elastic.profiles.documents import Record
from elastic.profiles.equations import Coefficients, Layout
from elastic.profiles.surface import Linearised, Surface, axes

# The fit's noise is Student's t with 4 degrees of freedom. This widens its scale to the sigma
# of a normal with a similar 90% interval.
HEAVY_TAILS = 1.25
# Past the measurements there is nothing to learn a correction's pace from, so assume a faster one.
_UNSEEN_DRIFT = 3.0
_CHUNK_ROWS = 10_000  # derivatives take a few kB a row


class Correction(Record):
    knots: tuple[PositiveFloat, ...] = Field(min_length=1)
    rises: tuple[float, ...]
    span: tuple[PositiveFloat, PositiveFloat]
    """The least and the largest value that was measured."""
    scale: PositiveFloat
    """The standard deviation of its change over one unit of log distance."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.rises) != len(self.knots) - 1 or any(a >= b for a, b in pairwise(self.knots)):
            raise ValueError("knots must increase, with one rise between each pair")
        return self


class ScalingModel(Record):
    reference_batch: PositiveFloat
    coefficients: dict[str, float]
    corrections: dict[str, Correction]
    step_noise: PositiveFloat
    """The scale of run-to-run variation in log step time."""
    network_noise: PositiveFloat
    """The same in log network time, which counts as far as the network is exposed."""
    covariance: tuple[tuple[float, ...], ...]
    """Of the unconstrained coefficients and then the rises, in the order of the fields above."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if set(self.coefficients) != set(Coefficients._fields):
            raise ValueError(f"coefficients must be {', '.join(Coefficients._fields)}")
        if unknown := set(self.corrections) - set(axes(Layout(*np.ones((3, 1))))):
            raise ValueError(f"there is no correction {unknown.pop()}")
        with np.errstate(all="ignore"):
            if not np.isfinite(self._unknowns).all():
                raise ValueError("a coefficient is outside its range")
        size = len(self._unknowns)
        if len(self.covariance) != size or any(len(row) != size for row in self.covariance):
            raise ValueError(f"covariance must be {size} by {size}")
        return self

    def times_s(self, at: Layout) -> tuple[Floats, Floats]:
        """Step time, and the compute time within it."""
        return self._surface(at).times_s(self._unknowns)

    def network_s(self, at: Layout) -> Floats:
        return self._surface(at).network_s(self._unknowns)

    def crossing_s(self, packed: Layout, nodes: Floats) -> Floats:
        """What more nodes add to a step, if nothing is saved inside them."""
        c, gpus, per_node = Coefficients(**self.coefficients), packed.gpus, packed.per_node
        spread_s, packed_s = (
            equations.across_s(c, gpus, count, per_node) for count in (nodes, packed.nodes)
        )
        (before_s, compute_s), network_s = self.times_s(packed), self.network_s(packed)
        after_s = equations.step_s(c, compute_s, network_s + spread_s - packed_s)
        return np.maximum(after_s - before_s, 0)

    def log_sigma(self, at: Layout) -> Floats:
        """The standard deviation of one run's log step time."""
        sigma = np.empty(len(at.gpus))
        for start in range(0, len(sigma), _CHUNK_ROWS):
            rows = slice(start, start + _CHUNK_ROWS)
            sigma[rows] = np.hypot(*self.log_sigmas(at.take(rows)))
        return sigma

    def log_sigmas(self, at: Layout) -> tuple[Floats, Floats]:
        """Standard deviations of log step time: of the fitted curve, and of one run about it."""
        step = self.linearise(at)
        variance = np.einsum("ij,ij->i", step.by_unknown @ self.posterior(), step.by_unknown)
        return np.sqrt(np.maximum(variance, 0) + self._drift(at, step)), self.noise(step)

    def linearise(self, at: Layout) -> Linearised:
        return self._surface(at).linearise(self._unknowns)[0]

    def posterior(self) -> Floats:
        return np.array(self.covariance)

    def noise(self, step: Linearised) -> Floats:
        scale: Floats = np.hypot(self.step_noise, self.network_noise * step.by_log_network)
        return HEAVY_TAILS * scale

    def _drift(self, at: Layout, step: Linearised) -> Floats:
        """The variance that corrections gather beyond what was measured."""
        variance = np.zeros(len(at.gpus))
        along = axes(at)
        for name, correction in self.corrections.items():
            values, applies = along[name]
            inside = np.clip(values, *correction.span)
            weight = step.by_log_network if name.startswith("network") else step.by_log_compute
            variance += applies * (weight * correction.scale) ** 2 * np.abs(np.log(values / inside))
        return _UNSEEN_DRIFT * variance

    def _surface(self, at: Layout) -> Surface:
        knots = {name: correction.knots for name, correction in self.corrections.items()}
        return Surface(at, knots, self.reference_batch)

    @property
    def _unknowns(self) -> Floats:
        rises = [rise for correction in self.corrections.values() for rise in correction.rises]
        return np.concatenate([equations.to_free(Coefficients(**self.coefficients)), rises])
