"""Learning how fast jobs run, from the step times that they report."""

import math
from collections import deque
from collections.abc import Hashable
from typing import Literal, TypeAlias

from elastic.sched.throughput.kalman import Assumed, KalmanState, StepParts
from elastic.sched.throughput.model import CorrectedModel, ThroughputModel
from elastic.sched.throughput.scaling import Scaling

LearningScope: TypeAlias = Literal["job", "model"]
"""Whether each job learns alone, or the jobs of one profile learn together."""

_LEAST_PUBLISHED_CHANGE = 0.03  # a smaller change in a step's time would change no decision
_SURPRISING_SIGMAS = 4.5
_REPORTS_KEPT, _REPORTS_KEPT_A_LAYOUT = 16, 4
_MOST_REVISED_LAYOUTS = 12  # with more, the weights have settled, and so have the old residuals
_PRIOR_REPORTS = 0.5  # imagined reports with no residual, so that one real one is not all believed


class SpeedEstimator:
    """What is known of one workload's speed in one pool.

    Policies see the state that was last published, so that a small change costs them no round.
    """

    def __init__(self, assumed: Assumed, level: float = 0.0) -> None:
        self._assumed = assumed._replace(level=True) if level else assumed
        self._latest = self._published = KalmanState.prior(self._assumed, level)
        self._reports: deque[tuple[StepParts, float]] = deque(maxlen=_REPORTS_KEPT)
        self._reports_by_layout: dict[tuple[int, int], deque[tuple[StepParts, float]]] = {}
        self._residuals: dict[tuple[int, int], float] = {}
        self._models: dict[ThroughputModel, ThroughputModel] = {}
        self._scalings: dict[Scaling, Scaling] = {}

    @property
    def level(self) -> float:
        """The log of how much slower than its profile even one GPU is, if that was in doubt."""
        return round(float(self._published.mean[0]), 1) if self._assumed.level else 0.0

    def corrected(self, prior: Scaling) -> Scaling:
        """A profile's scaling, with the published correction."""
        if prior not in self._scalings:
            if prior.model not in self._models:
                self._models[prior.model] = CorrectedModel(prior.model, self._published)
            self._scalings[prior] = prior.with_model(self._models[prior.model])
        return self._scalings[prior]

    def observe(self, parts: StepParts, step_s: float) -> bool:
        """Learn from one report. Returns whether it changed enough to be published."""
        self._reports.append((parts, step_s))
        self._latest = self._latest.updated(parts, step_s)
        if self._latest.surprise > _SURPRISING_SIGMAS and not self._assumed.level:
            # The profile is of something else, so the earlier reports were misread too.
            self._assumed = self._assumed._replace(level=True)
            self._latest = KalmanState.prior(self._assumed)
            for report in self._reports:
                self._latest = self._latest.updated(*report)
        layout, by_layout = parts.layouts[0], self._reports_by_layout
        by_layout.setdefault(layout, deque(maxlen=_REPORTS_KEPT_A_LAYOUT)).append((parts, step_s))
        stale = by_layout if len(by_layout) < _MOST_REVISED_LAYOUTS else [layout]
        self._residuals = self._residuals | {one: self._residual(one) for one in stale}
        state = self._latest._replace(residuals=self._residuals)
        change = math.log(state.step_s(parts) / self._published.step_s(parts))
        if abs(change) < _LEAST_PUBLISHED_CHANGE and len(self._reports) > 1:
            return False
        self._published, self._models, self._scalings = state, {}, {}
        return True

    def _residual(self, layout: tuple[int, int]) -> float:
        reports = self._reports_by_layout[layout]
        missed = sum(math.log(step_s / self._latest.step_s(parts)) for parts, step_s in reports)
        return math.exp(missed / (len(reports) + _PRIOR_REPORTS))


class SpeedEstimators:
    """An estimator for each workload and pool. It sees only reports, in a replay or a live run.

    A workload is any key: one job, or the name of a profile whose jobs learn together.
    """

    def __init__(self) -> None:
        self._by_workload: dict[Hashable, dict[str, SpeedEstimator]] = {}
        self._blank: dict[tuple[Assumed, float], SpeedEstimator] = {}
        """Shared by all the workloads, for the pools in which they have reported nothing."""

    def corrected(self, workload: Hashable, scaling: Scaling) -> Scaling:
        """A scaling of this workload, with all that has been learned of it."""
        model, by_pool = scaling.prior.model, self._by_workload.get(workload, {})
        if (estimator := by_pool.get(model.pool)) is None:
            start = model.assumed, _first_level(by_pool)
            if start not in self._blank:
                self._blank[start] = SpeedEstimator(*start)
            estimator = self._blank[start]
        return estimator.corrected(scaling.prior)

    def observe(
        self, workload: Hashable, model: ThroughputModel, parts: StepParts, step_s: float
    ) -> bool:
        """Learn from a step that `model` predicted as `parts`. Returns whether speeds changed."""
        by_pool = self._by_workload.setdefault(workload, {})
        if model.pool not in by_pool:
            by_pool[model.pool] = SpeedEstimator(model.assumed, _first_level(by_pool))
        return by_pool[model.pool].observe(parts, step_s)

    def forget(self, workload: Hashable) -> None:
        """Drop what was learned of a workload that will not run again."""
        self._by_workload.pop(workload, None)


def _first_level(by_pool: dict[str, SpeedEstimator]) -> float:
    """A profile that is far off on one type of GPU is likely as far off on the next."""
    return next(iter(by_pool.values())).level if by_pool else 0.0
