"""The page of a comparison."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from textwrap import wrap

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, NOTICE, Diagnostic
from elastic.common.files import StrPath
from elastic.compare import Comparison
from elastic.report import comparison as grids
from elastic.report.cautions import skip_notices
from elastic.report.html import charts, timelines
from elastic.report.html.charts import INK, Series, axis, chart, from_zero, label, line
from elastic.report.html.page import Page, Section, write_page
from elastic.report.html.peak import peak_sections
from elastic.report.money import price_of
from elastic.report.policies import glossary
from elastic.report.units import change
from elastic.report.verdict import (
    TARGET_NAMES,
    changes_by_seed,
    in_words,
    leader,
    reality_check,
    setting_of,
    title_of,
    verdict,
)

_LABEL_LETTERS = 24


def write_comparison_report(
    found: Comparison, path: StrPath, *, user_names: bool = False, command: str | None = None
) -> None:
    """Without `user_names`, whatever is named after a user is masked."""
    if (aliases := found.aliases) and not user_names:
        command = command and aliases.in_paths(command)
        masked = aliases.in_diagnostics(found.diagnostics)
        found = replace(found, source=aliases.in_paths(found.source), diagnostics=masked)
    colours = {name: charts.colour_of(place) for place, name in enumerate(found.policies[1:])}
    colours[found.baseline] = charts.GREY
    titles = {name: title_of(found, name) for name in found.policies}
    by_title = {titles[name]: colour for name, colour in colours.items()}
    over_time = {titles[name]: one for name, one in found.timelines.items()}
    quantiles_s = {titles[name]: one for name, one in found.jct_quantiles_s.items()}
    pair, time = (found.baseline, leader(found)), timelines.time_axis(*over_time.values())
    today = titles[found.baseline]
    sections = [
        *([_capacity(found, colours)] if found.smallest or len(found.sizes) > 1 else []),
        *([_sensitivity(found, colours)] if len(found.scenarios) > 1 else []),
        Section(
            f"On today's {found.gpus:,} GPUs",
            f"In brackets is the change against {today}. Costs are at "
            f"{price_of(found)}. Slowdown is a job's completion time over "
            "its run time as requested. SJS efficiency is the work done, in one-GPU hours, over "
            "the GPU-hours held.",
            grids=[grids.metrics_grid(found)],
            notes=reality_check(found),
        ),
        timelines.completion_section(quantiles_s, by_title),
        timelines.queue_section(over_time, by_title, time),
        timelines.holdings_section({titles[n]: found.timelines[n] for n in pair}, found.gpus, time),
        *peak_sections(over_time[today], found.gpus, time, f"Simulated under {found.baseline}"),
    ]
    if others := [name for name in found.policies if name not in pair]:
        sections.append(Section("The other policies", notes=[glossary([n]) or n for n in others]))
    assumptions = found.select(ASSUMPTION)
    if found.seeds > 1:
        assumptions.append(Diagnostic("report.first_seed", ASSUMPTION))
    page = Page(
        f"What scheduling would buy: {Path(found.source).name}",
        verdict(found),
        f"{setting_of(found)} {glossary(pair)}",
        sections,
        assumptions,
        [*skip_notices(found.skipped_by_reason, found.jobs), *found.select(NOTICE)],
    )
    write_page(page, path, command)


def _capacity(found: Comparison, colours: Mapping[str, str]) -> Section:
    central, metric = found.scenarios[0], found.target
    curves = {(name, central): title_of(found, name) for name in found.policies}
    cautious = [s.scenario for s in found.smallest if s.policy == leader(found)][1:]
    curves |= {
        (leader(found), one): f"{title_of(found, leader(found))}, cautious" for one in cautious
    }
    today_s = found.result(found.baseline).metrics[metric] or 0.0
    target_s = found.smallest[0].target_s if found.smallest else today_s
    unit, unit_s = charts.time_unit(max(today_s, target_s))

    series: list[Series] = []
    for (policy, scenario), name in curves.items():
        results = [r for r in found.results if (r.policy, r.scenario) == (policy, scenario)]
        times = [(r.metrics[metric] or 0.0) / unit_s for r in results]
        series.append(
            line(name, [r.gpus for r in results], times, colours[policy], mode="lines+markers")
            | charts.hover("on %{x:,} GPUs", f"{TARGET_NAMES[metric]}: %{{y:,.3~r}} {unit}")
        )
        series[-1]["line"]["dash"] = "solid" if scenario == central else "dot"
    sizes = [gpus for one in series for gpus in one["x"]]
    highest = max(time for one in series for time in one["y"])
    series.append(charts.rule("target", [min(sizes), max(sizes)], target_s / unit_s))
    series[-1] |= {"hoverinfo": "all"} | charts.hover(f"%{{y:,.3~r}} {unit}")

    marks = [(f"today: {found.gpus:,}", found.gpus, today_s, INK, -1)]
    ours = [one for one in found.smallest if one.policy == leader(found)]
    for one in {one.gpus: one for one in reversed(ours)}.values():
        if one.gpus and one.gpus != found.gpus:
            time_s = found.result(one.policy, one.gpus, one.scenario).metrics[metric] or 0.0
            side = 1 if one.scenario == central else -1
            marks.append((f"{one.gpus:,}", one.gpus, time_s, colours[one.policy], side))
    notes = [
        {"text": f"{text} GPUs", "x": gpus, "y": time_s / unit_s, "ax": -22 * side, "ay": 34 * side}
        | {"font": {"color": colour}, "arrowcolor": colour, "arrowhead": 0, "bgcolor": "#fff"}
        for text, gpus, time_s, colour, side in marks
    ]
    # An overloaded cluster's times would flatten the part that matters.
    top = 1.1 * min(highest, 3 * max(today_s, target_s) / unit_s) or 1
    y = axis(f"{TARGET_NAMES[metric]}, {unit}", range=[0, max(top, 1.1 * target_s / unit_s)])
    return Section(
        "How many GPUs does the same work need?",
        "Each point is the whole log, replayed on a cluster of that size. A policy meets the "
        "target where its curve is at or below the dashed line. The table's changes are against "
        f"{title_of(found, found.baseline)}. Costs are of the whole cluster until its last job "
        f"ends, at {price_of(found)}."
        + " In brackets is the range over the seeds." * (found.seeds > 1)
        + "".join(
            f" The cautious assumptions ({in_words(one)}) have a target of their own."
            for one in cautious
        ),
        [
            chart(
                series,
                axis("GPUs in the cluster", tickformat=","),
                y,
                annotations=notes,
                height=420,
            )
        ],
        [grids.smallest_grid(found)] if found.smallest else [],
    )


def _sensitivity(found: Comparison, colours: Mapping[str, str]) -> Section:
    names = [
        "<br>".join(map(label, wrap(grids.scenario_name(found, one), _LABEL_LETTERS)))
        for one in found.scenarios
    ]
    series = []
    for policy in found.policies[1:]:
        changes = np.array(
            [
                changes_by_seed(
                    found.result(policy, scenario=one),
                    found.result(found.baseline, scenario=one),
                    "avg_jct_s",
                )
                for one in found.scenarios
            ]
        )
        means, low, high = changes[:, 0], changes.min(axis=1), changes.max(axis=1)
        series.append(
            {"type": "bar", "orientation": "h", "y": names}
            | {"name": label(title_of(found, policy))}
            | {"x": charts.numbers(means), "marker": {"color": colours[policy]}}
            | {"error_x": charts.error_bars(means, low, high) | {"visible": found.seeds > 1}}
            | {"text": list(map(change, means)), "insidetextanchor": "start", "textangle": 0}
            | charts.hover("%{y}", "average completion time: %{text}")
        )
    x = from_zero("change", tickformat=".0%")
    y = axis("", type="category", autorange="reversed", ticklabelstandoff=8)
    lines = max(name.count("<br>") + 1 for name in names)
    height = 110 + len(names) * max(20 * lines, 26 + 18 * len(series))
    return Section(
        "How much does the answer rest on assumptions?",
        "A log does not say which jobs could be resized, how they scale, or what a restart costs. "
        f"The central assumptions are: {in_words(found.scenarios[0])}. Each other row changes what "
        "it names. Bars are the change in average completion time against "
        f"{title_of(found, found.baseline)}, so one to the left is a gain."
        + " Whiskers span the seeds."
        * (found.seeds > 1),
        [chart(series, x, y, height=height)],
    )
