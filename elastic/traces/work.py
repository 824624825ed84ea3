"""How much work each row of a log holds, as a run time or samples, and which rows cannot say."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from datetime import datetime
from functools import cache
from itertools import compress, pairwise
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, WARNING
from elastic.common.errors import InputError
from elastic.common.tables import Bools, Floats, Ints, Table
from elastic.sites.slurm import states
from elastic.traces.formats.log import (
    INCOMPLETE,
    NEVER_STARTED,
    RUNNING_STATES,
    STILL_RUNNING,
    WAITING_STATES,
    Log,
    split_by_first_reason,
)
from elastic.traces.options import LogOptions, match_models
from elastic.traces.times import Times

_ROUNDING_S, _HOUR_S, _DAY_S = 1.0, 3600, 86_400
_MIN_SUSPENSION_S = 5
_UNIT_RATIOS = (60, 1e3, 3600, 1e6, 1e9)
EXPORT_GAP_S = 60  # one export may end at 23:59:59, and the next start at midnight
_STATED_ZONE = re.compile(r":\d\d(\.\d+)?( ?[AP]M)? ?([+-]\d|Z|UTC|[A-Z]{1,4}T\b)")
# Between them, these change their clocks on the days that most places do.
_DAYLIGHT_SAVING_ZONES = (
    *("Europe/Berlin", "America/New_York", "Australia/Sydney", "Pacific/Auckland"),
    *("Asia/Jerusalem", "America/Santiago"),
)


class Work(NamedTuple):
    """Each row's work, as a duration or as samples, which are both NaN if it is left out."""

    duration_s: Floats
    samples: Floats
    left_out: dict[str, Bools]
    """By reason, the rows whose work is not known. No row has two reasons."""
    usable: Bools
    """The rows that are not left out."""
    unstarted_wait_s: Floats | None
    """How long each job that never started had waited, if any had."""


def read_work(log: Log, times: Times, options: LogOptions) -> Work:
    """Find each row's work, and leave out those that never started, still run or are incomplete."""
    table = log.table
    samples = table.non_negative("samples", optional=True)
    duration_s = _run_times_s(log, times, ~np.isnan(samples), options)
    if log.is_export and "job_id" in table and "start_time" in table:
        log.left_out = {"listed twice": _join_split_jobs(table, times, duration_s), **log.left_out}
    if options.samples:
        by_model = match_models(options.samples, table.text("model"))
        given = np.array([by_model.get(model, np.nan) for model in table.text("model")])
        samples = np.where(np.isnan(samples) & np.isnan(duration_s), given, samples)

    started, ended = ~np.isnan(times.start_s), ~np.isnan(times.end_s)
    no_work = np.isnan(duration_s) & np.isnan(samples)
    waiting, running = _in_state(table, WAITING_STATES), _in_state(table, RUNNING_STATES)
    never_started = waiting & ~started
    if "start_time" in table and started.any():
        did_nothing = no_work | (duration_s == 0)
        never_started |= ~started & (
            did_nothing if log.duration_is_run_time else did_nothing | ended
        )
    elif "start_time" in table or started.any():  # the starts are all blank, or came from waits
        never_started |= ~started & no_work
    unfinished = running & ~ended
    if "end_time" in table and "state" not in table:
        unfinished |= started & ~ended & no_work

    included = unfinished & ~never_started
    # A running job's run time so far shows when the log was made.
    so_far_s = np.where(included, times.start_s + duration_s, np.nan)
    last_s = np.fmax.reduce(np.r_[times.submit_s, times.start_s, times.end_s, so_far_s])
    included &= started | ~no_work
    if options.include_running and included.any():
        duration_s = np.where(included & no_work, last_s - times.start_s, duration_s)
        no_work &= np.isnan(duration_s)
        unfinished &= ~included
        log.note("traces.unfinished_jobs", ASSUMPTION, jobs=included.sum())
    if count := int((running & ended & ~never_started).sum()):
        log.note("traces.running_with_end", ASSUMPTION, jobs=count)

    reasons = [
        *log.left_out.items(),
        ("began before the log", never_started & np.isnan(times.submit_s) & ~waiting),
        (NEVER_STARTED, never_started),
        (STILL_RUNNING, unfinished),
        ("ends before it starts", no_work & (times.end_s < times.start_s)),
    ]
    if "end_time" in table:
        reasons.append((INCOMPLETE, no_work & started))
    left_out, usable = split_by_first_reason(reasons, len(table))
    _reject_no_work(table, no_work & usable, options)
    duration_s, samples = np.where(usable, duration_s, np.nan), np.where(usable, samples, np.nan)
    gave_up_s = np.where(waiting & ~ended, last_s, np.fmax(times.end_s, times.start_s))
    wait_s = np.where(left_out.get(NEVER_STARTED, False), gave_up_s - times.submit_s, np.nan)
    unstarted_wait_s = np.where(wait_s > 0, wait_s, np.nan) if (wait_s > 0).any() else None
    return Work(duration_s, samples, left_out, usable, unstarted_wait_s)


