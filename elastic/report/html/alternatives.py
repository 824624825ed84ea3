"""The pages of several profiles: their speeds side by side, and advice between them."""

from collections.abc import Sequence

import numpy as np

from elastic.common.files import StrPath
from elastic.common.formatting import figure, format_duration
from elastic.fit import AdviceBetween, Choice, Estimate, SideBySide
from elastic.fit.alternatives import Speed
from elastic.fit.choices import SUPPORTED_BASES
from elastic.profiles.measurements import device_count
from elastic.report import advice as wording
from elastic.report.advice import with_interval
from elastic.report.html import charts
from elastic.report.html.charts import Series, axis_from_zero, chart, line, log_axis
from elastic.report.html.page import Page, Section, write_page

_KEY = "A hollow point lies beyond what was measured. Whiskers are 90% intervals."


def write_side_by_side_report(
    found: SideBySide, path: StrPath, *, command: str | None = None
) -> None:
    """Write a page that sets several profiles' speeds side by side.

    Args:
        found: The result of `elastic.fit.side_by_side`.
        path: The HTML file to write.
        command: The command line to show on the page.
    """
    series = []
    for index, profile in enumerate(found.profiles):
        own = [one for one in found.speeds if one.profile == profile.name]
        hovers = [
            f"{device_count(one.gpus, profile.device)}, local batch {one.local_batch:,}<br>"
            f"{with_interval(one.samples_per_s, figure)} samples/s<br>basis: {one.basis}"
            for one in own
        ]
        x, y = [one.gpus for one in own], [one.samples_per_s for one in own]
        series.append(_estimate_series(profile.name, index, x, y, own, hovers))
    x_axis = log_axis("GPUs or workers (logarithmic)", [one.gpus for one in found.speeds], base=2)
    y_axis = log_axis("samples/s (logarithmic)", [one.samples_per_s.value for one in found.speeds])
    sections = [
        Section("What each profile is of", grids=[wording.facts_grid(found.profiles)]),
        Section("Speed", _KEY, [chart(series, x_axis, y_axis)], [wording.speed_grid(found)]),
    ]
    title = " against ".join(one.name for one in found.profiles)
    page = Page(title, wording.side_by_side_answer(found), wording.SPEEDS_CAPTION, sections, [])
    write_page(page, path, command)


def write_advice_between_report(
    found: AdviceBetween, path: StrPath, *, command: str | None = None
) -> None:
    """Write a page of each profile's time against its cost, with the recommendation.

    Args:
        found: The result of `elastic.fit.advise_between`.
        path: The HTML file to write.
        command: The command line to show on the page.
    """
    best = found.best.chosen
    unit, unit_s = charts.time_unit(best.time_s.value)
    series, all_times = [], []
    for index, advice in enumerate(found.advice):
        choices = advice.choices
        hovers = [
            f"{device_count(c.gpus, advice.device)}, batch {c.batch:,}<br>time: "
            f"{with_interval(c.time_s, format_duration)}<br>"
            f"cost: {with_interval(c.cost, figure)}<br>basis: {c.basis}"
            for c in choices
        ]
        times, costs = [c.time_s.value / unit_s for c in choices], [c.cost for c in choices]
        dots = _estimate_series(advice.profile, index, times, costs, choices, hovers)
        dots.update(mode="lines+markers+text", text=[f"{c.gpus:,} " for c in choices])
        dots.update(textposition="top left", cliponaxis=False)
        series.append(dots)
        all_times += times
    ring = line("recommended", [best.time_s.value / unit_s], [best.cost.value], charts.INK)
    ring.update(mode="markers", hoverinfo="skip")
    ring["marker"].update(symbol="circle-open", size=20)
    x_axis = log_axis(f"time, {unit} (logarithmic)", all_times)
    plot = chart([*series, ring], x_axis, axis_from_zero("cost"))

    caption = f"Each label is a count. Left is sooner, and lower is cheaper. {_KEY}"
    sections = [
        Section("Time against cost", caption, [plot], [wording.choices_grid(found)]),
        Section("What each profile is of", grids=[wording.facts_grid(found.profiles)]),
    ]
    if found.best.tips:
        sections.append(Section("To try", notes=wording.tips_in_words(found.best)))
    title = "Advice: " + " or ".join(one.profile for one in found.advice)
    answer, assumptions = wording.advice_between_answer(found), wording.merged_assumptions(found)
    write_page(Page(title, answer, wording.ADVICE_CAPTION, sections, assumptions), path, command)


def _estimate_series(
    name: str,
    index: int,
    x: Sequence[float],
    y: Sequence[Estimate],
    runs: Sequence[Speed | Choice],
    hovers: list[str],
) -> Series:
    """One profile's line, with whiskers, and hollow points where the basis is not supported."""
    value, low, high = np.array([(one.value, one.low, one.high) for one in y]).T
    colour = charts.colour_of(index)
    marker = {"symbol": ["circle" if r.basis in SUPPORTED_BASES else "circle-open" for r in runs]}
    series = line(name, x, value, colour, mode="lines+markers", marker=marker)
    whiskers = charts.error_bars(value, low, high) | {"color": charts.faded(colour, 0.4)}
    return series | {"hovertext": hovers, "hoverinfo": "text+name", "error_y": whiskers}
