"""A log's times in seconds, whatever their spelling and unit, and signs that they are misread."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from shlex import quote
from typing import NamedTuple

import numpy as np

from elastic.common.diagnostics import (
    ASSUMPTION,
    KEY_ASSUMPTION,
    NOTICE,
    WARNING,
    Diagnostic,
    Severity,
)
from elastic.common.errors import InputError
from elastic.common.tables import Floats, Table
from elastic.common.tables.headings import unit_in
from elastic.common.tables.times import UNIT_S, scaled
from elastic.traces.formats.log import Log
from elastic.traces.options import CLOCK_COLUMNS, TIME_COLUMNS, LogOptions

MAX_TIME_S = 1e11
_DAY_S = UNIT_S["d"]
_SPREADSHEET_EPOCH_S = -25_569 * _DAY_S
LONGEST_LIKELY_S = 20 * 365 * 86_400
UNIX_TIMES = (631_152_000, 4_102_444_800)  # 1990 to 2099, as are the next two
SPREADSHEET_DAYS = (32_874, 73_050)
_COMPACT_DATES = (1990_01_01, 2099_12_31)
_FLEETING_S, _LASTING_S = 200, 60 * 86_400
_SHORTENED = re.compile(r"\s*\d[.,](\d{2,6}(?=[eE])|\d(?=E))[eE]\+(\d\d?)\s*")
_GAP_HEADING = re.compile(r"interval|gap|inter.?arrival|delta|since|\biat\b", re.I)


class Times(NamedTuple):
    """NaN where the log is silent."""

    submit_s: Floats
    start_s: Floats
    end_s: Floats
    deadline_s: Floats
    eligible_s: Floats
    duration_s: Floats
    wait_s: Floats
    epoch_s: float | None
    is_dated: bool


def read_times(log: Log, options: LogOptions) -> Times:
    """Numbers stay on the log's own clock; dates count from the first submission."""
    table = log.table
    clock = _Clock(table, options)
    duration_unit_s = clock.unit_s("duration") or log.units_s.get("duration")
    table.fractional = [name for name in TIME_COLUMNS if (clock.unit_s(name) or 1) >= 3600]
    table.fractional += ["duration"] * log.trusts_duration
    duration_s = table.durations_s("duration", duration_unit_s)
    _reject_ages(table, "duration", duration_s)

    submit_s, start_s, end_s, deadline_s, eligible_s = clock.stamps()
    earliest_s = np.nan_to_num(submit_s, nan=np.nan_to_num(np.fmin.reduce(submit_s)))
    for times_s in (start_s, end_s, eligible_s):  # how databases write "never"
        times_s[(times_s <= 0) & (times_s < earliest_s)] = np.nan
    is_derived = log.is_export and log.trusts_duration and _has_only_ends(table)
    if is_derived:  # elsewhere a duration may count queueing
        suspended_s = 0 if log.suspended_s is None else np.nan_to_num(log.suspended_s)
        start_s = end_s - duration_s - suspended_s
        end, duration = table.labels["end_time"], table.labels["duration"]
        clock.note("traces.derived_starts", ASSUMPTION, end=end, duration=duration)
    wait_s = clock.waits_s(submit_s, start_s)
    if (
        "start_time" not in table
        and not is_derived
        and ("duration" not in table or log.trusts_duration)
    ):
        start_s = submit_s + wait_s
    submit_s = clock.filled_in(submit_s, start_s, wait_s)

    known_s, epoch_s = submit_s[~np.isnan(submit_s)], None
    label, is_dated = table.labels["submit_time"], clock.is_dated("submit_time")
    if known_s.size and is_dated:
        epoch_s = float(known_s.min())
        for times_s in (submit_s, start_s, end_s, deadline_s, eligible_s):
            times_s -= epoch_s
        clock.diagnostics += _check_span(label, known_s, is_dated=True)
    elif known_s.size and not options.gaps:
        epoch_s = clock.epoch_s("submit_time", known_s)
        epoch_s = log.epoch_s if epoch_s is None else epoch_s
        clock.diagnostics += _check_arrivals(label, known_s, duration_s, log.is_export)
    is_bare = not (clock.unit_s("duration") or log.trusts_duration)
    if known_s.size and is_bare and table.holds_numbers("duration"):
        clock.diagnostics += _check_durations(table.labels.get("duration"), known_s, duration_s)
    units = [
        Diagnostic("traces.time_unit", ASSUMPTION, column=table.labels[column], unit_s=unit_s)
        for column in TIME_COLUMNS
        if column in table
        and (unit_s := clock.unit_s(column)) not in (None, 1)
        and not (column in CLOCK_COLUMNS and clock.is_dated(column))
    ]
    log.diagnostics += dict.fromkeys([*units, *clock.diagnostics])
    return Times(
        submit_s, start_s, end_s, deadline_s, eligible_s, duration_s, wait_s, epoch_s, is_dated
    )


