"""Dates in their usual spellings. What could mean two things is refused."""

import re
from collections.abc import Sequence
from datetime import datetime
from itertools import compress
from sys import intern
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd

from elastic.common.tables.cells import CellError, Floats, is_blank

_TIME = re.compile(
    r"(?:(?<=\d)[Tt]|(?<!\d)(?=\d\d?(?::| ?[AaPp][Mm]\b)))(2[0-3]|[01]?\d)"
    r"(?::?([0-5]\d)(?::?([0-6]\d(?:[.,]\d+)?))?)?(?![\d:])(?:\s?([AaPp])\.?[Mm]\.?)?"
    r"(?P<zone>\s?(?:(?:UTC|GMT)?\s?(?P<offset>[+-](?:[01]\d:?[0-5]\d|\d:[0-5]\d|[01]?\d))"
    r"(?: [A-Z]{3,5})?|(?P<name>[Zz]|UTC|MSK|MES?Z|(?!OCT|SAT)[A-Z]{1,4}T|[A-Z][a-z]+/[\w/+-]+))"
    r"\b(?: \(.*\)|\[.*\])?)?"
)
_ISO = re.compile(r"\d{4}-..-..([T ])..:..:..(\.\d+)?(Z|[+-]\d\d:?\d\d)?")
_FILLER = re.compile(r"\b((mon|tue|wed|thu|fri|sat|sun)[a-z]*|at)\b|(?<=\d)(st|nd|rd|th)", re.I)
_WORD = re.compile(r"\d{4}(?=\d{4}$)|(?<=^\d{4})\d\d|\d+|(?<![^\W\d_])[^\W\d_]{1,3}")
_PLAIN_DAYS = ("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y")


def parse_timestamps(date_format: str | None, timezone: str | None, cells: Sequence[str]) -> Floats:
    """Seconds since 1970, NaN where blank. A date that states no zone is in `timezone`, or UTC."""
    filled = ~np.fromiter(map(is_blank, cells), bool, len(cells))
    zones, wall_s = [""] * len(cells), np.full(len(cells), np.nan)
    if date_format and "%z" in date_format.lower():
        zones, wall_s = ["Z"] * len(cells), _read(cells, date_format)
    elif date_format:  # which may spell a zone out, or leave it off
        zones, wall_s = [_zone(_TIME.search(cell)) for cell in cells], _read(cells, date_format)
        if any(zones):
            wall_s = np.fmax(wall_s, _read(list(map(_less_zone, cells)), date_format))
    elif iso := _ISO.fullmatch(next(compress(cells, filled), "")):  # most logs, and much quicker
        spelling = f"%Y-%m-%d{iso[1]}%H:%M:%S" + ".%f" * bool(iso[2]) + "%z" * bool(iso[3])
        zones, wall_s = ["Z" * bool(iso[3])] * len(cells), _read(cells, spelling)
    if not date_format and np.isnan(wall_s[filled]).any():
        days, zones = list[str](), []
        wall_s = np.array([_split(cell, days, zones) for cell in cells]) + _days_s(days, cells)
    if (unread := filled & np.isnan(wall_s)).any():
        cause = f"is not a date in {date_format or 'a usual spelling that fits the other rows'}"
        raise CellError(unread.argmax(), f"{cause}. Write 2024-01-31 13:45, or give --date-format.")
    codes, names = pd.factorize(np.array(zones, object))
    for code in np.unique(codes[filled]):
        rows = np.flatnonzero(filled & (codes == code))
        if not (names[code] or timezone) and len(rows) < filled.sum():
            raise CellError(rows[0], "has no time zone, and others do. Give it with --timezone.")
        wall_s[rows] -= _offset_s(names[code], wall_s[rows], timezone, rows[0])
    return wall_s


def _read(cells: Sequence[str], *spellings: str) -> Floats:
    """NaN where none fits. To pandas, `now` and `today` fit every spelling."""
    texts = ["" if cell in ("now", "today") else cell.strip() for cell in cells]
    stamps = (pd.to_datetime(texts, format=one, utc=True, errors="coerce") for one in spellings)
    since = [(read - pd.Timestamp("1970-01-01", tz="UTC")).total_seconds() for read in stamps]
    return np.array(np.fmax.reduce(since), float)


