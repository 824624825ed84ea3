"""How a page lays out the columns of a grid."""

import re
from dataclasses import dataclass

from elastic.report.grid import Grid

_WRAPS_FROM_LETTERS = 16
_LETTER_EMS, _PADDING_EMS = 0.72, 0.8  # of the widest usual type, in bold


@dataclass(frozen=True)
class Column:
    at: int
    header: str
    is_text: bool
    is_name: bool
    """Whether it says which row this is, and so stays in view as the table scrolls."""
    letters: int
    """The least width at which it reads well."""

    @property
    def classes(self) -> str:
        return " ".join(["text"] * self.is_text + ["name"] * self.is_name)

    @property
    def ems(self) -> float:
        return _LETTER_EMS * self.letters + _PADDING_EMS


def columns_of(grid: Grid) -> list[Column]:
    columns = []
    for place, at in enumerate(grid.filled_columns()):
        is_text, heading = at < grid.left, grid.headers[at].split()
        cells = [row[at] for row in grid.rows]
        # Text may break anywhere, and a figure only before its interval.
        whole = [] if is_text else [part for cell in cells for part in re.split(r" (?=\()", cell)]
        widths = [min(len(text), _WRAPS_FROM_LETTERS) for text in heading + cells * is_text]
        letters = max([*widths, *map(len, whole)], default=0)
        is_name = place == 0 or (place == 1 and is_text)
        columns.append(Column(at, " ".join(heading), is_text, is_name, letters))
    return columns
