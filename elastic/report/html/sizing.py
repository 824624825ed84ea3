"""The page of `elastic size`."""

from pathlib import Path

import numpy as np

from elastic.common.diagnostics import NOTICE, WARNING
from elastic.common.files import StrPath
from elastic.common.phrases import counted
from elastic.report.cautions import cautions
from elastic.report.html import charts
from elastic.report.html.charts import COLOURS, GREY, Chart, Series, chart, from_zero, line
from elastic.report.html.page import Page, Section, write_page
from elastic.report.sizing import (
    TITLES,
    allocations_grid,
    amount,
    basis,
    by_resource,
    ladder_offers,
    retries_of,
    verdict,
)
from elastic.sizing import Allocation, Sizing

_CATEGORIES_DRAWN = 8
_CATEGORIES_LISTED = 500
_BINS = 60


def write_sizing_report(sizing: Sizing, path: StrPath, *, command: str | None = None) -> None:
    answer, sections = [], []
    for allocations in by_resource(sizing):
        pool, *own = allocations
        title = TITLES[pool.resource]
        answer.append(" ".join(verdict(sizing, allocations)))
        offers = [f"With --ladder, {offer}" for offer in ladder_offers(allocations)]
        caption = (
            f"The categories that use most come first. Up to {_CATEGORIES_LISTED} are listed, and "
            f"up to {_CATEGORIES_DRAWN} drawn."
        )
        grid = allocations_grid(sizing, allocations, _CATEGORIES_LISTED)
        sections.append(
            Section(title, caption * bool(own), grids=[grid], notes=offers[:_CATEGORIES_DRAWN])
        )
        drawn = own if len(own) == 1 else [*own[:_CATEGORIES_DRAWN], pool]
        sections += [_section(title, allocation) for allocation in drawn]
    answer[1:1] = cautions(sizing.select(WARNING))
    page = Page(
        f"What the tasks of {Path(sizing.source).name or sizing.source} should ask for",
        answer,
        basis(sizing),
        sections,
        sizing.assumptions,
        sizing.select(NOTICE),
    )
    write_page(page, path, command)


def _section(title: str, a: Allocation) -> Section:
    caption = f"The first try is {amount(a.first_allocation, a.unit)}."
    if retries := retries_of(a):
        task = "A task that outgrows it" if a.tries[1:] else "Only a task larger than any seen"
        caption += f" {task} is retried at {', then '.join(amount(s, a.unit) for s in retries)}."
    caption += (
        f" The bars are the peaks of {counted(a.count, 'task')}. The curve is what each first try "
        "would waste on them, if those that outgrew it went straight to "
        f"{'the last retry' if a.tries[1:] else 'the chosen size'}."
    )
    if len(a.tries) > 2:
        caption += " The ladder's further tries are why its point is off the curve."
    return Section(f"{title}: {a.category}", caption, [_chart(a)])


def _chart(a: Allocation) -> Chart:
    peaks, is_assumed = a.peaks()
    ends = min(peaks.min(), a.first_allocation), max(peaks.max(), a.first_allocation)
    margin = 0.05 * (ends[1] - ends[0]) or 0.1 * ends[1]
    low, high = max(ends[0] - margin, 0), ends[1] + margin
    edges = np.linspace(low, high, _BINS + 1)
    series = [
        _bars(name, peaks[rows], edges, colour, a.unit)
        for name, rows, colour in (
            ("measured peaks", ~is_assumed, charts.faded(GREY, 0.5)),
            ("assumed peaks of killed tasks", is_assumed, charts.faded(COLOURS[1], 0.7)),
        )
        if rows.any()
    ]
    if (waste_pct := a.in_sample.recommended.waste_pct) is not None:
        words = f"a first try of %{{x:,.6~r}} {a.unit}<br>wastes %{{y:.1f}}%<extra></extra>"
        hover = {"yaxis": "y2", "hovertemplate": words}
        ring = {"symbol": "circle-open", "size": 16, "line": {"width": 3}}
        chosen = f"chosen: {amount(a.first_allocation, a.unit)}"
        series += [
            line("waste", *a.waste_curve(), COLOURS[0], **hover),
            line(chosen, [a.first_allocation], [waste_pct], COLOURS[5], mode="markers", marker=ring)
            | hover
            | {"cliponaxis": False},
        ]
    return chart(
        series,
        charts.axis(f"peak, and first allocation ({a.unit})", range=[low, high], tickformat=","),
        from_zero("tasks", showgrid=False),
        yaxis2=charts.axis("waste", ticksuffix="%", range=[0, 100], tickmode="linear", dtick=20)
        | {"overlaying": "y", "side": "right"},
        barmode="stack",
        bargap=0.05,
        height=360,
    )


def _bars(name: str, peaks: np.ndarray, edges: np.ndarray, colour: str, unit: str) -> Series:
    counts, _ = np.histogram(peaks, edges)
    return {
        "type": "bar",
        "name": name,
        "x": charts.numbers((edges[1:] + edges[:-1]) / 2),
        "y": charts.numbers(counts),
        "marker": {"color": colour},
        **charts.hover("tasks: %{y:,}", f"near %{{x:,.4~r}} {unit}"),
    }
