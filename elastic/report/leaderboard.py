"""The autoscaling benchmark's verdicts and tables, for the terminal and for the HTML page."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from statistics import fmean

from elastic.bench import Entry, Estimate, Leaderboard, Verdict
from elastic.bench.leaderboard import MIN_WORK_DONE, SIGNIFICANCE_LEVEL
from elastic.bench.metrics import SLA_TARGET, meets_sla
from elastic.common.diagnostics import ASSUMPTION, WARNING, Diagnostic
from elastic.common.formatting import (
    change,
    counted,
    figure,
    format_duration,
    more_or_less,
    percent,
)
from elastic.common.money import money
from elastic.report import terminal
from elastic.report.cautions import Caution, cautions, major_assumptions
from elastic.report.grid import Grid

COST_CAPTION = (
    f"The cheapest is first, but each point of SLA attainment under {SLA_TARGET:.0%} weighs as 10% "
    "more cost, compounded. In brackets are 95% intervals over the seeds. Any changes are against "
    "the best rule, paired by seed. The "
    "clairvoyant knows the future, and is not ranked. Gap closed is an agent's saving, as a share "
    "of the clairvoyant's."
)
WINNERS_CAPTION = (
    "The SLA is the share of jobs that meet their deadlines. The first is set against the best "
    "rule, or against the runner-up. p is the chance of so large a lead by luck: Wilcoxon's, with "
    "Holm's correction among the agents."
)
_AGENTS = {
    "fixed": "a rule that keeps one size",
    "hpa": "a rule that tracks a target utilisation, as Kubernetes does",
    "spark": "a rule that adds workers while tasks wait and drops idle ones, as Spark does",
    "planner": "elastic's own, which orders just enough workers for every deadline",
    "ppo": "a policy that was learned by reinforcement",
    "random": "picks a size at random",
    "llm": "asks a language model",
    "clairvoyant": "knows the future. It shows what could be reached, and is not ranked",
}
USES_CAPTION = (
    "Where the worker-hours went. Work is what the jobs would take on one worker each, and width "
    "is what they waste on more. Orders are workers on their way."
)
BEHAVIOUR_CAPTION = (
    "Delays run from a change in demand to the agent's action, and to the workers arriving or "
    "leaving. Faithful is how often a signal that a reason cites really changes the action. "
    "Explained is how often all of them do, and the reason changes too."
)


def _whole_percent(share: float | None) -> str:
    return percent(share, 0)


_USE_HEADERS = {
    "work": "work",
    "width": "width",
    "restart": "restarts",
    "order": "orders",
    "idle": "idle",
}
_BEHAVIOUR_COLUMNS: dict[str, tuple[str, str, Callable[[float], str]]] = {
    "changes\nanswered": ("responsiveness", "answered", _whole_percent),
    "up:\naction": ("responsiveness", "up_action_s", format_duration),
    "up:\nworkers": ("responsiveness", "up_capacity_s", format_duration),
    "down:\naction": ("responsiveness", "down_action_s", format_duration),
    "actions\nan hour": ("responsiveness", "decisions_per_hour", figure),
    "reversals\nan hour": ("oscillation", "reversals_per_hour", figure),
    "capacity\nCV": ("oscillation", "capacity_cv", figure),
    "with a\nreason": ("interpretability", "with_reason", _whole_percent),
    "faithful": ("interpretability", "faithfulness", _whole_percent),
    "consistent": ("interpretability", "consistency", _whole_percent),
    "explained": ("interpretability", "explained", _whole_percent),
    "bad\nreplies": ("interpretability", "bad_replies", lambda count: figure(count or None)),
}
"""For each header: the axis, the measure, and how to format its mean."""


def print_leaderboard(board: Leaderboard) -> None:
    """Print the verdicts and cautions, then the three tables, and then the assumptions."""
    if not board.entries:
        return
    terminal.say_answer(leaderboard_answer(board))
    terminal.print_table(winners_grid(board))
    terminal.say(WINNERS_CAPTION)
    terminal.print_notes("The agents:", agents_in_words(board))
    terminal.say(f"Simulated, on {counted(board.seeds, 'seed')}. {COST_CAPTION}")
    terminal.print_table(cost_grid(board))
    terminal.say(USES_CAPTION)
    terminal.print_table(uses_grid(board))
    terminal.say(BEHAVIOUR_CAPTION)
    terminal.print_table(behaviour_grid(board))
    terminal.print_notes("Assumed:", board.select(ASSUMPTION))


def leaderboard_answer(board: Leaderboard) -> list[str]:
    """The verdict over all the workloads, and the doubts about it."""
    if not board.verdicts:
        return ["No agent finished.", *leaderboard_cautions(board)]
    winners = Counter(verdict.winner for verdict in board.verdicts if verdict.winner)
    ((agent, count),) = (winners or Counter(one.first for one in board.verdicts)).most_common(1)
    where = (
        f"{count} of {len(board.verdicts)} workloads"
        if board.verdicts[1:]
        else board.verdicts[0].workload
    )
    verdict = (
        f"{agent} wins on {where}."
        if winners
        else f"No agent wins clearly. {agent} is first on {where}."
    )
    own = [one for one in board.verdicts if one.first == agent and (one.winner or not winners)]
    if changes := [one for one in (cost_change(board, one) for one in own) if one is not None]:
        rival = "the best rule" if all(one.rival == one.best_rule for one in own) else "its rival"
        verdict += f" There it costs {more_or_less(fmean(changes))} {rival}."
    if not all(one.meets_sla for one in own):
        verdict += " But it misses too many deadlines."
    return [verdict, *leaderboard_cautions(board)]


def _entry(board: Leaderboard, workload: str, agent: str) -> Entry:
    return next(one for one in board.entries if (one.workload, one.agent) == (workload, agent))


def cost_change(board: Leaderboard, verdict: Verdict) -> float | None:
    """The first agent's cost on a workload against its rival's, as a share. None with no rival."""
    if verdict.rival is None:
        return None
    own, rivals = (
        _entry(board, verdict.workload, agent).mean("cost", "total")
        for agent in (verdict.first, verdict.rival)
    )
    return own / rivals - 1 if rivals else 0.0


def winners_grid(board: Leaderboard) -> Grid:
    """The table of who came first on each workload, by how much, and how surely."""
    rows = []
    for verdict in board.verdicts:
        p, rival = verdict.p, verdict.rival and _entry(board, verdict.workload, verdict.rival)
        row = {
            "workload": verdict.workload,
            "first": verdict.first,
            "a sure win": _sureness(verdict),
            "against": verdict.rival or "",
            "cost": change(cost_change(board, verdict)),
            "SLA": _attainment(_entry(board, verdict.workload, verdict.first)),
            "the rival's\nSLA": _attainment(rival) if rival else "",
            "p": "" if p is None else f"{p:.3f}" if p >= 0.001 else "< 0.001",
        }
        rows.append(row)
    return Grid.of(rows, left=4) if rows else Grid([], [])


def _sureness(verdict: Verdict) -> str:
    if verdict.winner:
        return "yes"
    if verdict.rival is None:
        return "no: it is alone"
    if verdict.p is None:
        return "no: one seed"
    return f"not over {verdict.close_second}" if verdict.p <= SIGNIFICANCE_LEVEL else "no"


def agents_in_words(board: Leaderboard) -> list[str]:
    """What each built-in agent of a leaderboard does."""
    names = dict.fromkeys(entry.agent.partition(":")[0] for entry in entries_and_references(board))
    return [f"{name}: {_AGENTS[name]}." for name in names if name in _AGENTS]


def _attainment(entry: Entry) -> str:
    """An entry's attainment as a percentage. A miss is never rounded up to the target."""
    share = entry.mean("sla", "attainment")
    return percent(share if meets_sla(share) else min(share, SLA_TARGET - 0.001))


