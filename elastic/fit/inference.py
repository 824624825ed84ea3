"""Estimating the scaling model from measured points, and checking it by cross-validation.

The fit is Bayesian. Robust Gauss-Newton steps find the posterior's mode, and the curvature there
gives its covariance. The priors' times are relative to the measured ones.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from elastic.common.tables import Bools, Floats
from elastic.profiles import equations
from elastic.profiles.equations import Coefficients
from elastic.profiles.measurements import MergedPoint
from elastic.profiles.model import (
    COEFFICIENT_COUNT,
    Correction,
    ModelFunction,
    ScalingModel,
    correction_axes,
)
from elastic.profiles.parallel import Numbers, ParallelConfig
from elastic.profiles.profile import Validation

MAX_KNOTS = 12
_ITERATIONS = 30
_FIXED_SCALE_ITERATIONS = 4
_STUDENT_DOF = 4.0
_LINE_SEARCH_HALVINGS = 6

# The fit starts from these scales, in log time, and the points then move them.
_PRIOR_NOISE = np.array([0.02, 0.06, 0.03])  # of step, network and compute time
_PRIOR_CORRECTION_SCALES = {
    "compute_by_batch": 0.06,
    "compute_by_per_node": 0.03,
    "network_by_batch": 0.03,
    "network_inside_by_gpus": 0.25,
    "network_across_by_gpus": 0.08,
    "network_across_by_nodes": 0.15,
    "network_across_by_per_node": 0.10,
}
_PRIOR_SCALE_WEIGHT = 3.0  # a prior scale counts for as much as this many points

_FOLDS = 8
_LEAST_POINTS_TO_FOLD = 3
# An outlier is beyond both of these.
_OUTLIER_SIGMAS, _OUTLIER_RATIO = 4.0, 1.25


class Observations(NamedTuple):
    """Measured points as the arrays that a fit works on, a row for each configuration."""

    config: ParallelConfig
    step_s: Floats
    sync_s: Floats
    """The communication within each step, or NaN where that was not measured."""
    is_measured: Bools
    """Whether all of the ranks ran, and so could slow each other."""

    @classmethod
    def of(cls, points: Sequence[MergedPoint]) -> Self:
        step_s, sync_s = np.array([(p.step_time, p.sync_time) for p in points], dtype=float).T
        is_measured = np.array([p.basis == "measured" for p in points])
        return cls(ParallelConfig.stack([p.config for p in points]), step_s, sync_s, is_measured)

    def take(self, rows: Any) -> "Observations":
        columns = self.step_s[rows], self.sync_s[rows], self.is_measured[rows]
        return Observations(self.config.take(rows), *columns)


def fit_model(
    observed: Observations,
    max_knots: int = MAX_KNOTS,
    *,
    knots_from: ParallelConfig | None = None,
    prior_only: bool = False,
) -> ScalingModel:
    """Fit the model. The same observations always give the same one.

    Args:
        observed: The measured points.
        max_knots: The most knots of each correction. With 1 there are no corrections.
        knots_from: The configurations to place knots at, if not only the observed ones.
        prior_only: Take only the times' magnitudes from the observations, and return the prior.
    """
    posterior = _Posterior(observed, knots_from or observed.config, max_knots)
    for iteration in range(0 if prior_only else _ITERATIONS):
        # Extra noise, fading out, keeps points from looking like outliers to a curve still far off.
        extra_noise = 0.5 * 0.45**iteration
        posterior.improve(extra_noise, update_scales=iteration >= _FIXED_SCALE_ITERATIONS)
    return posterior.model()


def cross_validate(points: Sequence[MergedPoint], max_knots: int) -> Validation | None:
    """The error on each fold of the points, of a fit to the others. None if there are too few.

    Repeats that disagree are scored at both ends, since no run took their median.
    """
    observed, count = Observations.of(points), len(points)
    if count < _LEAST_POINTS_TO_FOLD:
        return None
    folds = min(_FOLDS, count)
    fold_of_row = np.random.default_rng(0).permutation(count) % folds
    ends_s = np.array([p.repeat_range_s or (p.step_time, p.step_time) for p in points]).T
    errors = np.empty(count)
    for fold in range(folds):
        unseen = fold_of_row == fold
        model = fit_model(observed.take(~unseen), max_knots)
        step_s, _ = model.times_s(observed.config.take(unseen))
        errors[unseen] = np.abs(step_s / ends_s[:, unseen] - 1).mean(axis=0)
    return Validation(points=count, folds=folds, mean_error=errors.mean(), worst_error=errors.max())


def find_outliers(observed: Observations, model: ScalingModel) -> Bools:
    """Whether each observation is so far from the fitted model that the others contradict it."""
    distance = np.abs(np.log(observed.step_s / model.times_s(observed.config)[0]))
    bound = np.maximum(_OUTLIER_SIGMAS * model.log_sigma(observed.config), np.log(_OUTLIER_RATIO))
    return np.asarray((distance > bound) & observed.is_measured)  # emulation has no stray runs


class _Posterior:
    """A fit in progress. Its targets are log step times, and log compute times where known."""

    def __init__(self, observed: Observations, knots_from: ParallelConfig, max_knots: int) -> None:
        axes = correction_axes(knots_from)
        seen = {name: values[applies] for name, (values, applies) in axes.items()}
        self._knots = {name: _choose_knots(values, max_knots) for name, values in seen.items()}
        self._ends = {name: _choose_knots(values, 2) for name, values in seen.items()}
        self._reference_batch = float(observed.config.batch_per_gpu.max())
        self._function = ModelFunction(observed.config, self._knots, self._reference_batch)
        self._has_sync = ~np.isnan(observed.sync_s) & (observed.config.gpus > 1)
        self._targets = np.log(self._stack(observed.step_s, observed.step_s - observed.sync_s))

        rises = [len(knots) - 1 for knots in self._knots.values()]
        self._correction_of_rise = np.repeat(np.arange(len(rises)), rises)
        mean, self._coefficient_sigma = _coefficient_prior(observed)
        self._prior_mean = np.concatenate([mean, np.zeros(sum(rises))])
        self._prior_scales = np.array([_PRIOR_CORRECTION_SCALES[name] for name in self._knots])

        self._parameters, self._scales = self._prior_mean, self._prior_scales
        self._noise = _PRIOR_NOISE
        self._covariance = np.diag(1 / self._prior_precision())
        self._curve_variance = np.zeros(len(self._targets))

    def improve(self, extra_noise: float, *, update_scales: bool) -> None:
        """Take one Gauss-Newton step, and perhaps estimate the noise and correction scales anew."""
        step, compute = self._function.linearise(self._parameters)
        residual = self._targets - self._stack(step.log_time, compute.log_time)
        jacobian = self._stack(step.by_parameter, compute.by_parameter)
        # How much of each target's variance is from step, network and compute noise.
        one, zero = np.ones_like(step.log_time), np.zeros_like(step.log_time)
        noise_parts = self._noise**2 * self._stack(
            np.column_stack([one, step.by_log_network**2, zero]), np.column_stack([zero, zero, one])
        )
        variance = noise_parts.sum(axis=1) + extra_noise**2

        # Student's t as reweighted least squares: the farther a point, the less it pulls.
        squared_z = (residual**2 + self._curve_variance) / variance
        weight = (_STUDENT_DOF + 1) / (_STUDENT_DOF + squared_z) / variance
        precision = self._prior_precision()
        curvature = jacobian.T @ (jacobian * weight[:, None]) + np.diag(precision)
        self._covariance = np.linalg.inv(curvature)
        from_prior = self._parameters - self._prior_mean
        descent = jacobian.T @ (weight * residual) - precision * from_prior
        self._line_search(self._covariance @ descent, weight, precision)
        self._curve_variance = np.einsum("ij,ij->i", jacobian @ self._covariance, jacobian)

        if update_scales:
            shares = (noise_parts / variance[:, None]).T
            squares = self._noise**2 * (shares @ (weight * residual**2))
            freedom = shares @ (1 - weight * self._curve_variance)
            self._noise = _evidence_update(_PRIOR_NOISE, squares, freedom)

            owns_rise = np.equal.outer(np.arange(len(self._knots)), self._correction_of_rise)
            squares = owns_rise @ self._parameters[COEFFICIENT_COUNT:] ** 2
            freedom = owns_rise @ (1 - np.diag(self._covariance) * precision)[COEFFICIENT_COUNT:]
            self._scales = _evidence_update(self._prior_scales, squares, freedom)

    def model(self) -> ScalingModel:
        """The present estimate, in the form that is stored."""
        rises, corrections = self._parameters[COEFFICIENT_COUNT:], {}
        for index, (name, knots) in enumerate(self._knots.items()):
            own = rises[self._correction_of_rise == index].tolist()
            span, scale = (self._ends[name][0], self._ends[name][-1]), self._scales[index]
            corrections[name] = Correction(knots=knots, rises=own, span=span, scale=scale)
        return ScalingModel(
            reference_batch=self._reference_batch,
            coefficients=equations.constrain(self._parameters[:COEFFICIENT_COUNT])._asdict(),
            corrections=corrections,
            step_noise=self._noise[0],
            network_noise=self._noise[1],
            covariance=self._covariance.round(10).tolist(),
        )

    def _prior_precision(self) -> Numbers:
        sigma = np.concatenate([self._coefficient_sigma, self._scales[self._correction_of_rise]])
        return sigma**-2

    def _stack(self, for_step: Floats, for_compute: Floats) -> Floats:
        """Line up values for each point's step and compute time with the targets."""
        return np.concatenate([for_step, for_compute[self._has_sync]])

    def _loss(self, parameters: Floats, weight: Floats, precision: Floats) -> float:
        residual = self._targets - np.log(self._stack(*self._function.times_s(parameters)))
        return float(weight @ residual**2 + precision @ (parameters - self._prior_mean) ** 2)

    def _line_search(self, move: Floats, weight: Floats, precision: Floats) -> None:
        """Move the parameters by as much of `move` as lowers the loss, and none by more than 1."""
        move = move / max(1.0, np.abs(move).max())
        before = self._loss(self._parameters, weight, precision)
        for halvings in range(_LINE_SEARCH_HALVINGS):
            moved = self._parameters + move / 2**halvings
            if self._loss(moved, weight, precision) <= before:
                self._parameters = moved
                return


