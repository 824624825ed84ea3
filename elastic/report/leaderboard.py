"""The benchmark's leaderboard."""

from collections import defaultdict
from collections.abc import Callable

from elastic.bench import Entry, Estimate, Leaderboard
from elastic.bench.leaderboard import SLA_TARGET
from elastic.phrases import counted, first_few
from elastic.report import terminal
from elastic.report.doubts import cautions, doubts_in, other_assumptions
from elastic.report.grid import Grid
from elastic.report.units import change, figure, long_time, percent

RANKING = (
    f"The cheapest is first, but each point of SLA attainment under {SLA_TARGET:.0%} weighs as 10% "
    "more cost. In brackets are 95% intervals over the seeds. The changes are against the best "
    "rule, paired by seed; p is Wilcoxon's, with Holm's correction."
)
OTHER_AXES = (
    "Delays run from a change in demand to the agent's action, and to the workers arriving or "
    "leaving. Faithful is how often a signal that a reason cites really changes the action."
)
_CHANCE = 0.05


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
    ("bad\nreplies", "interpretability", "bad_replies", lambda count: figure(count or None)),
]


def print_leaderboard(found: Leaderboard) -> None:
    if not found.entries:
        return
    for sentence in verdict(found) + cautions_of(found):
        terminal.say(sentence, "bold")
    terminal.say(f"Simulated, on {counted(found.seeds, 'seed')}. {RANKING}")
    terminal.print_table(*cost_grid(found.entries))
    terminal.say(OTHER_AXES)
    terminal.print_table(*behaviour_grid(found.entries))
    terminal.print_notes("Assumed:", other_assumptions(found))


def verdict(found: Leaderboard) -> list[str]:
    firsts = defaultdict(list)
    for workload in found.classes:
        if best := next((e for e in found.entries if e.workload == workload), None):
            firsts[best.agent].append(workload)
    return [f"{agent} ranks first on {', '.join(names)}." for agent, names in firsts.items()]


def cautions_of(found: Leaderboard) -> list[str]:
    firsts = {entry.workload: entry for entry in reversed(found.entries)}
    close = [
        workload
        for workload in found.classes
        if workload in firsts
        and (versus := firsts[workload].versus)
        and not min(versus.cost_p, versus.sla_p) <= _CHANCE
    ]
    chance = (
        f"On {first_few(close)}, the lead over the best rule could be chance: p is over "
        f"{_CHANCE:g}, on {counted(found.seeds, 'seed')}. Give more --seeds."
    )
    return cautions([*doubts_in(found), *failure_notes(found), *[chance] * bool(close)])


def failure_notes(found: Leaderboard) -> list[str]:
    by_agent = defaultdict(list)
    for run in found.failures:
        by_agent[run["agent"]].append(run)
    spent = sum(bool(run.get("out_of_budget")) for run in found.runs)
    return [f"llm spent its budget in {counted(spent, 'run')}, and then held its size."] * bool(
        spent
    ) + [
        f"{agent} failed {counted(len(runs), 'run')}, and is not ranked on their workloads. "
        f"On {runs[0]['workload']}, seed {runs[0]['seed']}: {runs[0]['error']}."
        for agent, runs in by_agent.items()
    ]


def cost_grid(entries: list[Entry]) -> Grid:
    rows = []
    for entry in entries:
        against = ["", "", "", ""]
        if versus := entry.versus:
            against = [
                _with_interval(versus.cost_change, change),
                f"{versus.cost_p:.3f}",
                f"{100 * versus.sla_change.mean:+.1f}",
                f"{versus.sla_p:.3f}",
            ]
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
    return Grid([*headers, "cost change", "p", "SLA,\npoints", "p"], rows, left=2)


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
