"""How a new controller takes over a state folder, or refuses it.

The folder may have been moved, copied or partly deleted since the last controller. It must describe
this jobs file's jobs, and all those that are running, or some job would run twice or not at all.
"""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import count
from pathlib import Path

from filelock import Timeout

from elastic.common.errors import InputError
from elastic.common.formatting import first_few
from elastic.live import edits
from elastic.live.admission import JobAdmission
from elastic.live.backends import Backend
from elastic.live.jobs_file import JobSpec
from elastic.live.records import JobRecord, RunInfo
from elastic.live.store import STATE_FILE, StateStore, controller_lock


def lock_state_folder(folder: Path) -> AbstractContextManager[object]:
    """Make the folder if need be, and become its one controller until the `with` block ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)  # it says what is run in our name
        return controller_lock(folder, timeout_s=0.5).acquire()
    except Timeout:
        raise InputError(
            f"Another `elastic run` is using {folder}. Leave it be, or give another --state."
        ) from None
    except OSError as error:
        raise InputError(
            f"{folder} cannot be made ({error.strerror}). Give another --state."
        ) from None


def take_over(
    store: StateStore,
    info: RunInfo,
    file: edits.JobsFileWatcher,
    backend: Backend,
    warn: edits.Warn,
) -> None:
    """Check the state, complete `info`, and store that with the file's new jobs and edits."""
    records, previous = store.records(), store.info()
    elapsed_s, has_moved = 0.0, False
    info.folder = str(store.folder)
    if file.path.is_file():
        info.jobs_file = str(file.path.parent.resolve() / file.path.name)
    if previous:
        elapsed_s, info.began_s = info.began_s - previous.began_s, previous.began_s
        _refuse_other_backend(previous, info, records)
        _refuse_copy(previous, store.folder, records)
        has_moved = _follow_jobs_file(previous, info, records, file.specs)
        finished = [record.spec.name for record in records if record.ending == "finished"]
        if finished and previous.folder != info.folder:
            names = first_few(finished)
            warn(f"This run was in {previous.folder}, where {names} finished already.")
    _refuse_orphans(store.folder, records, backend)
    if not records:
        _set_aside_old_files(store.folder, warn)

    removed = {record.spec.name for record in records} - {spec.name for spec in file.specs}
    change = edits.FileChange(file.specs, removed, file.specs)
    changed = edits.apply_file_change(records, change, elapsed_s, warn)
    admission = JobAdmission(info)
    for record in records:
        if not record.ending:
            admission.check_fits(record.spec)
    store.begin(info, [*records, *changed] if has_moved else changed)


def _refuse_other_backend(previous: RunInfo, info: RunInfo, records: Sequence[JobRecord]) -> None:
    is_same = (previous.is_slurm, previous.device) == (info.is_slurm, info.device)
    if not is_same and any(record.active_attempt for record in records):
        options = "--slurm" if previous.is_slurm else f"--device {previous.device} and no --slurm"
        raise InputError(f"Jobs in {info.folder} may still be running. Resume with {options}.")


def _refuse_copy(previous: RunInfo, folder: Path, records: Sequence[JobRecord]) -> None:
    """Refuse a copy with running or finished jobs. Paused ones go on from copied checkpoints."""
    if not _is_another_file(Path(previous.folder or folder) / STATE_FILE, folder / STATE_FILE):
        return
    # Version 1 did not note whose state it was, so a copy of it may be all that is meant to go on.
    endings = ("finished",) if previous.jobs_file else ()
    if names := [one.spec.name for one in records if one.active_attempt or one.ending in endings]:
        raise InputError(
            f"{folder} is a copy of {previous.folder}, and {first_few(names)} ran there, not here. "
            "To run the jobs here, delete the copy or give another --state. To move the run here, "
            "delete the original."
        )


def _follow_jobs_file(
    previous: RunInfo, info: RunInfo, records: Sequence[JobRecord], specs: Sequence[JobSpec]
) -> bool:
    """Accept a jobs file that has been moved or renamed, and refuse a different one.

    Returns whether its folder has changed, in which case the jobs' directories are changed too.
    """
    if not info.jobs_file or previous.jobs_file == info.jobs_file:
        return False
    folder, file = info.folder, Path(info.jobs_file)
    # Where the file would have been, if it was moved together with the state.
    origin = Path(os.path.normpath(Path(previous.folder or folder, os.path.relpath(file, folder))))
    old_file = Path(previous.jobs_file or origin)
    if old_file != origin and _is_another_file(old_file, file):
        raise InputError(f"{folder} is the state of {old_file}. Give {file.name} another --state.")
    has_moved = old_file.parent != file.parent
    if has_moved:
        for record in records:
            record.spec = _relocated(record.spec, old_file.parent, file.parent)
            if record.pending_edit:
                record.pending_edit = _relocated(record.pending_edit, old_file.parent, file.parent)
    if old_file != origin:
        # The old file is gone. This one is it, renamed, unless it has other jobs by the same names.
        ran = {one.spec.name: one.pending_edit or one.spec for one in records if one.has_started}
        for spec in specs:
            if spec.name in ran and edits.changed_definition(ran[spec.name], spec):
                raise InputError(
                    f"{folder} is the state of {old_file}, which had another job named "
                    f"{spec.name}. Give another --state."
                )
    return has_moved


def _refuse_orphans(folder: Path, records: Sequence[JobRecord], backend: Backend) -> None:
    """Refuse a state that does not know of a job running from it, and so would run it twice."""
    known_ids = {attempt.mailbox_id for record in records for attempt in record.attempts}
    if orphans := backend.find_orphans(folder / "jobs", known_ids):
        raise InputError(
            f"Jobs that were started from {folder} are still running ({first_few(orphans)}), "
            "but its state has been moved or deleted. Name the moved folder with --state, or let "
            "them end."
        )


def _set_aside_old_files(folder: Path, warn: edits.Warn) -> None:
    """Move away the checkpoints and mailboxes of a deleted state, so that no new job takes them."""
    job_folders = [runs.parent for runs in folder.glob("jobs/[0-9]*-*/runs")]
    if not job_folders:
        return
    candidates = (folder / f"earlier-jobs-{number}" for number in count(1))
    aside = next(path for path in candidates if not path.exists())
    aside.mkdir(mode=0o700)
    for job_folder in job_folders:
        job_folder.rename(aside / job_folder.name)
    warn(f"{STATE_FILE} was gone, so all jobs start afresh. Their earlier files are in {aside}.")


def _is_another_file(old: Path, new: Path) -> bool:
    return os.path.exists(old) and not old.samefile(new)  # noqa: PTH110  (it may be forbidden)


def _relocated(spec: JobSpec, old_project: Path, new_project: Path) -> JobSpec:
    if not Path(spec.directory).is_relative_to(old_project):
        return spec
    directory = new_project / Path(spec.directory).relative_to(old_project)
    return spec.model_copy(update={"directory": str(directory)})
