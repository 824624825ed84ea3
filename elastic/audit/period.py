"""The period that an audit covers, and the one before it."""

import math
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from typing import TypeAlias

import numpy as np

from elastic.common.errors import InputError
from elastic.common.tables import Bools, Floats
from elastic.traces.trace import Trace

Moment: TypeAlias = date | float
"""A date or a datetime, in UTC unless it has a zone; or seconds on a log's own clock."""

_DAY_S = 86_400
_SNAP_S = 3 * 3600  # an export that seems to begin or end so near midnight is taken to do so then
_MIN_COVERED_SHARE = 0.95


@dataclass(frozen=True)
class Period:
    """A stretch of a log's clock, up to but not including its end. Either end may be infinite."""

    start_s: float = -math.inf
    end_s: float = math.inf
    is_given: bool = False
    """Whether the user chose it. Otherwise every job of the log counts as one of its own."""

    def has_jobs(self, trace: Trace) -> Bools:
        """Which rows are its own jobs, whose waits it counts. Those were submitted within it."""
        if not self.is_given:
            return np.ones(len(trace), bool)
        return (self.start_s <= trace.submit_time) & (trace.submit_time < self.end_s)

    def clip(self, times_s: Floats) -> Floats:
        """Each time, or the period's nearest end."""
        return np.clip(times_s, self.start_s, self.end_s)

    def run_s(self, trace: Trace) -> Floats:
        """How long each job ran within it. One with no logged start is taken not to have waited."""
        start_s = trace.submit_time + np.nan_to_num(trace.amounts("logged_wait_s"))
        outside_s = np.fmax(self.start_s - start_s, 0)
        outside_s += np.fmax(start_s + trace.duration - self.end_s, 0)
        return np.maximum(trace.duration - outside_s, 0)

    def is_covered_by(self, trace: Trace) -> bool:
        """Whether the log reaches over nearly all of it."""
        first_s, last_s = trace.span_s()
        start_s = first_s if math.isinf(self.start_s) else self.start_s
        end_s = last_s if math.isinf(self.end_s) else self.end_s
        return bool(np.diff(self.covered_s(trace)).sum() >= _MIN_COVERED_SHARE * (end_s - start_s))

    def covered_s(self, trace: Trace) -> Floats:
        """A row with the start and the end of each part of it that the log reaches over."""
        first_s, last_s = trace.span_s()
        return self.clip(np.r_[first_s, np.ravel(trace.gaps_s), last_s]).reshape(-1, 2)


def period_of(trace: Trace, start: Moment | None, end: Moment | None) -> Period:
    """The period between these moments. An end that is not given is that of an export's window."""
    start_s, end_s = _window_s(trace)
    if start is None and end is None:
        return Period(start_s, end_s)
    if start is not None:
        start_s = _on_clock_s(trace, start, "--from")
    if end is not None:
        end_s = _on_clock_s(trace, end, "--to")
    if start is not None and end is not None and start_s >= end_s:
        raise InputError("--to must be after --from. It is the first day that is left out.")
    period = Period(start_s, end_s, is_given=True)
    if not (period.has_jobs(trace) & (trace.gpus > 0) & trace.has_work()).any():
        first, last = (moment_in_words(trace.epoch_s, time_s) for time_s in trace.span_s())
        raise InputError(
            f"{trace.source}: no job that ran on GPUs was submitted between --from and --to. The "
            f"log covers {first} to {last}."
        )
    return period


def period_before(period: Period, trace: Trace, start: Moment | None) -> Period | None:
    """The period before one that began at `start`: as many months, or else as long.

    It is None if the log does not cover that.
    """
    if start is None:
        return None
    end_s = trace.span_s()[1] if math.isinf(period.end_s) else period.end_s
    length_s = end_s - period.start_s
    if isinstance(start, date) and (first := _as_datetime(start)).day == 1:
        last = first + timedelta(seconds=length_s + _SNAP_S)
        months = 12 * (last.year - first.year) + last.month - first.month
        if last.day == 1 and months:
            year, month = divmod(12 * first.year + first.month - 1 - months, 12)
            length_s = first.timestamp() - first.replace(year, month + 1).timestamp()
    before = Period(period.start_s - length_s, period.start_s, is_given=True)
    return before if length_s > 0 and before.is_covered_by(trace) else None


def moment_in_words(epoch_s: float | None, time_s: float) -> str:
    """A time on a log's clock, as its date in UTC if the log has dates."""
    if epoch_s is None:
        return f"{time_s:,.0f} s"
    return str(datetime.fromtimestamp(epoch_s + time_s, UTC).date())


def _window_s(trace: Trace) -> tuple[float, float]:
    """An export's window. An end that cuts no job short is infinite."""

    def snapped_s(time_s: float) -> float:
        if trace.epoch_s is None:
            return time_s
        midnight_s = round((trace.epoch_s + time_s) / _DAY_S) * _DAY_S - trace.epoch_s
        return midnight_s if abs(midnight_s - time_s) <= _SNAP_S else time_s

    start_s, end_s = trace.window_start_s, trace.window_end_s
    return (
        -math.inf if start_s is None else snapped_s(start_s),
        math.inf if end_s is None else max(end_s, snapped_s(end_s)),
    )


def _on_clock_s(trace: Trace, moment: Moment, option: str) -> float:
    if not isinstance(moment, date):
        if trace.epoch_s is not None or not math.isfinite(moment):
            raise InputError(f"{option} {moment:g} is not a date. Write it as 2026-03-01.")
        return float(moment)
    if trace.epoch_s is None:
        raise InputError(
            f"{trace.source} has no dates. Give {option} as a time on its own clock, such as 30d."
        )
    return _as_datetime(moment).timestamp() - trace.epoch_s


def _as_datetime(moment: date) -> datetime:
    if not isinstance(moment, datetime):
        moment = datetime.combine(moment, time())
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