def _evidence_update(prior: Floats, squares: Floats, freedom: Floats) -> Numbers:
    """MacKay's update of scales from sums of squares and their degrees of freedom.

    With few points, the scales stay near their priors.
    """
    weight = _PRIOR_SCALE_WEIGHT
    return np.sqrt((squares + weight * prior**2) / (np.maximum(freedom, 0) + weight))


def _choose_knots(values: Floats, most: int) -> tuple[float, ...]:
    """Knots for a correction: the distinct values, thinned evenly if there are many."""
    distinct = np.unique(values) if values.size else np.ones(1)
    keep = np.unique(np.linspace(0, len(distinct) - 1, most).round().astype(int))
    return tuple(distinct[keep].tolist())


def _coefficient_prior(observed: Observations) -> tuple[Floats, Floats]:
    """Mean and standard deviation of each unconstrained coefficient (for a time, of its log)."""
    least, batch, inside, across = np.log(_magnitudes_s(observed))
    # Only sync times can tell slower compute from communication.
    config, has_sync = observed.config, ~np.isnan(observed.sync_s) & observed.is_measured
    may_crowd = (has_sync & (config.gpus_per_node > 1)).any()
    # Communication inside a replica counts as compute, and grows with the replica.
    replicas_differ = np.ptp(config.tp) > 0
    prior = Coefficients(
        launch_s=(least - 0.7, 1.0),
        fixed_s=(least - 1.0, 1.2),
        batch_s=(batch, 1.0),
        batch_exponent=(1.0, 0.1),
        crowding_exponent=(0.0, 1.0 if replicas_differ else 0.3 if may_crowd else 0.03),
        straggler_exponent=(0.0, 1.0 if replicas_differ else 0.015),
        node_ring_s=(inside - 1.0, 1.5),
        node_tree_s=(inside - 2.0, 1.5),
        node_hop_s=(inside - 3.5, 1.5),
        flat_ring_s=(across - 1.2, 1.5),
        leader_ring_s=(across - 1.5, 1.5),
        sharing_exponent=(0.0, 0.4),
        tree_s=(across - 3.0, 1.5),
        gpu_hop_s=(across - 6.0, 1.5),
        leader_hop_s=(across - 5.5, 1.5),
        two_node_log_factor=(0.0, 0.35),
        gamma=(0.3, 0.6),
        backward_share=(1.0, 1.2),
        hideable_share=(1.0, 1.2),
    )
    mean, sigma = np.array(prior).T
    return mean, sigma


def _magnitudes_s(observed: Observations) -> tuple[float, float, float, float]:
    """Rough times to centre the priors on.

    They are the least compute, compute at the largest batch, and the network inside a node and
    across nodes.
    """
    config, step_s = observed.config, observed.step_s
    compute_s = step_s - np.nan_to_num(observed.sync_s)
    share = config.batch_per_gpu / config.batch_per_gpu.max()
    anchor = np.argmax(np.where(config.gpus == config.gpus.min(), share, 0))
    least_s, batch_s = compute_s.min(), compute_s[anchor] / share[anchor] ** 0.8
    excess_s = np.maximum(step_s - np.maximum(least_s, batch_s * share), 0.1 * step_s)
    ranks = config.as_replicas
    inside, across = excess_s[(ranks.nodes == 1) & (ranks.gpus > 1)], excess_s[ranks.nodes > 1]
    inside_s = float(np.quantile(inside, 0.3)) if inside.size else 0.1 * least_s
    across_s = float(np.median(across)) if across.size else 4 * inside_s
    return least_s, batch_s, inside_s, across_s
