"""Fitting the estimator's constants to measured runs, each with a pull towards its old value."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, DOUBT, Diagnostic
from elastic.common.errors import InputError
from elastic.common.tables import Floats
from elastic.estimate.constants import Constants
from elastic.estimate.demand import Demand, demand_of
from elastic.estimate.estimator import Estimator
from elastic.estimate.memory import peak_memory, usable_bytes
from elastic.estimate.run_table import RunTable
from elastic.estimate.step_time import step_parts
from elastic.profiles.model import Z90

_OUTLIER_ERROR = 0.08  # beyond this, an error in log time or memory weighs less than its square
# How far a stack's runs lie from the model, and its constants from the public ones, in logarithms.
_RUN_SIGMA, _CONSTANT_SIGMA = 0.08, 0.25
_MOST_SCATTER = 0.25  # a run that is further from the others was disturbed
_MOST_INDEPENDENT_RUNS = 30  # more runs of one stack repeat the same errors
_PRIOR_RUNS = 8  # what the public intervals are worth, beside a user's own errors
_ODD_FACTOR, _IMPOSSIBLE_FACTOR = 2, 20


def calibrate(table: RunTable, start: Constants | None = None) -> Estimator:
    """An estimator that is corrected for the stack on which these runs were measured.

    Args:
        table: The runs, of which at least one has a `step_time` or a `peak_memory_bytes`.
        start: The constants to correct. By default they are those of the public runs.

    Raises:
        InputError: If nothing was measured, or the times cannot be those of these runs.
    """
    constants = start or Constants()
    before = Estimator(constants=constants).estimate_table(table)
    timed, weighed = np.isfinite(table.step_s), np.isfinite(table.peak_memory_bytes)
    if not (timed.any() or weighed.any()):
        raise InputError(f"{table.source} has no step_time or peak_memory_bytes. Add what ran.")
    notes = list(table.diagnostics)
    if timed.any():
        ratios = (table.step_s / before.step_time)[timed]
        notes += _check_ratios(ratios, table.source, "step_time")
        factor, pull = _factor_and_pull(ratios)
        constants = fit_time(constants._replace(time_factor=factor), [table], pull)
    if weighed.any():
        ratios = (table.peak_memory_bytes / before.peak_memory_bytes)[weighed]
        notes += _check_ratios(ratios, table.source, "peak_memory_bytes")
        factor, pull = _factor_and_pull(ratios)
        constants = fit_memory(constants._replace(memory_factor=factor), [table], pull)

    gpus = frozenset(group.runs.gpu.name for group in table.groups if timed[group.rows].any())
    estimator = Estimator(constants=constants, calibrated_gpus=gpus)
    after = estimator.estimate_table(table)
    errors = np.log(table.step_s / after.step_time)[timed]
    scores = Z90 * errors / np.log(after.high / after.step_time)[timed]
    # The factor has used up one run's error.
    variance = (_PRIOR_RUNS + np.sum(scores**2)) / (_PRIOR_RUNS + max(len(scores) - 1, 0))
    counts = {"timed": timed.sum(), "weighed": weighed.sum()}
    notes.append(Diagnostic("estimate.calibrated", ASSUMPTION, source=table.source, **counts))
    return replace(estimator, sigma_factor=float(np.sqrt(variance)), diagnostics=notes)


def _check_ratios(ratios: Floats, source: str, column: str) -> list[Diagnostic]:
    """Doubt, or refuse, measurements that are so far from the estimates as to hint at a mistake."""
    ratio = float(np.median(ratios))
    factor = max(ratio, 1 / ratio)
    if factor > _IMPOSSIBLE_FACTOR:
        raise InputError(
            f"{source}: its {column} is {ratio:.3g} times the estimate, which no stack explains. "
            "Give the seconds of one whole step, and memory in bytes."
        )
    doubt = Diagnostic("estimate.odd_calibration", DOUBT, source=source, column=column, ratio=ratio)
    return [doubt] if factor > _ODD_FACTOR else []


def _factor_and_pull(ratios: Floats) -> tuple[float, float]:
    """From ratios of measured to estimated: a first factor for all, and the constants' pull.

    The factor is the median ratio, shrunk towards 1 as far as the runs' scatter could explain it.
    """
    logs, runs = np.log(ratios), min(len(ratios), _MOST_INDEPENDENT_RUNS)
    middle = np.median(logs)
    scatter = np.minimum(np.abs(logs - middle), _MOST_SCATTER)
    variance = (_RUN_SIGMA**2 + np.sum(scatter**2)) / len(logs) / runs
    trust = middle**2 / (middle**2 + variance)
    return float(np.exp(trust * middle)), float(_RUN_SIGMA / np.sqrt(runs) / _CONSTANT_SIGMA)


def fit_time(start: Constants, tables: Sequence[RunTable], pull: float) -> Constants:
    """The constants that best give these tables' step times. Each table weighs the same."""
    demands, log_times, weights = [], [], []
    for table in tables:
        timed = np.isfinite(table.step_s)
        columns = zip(*(demand_of(group.runs) for group in table.groups), strict=True)
        demands.append(Demand(*map(table.in_row_order, columns)).take(timed))
        log_times.append(np.log(table.step_s[timed]))
        weights.append(_equal_weights(timed.sum()))
    demand, log_time = Demand.joined(demands), np.concatenate(log_times)

    def errors(constants: Constants) -> Floats:
        return np.asarray(np.log(step_parts(demand, constants).total_s) - log_time)

    return _fit(start, "time", errors, np.concatenate(weights), pull)


