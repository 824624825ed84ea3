"""The outcome of a replay or of a live run, for the terminal."""

from collections.abc import Iterator

from elastic.common.diagnostics import ASSUMPTION, KEY_ASSUMPTION, WARNING, Diagnostic
from elastic.common.formatting import counted, figure, format_duration, percent
from elastic.live.outcome import RunOutcome
from elastic.profiles.measurements import device_count
from elastic.report import terminal
from elastic.report.cautions import cautions, major_assumptions, major_warnings
from elastic.report.grid import Grid
from elastic.sched import Outcome

# The simulated wait gets a warning if it differs from the logged one by this factor and this time.
_NOTABLE_GAP = 2
_LEAST_GAP_S = 60


def print_outcome(outcome: Outcome) -> None:
    """Print the verdict, the cautions, the setting, the table of metrics and the assumptions."""
    terminal.say_answer([*outcome_answer(outcome), setting_of(outcome)])
    terminal.print_table(metrics_grid(outcome))
    if outcome.metrics.worst_job is not None:
        terminal.say(f"Job with the worst slowdown: {outcome.metrics.worst_job}")
    terminal.print_notes("Assumed:", outcome.select(ASSUMPTION))


def outcome_answer(outcome: Outcome) -> list[str]:
    """How long jobs took, and the doubts about that."""
    m, verdict = outcome.metrics, "No job completed."
    if m.completed:
        how = "Under" if isinstance(outcome, RunOutcome) else "In a replay under"
        verdict = (
            f"{how} {outcome.policy}, {counted(m.completed, 'job')} completed, in "
            f"{format_duration(m.avg_jct_s)} on average, of which "
            f"{format_duration(m.avg_wait_s)} was waiting."
        )
    return [verdict, *cautions(major_diagnostics(outcome)), *_about_team(outcome)]


def _about_team(outcome: Outcome) -> Iterator[str]:
    """How long the jobs of the elastic accounts took, if any were named."""
    if (team := outcome.team) and team.team_jct_s is not None:
        rest = ""
        if team.others_jct_s is not None:
            rest = f", and all others {format_duration(team.others_jct_s)}"
        yield (
            f"The elastic accounts' jobs took {format_duration(team.team_jct_s)} on average{rest}. "
            "For what they gain over today, give the same accounts to `elastic compare`."
        )


def major_diagnostics(outcome: Outcome) -> Iterator[Diagnostic]:
    """The assumptions and warnings that could undo a replay's figures, and so stand beside them."""
    m = outcome.metrics
    yield from major_assumptions(outcome)
    yield from major_warnings(outcome, outcome.skipped_by_reason, m.jobs)
    if m.dropped:
        how = "declined" if m.declined == m.dropped else "dropped"
        yield Diagnostic("report.dropped_jobs", WARNING, jobs=m.dropped, how=how)
    late = m.deadlines - m.deadlines_met - m.dropped
    if outcome.policy.partition(":")[0] == "deadline" and late > 0:
        yield Diagnostic("report.late_jobs", WARNING, jobs=late)
    if counts := [f"{n:,} {how}" for how, n in _unfinished(outcome).items()]:
        yield Diagnostic("report.unfinished_jobs", WARNING, counts=counts)
    if outcome.is_size_assumed:
        yield Diagnostic("report.assumed_size", KEY_ASSUMPTION, gpus=outcome.gpus, source="demand")
    if outcome.policy == "slurm" and outcome.logged_wait_s is not None and m.completed:
        less_s, more_s = sorted([outcome.logged_wait_s, m.avg_queue_s or 0])
        if more_s > max(_NOTABLE_GAP * less_s, less_s + _LEAST_GAP_S):
            waits_s = {"logged_s": outcome.logged_wait_s, "simulated_s": m.avg_queue_s}
            yield Diagnostic("report.unlike_the_log", WARNING, **waits_s)