def _zone(time: re.Match[str] | None) -> str:
    return intern(time["offset"] or time["name"] or "") if time else ""


def _less_zone(cell: str) -> str:
    return _TIME.sub(lambda time: time[0].removesuffix(time["zone"] or ""), cell, count=1)


def _split(cell: str, days: list[str], zones: list[str]) -> float:
    """The time of day. The rest goes to `days` and `zones`, where each text is read only once."""
    time = _TIME.search(cell)
    days.append(intern(f"{cell[: time.start()]} {cell[time.end() :]}" if time else cell))
    zones.append(_zone(time))
    hour, minute, second, half = time.groups("")[:4] if time else ("0", "", "", "")
    hours = int(hour) % 12 + 12 * (half in "Pp" or int(hour) > 12) if half else int(hour)
    return 3600 * hours + 60 * int(minute or 0) + float(second.replace(",", ".") or 0)


def _days_s(days: list[str], cells: Sequence[str]) -> Floats:
    """Midnight of each, in the one order of day, month and year that fits them all."""
    codes, distinct = pd.factorize(np.array(days, object))
    words = [" ".join(_WORD.findall(_FILLER.sub("", day).strip())) for day in distinct]
    orders = ("%d %m %y", "%m %d %y", "%y %m %d")
    found = {o: _read(words, *_PLAIN_DAYS, o, o.replace("y", "Y"))[codes] for o in orders}
    known = {order: days_s[~np.isnan(days_s)] for order, days_s in found.items()}
    best, *rivals = (o for o in found if len(known[o]) == max(map(len, known.values())))
    for rival in rivals:
        differs = np.abs(found[rival] - found[best]) > 0
        # Short years seldom come first. It is suspected only if the log is then more compact.
        if differs.any() and (rival[1] != "y" or np.ptp(known[rival]) < np.ptp(known[best])):
            row, which = int(differs.argmax()), "year" if rival[1] == "y" else "month"
            give = " or ".join(f"--date-format '{_spelling(cells[row], o)}'" for o in (best, rival))
            raise CellError(row, f"could be day first or {which} first. Give {give}.")
    return found[best]


def _spelling(cell: str, order: str) -> str:
    cell, has_half = re.subn(r"(?i)[ap]m\b", "%p", _less_zone(cell))
    order = order.replace("y", "Y") if re.search(r"\D\d{4}\b", cell[:11]) else order
    codes = iter([*order.split(), "%I" if has_half else "%H", "%M", "%S"])
    return re.sub(r"\d+", lambda _: next(codes, "%f"), cell)


def _offset_s(zone: str, wall_s: Floats, timezone: str | None, row: int) -> Floats | float:
    """How far these times, which all state this `zone` or none, are ahead of UTC."""
    if stated := re.fullmatch(r"([+-])(\d\d??):?(\d\d)?", zone):
        return int(stated[1] + "1") * (3600 * int(stated[2]) + 60 * int(stated[3] or 0))
    if zone in ("Z", "z", "UTC", "GMT") or not (zone or timezone):
        return 0
    if "/" in zone and zone in available_timezones():
        zone, timezone = "", zone
    if not timezone:
        raise CellError(row, "names a zone that several places may share. Give it with --timezone.")
    place, local = ZoneInfo(timezone), pd.to_datetime(wall_s.clip(0, 4e9).astype(int), unit="s")
    seasons = (datetime(y, month, 1, tzinfo=place) for y in set(local.year) for month in (1, 7))
    named = {day.tzname() or "": day.utcoffset() for day in seasons}
    if (offset := named.get(re.sub("^ME(S?)Z", r"CE\1T", zone))) is not None:
        return offset.total_seconds()
    if zone and all(map(str.isalpha, named)):  # many places have only numbers for names
        raise CellError(row, f"is not in {timezone} ({', '.join(named)}). Correct --timezone.")
    placed = local.tz_localize(place, ambiguous=True, nonexistent="shift_forward")  # the first time
    return np.array((local - placed.tz_convert(None)).total_seconds(), float)
