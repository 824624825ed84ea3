"""What all charts share. A chart is Plotly's JSON: its Python classes would only add seconds."""

import html
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from elastic.report.terminal import printable

Chart: TypeAlias = dict[str, Any]
Series: TypeAlias = dict[str, Any]

# Okabe and Ito's, which most colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7a6fd0", "#8c6d31")
GREY, INK = "#7d8794", "#1c2430"
LEGEND = {"orientation": "h", "y": 1.02, "yanchor": "bottom", "traceorder": "normal"}
_LONGEST_LABEL = 60
_TIME_TICKS = {
    0.001: "1 ms",
    0.01: "10 ms",
    0.1: "0.1 s",
    1: "1 s",
    10: "10 s",
    60: "1 min",
    600: "10 min",
    3600: "1 h",
    21_600: "6 h",
    86_400: "1 day",
    604_800: "1 week",
    2_592_000: "30 days",
    31_536_000: "1 year",
}


def chart(series: Iterable[Series], x: dict[str, Any], y: dict[str, Any], **layout: Any) -> Chart:
    return {
        "data": list(series),
        "layout": {
            "xaxis": x,
            "yaxis": y,
            "height": 380,
            "margin": {"l": 70, "r": 20, "t": 40, "b": 50},
            "font": {"family": "system-ui, sans-serif", "size": 13, "color": INK},
            "showlegend": True,
            "legend": LEGEND,
            "hovermode": "closest",
            "hoverlabel": {"namelength": -1},
            **layout,
        },
    }


def axis(title: str, **more: Any) -> dict[str, Any]:
    style = {"gridcolor": "#e9ecf0", "zerolinecolor": "#b9c0c9", "automargin": True}
    return {
        "title": {"text": label(title, 200), "standoff": 12, "font": {"size": 14}},
        "exponentformat": "none",
        **style,
        **more,
    }


def from_zero(title: str, **more: Any) -> dict[str, Any]:
    return axis(title, rangemode="tozero", **more)


