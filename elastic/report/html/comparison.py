"""The pages of a comparison: of policies, or of today's cluster against proposed ones."""

from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

from elastic.common.diagnostics import ASSUMPTION, NOTICE, Diagnostic
from elastic.common.files import StrPath
from elastic.common.formatting import format_duration
from elastic.compare import ClusterComparison, Comparison, Scenario
from elastic.report import verdict
from elastic.report.cautions import skip_notices
from elastic.report.comparison import metrics_grid, scenario_name, smallest_grid
from elastic.report.html import charts, timelines
from elastic.report.html.charts import INK, Bar, Chart, Series, axis, chart, line
from elastic.report.html.page import Page, Section, write_page
from elastic.report.html.privacy import masked
from elastic.report.html.timelines import peak_sections
from elastic.report.policies import glossary
from elastic.report.verdict import TARGET_NAMES, best_searched, price_of, scenario_phrases, title_of
from elastic.report.what_if import answer, basis_of, clusters_grid, effect_grids

_MAX_GROUPS = 30
_USUAL_POLICIES = {"greedy", "slurm-elastic"}


def write_comparison_report(
    found: Comparison, path: StrPath, *, user_names: bool = False, command: str | None = None
) -> None:
    """Write the page of a comparison of policies, as one HTML file that works offline.

    Args:
        found: What `compare` gave.
        path: The file to write.
        user_names: Whether to name users. Otherwise they are A, B and so on, and whatever is named
            after one is #1, #2 and so on.
        command: The command line to show at the foot.
    """
    if not user_names:
        found, command = masked(found, command)
    colours = {name: charts.colour_of(at) for at, name in enumerate(found.policies[1:])}
    colours[found.baseline] = charts.GREY
    pair, sections = (found.baseline, found.ranking[0]), [_gain_section(found, colours)]
    if found.smallest or len(found.sizes) > 1:
        sections.append(_capacity_section(found, colours))
    if len(found.scenarios) > 1:
        sections.append(_scenario_section(found, colours))
    sections += _todays_sections(found, colours)
    if others := [name for name in found.policies if name not in pair]:
        sections.append(Section("The other policies", notes=[glossary([n]) or n for n in others]))
    assumptions = found.select(ASSUMPTION)
    if found.seeds > 1:
        assumptions.append(Diagnostic("report.first_seed", ASSUMPTION))
    title = f"What scheduling would buy: {Path(found.source).name}"
    basis = f"{verdict.setting_of(found)} {glossary(pair)}"
    notices = [*skip_notices(found.skipped_by_reason, found.jobs), *found.select(NOTICE)]
    page = Page(title, verdict.verdict(found), basis, sections, assumptions, notices)
    write_page(page, path, command)


def _todays_sections(found: Comparison, colours: Mapping[str, str]) -> Iterator[Section]:
    """The metrics on today's cluster, and the charts of its replays over time."""
    titles = {name: title_of(found, name) for name in found.policies}
    today, best = titles[found.baseline], titles[found.ranking[0]]
    caption = (
        f"In brackets is the change against {today}. Costs are at {price_of(found)}. Slowdown is "
        "a job's completion time over its run time as requested. SJS efficiency is the work done, "
        "in one-GPU hours, over the GPU-hours held."
    )
    grids, notes = [metrics_grid(found)], list(verdict.about_match(found))
    yield Section(f"On today's {found.gpus:,} GPUs", caption, grids=grids, notes=notes)
    colours = {titles[name]: colour for name, colour in colours.items()}
    over_time = {titles[name]: one for name, one in found.timelines.items()}
    quantiles_s = {titles[name]: one for name, one in found.jct_quantiles_s.items()}
    time = timelines.time_axis(*over_time.values())
    yield timelines.completion_section(quantiles_s, colours)
    yield timelines.queue_section(over_time, colours, time)
    pair = {today: over_time[today], best: over_time[best]}
    yield timelines.holdings_section(pair, found.gpus, time)
    how = f"Simulated under {found.baseline}"
    yield from peak_sections(over_time[today], found.gpus, time, how)


