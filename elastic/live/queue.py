"""A run's jobs, as seen and changed from another terminal."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from filelock import Timeout

from elastic.common.errors import InputError, suggest
from elastic.common.files import StrPath, lock_for
from elastic.live import estimates, wishes
from elastic.live.intake import check_all
from elastic.live.jobs_file import check_order, checked_job, directory_in
from elastic.live.ledger import FILE, Ledger, Wish
from elastic.live.records import JobRecord, Setting, now_s
from elastic.live.reporting import Results, read_results


@dataclass(frozen=True)
class JobRow:
    """What is not known is None."""

    name: str
    state: str
    """`waiting`, `queued` in Slurm, `running`, `saving`, `paused`, `edited`, or how it ended."""
    gpus: int
    devices: list[str]
    slurm_id: str | None
    share_done: float | None
    finishes_in_s: float | None
    """Predicted, if it keeps the GPUs that it has."""
    restarts: int
    reason: str
    log: str
    results: Results = field(default_factory=dict)
    """What the job has reported."""


class RowCache:
    """A job's row is made again only if it can have changed."""

    def __init__(self, ledger: Ledger, setting: Setting) -> None:
        self._ledger, self._setting = ledger, setting
        self._rows: dict[int, tuple[object, JobRow]] = {}

    def row_of(self, record: JobRecord) -> JobRow:
        if record.run:
            return row_of(record, self._ledger, self._setting)
        stamp = record.ending, record.reason, len(record.runs), record.edition, record.is_held
        if record.key not in self._rows or self._rows[record.key][0] != stamp:
            self._rows[record.key] = stamp, row_of(record, self._ledger, self._setting)
        return self._rows[record.key][1]


def row_of(record: JobRecord, ledger: Ledger, setting: Setting) -> JobRow:
    run, time_s = record.run, now_s(setting)
    is_paused = record.status and record.runs[-1].end != "failed"
    state: str = record.ending or ("paused" if is_paused else "waiting")
    if record.is_held:
        state = "edited"
    if run:
        is_queued = setting.is_slurm and run.started_s is None
        state = "queued" if is_queued else "running" if run.asked_s is None else "saving"
    left_s = record.expected_s - time_s if run and record.expected_s else 0
    return JobRow(
        name=record.spec.name,
        state=state,
        gpus=run.gpus if run else 0,
        devices=run.devices if run else [],
        slurm_id=run.slurm_id or None if run else None,
        share_done=1.0 if state == "finished" else estimates.share_done(record, None, time_s),
        finishes_in_s=left_s if left_s > 0 else None,
        restarts=max(0, len(record.started) - 1),
        reason=run.stop_reason if run and state == "saving" else record.reason,
        log=str(ledger.log_of(record)),
        results=read_results(ledger.results_of(record)) if record.runs else {},
    )


def state_folder(path: StrPath) -> Path:
    """Beside a jobs file, and named after it."""
    path = Path(path)
    return path if path.is_dir() else path.with_suffix(".run")


def controller_lock(folder: Path, timeout_s: float = 0) -> Any:
    return lock_for(folder / FILE, "controller", timeout_s)


class JobQueue:
    """Of a jobs file, or of a state folder. With no controller, changes wait for the next one."""

    def __init__(self, run: StrPath) -> None:
        self._folder = state_folder(run)

    @property
    def has_controller(self) -> bool:
        try:
            with controller_lock(self._folder):
                return False
        except Timeout:
            return True

    @property
    def device(self) -> str:
        with Ledger(self._folder) as ledger:
            return setting.device if (setting := ledger.setting()) else "cuda"

    def rows(self) -> list[JobRow]:
        with Ledger(self._folder) as ledger:
            setting = ledger.setting()
            return [row_of(record, ledger, setting) for record in ledger.records() if setting]

    def add(self, name: str, command: list[str], **keys: Any) -> None:
        """`keys` are those of a jobs file. Times and folders count from here and now."""
        entry = {"name": name, "command": command, **keys}
        spec = checked_job(entry, f"Job {name}", partial(directory_in, Path.cwd()))
        with Ledger(self._folder) as ledger:
            if (setting := ledger.setting()) is None:
                raise InputError(f"The run in {self._folder} has not begun. Start it first.")
            check_all([spec], setting)
            if spec.after:
                names = {known for record in ledger.records() for known in record.spec.names}
                check_order([spec], names, "Job")
            times_s = {
                key: getattr(spec, key) for key in ("submit_time", "eligible_time", "deadline")
            }
            later = {
                key: now_s(setting) + at_s for key, at_s in times_s.items() if at_s is not None
            }
            ledger.save(JobRecord(spec=spec.model_copy(update=later)))

    def cancel(self, name: str) -> None:
        self._wish(name, "cancel")

    def retry(self, name: str) -> None:
        """A job that failed, or was cancelled or declined. An elastic one resumes."""
        self._wish(name, "retry")

    def resume(self, name: str) -> None:
        """A paused job that was edited goes on from its checkpoint, as the file now has it."""
        self._wish(name, "resume")

    def restart(self, name: str) -> None:
        """A paused job that was edited starts afresh. Its old checkpoint is kept."""
        self._wish(name, "restart")

    def log(self, name: str) -> Path:
        with Ledger(self._folder) as ledger:
            return ledger.log_of(_named(name, ledger))

    def _wish(self, name: str, wish: Wish) -> None:
        with Ledger(self._folder) as ledger:
            record = _named(name, ledger)
            if obstacle := wishes.obstacle_to(wish, record):
                raise InputError(f"Job {name} {obstacle}, so there is nothing to {wish}.")
            ledger.wish(record.key, wish)


def _named(name: str, ledger: Ledger) -> JobRecord:
    records = {record.spec.name: record for record in ledger.records()}
    if name not in records:
        raise InputError(f"There is no job named {name}. {suggest(name, records)}")
    return records[name]
