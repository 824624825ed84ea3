"""Who gains and who loses by a change to the cluster, and the report of `compare_clusters`."""

from collections.abc import Iterator, Sequence

from elastic.common.diagnostics import WARNING, Diagnostic
from elastic.common.formatting import counted, first_few, format_duration
from elastic.common.money import money
from elastic.compare.baseline import UNCHECKED
from elastic.compare.what_if import (
    JITTER,
    ClusterComparison,
    ClusterResult,
    GroupEffect,
    is_noticed,
    winners_and_losers,
)
from elastic.report import terminal
from elastic.report.cautions import cautions, major_warnings, mismatch_causes
from elastic.report.grid import Grid
from elastic.report.verdict import jobs_of_log

GROUP_KINDS = {
    "account": "account",
    "user": "user",
    "partition": "partition",
    "gpu_type": "GPU type",
    "qos": "QOS",
    "size": "GPUs a job",
}
_MAX_GROUPS, _MAX_DIFFERENCES = 10, 8


def group_name(by: str, name: str) -> str:
    """A group of jobs as a sentence names it, such as "account bio" or "jobs of 2 GPUs"."""
    if by == "size":
        return "jobs of 1 GPU" if name == "1" else f"jobs of {name} GPUs"
    return f"{GROUP_KINDS[by]} {name}" if name else f"jobs with no {GROUP_KINDS[by]}"


def first_groups(effects: Sequence[GroupEffect], most: int) -> str:
    """The first few groups, and a count of the rest. Kinds overlap, so only one is shown."""
    preferred = ["account", "partition", "user", *GROUP_KINDS]
    by = min((one.by for one in effects), key=preferred.index, default="")
    each = [
        f"{group_name(by, one.name)} ({counted(one.jobs, 'job')}, "
        f"{sooner_or_later(one.jct_change_s)})"
        for one in effects
        if one.by == by
    ]
    return first_few(each, most)


def sooner_or_later(change_s: float) -> str:
    """A change in when jobs finish, such as "5.0 min sooner"."""
    if abs(change_s) < 0.5:
        return "no change"
    return f"{format_duration(abs(change_s))} {'later' if change_s > 0 else 'sooner'}"


def about_scatter(scatter_s: float) -> str:
    """A sentence on how far chance alone moves the average wait."""
    return (
        f"Chance alone moves the average wait by up to about {format_duration(scatter_s)}, as "
        f"found by changing each run time by up to {JITTER:.0%}."
    )


def print_cluster_comparison(found: ClusterComparison) -> None:
    """Print the answer of a comparison of clusters, and then its tables."""
    terminal.say_answer(answer(found))
    terminal.say("", basis_of(found))
    terminal.print_table(clusters_grid(found))
    for proposal in found.proposals:
        terminal.say(f"Winners and losers, with {proposal.name}:", style="bold")
        for grid in effect_grids(proposal.groups, _MAX_GROUPS):
            terminal.print_table(grid)
    terminal.print_notes("Assumed:", found.assumptions)


def answer(found: ClusterComparison) -> list[str]:
    """The verdict on the proposal with the shortest wait, any doubt, and then each proposal."""
    said: list[str] = []
    for proposal in sorted(found.proposals, key=lambda one: one.times.avg_wait_s):
        said += _about_proposal(proposal, found)
    if critical := cautions(mismatch_causes(found)):
        said[:0] = [
            "The replay does not match the log. So what follows may not come true.",
            *critical,
        ]
    said += cautions(major_warnings(found, found.skipped_by_reason, found.jobs))
    if found.baseline_check.matches is None:
        said += cautions([UNCHECKED])
    return said


def _about_proposal(new: ClusterResult, found: ClusterComparison) -> Iterator[str]:
    today, scatter_s = found.today, found.scatter_s
    before_s, after_s = today.times.avg_wait_s, new.times.avg_wait_s
    before, after = format_duration(before_s), format_duration(after_s)
    said = f"With {new.name}, the average wait is predicted to go from {before} to {after}."
    if extra := new.monthly_cost - today.monthly_cost:
        cost = money(abs(extra), found.currency)
        said += f" It costs {cost} a month {'more' if extra > 0 else 'less'}."
    yield said
    listed = first_few(new.differences, _MAX_DIFFERENCES) or "nothing"
    yield f"What differs from {today.name}: {listed}."
    later_s = new.times.avg_jct_s - today.times.avg_jct_s
    if is_noticed(later_s - after_s + before_s, before_s):  # the run times change too
        yield f"Jobs finish {sooner_or_later(later_s)}."
    if 0 < abs(after_s - before_s) <= scatter_s:
        scatter = about_scatter(scatter_s)
        yield from cautions([Diagnostic("report.maybe_chance", WARNING, scatter=scatter)])
    sides = winners_and_losers(new.groups, found.baseline_check)
    winners, losers = (first_groups(own, 3) or "no group" for own in sides)
    yield f"Who gains: {winners}. Who loses: {losers}."
    yield from cautions(
        Diagnostic("report.refused_jobs", WARNING, cluster=new.name, jobs=count, reason=why)
        for why, count in new.refused_by_reason.items()
    )


def basis_of(found: ClusterComparison) -> str:
    """What was replayed, and whether today's cluster then matches the log."""
    said = f"Simulated: {jobs_of_log(found)}, as they asked, under {found.policy}."
    if found.baseline_check.matches:
        logged = format_duration(found.baseline_check.logged_wait_s)
        said += f" On today's cluster that matches the log, where they waited {logged}."
    return said


def clusters_grid(found: ClusterComparison) -> Grid:
    """Each cluster's size, cost and times."""
    rows = []
    for one in (found.today, *found.proposals):
        name = f"{one.name} (today)" if one is found.today else one.name
        times_s = one.times.avg_wait_s, one.times.p99_wait_s, one.times.avg_jct_s
        rows.append(
            [
                name,
                f"{one.gpus:,}",
                money(one.monthly_cost, found.currency),
                *map(format_duration, times_s),
            ]
        )
    times = ["average\nwait", "99th-percentile\nwait", "average\ncompletion"]
    return Grid(["cluster", "GPUs", "cost a\nmonth", *times], rows, left=1)


def effect_grids(effects: Sequence[GroupEffect], max_rows: int) -> Iterator[Grid]:
    """A table for each kind of group. Of many, it has those that gain and lose the most."""
    shown = []
    for by, title in GROUP_KINDS.items():
        groups = [one for one in effects if one.by == by]
        rows = list(map(_effect_row, groups))
        if len(rows) > max_rows:
            rows = rows[: max_rows // 2] + rows[-(max_rows // 2) :]
            title += f" ({len(rows)} of {len(groups):,})"
        if len(groups) > 1 and rows not in shown:
            shown.append(rows)
            yield Grid([title, "jobs", "wait today", "wait then", "they finish", ""], rows, left=1)


def _effect_row(effect: GroupEffect) -> list[str]:
    waits = format_duration(effect.today_wait_s), format_duration(effect.avg_wait_s)
    outcome = "loses" if effect.jct_change_s > 0 else "gains"
    finish = sooner_or_later(effect.jct_change_s), outcome if effect.is_noticed else ""
    return [effect.name or "(none)", f"{effect.jobs:,}", *waits, *finish]