def leaderboard_cautions(board: Leaderboard) -> list[Caution]:
    """All that could undo the ranking, as lines to stand beside it."""
    diagnostics = [*major_assumptions(board), *failure_warnings(board)]
    undone = [
        f"{entry.agent} on {entry.workload} ({_whole_percent(1 - entry.mean('sla', 'work_done'))})"
        for entry in entries_and_references(board)
        if entry.mean("sla", "work_done") < MIN_WORK_DONE
    ]
    if undone:
        diagnostics.append(Diagnostic("report.work_undone", WARNING, agents=undone))
    return cautions(diagnostics)


def failure_warnings(board: Leaderboard) -> Iterator[Diagnostic]:
    """A warning for each agent that failed a run, or that ran out of its budget."""
    if spent := sum(run["out_of_budget"] for run in board.runs):
        yield Diagnostic("report.budget_spent", WARNING, runs=spent)
    failures_by_agent = defaultdict(list)
    for run in board.failures:
        failures_by_agent[run["agent"]].append(run)
    for runs in failures_by_agent.values():
        yield Diagnostic("report.agent_failed", WARNING, runs=len(runs), **runs[0])


def entries_and_references(board: Leaderboard) -> list[Entry]:
    """All the entries by workload, with the clairvoyant's after those of the agents."""
    return sorted(board.entries + board.references, key=lambda e: board.classes.index(e.workload))