def unit_s_of(table: Table, options: LogOptions, column: str) -> float | None:
    """What the user says of this column, else its heading, else the user of those like it."""
    told = {name: UNIT_S[unit.lower()] for name, unit in options.time_unit.items()}
    same_clock = told.get("submit_time") if column in CLOCK_COLUMNS else None
    return told.get(column) or unit_in(table.labels.get(column, "")) or same_clock or told.get("*")


@dataclass
class _Clock:
    table: Table
    options: LogOptions
    diagnostics: list[Diagnostic] = field(default_factory=list)

    def note(self, code: str, severity: Severity, **figures: object) -> None:
        self.diagnostics.append(Diagnostic(code, severity, **figures))

    def unit_s(self, column: str) -> float | None:
        return unit_s_of(self.table, self.options, column)

    def is_dated(self, column: str) -> bool:
        if column == "submit_time" and self.options.gaps:
            return False
        if not any(self.table.columns[column]) and column == "submit_time":
            return "start_time" in self.table and self.is_dated("start_time")
        return bool(self.options.date_format) or not self.table.holds_numbers(column)

    def epoch_s(self, column: str, known_s: Floats) -> float | None:
        """Time zero of a column of numbers, if they are Unix times or a spreadsheet's days."""
        first_s, last_s = known_s.min(), known_s.max()
        least_s, most_s = (days * _DAY_S for days in SPREADSHEET_DAYS)
        if self.unit_s(column) == _DAY_S and least_s <= first_s <= last_s <= most_s:
            return _SPREADSHEET_EPOCH_S
        return 0.0 if UNIX_TIMES[0] <= first_s <= last_s <= UNIX_TIMES[1] else None

    def stamps(self) -> list[Floats]:
        """The clock's columns. A log that gives its work can do without an end, or a start too."""
        table, refusal = self.table, None
        spare = [(), ("end_time",), ("start_time",), ("start_time", "end_time")]
        spare = spare if "duration" in table or "samples" in table else spare[:1]
        for left_out in ((*some, *more) for some in spare for more in ((), ("eligible_time",))):
            if not all(name in table for name in left_out):
                continue
            try:
                found = self._read([c for c in CLOCK_COLUMNS if c in table and c not in left_out])
            except InputError as error:
                refusal, last_refusal = refusal or error, error
                continue
            if left_out:
                kinds = " and ".join(name.removesuffix("_time") for name in left_out).capitalize()
                self.note("traces.unused_times", WARNING, kinds=kinds, error=str(refusal))
            for name in left_out:
                del table.columns[name]
            return [found.get(name, np.full(len(table), np.nan)) for name in CLOCK_COLUMNS]
        raise last_refusal

    def waits_s(self, submit_s: Floats, start_s: Floats) -> Floats:
        """Start less submit, or else what the log's own column of waits says."""
        table, wait_s = self.table, start_s - submit_s
        submit, start = table.labels["submit_time"], table.labels.get("start_time")
        if submit == start:
            self.note("traces.starts_as_submissions", KEY_ASSUMPTION)
            return np.full(len(table), np.nan)
        if _is_another_clock(wait_s):
            self.note("traces.two_clocks", WARNING, start=start, submit=submit)
            wait_s[:] = np.nan
        elif early := int((wait_s < 0).sum()):
            self.note("traces.early_starts", NOTICE, jobs=early)
        is_chosen = "wait_time" in self.options.column
        if "wait_time" in table and (is_chosen or np.isnan(wait_s).any()):
            logged_s = self._logged_waits_s(is_chosen)
            wait_s = logged_s if is_chosen else np.where(np.isnan(wait_s), logged_s, wait_s)
        return np.maximum(wait_s, 0)

    def filled_in(self, submit_s: Floats, start_s: Floats, wait_s: Floats) -> Floats:
        """A job that started was submitted, even if the log does not say when."""
        if not (rows := np.isnan(submit_s) & ~np.isnan(start_s)).any():
            return submit_s
        if _is_another_clock(start_s - submit_s):
            return submit_s
        if count := int((rows & np.isnan(wait_s)).sum()):
            self.note("traces.missing_submit_times", ASSUMPTION, jobs=count)
        return np.where(rows, start_s - np.nan_to_num(wait_s), submit_s)

    def _read(self, columns: list[str]) -> dict[str, Floats]:
        table, options = self.table, self.options
        dated = list(filter(self.is_dated, columns))
        found = {name: self._numbers_s(name) for name in columns if name not in dated}
        if not dated:
            return found
        stamps = table.timestamps(
            *dated, date_format=options.date_format, timezone=options.timezone
        )
        for name, times_s in found.items():
            # Numbers can share a clock with dates only as Unix times.
            table.reject(
                (times_s > 0) & ((times_s < UNIX_TIMES[0]) | (times_s > UNIX_TIMES[1]))
                | (self.unit_s(name) == _DAY_S or (name == "submit_time" and not times_s.all())),
                name,
                f"is not a date, and {table.labels[dated[0]]} holds dates. Write both alike.",
            )
        found |= zip(dated, stamps, strict=True)
        table.reject(
            np.abs(found["submit_time"]) > MAX_TIME_S / 2,
            "submit_time",
            "is centuries away. Correct it, or delete the row.",
        )
        return found

    def _numbers_s(self, column: str) -> Floats:
        table, unit_s = self.table, self.unit_s(column)
        if column == "submit_time" and self.options.gaps:
            gaps_s = table.durations_s(column, unit_s)
            gaps_s[0] = np.nan_to_num(gaps_s[0])
            table.reject(np.isnan(gaps_s), column, "is not a gap. Fill it in: later jobs need it.")
            times_s = gaps_s.cumsum()
        else:
            times_s = scaled(table.numbers(column, optional=True), unit_s)
            self.diagnostics += _lost_digits(table, column, unit_s)
        if column != "deadline":
            _reject_ages(table, column, times_s)
        return times_s

    def _logged_waits_s(self, is_chosen: bool) -> Floats:
        """A column that only has a wait's name may be something else, and then is passed over."""
        table = self.table
        table.columns["wait_time"] = [  # logs write -1 for what they do not know
            "" if cell[:1] == "-" else cell for cell in table.columns["wait_time"]
        ]
        try:
            wait_s = table.durations_s("wait_time", self.unit_s("wait_time"))
            table.reject(
                wait_s > LONGEST_LIKELY_S,
                "wait_time",
                "is decades in seconds. If it is a wait, give --time-unit wait_time=UNIT.",
            )
        except InputError as error:
            if is_chosen:
                raise
            self.note("traces.unused_waits", WARNING, error=str(error))
            return np.full(len(table), np.nan)
        return wait_s


