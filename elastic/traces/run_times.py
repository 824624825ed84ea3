"""How long each job ran, where a log has both a duration and a start and an end."""

import re
from datetime import datetime
from functools import cache
from zoneinfo import ZoneInfo

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, WARNING
from elastic.common.errors import InputError
from elastic.common.tables import Bools, Floats, Table
from elastic.traces.clock import Times
from elastic.traces.formats.log import Log
from elastic.traces.options import LogOptions

_ROUNDING_S, _HOUR_S, _DAY_S = 1.0, 3600, 86_400
_LEAST_SUSPENSION_S = 5
_UNIT_FACTORS = (60, 1e3, 3600, 1e6, 1e9)
_STATED_ZONE = re.compile(r":\d\d(\.\d+)?( ?[AP]M)? ?([+-]\d|Z|UTC|[A-Z]{1,4}T\b)")
# Between them, these change their clocks on the days that most places do.
_CHANGING_ZONES = (
    *("Europe/Berlin", "America/New_York", "Australia/Sydney", "Pacific/Auckland"),
    *("Asia/Jerusalem", "America/Santiago"),
)


def run_times_s(log: Log, times: Times, has_samples: Bools, options: LogOptions) -> Floats:
    """End less start where a row has both, since some logs count queueing in their durations."""
    table, logged_s, span_s = log.table, times.duration_s, times.end_s - times.start_s
    if options.timezone:  # an end just before its start is in the second of a repeated hour
        early = (span_s < 0) & (span_s >= -_HOUR_S)
        span_s[_across_clock_change(table, times, early, options)] += _HOUR_S
    span_s = np.where(span_s < 0, np.nan, span_s)
    unlogged, step_s = np.isnan(logged_s) & ~has_samples, _step_s(times)
    if step_s > _ROUNDING_S and (count := int((unlogged & (span_s == 0)).sum())):
        unit = "seconds" if step_s < _DAY_S else "hours"
        log.note("traces.coarse_times", WARNING, unit=unit, jobs=count)
    if log.suspended_s is not None:
        logged_s = logged_s + _suspended_s(log, times, span_s - logged_s, options)
    if log.trusts_duration or "duration" in options.column:
        return np.where(unlogged, span_s, logged_s)

    apart_s = np.abs(span_s - logged_s)
    differs = apart_s >= step_s if step_s > _ROUNDING_S else apart_s > _ROUNDING_S
    is_queueing = np.abs(logged_s - span_s - times.wait_s) <= _ROUNDING_S
    by_an_hour = differs & (np.abs(apart_s - _HOUR_S) <= step_s) & ~is_queueing
    shifted = _across_clock_change(table, times, by_an_hour, options)
    label = table.labels.get("duration")
    if shifted.any() and not options.timezone:
        log.note("traces.clock_change", WARNING, jobs=shifted.sum(), column=label)
    if (differs := differs & ~shifted).any():
        _reject_other_unit(table, logged_s, span_s)
        log.note("traces.duration_overruled", ASSUMPTION, jobs=differs.sum(), column=label)
    return np.where(differs | unlogged, span_s, logged_s)


def _suspended_s(log: Log, times: Times, unexplained_s: Floats, options: LogOptions) -> Floats:
    """As logged, or else the time from start to end that the duration leaves out."""
    assert log.suspended_s is not None
    step_s = _step_s(times)
    is_gap = np.isnan(log.suspended_s) & (unexplained_s > max(step_s, _LEAST_SUSPENSION_S))
    by_an_hour = is_gap & (np.abs(unexplained_s - _HOUR_S) <= step_s)
    is_gap &= ~_across_clock_change(log.table, times, by_an_hour, options)
    suspended_s = np.where(is_gap, unexplained_s, np.nan_to_num(log.suspended_s))
    if count := int((suspended_s > 0).sum()):
        hours = suspended_s.sum() / _HOUR_S
        log.note("traces.suspended", ASSUMPTION, hours=hours, jobs=count, is_derived=is_gap.any())
    return suspended_s


def _step_s(times: Times) -> float:
    """A spreadsheet saves dates as it shows them, often to the minute or the day."""
    if times.is_dated:
        stamps_s = np.array([times.submit_s, times.start_s, times.end_s]) + (times.epoch_s or 0)
        for step_s in (_DAY_S, 60):
            if not (stamps_s % step_s > 0).any():
                return step_s
    return _ROUNDING_S


def _across_clock_change(table: Table, times: Times, rows: Bools, options: LogOptions) -> Bools:
    """Those of these rows whose dates state no zone, and ran when the clocks may have changed."""
    zones = [options.timezone] if options.timezone else _CHANGING_ZONES
    # Without the zone, a local time is known only to within half a day.
    margin_s, epoch_s = _HOUR_S * (2 if options.timezone else 15), times.epoch_s or 0

    @cache
    def offsets(hour: int) -> list[object]:
        moment_s = min(max(hour * _HOUR_S, 0), 4e9)
        return [datetime.fromtimestamp(moment_s, ZoneInfo(zone)).utcoffset() for zone in zones]

    across = np.zeros(len(table), bool)
    if times.is_dated and "start_time" in table:
        for row in np.flatnonzero(rows):
            first_s, last_s = times.start_s[row] - margin_s, times.end_s[row] + margin_s
            before, after = (offsets(int(epoch_s + at_s) // _HOUR_S) for at_s in (first_s, last_s))
            is_stated = _STATED_ZONE.search(table.columns["start_time"][row])
            across[row] = before != after and not is_stated
    return across


def _reject_other_unit(table: Table, logged_s: Floats, span_s: Floats) -> None:
    both = (logged_s > 0) & (span_s > 0)
    if not both.any():
        return
    with np.errstate(all="ignore"):
        ratio = float(np.median(span_s[both] / logged_s[both]))
        factor = max(ratio, np.divide(1, ratio))
    if any(abs(factor / usual - 1) < 0.02 for usual in _UNIT_FACTORS):
        raise InputError(
            f"{table.source}: end less start is {ratio:.3g} times {table.labels['duration']}, so "
            "their units differ. Give --time-unit submit_time=UNIT or --time-unit duration=UNIT."
            + " If a point there is a thousands mark, remove it."
            * (500 < ratio < 2000)
        )
