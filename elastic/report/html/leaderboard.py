"""The page of a benchmark."""

from collections.abc import Mapping

from elastic.bench import Entry, Leaderboard
from elastic.bench.scoring import SLA_TARGET
from elastic.common.diagnostics import ASSUMPTION
from elastic.common.files import StrPath
from elastic.common.phrases import counted
from elastic.report import leaderboard as text
from elastic.report.html import charts
from elastic.report.html.charts import Chart, axis, chart, from_zero, line
from elastic.report.html.page import Page, Section, write_page

_DRAWN_AT_FIRST = 2


def write_bench_report(found: Leaderboard, path: StrPath, *, command: str | None = None) -> None:
    colours = {agent: charts.colour_of(place) for place, agent in enumerate(found.agents)}
    colours |= {entry.agent: charts.GREY for entry in found.references}
    sections = [Section("Cost and SLA", text.RANKING, grids=[text.cost_grid(found)])]
    sections.append(Section("Worker-hours", text.USES, grids=[text.uses_grid(found)]))
    for workload in found.classes:
        if entries := [e for e in text.with_references(found) if e.workload == workload]:
            sections.append(
                Section(
                    f"Workload: {workload}",
                    "Higher and further left is better; whiskers are 95% intervals. Below, the "
                    "first seed: the workers that jobs could use under the best agent, and those "
                    "that each agent had. Click a name to show it.",
                    [_frontier(entries, colours), _capacity(found, entries, colours)],
                )
            )
    sections.append(
        Section(
            "Responsiveness, oscillation and interpretability",
            text.OTHER_AXES,
            grids=[text.behaviour_grid(found.entries)],
        )
    )
    page = Page(
        "Autoscaling benchmark",
        [*(text.verdict(found) or ["No agent finished."]), *text.cautions_of(found)],
        f"Simulated, on {counted(found.seeds, 'seed')}. An agent sets the cluster's size as jobs "
        "come and go. SLA attainment is the share of jobs that meet their deadlines.",
        sections,
        found.select(ASSUMPTION),
    )
    write_page(page, path, command)


def _frontier(entries: list[Entry], colours: Mapping[str, str]) -> Chart:
    series, highest = [], 0.0
    for entry in entries:
        cost, sla = entry.axes["cost"]["total"], entry.axes["sla"]["attainment"]
        assert cost
        assert sla
        colour, highest = colours[entry.agent], max(highest, cost.high)
        series.append(
            line(entry.agent, [cost.mean], [sla.mean], colour, mode="markers", marker={"size": 12})
            | {
                "error_x": charts.error_bars([cost.mean], [cost.low], [cost.high])
                | {"color": colour}
            }
            | {"error_y": charts.error_bars([sla.mean], [sla.low], [sla.high]) | {"color": colour}}
            | charts.hover("cost of a run: %{x:,.3~r}", "%{y:.1%} of deadlines met")
        )
    series.append(charts.rule(f"{SLA_TARGET:.0%}", [0, 1.05 * highest], SLA_TARGET))
    return chart(
        series, from_zero("cost of a run"), axis("SLA attainment", tickformat=".0%"), height=360
    )


def _capacity(found: Leaderboard, entries: list[Entry], colours: Mapping[str, str]) -> Chart:
    timelines = found.timelines[entries[0].workload]
    best = timelines[entries[0].agent]
    span_s = max(timelines[entry.agent]["time_s"][-1] for entry in entries)
    time = charts.TimeAxis(span_s, since="the start")
    hover = charts.hover("workers: %{y:,.1~f}", time.hover)
    shade = {"fill": "tozeroy", "fillcolor": charts.faded(charts.GREY, 0.25), "line": {"width": 0}}
    series = [line("demand", time.x(best["time_s"]), best["demand"], charts.GREY, **shade) | hover]
    for place, entry in enumerate(entries):
        own, shown = timelines[entry.agent], place < _DRAWN_AT_FIRST or "legendonly"
        times = time.x(own["time_s"])
        series.append(
            line(entry.agent, times, own["capacity"], colours[entry.agent], visible=shown) | hover
        )
    return chart(series, time.axis, from_zero("workers"), height=360)
