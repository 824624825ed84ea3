"""What an edit to the jobs file does to a run's jobs.

A checkpoint belongs to one definition of a job. So a job is never resumed under another, unless
its user says so.
"""

from collections.abc import Callable, Collection, Sequence

from elastic.common.phrases import first_few
from elastic.live.jobs_file import JobSpec
from elastic.live.records import JobRecord

_DEFINITION = ("command", "env", "directory", "batch")
_GPUS = ("gpus", "min_gpus", "max_gpus")
HOW_TO_GO_ON = (
    "`elastic jobs resume` goes on from its checkpoint, and `elastic jobs restart` starts it "
    "afresh. Or undo the edit"
)


def take_file(
    records: Collection[JobRecord],
    specs: Sequence[JobSpec],
    now_s: float,
    warn: Callable[[str], None],
) -> list[JobRecord]:
    """Gives the records that these jobs of the file have changed, and new ones, with no key."""
    by_name, changed = {record.spec.name: record for record in records}, []
    for spec in specs:
        record = by_name.get(spec.name)
        # A job that joins the file later is submitted then.
        submit_s = max(spec.submit_time, min(record.spec.submit_time, now_s) if record else now_s)
        if record and record.has_started:
            submit_s = record.spec.submit_time
        if submit_s != spec.submit_time:
            spec = spec.model_copy(update={"submit_time": submit_s})
        if record is None:
            changed.append(JobRecord(spec=spec))
        elif spec != record.spec or record.edit:
            if notice := _edit(record, spec):
                warn(f"Job {spec.name} {notice}.")
            changed.append(record)
    return changed


def take_removals(
    removed: Collection[JobRecord], listed: Sequence[JobSpec], warn: Callable[[str], None]
) -> list[JobRecord]:
    """Jobs that are not in the file go on. Gives the records changed.

    One that was taken out of a matrix no longer holds up the jobs that come after that sweep.
    """
    if going_on := [record.spec.name for record in removed if not record.ending]:
        warn(
            f"Not in the file, but still in the run: {first_few(going_on)}. "
            "See elastic jobs cancel."
        )
    sweeps = {spec.sweep for spec in listed if spec.sweep}
    changed = [record for record in removed if record.spec.sweep in sweeps]
    for record in changed:
        record.spec = record.spec.model_copy(update={"sweep": None})
    return changed


def differences(old: JobSpec, new: JobSpec) -> list[str]:
    """The keys of a job's definition that differ."""
    return [key for key in _DEFINITION if getattr(old, key) != getattr(new, key)]


def resume(record: JobRecord, spec: JobSpec) -> None:
    """Under this spec, from the checkpoint that the job has."""
    if record.has_started:
        record.first_gpus = record.first_gpus or record.spec.gpus
    if any(getattr(record.spec, key) != getattr(spec, key) for key in _GPUS):
        record.min_gpus = record.max_gpus = None
    if record.is_held:
        record.reason = "will go on from its checkpoint"
    record.spec, record.edit, record.is_held = spec, None, False


def restart(record: JobRecord, spec: JobSpec) -> None:
    """Under this spec, from nothing. The old checkpoint stays where it is."""
    if record.has_started:
        record.edition, record.reason = record.edition + 1, "will start afresh"
    record.spec, record.edit, record.is_held = spec, None, False
    record.first_run, record.failures = len(record.runs), 0
    record.first_gpus = record.min_gpus = record.max_gpus = record.max_local_batch = None


def take_waiting_edit(record: JobRecord, warn: Callable[[str], None]) -> None:
    """A job that was edited while it ran has failed, so there is no longer a reason to wait."""
    if record.edit and (notice := _edit(record, record.edit)):
        warn(f"Job {record.spec.name} {notice}.")


def _edit(record: JobRecord, spec: JobSpec) -> str:
    """Gives what the user should be told, if anything."""
    record.spec = record.spec.model_copy(update={"sweep": spec.sweep})
    if spec == record.spec:  # an edit has been undone
        resume(record, spec)
        return ""
    if record.run or record.ending == "finished":
        record.edit = spec
        how = "is running" if record.run else "has finished"
        return f"has changed in the file, but {how}, and is left as it is"
    changed = " and ".join(differences(record.spec, spec))
    has_failed = record.has_started and record.runs[-1].end == "failed"
    if changed and record.spec.elastic and record.status and not (record.ending or has_failed):
        record.edit, record.is_held = spec, True
        record.reason = f"was paused, and its {changed} then changed"
        return f"{record.reason}, so it waits. {HOW_TO_GO_ON}"
    is_afresh = bool(changed) and record.has_started
    (restart if changed else resume)(record, spec)
    notice = "starts afresh. Any checkpoint that it had is kept" if is_afresh else "runs again"
    if record.ending == "failed":
        record.ending, record.failures = None, 0
        return f"has changed in the file since it failed, so it {notice}"
    return f"has changed in the file, so when it next runs it {notice}" if is_afresh else ""
