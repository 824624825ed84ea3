"""Parsing dates in their usual spellings. One that could mean two things is refused.

A "wall" time is what the local clock showed, counted in seconds since 1970 as if it were UTC.
"""

import re
from collections.abc import Sequence
from datetime import datetime
from itertools import compress
from sys import intern
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd

from elastic.common.tables.cells import Bools, CellError, Floats, is_blank

_TIME_OF_DAY = re.compile(
    r"(?:(?<=\d)[Tt]|(?<!\d)(?=\d\d?(?::| ?[AaPp][Mm]\b)))"  # after a T, or before a colon or AM
    r"(2[0-3]|[01]?\d)(?::?([0-5]\d)(?::?([0-6]\d(?:[.,]\d+)?))?)?(?![\d:])"  # h, m and s
    r"(?:\s?([AaPp])\.?[Mm]\.?)?"
    r"(?P<zone>\s?(?:(?:UTC|GMT)?\s?(?P<offset>[+-](?:[01]\d:?[0-5]\d|\d:[0-5]\d|[01]?\d))"
    r"(?: [A-Z]{3,5})?|(?P<name>[Zz]|UTC|MSK|MES?Z|(?!OCT|SAT)[A-Z]{1,4}T|[A-Z][a-z]+/[\w/+-]+))"
    r"\b(?: \(.*\)|\[.*\])?)?"
)
_ISO = re.compile(r"\d{4}-..-..([T ])..:..:..(\.\d+)?(Z|[+-]\d\d:?\d\d)?")
_FILLER = re.compile(r"\b((mon|tue|wed|thu|fri|sat|sun)[a-z]*|at)\b|(?<=\d)(st|nd|rd|th)", re.I)
# A part of 20250314, any other number, or the first three letters of a month.
_DAY_PART = re.compile(r"\d{4}(?=\d{4}$)|(?<=^\d{4})\d\d|\d+|(?<![^\W\d_])[^\W\d_]{1,3}")
_CLEAR_ORDERS = ("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y")
_AMBIGUOUS_ORDERS = ("%d %m %y", "%m %d %y", "%y %m %d")


def parse_timestamps(date_format: str | None, timezone: str | None, cells: Sequence[str]) -> Floats:
    """Seconds since 1970, NaN where blank. A date that states no zone is in `timezone`, or UTC."""
    filled = ~np.fromiter(map(is_blank, cells), bool, len(cells))
    if date_format:
        times_s, zones = _parse_with_format(cells, date_format)
    else:
        times_s, zones = _parse_iso(cells, filled) or _parse_any_spelling(cells)
    if (unread := filled & np.isnan(times_s)).any():
        cause = f"is not a date in {date_format or 'a usual spelling that fits the other rows'}"
        raise CellError(unread.argmax(), f"{cause}. Write 2024-01-31 13:45, or give --date-format.")
    codes, names = pd.factorize(np.array(zones, object))
    for code in np.unique(codes[filled]):
        rows = np.flatnonzero(filled & (codes == code))
        if not (names[code] or timezone) and len(rows) < filled.sum():
            raise CellError(rows[0], "has no time zone, and others do. Give it with --timezone.")
        times_s[rows] -= _utc_offset_s(names[code], times_s[rows], timezone, rows[0])
    return times_s


def _parse_with_format(cells: Sequence[str], date_format: str) -> tuple[Floats, list[str]]:
    """Each cell's wall time and stated zone. The user's format may include the zone, or not."""
    wall_s = _strptime_s(cells, date_format)
    if "%z" in date_format.lower():
        return wall_s, ["Z"] * len(cells)
    zones = [_zone(_TIME_OF_DAY.search(cell)) for cell in cells]
    if any(zones):
        wall_s = np.fmax(wall_s, _strptime_s(list(map(_without_zone, cells)), date_format))
    return wall_s, zones


def _parse_iso(cells: Sequence[str], filled: Bools) -> tuple[Floats, list[str]] | None:
    """The quick way for most logs, whose dates are all in one form of ISO 8601; or else None."""
    if not (first := _ISO.fullmatch(next(compress(cells, filled), ""))):
        return None
    separator, fraction, zone = first.groups()
    date_format = f"%Y-%m-%d{separator}%H:%M:%S{'.%f' if fraction else ''}{'%z' if zone else ''}"
    wall_s = _strptime_s(cells, date_format)
    if np.isnan(wall_s[filled]).any():
        return None
    return wall_s, ["Z" if zone else ""] * len(cells)


def _parse_any_spelling(cells: Sequence[str]) -> tuple[Floats, list[str]]:
    """Each cell's wall time and stated zone. Days are parsed apart, so each distinct one once."""
    days, zones, since_midnight_s = [], [], []
    for cell in cells:
        time = _TIME_OF_DAY.search(cell)
        days.append(intern(f"{cell[: time.start()]} {cell[time.end() :]}" if time else cell))
        zones.append(_zone(time))
        since_midnight_s.append(_since_midnight_s(time) if time else 0.0)
    return _midnights_s(days, cells) + since_midnight_s, zones


