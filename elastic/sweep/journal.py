"""The finished runs of a sweep, a file each, so that an interrupted one loses none."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from elastic.errors import InputError
from elastic.files import atomic_writer, open_text

_FORMAT_VERSION = 1


class Journal:
    """A file's name digests all that decides its result, so a stale one is never found."""

    def __init__(self, folder: Path, inputs_digest: str) -> None:
        self._folder = folder
        self._inputs_digest = inputs_digest

    def read(self, task: object) -> Any:
        """The result, or None if the run has to be made."""
        with suppress(InputError, ValueError, KeyError), open_text(self._path(task)) as stream:
            return json.load(stream)["result"]
        return None

    def write(self, task: object, result: object) -> None:
        with atomic_writer(self._path(task)) as stream:
            json.dump({"format_version": _FORMAT_VERSION, "result": result}, stream)

    def forget(self, task: object) -> None:
        with suppress(OSError):
            self._path(task).unlink()

    def _path(self, task: object) -> Path:
        name = hashlib.sha256(f"{self._inputs_digest} {task!r}".encode()).hexdigest()[:32]
        return self._folder / f"{name}.run.json"
