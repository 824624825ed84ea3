"""Writing CSV that a spreadsheet can open safely, and that reads back the same."""

import math
import re
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import TextIO

FORMULA = re.compile(r"'*[=+\-@\t\r]")
_NEEDS_QUOTES = re.compile(r'[,;"\t\r\n]|^#')  # a spreadsheet may split at ; and # starts a comment


def write_table(stream: TextIO, columns: Mapping[str, Iterable[str | float]]) -> None:
    """NaN is an empty cell, and text that would run as a formula gets a leading apostrophe."""
    cells = (map(_cell, chain([name], column)) for name, column in columns.items())
    stream.writelines(",".join(row) + "\n" for row in zip(*cells, strict=True))


def _cell(value: str | float) -> str:
    if not isinstance(value, str):
        return "" if math.isnan(value) else repr(value).removesuffix(".0")
    text = f"'{value}" if FORMULA.match(value) else value
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
