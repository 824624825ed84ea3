"""Fitting a workload's parameters to a real log, and scoring them on jobs that they never saw."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from elastic.common.errors import InputError, require_seed
from elastic.common.tables import Floats, Ints
from elastic.traces.arrivals import ArrivalPattern
from elastic.traces.burstiness import burstiness_of
from elastic.traces.distributions import fitted_to
from elastic.traces.spec import Spec
from elastic.traces.trace import Trace

_LEAST_JOBS = 40
_PERSISTENCES = (0.0, 0.3, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98, 0.99, 0.997, 0.999, 0.9997, 0.9999)
_DRAWS, _MOST_TRIAL_JOBS = 5, 50_000


@dataclass(frozen=True)
class Distance:
    ks: float
    """The two-sample Kolmogorov-Smirnov statistic."""
    emd: float
    """The earth mover's distance, in the quantity's own unit."""
    real_mean: float


@dataclass(frozen=True)
class Likeness:
    distances: dict[str, Distance]
    """Of `gaps`, `sizes` and, if the log has them, `durations`."""
    real_burstiness: float | None
    burstiness: float | None
    """The standard deviation of hourly counts over their mean."""


@dataclass(frozen=True)
class Calibration:
    spec: Spec
    """Fitted to the whole log. The scores are of fits to half of it."""
    jobs: int
    scores: dict[str, Likeness]
    """`random half`, `later half`, and `Poisson`: the first with Poisson arrivals."""


class _Jobs(NamedTuple):
    submit_s: Floats
    size: Floats
    duration_s: Floats

    def take(self, rows: Ints) -> "_Jobs":
        return _Jobs(*(column[np.sort(rows)] for column in self))


def calibrate(trace: Trace, seed: int = 0) -> Calibration:
    rows = trace.timed_rows()
    require_seed(seed)
    if len(rows) < _LEAST_JOBS:
        raise InputError(
            f"{trace.source}: --like needs {_LEAST_JOBS} jobs with durations, of which it has "
            f"{len(rows)}. Export a longer period."
        )
    in_bytes = trace.input_bytes is not None
    size = trace.gpus.astype(float) if trace.input_bytes is None else trace.input_bytes
    jobs = _Jobs(trace.submit_time[rows], size[rows], trace.duration[rows])
    random, order = np.random.default_rng(seed), np.arange(len(rows))
    seen, unseen = map(jobs.take, np.array_split(random.permutation(order), 2))
    earlier, later = map(jobs.take, np.array_split(order, 2))
    of_half = _fit(seen, in_bytes, random)
    steady = ArrivalPattern(jobs_per_hour=of_half.arrivals.jobs_per_hour)
    scores = {
        "random half": _score(of_half, unseen, random),
        "later half": _score(_fit(earlier, in_bytes, random), later, random),
        "Poisson": _score(of_half.model_copy(update={"arrivals": steady}), unseen, random),
    }
    return Calibration(_fit(jobs, in_bytes, random), len(rows), scores)


def _fit(jobs: _Jobs, in_bytes: bool, random: np.random.Generator) -> Spec:
    hours = max(float(np.ptp(jobs.submit_s)), 1.0) / 3600
    arrivals = ArrivalPattern(
        pattern="gaps",
        jobs_per_hour=len(jobs.size) / hours,
        gaps=fitted_to(np.diff(jobs.submit_s)),
    )
    spec = Spec(
        hours=hours, arrivals=_as_bursty_as(arrivals, jobs, random), size=fitted_to(jobs.size)
    )
    if in_bytes:
        return spec.model_copy(update={"size_unit": "bytes"})
    correlation = _correlation(jobs.size, jobs.duration_s)
    return spec.model_copy(
        update={"duration": fitted_to(jobs.duration_s), "correlation": correlation}
    )


def _as_bursty_as(
    arrivals: ArrivalPattern, jobs: _Jobs, random: np.random.Generator
) -> ArrivalPattern:
    if not (wanted := burstiness_of(jobs.submit_s).hourly_cv):
        return arrivals
    span_s = 3600 * min(len(jobs.size), _MOST_TRIAL_JOBS) / arrivals.jobs_per_hour

    def miss(trial: ArrivalPattern) -> float:
        found = (burstiness_of(trial.times_s(span_s, random)).hourly_cv or 0 for _ in range(_DRAWS))
        return abs(fmean(found) - wanted)

    return min(
        (arrivals.model_copy(update={"persistence": one}) for one in _PERSISTENCES), key=miss
    )


def _correlation(first: Floats, second: Floats) -> float:
    """Of the normal scores that would give the same rank correlation."""
    from scipy.stats import spearmanr

    if not (np.ptp(first) and np.ptp(second)):
        return 0.0
    return round(2 * math.sin(math.pi / 6 * float(spearmanr(first, second).statistic)), 3)


def _score(spec: Spec, real: _Jobs, random: np.random.Generator) -> Likeness:
    from scipy.stats import ks_2samp, wasserstein_distance

    made = spec.sample(random)
    # Times are compared at the log's own resolution, or its gaps of 0 s would match nothing.
    submit_s = made.submit_s if (real.submit_s % 1).any() else made.submit_s.round()
    pairs = {"gaps": (np.diff(submit_s), np.diff(real.submit_s)), "sizes": (made.size, real.size)}
    if spec.size_unit == "workers":
        pairs["durations"] = made.duration_s, real.duration_s
    return Likeness(
        distances={
            name: Distance(
                ks=float(ks_2samp(ours, theirs, method="asymp").statistic),
                emd=float(wasserstein_distance(ours, theirs)),
                real_mean=float(theirs.mean()),
            )
            for name, (ours, theirs) in pairs.items()
        },
        real_burstiness=burstiness_of(real.submit_s).hourly_cv,
        burstiness=burstiness_of(submit_s).hourly_cv,
    )
