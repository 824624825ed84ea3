"""Printing to the terminal. Users' text is never taken for markup or control codes."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from elastic.common.diagnostics import Diagnostic
from elastic.report.cautions import skip_notices, split_answer
from elastic.report.grid import Grid

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_PIPE_WIDTH = 200
_LOG_EVERY_S = 60


def console(*, stderr: bool = False) -> Console:
    """A console on standard output or error. In a pipe or a log, it does not fold long lines."""
    stream = sys.stderr if stderr else sys.stdout
    return Console(stderr=stderr, highlight=False, width=None if stream.isatty() else _PIPE_WIDTH)


def printable(text: str) -> str:
    """The text with each control character spelled out as Python's escape for it."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def plain(text: str, style: str = "") -> Text:
    """The text for Rich to show literally, in one of its styles."""
    return Text(printable(text), style)


def say(*lines: str, style: str = "") -> None:
    """Print lines of the answer on standard output."""
    for line in lines:
        console().print(plain(line, style), soft_wrap=True)


def say_answer(lines: Sequence[str]) -> None:
    """Print an answer: its verdict and its first caution in bold, and below those the rest."""
    opening, rest = split_answer(lines)
    say(*opening, style="bold")
    if rest:
        say("", *rest)


def tell(*lines: str, label: str = "", style: str = "", screen: Console | None = None) -> None:
    """Print lines on standard error, each after a `label` in the given `style`.

    While a live display is shown, pass that display's console as `screen`.
    """
    for line in lines:
        text = Text.assemble((f"{label}: " if label else "", style), plain(line))
        (screen or console(stderr=True)).print(text, soft_wrap=True)


def warn(*warnings: str | Diagnostic, screen: Console | None = None) -> None:
    """Print warnings on standard error, or on the `screen` of a live display."""
    tell(*map(str, warnings), label="warning", style="yellow", screen=screen)


def warn_about_log(
    warnings: Iterable[str | Diagnostic], skipped: Mapping[str, int], jobs: int
) -> None:
    """Print the warnings on standard error, and then why any of a log's `jobs` were skipped."""
    warn(*warnings, *skip_notices(skipped, jobs))


def print_result(result: Any, print_text: Callable[[Any], None], *, as_json: bool) -> None:
    """Print a command's result: its `summary()` as JSON, or else in words by `print_text`."""
    if as_json:
        print_json(result.summary())
    else:
        print_text(result)


def print_json(content: Any) -> None:
    """Print JSON on standard output. NaN is refused, since what is unknown must be None."""
    print(json.dumps(content, indent=2, allow_nan=False))


def print_table(grid: Grid, *, stderr: bool = False) -> None:
    """Print a table, leaving out any column that is empty."""
    shown = grid.filled_columns()
    table = Table(
        box=box.SIMPLE_HEAD, collapse_padding=True, show_header=any(grid.headers), pad_edge=False
    )
    for column in shown:
        header = Text("\n".join(map(printable, grid.headers[column].split("\n"))))
        table.add_column(header, justify="left" if column < grid.left else "right", overflow="fold")
    for row in grid.rows:
        table.add_row(*(plain(row[column]) for column in shown))
    # A folded figure is unreadable, so a narrow terminal gets long lines instead.
    screen = console(stderr=stderr)
    screen.width = max(screen.width, _PIPE_WIDTH)
    screen.print(table)


def print_notes(title: str, notes: Iterable[str | Diagnostic]) -> None:
    """Print notes as a list under a title, or nothing if there are none."""
    if lines := list(notes):
        say(title, style="bold")
        for line in lines:
            say(f"- {line}")


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Show progress on standard error, through the callback of `(done, total)` that this yields.

    A terminal gets a bar, and a pipe or a log gets a line each minute.
    """
    screen = console(stderr=True)
    if not screen.is_terminal:
        yield _progress_log(label)
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = (label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=screen, transient=True, refresh_per_second=4) as bar:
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
