"""A run's jobs as their user sees them, and changes to them from another terminal."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from filelock import Timeout

from elastic.common.errors import InputError, suggest
from elastic.common.files import StrPath
from elastic.live.admission import JobAdmission
from elastic.live.edits import why_not_allowed
from elastic.live.jobs_file import check_dependencies, parse_job, resolve_directory
from elastic.live.mailbox import Results, read_results
from elastic.live.records import JobRecord, RunInfo
from elastic.live.store import Action, StateStore, controller_lock, state_folder

_TIMES_FROM_NOW = {"submit_time", "eligible_time", "deadline"}


@dataclass(frozen=True)
class JobRow:
    """One job of a run, as `elastic jobs list` shows it. A figure that is not known is None."""

    name: str
    state: str
    """`waiting`, `queued` in Slurm, `running`, `saving`, `paused`, `edited`, or how it ended."""
    gpus: int
    """The GPUs that it holds now, or has asked Slurm for."""
    devices: list[str]
    """The UUIDs of those GPUs, or the numbers of its CPU slots. Empty under Slurm."""
    slurm_id: str | None
    share_done: float | None
    """The share of its work that is done, from 0 to 1."""
    finishes_in_s: float | None
    """The predicted time until it finishes, if it keeps the GPUs that it has."""
    restarts: int
    reason: str
    """The reason for its latest change."""
    log: str
    """The path of the file that holds its output."""
    results: Results = field(default_factory=dict)
    """The values that it has reported, by name."""


class RowCache:
    """Makes each job's `JobRow`, and makes it again only if it can have changed."""

    def __init__(self, store: StateStore, info: RunInfo) -> None:
        self._store, self._info = store, info
        self._rows: dict[int, tuple[object, JobRow]] = {}

    def row_of(self, record: JobRecord) -> JobRow:
        """The job's row as it is now."""
        if record.active_attempt:
            return self._make_row(record)
        key = record.ending, record.reason, len(record.attempts), record.generation, record.is_held
        if record.key not in self._rows or self._rows[record.key][0] != key:
            self._rows[record.key] = key, self._make_row(record)
        return self._rows[record.key][1]

    def _make_row(self, record: JobRecord) -> JobRow:
        attempt, state = record.active_attempt, self._state_of(record)
        left_s = record.expected_s - self._info.now_s() if attempt and record.expected_s else 0
        return JobRow(
            name=record.spec.name,
            state=state,
            gpus=attempt.gpus if attempt else 0,
            devices=attempt.devices if attempt else [],
            slurm_id=attempt.slurm_id if attempt and attempt.slurm_id else None,
            share_done=1.0 if state == "finished" else record.reported_share_done(),
            finishes_in_s=left_s if left_s > 0 else None,
            restarts=record.restarts,
            reason=attempt.stop_reason if attempt and state == "saving" else record.reason,
            log=str(self._store.log_of(record)),
            results=read_results(self._store.results_of(record)) if record.attempts else {},
        )

    def _state_of(self, record: JobRecord) -> str:
        if attempt := record.active_attempt:
            if self._info.is_slurm and attempt.started_s is None:
                return "queued"
            return "running" if attempt.save_requested_s is None else "saving"
        if record.is_held:
            return "edited"
        is_paused = record.status and record.attempts[-1].end != "failed"
        return record.ending or ("paused" if is_paused else "waiting")


class JobQueue:
    """Lists and changes the jobs of a run, as `elastic jobs` does.

    The run's controller carries out each change. If none is running, the change waits for the next
    one. A method raises `InputError` if there is no such run or job, or if the change makes no
    sense for the job as it now is.

    Args:
        run: The run's jobs file, or its state folder.
    """

    def __init__(self, run: StrPath) -> None:
        self._folder = state_folder(run)

    @property
    def has_controller(self) -> bool:
        """Whether an `elastic run` is watching the jobs now."""
        try:
            with controller_lock(self._folder):
                return False
        except Timeout:
            return True

    @property
    def device(self) -> str:
        """What the run's jobs run on: `cuda` or `cpu`."""
        with StateStore(self._folder) as store:
            info = store.info()
            return info.device if info else "cuda"

    def rows(self) -> list[JobRow]:
        """A `JobRow` for each job, in the order in which the jobs joined the run."""
        with StateStore(self._folder) as store:
            info = store.info()
            return list(map(RowCache(store, info).row_of, store.records())) if info else []

    def add(self, name: str, command: list[str], **keys: Any) -> None:
        """Add a job to the run, without changing the jobs file.

        Args:
            name: A name that no other job of the run has.
            command: The program and its arguments.
            **keys: Any other keys of a jobs file, except `matrix`. Times count from now, and
                `directory` is relative to the current one.
        """
        entry = {"name": name, "command": command, **keys}
        spec = parse_job(entry, f"Job {name}", partial(resolve_directory, Path.cwd()))
        with StateStore(self._folder) as store:
            info = store.info()
            if info is None:
                raise InputError(f"The run in {self._folder} has not begun. Start it first.")
            JobAdmission(info).check([spec])
            if spec.after:
                names = {known for record in store.records() for known in record.spec.names}
                check_dependencies([spec], names, "Job")
            times_s = spec.model_dump(include=_TIMES_FROM_NOW, exclude_none=True)
            shifted = {key: info.now_s() + time_s for key, time_s in times_s.items()}
            store.save(JobRecord(spec=spec.model_copy(update=shifted)))

    def cancel(self, name: str) -> None:
        """Stop the job with this name, or take it out of the queue. An elastic one saves first."""
        self._request(name, "cancel")

    def retry(self, name: str) -> None:
        """Queue again the named job that failed, or was cancelled or declined.

        An elastic one resumes from its checkpoint.
        """
        self._request(name, "retry")

    def resume(self, name: str) -> None:
        """Let the named job, which was edited while paused, go on from its checkpoint."""
        self._request(name, "resume")

    def restart(self, name: str) -> None:
        """Start the named job, which is paused, afresh. Its old checkpoint is kept."""
        self._request(name, "restart")

    def log(self, name: str) -> Path:
        """The path of the file that holds the named job's output."""
        with StateStore(self._folder) as store:
            return store.log_of(_find_job(name, store))

    def _request(self, name: str, action: Action) -> None:
        with StateStore(self._folder) as store:
            record = _find_job(name, store)
            if problem := why_not_allowed(action, record):
                raise InputError(f"Job {name} {problem}, so there is nothing to {action}.")
            store.add_request(record.key, action)


def _find_job(name: str, store: StateStore) -> JobRecord:
    records = {record.spec.name: record for record in store.records()}
    if name not in records:
        raise InputError(f"There is no job named {name}. {suggest(name, records)}")
    return records[name]
