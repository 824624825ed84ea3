"""The page of `elastic estimate`: cost against time, and where the memory and the time go."""

from collections.abc import Iterator

from elastic.common.diagnostics import ASSUMPTION
from elastic.common.files import StrPath
from elastic.common.formatting import format_duration
from elastic.common.money import sign_of
from elastic.estimate import Layout, TrainingEstimate
from elastic.report import estimate as wording
from elastic.report.advice import cost_in_words, with_interval
from elastic.report.html import charts
from elastic.report.html.charts import INK, Chart, axis, axis_from_zero, chart, log_axis
from elastic.report.html.page import Page, Section, write_page

_BARS_SHOWN = 8
_MOST_COST_FACTOR = 1.6  # of a type's least cost. Dearer runs would flatten the chart


def write_estimate_report(
    found: TrainingEstimate, path: StrPath, *, command: str | None = None
) -> None:
    """Write a page of an estimate's cost against time, its memory's parts and its settings.

    Args:
        found: The result of `elastic.estimate.estimate`.
        path: The HTML file to write.
        command: The command line to show on the page.
    """
    title, answer = f"Estimate: {found.job.model.name}", wording.estimate_answer(found)
    page = Page(title, answer, wording.CAPTION, list(_sections(found)), found.select(ASSUMPTION))
    write_page(page, path, command)


def _sections(found: TrainingEstimate) -> Iterator[Section]:
    if found.layouts:
        caption = "Each label is a count of GPUs. Left is sooner, and lower is cheaper."
        grid = wording.layouts_grid(found, found.best_by_count)
        yield Section("Cost against time", caption, [_cost_chart(found)], [grid])
    shown = [
        *wording.layouts_to_show(found)[:_BARS_SHOWN],
        *(one.smallest for one in found.misfits),
    ]
    notes = [wording.memory_in_words(one) for one in found.layouts[:1]]
    notes += map(wording.misfit_in_words, found.misfits)
    caption = "What the fullest GPU holds at its peak. A mark shows how much it can hold."
    yield Section("Where the memory goes", caption, [_memory_chart(shown)], notes=notes)
    if found.layouts:
        yield Section("Where the time goes", wording.step_in_words(found.layouts[0]))
    for title, lines in wording.snippets(found):
        yield Section(title.removesuffix(":"), code=lines)


def _cost_chart(found: TrainingEstimate) -> Chart:
    best, shown, series = found.layouts[0], [], []
    unit, unit_s = charts.time_unit(best.time_s.value)
    for index, name in enumerate(found.prices):
        if not (own := [one for one in found.best_by_count if one.gpu.name == name]):
            continue
        most_cost = max(_MOST_COST_FACTOR * min(one.cost.value for one in own), best.cost.value)
        own = [one for one in own if one.cost.value <= most_cost]
        shown += own
        times, costs = [one.time_s.value / unit_s for one in own], [one.cost.value for one in own]
        colour = charts.colour_of(index)
        ends = [one.cost.low for one in own], [one.cost.high for one in own]
        hovers = [
            f"{one.config.gpus:,} GPUs: {wording.layout_in_words(one)}<br>"
            f"time: {with_interval(one.time_s, format_duration)}<br>"
            f"cost: {charts.label(cost_in_words(one.cost, found.currency))}"
            for one in own
        ]
        dots = charts.line(name, times, costs, colour, hovertext=hovers, hoverinfo="text+name")
        dots["error_y"] = charts.error_bars(costs, *ends, color=charts.faded(colour, 0.4))
        series.append(dots | charts.count_labels([one.config.gpus for one in own]))
    name = "recommended" if found.meets_goal else "nearest"
    ring = charts.ring(name, best.time_s.value / unit_s, best.cost.value, INK, size=20)
    series.append(ring | {"hoverinfo": "skip"})

    times = [one.time_s.value / unit_s for one in shown]
    if deadline_s := found.goal.deadline_s:
        times.append(deadline_s / unit_s)
        top = max(one.cost.high for one in shown)
        upright = charts.line(
            "deadline", [times[-1]] * 2, [0, top], INK, line={"dash": "dot", "width": 1.2}
        )
        series.append(upright | {"hoverinfo": "name"})
    if budget := found.goal.budget:
        series.append(charts.rule("budget", [min(times), max(times)], budget))
    return chart(
        series,
        log_axis(f"time, {unit} (logarithmic)", times),
        axis_from_zero(f"cost, {sign_of(found.currency)}"),
    )


def _memory_chart(layouts: list[Layout]) -> Chart:
    labels = [
        f"{one.config.gpus:,} {charts.label(one.gpu.name)}, batch {one.config.local_batch:,}<br>"
        + wording.layout_in_words(one).replace(", ", ",<br>", 1)
        for one in layouts
    ]
    series = []
    for index, field in enumerate(layouts[0].memory_parts._fields):
        gigabytes = [getattr(one.memory_parts, field) / 1e9 for one in layouts]
        bars = charts.bars(gigabytes, labels, charts.colour_of(index), orientation="h")
        series.append(bars | {"name": wording.part_name(field)} | charts.hover("%{x:,.1f} GB"))
    marker = {"symbol": "line-ns-open", "size": 30, "line": {"width": 2}}
    usable = [one.usable_bytes / 1e9 for one in layouts]
    limit = charts.line("usable", usable, labels, INK, mode="markers", marker=marker)
    series.append(limit | charts.hover("%{x:,.1f} GB"))
    y = axis("", autorange="reversed", type="category", tickfont={"size": 11})
    return chart(series, axis_from_zero("GB"), y, barmode="stack", height=150 + 52 * len(layouts))
