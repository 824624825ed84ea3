"""Fitting a workload's parameters to a real log, and scoring them on jobs that they never saw."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from elastic.common.errors import InputError, require_seed
from elastic.common.tables import Floats, Ints
from elastic.traces.arrivals import ArrivalPattern, burstiness_of
from elastic.traces.distributions import empirical_distribution
from elastic.traces.spec import Spec
from elastic.traces.trace import Trace

_MIN_JOBS = 40
# Each persistence is tried on a few drawn series of arrivals, of at most so many jobs.
_PERSISTENCES = (0.0, 0.3, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98, 0.99, 0.997, 0.999, 0.9997, 0.9999)
_TRIALS, _MAX_TRIAL_JOBS = 5, 50_000


@dataclass(frozen=True)
class Distance:
    """How far the generated values of one quantity are from the real ones."""

    ks: float
    """The two-sample Kolmogorov-Smirnov statistic."""
    emd: float
    """The earth mover's distance, in the quantity's own unit."""
    real_mean: float


@dataclass(frozen=True)
class FitScore:
    """How like some real jobs a generated workload is."""

    distances: dict[str, Distance]
    """The distances of the `gaps`, the `sizes` and, if the log has them, the `durations`."""
    real_burstiness: float | None
    burstiness: float | None
    """The standard deviation of the generated jobs' hourly counts, over their mean."""


@dataclass(frozen=True)
class Calibration:
    """A workload's parameters as fitted to a log, and how well such a fit holds.

    Attributes:
        spec: The parameters, fitted to the whole log.
        jobs: How many of the log's jobs were used.
        scores: How a fit to half of the jobs matches the other half. The keys are `random half`,
            `later half`, and `Poisson`, which is the first with its arrivals made Poisson.
    """

    spec: Spec
    jobs: int
    scores: dict[str, FitScore]


class _Jobs(NamedTuple):
    """Real jobs, in order of arrival. A size is in GPUs, or in bytes if the log gives those."""

    submit_s: Floats
    size: Floats
    duration_s: Floats

    def take(self, rows: Ints) -> "_Jobs":
        return _Jobs(*(column[np.sort(rows)] for column in self))


def calibrate(trace: Trace, seed: int = 0) -> Calibration:
    """Fit a workload's parameters to a log's gaps, sizes, durations and burstiness.

    Args:
        trace: The log. Only its jobs with GPUs and a duration are used.
        seed: Decides the random half of the jobs, and the workloads that are drawn to be scored.

    Returns:
        The fitted `spec`, and the `scores` of like fits on jobs that they did not see.

    Raises:
        InputError: The log has fewer than 40 such jobs.
    """
    rows = trace.timed_rows()
    require_seed(seed)
    if len(rows) < _MIN_JOBS:
        raise InputError(
            f"{trace.source}: --like needs {_MIN_JOBS} jobs with durations, of which it has "
            f"{len(rows)}. Export a longer period."
        )
    in_bytes = trace.input_bytes is not None
    size = trace.gpus.astype(float) if trace.input_bytes is None else trace.input_bytes
    jobs = _Jobs(trace.submit_time[rows], size[rows], trace.duration[rows])
    random, order = np.random.default_rng(seed), np.arange(len(rows))
    seen, unseen = map(jobs.take, np.array_split(random.permutation(order), 2))
    earlier, later = map(jobs.take, np.array_split(order, 2))
    half_spec = _fit(seen, in_bytes, random)
    poisson = ArrivalPattern(jobs_per_hour=half_spec.arrivals.jobs_per_hour)
    scores = {
        "random half": _score(half_spec, unseen, random),
        "later half": _score(_fit(earlier, in_bytes, random), later, random),
        "Poisson": _score(half_spec.model_copy(update={"arrivals": poisson}), unseen, random),
    }
    return Calibration(_fit(jobs, in_bytes, random), len(rows), scores)


def _fit(jobs: _Jobs, in_bytes: bool, random: Generator) -> Spec:
    hours = max(float(np.ptp(jobs.submit_s)), 1.0) / 3600
    arrivals, size = _fit_arrivals(jobs.submit_s, hours, random), empirical_distribution(jobs.size)
    if in_bytes:
        return Spec(hours=hours, arrivals=arrivals, size=size, size_unit="bytes")
    duration = empirical_distribution(jobs.duration_s)
    correlation = _normal_correlation(jobs.size, jobs.duration_s)
    return Spec(
        hours=hours, arrivals=arrivals, size=size, duration=duration, correlation=correlation
    )


def _fit_arrivals(submit_s: Floats, hours: float, random: Generator) -> ArrivalPattern:
    """The log's own gaps, with the persistence that makes their hourly counts vary as its do."""
    gaps = empirical_distribution(np.diff(submit_s))
    arrivals = ArrivalPattern(pattern="gaps", jobs_per_hour=len(submit_s) / hours, gaps=gaps)
    if not (real_cv := burstiness_of(submit_s).hourly_cv):
        return arrivals
    span_s = 3600 * min(len(submit_s), _MAX_TRIAL_JOBS) / arrivals.jobs_per_hour

    def error(candidate: ArrivalPattern) -> float:
        trials = (burstiness_of(candidate.times_s(span_s, random)) for _ in range(_TRIALS))
        return abs(fmean(trial.hourly_cv or 0 for trial in trials) - real_cv)

    candidates = [arrivals.model_copy(update={"persistence": one}) for one in _PERSISTENCES]
    return min(candidates, key=error)


def _normal_correlation(first: Floats, second: Floats) -> float:
    """The correlation of two normal variables whose rank correlation is that of these samples."""
    from scipy.stats import spearmanr

    if not (np.ptp(first) and np.ptp(second)):
        return 0.0
    return round(2 * math.sin(math.pi / 6 * float(spearmanr(first, second).statistic)), 3)


def _score(spec: Spec, real: _Jobs, random: Generator) -> FitScore:
    from scipy.stats import ks_2samp, wasserstein_distance

    drawn = spec.sample(random)
    # Times are compared at the log's own resolution, or its gaps of 0 s would match nothing.
    submit_s = drawn.submit_s if (real.submit_s % 1).any() else drawn.submit_s.round()
    pairs = {"gaps": (np.diff(submit_s), np.diff(real.submit_s)), "sizes": (drawn.size, real.size)}
    if spec.size_unit == "workers":
        pairs["durations"] = drawn.duration_s, real.duration_s
    distances = {}
    for name, (generated, logged) in pairs.items():
        ks = float(ks_2samp(generated, logged, method="asymp").statistic)
        emd = float(wasserstein_distance(generated, logged))
        distances[name] = Distance(ks, emd, real_mean=float(logged.mean()))
    real_cv, drawn_cv = burstiness_of(real.submit_s).hourly_cv, burstiness_of(submit_s).hourly_cv
    return FitScore(distances, real_cv, drawn_cv)
