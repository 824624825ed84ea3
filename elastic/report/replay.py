"""The outcome of a replay."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from elastic.report import terminal
from elastic.report.units import figure, long_time, percent
from elastic.sched import Outcome


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """A callback of (done, total) that draws a bar, if standard error is a terminal."""
    screen = terminal.console(stderr=True)
    if not screen.is_terminal:
        yield None
        return
    from rich.progress import Progress

    with Progress(console=screen, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def print_outcome(outcome: Outcome) -> None:
    m = outcome.metrics
    terminal.say(
        f"Simulated: {outcome.policy} on {outcome.gpus:,} GPUs, {outcome.gpus_per_node} a node, "
        f"with a restart delay of {outcome.restart_delay_s:g} s",
        "bold",
    )
    rows = [
        ("Jobs", f"{m.jobs:,}", ""),
        ("  completed", f"{m.completed:,}", ""),
        ("  dropped", f"{m.dropped:,}", ""),
        *((f"  skipped: {why}", f"{n:,}", "") for why, n in outcome.skipped_by_reason.items()),
        _time_row("Completion time, average", m.avg_jct_s),
        _time_row("  median", m.p50_jct_s),
        _time_row("  99th percentile", m.p99_jct_s),
        _time_row("Queueing time, average", m.avg_queue_s),
        _time_row("  99th percentile", m.p99_queue_s),
        _time_row("Makespan", m.makespan_s),
        ("GPU-hours", f"{m.gpu_hours:,.{1 if m.gpu_hours >= 10 else 3}f}", ""),
        ("Utilisation", percent(m.utilisation), ""),
        ("SJS efficiency", "" if m.sjs_efficiency is None else f"{m.sjs_efficiency:.3f}", ""),
        ("Drop ratio", percent(m.drop_ratio), ""),
        ("Restarts", f"{m.restarts:,}", ""),
        ("Slowdown, median", figure(m.p50_slowdown), ""),
        ("  99th percentile", figure(m.p99_slowdown), ""),
        ("  worst", figure(m.max_slowdown), ""),
        ("Deadlines met", f"{m.deadlines_met:,} of {m.deadlines:,}" if m.deadlines else "", ""),
    ]
    terminal.print_table(["", "", ""], (row for row in rows if row[1]), left=1)
    if m.worst_job is not None:
        terminal.say(f"Job with the worst slowdown: {m.worst_job}")
    terminal.print_notes("Assumed:", outcome.assumptions)


def _time_row(label: str, time_s: float | None) -> tuple[str, str, str]:
    if time_s is None:
        return label, "", ""
    return label, f"{time_s:,.1f} s", long_time(time_s) if time_s >= 120 else ""
