"""A job's checkpoints. One gets its name only when it is whole, and the last one goes only then."""

import json
import os
import shutil
from dataclasses import asdict
from pathlib import Path

from elastic.errors import InputError
from elastic.live.training.shares import Position

FORMAT_VERSION = 1
_POSITION = "position.json"


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder, self.draft = folder, folder / "draft"

    def latest(self) -> tuple[Path, Position] | None:
        if not (whole := self._whole()):
            return None
        said = json.loads((whole[-1] / _POSITION).read_text())
        if said.pop("format_version") > FORMAT_VERSION:
            raise InputError(f"{whole[-1]} was saved by a newer elastic. Upgrade.")
        return whole[-1], Position(**said)

    def discard_draft(self) -> None:
        shutil.rmtree(self.draft, ignore_errors=True)

    def commit(self, position: Position) -> None:
        (self.draft / _POSITION).write_text(
            json.dumps({"format_version": FORMAT_VERSION, **asdict(position)})
        )
        for path in (*self.draft.rglob("*"), self.draft):
            _flush(path)
        older = self._whole()
        self.draft.rename(self._folder / f"step-{position.steps:012}")
        _flush(self._folder)
        for path in older:
            shutil.rmtree(path, ignore_errors=True)

    def _whole(self) -> list[Path]:
        return sorted(self._folder.glob("step-*"))


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
