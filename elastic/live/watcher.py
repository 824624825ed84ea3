"""Reading a jobs file again when it changes."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from elastic.common.errors import InputError
from elastic.live.jobs_file import JobSpec, read_jobs

_SETTLE_S = 1.0  # an editor may save a file in pieces


class FileChange(NamedTuple):
    specs: list[JobSpec]
    """Those that are new or edited."""
    removed: set[str]
    listed: list[JobSpec]
    """All that the file now has."""


class JobsFile:
    """`specs` are its jobs when it was last good."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp = self._stamp_now()  # first, so that no change is missed
        self._changed_s: float | None = None
        self.specs = read_jobs(path)

    @property
    def is_changing(self) -> bool:
        """Whether there is a change that `poll` has yet to give."""
        if (stamp := self._stamp_now()) != self._stamp:
            self._stamp, self._changed_s = stamp, time.monotonic()
        return self._changed_s is not None

    def poll(
        self, check: Callable[[list[JobSpec]], None], warn: Callable[[str], None]
    ) -> FileChange | None:
        """What has changed, once the file has been left alone for a moment, if it is good."""
        if not self.is_changing or time.monotonic() < (self._changed_s or 0) + _SETTLE_S:
            return None
        self._changed_s, before = None, {spec.name: spec for spec in self.specs}
        try:
            specs = read_jobs(self.path)
            check(changed := [spec for spec in specs if spec != before.get(spec.name)])
        except InputError as error:
            warn(f"{error} Until then, the run goes on with the file as it last was.")
            return None
        if self.is_changing:  # it was being saved again
            return None
        self.specs = specs
        return FileChange(changed, before.keys() - {spec.name for spec in specs}, specs)

    def _stamp_now(self) -> tuple[int, ...] | None:
        """None for a pipe too, which can be read only once."""
        try:
            found = self.path.stat() if self.path.is_file() else None
        except OSError:
            return None
        return found and (found.st_ino, found.st_size, found.st_mtime_ns)
