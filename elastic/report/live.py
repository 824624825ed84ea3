"""A live run: its table of jobs, its changes as they happen, and its result."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich import box
from rich.live import Live
from rich.table import Table

from elastic.live.endings import tail_of
from elastic.live.queue import JobRow
from elastic.live.results import RunOutcome
from elastic.phrases import counted
from elastic.report import terminal
from elastic.report.grid import Grid
from elastic.report.replay import print_outcome
from elastic.report.units import long_time, percent

_REDRAW_S = 0.5
_LAST_LINES = 10
_ORDER = ("saving", "running", "queued", "paused", "waiting", "failed")


def jobs_grid(rows: Sequence[JobRow], device: str = "cuda") -> Grid:
    headers = [
        "job",
        "state",
        "workers" if device == "cpu" else "GPUs",
        "done",
        "predicted\nto end in",
        "Slurm job",
        "latest change",
    ]
    cells = [
        (
            r.name,
            r.state,
            f"{r.gpus or ''}",
            percent(r.share_done, 0),
            long_time(r.finishes_in_s),
            r.slurm_id or "",
            r.reason * (r.state != "finished"),
        )
        for r in rows
    ]
    return Grid(headers, cells, left=len(headers))


class Display:
    """On a terminal, a table that is redrawn. Elsewhere, a line for each change."""

    def __init__(self, live: Live | None, device: str) -> None:
        self._live, self._device, self._drawn_s = live, device, 0.0
        self._screen = live.console if live else None

    def warn(self, text: str) -> None:
        terminal.tell(text, screen=self._screen)

    def change(self, row: JobRow) -> None:
        if row.state == "failed" or not self._live:
            noun = "worker" if self._device == "cpu" else "GPU"
            where = f" on {counted(row.gpus, noun)}" * bool(row.gpus)
            why = f": {row.reason}" * (row.reason not in ("", row.state))
            terminal.tell(
                f"{time.strftime('%H:%M:%S')} {row.name} {row.state}{where}{why}",
                screen=self._screen,
            )
        if row.state == "failed":
            for line in tail_of(Path(row.log), 0).splitlines()[-_LAST_LINES:]:
                terminal.tell(f"    {line}", screen=self._screen)

    def tick(self, rows: Callable[[], list[JobRow]]) -> None:
        if not self._live or time.monotonic() < self._drawn_s + _REDRAW_S:
            return
        self._drawn_s, room = time.monotonic(), max(1, self._live.console.height - 7)
        listed = sorted(rows(), key=lambda row: (*_ORDER, row.state).index(row.state))
        grid = jobs_grid(listed[:room], self._device)
        shown = grid.filled_columns()
        table = Table(
            box=box.SIMPLE_HEAD,
            pad_edge=False,
            caption=f"and {len(listed) - room:,} more" * (len(listed) > room),
        )
        for at in shown:
            table.add_column(grid.headers[at], no_wrap=at < shown[-1])
        for cells in grid.rows:
            table.add_row(*(terminal.plain(cells[at]) for at in shown))
        self._live.update(table, refresh=True)


@contextmanager
def display(device: str) -> Iterator[Display]:
    if not (screen := terminal.console(stderr=True)).is_terminal:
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
    print_outcome(outcome)
    for failure in outcome.failures:
        terminal.say(f"{failure['name']} {failure['reason']}. Its log is {failure['log']}")
    if outcome.failures:
        terminal.say("To run one again, edit it in the file, or use `elastic jobs retry`.")
    terminal.say(f"The report, trace, decisions, measurements and logs are in {outcome.state}")
