"""Cross-validation, and finding the rows that the others contradict."""

from collections.abc import Sequence

import numpy as np

from elastic.common.tables import Bools
from elastic.fit.posterior import fit_model
from elastic.fit.rows import Rows, rows_of
from elastic.profiles.model import ScalingModel
from elastic.profiles.profile import MergedPoint, Validation

_FOLDS = 8
_LEAST_ROWS = 3
_OUTLIER_SIGMAS = 4.0
_OUTLIER_RATIO = 1.25


def cross_validate(points: Sequence[MergedPoint], most_knots: int) -> Validation | None:
    """Repeats that disagree are scored at both ends, since no run took their median."""
    rows, count = rows_of(points), len(points)
    if count < _LEAST_ROWS:
        return None
    folds = min(_FOLDS, count)
    fold_of_row = np.random.default_rng(0).permutation(count) % folds
    ends_s = np.array([p.repeat_range_s or (p.step_time, p.step_time) for p in points]).T
    errors = np.empty(count)
    for fold in range(folds):
        unseen = fold_of_row == fold
        step_s, _ = fit_model(rows.take(~unseen), most_knots).times_s(rows.at.take(unseen))
        errors[unseen] = np.abs(step_s / ends_s[:, unseen] - 1).mean(axis=0)
    return Validation(points=count, folds=folds, mean_error=errors.mean(), worst_error=errors.max())


def outliers(rows: Rows, model: ScalingModel) -> Bools:
    distance = np.abs(np.log(rows.step_s / model.times_s(rows.at)[0]))
    sigma = model.log_sigma(rows.at)
    far: Bools = distance > np.maximum(_OUTLIER_SIGMAS * sigma, np.log(_OUTLIER_RATIO))
    return far
