"""A job's checkpoints. One gets its name only when it is whole, and the last one goes only then."""

import json
import os
import shutil
from collections.abc import Collection
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from elastic.common.errors import InputError
from elastic.live.training.shares import Position

FORMAT_VERSION = 2
_POSITION = "position.json"
_FIRST = "."
"""The first training's checkpoints lie in the job's own folder, and others' in subfolders."""


class Checkpoint(NamedTuple):
    folder: Path
    position: Position
    format_version: int
    ranks: int = 0
    """That saved it. Version 1 does not say."""
    is_finished: bool = False
    fingerprint: str | None = None
    """What told its training from the script's others, before either had taken a step."""


def latest_in(folder: Path) -> Checkpoint | None:
    if not (whole := sorted(folder.glob("step-*"))):
        return None
    said = json.loads((whole[-1] / _POSITION).read_text())
    if said["format_version"] > FORMAT_VERSION:
        raise InputError(f"{whole[-1]} was saved by a newer elastic. Upgrade.")
    position = Position(**{name: said.pop(name) for name in asdict(Position())})
    return Checkpoint(whole[-1], position, **said)


def subfolder_for(root: Path, name: str | None, fingerprint: str, taken: Collection[str]) -> str:
    """Where one of a script's trainings keeps its checkpoints. `taken` are the earlier ones'.

    Those that look alike take their folders in order. So a script that passes over its finished
    folds still finds the right one, if the folds differ in their seeds or their settings.
    """
    if name is not None:
        if (subfolder := f"named-{quote(name, safe='')}") in taken:
            raise InputError(f"Two trainings have the name {name}. Give each its own.")
        return subfolder
    numbered = sorted(root.glob("training-*"), key=lambda path: (len(path.name), path.name))
    saved = {
        subfolder: checkpoint
        for subfolder in (_FIRST, *(path.name for path in numbered))
        if (checkpoint := latest_in(root / subfolder))
    }
    for subfolder, checkpoint in saved.items():
        if subfolder not in taken and checkpoint.fingerprint == fingerprint:
            return subfolder
    # A script's only training is the same one, even if it draws its seed anew at each start.
    if not taken and list(saved) == [_FIRST] and not saved[_FIRST].is_finished:
        return _FIRST
    candidates = (f"training-{number}" if number > 1 else _FIRST for number in count(1))
    return next(one for one in candidates if one not in taken and one not in saved)


def draft_in(folder: Path) -> Path:
    return folder / "draft"


def discard_draft(folder: Path) -> None:
    shutil.rmtree(draft_in(folder), ignore_errors=True)


def commit(folder: Path, position: Position, **facts: Any) -> None:
    """Make the draft the latest checkpoint. `facts` are the last fields of a `Checkpoint`."""
    draft, said = draft_in(folder), {"format_version": FORMAT_VERSION, **asdict(position), **facts}
    (draft / _POSITION).write_text(json.dumps(said))
    for path in (*draft.rglob("*"), draft):
        _flush(path)
    older, suffix = list(folder.glob("step-*")), "-finished" if facts["is_finished"] else ""
    draft.rename(folder / f"step-{position.steps:012}{suffix}")
    _flush(folder)
    for path in older:
        shutil.rmtree(path, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
