"""The page of `elastic size`."""

from pathlib import Path

import numpy as np

from elastic.common.diagnostics import NOTICE
from elastic.common.files import StrPath
from elastic.common.formatting import counted
from elastic.report import sizing as wording
from elastic.report.html import charts
from elastic.report.html.charts import COLOURS, GREY, Bar, Chart
from elastic.report.html.page import Page, Section, write_page
from elastic.report.sizing import amount
from elastic.sizing import Allocation, Sizing
from elastic.sizing.diagnostics import without_pool

_CATEGORIES_COMPARED, _CATEGORIES_DRAWN, _NAME_LETTERS = 3, 8, 28
_CATEGORIES_LISTED = 500
_BINS = 60
_TABLE_CAPTION = (
    f"The categories that use most come first. Up to {_CATEGORIES_LISTED} are listed, and up to "
    f"{_CATEGORIES_DRAWN} drawn."
)


def write_sizing_report(sizing: Sizing, path: StrPath, *, command: str | None = None) -> None:
    """Write a page of the recommended sizes, with charts of each category's peaks and waste.

    Args:
        sizing: The result of `elastic.sizing.size`.
        path: The HTML file to write.
        command: The command line to show at the foot of the page.
    """
    sections = [_sizes_section(wording.by_resource(sizing)[0])]
    for allocations in wording.by_resource(sizing):
        pool, *own = allocations
        title, caption = wording.TITLES[pool.resource], _TABLE_CAPTION if own else ""
        caption = " ".join([*wording.about_waste(sizing, allocations), caption])
        grid = wording.allocations_grid(sizing, allocations, _CATEGORIES_LISTED)
        offers = [f"With --ladder, {offer}" for offer in wording.ladder_offers(allocations)]
        notes = [
            *wording.about_kills(allocations[: _CATEGORIES_LISTED + 1]),
            *offers[:_CATEGORIES_DRAWN],
        ]
        sections.append(Section(title, caption, grids=[grid], notes=notes))
        drawn = own if len(own) == 1 else [*own[:_CATEGORIES_DRAWN], pool]
        for one in drawn:
            sections.append(Section(f"{title}: {one.category}", _caption(one), [_chart(one)]))
    title = f"What the tasks of {Path(sizing.source).name or sizing.source} should ask for"
    answer = wording.sizing_answer(sizing)
    basis, notices = wording.basis(sizing), sizing.select(NOTICE)
    write_page(Page(title, answer, basis, sections, sizing.assumptions, notices), path, command)


def _sizes_section(allocations: list[Allocation]) -> Section:
    """Bars of what the largest categories ask for today, and of what they should try first."""
    rows, unit = [], allocations[0].unit
    for one in without_pool(allocations)[:_CATEGORIES_COMPARED]:
        name = one.category[:_NAME_LETTERS]
        if today := one.usual_request:
            rows.append(Bar(f"{name}, today", today, amount(round(today, 2), unit), GREY))
        first = one.first_allocation
        rows.append(Bar(f"{name}, advised", first, amount(first, unit), COLOURS[0]))
    caption = "The categories that use most: the median of their requests, and their first try."
    drawn = charts.bar_chart(rows, charts.axis(unit, tickformat=","))
    return Section(f"{wording.TITLES[allocations[0].resource]} to ask for", caption, [drawn])


def _caption(allocation: Allocation) -> str:
    """What one category should request, and how to read its chart."""
    first, *retries = (amount(size, allocation.unit) for size in allocation.tries)
    caption = f"The first try is {first}."
    if retries:
        caption += f" A task that outgrows it is retried at {', then '.join(retries)}."
    elif allocation.fallbacks:
        fallback = amount(allocation.fallbacks[0], allocation.unit)
        caption += f" Only a task larger than any seen is retried at {fallback}."
    caption += (
        f" The bars are the peaks of {counted(allocation.count, 'task')}. The curve is what each "
        "first try would waste on them, if those that outgrew it went straight to "
        f"{'the last retry' if retries else 'the chosen size'}."
    )
    if len(retries) > 1:
        caption += " The ladder's further tries are why its point is off the curve."
    return caption


def _chart(allocation: Allocation) -> Chart:
    """A histogram of one category's peaks, under the curve of what each first try would waste."""
    peaks, is_assumed = allocation.peaks()
    first, unit = allocation.first_allocation, allocation.unit
    low, high = min(peaks.min(), first), max(peaks.max(), first)
    margin = 0.05 * (high - low) or 0.1 * high
    low, high = max(low - margin, 0), high + margin
    edges = np.linspace(low, high, _BINS + 1)
    series = []
    for name, rows, colour in (
        ("measured peaks", ~is_assumed, charts.faded(GREY, 0.5)),
        ("assumed peaks of killed tasks", is_assumed, charts.faded(COLOURS[1], 0.7)),
    ):
        if rows.any():
            counts, _ = np.histogram(peaks[rows], edges)
            bars = charts.bars((edges[1:] + edges[:-1]) / 2, counts, colour, name=name)
            series.append(bars | charts.hover("tasks: %{y:,}", f"near %{{x:,.4~r}} {unit}"))
    if (waste_pct := allocation.in_sample.recommended.waste_pct) is not None:
        hover = f"a first try of %{{x:,.6~r}} {unit}<br>wastes %{{y:.1f}}%<extra></extra>"
        on_right = {"yaxis": "y2", "hovertemplate": hover}
        series.append(charts.line("waste", *allocation.waste_curve(), COLOURS[0], **on_right))
        name = f"chosen: {amount(first, unit)}"
        point = charts.ring(name, first, waste_pct, COLOURS[5], size=16, line={"width": 3})
        series.append(point | on_right | {"cliponaxis": False})
    x = charts.axis(f"peak, and first allocation ({unit})", range=[low, high], tickformat=",")
    y = charts.axis_from_zero("tasks", showgrid=False)
    y2 = charts.axis("waste", ticksuffix="%", range=[0, 100], tickmode="linear", dtick=20)
    y2 |= {"overlaying": "y", "side": "right"}
    return charts.chart(series, x, y, yaxis2=y2, barmode="stack", bargap=0.05, height=360)
