"""A table of finished text, which the terminal and the HTML page both show."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Grid(NamedTuple):
    """A table's headers and rows, with every cell already formatted."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: int = 0
    """The number of leading columns that hold text, and are aligned left. The rest are figures."""

    @staticmethod
    def of(rows: Sequence[Mapping[str, str]], left: int = 0) -> "Grid":
        """A table from one or more rows, each of which maps the same headings to its cells."""
        return Grid(list(rows[0]), [list(row.values()) for row in rows], left)

    def filled_columns(self) -> list[int]:
        """The indices of the columns that have a cell with text. Only those are shown."""
        return [index for index in range(len(self.headers)) if any(row[index] for row in self.rows)]
