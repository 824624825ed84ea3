"""The parts of an HTML report, and writing one as a file that holds its own scripts and styles."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import expanduser
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from elastic import __version__
from elastic.common.diagnostics import Diagnostic
from elastic.common.files import StrPath, atomic_writer
from elastic.report.cautions import Caution, split_answer
from elastic.report.grid import Grid
from elastic.report.html.charts import Chart
from elastic.report.terminal import printable

_WRAP_LETTERS = 16  # longer text in a cell or a header may wrap
_LETTER_EMS, _PADDING_EMS = 0.72, 0.8  # of the widest usual font, in bold


@dataclass(frozen=True)
class Section:
    """A titled part of a page. It shows its charts, tables, code and notes, in that order."""

    title: str
    caption: str = ""
    """A few sentences on how to read the section."""
    charts: Sequence[Chart] = ()
    grids: Sequence[Grid] = ()
    notes: Sequence[str] = ()
    code: Sequence[str] = ()
    """Lines of commands, for the reader to copy."""
    is_part: bool = False
    """Whether it is a part of the section before, and so has a smaller title."""


@dataclass(frozen=True)
class Page:
    """A whole report: its verdict, its first chart, the rest of the answer, and the sections."""

    title: str
    answer: Sequence[str]
    """The verdict, and then the rest. Only it and the first `Caution` precede the first chart."""
    basis: str
    """What the figures are: simulated, predicted or measured, and of what."""
    sections: Sequence[Section]
    assumptions: Sequence[str | Diagnostic]
    warnings: Sequence[str | Diagnostic] = ()


def write_page(page: Page, path: StrPath, command: str | None) -> None:
    """Render a page to `path`. The `command` that made it is shown at the foot, if it is given."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) in (str, Caution) else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    templates.globals.update(columns_of=_columns_of, version=__version__, plotly=get_plotlyjs())
    templates.filters["without_home"] = _without_home
    templates.tests["caution"] = lambda line: isinstance(line, Caution)
    opening, rest = split_answer(page.answer)
    lead = next((section for section in page.sections if section.charts), None)
    parts = {"opening": opening, "rest": rest, "lead": lead, "command": command}
    text = templates.get_template("page.html").render(page=page, **parts)
    with atomic_writer(Path(path)) as stream:
        stream.write(text)


def _without_home(line: str | Diagnostic) -> str:
    """The line with `~` for the home folder in any path, which would otherwise name the user."""
    home = rf"(?<![^\s=])('?){re.escape(expanduser('~'))}/"  # noqa: PTH111
    return re.sub(home, r"~/\1", str(line))


@dataclass(frozen=True)
class _Column:
    """How the page's template lays out one column of a table."""

    index: int
    header: str
    is_text: bool
    classes: str
    """Its CSS classes. A `name` column identifies the row, and stays in view when scrolling."""
    letters: int
    """The least width at which it reads well."""

    @property
    def ems(self) -> float:
        return _LETTER_EMS * self.letters + _PADDING_EMS


def _columns_of(grid: Grid) -> list[_Column]:
    columns = []
    for position, index in enumerate(grid.filled_columns()):
        words, cells = grid.headers[index].split(), [row[index] for row in grid.rows]
        widths = [min(len(word), _WRAP_LETTERS) for word in words]
        is_text = index < grid.left
        if is_text:
            widths += [min(len(cell), _WRAP_LETTERS) for cell in cells]
            classes = "text name" if position <= 1 else "text"
        else:
            # A figure may break only before its interval, as in 1.5 (1.2 to 1.9).
            widths += [len(part) for cell in cells for part in re.split(r" (?=\()", cell)]
            classes = "name" if position == 0 else ""
        columns.append(_Column(index, " ".join(words), is_text, classes, max(widths)))
    return columns
