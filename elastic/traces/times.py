"""Reading a log's times as seconds, whatever their spelling and unit, with warnings of misreads."""

import re
from itertools import product
from shlex import quote
from typing import NamedTuple

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, KEY_ASSUMPTION, NOTICE, WARNING
from elastic.common.errors import InputError
from elastic.common.tables import Floats
from elastic.common.tables.cells import UNIT_S, to_seconds
from elastic.common.tables.headings import heading_unit
from elastic.traces.formats.log import Log
from elastic.traces.options import TIME_COLUMNS, TIMESTAMP_COLUMNS, LogOptions

MAX_TIME_S = 1e11
"""The longest time that a log may hold, which is about 3,000 years."""
GAP_HEADING = re.compile(r"interval|gap|inter.?arrival|delta|since|\biat\b", re.I)
"""A heading that suggests times between arrivals, and not submit times."""
_DAY_S = UNIT_S["d"]
_MAX_LIKELY_S = 20 * 365 * _DAY_S  # the longest wait or log that is believed
_SPREADSHEET_EPOCH_S = -25_569 * _DAY_S
# The years 1990 to 2099, in each of the ways that a date may be a number.
_UNIX_TIMES = (631_152_000, 4_102_444_800)
_SPREADSHEET_DAYS = (32_874, 73_050)
_COMPACT_DATES = (1990_01_01, 2099_12_31)
# Durations may not be seconds if the longest is below the first, or the median above the second.
_SUSPECT_LONGEST_S, _SUSPECT_MEDIAN_S = 200, 60 * _DAY_S
_SCIENTIFIC = re.compile(r"\s*\d[.,](\d{2,6}(?=[eE])|\d(?=E))[eE]\+(\d\d?)\s*")


class Times(NamedTuple):
    """The times of each row of a log, which are NaN where it does not say.

    Timestamps that were numbers stay on the log's own clock. Dates count from the first submission.
    """

    submit_s: Floats
    start_s: Floats
    end_s: Floats
    deadline_s: Floats
    eligible_s: Floats
    duration_s: Floats
    wait_s: Floats
    epoch_s: float | None
    """Time zero of the timestamps, in seconds since 1970, if that is known."""
    is_dated: bool
    """Whether the submit times were dates, and not numbers."""


def column_unit_s(log: Log, options: LogOptions, column: str) -> float | None:
    """The seconds in a column's unit, or None if neither the user nor its heading gives one."""
    given = {name: UNIT_S[unit.lower()] for name, unit in options.time_unit.items()}
    in_heading = heading_unit(log.table.labels.get(column, ""))
    of_same_clock = given.get("submit_time") if column in TIMESTAMP_COLUMNS else None
    return given.get(column) or in_heading or of_same_clock or given.get("*")


