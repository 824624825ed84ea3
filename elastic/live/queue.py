"""A run's jobs, as seen and changed from another terminal."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import Timeout

from elastic.errors import InputError, suggest
from elastic.files import StrPath, lock_for
from elastic.live import estimates
from elastic.live.intake import Profiles, check_fits
from elastic.live.jobs_file import check_startable, checked_job
from elastic.live.ledger import FILE, JobRecord, Ledger, Setting, Wish, now_s


@dataclass(frozen=True)
class JobRow:
    """What is not known is None."""

    name: str
    state: str
    """`waiting`, `queued` in Slurm, `running`, `saving`, `paused`, or how it ended."""
    gpus: int
    devices: list[str]
    slurm_id: str | None
    share_done: float | None
    finishes_in_s: float | None
    """Predicted, if it keeps the GPUs that it has."""
    restarts: int
    reason: str
    log: str


def row_of(record: JobRecord, ledger: Ledger, setting: Setting) -> JobRow:
    run, time_s = record.run, now_s(setting)
    state: str = record.ending or ("paused" if record.status else "waiting")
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
        spec = checked_job({"name": name, "command": command, **keys}, f"Job {name}", Path.cwd())
        with Ledger(self._folder) as ledger:
            if (setting := ledger.setting()) is None:
                raise InputError(f"The run in {self._folder} has not begun. Start it first.")
            check_startable(spec, is_local=not setting.is_slurm)
            check_fits(spec, setting, Profiles(setting.profiles))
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

    def log(self, name: str) -> Path:
        with Ledger(self._folder) as ledger:
            return ledger.log_of(_named(name, ledger))

    def _wish(self, name: str, wish: Wish) -> None:
        with Ledger(self._folder) as ledger:
            record = _named(name, ledger)
            if record.ending == "finished" or (wish == "cancel") == bool(record.ending):
                how = f"has already ended ({record.ending})" if record.ending else "has not ended"
                raise InputError(f"Job {name} {how}, so there is nothing to {wish}.")
            ledger.wish(record.key, wish)


def _named(name: str, ledger: Ledger) -> JobRecord:
    records = {record.spec.name: record for record in ledger.records()}
    if name not in records:
        raise InputError(f"There is no job named {name}. {suggest(name, records)}")
    return records[name]
