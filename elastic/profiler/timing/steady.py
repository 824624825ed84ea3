"""What a long run would sustain, from a short series of timings; and when that is long enough.

Data loaders deliver in bursts, so that most steps are quick and a few stall. A median would miss
the stalls. A plain mean would depend on where the series begins and ends, and on any stray pause.
So the mean is taken over whole cycles, from one stall to the last, less one pause that is unlike
any other.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from elastic.common.tables import Floats, Ints
from elastic.profiler.timing import length_grouping

LEAST_SAMPLES = 3
_STEADY_SAMPLES = 5
_LEAST_CYCLES, _LEAST_LARGE_CYCLES = 2, 4
_MOST_SAMPLES = 1000
_BLOCKS = 8
_STEADY_ERROR, _ROUGH_ERROR = 0.01, 0.05
_DRIFT = 0.03
_NOISY_IQR = 0.10
_ROUND_S = 0.5
_OVERRUN_WITH_STALLS = 4  # times the allowance
_STALL = 1.1  # times the mean step
_STRAY = 1.5  # times the second longest step
# Each is a share of the time that counts.
_HARMLESS_PAUSE, _NOTABLE_PAUSE = 0.05, 0.10


class Sustained(NamedTuple):
    """The mean step time that a long run would sustain, and how sure it is."""

    step_s: float
    counted: Ints
    """The indices of the steps that the mean is taken over."""
    error: float
    """The mean's relative standard error. It is infinite where too few cycles were seen."""
    is_steady: bool
    """Whether that error is within 1%, and the two halves of the series agree within 3%."""
    pause_s: float
    """What the stray pause, if there was one, took beyond a step."""

    @property
    def pause_share(self) -> float:
        """The stray pause as a share of the time that was counted."""
        return self.pause_s / (self.step_s * len(self.counted))


def sustained(times_s: Sequence[float] | Floats) -> Sustained:
    """The mean of a series of step times, over whole loader cycles and less one stray pause."""
    times = np.asarray(times_s, float)
    stray = _stray(times)
    usual = np.delete(times, [] if stray is None else [stray])
    mean = _over_cycles(times, stray, _cycles(times, stray, usual.mean()))
    # Small stalls may recur within a larger cycle, as within an epoch. Then that is the one.
    starts, stops = _cycles(times, stray, (usual.mean() + usual.max()) / 2)
    if len(starts) >= _LEAST_LARGE_CYCLES:
        return min(mean, _over_cycles(times, stray, (starts, stops)), key=lambda one: one.error)
    return mean


def over_all(times_s: Sequence[float]) -> Sustained:
    """The plain mean, for steps that are known to stand for a long run."""
    return Sustained(float(np.mean(times_s)), np.arange(len(times_s)), _STEADY_ERROR, True, 0.0)


def _over_cycles(times: Floats, stray: int | None, cycles: tuple[Ints, Ints]) -> Sustained:
    starts, stops = cycles
    elapsed_s = np.concatenate([[0.0], times.cumsum()])
    cycles_s, steps = elapsed_s[stops] - elapsed_s[starts], stops - starts
    step_s = float(cycles_s.sum() / steps.sum())
    error, drift = _error_and_drift(cycles_s / step_s, steps)
    is_long = steps.sum() >= max(_STEADY_SAMPLES, len(times) / 2)
    return Sustained(
        step_s=step_s,
        counted=np.concatenate([np.arange(*cycle) for cycle in zip(starts, stops, strict=True)]),
        error=error,
        is_steady=bool(is_long and error <= _STEADY_ERROR and drift <= _DRIFT),
        pause_s=0.0 if stray is None else float(times[stray] - step_s),
    )


def _stray(times: Floats) -> int | None:
    """The index of the one step that is far longer than any other, if there is one."""
    if len(times) < LEAST_SAMPLES:
        return None
    second_s, longest_s = np.sort(times)[-2:]
    return int(times.argmax()) if longest_s > _STRAY * second_s else None


def _cycles(times: Floats, stray: int | None, stall_s: float) -> tuple[Ints, Ints]:
    """Where each cycle starts and stops. Unless stalls over `stall_s` recur, each step is one."""
    count, strays = len(times), np.array([] if stray is None else [stray], int)
    usual = np.delete(np.arange(count), strays)
    if times[usual].max() <= _STALL * times[usual].mean():
        return usual, usual + 1
    # Whatever was prefetched has run out by a stall, so each cycle begins alike. But loaders get
    # ahead during the stray pause, which spoils the whole of the cycle that it falls in.
    edges = np.concatenate([[0], usual[times[usual] > stall_s] + 1, [count]])
    starts, stops, steps = edges[:-1], edges[1:], np.diff(edges)
    spoilt = np.searchsorted(stops, strays, side="right")
    whole = np.setdiff1d(np.arange(1, len(steps) - 1), spoilt)
    unspoilt_steps = max(count - steps[spoilt].sum(), count / 2)
    # A spell of noise looks like stalls, but covers little of the series, or comes to an end.
    quick_at_end = min([count, *strays[strays >= starts[-1]]]) - starts[-1]
    if steps[whole].sum() < unspoilt_steps / 4 or quick_at_end > 2 * steps[whole].max():
        return usual, usual + 1
    return starts[whole], stops[whole]


