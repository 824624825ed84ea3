"""The pages of several profiles side by side."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from elastic.common.files import StrPath
from elastic.fit import AdviceBetween, Estimate, SideBySide
from elastic.fit.choices import SUPPORTED
from elastic.profiles.measurements import device_count
from elastic.report import alternatives as words
from elastic.report.advice import PREDICTED, tips_in_words, with_interval
from elastic.report.html import charts
from elastic.report.html.charts import Series, chart, from_zero, line, log_axis
from elastic.report.html.page import Page, Section, write_page
from elastic.report.units import figure, long_time

_HOLLOW = "A hollow point lies beyond what was measured. Whiskers are 90% intervals."


def write_side_by_side_report(
    found: SideBySide, path: StrPath, *, command: str | None = None
) -> None:
    series = []
    for place, profile in enumerate(found.profiles):
        own = [one for one in found.speeds if one.profile == profile.name]
        hovers = [
            f"{device_count(one.gpus, profile.device)}, local batch {one.local_batch:,}<br>"
            f"{with_interval(one.samples_per_s, figure)} samples/s<br>basis: {one.basis}"
            for one in own
        ]
        x, y = [one.gpus for one in own], [one.samples_per_s for one in own]
        series.append(_points(profile.name, place, x, y, [one.basis for one in own], hovers))
    x_axis = log_axis("GPUs or workers (logarithmic)", [one.gpus for one in found.speeds], base=2)
    y_axis = log_axis("samples/s (logarithmic)", [one.samples_per_s.value for one in found.speeds])
    sections = [
        Section("What each profile is of", grids=[words.facts_grid(found.profiles)]),
        Section("Speed", _HOLLOW, [chart(series, x_axis, y_axis)], [words.speed_grid(found)]),
    ]
    title = " against ".join(one.name for one in found.profiles)
    write_page(Page(title, words.speed_answer(found), words.SPEEDS, sections, []), path, command)


def write_advice_between_report(
    found: AdviceBetween, path: StrPath, *, command: str | None = None
) -> None:
    best, series = words.winning(found), []
    unit, unit_s = charts.time_unit(best.chosen.time_s.value)
    for place, advice in enumerate(found.advice):
        own = advice.choices
        hovers = [
            f"{device_count(c.gpus, advice.device)}, batch {c.batch:,}<br>time: "
            f"{with_interval(c.time_s, long_time)}<br>cost: {with_interval(c.cost, figure)}<br>"
            f"basis: {c.basis}"
            for c in own
        ]
        x, y = [c.time_s.value / unit_s for c in own], [c.cost for c in own]
        series.append(
            _points(advice.profile, place, x, y, [c.basis for c in own], hovers)
            | {"mode": "lines+markers+text", "text": [f"{c.gpus:,} " for c in own]}
            | {"textposition": "top left", "cliponaxis": False}
        )
    ring: dict[str, Any] = {
        "mode": "markers",
        "marker": {"symbol": "circle-open", "size": 20},
        "hoverinfo": "skip",
    }
    spot = [best.chosen.time_s.value / unit_s], [best.chosen.cost.value]
    times = [c.time_s.value / unit_s for one in found.advice for c in one.choices]
    x_axis = log_axis(f"time, {unit} (logarithmic)", times)
    series.append(line("recommended", *spot, charts.INK, **ring))
    sections = [
        Section(
            "Time against cost",
            f"Each label is a count. Left is sooner, and lower is cheaper. {_HOLLOW}",
            [chart(series, x_axis, from_zero("cost"))],
            [words.choices_grid(found)],
        ),
        Section("What each profile is of", grids=[words.facts_grid(found.profiles)]),
        *[Section("To try", notes=tips_in_words(best))] * bool(best.tips),
    ]
    title = "Advice: " + " or ".join(one.profile for one in found.advice)
    page = Page(title, words.advice_answer(found), PREDICTED, sections, words.assumptions_of(found))
    write_page(page, path, command)


def _points(
    name: str,
    place: int,
    x: Sequence[float],
    y: Sequence[Estimate],
    bases: Sequence[str],
    hovers: Sequence[str],
) -> Series:
    ends, colour = (
        np.array([(one.value, one.low, one.high) for one in y]).T,
        charts.colour_of(place),
    )
    dots = {"symbol": ["circle" if basis in SUPPORTED else "circle-open" for basis in bases]}
    return (
        line(name, x, ends[0], colour, mode="lines+markers", marker=dots)
        | {"hovertext": list(hovers), "hoverinfo": "text+name"}
        | {"error_y": charts.error_bars(*ends) | {"color": charts.faded(colour, 0.4)}}
    )
