"""Everything that a run must not forget, in SQLite."""

import re
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

from pydantic import BaseModel

from elastic.errors import ElasticError, InputError
from elastic.live.jobs_file import JobSpec
from elastic.live.mailbox import Mailbox, Status

FORMAT_VERSION = 1
FILE = "state.sqlite"
_APPLICATION = 0x456C6173
_TABLES = (
    "CREATE TABLE setting (body TEXT NOT NULL)",
    "CREATE TABLE jobs (key INTEGER PRIMARY KEY, name TEXT UNIQUE NOT NULL, body TEXT NOT NULL)",
    "CREATE TABLE wishes (key INTEGER PRIMARY KEY, job INTEGER NOT NULL, wish TEXT NOT NULL)",
)
Wish: TypeAlias = Literal["cancel", "retry"]
RunEnd: TypeAlias = Literal[
    "finished", "paused", "failed", "out of memory", "interrupted", "cancelled", "void"
]


class Setting(BaseModel):
    began_s: float
    """Since 1970. Every other time counts from it."""
    gpus: int
    gpus_per_node: int
    device: Literal["cuda", "cpu"]
    is_slurm: bool
    profiles: str
    policy: str
    needs_lengths: bool = False


class Run(BaseModel):
    """One launch of a job, on one count of GPUs."""

    gpus: int
    nodes: int
    batch: int
    reason: str
    decided_s: float
    """When the policy gave it the GPUs, which other jobs may still have held."""
    launched_s: float
    devices: list[str] = []
    slurm_id: str = ""
    started_s: float | None = None
    asked_s: float | None = None
    """When it was asked to save and stop."""
    pinned_s: float | None = None
    """When it was given up on, and left running."""
    stop_reason: str = ""
    killed_s: float | None = None
    ended_s: float | None = None
    end: RunEnd | None = None
    status: Status | None = None
    log_offset: int = 0


class JobRecord(BaseModel):
    """A job, and all that has happened to it."""

    key: int = 0
    spec: JobSpec
    runs: list[Run] = []
    ending: Literal["finished", "failed", "cancelled", "declined"] | None = None
    is_cancelled: bool = False
    failures: int = 0
    reason: str = ""
    """For its latest change."""
    expected_s: float | None = None
    """When it is predicted to finish."""
    # What running out of memory has shown.
    min_gpus: int | None = None
    max_gpus: int | None = None
    max_local_batch: int | None = None

    @property
    def run(self) -> Run | None:
        """The one that has been launched, and is not over."""
        return self.runs[-1] if self.runs and self.runs[-1].end is None else None

    @property
    def started(self) -> list[Run]:
        return [run for run in self.runs if run.started_s is not None]

    @property
    def status(self) -> Status | None:
        return next((run.status for run in reversed(self.runs) if run.status), None)


class Ledger:
    """The controller alone changes a job. Anyone may add one, or leave it a wish."""

    def __init__(self, folder: Path, *, creates: bool = False) -> None:
        self.folder, self._path = folder.resolve(), folder / FILE
        if not (creates or self._path.is_file()):
            raise InputError(
                f"There is no run in {folder}. Name its jobs file, or its --state folder."
            )
        with self._explained():
            self._db = sqlite3.connect(self._path, timeout=60, isolation_level=None)
        with self._change() as db:
            (owner,), (version,) = (
                db.execute(f"PRAGMA {name}").fetchone()
                for name in ("application_id", "user_version")
            )
            if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                marks = (
                    f"PRAGMA application_id = {_APPLICATION}",
                    f"PRAGMA user_version = {FORMAT_VERSION}",
                )
                for statement in (*_TABLES, *marks):
                    db.execute(statement)
            elif owner != _APPLICATION:
                raise InputError(f"{self._path} is another program's. Give another --state.")
            elif version > FORMAT_VERSION:
                raise InputError(
                    f"{self._path} has format version {version}, from a newer elastic. Upgrade."
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def setting(self) -> Setting | None:
        rows = self._rows("SELECT body FROM setting")
        return Setting.model_validate_json(rows[0][0]) if rows else None

    def records(self, after_key: int = 0) -> list[JobRecord]:
        rows = self._rows("SELECT key, body FROM jobs WHERE key > ? ORDER BY key", after_key)
        return [
            JobRecord.model_validate_json(body).model_copy(update={"key": key})
            for key, body in rows
        ]

    def begin(self, setting: Setting, records: Sequence[JobRecord]) -> None:
        """Those with no key are new."""
        with self._change() as db:
            db.execute("DELETE FROM setting")
            db.execute("INSERT INTO setting VALUES (?)", (setting.model_dump_json(),))
            for record in records:
                self._write(record)

    def save(self, *records: JobRecord) -> None:
        with self._change():
            for record in records:
                self._write(record)

    def wish(self, key: int, wish: Wish) -> None:
        with self._change() as db:
            db.execute("INSERT INTO wishes (job, wish) VALUES (?, ?)", (key, wish))

    def wishes(self) -> list[tuple[int, int, Wish]]:
        """Each with its own key, and its job's."""
        return self._rows("SELECT key, job, wish FROM wishes ORDER BY key")

    def grant(self, wish_key: int, record: JobRecord) -> None:
        with self._change() as db:
            self._write(record)
            db.execute("DELETE FROM wishes WHERE key = ?", (wish_key,))

    def folder_of(self, record: JobRecord) -> Path:
        plain = re.sub(r"[^A-Za-z0-9_.-]+", "_", record.spec.name)[:60]
        return self.folder / "jobs" / f"{record.key}-{plain}"

    def log_of(self, record: JobRecord) -> Path:
        return self.folder_of(record) / "log.txt"

    def mailbox_of(self, record: JobRecord) -> Mailbox:
        """Of its latest run."""
        return Mailbox(self.folder_of(record) / "runs" / str(len(record.runs)))

    def _write(self, record: JobRecord) -> None:
        row = record.key or None, record.spec.name, record.model_dump_json(exclude_defaults=True)
        try:
            self._db.execute(
                "INSERT INTO jobs VALUES (?, ?, ?) "
                "ON CONFLICT (key) DO UPDATE SET body = excluded.body",
                row,
            )
        except sqlite3.IntegrityError:
            raise InputError(
                f"There is already a job named {record.spec.name}. Choose another name."
            ) from None

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._explained():
            return self._db.execute(query, values).fetchall()

    @contextmanager
    def _change(self) -> Iterator[sqlite3.Connection]:
        with self._explained(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield self._db

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise ElasticError(
                f"{self._path} cannot be used ({error}). Jobs that have started go on. Put that "
                "right, and the same command resumes."
            ) from None
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"{self._path} is damaged ({error}). Restore it, or give another --state."
            ) from None


def now_s(setting: Setting) -> float:
    return time.time() - setting.began_s
