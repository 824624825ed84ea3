"""The benchmark's leaderboard."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from elastic.bench import Entry, Estimate, Leaderboard, Verdict
from elastic.bench.leaderboard import CHANCE, MOSTLY_DONE
from elastic.bench.scoring import SLA_TARGET, meets_sla
from elastic.common.diagnostics import ASSUMPTION, WARNING, Diagnostic
from elastic.common.phrases import counted
from elastic.report import terminal
from elastic.report.cautions import Caution, cautions, major_assumptions
from elastic.report.grid import Grid
from elastic.report.units import change, figure, long_time, percent

RANKING = (
    f"The cheapest is first, but each point of SLA attainment under {SLA_TARGET:.0%} weighs as 10% "
    "more cost, compounded. In brackets are 95% intervals over the seeds. Any changes are against "
    "the best rule, paired by seed; p is Wilcoxon's, with Holm's correction among the agents. The "
    "clairvoyant knows the future, and is not ranked. Gap closed is an agent's saving, as a share "
    "of the clairvoyant's."
)
USES = (
    "Where the worker-hours went. Work is what the jobs would take on one worker each, and width "
    "is what they waste on more. Orders are workers on their way."
)
OTHER_AXES = (
    "Delays run from a change in demand to the agent's action, and to the workers arriving or "
    "leaving. Faithful is how often a signal that a reason cites really changes the action. "
    "Explained is how often all of them do, and the reason changes too."
)
_USES = {"work": "work", "width": "width", "restart": "restarts", "order": "orders", "idle": "idle"}


def _whole(share: float | None) -> str:
    return percent(share, 0)


_COLUMNS: list[tuple[str, str, str, Callable[[float | None], str]]] = [
    ("changes\nanswered", "responsiveness", "answered", _whole),
    ("up:\naction", "responsiveness", "up_action_s", long_time),
    ("up:\nworkers", "responsiveness", "up_capacity_s", long_time),
    ("down:\naction", "responsiveness", "down_action_s", long_time),
    ("actions\nan hour", "responsiveness", "decisions_per_hour", figure),
    ("reversals\nan hour", "oscillation", "reversals_per_hour", figure),
    ("capacity\nCV", "oscillation", "capacity_cv", figure),
    ("with a\nreason", "interpretability", "with_reason", _whole),
    ("faithful", "interpretability", "faithfulness", _whole),
    ("consistent", "interpretability", "consistency", _whole),
    ("explained", "interpretability", "explained", _whole),
    ("bad\nreplies", "interpretability", "bad_replies", lambda count: figure(count or None)),
]


def print_leaderboard(found: Leaderboard) -> None:
    if not found.entries:
        return
    for sentence in [*verdict(found), *cautions_of(found)]:
        terminal.say(sentence, "bold")
    terminal.say(f"Simulated, on {counted(found.seeds, 'seed')}. {RANKING}")
    terminal.print_table(*cost_grid(found))
    terminal.say(USES)
    terminal.print_table(*uses_grid(found))
    terminal.say(OTHER_AXES)
    terminal.print_table(*behaviour_grid(found.entries))
    terminal.print_notes("Assumed:", found.select(ASSUMPTION))


def verdict(found: Leaderboard) -> list[str]:
    entries = {(entry.workload, entry.agent): entry for entry in found.entries}
    return [
        _in_words(
            one, entries[one.workload, one.first], entries.get((one.workload, one.rival or ""))
        )
        for one in found.verdicts
    ]


def _attained(share: float) -> str:
    """A miss is never rounded up to the target."""
    return percent(share if meets_sla(share) else min(share, SLA_TARGET - 0.001))


def _in_words(verdict: Verdict, first: Entry, rival: Entry | None) -> str:
    def named(agent: str) -> str:
        return agent + " (the best rule)" * (agent == verdict.best_rule)

    attained = _attained(first.mean("sla", "attainment"))
    met = f"{'met' if verdict.meets_sla else 'missed'} the SLA, at {attained}"
    if rival is None:
        return f"{verdict.workload}: only {first.agent} is ranked. It {met}."
    ours, theirs = (one.mean("cost", "total") for one in (first, rival))
    more = ours / theirs - 1 if theirs else 0.0
    lead = (
        f"{abs(more):.0%} {'more' if more > 0 else 'less'} than"
        if abs(more) >= 0.005
        else "about the same as"
    )
    costs = f"cost {lead} {named(rival.agent)}"
    if not meets_sla(theirs := rival.mean("sla", "attainment")):
        costs += f", which missed the SLA at {_attained(theirs)}"
    if verdict.p is None:
        said = f"{named(first.agent)} {met}, and {costs}"
        return f"{verdict.workload}: one seed shows no winner. {said}."
    p = f"p = {verdict.p:.3f}" if verdict.p >= 0.001 else "p < 0.001"
    how = f"wins by a significant lead ({p})"
    if verdict.p > CHANCE:
        how = f"is first, but its lead is not significant ({p})"
    elif verdict.close_second:
        how = f"is first. It leads the rules significantly ({p}), but not {verdict.close_second}"
    return f"{verdict.workload}: {named(first.agent)} {how}. It {met}, and {costs}."


def cautions_of(found: Leaderboard) -> list[Caution]:
    """All that could undo the ranking, as lines to stand beside it."""
    major = [*major_assumptions(found), *failure_warnings(found)]
    if undone := [
        f"{entry.agent} on {entry.workload} ({_whole(1 - done)})"
        for entry in with_references(found)
        if (done := entry.mean("sla", "work_done")) < MOSTLY_DONE
    ]:
        major.append(Diagnostic("report.work_undone", WARNING, agents=undone))
    return cautions(major)


def failure_warnings(found: Leaderboard) -> Iterator[Diagnostic]:
    """A warning for each agent that failed a run, or that ran out of its budget."""
    by_agent = defaultdict(list)
    for run in found.failures:
        by_agent[run["agent"]].append(run)
    if spent := sum(bool(run.get("out_of_budget")) for run in found.runs):
        yield Diagnostic("report.budget_spent", WARNING, runs=spent)
    for runs in by_agent.values():
        yield Diagnostic("report.agent_failed", WARNING, runs=len(runs), **runs[0])


def cost_grid(found: Leaderboard) -> Grid:
    rows = []
    for entry in with_references(found):
        against = ["", "", "", ""]
        if versus := entry.versus:
            against = [
                _with_interval(versus.cost_change, change),
                f"{versus.cost_p:.3f}",
                f"{100 * versus.sla_change.mean:+.1f}",
                f"{versus.sla_p:.3f}",
            ]
        against.append(_gap(entry))
        cost, sla = entry.axes["cost"], entry.axes["sla"]
        rows.append(
            [
                entry.workload,
                entry.agent,
                _with_interval(cost["total"], figure),
                figure(entry.mean("cost", "worker_hours")),
                _with_interval(sla["attainment"], percent),
                long_time(sla["p95_jct_s"].mean if sla["p95_jct_s"] else None),
                *against,
            ]
        )
    headers = ["workload", "agent", "cost", "worker-\nhours", "SLA", "completion,\n95%"]
    return Grid([*headers, "cost change", "p", "SLA,\npoints", "p", "gap\nclosed"], rows, left=2)


def with_references(found: Leaderboard) -> list[Entry]:
    """Each after its workload's agents."""
    return sorted(found.entries + found.references, key=lambda e: found.classes.index(e.workload))