def _capacity_section(found: Comparison, colours: Mapping[str, str]) -> Section:
    """The target's metric against the cluster's size, and each policy's smallest cluster."""
    best = best_searched(found)
    cautious = [one.scenario for one in found.smallest if one.policy == best][1:]
    caption = (
        "Each point is the whole log, replayed on a cluster of that size. A policy meets the "
        "target where its curve is at or below the dashed line. The table's changes are against "
        f"{title_of(found, found.baseline)}. Costs are at {price_of(found)}."
    )
    if found.seeds > 1:
        caption += " In brackets is the range over the seeds."
    for scenario in cautious:
        words = ", ".join(scenario_phrases(scenario))
        caption += f" The cautious curve ({words}) is scaled so that today is the same."
    drawn = [_capacity_chart(found, cautious, colours)]
    grids = [smallest_grid(found)] if found.smallest else []
    return Section("How many GPUs does the same work need?", caption, drawn, grids)


def _capacity_chart(
    found: Comparison, cautious: list[Scenario], colours: Mapping[str, str]
) -> Chart:
    central, metric, best = found.scenarios[0], found.target, best_searched(found)
    policies = [one for one in found.policies if one == best or len(found.sizes_of(one)) > 1]
    curves = [(one, central, title_of(found, one)) for one in policies]
    curves += [(best, scenario, f"{title_of(found, best)}, cautious") for scenario in cautious]
    today_s = found.result(found.baseline).metrics[metric] or 0.0
    target_s = found.smallest[0].target_s if found.smallest else today_s
    unit, unit_s = charts.time_unit(max(today_s, target_s))

    series: list[Series] = []
    scales: dict[Scenario, float] = {}
    for policy, scenario, name in curves:
        results = [r for r in found.results if (r.policy, r.scenario) == (policy, scenario)]
        # A cautious curve is scaled to its own replay of today, so that one line is every target.
        own_s = found.result(found.baseline, scenario=scenario).metrics[metric]
        scale = today_s / own_s if own_s and target_s == today_s else 1.0
        scales[scenario] = scale
        times = [scale * (r.metrics[metric] or 0.0) / unit_s for r in results]
        curve = line(name, [r.gpus for r in results], times, colours[policy], mode="lines+markers")
        curve["line"]["dash"] = "solid" if scenario == central else "dot"
        hover = charts.hover("on %{x:,} GPUs", f"{TARGET_NAMES[metric]}: %{{y:,.3~r}} {unit}")
        series.append(curve | hover)
    sizes = [gpus for curve in series for gpus in curve["x"]]
    highest = max(time for curve in series for time in curve["y"])
    rule = charts.rule("target", [min(sizes), max(sizes)], target_s / unit_s)
    series.append(rule | {"hoverinfo": "all"} | charts.hover(f"%{{y:,.3~r}} {unit}"))

    arrows = [_arrow(f"today: {found.gpus:,}", found.gpus, today_s / unit_s, INK, -1)]
    by_size = {one.gpus: one for one in reversed(found.smallest) if one.policy == best}
    for gpus, one in by_size.items():
        if gpus and gpus != found.gpus:
            time_s = scales[one.scenario] * (
                found.result(best, gpus, one.scenario).metrics[metric] or 0.0
            )
            side = 1 if one.scenario == central else -1
            arrows.append(_arrow(f"{gpus:,}", gpus, time_s / unit_s, colours[best], side))
    # An overloaded cluster's times would flatten the part that matters.
    top = 1.1 * min(highest, 3 * max(today_s, target_s) / unit_s) or 1
    # The search may go far past the sizes that anyone would choose between.
    answers = [found.gpus, *found.sizes, *(one.gpus for one in found.smallest if one.gpus)]
    margin = 0.12 * (max(answers) - min(answers)) or 0.1 * found.gpus
    x = axis(
        "GPUs in the cluster", tickformat=",", range=[min(answers) - margin, max(answers) + margin]
    )
    y = axis(f"{TARGET_NAMES[metric]}, {unit}", range=[0, max(top, 1.1 * target_s / unit_s)])
    return chart(series, x, y, annotations=arrows, height=420)


def _arrow(text: str, gpus: int, y: float, colour: str, side: int) -> dict[str, Any]:
    """A label that points at a cluster size: from below left if `side` is 1, else above right."""
    place = {"text": f"{text} GPUs", "x": gpus, "y": y, "ax": -22 * side, "ay": 34 * side}
    style = {"font": {"color": colour}, "arrowcolor": colour, "arrowhead": 0, "bgcolor": "#fff"}
    return place | style