def setting_of(outcome: Outcome) -> str:
    """One line that says which policy ran on which cluster, and with what restart delays."""
    if isinstance(outcome, RunOutcome):
        return f"Ran: {outcome.policy} on {device_count(outcome.gpus, outcome.device)}"
    delay = f"a restart delay of {outcome.restart_delay_s:g} s"
    if measured := outcome.restart_delay_s_by_profile:
        delay = "the restart delays that the profiles measured"
        if len(measured) < len(outcome.jobs_by_profile):
            delay += f", or else {outcome.restart_delay_s:g} s"
    if outcome.own_restart_delays:
        is_every_job = outcome.own_restart_delays == outcome.metrics.jobs - outcome.metrics.skipped
        delay = "each job's own restart delay" + ("" if is_every_job else f", or else {delay}")
    return (
        f"Simulated: {outcome.policy} on {outcome.gpus:,} GPUs, {outcome.gpus_per_node} a node, "
        f"with {delay}"
    )


def metrics_grid(outcome: Outcome) -> Grid:
    """The table of an outcome's metrics, without the rows that do not apply to it."""
    m, is_simple = outcome.metrics, outcome.is_bound_simple
    bound = "no schedule is below, by the simple bound" if is_simple else "no schedule is below"
    is_cpu = isinstance(outcome, RunOutcome) and outcome.device == "cpu"
    hours = f"{m.gpu_hours:,.1f}" if m.gpu_hours >= 10 else f"{m.gpu_hours:.3f}"
    rows = [
        ("Jobs", f"{m.jobs:,}", ""),
        ("  completed", f"{m.completed:,}", ""),
        *((f"  {how}", f"{n:,}", "") for how, n in _unfinished(outcome).items()),
        ("  preempted and cancelled", f"{m.preempted:,}" if m.preempted else "", ""),
        ("  dropped", f"{m.dropped:,}", ""),
        ("    of those, declined", f"{m.declined:,}" if m.declined else "", ""),
        *((f"  skipped: {why}", f"{n:,}", "") for why, n in outcome.skipped_by_reason.items()),
        _time_row("Completion time, average", m.avg_jct_s),
        _time_row(f"  {bound}", outcome.lower_bound_jct_s),
        _time_row("  each job alone", None if is_simple else outcome.alone_jct_s),
        _time_row("  median", m.p50_jct_s),
        _time_row("  99th percentile", m.p99_jct_s),
        _time_row("Queueing time, average", m.avg_queue_s),
        _time_row("  99th percentile", m.p99_queue_s),
        _time_row("  average in the log", outcome.logged_wait_s),
        ("  of that, given by holds", percent(outcome.held_share or None), ""),
        _time_row("Waiting, with pauses, average", m.avg_wait_s),
        _time_row("Makespan", m.makespan_s),
        ("Worker-hours" if is_cpu else "GPU-hours", hours, ""),
        ("Utilisation", percent(m.utilisation), ""),
        ("SJS efficiency", "" if m.sjs_efficiency is None else f"{m.sjs_efficiency:.3f}", ""),
        ("Drop ratio", percent(m.drop_ratio), ""),
        ("Restarts", f"{m.restarts:,}", ""),
        ("Calls that the rules declined", f"{outcome.declined_calls or ''}", ""),
        ("Slowdown, median", figure(m.p50_slowdown), ""),
        ("  99th percentile", figure(m.p99_slowdown), ""),
        ("  worst", figure(m.max_slowdown), ""),
        ("Deadlines met", f"{m.deadlines_met:,} of {m.deadlines:,}" if m.deadlines else "", ""),
    ]
    return Grid(["", "", ""], [row for row in rows if row[1]], left=1)


def _unfinished(outcome: Outcome) -> dict[str, int]:
    """How many of a live run's jobs did not finish, for each reason that any had."""
    if not isinstance(outcome, RunOutcome):
        return {}
    counts = {"failed": outcome.failed, "cancelled": outcome.cancelled}
    counts |= {"not run": len(outcome.not_run), "still waiting": len(outcome.waiting)}
    return {how: count for how, count in counts.items() if count}


def _time_row(label: str, time_s: float | None) -> tuple[str, str, str]:
    """A time in seconds, and in larger units too if it is long. None leaves the row empty."""
    if time_s is None:
        return label, "", ""
    return label, f"{time_s:,.1f} s", format_duration(time_s) if time_s >= 120 else ""
