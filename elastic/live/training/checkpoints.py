"""The folders of a job's checkpoints, whichever framework fills them.

A checkpoint is written into `draft`, and is renamed `step-N` only when it is whole. The one before
it is deleted only then. It holds `position.json`, a `rank-N.pt` from each rank, and the framework's
own files. A script's first training keeps it in the job's folder, and any others in subfolders.
"""

import json
import os
import shutil
from collections.abc import Collection
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from elastic.common.errors import InputError
from elastic.live.training.ranks import Ranks
from elastic.live.training.sampler import Position

FORMAT_VERSION = 2
DRAFT = "draft"
_POSITION_FILE = "position.json"
_FIRST_SUBFOLDER = "."


class Checkpoint(NamedTuple):
    """A checkpoint's folder, and what its `position.json` says."""

    folder: Path
    position: Position
    format_version: int
    ranks: int = 0
    """The count of ranks that saved it. Version 1 does not say."""
    is_finished: bool = False
    fingerprint: str | None = None
    """A digest of the seed and settings that tell its training from the script's others."""

    def rank_for(self, ranks: Ranks) -> int:
        """The rank whose saved state this process takes: its own, or after a resize the first's."""
        return ranks.rank if ranks.count == self.ranks else 0


def find_latest(folder: Path) -> Checkpoint | None:
    """The latest whole checkpoint in one training's folder, if there is one."""
    latest = max(folder.glob("step-*"), default=None)
    if latest is None:
        return None
    fields = json.loads((latest / _POSITION_FILE).read_text())
    if fields["format_version"] > FORMAT_VERSION:
        raise InputError(f"{latest} was saved by a newer elastic. Upgrade.")
    position = Position(**{name: fields.pop(name) for name in asdict(Position())})
    return Checkpoint(latest, position, **fields)


def choose_subfolder(root: Path, name: str | None, fingerprint: str, taken: Collection[str]) -> str:
    """Where one of a script's trainings keeps its checkpoints. `taken` are the earlier ones'.

    Those that look alike take their folders in order. So a script that skips its finished folds
    still finds the right one, if the folds differ in their seeds or their settings.
    """
    if name is not None:
        subfolder = f"named-{quote(name, safe='')}"
        if subfolder in taken:
            raise InputError(f"Two trainings have the name {name}. Give each its own.")
        return subfolder
    numbered = sorted(root.glob("training-*"), key=lambda path: (len(path.name), path.name))
    saved = {}
    for subfolder in (_FIRST_SUBFOLDER, *(path.name for path in numbered)):
        if checkpoint := find_latest(root / subfolder):
            saved[subfolder] = checkpoint
    for subfolder, checkpoint in saved.items():
        if subfolder not in taken and checkpoint.fingerprint == fingerprint:
            return subfolder
    # A script's only training is the same one, even if it draws its seed anew at each start.
    if not taken and list(saved) == [_FIRST_SUBFOLDER] and not saved[_FIRST_SUBFOLDER].is_finished:
        return _FIRST_SUBFOLDER
    candidates = (f"training-{number}" if number > 1 else _FIRST_SUBFOLDER for number in count(1))
    return next(one for one in candidates if one not in taken and one not in saved)


def commit(draft: Path, position: Position, ranks: Ranks, finished: bool, fingerprint: str) -> None:
    """On the first rank: flush a whole draft, make it the latest, and delete those before it."""
    if not ranks.is_first:
        return
    fields = {"format_version": FORMAT_VERSION, **asdict(position)}
    fields |= {"ranks": ranks.count, "is_finished": finished, "fingerprint": fingerprint}
    (draft / _POSITION_FILE).write_text(json.dumps(fields))
    for path in (*draft.rglob("*"), draft):
        _fsync(path)
    parent, suffix = draft.parent, "-finished" if finished else ""
    older = list(parent.glob("step-*"))
    draft.rename(parent / f"step-{position.steps:012}{suffix}")
    _fsync(parent)
    for path in older:
        shutil.rmtree(path, ignore_errors=True)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
