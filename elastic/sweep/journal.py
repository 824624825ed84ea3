"""The finished runs of a sweep, a file each, so that an interrupted one loses none."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from elastic.errors import InputError
from elastic.files import atomic_writer, open_text

_FORMAT_VERSION = 1


class Journal:
    """A file's name digests all that decides its result, so a stale one is never found."""

    def __init__(self, folder: Path, digest_of: Callable[[Any], str | None]) -> None:
        self._folder = folder
        self._digest_of = digest_of

    def read(self, task: object) -> Any:
        """The result, or None if the run has to be made."""
        if path := self._path(task):
            with suppress(InputError, ValueError, KeyError), open_text(path) as stream:
                return json.load(stream)["result"]
        return None

    def write(self, task: object, result: object) -> None:
        if path := self._path(task):
            with atomic_writer(path) as stream:
                json.dump({"format_version": _FORMAT_VERSION, "result": result}, stream)

    def forget(self, task: object) -> None:
        if path := self._path(task):
            with suppress(OSError):
                path.unlink()

    def _path(self, task: object) -> Path | None:
        if (digest := self._digest_of(task)) is None:
            return None
        name = hashlib.sha256(f"{digest} {task!r}".encode()).hexdigest()[:32]
        return self._folder / f"{name}.run.json"
