"""The HTML page of an autoscaling benchmark."""

from collections.abc import Iterator, Mapping

from elastic.bench import Entry, Leaderboard
from elastic.bench.metrics import SLA_TARGET
from elastic.common.diagnostics import ASSUMPTION
from elastic.common.files import StrPath
from elastic.common.formatting import change, counted
from elastic.report import leaderboard as text
from elastic.report.html import charts
from elastic.report.html.charts import Bar, Chart, axis, axis_from_zero, chart, line
from elastic.report.html.page import Page, Section, write_page

_AGENTS_SHOWN = 2  # in a chart of capacity, until the reader clicks on others
_CHARTS_CAPTION = (
    "Higher and further left is better; whiskers are 95% intervals. Below, the first seed: the "
    "workers that jobs could use under the best agent, and those that each agent had. Click a name "
    "to show it."
)


def write_bench_report(found: Leaderboard, path: StrPath, *, command: str | None = None) -> None:
    """Write a benchmark's verdicts, tables and charts as one self-contained HTML page.

    Args:
        found: The leaderboard that `bench` returned.
        path: The file to write.
        command: The command line that made the result, to show on the page.
    """
    colours = {agent: charts.colour_of(index) for index, agent in enumerate(found.agents)}
    colours |= {entry.agent: charts.GREY for entry in found.references}
    sections = [
        *_winners_sections(found, colours),
        Section("The agents", notes=text.agents_in_words(found)),
        Section("Cost and SLA", text.COST_CAPTION, grids=[text.cost_grid(found)]),
        Section("Worker-hours", text.USES_CAPTION, grids=[text.uses_grid(found)]),
    ]
    for workload in found.classes:
        entries = [one for one in text.entries_and_references(found) if one.workload == workload]
        if entries:
            plots = [
                _cost_and_sla_chart(entries, colours),
                _capacity_chart(found, entries, colours),
            ]
            sections.append(Section(f"Workload: {workload}", _CHARTS_CAPTION, plots))
    title = "Responsiveness, oscillation and interpretability"
    sections.append(Section(title, text.BEHAVIOUR_CAPTION, grids=[text.behaviour_grid(found)]))
    page = Page(
        "Autoscaling benchmark",
        text.leaderboard_answer(found),
        f"Simulated, on {counted(found.seeds, 'seed')}. An agent sets the cluster's size as jobs "
        "come and go. SLA attainment is the share of jobs that meet their deadlines.",
        sections,
        found.select(ASSUMPTION),
    )
    write_page(page, path, command)


def _winners_sections(board: Leaderboard, colours: Mapping[str, str]) -> Iterator[Section]:
    """A bar for the first agent's cost on each workload, and the table of those agents."""
    rows = [
        Bar(
            f"{one.workload}, {one.first} against {one.rival}",
            moved,
            change(moved),
            colours[one.first],
        )
        for one in board.verdicts
        if (moved := text.cost_change(board, one)) is not None
    ]
    if rows:
        drawn = charts.bar_chart(rows, axis("change in cost", tickformat=".0%"))
        yield Section("What the first agent saves", "A bar to the left is a saving.", [drawn])
    if board.verdicts:
        yield Section("Who wins", text.WINNERS_CAPTION, grids=[text.winners_grid(board)])


def _cost_and_sla_chart(entries: list[Entry], colours: Mapping[str, str]) -> Chart:
    """A point for each agent on one workload, with whiskers for its intervals."""
    hover = charts.hover("cost of a run: $%{x:,.3~r}", "%{y:.1%} of deadlines met")
    series, highest_cost = [], 0.0
    for entry in entries:
        cost, sla = entry.axes["cost"]["total"], entry.axes["sla"]["attainment"]
        assert cost
        assert sla
        colour, highest_cost = colours[entry.agent], max(highest_cost, cost.high)
        point = line(
            entry.agent, [cost.mean], [sla.mean], colour, mode="markers", marker={"size": 12}
        )
        point["error_x"] = charts.error_bars([cost.mean], [cost.low], [cost.high], color=colour)
        point["error_y"] = charts.error_bars([sla.mean], [sla.low], [sla.high], color=colour)
        series.append(point | hover)
    series.append(charts.rule(f"{SLA_TARGET:.0%}", [0, 1.05 * highest_cost], SLA_TARGET))
    sla_axis = axis("SLA attainment", tickformat=".0%")
    return chart(series, axis_from_zero("cost of a run, $"), sla_axis, height=360)


def _capacity_chart(board: Leaderboard, entries: list[Entry], colours: Mapping[str, str]) -> Chart:
    """Each agent's workers over the first seed of one workload, above the best agent's demand."""
    timelines = {entry.agent: board.timelines[entry.workload, entry.agent] for entry in entries}
    best = timelines[entries[0].agent]
    time = charts.TimeAxis(max(one["time_s"][-1] for one in timelines.values()), since="the start")
    hover = charts.hover("workers: %{y:,.1~f}", time.hover)
    shade = {"fill": "tozeroy", "fillcolor": charts.faded(charts.GREY, 0.25), "line": {"width": 0}}
    series = [line("demand", time.x(best["time_s"]), best["demand"], charts.GREY, **shade) | hover]
    for rank, (agent, timeline) in enumerate(timelines.items()):
        visible = True if rank < _AGENTS_SHOWN else "legendonly"
        times, workers = time.x(timeline["time_s"]), timeline["capacity"]
        series.append(line(agent, times, workers, colours[agent], visible=visible) | hover)
    return chart(series, time.axis, axis_from_zero("workers"), height=360)
