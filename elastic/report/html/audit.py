"""The page of an audit."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from elastic.audit import Audit
from elastic.audit.findings import TimeLimitUse
from elastic.common.diagnostics import ASSUMPTION, NOTICE
from elastic.common.files import StrPath
from elastic.common.formatting import figure, format_duration
from elastic.report import audit_wording as wording
from elastic.report.audit import causes_grid, changes_grid, group_grids, purchases_grid
from elastic.report.html import charts
from elastic.report.html.charts import COLOURS, GREY, Chart, Series, TimeAxis, axis, axis_from_zero
from elastic.report.html.page import Page, Section, write_page
from elastic.report.html.privacy import masked

_MAX_GROUPS = 15
_CAUSE_COLOURS = dict(
    zip(wording.CAUSE_NAMES, [*(COLOURS[at] for at in (4, 1, 7, 2, 3, 0)), GREY], strict=True)
)
_ABOUT_ALIASES = (
    " Letters stand for users, and numbers such as #1 for what is named after one, unless the "
    "page is made with --user-names."
)
_ABOUT_CAUSES = (
    "Each moment of each wait is given to the first of these that held. Not yet eligible: a "
    "dependency, a begin time or a hold. At a limit: starting would have passed one. GPUs idle in "
    "the pool: there were enough, but in pieces, kept for a job ahead, or barred by an unknown "
    "rule. GPUs idle in other pools: its own was full, but the cluster had enough. Otherwise the "
    "cluster was full."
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
    sections = []
    if found.wait_shares:
        sections.append(Section("Why jobs waited", _ABOUT_CAUSES, grids=[causes_grid(found)]))
    if found.changes:
        sections += _change_sections(found)
    sections.append(_over_time_section(found))
    caption = "Those that waited the longest in all come first."
    if not user_names and any(one.by == "user" for one in found.groups):
        caption += _ABOUT_ALIASES
    grids = list(group_grids(found, _MAX_GROUPS))
    sections.append(Section("Who waits, and who holds the GPUs", caption, grids=grids))
    if notes := list(wording.about_waste(found)):
        use = found.waste.time_limits
        drawn = [_time_limit_chart(use)] if use else []
        sections.append(Section("Waste", charts=drawn, notes=notes))
    if notes := wording.about_missing_fields(found):
        sections.append(Section("For more", "Add these fields to sacct's --format.", notes=notes))
    title, answer = f"Audit of {Path(found.source).name}", wording.answer(found)
    assumptions, notices = found.select(ASSUMPTION), found.select(NOTICE)
    page = Page(title, answer, wording.basis_of(found), sections, assumptions, notices)
    write_page(page, path, command)


def _change_sections(found: Audit) -> Iterator[Section]:
    """The ranking of the changes, the lines that tell Slurm, and the purchases."""
    numbers_by_note = defaultdict(list)
    for number, remedy in enumerate(wording.clear_gains(found), 1):
        for note in wording.notes_on(found, remedy):
            numbers_by_note[note].append(str(number))
    notes = [f"{note} ({', '.join(numbers)})" for note, numbers in numbers_by_note.items()]
    notes += wording.about_small_gains(found)
    caption = " ".join(wording.about_ranking(found))
    caption += " In brackets is how much sooner or later a group's average job finishes."
    ranking = changes_grid(found, with_groups=True)
    yield Section("What would help", caption, grids=[ranking], notes=notes)

    lines = []
    for number, remedy in enumerate(found.recommended(), 1):
        if remedy.setting:
            lines += [f"# {number}. {remedy.action}", *remedy.setting.splitlines()]
    if lines:
        caption = "These are alternatives, so choose among them. None has been run. "
        caption += "First read the note on each, above."
        yield Section("How to tell Slurm", caption, code=lines)

    caption, notes = wording.about_buying(found), wording.about_retiring(found)
    yield Section("What to buy", caption, grids=[purchases_grid(found)], notes=notes)


def _over_time_section(found: Audit) -> Section:
    """Charts of the average wait by its causes, and of the GPUs held, in each period."""
    periods = wording.covered_periods(found)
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
            area = steps(wording.CAUSE_NAMES[cause], [s / unit_s for s in each_s], texts, colour)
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
