"""Formatting figures with their units. None, for what was not measured, gives an empty string."""

from elastic.common.phrases import long_time as long_time


def figure(value: float | None) -> str:
    """A number to three significant digits, or rounded to a whole one from 100 up."""
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def short_time(time_s: float | None) -> str:
    """A brief duration, such as a step time, in seconds or milliseconds."""
    if time_s is None:
        return ""
    return f"{figure(time_s)} s" if time_s >= 0.9995 else f"{1e3 * time_s:.3g} ms"


def percent(share: float | None, digits: int = 1) -> str:
    """A share as a percentage, with so many `digits` after the point."""
    return "" if share is None else f"{share:.{digits}%}"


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