def _strptime_s(cells: Sequence[str], *formats: str) -> Floats:
    """Each cell's wall time, or NaN where none of the formats fits."""
    # To pandas, `now` and `today` fit every format.
    texts = ["" if cell in ("now", "today") else cell.strip() for cell in cells]
    stamps = (pd.to_datetime(texts, format=one, utc=True, errors="coerce") for one in formats)
    wall_s = [(stamp - pd.Timestamp("1970-01-01", tz="UTC")).total_seconds() for stamp in stamps]
    return np.array(np.fmax.reduce(wall_s), float)


def _zone(time: re.Match[str] | None) -> str:
    return intern(time["offset"] or time["name"] or "") if time else ""


def _without_zone(cell: str) -> str:
    return _TIME_OF_DAY.sub(lambda time: time[0].removesuffix(time["zone"] or ""), cell, count=1)


def _since_midnight_s(time: re.Match[str]) -> float:
    hour, minute, second, am_or_pm = time.groups("")[:4]
    hours = int(hour)
    if am_or_pm and hours <= 12:
        hours = hours % 12 + (12 if am_or_pm in "Pp" else 0)
    return 3600 * hours + 60 * int(minute or 0) + float(second.replace(",", ".") or 0)


def _midnights_s(days: list[str], cells: Sequence[str]) -> Floats:
    """The start of each day, in the one order of day, month and year that fits the most."""
    codes, distinct = pd.factorize(np.array(days, object))
    parts = [" ".join(_DAY_PART.findall(_FILLER.sub("", day).strip())) for day in distinct]
    parsed_s = {
        order: _strptime_s(parts, *_CLEAR_ORDERS, order, order.replace("y", "Y"))[codes]
        for order in _AMBIGUOUS_ORDERS
    }
    valid_s = {order: days_s[~np.isnan(days_s)] for order, days_s in parsed_s.items()}
    most_valid = max(map(len, valid_s.values()))
    best, *rivals = (order for order in valid_s if len(valid_s[order]) == most_valid)
    for rival in rivals:
        differs = np.abs(parsed_s[rival] - parsed_s[best]) > 0
        first = "year" if rival.startswith("%y") else "month"
        # Short years seldom come first. It is suspected only if the log is then more compact.
        if differs.any() and (first == "month" or np.ptp(valid_s[rival]) < np.ptp(valid_s[best])):
            row = int(differs.argmax())
            options = (f"--date-format '{_format_for(cells[row], one)}'" for one in (best, rival))
            raise CellError(
                row, f"could be day first or {first} first. Give {' or '.join(options)}."
            )
    return parsed_s[best]


def _format_for(cell: str, order: str) -> str:
    """The `--date-format` that reads this cell with its day, month and year in `order`."""
    cell, has_am_or_pm = re.subn(r"(?i)[ap]m\b", "%p", _without_zone(cell))
    if re.search(r"\D\d{4}\b", cell[:11]):
        order = order.replace("y", "Y")
    codes = iter([*order.split(), "%I" if has_am_or_pm else "%H", "%M", "%S"])
    return re.sub(r"\d+", lambda _: next(codes, "%f"), cell)


def _utc_offset_s(zone: str, wall_s: Floats, timezone: str | None, row: int) -> Floats | float:
    """How far these wall times are ahead of UTC. They all state `zone`, which may be empty."""
    if stated := re.fullmatch(r"([+-])(\d\d??):?(\d\d)?", zone):
        offset_s = 3600 * int(stated[2]) + 60 * int(stated[3] or 0)
        return offset_s if stated[1] == "+" else -offset_s
    if zone in ("Z", "z", "UTC", "GMT") or not (zone or timezone):
        return 0
    if "/" in zone and zone in available_timezones():
        zone, timezone = "", zone
    if not timezone:
        raise CellError(row, "names a zone that several places may share. Give it with --timezone.")
    place, local = ZoneInfo(timezone), pd.to_datetime(wall_s.clip(0, 4e9).astype(int), unit="s")
    seasons = (datetime(y, month, 1, tzinfo=place) for y in set(local.year) for month in (1, 7))
    offsets = {day.tzname() or "": day.utcoffset() for day in seasons}
    offset = offsets.get(re.sub("^ME(S?)Z", r"CE\1T", zone))  # MEZ is German for CET
    if offset is not None:
        return offset.total_seconds()
    if zone and all(map(str.isalpha, offsets)):  # many places have only numbers for names
        raise CellError(row, f"is not in {timezone} ({', '.join(offsets)}). Correct --timezone.")
    # Of an hour that the clocks repeat, the first is taken.
    localized = local.tz_localize(place, ambiguous=True, nonexistent="shift_forward")
    return np.array((local - localized.tz_convert(None)).total_seconds(), float)
