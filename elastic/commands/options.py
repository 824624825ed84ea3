"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from elastic.errors import InputError

PROFILES = Path("profiles")

Profiles = Annotated[
    Path, typer.Option(metavar="DIR", help="The folder of measurements and profiles.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")]


def counts(option: str, text: str | None) -> list[int] | None:
    if text is None:
        return None
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise InputError(
            f"{option} {text} is not a list of whole numbers. Write it as 1,2,4."
        ) from None


def check_outputs(source: Path, **outputs: Path | None) -> None:
    """Refuse, before any work, a path that would fail or would destroy another file of the run."""
    taken = {source.resolve()}
    for name, path in outputs.items():
        if path is None:
            continue
        option = f"--{name.replace('_', '-')} {path}"
        if path.is_dir():
            raise InputError(f"{option} is a folder. Name a file.")
        if path.resolve() in taken:
            raise InputError(f"{option} would overwrite another file of this run. Choose another.")
        taken.add(path.resolve())
