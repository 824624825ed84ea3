"""Choosing what to measure next."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from elastic.common.errors import InputError
from elastic.fit.posterior import fit_model
from elastic.fit.rows import Rows, merge_repeats, rows_of
from elastic.profiles.equations import Layout
from elastic.profiles.measurements import Point
from elastic.profiles.profile import layout_of
from elastic.profiles.readers import MAX_POINTS

MAX_COUNT = 1000


class Configuration(NamedTuple):
    gpus: int
    nodes: int
    local_batch: int


class PointPlanner:
    """Picks the points that most reduce the fit's variance, averaged over the candidates.

    The model is linearised about the present fit. Variance then depends on where a point is and
    not on its time, so several points can be chosen before any is measured.
    """

    def __init__(self, candidates: Iterable[Sequence[int]], have: Sequence[Point]) -> None:
        self.candidates = sorted({Configuration(*map(int, where)) for where in candidates})
        if not 1 <= len(self.candidates) <= MAX_POINTS:
            raise InputError(f"Planning takes from 1 to {MAX_POINTS:,} candidates.")
        at, _ = layout_of(*np.transpose(self.candidates))
        rows = rows_of(merge_repeats(have)) if have else _typical_rows(at)
        model = fit_model(rows, reach=at, prior_only=not have)
        step = model.linearise(at)
        self._slopes, self._noise = step.by_unknown, model.noise(step) ** 2
        self._spread = self._slopes @ model.posterior()
        self._scatter = self._slopes.T @ self._slopes / len(self.candidates)
        self._taken = {Configuration(p.gpus, p.nodes, p.local_batch) for p in have}

    def doubt(self, where: Configuration) -> float:
        """The standard deviation of the fitted log step time there."""
        row = self.candidates.index(where)
        return float(np.sqrt(max(0.0, self._spread[row] @ self._slopes[row])))

    def pick(self, among: Collection[Configuration] | None = None) -> Configuration | None:
        """The best point that is left, which from now on counts as measured."""
        allowed = set(self.candidates if among is None else among) - self._taken
        rows = np.flatnonzero([where in allowed for where in self.candidates])
        if not rows.size:
            return None
        spread = self._spread[rows]
        variance = self._noise[rows] + np.einsum("ij,ij->i", spread, self._slopes[rows])
        gain = np.einsum("ij,ij->i", spread @ self._scatter, spread) / variance
        best = int(gain.argmax())
        self._spread -= np.outer(self._slopes @ spread[best], spread[best] / variance[best])
        self._taken.add(chosen := self.candidates[int(rows[best])])
        return chosen


def plan(
    candidates: Iterable[Sequence[int]], count: int, have: Sequence[Point] = ()
) -> list[Configuration]:
    """The `count` most informative of these (gpus, nodes, local_batch), best first.

    None repeats a point in `have`, so there may be fewer than `count`.
    """
    if not 1 <= count <= MAX_COUNT:
        raise InputError(f"--count must be from 1 to {MAX_COUNT:,}, not {count}.")
    planner = PointPlanner(candidates, have)
    # A profile is trusted only within its measured batches, so those two ends come first.
    fewest = [where for where in planner.candidates if where[:2] == planner.candidates[0][:2]]
    picks = [planner.pick([fewest[-1]]), planner.pick([fewest[0]])]
    picks += [planner.pick() for _ in range(count)]
    return [where for where in picks if where][:count]


def _typical_rows(at: Layout) -> Rows:
    """A made-up model of middling balance, to linearise about before anything is measured."""
    compute_s = 0.1 + at.local_batch / at.local_batch.max()
    sync_s = 0.1 * (at.gpus > 1) + 0.4 * (at.nodes > 1)
    return Rows(at, compute_s + sync_s, sync_s)
