"""Cross-validation, and finding the rows that the others contradict."""

import numpy as np

from elastic.fit.posterior import fit_model
from elastic.fit.rows import Rows
from elastic.profiles.model import ScalingModel
from elastic.profiles.profile import Validation
from elastic.tables import Bools

_FOLDS = 8
_LEAST_ROWS = 3
_OUTLIER_SIGMAS = 4.0
_OUTLIER_RATIO = 1.25


def cross_validate(rows: Rows, most_knots: int) -> Validation | None:
    count = len(rows.step_s)
    if count < _LEAST_ROWS:
        return None
    folds = min(_FOLDS, count)
    fold_of_row = np.random.default_rng(0).permutation(count) % folds
    errors = np.empty(count)
    for fold in range(folds):
        unseen = fold_of_row == fold
        step_s, _ = fit_model(rows.take(~unseen), most_knots).times_s(rows.at.take(unseen))
        errors[unseen] = np.abs(step_s / rows.step_s[unseen] - 1)
    return Validation(points=count, folds=folds, mean_error=errors.mean(), worst_error=errors.max())


def outliers(rows: Rows, model: ScalingModel) -> Bools:
    distance = np.abs(np.log(rows.step_s / model.times_s(rows.at)[0]))
    sigma = np.hypot(*model.log_sigmas(rows.at))
    far: Bools = distance > np.maximum(_OUTLIER_SIGMAS * sigma, np.log(_OUTLIER_RATIO))
    return far