def _error_and_drift(lengths: Floats, steps: Ints) -> tuple[float, float]:
    """The relative standard error, and the gap between the halves. `lengths` are in mean steps."""
    if (count := len(steps)) < _LEAST_CYCLES:
        return math.inf, math.inf
    error = np.std(lengths - steps, ddof=1) * math.sqrt(count) / steps.sum()
    halves = slice(count // 2), slice(count // 2, None)
    early, late = (lengths[half].sum() / steps[half].sum() for half in halves)
    return float(error), abs(early - late)


def next_round(
    times_s: Sequence[float],
    least_s: float,
    most_s: float,
    *,
    has_stalls: bool = False,
    samples: Sequence[float] = (),
    lengths: Sequence[float] = (),
) -> int:
    """How many more samples to take before looking again; 0 when there are enough.

    It depends on the timings alone, so ranks that share them stop together. Where loaders may
    stall, a rough mean is worth running over `most_s` for. If the steps' `samples` vary, their rate
    must be steady too. If their `lengths` are sorted, a whole cycle of those is needed.
    """
    if len(times_s) < LEAST_SAMPLES:
        return 1
    mean = sustained(times_s)
    spent_s = sum(times_s) - mean.pause_s
    # A pause that has come once may be the first of many, which only more steps can tell.
    may_recur = mean.pause_share > _HARMLESS_PAUSE or len(mean.counted) < len(times_s) / 2
    if has_stalls and (may_recur or mean.error > 2 * _STEADY_ERROR):
        most_s *= _OVERRUN_WITH_STALLS
    is_settled = mean.is_steady and not may_recur and _rate_error(times_s, samples) <= _STEADY_ERROR
    if length_grouping.steps_in_whole_cycles(lengths):
        is_settled = True
    elif length_grouping.may_be_sorted(lengths):
        is_settled = False
        if len(times_s) < length_grouping.MOST_STEPS:
            most_s = math.inf
    if spent_s + mean.step_s > most_s or (spent_s >= least_s and is_settled):
        return 0
    # The device's queue runs dry between two rounds, so each should be long.
    return min(math.ceil(_ROUND_S / mean.step_s), _MOST_SAMPLES - len(times_s))


def _rate_error(times_s: Sequence[float], samples: Sequence[float]) -> float:
    """The relative standard error of samples a second, or 0 if every step had as many."""
    if len(set(samples)) < 2:
        return 0.0
    residuals = np.subtract(samples, np.multiply(times_s, sum(samples) / sum(times_s)))
    # In blocks, since a sampler that sorts by length makes neighbours alike or opposite.
    blocks = [block.sum() for block in np.array_split(residuals, min(len(samples), _BLOCKS))]
    return float(np.std(blocks, ddof=1) * math.sqrt(len(blocks)) / sum(samples))


def batch_warnings(times_s: Sequence[float], samples: Sequence[float]) -> list[str]:
    """A warning if the batches vary so much that these steps may not show their mean."""
    error = _rate_error(times_s, samples)
    if error <= _ROUGH_ERROR:
        return []
    return [f"the batches vary so much that samples/s may be off by {2 * error:.0%}."]


def iqr(times_s: Sequence[float] | Floats) -> float:
    """The interquartile range of the times."""
    low, high = np.percentile(times_s, [25, 75])
    return float(high - low)


def warnings_for(mean: Sustained, busy_s: Sequence[float] | Floats = ()) -> list[str]:
    """A point's warnings about noise and pauses.

    `busy_s` is the step times less their waits for data, which are uneven on any machine.
    """
    warnings = []
    if len(busy_s) and (spread_s := iqr(busy_s)) > _NOISY_IQR * mean.step_s > 0:
        warnings.append(
            f"noisy: waits for data aside, the interquartile range is "
            f"{spread_s / mean.step_s:.0%} of a step. "
            "Stop other work on this machine, then measure again with --overwrite."
        )
    elif mean.error > _ROUGH_ERROR:
        warnings.append("the steps were so uneven that their mean may be off by over 10%.")
    if mean.pause_share > _NOTABLE_PAUSE:
        warnings.append(
            f"one pause of {mean.pause_s:.2g} s was left out. If such pauses recur, steps take "
            f"up to {mean.pause_share:.0%} longer."
        )
    return warnings
