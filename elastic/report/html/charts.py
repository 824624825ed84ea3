"""Axes, series and styles that all charts share.

A chart is a dict of Plotly's JSON, since Plotly's own Python classes would only add seconds. Extra
keyword arguments of these functions are Plotly's attributes, and override the defaults.
"""

import html
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from textwrap import wrap
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from elastic.report.terminal import printable

Chart: TypeAlias = dict[str, Any]
Series: TypeAlias = dict[str, Any]
Axis: TypeAlias = dict[str, Any]

# Okabe and Ito's palette, which most colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7a6fd0", "#8c6d31")
GREY, INK = "#7d8794", "#1c2430"
LEGEND = {"orientation": "h", "y": 1.02, "yanchor": "bottom", "traceorder": "normal"}
_LONGEST_LABEL = 60
_BAR_LETTERS, _LINE_PX = 36, 17  # which leave room for the figure on a phone
_SHOW_SECONDS_BELOW_S = 7200
# Each unit, its seconds, and the span from which it is used.
_TIME_UNITS = (("days", 86_400, 3e5), ("hours", 3600, 7200), ("minutes", 60, 300))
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


def chart(series: Iterable[Series], x: Axis, y: Axis, **layout: Any) -> Chart:
    """A chart of these series on the axes `x` and `y`, with its legend above it."""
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


def axis(title: str, **more: Any) -> Axis:
    """A linear axis with a title, in the pages' style."""
    heading = {"text": label(title, 200), "standoff": 12, "font": {"size": 14}}
    style = {"gridcolor": "#e9ecf0", "zerolinecolor": "#b9c0c9", "automargin": True}
    return {"title": heading, "exponentformat": "none", **style, **more}


def axis_from_zero(title: str, **more: Any) -> Axis:
    """A linear axis whose range includes zero."""
    return axis(title, rangemode="tozero", **more)