def _has_only_ends(table: Table) -> bool:
    has_starts = "start_time" in table or "wait_time" in table
    return "end_time" in table and "duration" in table and not has_starts


def _reject_ages(table: Table, column: str, times_s: Floats) -> None:
    table.reject(
        np.abs(times_s) > MAX_TIME_S,
        column,
        "is thousands of years in seconds. Say if the log has milliseconds (--time-unit ms), "
        f"microseconds (us) or nanoseconds (ns); for this column alone, --time-unit {column}=UNIT.",
    )


def _is_another_clock(wait_s: Floats) -> bool:
    return bool(2 * (np.abs(wait_s) > LONGEST_LIKELY_S).sum() > (~np.isnan(wait_s)).sum())


def looks_like_gaps(heading: str) -> bool:
    """Whether a column's heading suggests times between arrivals, and not submit times."""
    return bool(_GAP_HEADING.search(heading))


def _lost_digits(table: Table, column: str, unit_s: float | None) -> list[Diagnostic]:
    """Spreadsheets and awk save a long number as 1.74099E+12. If most are cut, that is an error."""
    cells = table.columns[column]
    if "+" not in "".join(cells):
        return []
    steps_s = np.array([_last_digit(cell) for cell in cells]) * (unit_s or 1)
    if not (cut := steps_s > 60).any():
        return []
    error = table.error(
        row := int(cut.argmax()),
        column,
        f"has lost digits, so it is rounded to {steps_s[row]:,.0f} s. Export the log again, and "
        "do not save it from a spreadsheet unless the column is formatted as text.",
    )
    if 2 * cut.sum() > sum(map(bool, cells)):
        raise error
    return [Diagnostic("traces.lost_digits", WARNING, error=str(error))]


