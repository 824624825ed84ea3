"""Growing a log's demand, by adding copies of what its users did in whole weeks."""

from dataclasses import replace

import numpy as np

from elastic.common.tables import Ints
from elastic.traces.trace import Trace

_DAY_S, _WEEK_S = 86_400.0, 7 * 86_400.0
_MIN_WEEKS = 3  # a shorter log is resampled by days, or copies would land on their originals
_MOST_ROUNDS = 100


def grown(trace: Trace, share: float, seed: int) -> Trace:
    """The trace's own jobs, and after them copies that ask for so much more GPU time.

    A copy is of one user's jobs of one week, so that their bursts survive. It is a new user of the
    same account, in another week at the same hours. In a log with no users, jobs that ask for the
    same GPUs and time stand for one. Jobs that name a reservation are never copied.
    """
    draw, (first_s, last_s) = np.random.default_rng(seed), trace.span_s()
    step_s = _WEEK_S if last_s - first_s >= _MIN_WEEKS * _WEEK_S else _DAY_S
    step_s = min(step_s, (last_s - first_s) / _MIN_WEEKS) or 1
    steps = max(1, int(np.ceil((last_s - first_s) / step_s)))
    step_of_row = np.clip(np.nan_to_num(trace.submit_time - first_s) // step_s, 0, steps - 1)
    _, unit_of_row = np.unique(_owners(trace) * steps + step_of_row, return_inverse=True)
    units = unit_of_row.max() + 1
    is_copyable = trace.has_work() & (np.array(trace.texts("reservation")) == "")
    work_s = np.nan_to_num(trace.cards() * trace.duration, nan=1) * trace.has_work()

    parts, wanted_s = [trace], share * work_s.sum()
    for number in range(1, _MOST_ROUNDS):
        jumps = draw.integers(1, max(2, steps), units)[unit_of_row]
        by_s = ((step_of_row + jumps) % steps - step_of_row) * step_s
        is_inside = is_copyable & (trace.submit_time + by_s <= last_s)
        unit_work_s = np.bincount(unit_of_row, work_s * is_inside, units)
        is_chosen = np.zeros(units, bool)
        for unit in draw.permutation(units).tolist():
            if wanted_s > 0 and unit_work_s[unit] <= 2 * wanted_s:  # so that it comes nearer
                is_chosen[unit], wanted_s = True, wanted_s - unit_work_s[unit]
        rows = np.flatnonzero(is_inside & is_chosen[unit_of_row])
        parts.append(_renamed(trace.shifted(by_s).take(rows), number))
        if wanted_s <= 0 or not is_chosen.all():
            break
    return replace(Trace.concatenated(parts), diagnostics=trace.diagnostics)


def _owners(trace: Trace) -> Ints:
    """A number for each row's user."""
    keys: list[object] = list(trace.user)
    if len(set(keys)) < 2:
        limits_s = np.nan_to_num(trace.amounts("time_limit")).tolist()
        keys = list(zip(trace.texts("account"), trace.gpus.tolist(), limits_s, strict=True))
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)


def _renamed(copies: Trace, number: int) -> Trace:
    return replace(
        copies,
        job_id=[f"{number}0{job_id}" for job_id in copies.job_id],
        user=[user and f"{user} {number}" for user in copies.user],
    )
