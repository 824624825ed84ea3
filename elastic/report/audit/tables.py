"""The tables of an audit, and printing it in the terminal."""

from collections.abc import Iterator

from elastic.audit import Audit, JobGroup, PreviousPeriod, Remedy
from elastic.audit.proposals import limit_name
from elastic.common.diagnostics import ASSUMPTION
from elastic.common.formatting import change, counted, figure, format_duration, percent
from elastic.common.money import money
from elastic.compare.comparison import change_of
from elastic.report import terminal
from elastic.report.audit.answer import answer
from elastic.report.audit.counted import (
    CAUSE_NAMES,
    about_missing_fields,
    about_waste,
    basis_of,
    causes_by_share,
    period_in_words,
)
from elastic.report.audit.predicted import (
    about_buying,
    about_other_changes,
    about_ranking,
    about_retiring,
    notes_on,
)
from elastic.report.grid import Grid
from elastic.report.what_if import GROUP_KINDS, first_groups, sooner_or_later

_MAX_GROUPS = 8
_MAX_LIMITS = 5
_MIN_SHARE = 0.0005  # of the wait, for a cause to have a row


def print_audit(found: Audit) -> None:
    """Print an audit's answer, and then the tables and notes behind it."""
    terminal.say_answer(answer(found))
    terminal.say("", basis_of(found))
    if found.changes:
        _print_changes(found)
    if found.wait_shares:
        _print_title("Why jobs waited")
        terminal.print_table(causes_grid(found))
    if found.previous:
        _print_title("Against the period before")
        terminal.say(about_previous(found, found.previous))
        terminal.print_table(shifts_grid(found, found.previous, _MAX_GROUPS))
    _print_title("Who waits, and who holds the GPUs")
    for grid in group_grids(found, _MAX_GROUPS):
        terminal.print_table(grid)
    terminal.print_notes("Waste", about_waste(found))
    fields = about_missing_fields(found)
    terminal.print_notes("For more, export these fields, as sacct names them:", fields)
    terminal.print_notes("Assumed:", found.select(ASSUMPTION))


def _print_changes(found: Audit) -> None:
    _print_title("What would help")
    terminal.say(*about_ranking(found))
    terminal.print_table(changes_grid(found, with_groups=False))
    for number, remedy in enumerate(found.recommended(), 1):
        terminal.say(f"{number}. {' '.join(notes_on(found, remedy))}")
        terminal.say(*(f"     {line}" for line in (remedy.setting or "").splitlines()))
    terminal.say(*about_other_changes(found))
    _print_title("What to buy")
    terminal.say(about_buying(found))
    terminal.print_table(purchases_grid(found))
    terminal.say(*about_retiring(found))


def _print_title(text: str) -> None:
    terminal.say("")
    terminal.say(text, style="bold")


def causes_grid(found: Audit) -> Grid:
    """Each cause's share of the wait, largest first, with the main limits under `limit`."""
    shares = []
    for cause, share in causes_by_share(found):
        shares.append((CAUSE_NAMES[cause].removeprefix("the "), share))
        if cause == "limit":
            shares += [(f"  {limit_name(on.limit)}", on.share) for on in found.limits[:_MAX_LIMITS]]
    mean_s = (found.logged_wait_s or {}).get("mean", 0)
    rows = [
        [name, percent(of), format_duration(of * mean_s)] for name, of in shares if of > _MIN_SHARE
    ]
    return Grid(["cause", "of the wait", "for the\naverage job"], rows, left=1)


def changes_grid(found: Audit, *, with_groups: bool) -> Grid:
    """The ranking of the changes. A purchase that gains little is left to `purchases_grid`."""
    listed = [one for one in found.changes if one.is_clear or one.kind != "gpus"]
    rows = [
        [
            f"{number}. {one.action}" if one.is_clear else one.action,
            first_groups(one.winners, 1) if with_groups else "",
            (first_groups(one.losers, 1) or "no group") if with_groups else "",
            *_wait_cells(found, one),
            sooner_or_later(one.avg_jct_s - found.baseline.avg_jct_s) if found.baseline else "",
            money(one.monthly_cost, found.currency) if one.monthly_cost else "none",
        ]
        for number, one in enumerate(listed, 1)
    ]
    headers = ["change", "who gains", "who loses", "average\nwait", "against\ntoday"]
    return Grid([*headers, "jobs finish", "new GPUs,\na month"], rows, left=3)


