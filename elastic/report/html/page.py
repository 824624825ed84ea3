"""A page of sections, and writing it with all that it needs inside."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os.path import expanduser
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from elastic import __version__
from elastic.common.diagnostics import Diagnostic
from elastic.common.files import StrPath, atomic_writer
from elastic.report.cautions import Caution
from elastic.report.grid import Grid
from elastic.report.html.charts import Chart
from elastic.report.html.columns import columns_of
from elastic.report.terminal import printable


@dataclass(frozen=True)
class Section:
    title: str
    caption: str = ""
    """How to read what follows."""
    charts: Sequence[Chart] = ()
    grids: Sequence[Grid] = ()
    notes: Sequence[str] = ()
    code: Sequence[str] = ()
    """Lines of commands, for the reader to copy."""


@dataclass(frozen=True)
class Page:
    title: str
    answer: Sequence[str]
    basis: str
    """What the figures are: simulated, predicted or measured, and of what."""
    sections: Sequence[Section]
    assumptions: Sequence[str | Diagnostic]
    warnings: Sequence[str | Diagnostic] = ()


def write_page(page: Page, path: StrPath, command: str | None) -> None:
    page, command = _without_home(page, command)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) in (str, Caution) else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    templates.globals.update(columns_of=columns_of)
    templates.tests["caution"] = lambda line: isinstance(line, Caution)
    text = templates.get_template("page.html").render(
        page=page, command=command, version=__version__, plotly=get_plotlyjs()
    )
    with atomic_writer(Path(path)) as stream:
        stream.write(text)


def _without_home(page: Page, command: str | None) -> tuple[Page, str | None]:
    """A path through the home folder would name the user."""
    home = re.compile(rf"(?<![^\s=])('?){re.escape(expanduser('~'))}/")  # noqa: PTH111

    def shortened(lines: Sequence[str | Diagnostic]) -> list[str]:
        texts = [(line, home.sub(r"~/\1", str(line))) for line in lines]
        return [Caution(text) if isinstance(line, Caution) else text for line, text in texts]

    basis, line = shortened([page.basis, command or ""])
    return replace(
        page,
        answer=shortened(page.answer),
        basis=basis,
        assumptions=shortened(page.assumptions),
        warnings=shortened(page.warnings),
    ), line
