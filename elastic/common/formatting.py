"""Formatting counts, lists and figures with their units. None, for unknown, gives no text."""

from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    """A count with its noun in the right number: `1 job`, or `2,000 jobs`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(names: Sequence[str], most: int = 5) -> str:
    """Up to `most` of the names, and then a count of the rest: `a, b, and 3 more`."""
    more = f", and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def format_exact_duration(time_s: float) -> str:
    """A duration that a user gave, in the largest unit that does not round it."""
    for unit, unit_s, step_s, from_s in (
        ("days", 86_400, 86_400, 172_800),
        ("h", 3600, 900, 3600),
        ("min", 60, 60, 120),
    ):
        if time_s >= from_s and time_s % step_s == 0:
            return f"{time_s / unit_s:,.10g} {unit}"
    return f"{time_s:,.10g} s"


def format_duration(time_s: float | None) -> str:
    """A duration, rounded in the unit that reads best: `2.5 h`. None gives an empty string."""
    if time_s is None:
        return ""
    for unit, unit_s, from_s in (("days", 86_400, 172_800), ("h", 3600, 3600), ("min", 60, 120)):
        if time_s >= from_s:
            return f"{time_s / unit_s:,.1f} {unit}"
    return f"{time_s:.3g} s"


def figure(value: float | None) -> str:
    """A number to three significant digits, or rounded to a whole one from 100 up."""
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def format_short_duration(time_s: float | None) -> str:
    """A brief duration, such as a step time, in seconds or milliseconds."""
    if time_s is None:
        return ""
    return f"{figure(time_s)} s" if time_s >= 0.9995 else f"{1e3 * time_s:.3g} ms"


def percent(share: float | None, digits: int = 1) -> str:
    """A share as a percentage, with so many `digits` after the point."""
    return "" if share is None else f"{share:.{digits}%}"


def more_or_less(share: float) -> str:
    """A relative change as a comparison, such as `26% less than` or `as much as`."""
    if not round(share, 2):
        return "as much as"
    return f"{abs(share):.0%} {'more' if share > 0 else 'less'} than"


def change(share: float | None) -> str:
    """A relative change with its sign, as `-26%`; or as a factor, from tenfold up."""
    if share is None:
        return ""
    if share >= 9:
        return f"{share + 1:,.0f}x"
    if share > -1:
        share = max(share, -0.99)  # -100% would say that nothing at all is left
    text = f"{share:+.0%}"
    return "0%" if text in ("+0%", "-0%") else text


def size(size_bytes: float | None) -> str:
    """A number of bytes in the largest decimal unit that it fills, as `1.50 GB`."""
    if size_bytes is None:
        return ""
    for unit, unit_bytes in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size_bytes >= unit_bytes:
            return f"{figure(size_bytes / unit_bytes)} {unit}"
    return f"{size_bytes:.0f} B"
