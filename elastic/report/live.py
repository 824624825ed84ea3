"""A live run: its table of jobs, its changes as they happen, and its result."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich import box
from rich.live import Live
from rich.table import Table

from elastic.common.phrases import counted, first_few
from elastic.live.edits import HOW_TO_GO_ON
from elastic.live.endings import tail_of
from elastic.live.queue import JobRow
from elastic.live.reporting import Results
from elastic.live.results import RunOutcome
from elastic.report import terminal
from elastic.report.grid import Grid
from elastic.report.replay import print_outcome
from elastic.report.units import long_time, percent

_REDRAW_S = 0.5
_DRAWING_SHARE, _DRAWING_SHARE_AFTER_NEWS = 0.005, 0.1  # of a core
_LAST_LINES, _LINE_CHARACTERS = 10, 300
_MOST_RESULTS, _RESULT_CHARACTERS = 12, 40
_ORDER = ("saving", "running", "queued", "edited", "paused", "waiting", "failed", "not run")


def jobs_grid(rows: Sequence[JobRow], device: str = "cuda") -> Grid:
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
            r.name,
            r.state,
            f"{r.gpus or ''}",
            percent(r.share_done, 0),
            long_time(r.finishes_in_s),
            r.slurm_id or "",
            *(_result(r.results.get(name)) for name in reported),
            r.reason * (r.state != "finished"),
        )
        for r in rows
    ]
    return Grid(headers, cells, left=len(headers))


def _result_names(results: Iterable[Results]) -> list[str]:
    """The first few, since a table has room for no more. JSON has them all."""
    return list(dict.fromkeys(name for own in results for name in own))[:_MOST_RESULTS]


def _result(value: float | str | None) -> str:
    if value is None:
        return ""
    return f"{value:.6g}" if isinstance(value, float) else _clipped(str(value))


def _clipped(text: str, most: int = _RESULT_CHARACTERS) -> str:
    """Its end is kept, which in a log is the latest."""
    return text if len(text) <= most else f"...{text[-most:]}"


class Display:
    """On a terminal, a table that is redrawn. Elsewhere, a line for each change."""

    def __init__(self, live: Live | None, device: str) -> None:
        self._live, self._device, self._drawn_s = live, device, 0.0
        self._screen = live.console if live else None
        self._drawing_s, self._has_news = 0.0, False

    def warn(self, text: str) -> None:
        terminal.tell(text, screen=self._screen)

    def change(self, row: JobRow) -> None:
        self._has_news = True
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
                terminal.tell(f"    {_clipped(line, _LINE_CHARACTERS)}", screen=self._screen)

    def tick(self, rows: Callable[[], list[JobRow]]) -> None:
        share = _DRAWING_SHARE_AFTER_NEWS if self._has_news else _DRAWING_SHARE
        pause_s = max(_REDRAW_S, self._drawing_s / share)
        if not self._live or time.monotonic() < self._drawn_s + pause_s:
            return
        began_s, self._has_news = time.process_time(), False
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
        self._drawing_s = time.process_time() - began_s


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
    if names := _result_names(outcome.results.values()):
        cells = [
            (job, *(_result(own.get(name)) for name in names))
            for job, own in outcome.results.items()
        ]
        terminal.print_table(["job", *map(_clipped, names)], cells, left=1)
    for failure in outcome.failures:
        terminal.say(f"{failure['name']} {failure['reason']}. Its log is {failure['log']}")
    if outcome.failures:
        terminal.say("To run one again, edit it in the file, or use `elastic jobs retry`.")
    for reason, jobs in _by_reason(outcome.not_run).items():
        terminal.say(f"Not run: {first_few(jobs)} ({reason}).")
    for reason, jobs in _by_reason(outcome.waiting).items():
        terminal.say(f"Still waiting: {first_few(jobs)} ({reason}).")
    if outcome.waiting:
        terminal.say(f"For an edited job, {HOW_TO_GO_ON}. Then run this command again.")
    terminal.say(f"The report, trace, decisions, measurements and logs are in {outcome.state}")


def _by_reason(jobs: Iterable[dict[str, str]]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for job in jobs:
        names.setdefault(job["reason"], []).append(job["name"])
    return names
