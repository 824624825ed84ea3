"""A run's state folder: an SQLite file with all that must not be forgotten, and each job's files.

state.sqlite
jobs/KEY-NAME/    log.txt, results.json, checkpoints/, and a mailbox runs/N/ for each attempt
"""

import os
import re
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from filelock import BaseFileLock

from elastic.common.errors import ElasticError, InputError
from elastic.common.files import StrPath, lock_for
from elastic.live.mailbox import LaunchSpec, Mailbox
from elastic.live.records import JobRecord, RunInfo

FORMAT_VERSION = 2
STATE_FILE = "state.sqlite"
_APPLICATION_ID = 0x456C6173
_SCHEMA = (
    "CREATE TABLE setting (body TEXT NOT NULL)",
    "CREATE TABLE jobs (key INTEGER PRIMARY KEY, name TEXT UNIQUE NOT NULL, body TEXT NOT NULL)",
    "CREATE TABLE wishes (key INTEGER PRIMARY KEY, job INTEGER NOT NULL, wish TEXT NOT NULL)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
"""`setting` holds the `RunInfo`, `jobs` each `JobRecord`, and `wishes` each `ControlRequest`."""

_UPSERT = "INSERT INTO jobs VALUES (?, ?, ?) ON CONFLICT (key) DO UPDATE SET body = excluded.body"

Action: TypeAlias = Literal["cancel", "retry", "resume", "restart"]


class ControlRequest(NamedTuple):
    """Something that `elastic jobs` has asked the controller to do to a job."""

    key: int
    job_key: int
    action: Action


def state_folder(path: StrPath) -> Path:
    """The default state folder of a jobs file: `jobs.run` for `jobs.toml`. A folder is its own."""
    path = Path(path)
    return path if path.is_dir() else path.with_suffix(".run")


def controller_lock(folder: Path, timeout_s: float = 0) -> BaseFileLock:
    """The lock that a state folder's one controller holds."""
    return lock_for(folder / STATE_FILE, "controller", timeout_s)


class StateStore:
    """An open state folder. Only the controller changes a job, but anyone may add one or a request.

    With `is_controller`, the SQLite file is created or migrated if need be.
    """

    def __init__(self, folder: Path, *, is_controller: bool = False) -> None:
        self.folder, self._path = folder.resolve(), folder / STATE_FILE
        if is_controller:
            _make_private(self._path)
        elif not self._path.is_file():
            raise InputError(
                f"There is no run in {folder}. Name its jobs file, or its --state folder."
            )
        with self._translated_errors():
            self._db = sqlite3.connect(self._path, timeout=60, isolation_level=None)
        with self._transaction():
            [(application_id,)] = self._query("PRAGMA application_id")
            [(version,)] = self._query("PRAGMA user_version")
            if not self._query("SELECT 1 FROM sqlite_master"):
                for statement in _SCHEMA:
                    self._query(statement)
            elif application_id != _APPLICATION_ID:
                raise InputError(f"{self._path} is another program's. Give another --state.")
            elif version > FORMAT_VERSION:
                raise InputError(
                    f"{self._path} has format version {version}, from a newer elastic. Upgrade."
                )
            elif version < FORMAT_VERSION and is_controller:  # so no older controller is running
                self._migrate_from_version_1()
        self._opened_file = self._path.stat()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def check_not_moved(self) -> None:
        """Raise if the folder has been moved or deleted, when every job would seem to be lost."""
        with suppress(OSError):
            if os.path.samestat(self._path.stat(), self._opened_file):
                return
        raise ElasticError(
            f"{self._path} has been moved or deleted. Jobs that have started go on. If it was "
            "moved, run again with --state set to its new folder."
        )

    def info(self) -> RunInfo | None:
        """The run's settings, or None if no controller has begun it yet."""
        rows = self._query("SELECT body FROM setting")
        return RunInfo.model_validate_json(rows[0][0]) if rows else None

    def records(self, after_key: int = 0) -> list[JobRecord]:
        """The jobs that were added after the one with this key, in order. By default, all jobs."""
        records = []
        query = "SELECT key, body FROM jobs WHERE key > ? ORDER BY key"
        for key, body in self._query(query, after_key):
            records.append(JobRecord.model_validate_json(body))
            records[-1].key = key
        return records

    def save(self, *records: JobRecord) -> None:
        """Write these jobs in one transaction. Those with no key are added."""
        if records:
            with self._transaction():
                self._write(records)

    def begin(self, info: RunInfo, records: Sequence[JobRecord]) -> None:
        """Write a new controller's settings, together with the jobs that it adds or changes."""
        with self._transaction():
            self._query("DELETE FROM setting")
            self._query("INSERT INTO setting VALUES (?)", info.model_dump_json())
            self._write(records)

    def add_request(self, job_key: int, action: Action) -> None:
        """Leave a request for the controller, or for the next one."""
        self._query("INSERT INTO wishes (job, wish) VALUES (?, ?)", job_key, action)

    def requests(self) -> list[ControlRequest]:
        """The requests that no controller has handled yet, oldest first."""
        rows = self._query("SELECT key, job, wish FROM wishes ORDER BY key")
        return [ControlRequest(*row) for row in rows]

    def complete_request(self, request: ControlRequest, record: JobRecord) -> None:
        """Delete a request, and write the job as the request left it, in one transaction."""
        with self._transaction():
            self._write([record])
            self._query("DELETE FROM wishes WHERE key = ?", request.key)

    def folder_of(self, record: JobRecord) -> Path:
        """The folder of all of a job's files."""
        safe_name = re.sub(r"[^A-Za-z0-9_.-]+", "_", record.spec.name)[:60]
        return self.folder / "jobs" / f"{record.key}-{safe_name}"

    def log_of(self, record: JobRecord) -> Path:
        """The file to which all of a job's attempts write their output."""
        return self.folder_of(record) / "log.txt"

    def checkpoints_of(self, record: JobRecord) -> Path:
        """The folder of the checkpoints of a job's current generation."""
        return self.folder_of(record) / f"checkpoints{_generation_suffix(record)}"

    def results_of(self, record: JobRecord) -> Path:
        """The file of the results that a job's current generation has reported."""
        return self.folder_of(record) / f"results{_generation_suffix(record)}.json"

    def mailbox_of(self, record: JobRecord) -> Mailbox:
        """The mailbox of a job's latest attempt."""
        folder = self._mailbox_folder(record, len(record.attempts))
        return Mailbox(folder, record.attempts[-1].mailbox_id)

    def new_mailbox(self, record: JobRecord) -> Mailbox:
        """Make an empty mailbox for a job's next attempt."""
        self.folder_of(record).mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = self._mailbox_folder(record, len(record.attempts) + 1)
        if folder.exists():  # the SQLite file was restored from a backup, which did not know it
            folder.rename(folder.with_name(f"{folder.name}-before-{time.time_ns()}"))
        folder.mkdir(parents=True)
        return Mailbox(folder)

    def _mailbox_folder(self, record: JobRecord, number: int) -> Path:
        return self.folder_of(record) / "runs" / str(number)

    def _migrate_from_version_1(self) -> None:
        """Fill in the folder's original path, which version 1 kept only in its launch specs.

        Anyone could read those, so they are also made private.
        """
        info, records = self.info(), self.records()
        for record in records:
            for number, attempt in enumerate(record.attempts, 1):
                folder = self._mailbox_folder(record, number)
                if spec := Mailbox(folder).get(LaunchSpec):
                    _make_private(folder / "orders")
                    folder = Path(spec.log).parent / "runs" / str(number)
                attempt.mailbox_id = str(folder)
                if info:
                    info.folder = str(folder.parents[3])
        self._write(records)
        if info:
            self._query("UPDATE setting SET body = ?", info.model_dump_json())
        self._query(f"PRAGMA user_version = {FORMAT_VERSION}")

    def _write(self, records: Sequence[JobRecord]) -> None:
        for record in records:
            body = record.model_dump_json(exclude_defaults=True, by_alias=True)
            try:
                self._db.execute(_UPSERT, (record.key or None, record.spec.name, body))
            except sqlite3.IntegrityError:
                raise InputError(
                    f"There is already a job named {record.spec.name}. Choose another name."
                ) from None

    def _query(self, statement: str, *values: object) -> list[Any]:
        with self._translated_errors():
            return self._db.execute(statement, values).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._translated_errors(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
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


def _generation_suffix(record: JobRecord) -> str:
    return f"-{record.generation}" if record.generation > 1 else ""


def _make_private(path: Path) -> None:
    """Create or restrict a file that holds jobs' variables, and so perhaps their tokens."""
    with suppress(OSError):  # some file systems have no modes
        if not path.exists():
            path.touch(mode=0o600)
        path.chmod(0o600)
