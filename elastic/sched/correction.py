"""Correcting a profile from the step times that jobs report, by an iterated Kalman filter.

A step is compute plus communication. Each is taken to be the profile's, times a factor whose
logarithm is linear in a few features of the layout. The filter estimates those weights.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from elastic.tables import Floats

_REPORT_NOISE = 0.06  # of a report, and of what the features cannot follow
_MOST_ITERATIONS = 12
_ASSUMED_SIGMA, _MEASURED_SIGMA = 0.9, 0.2  # of the log of communication's time
_LEVEL_SIGMA, _DOUBTED_LEVEL_SIGMA = 0.03, 2.0


class Unknowns(NamedTuple):
    """What a profile only assumes."""

    inside_node: bool = True
    across_nodes: bool = True
    level: bool = False
    """Even one GPU's speed."""


class Cells(NamedTuple):
    """Ways of running, with the profile's seconds for a step, and their features."""

    compute_s: Floats
    sync_s: Floats
    of_compute: Floats
    of_sync: Floats
    """In both, the last axis runs over the weights."""
    layouts: list[tuple[int, int]]
    """The GPUs and nodes of each row."""

    @classmethod
    def of(cls, gpus: ArrayLike, nodes: ArrayLike, step_s: Floats, sync_s: Floats) -> "Cells":
        gpus, nodes = np.broadcast_arrays(gpus, nodes)
        several, across = 1.0 * (gpus > 1), 1.0 * (nodes > 1)
        inside, crowd, level = several - across, np.log(gpus / nodes), np.ones(gpus.shape)
        compute = [several, crowd]
        sync = [several, inside, inside * (crowd - 1)]
        sync += [across, across * np.log(nodes / 2), across * (crowd - 1), 1.0 * (nodes == 2)]
        # Communication that is hidden must still be able to grow.
        sync_s = several * np.clip(sync_s, 0.03 * step_s, 0.97 * step_s)
        return cls(
            step_s - sync_s,
            sync_s,
            np.stack([level, *compute, *[0 * level] * len(sync)], axis=-1),
            np.stack([level, *[0 * level] * len(compute), *sync], axis=-1),
            list(zip(gpus.ravel().tolist(), nodes.ravel().tolist(), strict=True)),
        )

    def one(self, row: int, column: int) -> "Cells":
        """Of a menu, whose features are the same along each row."""
        times_s = self.compute_s[row, column], self.sync_s[row, column]
        return Cells(*times_s, self.of_compute[row, 0], self.of_sync[row, 0], [self.layouts[row]])


def _priors(doubt: Unknowns) -> list[tuple[float, float]]:
    """Each weight's mean and standard deviation, in the order of the features.

    An assumed all-reduce leaves out that a node's GPUs share its cores, that networks fall short
    of their ratings, and that the slowest of many nodes sets the pace. So three means are above 0.
    """
    inside, across = (_ASSUMED_SIGMA if assumed else _MEASURED_SIGMA for assumed in doubt[:2])
    return [
        (0, _DOUBTED_LEVEL_SIGMA if doubt.level else _LEVEL_SIGMA),
        (0, 0.15 * inside),
        (0.12 * doubt.inside_node, 0.15 * inside),
        (0, 0.5 * min(inside, across)),
        (0, inside),
        (0, 0.3 * inside),
        (0.3 * doubt.across_nodes, across),
        (0.15 * doubt.across_nodes, 0.3 * across),
        (0, 0.3 * across),
        (0, 0.2 * across),
    ]


class Revision(NamedTuple):
    mean: Floats
    covariance: Floats
    surprise: float = 0.0
    """At the last report, in standard deviations."""
    quirks: Mapping[tuple[int, int], float] = {}
    """Factors on reported layouts' step times, for what the features cannot follow."""
    hope: float = 0.0
    """Communication is taken to be so many standard deviations quicker than is likeliest."""

    @classmethod
    def before_reports(cls, doubt: Unknowns, level: float = 0.0) -> "Revision":
        mean, sigma = np.transpose(_priors(doubt))
        mean[0] = level
        return cls(mean, np.diag(sigma**2))

    def step_s(self, at: Cells) -> Floats:
        log_sync = at.of_sync @ self.mean
        if self.hope:
            own = at.of_sync[..., 1:]  # less the level, which favours no layout
            log_sync -= self.hope * np.sqrt(((own @ self.covariance[1:, 1:]) * own).sum(axis=-1))
        step_s: Floats = at.compute_s * np.exp(at.of_compute @ self.mean) + at.sync_s * np.exp(
            log_sync
        )
        if self.quirks:
            quirks = [self.quirks.get(layout, 1.0) for layout in at.layouts]
            step_s *= np.array(quirks)[:, None]
        return step_s

    def one_step_s(self, at: Cells) -> float:
        """The same for a single cell, without the cost of arrays."""
        log_sync = at.of_sync.dot(self.mean)
        if self.hope:
            own = at.of_sync[1:]
            log_sync -= self.hope * math.sqrt(own.dot(self.covariance[1:, 1:]).dot(own))
        compute_s = float(at.compute_s) * math.exp(at.of_compute.dot(self.mean))
        step_s = compute_s + float(at.sync_s) * math.exp(log_sync)
        return step_s * self.quirks.get(at.layouts[0], 1.0)

    def after(self, at: Cells, step_s: float) -> "Revision":
        """A report depends on the weights through two sums alone, so this iterates on those."""
        features = np.array([at.of_compute, at.of_sync])
        reach = self.covariance @ features.T
        (cc, cs), (_, ss) = (features @ reach).tolist()
        c, s = (features @ self.mean).tolist()
        compute_s, sync_s = float(at.compute_s) * math.exp(c), float(at.sync_s) * math.exp(s)
        c = s = 0.0
        for _ in range(_MOST_ITERATIONS):
            total_s = compute_s * math.exp(c) + (synced_s := sync_s * math.exp(s))
            by_c, by_s = 1 - synced_s / total_s, synced_s / total_s
            miss = math.log(step_s / total_s) + by_c * c + by_s * s
            variance = by_c**2 * cc + 2 * by_c * by_s * cs + by_s**2 * ss + _REPORT_NOISE**2
            c, last_s = miss / variance * (by_c * cc + by_s * cs), s
            if abs((s := miss / variance * (by_c * cs + by_s * ss)) - last_s) < 0.01:
                break
        along = reach @ (by_c, by_s)
        return Revision(
            self.mean + miss / variance * along,
            self.covariance - along[:, None] * (along / variance),
            abs(miss) / math.sqrt(variance),
        )
