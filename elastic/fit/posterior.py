"""Fitting the scaling model: robust Gauss-Newton to the posterior's mode, and its curvature."""

from collections.abc import Callable
from functools import partial

import numpy as np

from elastic.common.tables import Floats
from elastic.fit import priors
from elastic.fit.rows import Rows
from elastic.profiles import equations
from elastic.profiles.equations import Layout
from elastic.profiles.model import Correction, ScalingModel
from elastic.profiles.surface import COEFFICIENTS, Surface, axes

MOST_KNOTS = 12
_ITERATIONS = 30
_SETTLING_ITERATIONS = 4
_STUDENT_DOF = 4.0
_HALVINGS = 6


def fit_model(
    rows: Rows,
    most_knots: int = MOST_KNOTS,
    *,
    reach: Layout | None = None,
    prior_only: bool = False,
) -> ScalingModel:
    """The same rows always give the same model.

    Corrections also get knots along `reach`. With `prior_only` the rows set only the time scales.
    """
    span = rows.at if reach is None else Layout(*np.concatenate([rows.at, reach], axis=1))
    fit = _Fit(rows, span, most_knots)
    if prior_only:
        return fit.model()
    for iteration in range(_ITERATIONS):
        # Extra noise, fading out, keeps rows from being disowned while the curve is still far off.
        fit.improve(slack=0.5 * 0.45**iteration, rescale=iteration >= _SETTLING_ITERATIONS)
    return fit.model()


class _Fit:
    """Observations are each row's log step time and, where sync time is known, log compute time."""

    def __init__(self, rows: Rows, span: Layout, most_knots: int) -> None:
        seen = {name: values[applies] for name, (values, applies) in axes(span).items()}
        self._knots = {name: _choose_knots(values, most_knots) for name, values in seen.items()}
        self._ends = {name: _choose_knots(values, 2) for name, values in seen.items()}
        self._reference_batch = float(rows.at.local_batch.max())
        self._surface = Surface(rows.at, self._knots, self._reference_batch)
        self._split = ~np.isnan(rows.sync_s) & (rows.at.gpus > 1)
        self._observed = np.log(self._stack(rows.step_s, rows.step_s - rows.sync_s))

        rises = [len(knots) - 1 for knots in self._knots.values()]
        self._correction_of_rise = np.repeat(np.arange(len(rises)), rises)
        mean, self._coefficient_sigma = priors.coefficient_prior(rows)
        self._prior_mean = np.concatenate([mean, np.zeros(sum(rises))])
        self._prior_scales = np.array([priors.CORRECTION_SCALES[name] for name in self._knots])
        self._prior_noise = np.array(
            [priors.STEP_NOISE, priors.NETWORK_NOISE, priors.COMPUTE_NOISE]
        )

        self._unknowns, self._scales = self._prior_mean, self._prior_scales
        self._noise = self._prior_noise
        self._covariance = np.diag(1 / self._prior_precision())
        self._curve_variance = np.zeros(len(self._observed))

    def improve(self, *, slack: float, rescale: bool) -> None:
        step, compute = self._surface.linearise(self._unknowns)
        residual = self._observed - self._stack(step.value, compute.value)
        jacobian = self._stack(step.by_unknown, compute.by_unknown)
        one, zero = np.ones_like(step.value), np.zeros_like(step.value)
        noise_parts = self._noise**2 * self._stack(
            np.column_stack([one, step.by_log_network**2, zero]), np.column_stack([zero, zero, one])
        )
        variance = noise_parts.sum(axis=1) + slack**2

        # Student's t as reweighted least squares: the farther a row, the less it pulls.
        surprise = (residual**2 + self._curve_variance) / variance
        weight = (_STUDENT_DOF + 1) / (_STUDENT_DOF + surprise) / variance
        precision = self._prior_precision()
        curvature = jacobian.T @ (jacobian * weight[:, None]) + np.diag(precision)
        self._covariance = np.linalg.inv(curvature)
        pull = jacobian.T @ (weight * residual) - precision * (self._unknowns - self._prior_mean)
        self._descend(self._covariance @ pull, partial(self._loss, weight, precision))
        self._curve_variance = np.einsum("ij,ij->i", jacobian @ self._covariance, jacobian)

        if rescale:
            shares = (noise_parts / variance[:, None]).T
            self._noise = _rescaled(
                self._prior_noise,
                squares=self._noise**2 * (shares @ (weight * residual**2)),
                freedom=shares @ (1 - weight * self._curve_variance),
            )
            learned = 1 - np.diag(self._covariance) * precision
            member = np.equal.outer(np.arange(len(self._knots)), self._correction_of_rise)
            self._scales = _rescaled(
                self._prior_scales,
                squares=member @ self._unknowns[COEFFICIENTS:] ** 2,
                freedom=member @ learned[COEFFICIENTS:],
            )

    def model(self) -> ScalingModel:
        coefficients = equations.to_coefficients(self._unknowns[:COEFFICIENTS])
        rises = self._unknowns[COEFFICIENTS:]
        return ScalingModel(
            reference_batch=self._reference_batch,
            coefficients=coefficients._asdict(),
            corrections={
                name: Correction(
                    knots=knots,
                    rises=rises[self._correction_of_rise == place].tolist(),
                    span=(self._ends[name][0], self._ends[name][-1]),
                    scale=self._scales[place],
                )
                for place, (name, knots) in enumerate(self._knots.items())
            },
            step_noise=self._noise[0],
            network_noise=self._noise[1],
            covariance=tuple(map(tuple, self._covariance.round(10).tolist())),
        )

    def _prior_precision(self) -> Floats:
        sigma = np.concatenate([self._coefficient_sigma, self._scales[self._correction_of_rise]])
        precision: Floats = sigma**-2
        return precision

    def _stack(self, for_step: Floats, for_compute: Floats) -> Floats:
        return np.concatenate([for_step, for_compute[self._split]])

    def _loss(self, weight: Floats, precision: Floats, unknowns: Floats) -> float:
        residual = self._observed - np.log(self._stack(*self._surface.times_s(unknowns)))
        return float(weight @ residual**2 + precision @ (unknowns - self._prior_mean) ** 2)

    def _descend(self, move: Floats, loss: Callable[[Floats], float]) -> None:
        """Take the move, or as much of it as lowers the loss."""
        move = move / max(1.0, np.abs(move).max())
        before = loss(self._unknowns)
        for halvings in range(_HALVINGS):
            if loss(moved := self._unknowns + move / 2**halvings) <= before:
                self._unknowns = moved
                return


def _rescaled(prior: Floats, *, squares: Floats, freedom: Floats) -> Floats:
    """MacKay's evidence update of scales, drawn towards their priors when rows are few."""
    weight = priors.SCALE_WEIGHT_ROWS
    scales: Floats = np.sqrt((squares + weight * prior**2) / (np.maximum(freedom, 0) + weight))
    return scales


def _choose_knots(values: Floats, most: int) -> tuple[float, ...]:
    """The measured values themselves, thinned evenly if there are many."""
    distinct = np.unique(values) if values.size else np.ones(1)
    keep = np.unique(np.linspace(0, len(distinct) - 1, most).round().astype(int))
    return tuple(distinct[keep].tolist())
