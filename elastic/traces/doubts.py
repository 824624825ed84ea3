"""Signs that a log's times do not mean what they seem to: a wrong unit, or lost digits."""

import re
from shlex import quote

import numpy as np

from elastic.tables import Floats, Table

LONGEST_LIKELY_S = 20 * 365 * 86_400
UNIX_TIMES = (631_152_000, 4_102_444_800)  # 1990 to 2099, as are the next two
SPREADSHEET_DAYS = (32_874, 73_050)
_COMPACT_DATES = (1990_01_01, 2099_12_31)
_FLEETING_S, _LASTING_S = 200, 60 * 86_400
_SHORTENED = re.compile(r"\s*\d[.,](\d{2,6}(?=[eE])|\d(?=E))[eE]\+(\d\d?)\s*")
_GAP_HEADING = re.compile(r"interval|gap|inter.?arrival|delta|since|\biat\b", re.I)


def looks_like_gaps(heading: str) -> bool:
    return bool(_GAP_HEADING.search(heading))


def lost_digits(table: Table, column: str, unit_s: float | None) -> list[str]:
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
    return [str(error)]


def _last_digit(cell: str) -> float:
    """What it is worth, in a number that is long enough to have been shortened."""
    number = _SHORTENED.fullmatch(cell)
    return 10.0 ** (int(number[2]) - len(number[1])) if number and int(number[2]) >= 7 else 0.0


def of_arrivals(label: str, submit_s: Floats, duration_s: Floats, is_dated: bool) -> list[str]:
    """For submit times that are numbers. `is_dated`: the format has no clock but the calendar."""
    first, last = submit_s.min(), submit_s.max()
    doubt = f"{label} is read as seconds, but"
    if looks_like_gaps(label) and (np.diff(submit_s) <= 0).any():
        return [f"{label} is read as submit times. If it is gaps, give --gaps {quote(label)}."]
    is_date = (submit_s % 100 <= 31) & (submit_s % 10_000 <= 1231)
    if _COMPACT_DATES[0] <= first <= last <= _COMPACT_DATES[1] and is_date.all():
        return [f"{doubt} it looks like day numbers. If so, give --date-format %Y%m%d."]
    is_cramped = (
        first < last and (submit_s % 1 > 0).any() and not (duration_s <= last - first).all()
    )
    if SPREADSHEET_DAYS[0] <= first <= last <= SPREADSHEET_DAYS[1] and (is_dated or is_cramped):
        return [
            f"{doubt} it looks like a spreadsheet's day numbers. "
            "If so, give --time-unit submit_time=d."
        ]
    return of_span(label, submit_s, "Check its unit (--time-unit).")


def of_span(label: str, submit_s: Floats, fix: str) -> list[str]:
    if (span_s := np.ptp(submit_s)) > LONGEST_LIKELY_S:
        return [f"As it is read, {label} spans {span_s / 365 / 86_400:,.0f} years. {fix}"]
    return []


def of_lengths(label: str | None, submit_s: Floats, duration_s: Floats) -> list[str]:
    known_s = duration_s[duration_s > 0]
    if not known_s.size:
        return []
    doubt, fix = f"{label} is read as seconds, but then", "If it is not, give --time-unit duration="
    if known_s.max() < min(_FLEETING_S, np.ptp(submit_s) / 1000):
        return [f"{doubt} no job lasts over {known_s.max():g} s. {fix}min, h or d."]
    if np.median(known_s) > _LASTING_S:
        return [f"{doubt} most jobs last for months. {fix}ms or us."]
    return []
