"""Figures with their units. None, for what was not measured, gives an empty cell."""

from elastic.common.phrases import long_time as long_time


def figure(value: float | None) -> str:
    """Three significant digits, or all of a large number's whole ones."""
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def short_time(time_s: float | None) -> str:
    if time_s is None:
        return ""
    return f"{figure(time_s)} s" if time_s >= 0.9995 else f"{1e3 * time_s:.3g} ms"


def percent(share: float | None, digits: int = 1) -> str:
    return "" if share is None else f"{share:.{digits}%}"


def change(share: float | None) -> str:
    """A difference from a baseline. Only nothing left at all is -100%."""
    if share is None:
        return ""
    if share >= 9:
        return f"{share + 1:,.0f}x"
    return f"{max(share, -0.99) if share > -1 else share:+.0%}".replace("-0%", "+0%").replace(
        "+0%", "0%"
    )


def size(size_bytes: float | None) -> str:
    if size_bytes is None:
        return ""
    for unit, unit_bytes in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size_bytes >= unit_bytes:
            return f"{figure(size_bytes / unit_bytes)} {unit}"
    return f"{size_bytes:.0f} B"
