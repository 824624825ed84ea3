"""Choosing which configurations to measure next."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from elastic.common.errors import InputError
from elastic.fit.inference import Observations, fit_model
from elastic.fit.points import merge_repeats
from elastic.profiles.measurements import Point
from elastic.profiles.parallel import ParallelConfig
from elastic.profiles.readers import MAX_POINTS

MAX_COUNT = 1000


class Configuration(NamedTuple):
    """A point to measure, as a plain tuple: the GPUs in all, their nodes, and each one's batch."""

    gpus: int
    nodes: int
    local_batch: int


class PointPlanner:
    """Picks the points that most reduce the fit's variance, averaged over the candidates.

    The model is linearised about the present fit. Variance then depends on where a point is and
    not on its time, so several points can be chosen before any is measured.
    """

    def __init__(self, candidates: Iterable[ParallelConfig], have: Sequence[Point]) -> None:
        self.candidates = sorted(set(candidates))
        if not 1 <= len(self.candidates) <= MAX_POINTS:
            raise InputError(f"Planning takes from 1 to {MAX_POINTS:,} candidates.")
        self._taken = {point.config for point in have}
        rows = ParallelConfig.stack(self.candidates).flattened()
        observed = Observations.of(merge_repeats(have)) if have else _typical_observations(rows)
        everywhere = ParallelConfig.stack([*self._taken, *self.candidates])
        model = fit_model(observed, knots_from=everywhere, prior_only=not have)
        step = model.linearise(rows)
        self._jacobian, self._noise_variance = step.by_parameter, model.noise_sigma(step) ** 2
        self._cross_covariance = self._jacobian @ np.array(model.covariance)
        """The covariance of each candidate's log step time with each parameter."""
        self._mean_outer = self._jacobian.T @ self._jacobian / len(self.candidates)

    def log_sigma(self, config: ParallelConfig) -> float:
        """The standard deviation of a candidate's fitted log step time."""
        row = self.candidates.index(config)
        return float(np.sqrt(max(0.0, self._cross_covariance[row] @ self._jacobian[row])))

    def pick(self, among: Collection[ParallelConfig] | None = None) -> ParallelConfig | None:
        """The best candidate that is left, which from now on counts as measured."""
        allowed = set(self.candidates if among is None else among) - self._taken
        rows = np.flatnonzero([config in allowed for config in self.candidates])
        if not rows.size:
            return None
        cross = self._cross_covariance[rows]
        variance = self._noise_variance[rows] + np.einsum("ij,ij->i", cross, self._jacobian[rows])
        gain = np.einsum("ij,ij->i", cross @ self._mean_outer, cross) / variance
        best = int(gain.argmax())
        # Shrink the covariance as if that point had been observed.
        kalman_gain = cross[best] / variance[best]
        self._cross_covariance -= np.outer(self._jacobian @ cross[best], kalman_gain)
        chosen = self.candidates[int(rows[best])]
        self._taken.add(chosen)
        return chosen


def plan(
    candidates: Iterable[Sequence[int]], count: int, have: Sequence[Point] = ()
) -> list[Configuration]:
    """Choose the configurations whose measurement would teach a fit the most.

    Args:
        candidates: The (gpus, nodes, local_batch) that could be measured.
        count: How many of them to choose.
        have: The points that are already measured, none of which is chosen again.

    Returns:
        At most `count` configurations, best first.
    """
    if not 1 <= count <= MAX_COUNT:
        raise InputError(f"--count must be from 1 to {MAX_COUNT:,}, not {count}.")
    triples = [Configuration(*map(int, one)) for one in candidates]
    planner = PointPlanner([ParallelConfig(*triple) for triple in triples], have)
    # A profile is trusted only within its measured batches, so those two ends come first.
    first = planner.candidates[0]
    smallest = [c for c in planner.candidates if (c.gpus, c.nodes) == (first.gpus, first.nodes)]
    picks = [planner.pick([smallest[-1]]), planner.pick([smallest[0]])]
    picks += [planner.pick() for _ in range(count)]
    chosen = [pick for pick in picks if pick][:count]
    return [Configuration(one.gpus, one.nodes, one.local_batch) for one in chosen]


def _typical_observations(config: ParallelConfig) -> Observations:
    """The times of a made-up, middling workload, to linearise about before any is measured."""
    compute_s = 0.1 + config.local_batch / config.local_batch.max()
    sync_s = 0.1 * (config.gpus > 1) + 0.4 * (config.nodes > 1)
    return Observations(config, compute_s + sync_s, sync_s, np.ones(len(sync_s), bool))
