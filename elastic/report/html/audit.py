"""The page of an audit."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from elastic.audit import Audit, Growth
from elastic.audit.findings import TimeLimitUse, WaitRange
from elastic.common.diagnostics import ASSUMPTION, NOTICE
from elastic.common.files import StrPath
from elastic.common.formatting import figure, format_duration, percent
from elastic.report.audit.answer import answer
from elastic.report.audit.counted import (
    CAUSE_NAMES,
    about_missing_fields,
    about_waste,
    basis_of,
    causes_by_share,
    covered_periods,
)
from elastic.report.audit.predicted import (
    about_buying,
    about_other_changes,
    about_ranking,
    about_retiring,
    figure_name,
    notes_on,
)
from elastic.report.audit.tables import (
    about_previous,
    causes_grid,
    changes_grid,
    group_grids,
    purchases_grid,
    shifts_grid,
)
from elastic.report.html import charts
from elastic.report.html.charts import (
    COLOURS,
    GREY,
    Bar,
    Chart,
    Series,
    TimeAxis,
    axis,
    axis_from_zero,
)
from elastic.report.html.page import Page, Section, write_page
from elastic.report.html.privacy import masked

_MAX_GROUPS = 15
_MAX_BARS = 4
_CAUSE_COLOURS = {
    "full": COLOURS[0],
    "limit": COLOURS[1],
    "stranded": COLOURS[5],
    "reserved": COLOURS[6],
    "not_eligible": COLOURS[4],
    "outage": COLOURS[7],
    "idle_elsewhere": COLOURS[3],
    "kept_for_larger": COLOURS[2],
    "fragmented": "#c9b800",
    "preempted": "#882255",
    "idle_in_pool": GREY,
    "unknown": "#c9ced6",
}
_ABOUT_ALIASES = (
    " Letters stand for users, and numbers such as #1 for what is named after one, unless the "
    "page is made with --user-names."
)
_ABOUT_CAUSES = (
    "Each minute of waiting is blamed on one cause. Unexplained is what is left: enough GPUs stood "
    "idle in the job's own pool, and the log shows no reason. A rule that is not known here, such "
    "as a quota, is the likely one."
)


def write_audit_report(
    found: Audit, path: StrPath, *, user_names: bool = False, command: str | None = None
) -> None:
    """Write the page of an audit, as one HTML file that works offline.

    Args:
        found: What `audit` gave.
        path: The file to write.
        user_names: Whether to name users. Otherwise they are A, B and so on, and whatever is named
            after one is #1, #2 and so on.
        command: The command line to show at the foot.
    """
    if not user_names:
        found, command = masked(found, command)
    growth = None if found.baseline_check.matches is False else found.growth
    sections = [_growth_section(found, growth)] if growth else []
    if found.recommended():
        sections += _advice_sections(found)
    if found.wait_shares:
        drawn, grids = [_causes_chart(found)], [causes_grid(found)]
        sections.append(Section("Why jobs waited", _ABOUT_CAUSES, drawn, grids))
    if found.changes:
        sections += _ranking_sections(found)
    if before := found.previous:
        caption, grids = about_previous(found, before), [shifts_grid(found, before, _MAX_GROUPS)]
        sections.append(Section("Against the period before", caption, grids=grids))
    sections.append(_over_time_section(found))
    caption = "Those that waited the longest in all come first."
    if not user_names and any(one.by == "user" for one in found.groups):
        caption += _ABOUT_ALIASES
    grids = list(group_grids(found, _MAX_GROUPS))
    sections.append(Section("Who waits, and who holds the GPUs", caption, grids=grids))
    if notes := list(about_waste(found)):
        use = found.waste.time_limits
        drawn = [_time_limit_chart(use)] if use else []
        sections.append(Section("Waste", charts=drawn, notes=notes))
    if notes := about_missing_fields(found):
        caption = "Export these fields, as sacct names them."
        sections.append(Section("For more", caption, notes=notes))
    title = f"Audit of {Path(found.source).name}"
    assumptions, notices = found.select(ASSUMPTION), found.select(NOTICE)
    page = Page(title, answer(found), basis_of(found), sections, assumptions, notices)
    write_page(page, path, command)


def _advice_sections(found: Audit) -> Iterator[Section]:
    """A chart of the changes that are recommended, and then each with its own lines for Slurm."""
    assert found.judged_wait_s is not None
    recommended = found.recommended()
    waits_s = {"Today": found.judged_wait_s}
    for number, one in enumerate(recommended[: _MAX_BARS - 1], 1):
        waits_s[f"{number}. {one.action}"] = one.judged_wait_s
    drawn = _waits_chart({name: WaitRange(s, s, s) for name, s in waits_s.items()}, "average wait")
    yield Section("What would help", " ".join(about_ranking(found)), [drawn])
    caption = "These are alternatives, so choose one. None has been run." if recommended[1:] else ""
    yield Section("The change to make", caption)
    for number, one in enumerate(recommended, 1):
        notes, lines = " ".join(notes_on(found, one)), (one.setting or "").splitlines()
        yield Section(f"{number}. {one.action}", notes, code=lines, is_part=True)


def _ranking_sections(found: Audit) -> Iterator[Section]:
    """Every change that was tried, and the purchases."""
    caption = "In brackets is how much sooner or later a group's average job finishes."
    if not found.recommended():
        caption = " ".join([*about_ranking(found), caption])
    ranking, notes = changes_grid(found, with_groups=True), list(about_other_changes(found))
    yield Section("Every change that was tried", caption, grids=[ranking], notes=notes)
    caption, notes = about_buying(found), about_retiring(found)
    yield Section("What to buy", caption, grids=[purchases_grid(found)], notes=notes)


def _growth_section(found: Audit, growth: Growth) -> Section:
    waits = {"Today": WaitRange(*[growth.today_s] * 3)}
    if growth.share:
        waits[f"With {percent(growth.share, 0)} more demand"] = growth.wait
    if growth.wait_with_change:
        waits["With the change"] = growth.wait_with_change
    if purchase := growth.purchase:
        waits[f"And {sum(purchase.gpus_by_pool.values()):,} more GPUs"] = purchase.wait
    drawn = _waits_chart(waits, figure_name(growth.target).removeprefix("the "))
    caption = f"Whiskers span {growth.draws} draws of the added demand." if growth.share else ""
    return Section("More demand", caption, [drawn])


def _waits_chart(waits: dict[str, WaitRange], title: str) -> Chart:
    """A bar for each of some waits, of which the first is today's."""
    unit, unit_s = charts.time_unit(max(one.high_s for one in waits.values()))
    rows: list[Bar] = []
    for name, wait in waits.items():
        text, ends = format_duration(wait.mean_s), (wait.low_s / unit_s, wait.high_s / unit_s)
        rows.append(Bar(name, wait.mean_s / unit_s, text, COLOURS[0] if rows else GREY, *ends))
    return charts.bar_chart(rows, axis(f"{title}, {unit}"))


