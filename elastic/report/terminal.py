"""Printing to the terminal. Users' text is never taken for markup or control codes."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_PIPE_WIDTH = 200


def console(*, stderr: bool = False) -> Console:
    """In a pipe or a log, lines are not folded to a terminal's width."""
    stream = sys.stderr if stderr else sys.stdout
    return Console(stderr=stderr, highlight=False, width=None if stream.isatty() else _PIPE_WIDTH)


def plain(text: str, style: str = "") -> Text:
    return Text(_CONTROL.sub(lambda code: repr(code[0])[1:-1], text), style)


def say(text: str, style: str = "") -> None:
    console().print(plain(text, style), soft_wrap=True)


def tell(text: str, label: str = "", style: str = "", screen: Console | None = None) -> None:
    """A line on standard error. Under a live display, give that display's `screen`."""
    line = Text.assemble((f"{label}: " if label else "", style), plain(text))
    (screen or console(stderr=True)).print(line, soft_wrap=True)


def warn(text: str, screen: Console | None = None) -> None:
    tell(text, "warning", "yellow", screen)


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2, allow_nan=False))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], left: int = 0) -> None:
    """The first `left` columns are text; the rest are figures. A column with none is left out."""
    cells = list(rows)
    shown = [at for at in range(len(headers)) if any(row[at] for row in cells)]
    table = Table(
        box=box.SIMPLE_HEAD, collapse_padding=True, show_header=any(headers), pad_edge=False
    )
    for at in shown:
        table.add_column(
            Text(headers[at]), justify="left" if at < left else "right", overflow="fold"
        )
    for row in cells:
        table.add_row(*(plain(row[at]) for at in shown))
    # A folded figure is unreadable, so a narrow terminal gets long lines instead.
    screen = console()
    screen.width = max(screen.width, _PIPE_WIDTH)
    screen.print(table)


def print_notes(title: str, notes: Iterable[str]) -> None:
    if lines := list(notes):
        say(title, "bold")
        for line in lines:
            say(f"- {line}")