def purchases_grid(found: Audit) -> Grid:
    """The purchases that were tried, by falling gain for the money."""
    purchases, rows = [one for one in found.changes if one.kind == "gpus"], []
    for one in sorted(purchases, key=lambda one: -(one.hours_saved_per_1000 or 0)):
        saved = "" if one.hours_saved_per_1000 is None else f"{one.hours_saved_per_1000:z,.1f}"
        is_clear = "yes" if one.is_clear else "no"
        cost = money(one.monthly_cost, found.currency)
        rows.append([one.action, cost, *_wait_cells(found, one), saved, is_clear])
    headers = ["purchase", "cost a\nmonth", "average\nwait", "against\ntoday"]
    headers += [f"job-hours saved\nfor each {money(1000, found.currency)}", "a clear\ngain"]
    return Grid(headers, rows, left=1)


def _wait_cells(found: Audit, remedy: Remedy) -> list[str]:
    """The average wait with a change, and how that compares with today's."""
    wait_s = remedy.judged_wait_s
    return [format_duration(wait_s), change(change_of(wait_s, found.judged_wait_s))]


def about_previous(found: Audit, before: PreviousPeriod) -> str:
    """Which period the audit's is set against."""
    when = period_in_words(found, before.start_s, before.end_s)
    return f"That was {when}, with {counted(before.jobs, 'job')}. The largest changes come first."


def shifts_grid(found: Audit, before: PreviousPeriod, max_rows: int) -> Grid:
    """The GPU-hours and the waits of both periods: in all, and of the groups that changed most."""

    def row(name: str, then: float | None, now: float | None, *waits_s: float | None) -> list[str]:
        moved = "" if then is None or now is None else f"{now - then:+z,.0f}"
        return [name, figure(then), figure(now), moved, *map(format_duration, waits_s)]

    means_s = (
        (waits_s or {}).get("mean") for waits_s in (before.logged_wait_s, found.logged_wait_s)
    )
    rows = [row("(all)", before.gpu_hours, found.gpu_hours, *means_s)]
    for one in before.shifts[:max_rows]:
        waits_s = one.previous_avg_wait_s, one.avg_wait_s
        rows.append(row(one.name or "(none)", one.previous_gpu_hours, one.gpu_hours, *waits_s))
    kind = GROUP_KINDS[before.shifts[0].by] if before.shifts else ""
    headers = ["GPU-hours\nbefore", "GPU-hours\nnow", "change", "wait\nbefore", "wait\nnow"]
    return Grid([kind, *headers], rows, left=1)


def group_grids(found: Audit, max_rows: int) -> Iterator[Grid]:
    """A table for each kind of group of which there are several, unless it repeats another."""
    headers = ["mostly waited", "jobs", "average\nwait", "of all\nwaiting", "GPU-hours"]
    headers += ["failed, timed\nout, cancelled", "held\nbut idle"]
    shown = []
    for by, title in GROUP_KINDS.items():
        groups = [one for one in found.groups if one.by == by]
        rows = list(map(_group_row, groups if by == "size" else groups[:max_rows]))
        if len(rows) < len(groups):
            title += f" ({len(rows)} of {len(groups):,})"
        if len(groups) > 1 and rows not in shown:
            shown.append(rows)
            yield Grid([title, *headers], rows, left=2)


def _group_row(group: JobGroup) -> list[str]:
    hours = group.gpu_hours, group.unfinished_gpu_hours, group.held_idle_gpu_hours
    return [
        group.name or "(none)",
        CAUSE_NAMES.get(group.main_cause or "", ""),
        f"{group.jobs:,}",
        format_duration(group.avg_wait_s),
        percent(group.wait_share, 0),
        *("0" if one == 0 else figure(one) for one in hours),
    ]
