"""Correcting a profile from the step times that jobs report, by an iterated Kalman filter.

A step is compute plus communication. Each is taken to be the profile's, times a factor whose
logarithm is linear in a few features of the layout. The filter estimates the weights of those:

    step_s = compute_s * exp(compute_features @ w) + sync_s * exp(sync_features @ w)
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from elastic.common.tables import Floats

_REPORT_NOISE = 0.06  # of a report, and of what the features cannot follow
_MOST_ITERATIONS = 12
_ASSUMED_SIGMA, _MEASURED_SIGMA = 0.9, 0.2  # of the log of communication's time
_KNOWN_LEVEL_SIGMA, _ASSUMED_LEVEL_SIGMA = 0.03, 2.0


class Assumed(NamedTuple):
    """Which parts of a profile were assumed and not measured, so that reports count for more."""

    inside_node: bool = True
    across_nodes: bool = True
    level: bool = False
    """Whether even one GPU's speed is assumed."""


class StepParts(NamedTuple):
    """A profile's compute and communication times for some ways of running, with their features.

    The times have a row for each layout and a column for each batch, or are single numbers. The
    last axis of the features runs over the filter's weights.
    """

    compute_s: Floats
    sync_s: Floats
    compute_features: Floats
    sync_features: Floats
    layouts: list[tuple[int, int]]
    """The GPUs and nodes of each row."""

    @classmethod
    def of(cls, gpus: ArrayLike, nodes: ArrayLike, step_s: Floats, sync_s: Floats) -> "StepParts":
        """Split predicted step times, given the communication that is in them."""
        gpus, nodes = np.broadcast_arrays(gpus, nodes)
        several, across = (gpus > 1).astype(float), (nodes > 1).astype(float)
        inside, log_per_node = several - across, np.log(gpus / nodes)
        level, zero = np.ones(gpus.shape), np.zeros(gpus.shape)
        compute = [several, log_per_node]
        sync = [
            *(several, inside, inside * (log_per_node - 1)),
            *(across, across * np.log(nodes / 2), across * (log_per_node - 1)),
            (nodes == 2).astype(float),
        ]
        # Communication that is hidden must still be able to grow.
        sync_s = several * np.clip(sync_s, 0.03 * step_s, 0.97 * step_s)
        return cls(
            step_s - sync_s,
            sync_s,
            np.stack([level, *compute, *[zero] * len(sync)], axis=-1),
            np.stack([level, *[zero] * len(compute), *sync], axis=-1),
            list(zip(gpus.ravel().tolist(), nodes.ravel().tolist(), strict=True)),
        )

    def at(self, row: int, column: int) -> "StepParts":
        """The parts of one layout and batch."""
        times_s = self.compute_s[row, column], self.sync_s[row, column]
        features = self.compute_features[row, 0], self.sync_features[row, 0]
        return StepParts(*times_s, *features, [self.layouts[row]])


def _priors(assumed: Assumed) -> list[tuple[float, float]]:
    """Each weight's mean and standard deviation, in the order of the features.

    An assumed all-reduce leaves out that a node's GPUs share its cores, that networks fall short
    of their ratings, and that the slowest of many nodes sets the pace. So three means are above 0.
    """
    inside = _ASSUMED_SIGMA if assumed.inside_node else _MEASURED_SIGMA
    across = _ASSUMED_SIGMA if assumed.across_nodes else _MEASURED_SIGMA
    return [
        (0, _ASSUMED_LEVEL_SIGMA if assumed.level else _KNOWN_LEVEL_SIGMA),
        (0, 0.15 * inside),
        (0.12 if assumed.inside_node else 0, 0.15 * inside),
        (0, 0.5 * min(inside, across)),
        (0, inside),
        (0, 0.3 * inside),
        (0.3 if assumed.across_nodes else 0, across),
        (0.15 if assumed.across_nodes else 0, 0.3 * across),
        (0, 0.3 * across),
        (0, 0.2 * across),
    ]


class KalmanState(NamedTuple):
    """The filter's estimate of the weights. The first is the level, which scales every layout."""

    mean: Floats
    covariance: Floats
    surprise: float = 0.0
    """How far off the prediction of the last report was, in standard deviations."""
    residuals: Mapping[tuple[int, int], float] = {}
    """Factors on the step times of reported layouts, for what the features cannot follow."""
    optimism: float = 0.0
    """Communication is taken to be so many standard deviations quicker than is likeliest."""

    @classmethod
    def prior(cls, assumed: Assumed, level: float = 0.0) -> "KalmanState":
        """The state before any report."""
        mean, sigma = np.transpose(_priors(assumed))
        mean[0] = level
        return cls(mean, np.diag(sigma**2))

    def step_times_s(self, parts: StepParts) -> Floats:
        """Corrected step times, with a row for each layout and a column for each batch."""
        log_sync = parts.sync_features @ self.mean
        if self.optimism:
            features = parts.sync_features[..., 1:]  # less the level, which favours no layout
            variance = ((features @ self.covariance[1:, 1:]) * features).sum(axis=-1)
            log_sync -= self.optimism * np.sqrt(variance)
        compute_s = parts.compute_s * np.exp(parts.compute_features @ self.mean)
        step_s: Floats = compute_s + parts.sync_s * np.exp(log_sync)
        if self.residuals:
            residuals = [self.residuals.get(layout, 1.0) for layout in parts.layouts]
            step_s *= np.array(residuals)[:, None]
        return step_s

    def step_s(self, parts: StepParts) -> float:
        """The corrected step time of one layout and batch, without the cost of arrays."""
        log_sync = parts.sync_features.dot(self.mean)
        if self.optimism:
            features = parts.sync_features[1:]
            variance = features.dot(self.covariance[1:, 1:]).dot(features)
            log_sync -= self.optimism * math.sqrt(variance)
        compute_s = float(parts.compute_s) * math.exp(parts.compute_features.dot(self.mean))
        step_s = compute_s + float(parts.sync_s) * math.exp(log_sync)
        return step_s * self.residuals.get(parts.layouts[0], 1.0)

    def updated(self, parts: StepParts, reported_s: float) -> "KalmanState":
        """The state after one report of a step's time.

        A report depends on the weights only through the logs of the two factors, so the iteration
        is on the shifts in those: `c` for compute and `s` for communication.
        """
        features = np.array([parts.compute_features, parts.sync_features])
        cross_covariance = self.covariance @ features.T
        (var_c, cov_cs), (_, var_s) = (features @ cross_covariance).tolist()
        log_compute, log_sync = (features @ self.mean).tolist()
        compute_s = float(parts.compute_s) * math.exp(log_compute)
        sync_s = float(parts.sync_s) * math.exp(log_sync)
        c = s = 0.0
        for _ in range(_MOST_ITERATIONS):
            total_s = compute_s * math.exp(c) + sync_s * math.exp(s)
            slope_s = sync_s * math.exp(s) / total_s
            slope_c = 1 - slope_s
            innovation = math.log(reported_s / total_s) + slope_c * c + slope_s * s
            variance = slope_c**2 * var_c + 2 * slope_c * slope_s * cov_cs + slope_s**2 * var_s
            variance += _REPORT_NOISE**2
            last_s = s
            c = innovation / variance * (slope_c * var_c + slope_s * cov_cs)
            s = innovation / variance * (slope_c * cov_cs + slope_s * var_s)
            if abs(s - last_s) < 0.01:
                break
        direction = cross_covariance @ (slope_c, slope_s)
        return KalmanState(
            self.mean + innovation / variance * direction,
            self.covariance - direction[:, None] * (direction / variance),
            abs(innovation) / math.sqrt(variance),
        )
