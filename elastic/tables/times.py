"""Dates and lengths of time in their usual spellings. What could mean two things is refused."""

import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from elastic.tables.arrays import Floats
from elastic.tables.cells import CellError, is_blank

UNIT_S = {
    name: unit_s
    for unit_s, names in {
        1e-9: "ns nanoseconds",
        1e-6: "us µs μs microseconds",
        1e-3: "ms millis milliseconds",
        1.0: "s sec secs second seconds",
        60.0: "min m mins minute minutes",
        3600.0: "h hr hrs hour hours",
        86_400.0: "d day days",
    }.items()
    for name in names.split()
}
_ZONE = re.compile(r":\d\d(\.\d+)?\s*(Z|UTC|GMT|[+-]\d\d(:?\d\d)?)$")
_ZONE_NAME = re.compile(r" (?!GMT)[A-Z]{1,3}[SDE]T$")
# Slurm's `1-02:03:04`, Python's `1 day, 2:03:04`, and either without its days.
_CLOCK = re.compile(r"(?:(\d+)(?:-| days?,? ))?(\d+):([0-5]\d)(?::([0-5]\d))?([.,]\d+)?")
_AMOUNT = re.compile(r"(\d*\.?\d+(?:e[+-]?\d+)?) *([^\W\d]+) *")


def spelled_s(text: str) -> float | None:
    """The seconds in `90m` or `1h 2m 3.5s`, or None if the text is not of that kind."""
    text, total_s, at = text.strip().lower(), 0.0, 0
    while (part := _AMOUNT.match(text, at)) and part[2] in UNIT_S:
        total_s, at = total_s + float(part[1]) * UNIT_S[part[2]], part.end()
    return total_s if 0 < at == len(text) else None


def parse_durations_s(
    cells: Sequence[str],
    unit_s: float | None,
    parse_numbers: Callable[[Sequence[str]], Floats],
) -> Floats:
    with suppress(CellError):
        return scaled(parse_numbers(cells), unit_s)
    spelled = np.array([_duration_s(row, cell, unit_s) for row, cell in enumerate(cells)], float)
    bare = [cell if np.isnan(time_s) else "" for cell, time_s in zip(cells, spelled, strict=True)]
    return np.where(np.isnan(spelled), scaled(parse_numbers(bare), unit_s), spelled)


def scaled(values: Floats, unit_s: float | None) -> Floats:
    """In seconds. A thousandth is not exact in binary, so small units divide."""
    with np.errstate(over="ignore"):
        return values / round(1 / unit_s) if unit_s and unit_s < 1 else values * (unit_s or 1)


def _duration_s(row: int, cell: str, unit_s: float | None) -> float | None:
    if not (clock := _CLOCK.fullmatch(cell.strip())):
        return spelled_s(cell)
    days, first, second, third, fraction = clock.groups("")
    rest_s = 86_400 * float(days or 0) + float(fraction.replace(",", ".") or 0)
    if third:
        return rest_s + 3600 * float(first) + 60 * float(second) + float(third)
    unit_s = 1.0 if fraction else 60.0 if days else unit_s
    if unit_s not in (1, 60):
        raise CellError(
            row, "could be hours and minutes, or minutes and seconds. Write it as 1:30:00."
        )
    return rest_s + (60 * float(first) + float(second)) * (unit_s or 1)


def parse_timestamps(cells: Sequence[str], date_format: str | None, timezone: str | None) -> Floats:
    """Seconds since 1970, NaN where blank. All cells must share one spelling."""
    import pandas as pd  # slow to import, and most tables have no dates

    filled = ~np.fromiter(map(is_blank, cells), bool, len(cells))
    if not filled.any():
        return np.full(len(cells), np.nan)
    if timezone:
        cells = [_ZONE_NAME.sub("", cell) for cell in cells]
    elif _ZONE_NAME.search(cells[first := int(filled.argmax())]):
        raise CellError(
            first, "ends in a zone's short name, which several share. Give it with --timezone."
        )
    epoch = pd.Timestamp(0, tz="UTC")

    def read(spelling: str) -> Floats:
        stamps = pd.to_datetime(list(cells), format=spelling, utc=True, errors="coerce")
        return np.array((stamps - epoch).total_seconds(), dtype=float)

    spellings = [date_format] if date_format else _spellings(cells[int(filled.argmax())])
    readings = sorted(map(read, spellings), key=lambda seconds: np.isnan(seconds).sum())
    best, other = readings[0], readings[-1]
    if (unread := filled & np.isnan(best)).any():
        raise CellError(
            int(unread.argmax()),
            f"is not a date in {date_format or 'the spelling of the first one'}. "
            "Write every date as 2024-01-31 13:45:00, or give their spelling with --date-format.",
        )
    if not np.isnan(other[filled]).any() and (differs := filled & (best != other)).any():
        options = " or ".join(f"--date-format '{spelling}'" for spelling in spellings)
        raise CellError(
            int(differs.argmax()), f"could be day first or month first. Give {options}."
        )

    bare = filled & np.array([not _ZONE.search(cell) for cell in cells])
    if timezone:
        # Of an hour that the clocks repeat, take the first.
        local = pd.to_datetime(best[bare], unit="s").tz_localize(
            timezone, ambiguous=np.ones(bare.sum(), bool), nonexistent="shift_forward"
        )
        best[bare] = (local - epoch).total_seconds()
    elif bare.any() and (filled & ~bare).any():
        raise CellError(
            int(bare.argmax()), "has no time zone, and other rows do. Give it with --timezone."
        )
    return best


def _spellings(date: str) -> list[str]:
    """Every format that this date could be in."""
    from pandas.tseries.api import guess_datetime_format

    if re.match(r"\d{4}\D", date):
        return ["ISO8601"]
    with warnings.catch_warnings(action="ignore"):
        guesses = {guess_datetime_format(date, dayfirst=dayfirst) for dayfirst in (False, True)}
    return sorted(filter(None, guesses)) or ["ISO8601"]