def first_runs(ids: Sequence[Hashable], endings: Sequence[str], start_s: Floats) -> Ints | None:
    """For each row, the row of its job's first run. None if no job of the log ran again.

    Args:
        ids: Each row's job.
        endings: The state in which each row ended.
        start_s: When each row started, or NaN if it did not run.
    """
    may_run_again = [state.upper() in states.MAY_RUN_AGAIN for state in endings]
    requeued = set(compress(ids, may_run_again))
    if not requeued:
        return None
    first, open_runs = np.arange(len(ids)), dict[Hashable, int]()
    rows = [row for row, key in enumerate(ids) if key in requeued and not np.isnan(start_s[row])]
    for row in sorted(rows, key=lambda row: start_s[row]):
        first[row] = open_runs.pop(ids[row], row)
        if may_run_again[row]:
            open_runs[ids[row]] = first[row]
    return first if (first != np.arange(len(ids))).any() else None


def _in_state(table: Table, names: tuple[str, ...]) -> Bools:
    return np.array([state.lower() in names for state in table.text("state")], bool)


def _reject_no_work(table: Table, rows: Bools, options: LogOptions) -> None:
    if options.samples and "model" in table:
        models = ", ".join(list(dict.fromkeys(compress(table.text("model"), rows)))[:20])
        table.reject(rows, "model", f"has no work. Give --samples MODEL=COUNT for: {models}.")
    column = next(name for name in ("duration", "samples", "gpus") if name in table)
    problem = "leaves the job with no work. Give its duration or samples, or delete the row."
    table.reject(rows, column, problem)


def _join_split_jobs(table: Table, times: Times, duration_s: Floats) -> Bools:
    """Join the rows of a job that adjoining exports both list, whole or cut by --truncate.

    The row that reaches furthest stands for the job. It gets the start of the first, and their
    joint duration, by a change to `times` and `duration_s`.

    Returns:
        The rows that are now repeats.
    """
    rows_of_job: dict[tuple[str, ...], list[int]] = defaultdict(list)
    keys = zip(*map(table.text, ("cluster", "job_id", "submit_time")), strict=True)
    for row, key in enumerate(keys):
        rows_of_job[key].append(row)
    start_s, row_states = times.start_s, table.text("state")
    reach_s = np.nan_to_num(np.fmax(start_s, start_s + duration_s), nan=-np.inf)
    is_repeat = np.zeros(len(table), bool)
    for rows in rows_of_job.values():
        if len(rows) == 1:
            continue
        rows.sort(key=lambda row: (reach_s[row], not np.isnan(times.end_s[row])))
        for earlier, later in pairwise(rows):
            state = row_states[earlier].upper()
            if state in states.MAY_RUN_AGAIN:
                is_same_run = start_s[later] == start_s[earlier]
            else:
                is_open = state == states.RUNNING and np.isnan(duration_s[earlier])
                is_same_run = is_open or start_s[later] <= reach_s[earlier] + EXPORT_GAP_S
            # A job that waited through the first period has no run time there.
            is_repeat[earlier] = is_same_run or not duration_s[earlier] > 0
            if is_same_run and start_s[later] > start_s[earlier]:
                duration_s[later] += start_s[later] - start_s[earlier]
                for times_s in (start_s, times.wait_s, times.eligible_s):
                    times_s[later] = times_s[earlier]
    return is_repeat


# Run times, where a log has a duration as well as a start and an end.