def _gain_section(found: Comparison, colours: Mapping[str, str]) -> Section:
    """Bars for the change to the average completion time at each share, for one or two policies."""
    best = found.ranking[0]
    policies = [best, *(one for one in found.policies[1:] if {one, best} == _USUAL_POLICIES)]
    rows = []
    for scenario, policy in product(verdict.share_scenarios(found), policies):
        name = f"{verdict.share_in_words(scenario.elastic_share)} elastic".capitalize()
        name += f", {policy}" if len(policies) > 1 else ""
        rows.append(_change_bar(found, policy, scenario, name, colours))
    caption = (
        f"The change in average completion time under {' and '.join(policies)}, against "
        f"{title_of(found, found.baseline)}. A bar to the left is a gain."
    )
    if found.seeds > 1:
        caption += " Whiskers span the seeds."
    return Section(
        "The gain, by how many of the suitable jobs are elastic", caption, [_changes_chart(rows)]
    )


def _scenario_section(found: Comparison, colours: Mapping[str, str]) -> Section:
    """For each policy, a bar for its change to the average completion time in each scenario."""
    drawn = [
        _changes_chart(
            [
                _change_bar(found, policy, one, scenario_name(found, one), colours)
                for one in found.scenarios_of(policy)
            ],
            title_of(found, policy),
        )
        for policy in found.policies[1:]
        if len(found.scenarios_of(policy)) > 1
    ]
    caption = (
        "A log does not say which jobs could be resized, how they scale, or what a restart costs. "
        f"The central assumptions are: {', '.join(scenario_phrases(found.scenarios[0]))}. Each "
        "other row changes what it names."
    )
    return Section("How much does the answer rest on assumptions?", caption, drawn)


def _change_bar(
    found: Comparison, policy: str, scenario: Scenario, name: str, colours: Mapping[str, str]
) -> Bar:
    ours, today = (found.result(one, scenario=scenario) for one in (policy, found.baseline))
    mean, *by_seed = verdict.changes_by_seed(ours, today, "avg_jct_s")
    text = verdict.sooner_in_words(mean)
    return Bar(name, mean, text, colours[policy], min(mean, *by_seed), max(mean, *by_seed))


def _changes_chart(rows: list[Bar], title: str = "change in completion time") -> Chart:
    return charts.bar_chart(rows, axis(title, tickformat="+.0%"))


def _clusters_chart(found: ClusterComparison) -> Chart:
    clusters = found.today, *found.proposals
    unit, unit_s = charts.time_unit(max(one.times.avg_wait_s for one in clusters))
    rows: list[Bar] = []
    for one in clusters:
        wait_s, colour = one.times.avg_wait_s, charts.COLOURS[0] if rows else charts.GREY
        rows.append(Bar(one.name, wait_s / unit_s, format_duration(wait_s), colour))
    return charts.bar_chart(rows, axis(unit))


def write_cluster_comparison_report(
    found: ClusterComparison, path: StrPath, *, user_names: bool = False, command: str | None = None
) -> None:
    """Write the page of a comparison of clusters, as one HTML file that works offline.

    Args:
        found: What `compare_clusters` gave.
        path: The file to write.
        user_names: Whether to name users. Otherwise they are A, B and so on, and whatever is named
            after one is #1, #2 and so on.
        command: The command line to show at the foot.
    """
    if not user_names:
        found, command = masked(found, command)
    caption = "Those that gain the most time in all come first, and those that lose the most last."
    sections = [
        Section("The average wait", charts=[_clusters_chart(found)], grids=[clusters_grid(found)])
    ]
    for proposal in found.proposals:
        grids = list(effect_grids(proposal.groups, _MAX_GROUPS))
        sections.append(Section(f"With {proposal.name}", caption, grids=grids))
        if proposal.differences:
            sections.append(Section("What differs", notes=proposal.differences, is_part=True))
    title = f"A change to the cluster: {Path(found.source).name}"
    notices = [*skip_notices(found.skipped_by_reason, found.jobs), *found.select(NOTICE)]
    page = Page(title, answer(found), basis_of(found), sections, found.assumptions, notices)
    write_page(page, path, command)