class TimeReader:
    """Reads the times of one log, and adds to the log a diagnostic for each that is in doubt."""

    def __init__(self, log: Log, options: LogOptions) -> None:
        self._log, self._table, self._options = log, log.table, options
        self._units_s = {column: column_unit_s(log, options, column) for column in TIME_COLUMNS}

    def read(self) -> Times:
        """Parse every time in the log, and work out those that it gives only through others."""
        log, table = self._log, self._table
        duration_s = self._durations_s()
        timestamps = self._usable_timestamps_s()
        self._note_units()
        submit_s, start_s, end_s, deadline_s, eligible_s = timestamps
        # Databases write "never" as zero, which is then before the job or the whole log.
        earliest_s = np.nan_to_num(submit_s, nan=np.nan_to_num(np.fmin.reduce(submit_s)))
        for times_s in (start_s, end_s, eligible_s):
            times_s[(times_s <= 0) & (times_s < earliest_s)] = np.nan

        start_s, wait_s = self._starts_and_waits_s(submit_s, start_s, end_s, duration_s)
        submit_s = self._with_missing_submit_times(submit_s, start_s, wait_s)
        known_s, epoch_s = submit_s[~np.isnan(submit_s)], None
        is_dated = self._is_dated("submit_time")
        if known_s.size and is_dated:
            epoch_s = float(known_s.min())
            for times_s in (submit_s, start_s, end_s, deadline_s, eligible_s):
                times_s -= epoch_s
            self._check_span(known_s, is_dated=True)
        elif known_s.size and not self._options.gaps:
            epoch_s = self._epoch_of_numbers_s(known_s)
            self._check_submit_unit(known_s, duration_s)
        has_unit = self._units_s["duration"] or log.duration_is_run_time
        if known_s.size and not has_unit and table.holds_numbers("duration"):
            self._check_duration_unit(known_s, duration_s[duration_s > 0])
        return Times(
            submit_s, start_s, end_s, deadline_s, eligible_s, duration_s, wait_s, epoch_s, is_dated
        )

    # Parsing the columns.

    def _durations_s(self) -> Floats:
        log, table = self._log, self._table
        table.fractional = [name for name in TIME_COLUMNS if (self._units_s[name] or 1) >= 3600]
        if log.duration_is_run_time:
            table.fractional.append("duration")
        unit_s = self._units_s["duration"] or log.units_s.get("duration")
        return self._reject_too_long("duration", table.durations_s("duration", unit_s))

    def _usable_timestamps_s(self) -> list[Floats]:
        """Each of the `TIMESTAMP_COLUMNS`, after dropping the fewest that cannot be read.

        Any log can do without eligible times, and one that gives its work without starts and ends.
        """
        table, errors = self._table, list[InputError]()
        optional: list[list[str]] = [[]]
        if "duration" in table or "samples" in table:
            optional += [["end_time"], ["start_time"], ["start_time", "end_time"]]
        for first, second in product(optional, [[], ["eligible_time"]]):
            dropped = first + second
            if not all(name in table for name in dropped):
                continue
            kept = [name for name in TIMESTAMP_COLUMNS if name in table and name not in dropped]
            try:
                parsed_s = self._timestamps_s(kept)
            except InputError as error:
                errors.append(error)
                continue
            if dropped:
                kinds = " and ".join(name.removesuffix("_time") for name in dropped).capitalize()
                self._log.note("traces.unused_times", WARNING, kinds=kinds, error=str(errors[0]))
            for name in dropped:
                del table.columns[name]
            return [parsed_s.get(name, np.full(len(table), np.nan)) for name in TIMESTAMP_COLUMNS]
        raise errors[-1]

    def _timestamps_s(self, columns: list[str]) -> dict[str, Floats]:
        """Parse these columns, each of which holds either dates or numbers, on one clock."""
        table, options = self._table, self._options
        dated = list(filter(self._is_dated, columns))
        parsed_s = {name: self._numbers_s(name) for name in columns if name not in dated}
        if not dated:
            return parsed_s
        dates_s = table.timestamps(
            *dated, date_format=options.date_format, timezone=options.timezone
        )
        for name, times_s in parsed_s.items():
            # Numbers can share a clock with dates only as Unix times.
            is_wrong = (times_s > 0) & ((times_s < _UNIX_TIMES[0]) | (times_s > _UNIX_TIMES[1]))
            if self._units_s[name] == _DAY_S or (name == "submit_time" and not times_s.all()):
                is_wrong[:] = True
            problem = f"is not a date, and {table.labels[dated[0]]} holds dates. Write both alike."
            table.reject(is_wrong, name, problem)
        parsed_s |= zip(dated, dates_s, strict=True)
        is_far = np.abs(parsed_s["submit_time"]) > MAX_TIME_S / 2
        table.reject(is_far, "submit_time", "is centuries away. Correct it, or delete the row.")
        return parsed_s

    def _is_dated(self, column: str) -> bool:
        """Whether a column holds dates. Submit times that are all blank follow the starts."""
        if column == "submit_time" and self._options.gaps:
            return False
        if column == "submit_time" and not any(self._table.columns[column]):
            return "start_time" in self._table and self._is_dated("start_time")
        return bool(self._options.date_format) or not self._table.holds_numbers(column)

    def _numbers_s(self, column: str) -> Floats:
        """Parse a column of timestamps that are numbers, or of the gaps between them."""
        table, unit_s = self._table, self._units_s[column]
        if column == "submit_time" and self._options.gaps:
            gaps_s = table.durations_s(column, unit_s)
            gaps_s[0] = np.nan_to_num(gaps_s[0])
            table.reject(np.isnan(gaps_s), column, "is not a gap. Fill it in: later jobs need it.")
            return self._reject_too_long(column, gaps_s.cumsum())
        times_s = to_seconds(table.numbers(column, optional=True), unit_s)
        self._check_lost_digits(column)
        return times_s if column == "deadline" else self._reject_too_long(column, times_s)

    def _logged_waits_s(self) -> Floats:
        """Parse the column of waits. Unless the user chose it, it is dropped if it is not that."""
        table = self._table
        # Logs write -1 for what they do not know.
        table.columns["wait_time"] = ["" if c[:1] == "-" else c for c in table.columns["wait_time"]]
        try:
            wait_s = table.durations_s("wait_time", self._units_s["wait_time"])
            problem = "is decades in seconds. If it is a wait, give --time-unit wait_time=UNIT."
            table.reject(wait_s > _MAX_LIKELY_S, "wait_time", problem)
        except InputError as error:
            if "wait_time" in self._options.column:
                raise
            self._log.note("traces.unused_waits", WARNING, error=str(error))
            return np.full(len(table), np.nan)
        return wait_s

    # Working out what the log does not give.

    def _starts_and_waits_s(
        self, submit_s: Floats, start_s: Floats, end_s: Floats, duration_s: Floats
    ) -> tuple[Floats, Floats]:
        """The starts and the waits. With no column of starts, they come from the ends or waits."""
        log, table = self._log, self._table
        if "start_time" in table:
            return start_s, self._waits_s(submit_s, start_s)
        has_only_ends = "end_time" in table and "duration" in table and "wait_time" not in table
        if has_only_ends and log.is_export and log.duration_is_run_time:
            suspended_s = 0 if log.suspended_s is None else np.nan_to_num(log.suspended_s)
            start_s = end_s - duration_s - suspended_s
            end, duration = table.labels["end_time"], table.labels["duration"]
            log.note("traces.derived_starts", ASSUMPTION, end=end, duration=duration)
            return start_s, self._waits_s(submit_s, start_s)
        wait_s = self._waits_s(submit_s, start_s)
        may_count_queueing = "duration" in table and not log.duration_is_run_time
        return start_s if may_count_queueing else submit_s + wait_s, wait_s

    def _waits_s(self, submit_s: Floats, start_s: Floats) -> Floats:
        """Each job's start less its submission, or else what the log's own column of waits says."""
        log, table, wait_s = self._log, self._table, start_s - submit_s
        submit, start = table.labels["submit_time"], table.labels.get("start_time")
        if submit == start:
            log.note("traces.starts_as_submissions", KEY_ASSUMPTION)
            return np.full(len(table), np.nan)
        if _are_decades(wait_s):
            log.note("traces.two_clocks", WARNING, start=start, submit=submit)
            wait_s[:] = np.nan
        elif early := int((wait_s < 0).sum()):
            log.note("traces.early_starts", NOTICE, jobs=early)
        if "wait_time" in table and "wait_time" in self._options.column:
            wait_s = self._logged_waits_s()
        elif "wait_time" in table and np.isnan(wait_s).any():
            wait_s = np.where(np.isnan(wait_s), self._logged_waits_s(), wait_s)
        return np.maximum(wait_s, 0)

    def _with_missing_submit_times(
        self, submit_s: Floats, start_s: Floats, wait_s: Floats
    ) -> Floats:
        """The submit times, with start less wait for each job that started but has none."""
        is_missing = np.isnan(submit_s) & ~np.isnan(start_s)
        if _are_decades(start_s - submit_s):
            return submit_s
        if count := int((is_missing & np.isnan(wait_s)).sum()):
            self._log.note("traces.missing_submit_times", ASSUMPTION, jobs=count)
        return np.where(is_missing, start_s - np.nan_to_num(wait_s), submit_s)

    def _epoch_of_numbers_s(self, submit_s: Floats) -> float | None:
        """Time zero of submit times that are a spreadsheet's days or Unix times; else the log's."""
        if self._units_s["submit_time"] == _DAY_S and _within(submit_s / _DAY_S, _SPREADSHEET_DAYS):
            return _SPREADSHEET_EPOCH_S
        return 0.0 if _within(submit_s, _UNIX_TIMES) else self._log.epoch_s

    # Signs that the times are misread.

    def _note_units(self) -> None:
        """Say which columns are read in a unit other than seconds."""
        for column, unit_s in self._units_s.items():
            if column not in self._table or unit_s in (None, 1):
                continue
            if column not in TIMESTAMP_COLUMNS or not self._is_dated(column):
                label = self._table.labels[column]
                self._log.note("traces.time_unit", ASSUMPTION, column=label, unit_s=unit_s)

    def _reject_too_long(self, column: str, times_s: Floats) -> Floats:
        problem = (
            "is thousands of years in seconds. Say if the log has milliseconds (--time-unit ms), "
            "microseconds (us) or nanoseconds (ns); for this column alone, "
            f"--time-unit {column}=UNIT."
        )
        self._table.reject(np.abs(times_s) > MAX_TIME_S, column, problem)
        return times_s

    def _check_lost_digits(self, column: str) -> None:
        """Warn of numbers that were saved as 1.74099E+12, and refuse a column of mostly those."""
        cells = self._table.columns[column]
        if "+" not in "".join(cells):
            return
        rounding_s = np.array(list(map(_rounding, cells))) * (self._units_s[column] or 1)
        is_cut = rounding_s > 60
        if not is_cut.any():
            return
        row = int(is_cut.argmax())
        problem = (
            f"has lost digits, so it is rounded to {rounding_s[row]:,.0f} s. Export the log again, "
            "and do not save it from a spreadsheet unless the column is formatted as text."
        )
        error = self._table.error(row, column, problem)
        if 2 * is_cut.sum() > sum(map(bool, cells)):
            raise error
        self._log.note("traces.lost_digits", WARNING, error=str(error))

    def _check_submit_unit(self, submit_s: Floats, duration_s: Floats) -> None:
        """Warn if submit times that are numbers seem not to be seconds."""
        log, label, span_s = self._log, self._table.labels["submit_time"], np.ptp(submit_s)
        has_day_and_month = ((submit_s % 100 <= 31) & (submit_s % 10_000 <= 1231)).all()
        # Fractions, in a span that is shorter than some job, are likelier to be of days.
        is_cramped = span_s > 0 and (submit_s % 1 > 0).any() and not (duration_s <= span_s).all()
        if GAP_HEADING.search(label) and (np.diff(submit_s) <= 0).any():
            log.note("traces.maybe_gaps", WARNING, column=label, quoted=quote(label))
        elif _within(submit_s, _COMPACT_DATES) and has_day_and_month:
            log.note("traces.maybe_dates", WARNING, column=label)
        elif _within(submit_s, _SPREADSHEET_DAYS) and (log.is_export or is_cramped):
            log.note("traces.maybe_spreadsheet_days", WARNING, column=label)
        else:
            self._check_span(submit_s, is_dated=False)

    def _check_span(self, submit_s: Floats, *, is_dated: bool) -> None:
        """Warn if the submissions span decades."""
        if np.ptp(submit_s) > _MAX_LIKELY_S:
            label, years = self._table.labels["submit_time"], np.ptp(submit_s) / 365 / _DAY_S
            self._log.note(
                "traces.long_span", WARNING, column=label, years=years, is_dated=is_dated
            )

    def _check_duration_unit(self, submit_s: Floats, duration_s: Floats) -> None:
        """Warn if durations that are bare numbers, and all above zero, seem not to be seconds."""
        if not duration_s.size:
            return
        label, longest_s = self._table.labels["duration"], duration_s.max()
        if longest_s < min(_SUSPECT_LONGEST_S, np.ptp(submit_s) / 1000):
            self._log.note("traces.short_jobs", WARNING, column=label, longest_s=longest_s)
        elif np.median(duration_s) > _SUSPECT_MEDIAN_S:
            self._log.note("traces.long_jobs", WARNING, column=label)


def _within(values: Floats, bounds: tuple[int, int]) -> bool:
    return bool(bounds[0] <= values.min() and values.max() <= bounds[1])


def _are_decades(wait_s: Floats) -> bool:
    """Whether most of the known waits are so long that starts must be on another clock."""
    return bool(2 * (np.abs(wait_s) > _MAX_LIKELY_S).sum() > (~np.isnan(wait_s)).sum())


def _rounding(cell: str) -> float:
    """The worth of the last digit of a large number in scientific notation, or else 0."""
    number = _SCIENTIFIC.fullmatch(cell)
    return 10.0 ** (int(number[2]) - len(number[1])) if number and int(number[2]) >= 7 else 0.0
