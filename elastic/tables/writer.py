"""Writing CSV that a spreadsheet can open safely."""

import csv
import math
from collections.abc import Iterable, Mapping
from typing import TextIO

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_table(stream: TextIO, columns: Mapping[str, Iterable[str | float]]) -> None:
    """NaN is an empty cell, and text that would run as a formula gets a leading apostrophe."""
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(zip(*(map(_cell, column) for column in columns.values()), strict=True))


def _cell(value: str | float) -> str:
    if isinstance(value, str):
        return f"'{value}" if value.startswith(_FORMULA_STARTS) else value
    return "" if math.isnan(value) else repr(value).removesuffix(".0")
