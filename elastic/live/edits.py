"""A user's changes to a run's jobs: edits to the jobs file, and requests from `elastic jobs`.

A checkpoint belongs to one definition of a job. So a job is never resumed under another, unless
its user says so.
"""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

from elastic.common.errors import InputError
from elastic.common.formatting import first_few
from elastic.live.admission import JobAdmission
from elastic.live.jobs_file import JobSpec, read_jobs
from elastic.live.records import JobRecord, RunInfo
from elastic.live.store import Action

Warn: TypeAlias = Callable[[str], None]

HELD_JOB_ADVICE = (
    "`elastic jobs resume` goes on from its checkpoint, and `elastic jobs restart` starts it "
    "afresh. Or undo the edit"
)
_DEFINITION_KEYS = "command", "env", "directory", "batch"
_DEBOUNCE_S = 1.0  # an editor may save a file in pieces


class FileChange(NamedTuple):
    """How a jobs file differs from what it was."""

    edited: list[JobSpec]
    """The jobs that are new or have changed."""
    removed: set[str]
    listed: list[JobSpec]
    """All the jobs that the file now has."""


class JobsFileWatcher:
    """Reads a jobs file, and reads it again when it changes. `specs` is its last good content."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._version = self._current_version()  # first, so that no change is missed
        self._changed_s: float | None = None
        self.specs = read_jobs(path)

    def has_pending_change(self) -> bool:
        """Whether the file has a change that `poll` has yet to return."""
        version = self._current_version()
        if version != self._version:
            self._version, self._changed_s = version, time.monotonic()
        return self._changed_s is not None

    def poll(self, info: RunInfo, warn: Warn) -> FileChange | None:
        """The change to the file, once it has been left alone for a moment. A bad file has none."""
        if not self.has_pending_change() or time.monotonic() < (self._changed_s or 0) + _DEBOUNCE_S:
            return None
        self._changed_s = None
        before = {spec.name: spec for spec in self.specs}
        try:
            specs = read_jobs(self.path)
            edited = [spec for spec in specs if spec != before.get(spec.name)]
            JobAdmission(info).check(edited)
        except InputError as error:
            warn(f"{error} Until then, the run goes on with the file as it last was.")
            return None
        if self.has_pending_change():  # it was being saved again
            return None
        self.specs = specs
        return FileChange(edited, before.keys() - {spec.name for spec in specs}, specs)

    def _current_version(self) -> tuple[int, int, int] | None:
        """A value that changes when the file does. None for a pipe, which can be read only once."""
        with suppress(OSError):
            if self.path.is_file():
                stat = self.path.stat()
                return stat.st_ino, stat.st_size, stat.st_mtime_ns
        return None


def apply_file_change(
    records: Collection[JobRecord], change: FileChange, now_s: float, warn: Warn
) -> list[JobRecord]:
    """Update jobs from their file. Returns those that changed, and new ones with no key."""
    by_name = {record.spec.name: record for record in records}
    changed = []
    for spec in change.edited:
        record = by_name.get(spec.name)
        submit_s = _submit_time_s(spec, record, now_s)
        if submit_s != spec.submit_time:
            spec = spec.model_copy(update={"submit_time": submit_s})
        if record is None:
            changed.append(JobRecord(spec=spec))
        elif spec != record.spec or record.pending_edit:
            apply_edit(record, spec, warn)
            changed.append(record)

    removed = [record for record in records if record.spec.name in change.removed]
    if going_on := [record.spec.name for record in removed if not record.ending]:
        names = first_few(going_on)
        warn(f"Not in the file, but still in the run: {names}. See elastic jobs cancel.")
    # A job that was taken out of a matrix no longer holds up the jobs that come after that sweep.
    sweeps = {spec.sweep for spec in change.listed if spec.sweep}
    for record in removed:
        if record.spec.sweep in sweeps:
            record.spec = record.spec.model_copy(update={"sweep": None})
            changed.append(record)
    return changed


def _submit_time_s(spec: JobSpec, record: JobRecord | None, now_s: float) -> float:
    """When a job counts as submitted, which is never before it joined the file."""
    if record and record.has_started:
        return record.spec.submit_time
    return max(spec.submit_time, min(record.spec.submit_time, now_s) if record else now_s)


def apply_edit(record: JobRecord, spec: JobSpec, warn: Warn) -> None:
    """Give a job its new spec, or keep that as a pending edit if the job cannot take it yet."""
    record.spec = record.spec.model_copy(update={"sweep": spec.sweep})
    if spec == record.spec:  # an edit has been undone
        _resume(record, spec)
        return
    if record.active_attempt or record.ending == "finished":
        record.pending_edit = spec
        state = "is running" if record.active_attempt else "has finished"
        warn(f"Job {spec.name} has changed in the file, but {state}, and is left as it is.")
        return
    keys = changed_definition(record.spec, spec)
    has_failed = record.has_started and record.attempts[-1].end == "failed"
    if keys and record.spec.elastic and record.status and not (record.ending or has_failed):
        record.pending_edit, record.is_held = spec, True
        record.reason = f"was paused, and its {' and '.join(keys)} then changed"
        warn(f"Job {spec.name} {record.reason}, so it waits. {HELD_JOB_ADVICE}.")
        return
    is_afresh = bool(keys) and record.has_started
    if keys:
        _restart(record, spec)
    else:
        _resume(record, spec)
    effect = "starts afresh. Any checkpoint that it had is kept" if is_afresh else "runs again"
    if record.ending == "failed":
        record.ending, record.failures = None, 0
        warn(f"Job {spec.name} has changed in the file since it failed, so it {effect}.")
    elif is_afresh:
        warn(f"Job {spec.name} has changed in the file, so when it next runs it {effect}.")


def changed_definition(old: JobSpec, new: JobSpec) -> list[str]:
    """The keys that differ between two specs, of those that a checkpoint belongs to."""
    return [key for key in _DEFINITION_KEYS if getattr(old, key) != getattr(new, key)]


def why_not_allowed(action: Action, record: JobRecord) -> str:
    """Why an action makes no sense for a job now, worded to follow its name. Empty if it does."""
    if action in ("resume", "restart"):
        is_paused = record.status and not (record.active_attempt or record.ending)
        return "" if is_paused else "is not paused"
    if record.ending is None:
        return "" if action == "cancel" else "has not ended"
    if record.ending == "not run":
        return "" if action == "cancel" else f"{record.reason}. Once that one finishes, it runs"
    if action == "retry" and record.ending != "finished":
        return ""
    return f"has already ended ({record.ending})"


def apply_action(action: Action, record: JobRecord, warn: Warn) -> bool:
    """Do what a user asked. Returns False if the job has moved on, or was asked already."""
    if why_not_allowed(action, record) or (action == "cancel" and record.is_cancelled):
        return False
    if action == "cancel":
        record.is_cancelled, record.is_held = True, False
        record.ending = None if record.active_attempt else "cancelled"
        record.reason = "is being cancelled" if record.active_attempt else ""
    elif action == "retry":
        record.ending, record.is_cancelled, record.failures = None, False, 0
        record.reason = "is to be tried again"
        if record.pending_edit:
            apply_edit(record, record.pending_edit, warn)
    elif action == "resume":
        _resume(record, record.pending_edit or record.spec)
    else:
        _restart(record, record.pending_edit or record.spec)
    return True


def _resume(record: JobRecord, spec: JobSpec) -> None:
    """Let a job go on under this spec, from the checkpoint that it has."""
    old = record.spec
    if record.has_started:
        record.first_gpus = record.first_gpus or old.gpus
    if (old.gpus, old.min_gpus, old.max_gpus) != (spec.gpus, spec.min_gpus, spec.max_gpus):
        record.min_gpus = record.max_gpus = None
    if record.is_held:
        record.reason = "will go on from its checkpoint"
    record.spec, record.pending_edit, record.is_held = spec, None, False


def _restart(record: JobRecord, spec: JobSpec) -> None:
    """Let a job start afresh under this spec. Its old checkpoint stays where it is."""
    if record.has_started:
        record.generation, record.reason = record.generation + 1, "will start afresh"
    record.spec, record.pending_edit, record.is_held = spec, None, False
    record.first_attempt, record.failures = len(record.attempts), 0
    record.first_gpus = record.min_gpus = record.max_gpus = record.max_local_batch = None
