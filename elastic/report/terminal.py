"""Printing to the terminal. Users' text is never taken for markup or control codes."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from elastic.common.diagnostics import Diagnostic
from elastic.report.grid import Grid

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_PIPE_WIDTH = 200
_LOG_EVERY_S = 60


def console(*, stderr: bool = False) -> Console:
    """In a pipe or a log, lines are not folded to a terminal's width."""
    stream = sys.stderr if stderr else sys.stdout
    return Console(stderr=stderr, highlight=False, width=None if stream.isatty() else _PIPE_WIDTH)


def printable(text: str) -> str:
    return _CONTROL.sub(lambda code: repr(code[0])[1:-1], text)


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def say(text: str, style: str = "") -> None:
    console().print(plain(text, style), soft_wrap=True)


def tell(text: str, label: str = "", style: str = "", screen: Console | None = None) -> None:
    """A line on standard error. Under a live display, give that display's `screen`."""
    line = Text.assemble((f"{label}: " if label else "", style), plain(text))
    (screen or console(stderr=True)).print(line, soft_wrap=True)


def warn(text: str | Diagnostic, screen: Console | None = None) -> None:
    tell(str(text), "warning", "yellow", screen)


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2, allow_nan=False))


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], left: int = 0, *, stderr: bool = False
) -> None:
    """The first `left` columns are text; the rest are figures. A column with none is left out."""
    cells = list(rows)
    shown = Grid(headers, cells).filled_columns()
    table = Table(
        box=box.SIMPLE_HEAD, collapse_padding=True, show_header=any(headers), pad_edge=False
    )
    for at in shown:
        table.add_column(
            Text("\n".join(map(printable, headers[at].split("\n")))),
            justify="left" if at < left else "right",
            overflow="fold",
        )
    for row in cells:
        table.add_row(*(plain(row[at]) for at in shown))
    # A folded figure is unreadable, so a narrow terminal gets long lines instead.
    screen = console(stderr=stderr)
    screen.width = max(screen.width, _PIPE_WIDTH)
    screen.print(table)


def print_notes(title: str, notes: Iterable[str | Diagnostic]) -> None:
    if lines := list(notes):
        say(title, "bold")
        for line in lines:
            say(f"- {line}")


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """A callback of (done, total). It draws a bar on a terminal, and elsewhere logs at times."""
    screen = console(stderr=True)
    if not screen.is_terminal:
        yield _progress_log(label)
        return
    from rich import progress

    columns = (
        label,
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=screen, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _progress_log(label: str) -> Callable[[int, int], None]:
    last_s = time.monotonic()

    def log(done: int, total: int) -> None:
        nonlocal last_s
        if time.monotonic() - last_s >= _LOG_EVERY_S:
            last_s = time.monotonic()
            tell(f"{label}: {done:,} of {total:,}")

    return log
