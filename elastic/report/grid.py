"""A table of finished text, which the terminal and the HTML page both show."""

from collections.abc import Sequence
from typing import NamedTuple


class Grid(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: int = 0
    """So many of the first columns are text; the rest are figures."""

    def filled_columns(self) -> list[int]:
        """A column with nothing in it is not shown."""
        return [at for at in range(len(self.headers)) if any(row[at] for row in self.rows)]