def log_axis(title: str, values: ArrayLike, base: int = 10) -> dict[str, Any]:
    """With ticks that are written out in full, and about ten of them at most."""
    low, high = (math.log(max(float(end(values)), 1e-12), base) for end in (np.min, np.max))
    steps = (1,) if base == 2 or high - low > 3 else (1, 2, 5) if high - low > 0.7 else range(1, 10)
    powers = range(math.floor(low), math.ceil(high) + 1, 1 + int(high - low) // 14)
    ticks = [step * float(base) ** power for power in powers for step in steps]
    texts = [f"{tick:,.0f}" if tick >= 1 else f"{tick:g}" for tick in ticks]
    return axis(title, type="log", tickvals=ticks, ticktext=texts)


def duration_axis(title: str) -> dict[str, Any]:
    return axis(title, type="log", tickvals=list(_TIME_TICKS), ticktext=list(_TIME_TICKS.values()))


def time_unit(longest_s: float) -> tuple[str, float]:
    """The unit in which times up to this one read best, and its seconds."""
    for name, unit_s, from_s in (
        ("days", 86_400, 3e5),
        ("hours", 3600, 7200),
        ("minutes", 60, 300),
    ):
        if longest_s >= from_s:
            return name, unit_s
    return "seconds", 1


@dataclass(frozen=True)
class TimeAxis:
    """For times since a start. They are shown as dates, if that start is known."""

    span_s: float
    epoch_s: float | None = None
    """The start, in seconds since 1970."""
    since: str = "the first submission"

    def x(self, times_s: ArrayLike) -> NDArray[Any]:
        """For `line`, `band`, `rule` and `numbers`."""
        if self.epoch_s is None:
            return np.asarray(np.divide(times_s, time_unit(self.span_s)[1]))
        # As text, since Plotly would move a number into the reader's own time zone.
        times_ms = np.round(1e3 * (np.asarray(times_s, float) + self.epoch_s))
        unit = "s" if self.span_s > 600 else "ms"
        return np.asarray(times_ms.astype("datetime64[ms]").astype(f"datetime64[{unit}]"), str)

    @property
    def axis(self) -> dict[str, Any]:
        ends = numbers(self.x([0, self.span_s or 1]))
        if self.epoch_s is None:
            return axis(f"{time_unit(self.span_s)[0]} since {self.since}", range=ends)
        return axis("date and time, UTC", type="date", range=ends)

    @property
    def hover(self) -> str:
        """The time, as a part of a `hovertemplate`."""
        if self.epoch_s is None:
            return f"at %{{x:,.2f}} {time_unit(self.span_s)[0]}"
        return f"%{{x|%Y-%m-%d %H:%M{':%S' * (self.span_s < 7200)}}} UTC"

    def words(self, time_s: float) -> str:
        """A time as its hover gives it, with no preposition."""
        if self.epoch_s is None:
            unit, unit_s = time_unit(self.span_s)
            return f"{time_s / unit_s:,.2f} {unit}"
        return f"{self.x([time_s])[0][: 19 if self.span_s < 7200 else 16].replace('T', ' ')} UTC"

    def chart(self, series: Iterable[Series], y: dict[str, Any], **layout: Any) -> Chart:
        """The charts of equal axes zoom together, and in time alone."""
        margin = {"l": 70, "r": 20, "t": 40, "b": 60}
        more = {"meta": label(repr(self), 200), "margin": margin, **layout}
        return chart(series, self.axis, y | {"fixedrange": True}, **more)


def line(name: str, x: ArrayLike, y: ArrayLike, colour: str, **more: Any) -> Series:
    style = {"color": colour, "width": 2, **more.pop("line", {})}
    marker = {"color": colour, "size": 8, **more.pop("marker", {})}
    series = {"type": "scatter", "mode": "lines", "name": label(name), "line": style}
    return series | {"x": numbers(x), "y": numbers(y), "marker": marker, **more}


def band(x: ArrayLike, low: ArrayLike, high: ArrayLike, colour: str, **more: Any) -> Series:
    around_x, around_y = np.r_[x, np.flip(x)], np.r_[low, np.flip(high)]
    more = {"fill": "toself", "fillcolor": faded(colour), "hoverinfo": "skip", **more}
    return line("", around_x, around_y, colour, line={"width": 0}, showlegend=False, **more)


def error_bars(values: ArrayLike, low: ArrayLike, high: ArrayLike) -> dict[str, Any]:
    above, below = np.subtract(high, values), np.subtract(values, low)
    return {"array": numbers(above), "arrayminus": numbers(below), "thickness": 1.2, "width": 3}


def rule(name: str, across: ArrayLike, level: float) -> Series:
    """A level to hold the other series against."""
    dashed = line(name, across, [level, level], INK, line={"dash": "dash", "width": 1.2})
    return dashed | {"hoverinfo": "name"}


def hover(*lines: str) -> dict[str, str]:
    """For a series: its name above these lines, where a phone has room for it."""
    return {"hovertemplate": "<br>".join(["%{fullData.name}", *lines]) + "<extra></extra>"}


def colour_of(place: int) -> str:
    return COLOURS[place % len(COLOURS)]


def faded(colour: str, opacity: float = 0.16) -> str:
    return "rgba({},{},{},{})".format(*bytes.fromhex(colour[1:]), opacity)


def label(text: str, longest: int = _LONGEST_LABEL) -> str:
    """Plotly reads tags and entities in its text, so a user's own are escaped."""
    shortened = text if len(text) <= longest else text[: longest - 1] + "…"
    return html.escape(printable(shortened), quote=False).replace("%{", "%&#123;")


def numbers(values: ArrayLike) -> list[Any]:
    """Six digits, which keeps a page small. What is not finite becomes a gap, and dates stay."""
    if (array := np.asarray(values)).dtype.kind == "U":
        return list(array.tolist())
    rounded = (float(f"{value:.6g}") for value in np.asarray(values, float).tolist())
    return [(int(v) if v.is_integer() else v) if math.isfinite(v) else None for v in rounded]
