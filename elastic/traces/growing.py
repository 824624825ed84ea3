"""Growing a log's demand, by adding copies of what its users did in whole weeks."""

import math
from dataclasses import replace

import numpy as np

from elastic.common.tables import Floats, Ints
from elastic.traces.trace import Trace

_DAY_S, _WEEK_S = 86_400.0, 7 * 86_400.0
_MIN_WEEKS = 3  # a shorter log is resampled by days, or copies would land on their originals
_MOST_ROUNDS = 100


def grown(trace: Trace, share: float, seed: int) -> Trace:
    """The trace's own jobs, and after them copies that ask for so much more GPU time.

    A copy is of a **burst**: one user's jobs of one week. It is a new user of the same account, at
    the same hours of another week. In a log with no users, jobs that ask for the same GPUs and time
    stand for one. Jobs that name a reservation are never copied.
    """
    draw, bursts = np.random.default_rng(seed), _Bursts(trace)
    parts, work_by_week = [trace], bursts.work_by_week.copy()
    wanted_s = share * work_by_week.sum()
    for number in range(1, _MOST_ROUNDS):
        new_weeks = np.full(len(bursts.weeks), -1)
        for burst in draw.permutation(len(new_weeks)).tolist():
            if wanted_s > 0 and bursts.work_s[burst] <= 2 * wanted_s:  # so that it comes nearer
                week = new_weeks[burst] = bursts.choose_week(burst, work_by_week, draw)
                added_s = bursts.work_if_moved_s(burst, week)
                work_by_week[week] += added_s
                wanted_s -= added_s
        parts.append(_renamed(bursts.copies(new_weeks), number))
        if wanted_s <= 0 or (new_weeks < 0).any():
            break
    return replace(Trace.concatenated(parts), diagnostics=trace.diagnostics)


class _Bursts:
    """A log, split into each user's jobs of each week. In a short log, a "week" is a day or less.

    Work is in GPU-seconds. The bursts are in order of their users. The last week may be partial.
    """

    def __init__(self, trace: Trace) -> None:
        first_s, last_s = trace.span_s()
        week_s = _WEEK_S if last_s - first_s >= _MIN_WEEKS * _WEEK_S else _DAY_S
        week_s = min(week_s, (last_s - first_s) / _MIN_WEEKS) or 1
        count = max(1, math.ceil((last_s - first_s) / week_s))
        since_s = np.nan_to_num(trace.submit_time - first_s)
        week_of_row = np.clip(since_s // week_s, 0, count - 1).astype(np.int64)
        keys, self._of_row = np.unique(_owners(trace) * count + week_of_row, return_inverse=True)
        self._users, self.weeks = np.divmod(keys, count)
        self._trace, self._week_s = trace, week_s
        self._lengths_s = np.clip(last_s - first_s - week_s * np.arange(count), 1, week_s)

        work_s = np.nan_to_num(trace.cards() * trace.duration, nan=1) * trace.has_work()
        self._is_copyable = trace.has_work() & (np.array(trace.texts("reservation")) == "")
        self._fits_last_week = since_s + (count - 1 - week_of_row) * week_s <= last_s - first_s
        self.work_by_week = np.bincount(week_of_row, work_s, count).astype(float)
        self.work_s = np.bincount(self._of_row, work_s * self._is_copyable)
        self._last_week_work_s = np.bincount(
            self._of_row, work_s * (self._is_copyable & self._fits_last_week)
        )

    def choose_week(self, burst: int, work_by_week: Floats, draw: np.random.Generator) -> int:
        """Another week that ranks as busy now, as everyone else made the burst's own week.

        Users hold back when a cluster is full, or all rush for one deadline. A random week would
        lose both, and so give waits that are too long or too short.
        """
        week, user = self.weeks[burst], self._users[burst]
        own = slice(*np.searchsorted(self._users, [user, user + 1]))
        others_s = self.work_by_week.copy()
        others_s[self.weeks[own]] -= self.work_s[own]
        loads = others_s / self._lengths_s
        rank = draw.uniform((loads < loads[week]).sum(), (loads <= loads[week]).sum()) / len(loads)
        by_load = np.argsort(work_by_week / self._lengths_s, kind="stable")
        if len(by_load) > 1:
            by_load = by_load[by_load != week]
        return int(by_load[int(rank * len(by_load))])

    def work_if_moved_s(self, burst: int, week: int) -> float:
        """The work that a copy in this week adds. None of it may come after the log's end."""
        is_last = week == len(self._lengths_s) - 1
        return float((self._last_week_work_s if is_last else self.work_s)[burst])

    def copies(self, new_weeks: Ints) -> Trace:
        """The jobs of each burst that has a new week, moved there. The others have -1."""
        weeks = new_weeks[self._of_row]
        is_inside = self._fits_last_week | (weeks < len(self._lengths_s) - 1)
        rows = np.flatnonzero(self._is_copyable & (weeks >= 0) & is_inside)
        by_s = (weeks - self.weeks[self._of_row]).astype(float) * self._week_s
        return self._trace.shifted(by_s).take(rows)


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
