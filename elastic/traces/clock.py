"""A log's times in seconds, whatever their spelling and unit."""

from typing import NamedTuple

import numpy as np

from elastic.errors import InputError
from elastic.tables import Floats, Table
from elastic.tables.headings import unit_in
from elastic.tables.times import UNIT_S, scaled
from elastic.traces.formats.log import Log
from elastic.traces.options import CLOCK_COLUMNS, TIME_COLUMNS, LogOptions

MAX_TIME_S = 1e11
_LONGEST_LIKELY_S = 20 * 365 * 86_400
_FLEETING_S, _LASTING_S = 200, 60 * 86_400
_UNIX_TIMES = (631_152_000, 4_102_444_800)  # 1990 to 2099, as are the next two
_SPREADSHEET_DAYS = (32_874, 73_050)
_COMPACT_DATES = (1990_01_01, 2099_12_31)


class Times(NamedTuple):
    """NaN where the log is silent."""

    submit_s: Floats
    start_s: Floats
    end_s: Floats
    deadline_s: Floats
    duration_s: Floats
    epoch_s: float | None
    assumptions: list[str]
    warnings: list[str]


def read_times(log: Log, options: LogOptions) -> Times:
    """Numbers stay on the log's own clock; dates count from the first submission."""
    table, warnings = log.table, list[str]()
    units_s = {column: _unit_s(table, column, options) for column in TIME_COLUMNS}
    duration_s = table.durations_s("duration", units_s["duration"] or log.duration_unit_s)
    _reject_ages(table, "duration", duration_s)
    is_dated = bool(options.date_format) or not table.holds_numbers("submit_time")

    def read(*columns: str) -> list[Floats]:
        present = [column for column in columns if column in table]
        if is_dated:
            found = table.timestamps(
                *present, date_format=options.date_format, timezone=options.timezone
            )
        else:
            found = [scaled(table.numbers(name, optional=True), units_s[name]) for name in present]
        by_name = dict(zip(present, found, strict=True))
        return [by_name.get(name, np.full(len(table), np.nan)) for name in CLOCK_COLUMNS]

    try:
        clock = read(*CLOCK_COLUMNS)
    except InputError as error:
        if "duration" not in table and "samples" not in table:
            raise
        clock = read("submit_time", "deadline")
        warnings.append(f"Start and end times are not used. {error}")
        for unread in ("start_time", "end_time"):
            table.columns.pop(unread, None)
    submit_s, start_s, end_s, deadline_s = clock
    _reject_ages(table, "submit_time", submit_s)
    for times_s in (start_s, end_s):
        times_s[(times_s <= 0) & (times_s < submit_s)] = np.nan  # how databases write "never"

    known_s = submit_s[~np.isnan(submit_s)]
    epoch_s = None
    if known_s.size and is_dated:
        epoch_s = float(known_s.min())
        submit_s, start_s, end_s, deadline_s = (times_s - epoch_s for times_s in clock)
    elif known_s.size:
        epoch_s = (
            0.0 if _UNIX_TIMES[0] <= known_s.min() <= known_s.max() <= _UNIX_TIMES[1] else None
        )
        warnings += _doubts(table.labels["submit_time"], known_s, duration_s)
    if (
        known_s.size
        and not (units_s["duration"] or log.trusts_duration)
        and table.holds_numbers("duration")
    ):
        warnings += _doubts_of_length(table.labels.get("duration"), known_s, duration_s)
    counted = ("duration",) if is_dated else TIME_COLUMNS
    said = [
        f"{table.labels[column]} is read in units of {unit_s:g} s."
        for column in counted
        if column in table and (unit_s := units_s[column]) not in (None, 1)
    ]
    return Times(submit_s, start_s, end_s, deadline_s, duration_s, epoch_s, said, warnings)


def _unit_s(table: Table, column: str, options: LogOptions) -> float | None:
    """What the user says of this column, else its heading, else the user of columns like it."""
    told = {name: UNIT_S[unit.lower()] for name, unit in options.time_unit.items()}
    same_clock = told.get("submit_time") if column in CLOCK_COLUMNS else None
    return told.get(column) or unit_in(table.labels.get(column, "")) or same_clock or told.get("*")


def _reject_ages(table: Table, column: str, times_s: Floats) -> None:
    table.reject(
        np.abs(times_s) > MAX_TIME_S,
        column,
        "is thousands of years in seconds. Say if the log has milliseconds (--time-unit ms), "
        f"microseconds (us) or nanoseconds (ns); for this column alone, --time-unit {column}=UNIT.",
    )


def _doubts(label: str, submit_s: Floats, duration_s: Floats) -> list[str]:
    first, last = submit_s.min(), submit_s.max()
    doubt = f"{label} is read as seconds, but"
    is_date = (submit_s % 100 <= 31) & (submit_s % 10_000 <= 1231)
    if _COMPACT_DATES[0] <= first <= last <= _COMPACT_DATES[1] and is_date.all():
        return [f"{doubt} it looks like day numbers. If so, give --date-format %Y%m%d."]
    if (
        _SPREADSHEET_DAYS[0] <= first < last <= _SPREADSHEET_DAYS[1]
        and (submit_s % 1 > 0).any()
        and not (duration_s <= last - first).all()
    ):
        return [
            f"{doubt} it looks like a spreadsheet's day numbers. "
            "If so, give --time-unit submit_time=d."
        ]
    if last - first > _LONGEST_LIKELY_S:
        years = (last - first) / 365 / 86_400
        return [f"As it is read, {label} spans {years:,.0f} years. Check its unit (--time-unit)."]
    return []


def _doubts_of_length(label: str | None, submit_s: Floats, duration_s: Floats) -> list[str]:
    known_s = duration_s[duration_s > 0]
    if not known_s.size:
        return []
    doubt, fix = f"{label} is read as seconds, but then", "If it is not, give --time-unit duration="
    if known_s.max() < min(_FLEETING_S, np.ptp(submit_s) / 1000):
        return [f"{doubt} no job lasts over {known_s.max():g} s. {fix}min, h or d."]
    if np.median(known_s) > _LASTING_S:
        return [f"{doubt} most jobs last for months. {fix}ms or us."]
    return []
