"""Formatting counts, lists and durations for use in a sentence."""

from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    """A count with its noun in the right number: `1 job`, or `2,000 jobs`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(names: Sequence[str], most: int = 5) -> str:
    """Up to `most` of the names, and then a count of the rest: `a, b, and 3 more`."""
    more = f", and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def exact_time(time_s: float) -> str:
    """A duration that a user gave, in the largest unit that does not round it."""
    for unit, unit_s, step_s, from_s in (
        ("days", 86_400, 86_400, 172_800),
        ("h", 3600, 900, 3600),
        ("min", 60, 60, 120),
    ):
        if time_s >= from_s and time_s % step_s == 0:
            return f"{time_s / unit_s:,.10g} {unit}"
    return f"{time_s:,.10g} s"


def long_time(time_s: float | None) -> str:
    """A duration, rounded in the unit that reads best: `2.5 h`. None gives an empty string."""
    if time_s is None:
        return ""
    for unit, unit_s, from_s in (("days", 86_400, 172_800), ("h", 3600, 3600), ("min", 60, 120)):
        if time_s >= from_s:
            return f"{time_s / unit_s:,.1f} {unit}"
    return f"{time_s:.3g} s"