def _run_times_s(log: Log, times: Times, has_samples: Bools, options: LogOptions) -> Floats:
    """How long each job ran. End less start wins, since some logs' durations count queueing."""
    table, logged_s, span_s = log.table, times.duration_s, times.end_s - times.start_s
    if options.timezone:  # an end just before its start is in the second of a repeated hour
        ends_early = (span_s < 0) & (span_s >= -_HOUR_S)
        span_s[_across_clock_change(table, times, ends_early, options)] += _HOUR_S
    span_s = np.where(span_s < 0, np.nan, span_s)
    needs_span, resolution_s = np.isnan(logged_s) & ~has_samples, _resolution_s(times)
    is_coarse = resolution_s > _ROUNDING_S
    if is_coarse and (count := int((needs_span & (span_s == 0)).sum())):
        unit = "seconds" if resolution_s < _DAY_S else "hours"
        log.note("traces.coarse_times", WARNING, unit=unit, jobs=count)

    if log.suspended_s is not None:
        # Where no suspension is logged, it is the time that the duration leaves unexplained.
        surplus_s = span_s - logged_s
        is_derived = np.isnan(log.suspended_s) & (surplus_s > max(resolution_s, _MIN_SUSPENSION_S))
        by_an_hour = is_derived & (np.abs(surplus_s - _HOUR_S) <= resolution_s)
        is_derived &= ~_across_clock_change(table, times, by_an_hour, options)
        suspended_s = np.where(is_derived, surplus_s, np.nan_to_num(log.suspended_s))
        logged_s = logged_s + suspended_s
        if count := int((suspended_s > 0).sum()):
            hours, any_derived = suspended_s.sum() / _HOUR_S, is_derived.any()
            log.note(
                "traces.suspended", ASSUMPTION, hours=hours, jobs=count, is_derived=any_derived
            )
    if log.duration_is_run_time or "duration" in options.column:
        return np.where(needs_span, span_s, logged_s)

    apart_s, label = np.abs(span_s - logged_s), table.labels.get("duration")
    differs = apart_s >= resolution_s if is_coarse else apart_s > _ROUNDING_S
    is_queueing = np.abs(logged_s - span_s - times.wait_s) <= _ROUNDING_S
    by_an_hour = differs & (np.abs(apart_s - _HOUR_S) <= resolution_s) & ~is_queueing
    is_clock_change = _across_clock_change(table, times, by_an_hour, options)
    if is_clock_change.any() and not options.timezone:
        log.note("traces.clock_change", WARNING, jobs=is_clock_change.sum(), column=label)
    differs &= ~is_clock_change
    if differs.any():
        _reject_other_unit(table, logged_s, span_s)
        log.note("traces.duration_overruled", ASSUMPTION, jobs=differs.sum(), column=label)
    return np.where(differs | needs_span, span_s, logged_s)


def _resolution_s(times: Times) -> float:
    """How finely the log gives its times. A spreadsheet may have cut dates to the minute or day."""
    if times.is_dated:
        unix_s = np.array([times.submit_s, times.start_s, times.end_s]) + (times.epoch_s or 0)
        for resolution_s in (_DAY_S, 60):
            if not (unix_s % resolution_s > 0).any():
                return resolution_s
    return _ROUNDING_S


def _across_clock_change(table: Table, times: Times, rows: Bools, options: LogOptions) -> Bools:
    """Which of `rows` have dates that state no zone, and ran when the clocks may have changed."""
    zones = [options.timezone] if options.timezone else _DAYLIGHT_SAVING_ZONES
    # Without the zone, a local time is known only to within half a day.
    margin_s, epoch_s = _HOUR_S * (2 if options.timezone else 15), times.epoch_s or 0

    @cache
    def utc_offsets(hour: int) -> list[object]:
        unix_s = min(max(hour * _HOUR_S, 0), 4e9)
        return [datetime.fromtimestamp(unix_s, ZoneInfo(zone)).utcoffset() for zone in zones]

    is_across = np.zeros(len(table), bool)
    if times.is_dated and "start_time" in table:
        for row in np.flatnonzero(rows):
            before = utc_offsets(int(epoch_s + (times.start_s[row] - margin_s)) // _HOUR_S)
            after = utc_offsets(int(epoch_s + (times.end_s[row] + margin_s)) // _HOUR_S)
            states_zone = _STATED_ZONE.search(table.columns["start_time"][row])
            is_across[row] = before != after and not states_zone
    return is_across


def _reject_other_unit(table: Table, logged_s: Floats, span_s: Floats) -> None:
    """Refuse a log whose durations differ from end less start by the ratio of two usual units."""
    both = (logged_s > 0) & (span_s > 0)
    if not both.any():
        return
    with np.errstate(all="ignore"):
        ratio = float(np.median(span_s[both] / logged_s[both]))
        factor = max(ratio, np.divide(1, ratio))
    if any(abs(factor / usual - 1) < 0.02 for usual in _UNIT_RATIOS):
        cause = f"end less start is {ratio:.3g} times {table.labels['duration']}"
        fix = "Give --time-unit submit_time=UNIT or --time-unit duration=UNIT."
        hint = " If a point there is a thousands mark, remove it." if 500 < ratio < 2000 else ""
        raise InputError(f"{table.source}: {cause}, so their units differ. {fix}{hint}")
