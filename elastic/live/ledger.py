"""Everything that a run must not forget, in SQLite."""

import os
import re
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

from elastic.common.errors import ElasticError, InputError
from elastic.live.mailbox import Mailbox
from elastic.live.records import JobRecord, Setting

FORMAT_VERSION = 2
FILE = "state.sqlite"
_APPLICATION = 0x456C6173
_TABLES = (
    "CREATE TABLE setting (body TEXT NOT NULL)",
    "CREATE TABLE jobs (key INTEGER PRIMARY KEY, name TEXT UNIQUE NOT NULL, body TEXT NOT NULL)",
    "CREATE TABLE wishes (key INTEGER PRIMARY KEY, job INTEGER NOT NULL, wish TEXT NOT NULL)",
)
Wish: TypeAlias = Literal["cancel", "retry", "resume", "restart"]


class Ledger:
    """The controller alone changes a job. Anyone may add one, or leave it a wish."""

    def __init__(self, folder: Path, *, creates: bool = False) -> None:
        self.folder, self._path = folder.resolve(), folder / FILE
        if not (creates or self._path.is_file()):
            raise InputError(
                f"There is no run in {folder}. Name its jobs file, or its --state folder."
            )
        if creates:
            _keep_private(self._path)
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
            elif version < FORMAT_VERSION and creates:  # an older controller is then not running
                self._migrate()
        self._identity = self._path.stat()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def setting(self) -> Setting | None:
        rows = self._rows("SELECT body FROM setting")
        return Setting.model_validate_json(rows[0][0]) if rows else None

    def records(self, after_key: int = 0) -> list[JobRecord]:
        rows = self._rows("SELECT key, body FROM jobs WHERE key > ? ORDER BY key", after_key)
        records = [JobRecord.model_validate_json(body) for _, body in rows]
        for (key, _), record in zip(rows, records, strict=True):
            record.key = key
        return records

    def check_in_place(self) -> None:
        """Without its folder a controller would take every job for lost."""
        with suppress(OSError):
            if os.path.samestat(self._path.stat(), self._identity):
                return
        raise ElasticError(
            f"{self._path} has been moved or deleted. Jobs that have started go on. If it was "
            "moved, run again with --state set to its new folder."
        )

    def begin(self, setting: Setting, records: Sequence[JobRecord]) -> None:
        """Those with no key are new."""
        with self._change() as db:
            db.execute("DELETE FROM setting")
            db.execute("INSERT INTO setting VALUES (?)", (setting.model_dump_json(),))
            for record in records:
                self._write(record)

    def save(self, *records: JobRecord) -> None:
        if not records:
            return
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

    def checkpoints_of(self, record: JobRecord) -> Path:
        return self.folder_of(record) / f"checkpoints{_suffix(record)}"

    def results_of(self, record: JobRecord) -> Path:
        return self.folder_of(record) / f"results{_suffix(record)}.json"

    def mailbox_of(self, record: JobRecord) -> Mailbox:
        """Of its latest run."""
        return Mailbox(self._run_folder(record, len(record.runs)), record.runs[-1].mark)

    def new_mailbox(self, record: JobRecord) -> Mailbox:
        """For its next run. One that a state restored from a backup does not know is set aside."""
        self.folder_of(record).mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = self._run_folder(record, len(record.runs) + 1)
        if folder.exists():
            folder.rename(folder.with_name(f"{folder.name}-before-{time.time_ns()}"))
        folder.mkdir(parents=True)
        return Mailbox(folder)

    def _run_folder(self, record: JobRecord, number: int) -> Path:
        return self.folder_of(record) / "runs" / str(number)

    def _migrate(self) -> None:
        """Version 1 noted where its folder was only in each run's orders, which all could read."""
        setting, records = self.setting(), self.records()
        for record in records:
            for number, run in enumerate(record.runs, 1):
                folder = self._run_folder(record, number)
                run.mark = str(folder)
                if orders := Mailbox(folder).read("orders"):
                    _keep_private(folder / "orders")
                    run.mark = str(Path(orders["log"]).parent / "runs" / str(number))
                if setting:
                    setting.folder = str(Path(run.mark).parents[3])
            self._write(record)
        if setting:
            self._db.execute("UPDATE setting SET body = ?", (setting.model_dump_json(),))
        self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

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


def _suffix(record: JobRecord) -> str:
    return f"-{record.edition}" if record.edition > 1 else ""


def _keep_private(path: Path) -> None:
    """It holds jobs' variables, and so perhaps tokens. Some file systems have no modes."""
    with suppress(OSError):
        if not path.exists():
            path.touch(mode=0o600)
        path.chmod(0o600)