def _causes_chart(found: Audit) -> Chart:
    rows = [
        Bar(CAUSE_NAMES[cause], share, percent(share, 0), _CAUSE_COLOURS[cause])
        for cause, share in causes_by_share(found)[:_MAX_BARS]
        if round(share, 2)
    ]
    return charts.bar_chart(rows, axis("share of all the waiting", tickformat=".0%"))


def _over_time_section(found: Audit) -> Section:
    """Charts of the average wait by its causes, and of the GPUs held, in each period."""
    periods = covered_periods(found)
    first_s, step_s = periods[0].start_s, periods[0].end_s - periods[0].start_s
    epoch_s = None if found.epoch_s is None else found.epoch_s + first_s
    clock = TimeAxis(periods[-1].end_s - first_s, epoch_s)
    x = clock.x(step_s * np.arange(len(periods) + 1))

    def steps(name: str, levels: list[float], texts: list[str], colour: str) -> Series:
        hover = f"%{{text}}<br>in the {format_duration(step_s)} that began {clock.hover}"
        series = charts.line(name, x, [*levels, levels[-1]], colour, line={"shape": "hv"})
        return series | {"text": [*texts, texts[-1]], "hovertemplate": hover}

    drawn: list[Chart] = []
    if found.wait_shares:
        unit, unit_s = charts.time_unit(max(one.avg_wait_s or 0 for one in periods))
        series = []
        for cause in (name for name, share in found.wait_shares.items() if share):
            each_s = [(one.wait_s_by_cause or {})[cause] / (one.jobs or 1) for one in periods]
            colour, texts = _CAUSE_COLOURS[cause], [f"{format_duration(s)} a job" for s in each_s]
            area = steps(CAUSE_NAMES[cause], [s / unit_s for s in each_s], texts, colour)
            area["line"]["width"] = 0
            series.append(area | {"stackgroup": "waits", "fillcolor": colour})
        drawn.append(clock.chart(series, axis_from_zero(f"average wait, {unit}")))
    if found.gpu_hours is not None:
        gpus = [(one.gpu_hours or 0) * 3600 / step_s for one in periods]
        name = "held" if found.waste.cluster else "asked for by the jobs submitted"
        texts = [f"{figure(count)} GPUs on average" for count in gpus]
        series = [steps(name, gpus, texts, COLOURS[0]) | {"fill": "tozeroy"}]
        if whole := found.waste.cluster:
            series.append(charts.rule(f"the cluster: {whole.gpus:,} GPUs", x[[0, -1]], whole.gpus))
        drawn.append(clock.chart(series, axis_from_zero("GPUs"), height=300))
    caption = f"Each step is the average over {format_duration(step_s)}."
    if found.wait_shares:
        caption += " A wait is shown where its job was submitted."
    return Section("Over time", caption, drawn)


def _time_limit_chart(use: TimeLimitUse) -> Chart:
    """A histogram of how much of their time limits jobs used."""
    tenths = [f"{tenth}-{tenth + 10}%" for tenth in range(0, 100, 10)]
    hover = "%{y:,} jobs used %{x} of their time limit<extra></extra>"
    bars = charts.bars(tenths, use.jobs_by_tenth, COLOURS[0], hovertemplate=hover)
    x = axis("share of its time limit that a job used", type="category")
    return charts.chart([bars], x, axis_from_zero("jobs"), height=300, showlegend=False)
