"""Making sure that a state folder tells of this jobs file's jobs, and of all that are running."""

import os
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path

from elastic.common.errors import InputError
from elastic.common.phrases import first_few
from elastic.live.backends import Backend
from elastic.live.edits import differences
from elastic.live.jobs_file import JobSpec
from elastic.live.ledger import FILE, Ledger
from elastic.live.records import JobRecord, Setting


def take_over(
    ledger: Ledger,
    before: Setting,
    setting: Setting,
    records: Sequence[JobRecord],
    specs: Sequence[JobSpec],
) -> bool:
    """Refuse a state that is another run's. True if it has been moved, and its records changed."""
    folder, old_folder = ledger.folder, Path(before.folder or ledger.folder)
    is_same_place = (before.is_slurm, before.device) == (setting.is_slurm, setting.device)
    if not is_same_place and any(record.run for record in records):
        how = "--slurm" if before.is_slurm else f"--device {before.device} and no --slurm"
        raise InputError(f"Jobs in {folder} may still be running. Resume with {how}.")
    if _is_another(old_folder / FILE, folder / FILE):
        _refuse_copy(folder, before, records)
    if not setting.jobs_file or before.jobs_file == setting.jobs_file:
        return False

    # Where the file would have been, if it was moved together with the state.
    moved_from = Path(os.path.normpath(old_folder / os.path.relpath(setting.jobs_file, folder)))
    file, old_file = Path(setting.jobs_file), Path(before.jobs_file or moved_from)
    if old_file != moved_from and _is_another(old_file, file):
        raise InputError(f"{folder} is the state of {old_file}. Give {file.name} another --state.")
    if old_file.parent != file.parent:
        for record in records:
            record.spec = _moved(record.spec, old_file.parent, file.parent)
            record.edit = record.edit and _moved(record.edit, old_file.parent, file.parent)
    if old_file != moved_from:
        _refuse_namesakes(folder, old_file, records, specs)
    return old_file.parent != file.parent


def refuse_strays(ledger: Ledger, records: Sequence[JobRecord], backend: Backend) -> None:
    """Jobs started from this folder that its state does not know would be run twice."""
    known = {run.mark for record in records for run in record.runs}
    if strays := backend.strays(ledger.folder, known):
        raise InputError(
            f"Jobs that were started from {ledger.folder} are still running ({first_few(strays)}), "
            "but its state has been moved or deleted. Name the moved folder with --state, or let "
            "them end."
        )


def set_aside_leftovers(ledger: Ledger, warn: Callable[[str], None]) -> None:
    """A new state must not take the checkpoints and endings of one that was deleted for its own."""
    if leftovers := [runs.parent for runs in ledger.folder.glob("jobs/[0-9]*-*/runs")]:
        places = (ledger.folder / f"earlier-jobs-{number}" for number in count(1))
        aside = next(place for place in places if not place.exists())
        aside.mkdir(mode=0o700)
        for folder in leftovers:
            folder.rename(aside / folder.name)
        warn(f"{FILE} was gone, so all jobs start afresh. Their earlier files are in {aside}.")


def _refuse_copy(folder: Path, before: Setting, records: Sequence[JobRecord]) -> None:
    """Paused jobs may go on from copies of their checkpoints, but none may pass for finished."""
    # Version 1 did not note whose state it was, so a copy of it may be all that is meant to go on.
    endings = ("finished",) if before.jobs_file else ()
    if theirs := [one.spec.name for one in records if one.run or one.ending in endings]:
        raise InputError(
            f"{folder} is a copy of {before.folder}, and {first_few(theirs)} ran there, not here. "
            "To run the jobs here, delete the copy or give another --state. To move the run here, "
            "delete the original."
        )


def _refuse_namesakes(
    folder: Path, old_file: Path, records: Sequence[JobRecord], specs: Sequence[JobSpec]
) -> None:
    """The old file is gone. This one is it, renamed, unless it has other jobs by the same names."""
    started = {one.spec.name: one.edit or one.spec for one in records if one.has_started}
    for spec in specs:
        if spec.name in started and differences(started[spec.name], spec):
            raise InputError(
                f"{folder} is the state of {old_file}, which had another job named {spec.name}. "
                "Give another --state."
            )


def _is_another(old: Path, new: Path) -> bool:
    return os.path.exists(old) and not old.samefile(new)  # noqa: PTH110  (it may be forbidden)


def _moved(spec: JobSpec, old_project: Path, project: Path) -> JobSpec:
    if not Path(spec.directory).is_relative_to(old_project):
        return spec
    directory = project / Path(spec.directory).relative_to(old_project)
    return spec.model_copy(update={"directory": str(directory)})
