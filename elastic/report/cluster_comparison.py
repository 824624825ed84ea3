"""Today's cluster against proposed ones, in sentences and tables."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from elastic.common.diagnostics import CRITICAL, WARNING, Diagnostic, sentences
from elastic.common.phrases import counted, long_time
from elastic.compare.baseline import UNCHECKED
from elastic.compare.clusters import ClusterComparison, ClusterResult
from elastic.compare.comparison import change_of
from elastic.compare.what_if import GroupEffect, is_noticed
from elastic.report import terminal
from elastic.report.cautions import cautions, major_warnings
from elastic.report.effects import GROUPINGS, about_scatter, foremost, later
from elastic.report.grid import Grid
from elastic.report.units import change, figure

_ROWS = 10


def print_cluster_comparison(found: ClusterComparison) -> None:
    for sentence in answer(found):
        terminal.say(sentence, "bold")
    terminal.say("")
    terminal.say(basis_of(found))
    terminal.print_table(*totals(found))
    for proposal in found.proposals:
        terminal.say(f"Winners and losers, with {proposal.name}:", "bold")
        for grid in by_group(proposal.groups, _ROWS):
            terminal.print_table(*grid)
    terminal.print_notes("Assumed:", found.assumptions)


def answer(found: ClusterComparison) -> list[str]:
    said = sentences(found.select(CRITICAL))
    for proposal in found.proposals:
        said += _about(proposal, found.today, found.scatter_s)
    said += cautions(major_warnings(found, found.skipped_by_reason, found.jobs))
    if found.baseline_check.matches is None:
        said += cautions([UNCHECKED])
    return said


def basis_of(found: ClusterComparison) -> str:
    check = found.baseline_check
    return (
        f"Simulated: {counted(found.jobs - found.skipped, 'job')} of {Path(found.source).name}, as "
        f"they asked, under {found.policy}."
        + f" On today's cluster that matches the log, where they waited "
        f"{long_time(check.logged_wait_s)}." * bool(check.matches)
    )


def totals(found: ClusterComparison) -> Grid:
    rows = [
        [
            one.name + " (today)" * (one is found.today),
            f"{one.gpus:,}",
            figure(one.monthly_cost),
            *map(long_time, (one.times.avg_wait_s, one.times.p99_wait_s, one.times.avg_jct_s)),
        ]
        for one in (found.today, *found.proposals)
    ]
    times = ["average\nwait", "99th-percentile\nwait", "average\ncompletion"]
    return Grid(["cluster", "GPUs", "cost a\nmonth", *times], rows, left=1)


def by_group(effects: Sequence[GroupEffect], most: int) -> Iterator[Grid]:
    """Of many groups, those that gain the most and those that lose the most."""
    shown: list[list[list[str]]] = []
    for by, title in GROUPINGS.items():
        own = [one for one in effects if one.by == by]
        ends = own if len(own) <= most else [*own[: most // 2], *own[-(most // 2) :]]
        rows = [
            [
                one.name or "(none)",
                f"{one.jobs:,}",
                *map(long_time, (one.today_wait_s, one.avg_wait_s)),
                later(one.jct_change_s),
                ("loses" if one.jct_change_s > 0 else "gains") * one.is_noticed,
            ]
            for one in ends
        ]
        if len(own) > 1 and rows not in shown:
            shown.append(rows)
            title += f" ({len(ends)} of {len(own):,})" * (len(ends) < len(own))
            yield Grid([title, "jobs", "wait today", "wait then", "they finish", ""], rows, left=1)


def _about(proposal: ClusterResult, today: ClusterResult, scatter_s: float) -> Iterator[str]:
    before_s, after_s = today.times.avg_wait_s, proposal.times.avg_wait_s
    moved, extra = change(change_of(after_s, before_s)), proposal.monthly_cost - today.monthly_cost
    sooner_s = proposal.times.avg_jct_s - today.times.avg_jct_s
    yield (
        f"With {proposal.name}, the average wait goes from {long_time(before_s)} to "
        f"{long_time(after_s)}{f' ({moved})' * bool(moved)}."
        + f" Jobs finish {later(sooner_s)}." * is_noticed(sooner_s - after_s + before_s, before_s)
        + f" It costs {figure(abs(extra))} a month {'more' if extra > 0 else 'less'}." * bool(extra)
    )
    if 0 < abs(after_s - before_s) <= scatter_s:
        scatter = about_scatter(scatter_s)
        yield from cautions([Diagnostic("report.maybe_chance", WARNING, scatter=scatter)])
    noticed = [one for one in proposal.groups if one.is_noticed]
    winners = foremost((one for one in noticed if one.jct_change_s < 0), 3)
    losers = foremost((one for one in reversed(noticed) if one.jct_change_s > 0), 3)
    yield f"Who gains: {winners or 'no group'}. Who loses: {losers or 'no group'}."
    yield from cautions(
        Diagnostic("report.refused_jobs", WARNING, cluster=proposal.name, jobs=count, reason=why)
        for why, count in proposal.refused_by_reason.items()
    )