def cost_grid(board: Leaderboard) -> Grid:
    """The table of each agent's cost and attainment, and their changes against the best rule."""
    rows = []
    for entry in entries_and_references(board):
        against_rule = [""] * 3
        if versus := entry.versus:
            against_rule = [
                _with_interval(versus.cost_change, change),
                f"{100 * versus.sla_change.mean:+.1f}",
                _gap_closed(entry),
            ]
        own = [
            _with_interval(entry.axes["cost"]["total"], money),
            figure(entry.mean("cost", "worker_hours")),
            _with_interval(entry.axes["sla"]["attainment"], percent),
            _mean(entry.axes["sla"]["p95_jct_s"], format_duration),
        ]
        rows.append([entry.workload, entry.agent, *own, *against_rule])
    headers = ["workload", "agent", "cost of\na run", "worker-\nhours", "SLA", "completion,\n95%"]
    return Grid([*headers, "cost change", "SLA,\npoints", "gap\nclosed"], rows, left=2)


def uses_grid(board: Leaderboard) -> Grid:
    """The table of the share of each agent's worker-hours that went on each use."""
    rows = []
    for entry in entries_and_references(board):
        total, row = entry.mean("cost", "worker_hours"), [entry.workload, entry.agent]
        for use in _USE_HEADERS:
            hours = entry.mean("cost", f"{use}_hours")
            # Adding 0.0 keeps a tiny negative share from showing as -0%.
            row.append(_whole_percent(round(hours / total, 2) + 0.0) if total else "")
        rows.append(row)
    return Grid(["workload", "agent", *_USE_HEADERS.values()], rows, left=2)


def behaviour_grid(board: Leaderboard) -> Grid:
    """The table of each agent's responsiveness, oscillation and interpretability."""
    rows, columns = [], _BEHAVIOUR_COLUMNS.values()
    for entry in board.entries:
        cells = [_mean(entry.axes[axis][name], formatter) for axis, name, formatter in columns]
        rows.append([entry.workload, entry.agent, *cells])
    return Grid(["workload", "agent", *_BEHAVIOUR_COLUMNS], rows, left=2)


def _gap_closed(entry: Entry) -> str:
    if entry.gap_closed is None:
        return ""
    if entry.gap_closed <= 0:
        return "none"
    share = _whole_percent(entry.gap_closed)
    return share if meets_sla(entry.mean("sla", "attainment")) else f"{share}, below SLA"


def _mean(estimate: Estimate | None, formatter: Callable[[float], str]) -> str:
    return formatter(estimate.mean) if estimate else ""


def _with_interval(estimate: Estimate | None, formatter: Callable[[float], str]) -> str:
    if estimate is None:
        return ""
    mean, low, high = map(formatter, (estimate.mean, estimate.low, estimate.high))
    return mean if low == high else f"{mean} ({low} to {high})"
