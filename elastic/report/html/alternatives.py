"""The pages of several profiles: their speeds side by side, and advice between them."""

from elastic.common.files import StrPath
from elastic.common.formatting import figure, format_duration
from elastic.common.money import sign_of
from elastic.fit import AdviceBetween, SideBySide
from elastic.profiles.measurements import device_count
from elastic.report import advice as wording
from elastic.report.advice import cost_in_words, with_interval
from elastic.report.html import charts
from elastic.report.html.charts import INK, axis_from_zero, chart, log_axis
from elastic.report.html.page import Page, Section, write_page
from elastic.report.html.scaling import estimate_series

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
        series.append(estimate_series(profile.name, index, x, y, own, hovers))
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
            f"cost: {charts.label(cost_in_words(c.cost, advice.currency))}<br>basis: {c.basis}"
            for c in choices
        ]
        times, costs = [c.time_s.value / unit_s for c in choices], [c.cost for c in choices]
        dots = estimate_series(advice.profile, index, times, costs, choices, hovers)
        series.append(dots | charts.count_labels([c.gpus for c in choices]))
        all_times += times
    ring = charts.ring("recommended", best.time_s.value / unit_s, best.cost.value, INK, size=20)
    series.append(ring | {"hoverinfo": "skip"})
    x_axis = log_axis(f"time, {unit} (logarithmic)", all_times)
    plot = chart(series, x_axis, axis_from_zero(f"cost, {sign_of(found.best.currency)}"))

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
