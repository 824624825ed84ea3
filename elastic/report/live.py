"""A live run: its table of jobs, its changes as they happen, and its result."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich import box
from rich.live import Live
from rich.table import Table

from elastic.common.formatting import counted, first_few, format_duration, percent
from elastic.live.edits import HELD_JOB_ADVICE
from elastic.live.mailbox import Results, read_tail
from elastic.live.outcome import RunOutcome
from elastic.live.queue import JobRow
from elastic.report import terminal
from elastic.report.grid import Grid
from elastic.report.replay import print_outcome

_REDRAW_S = 0.5
# The share of a core that drawing the table may take: usually, and after a job has changed.
_IDLE_CPU_SHARE, _CHANGED_CPU_SHARE = 0.005, 0.1
_LOG_LINES, _LINE_CHARACTERS = 10, 300
_MAX_RESULTS, _RESULT_CHARACTERS = 12, 40
_STATE_ORDER = "saving", "running", "queued", "edited", "paused", "waiting", "failed", "not run"


def jobs_grid(rows: Sequence[JobRow], device: str = "cuda") -> Grid:
    """The table of a run's jobs, with a column for each result that any has reported."""
    reported = _result_names(row.results for row in rows)
    headers = [
        "job",
        "state",
        "workers" if device == "cpu" else "GPUs",
        "done",
        "predicted\nto end in",
        "Slurm job",
        *map(_clipped, reported),
        "latest change",
    ]
    cells = [
        (
            row.name,
            row.state,
            f"{row.gpus or ''}",
            percent(row.share_done, 0),
            format_duration(row.finishes_in_s),
            row.slurm_id or "",
            *(_result_cell(row.results.get(name)) for name in reported),
            "" if row.state == "finished" else row.reason,
        )
        for row in rows
    ]
    return Grid(headers, cells, left=len(headers))


def _result_names(results: Iterable[Results]) -> list[str]:
    """The names of the first few results, since a table has room for no more."""
    return list(dict.fromkeys(name for own in results for name in own))[:_MAX_RESULTS]


def _result_cell(value: float | str | None) -> str:
    if value is None:
        return ""
    return f"{value:.6g}" if isinstance(value, float) else _clipped(str(value))


def _clipped(text: str, most: int = _RESULT_CHARACTERS) -> str:
    """Shorten text to its last characters, which in a log are the latest."""
    return text if len(text) <= most else f"...{text[-most:]}"


class Display:
    """Shows a run as it goes: a table that is redrawn on a terminal, or else a line a change."""

    def __init__(self, live: Live | None, device: str) -> None:
        self._live, self._device, self._drawn_s = live, device, 0.0
        self._screen = live.console if live else None
        self._drawing_s, self._has_changed = 0.0, False

    def warn(self, text: str) -> None:
        """Print a notice, above the table if there is one."""
        terminal.tell(text, screen=self._screen)

    def change(self, row: JobRow) -> None:
        """Note that a job has changed. A failure is always printed, with the end of its log."""
        self._has_changed = True
        if row.state == "failed" or not self._live:
            noun = "worker" if self._device == "cpu" else "GPU"
            where = f" on {counted(row.gpus, noun)}" if row.gpus else ""
            why = "" if row.reason in ("", row.state) else f": {row.reason}"
            self.warn(f"{time.strftime('%H:%M:%S')} {row.name} {row.state}{where}{why}")
        if row.state == "failed":
            for line in read_tail(Path(row.log)).splitlines()[-_LOG_LINES:]:
                self.warn(f"    {_clipped(line, _LINE_CHARACTERS)}")

    def tick(self, rows: Callable[[], list[JobRow]]) -> None:
        """Redraw the table, unless it is too soon. The longer that takes, the rarer it is."""
        share = _CHANGED_CPU_SHARE if self._has_changed else _IDLE_CPU_SHARE
        pause_s = max(_REDRAW_S, self._drawing_s / share)
        if not self._live or time.monotonic() < self._drawn_s + pause_s:
            return
        began_s, self._has_changed = time.process_time(), False
        self._drawn_s, room = time.monotonic(), max(1, self._live.console.height - 7)
        listed = sorted(rows(), key=lambda row: (*_STATE_ORDER, row.state).index(row.state))
        grid = jobs_grid(listed[:room], self._device)
        shown = grid.filled_columns()
        caption = f"and {len(listed) - room:,} more" if len(listed) > room else ""
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, caption=caption)
        for at in shown:
            table.add_column(grid.headers[at], no_wrap=at < shown[-1])
        for cells in grid.rows:
            table.add_row(*(terminal.plain(cells[at]) for at in shown))
        self._live.update(table, refresh=True)
        self._drawing_s = time.process_time() - began_s


@contextmanager
def display(device: str) -> Iterator[Display]:
    """Yield a `Display` on standard error, whose table is gone when the block ends."""
    screen = terminal.console(stderr=True)
    if not screen.is_terminal:
        yield Display(None, device)
        return
    with Live(
        console=screen,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as live:
        yield Display(live, device)


def print_run(outcome: RunOutcome) -> None:
    """Print a finished run's metrics and results, and what to do about jobs that did not finish."""
    print_outcome(outcome)
    if names := _result_names(outcome.results.values()):
        cells = [
            (job, *(_result_cell(own.get(name)) for name in names))
            for job, own in outcome.results.items()
        ]
        terminal.print_table(Grid(["job", *map(_clipped, names)], cells, left=1))
    for failure in outcome.failures:
        terminal.say(f"{failure['name']} {failure['reason']}. Its log is {failure['log']}")
    if outcome.failures:
        terminal.say("To run one again, edit it in the file, or use `elastic jobs retry`.")
    _print_by_reason("Not run", outcome.not_run)
    _print_by_reason("Still waiting", outcome.waiting)
    if outcome.waiting:
        terminal.say(f"For an edited job, {HELD_JOB_ADVICE}. Then run this command again.")
    terminal.say(f"The report, trace, decisions, measurements and logs are in {outcome.state}")


def _print_by_reason(title: str, jobs: Iterable[dict[str, str]]) -> None:
    names: dict[str, list[str]] = {}
    for job in jobs:
        names.setdefault(job["reason"], []).append(job["name"])
    for reason, own in names.items():
        terminal.say(f"{title}: {first_few(own)} ({reason}).")
