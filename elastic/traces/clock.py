"""A log's times in seconds, whatever their spelling and unit."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from elastic.errors import InputError
from elastic.phrases import counted
from elastic.tables import Floats, Table
from elastic.tables.headings import unit_in
from elastic.tables.times import UNIT_S, scaled
from elastic.traces import doubts
from elastic.traces.doubts import LONGEST_LIKELY_S, SPREADSHEET_DAYS, UNIX_TIMES
from elastic.traces.formats.log import Log
from elastic.traces.options import CLOCK_COLUMNS, TIME_COLUMNS, LogOptions

MAX_TIME_S = 1e11
_DAY_S = UNIT_S["d"]
_SPREADSHEET_EPOCH_S = -25_569 * _DAY_S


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
    assumptions: list[str]
    warnings: list[str]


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
        clock.assumptions.append(
            f"Each job's start is taken to be {table.labels['end_time']} less "
            f"{table.labels['duration']}."
        )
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
        clock.warnings += doubts.of_span(label, known_s, "Check its first and last dates.")
    elif known_s.size and not options.gaps:
        epoch_s = clock.epoch_s("submit_time", known_s)
        epoch_s = log.epoch_s if epoch_s is None else epoch_s
        clock.warnings += doubts.of_arrivals(label, known_s, duration_s, log.is_export)
    is_bare = not (clock.unit_s("duration") or log.trusts_duration)
    if known_s.size and is_bare and table.holds_numbers("duration"):
        clock.warnings += doubts.of_lengths(table.labels.get("duration"), known_s, duration_s)
    said = [
        f"{table.labels[column]} is read in units of {unit_s:g} s."
        for column in TIME_COLUMNS
        if column in table
        and (unit_s := clock.unit_s(column)) not in (None, 1)
        and not (column in CLOCK_COLUMNS and clock.is_dated(column))
    ]
    return Times(
        *(submit_s, start_s, end_s, deadline_s, eligible_s, duration_s, wait_s),
        epoch_s,
        is_dated,
        assumptions=[*dict.fromkeys(said), *clock.assumptions],
        warnings=list(dict.fromkeys(clock.warnings)),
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
    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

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
                unused = " and ".join(name.removesuffix("_time") for name in left_out)
                self.warnings.append(f"{unused.capitalize()} times are not used. {refusal}")
            for name in left_out:
                del table.columns[name]
            return [found.get(name, np.full(len(table), np.nan)) for name in CLOCK_COLUMNS]
        raise last_refusal

    def waits_s(self, submit_s: Floats, start_s: Floats) -> Floats:
        """Start less submit, or else what the log's own column of waits says."""
        table, wait_s = self.table, start_s - submit_s
        if table.labels["submit_time"] == table.labels.get("start_time"):
            self.assumptions.append(
                "Starts stand in for submissions, so the real queueing is not seen."
            )
            return np.full(len(table), np.nan)
        if _is_another_clock(wait_s):
            self.warnings.append(
                f"{table.labels['start_time']} and {table.labels['submit_time']} are decades "
                "apart, so they give no waits. Put them on one clock, in one unit (--time-unit)."
            )
            wait_s[:] = np.nan
        elif early := int((wait_s < 0).sum()):
            self.warnings.append(
                f"The log has {counted(early, 'job')} starting before being submitted."
            )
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
            self.assumptions.append(
                f"With no submit time, the start stands in for it ({counted(count, 'job')})."
            )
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
            self.warnings += doubts.lost_digits(table, column, unit_s)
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
            self.warnings.append(f"The logged waits are not used. {error}")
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