def fit_memory(start: Constants, tables: Sequence[RunTable], pull: float) -> Constants:
    """The constants that best give these tables' peaks. A run that was only timed must fit."""

    def errors_of(table: RunTable, constants: Constants) -> Floats:
        peaks = [peak_memory(group.runs, constants).total_bytes for group in table.groups]
        shares = [
            peak / usable_bytes(g.runs.gpu) for peak, g in zip(peaks, table.groups, strict=True)
        ]
        error = np.log(table.in_row_order(peaks) / table.peak_memory_bytes)
        excess = np.maximum(np.log(table.in_row_order(shares)), 0)
        return np.where(np.isfinite(error), error, np.where(np.isfinite(table.step_s), excess, 0))

    def errors(constants: Constants) -> Floats:
        return np.concatenate([errors_of(table, constants) for table in tables])

    weights = np.concatenate([_equal_weights(len(table)) for table in tables])
    return _fit(start, "memory", errors, weights, pull)


def _equal_weights(rows: int) -> Floats:
    return np.full(rows, max(rows, 1) ** -0.5)


def _fit(
    start: Constants,
    part: str,
    errors: Callable[[Constants], Floats],
    weights: Floats,
    pull: float,
) -> Constants:
    """Robust least squares over the logarithms of one part's constants, and of its factor."""
    from scipy.optimize import least_squares

    old, factor = getattr(start, part), getattr(start, f"{part}_factor")
    # A factor of exactly 1 is that of the public runs, and stays so.
    origin = np.log([*old, factor] if factor != 1 else old)
    most = np.full(len(origin), np.inf)
    most[: len(old)][[name.endswith("_share") for name in old._fields]] = 0

    def constants_at(logs: Floats) -> Constants:
        values = [*np.exp(logs).tolist(), factor]
        changes: dict[str, Any] = {
            part: old._make(values[: len(old)]),
            f"{part}_factor": values[len(old)],
        }
        return start._replace(**changes)

    def residuals(logs: Floats) -> Floats:
        error = errors(constants_at(logs))
        softened = error / (1 + (error / _OUTLIER_ERROR) ** 2) ** 0.25
        return np.concatenate([weights * softened, pull * (logs - origin)])

    return constants_at(least_squares(residuals, origin, bounds=(-np.inf, most), ftol=1e-4).x)