def _gap(entry: Entry) -> str:
    if entry.gap_closed is None or not entry.versus:
        return ""
    if entry.gap_closed <= 0:
        return "none"
    is_below = not meets_sla(entry.mean("sla", "attainment"))
    return _whole(entry.gap_closed) + ", below SLA" * is_below


def uses_grid(found: Leaderboard) -> Grid:
    def cell(entry: Entry, use: str) -> str:
        total = entry.mean("cost", "worker_hours")
        return _whole(round(entry.mean("cost", f"{use}_hours") / total, 2) + 0.0) if total else ""

    rows = [[e.workload, e.agent, *(cell(e, use) for use in _USES)] for e in with_references(found)]
    return Grid(["workload", "agent", *_USES.values()], rows, left=2)


def behaviour_grid(entries: list[Entry]) -> Grid:
    def cell(found: Estimate | None, spell: Callable[[float | None], str]) -> str:
        return spell(found.mean) if found else ""

    rows = [
        [
            e.workload,
            e.agent,
            *(cell(e.axes[axis][name], spell) for _, axis, name, spell in _COLUMNS),
        ]
        for e in entries
    ]
    return Grid(["workload", "agent", *(heading for heading, *_ in _COLUMNS)], rows, left=2)


def _with_interval(found: Estimate | None, spell: Callable[[float], str]) -> str:
    if found is None:
        return ""
    mean, low, high = map(spell, (found.mean, found.low, found.high))
    return mean if low == high else f"{mean} ({low} to {high})"