def log_axis(title: str, values: ArrayLike, base: int = 10) -> Axis:
    """A logarithmic axis for these values, with up to about ten ticks that are written in full."""
    low = math.log(max(float(np.min(values)), 1e-12), base)
    high = math.log(max(float(np.max(values)), 1e-12), base)
    if base == 2 or high - low > 3:
        multiples = [1]
    elif high - low > 0.7:
        multiples = [1, 2, 5]
    else:
        multiples = list(range(1, 10))
    powers = range(math.floor(low), math.ceil(high) + 1, 1 + int(high - low) // 14)
    ticks = [multiple * float(base) ** power for power in powers for multiple in multiples]
    texts = [f"{tick:,.0f}" if tick >= 1 else f"{tick:g}" for tick in ticks]
    return axis(title, type="log", tickvals=ticks, ticktext=texts)


def duration_axis(title: str) -> Axis:
    """A logarithmic axis for seconds, with ticks such as `10 min` and `1 day`."""
    return axis(title, type="log", tickvals=list(_TIME_TICKS), ticktext=list(_TIME_TICKS.values()))


def time_unit(longest_s: float) -> tuple[str, float]:
    """The name of the unit in which times up to `longest_s` read best, and its seconds."""
    for name, unit_s, from_s in _TIME_UNITS:
        if longest_s >= from_s:
            return name, unit_s
    return "seconds", 1


@dataclass(frozen=True)
class TimeAxis:
    """An x axis for the `span_s` seconds after a start. It shows dates, if the start is known."""

    span_s: float
    epoch_s: float | None = None
    """The start, in seconds since 1970."""
    since: str = "the first submission"
    """What the axis's title calls the start, if its date is not known."""

    def x(self, times_s: ArrayLike) -> NDArray[Any]:
        """Seconds since the start as positions on this axis: numbers in its unit, or dates."""
        if self.epoch_s is None:
            return np.asarray(np.divide(times_s, time_unit(self.span_s)[1]))
        # As text, since Plotly would move a number into the reader's own time zone.
        times_ms = np.round(1e3 * (np.asarray(times_s, float) + self.epoch_s))
        unit = "s" if self.span_s > 600 else "ms"
        return np.asarray(times_ms.astype("datetime64[ms]").astype(f"datetime64[{unit}]"), str)

    @property
    def axis(self) -> Axis:
        """Plotly's layout of this axis, over the whole span."""
        ends = numbers(self.x([0, self.span_s or 1]))
        if self.epoch_s is None:
            return axis(f"{time_unit(self.span_s)[0]} since {self.since}", range=ends)
        return axis("date and time, UTC", type="date", range=ends)

    @property
    def hover(self) -> str:
        """The part of a `hovertemplate` that shows the time under the pointer."""
        if self.epoch_s is None:
            return f"at %{{x:,.2f}} {time_unit(self.span_s)[0]}"
        clock = "%H:%M:%S" if self.span_s < _SHOW_SECONDS_BELOW_S else "%H:%M"
        return f"%{{x|%Y-%m-%d {clock}}} UTC"

    def words(self, time_s: float) -> str:
        """A time for use in a sentence, as `2.50 hours` or `2025-03-01 10:30 UTC`."""
        if self.epoch_s is None:
            unit, unit_s = time_unit(self.span_s)
            return f"{time_s / unit_s:,.2f} {unit}"
        date, _, clock = self.x([time_s])[0].partition("T")
        return f"{date} {clock[:8] if self.span_s < _SHOW_SECONDS_BELOW_S else clock[:5]} UTC"

    def chart(self, series: Iterable[Series], y: Axis, **layout: Any) -> Chart:
        """A chart over this axis. It zooms only in time, together with others on an equal axis."""
        margin = {"l": 70, "r": 20, "t": 40, "b": 60}
        more = {"meta": label(repr(self), 200), "margin": margin, **layout}
        return chart(series, self.axis, y | {"fixedrange": True}, **more)


def line(name: str, x: ArrayLike, y: ArrayLike, colour: str, **more: Any) -> Series:
    """A line through the points, under `name` in the legend."""
    style = {"color": colour, "width": 2, **more.pop("line", {})}
    marker = {"color": colour, "size": 8, **more.pop("marker", {})}
    series = {"type": "scatter", "mode": "lines", "name": label(name), "line": style}
    return series | {"x": numbers(x), "y": numbers(y), "marker": marker, **more}


def band(x: ArrayLike, low: ArrayLike, high: ArrayLike, colour: str, **more: Any) -> Series:
    """A shaded area between `low` and `high`, as for an interval around a line."""
    outline_x, outline_y = np.r_[x, np.flip(x)], np.r_[low, np.flip(high)]
    more = {"fill": "toself", "fillcolor": faded(colour), "hoverinfo": "skip", **more}
    return line("", outline_x, outline_y, colour, line={"width": 0}, showlegend=False, **more)


def ring(name: str, x: float | str, y: float, colour: str, **marker: Any) -> Series:
    """An open circle that marks one point. The keyword arguments are those of its marker."""
    return line(
        name, np.array([x]), [y], colour, mode="markers", marker={"symbol": "circle-open", **marker}
    )


def bars(x: ArrayLike, y: ArrayLike, colour: str, **more: Any) -> Series:
    """Bars of one colour. Either `x` or `y` may be the names of categories."""
    return {"type": "bar", "x": numbers(x), "y": numbers(y), "marker": {"color": colour}, **more}


class Bar(NamedTuple):
    """One row of a `bar_chart`. `low` and `high` are the ends of its whisker, if it has one."""

    name: str
    value: float
    text: str
    colour: str
    low: float | None = None
    high: float | None = None


def bar_chart(rows: Sequence[Bar], x: Axis) -> Chart:
    """Level bars, each under its name and its figure, so that no label meets a whisker."""
    names = [wrap(f"{row.name}:", _BAR_LETTERS, max_lines=3, placeholder="…") for row in rows]
    # In lines of text, from the top. A bar takes about one and a half.
    places, values = np.cumsum([len(lines) + 1.5 for lines in names]), [row.value for row in rows]
    lows = [row.value if row.low is None else row.low for row in rows]
    highs = [row.value if row.high is None else row.high for row in rows]
    texts = [
        f"{'<br>'.join(map(label, lines))} <b>{label(row.text)}</b>"
        for lines, row in zip(names, rows, strict=True)
    ]
    series = bars(values, places, GREY, orientation="h", width=0.9)
    series |= {"marker": {"color": [row.colour for row in rows]}, "hoverinfo": "text"}
    series["hovertext"] = [f"{label(row.name, 200)}: {label(row.text)}" for row in rows]
    if lows != highs:
        series["error_x"] = error_bars(values, lows, highs, color=INK)
    style = {"xref": "paper", "x": 0, "xanchor": "left", "yanchor": "bottom", "showarrow": False}
    style |= {"bgcolor": "#fff", "borderpad": 0, "align": "left"}
    labels = [
        style | {"y": y - 0.5, "text": text} for y, text in zip(places.tolist(), texts, strict=True)
    ]
    y = {"visible": False, "range": [places[-1] + 0.8, 0.7], "fixedrange": True}
    layout = {
        "height": 60 + round(_LINE_PX * places[-1]),
        "margin": {"l": 12, "r": 16, "t": 8, "b": 50},
    }
    return chart(
        [series], x | {"rangemode": "tozero"}, y, annotations=labels, showlegend=False, **layout
    )


def error_bars(values: ArrayLike, low: ArrayLike, high: ArrayLike, **more: Any) -> dict[str, Any]:
    """A series' `error_x` or `error_y`, for bars from `low` to `high` around its `values`."""
    above, below = numbers(np.subtract(high, values)), numbers(np.subtract(values, low))
    return {"array": above, "arrayminus": below, "thickness": 1.2, "width": 3, **more}


def rule(name: str, across: ArrayLike, level: float) -> Series:
    """A dashed reference line at `level`, between the two x positions in `across`."""
    dashed = line(name, across, [level, level], INK, line={"dash": "dash", "width": 1.2})
    return dashed | {"hoverinfo": "name"}


def count_labels(counts: Iterable[int]) -> Series:
    """The attributes that label each point of a series with a count, as of its GPUs."""
    style = {"mode": "lines+markers+text", "textposition": "top left", "cliponaxis": False}
    return style | {"text": [f"{count:,} " for count in counts]}


def hover(*lines: str) -> dict[str, str]:
    """A series' tooltip, with its name above these lines and not beside them, to fit a phone."""
    return {"hovertemplate": "<br>".join(["%{fullData.name}", *lines]) + "<extra></extra>"}


def colour_of(index: int) -> str:
    """The colour for a chart's series of this index. The palette repeats."""
    return COLOURS[index % len(COLOURS)]


def faded(colour: str, opacity: float = 0.16) -> str:
    """A `#rrggbb` colour, made translucent."""
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{opacity})"


def label(text: str, longest: int = _LONGEST_LABEL) -> str:
    """A user's text for a chart: shortened, and escaped, since Plotly reads tags and templates."""
    shortened = text if len(text) <= longest else text[: longest - 1] + "…"
    return html.escape(printable(shortened), quote=False).replace("%{", "%&#123;")


def numbers(values: ArrayLike) -> list[Any]:
    """Values for a chart's JSON. Numbers get six digits, to keep the page small, and text stays."""
    array = np.asarray(values)
    if array.dtype.kind == "U":
        return list(array.tolist())
    return [_rounded(value) for value in array.astype(float).tolist()]


def _rounded(value: float) -> float | None:
    if not math.isfinite(value):
        return None  # Plotly leaves a gap
    value = float(f"{value:.6g}")
    return int(value) if value.is_integer() else value