def _last_digit(cell: str) -> float:
    """What it is worth, in a number that is long enough to have been shortened."""
    number = _SHORTENED.fullmatch(cell)
    return 10.0 ** (int(number[2]) - len(number[1])) if number and int(number[2]) >= 7 else 0.0


def _check_arrivals(
    label: str, submit_s: Floats, duration_s: Floats, is_dated: bool
) -> Iterator[Diagnostic]:
    """Warn if submit times that are numbers seem not to be seconds.

    `is_dated` says that the format has no clock but the calendar.
    """
    first, last = submit_s.min(), submit_s.max()
    is_date = (submit_s % 100 <= 31) & (submit_s % 10_000 <= 1231)
    is_cramped = (
        first < last and (submit_s % 1 > 0).any() and not (duration_s <= last - first).all()
    )
    if looks_like_gaps(label) and (np.diff(submit_s) <= 0).any():
        yield Diagnostic("traces.maybe_gaps", WARNING, column=label, quoted=quote(label))
    elif _COMPACT_DATES[0] <= first <= last <= _COMPACT_DATES[1] and is_date.all():
        yield Diagnostic("traces.maybe_dates", WARNING, column=label)
    elif SPREADSHEET_DAYS[0] <= first <= last <= SPREADSHEET_DAYS[1] and (is_dated or is_cramped):
        yield Diagnostic("traces.maybe_spreadsheet_days", WARNING, column=label)
    else:
        yield from _check_span(label, submit_s, is_dated=False)


def _check_span(label: str, submit_s: Floats, *, is_dated: bool) -> Iterator[Diagnostic]:
    if (span_s := np.ptp(submit_s)) > LONGEST_LIKELY_S:
        years = span_s / 365 / _DAY_S
        yield Diagnostic("traces.long_span", WARNING, column=label, years=years, is_dated=is_dated)


def _check_durations(
    label: str | None, submit_s: Floats, duration_s: Floats
) -> Iterator[Diagnostic]:
    """Warn if durations that are bare numbers seem not to be seconds."""
    known_s = duration_s[duration_s > 0]
    if not known_s.size:
        return
    if known_s.max() < min(_FLEETING_S, np.ptp(submit_s) / 1000):
        yield Diagnostic("traces.short_jobs", WARNING, column=label, longest_s=known_s.max())
    elif np.median(known_s) > _LASTING_S:
        yield Diagnostic("traces.long_jobs", WARNING, column=label)
