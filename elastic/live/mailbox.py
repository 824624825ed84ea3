"""The files through which the controller and a job's run talk. Neither needs the other alive."""

import json
import os
import time
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from elastic.common.sandbox.plan import path_of

MARK = "ELASTIC_MAILBOX"
"""In the environment of every process of a run, and so also how we know a process to be ours."""
RESULTS = "ELASTIC_RESULTS"
"""Holds the path of the file to which a job adds its results."""
SUPERVISOR = "ELASTIC_SUPERVISOR"
"""Holds the id of a process that has the mailbox as its working directory."""


class Orders(NamedTuple):
    command: list[str]
    directory: str
    environment: dict[str, str]
    log: str
    checkpoints: str
    gpus: int
    nodes: int = 1
    is_elastic: bool = False
    asked_gpus: int = 1
    batch: int | None = None
    """None leaves it to the script."""
    max_local_batch: int | None = None
    has_batch_range: bool = False
    first_gpus: int | None = None
    """What the job asked for when it began, if that has been edited since."""


class Status(NamedTuple):
    """What the script's first rank last said. Times are since 1970."""

    state: Literal["training", "saving", "paused", "done"]
    written_s: float
    first_step_s: float
    """When this run's first step began."""
    batch: int
    local_batch: int
    passes: int
    samples: int
    """In all of the job's runs."""
    share_done: float | None = None
    step_s: float | None = None
    """Of the optimizer, once it is warm."""
    save_error: str = ""
    saved_samples: int = 0


class Needs(NamedTuple):
    """The counts of GPUs that a script has found that it can take."""

    reason: str
    min_gpus: int | None = None
    max_gpus: int | None = None


class Exit(NamedTuple):
    """How a run's command ended."""

    status: int
    time_s: float
    was_signalled: bool | None = None
    """Whether the run had been told to end. Version 1 does not say."""


class Mailbox:
    """`mark` is the folder's path when the run was launched. It may have been moved since."""

    def __init__(self, folder: str | Path, mark: str = "") -> None:
        self._folder, self.mark = Path(folder), mark or str(folder)
        self._descriptor: int | None = None

    @classmethod
    def of_this_process(cls) -> "Mailbox | None":
        """It follows its folder, if that is moved."""
        return _opened(os.environ[MARK]) if os.environ.get(MARK) else None

    @property
    def folder(self) -> Path:
        if self._descriptor is None:
            return self._folder
        with suppress(OSError):
            if os.path.samestat(os.fstat(self._descriptor), self._folder.stat()):
                return self._folder
        return Path(path_of(self._descriptor))

    def orders(self) -> Orders:
        return Orders(**self.read("orders"))

    def checkpoints(self) -> Path:
        return self._where_it_is_now(self.orders().checkpoints)

    def log(self) -> Path:
        return self._where_it_is_now(self.orders().log)

    def results(self) -> Path:
        return self._where_it_is_now(self.orders().environment[RESULTS])

    def _where_it_is_now(self, path: str) -> Path:
        return Path(os.path.normpath(self.folder / os.path.relpath(path, self.mark)))

    def needs(self) -> Needs | None:
        said = self.read("needs")
        return Needs(**said) if said else None

    def tell_needs(self, needs: Needs) -> None:
        self.write("needs", needs._asdict())

    def exit(self) -> Exit | None:
        said = self.read("exit")
        return Exit(**said) if said else None

    def note_exit(self, status: int, *, was_signalled: bool) -> None:
        """Without it a finished job would count as lost, so this waits out a full disk."""
        ending = Exit(status, time.time(), was_signalled)
        while self.folder.is_dir():
            with suppress(OSError):
                self.write("exit", ending._asdict())
                return
            time.sleep(5)

    def note_cut_short(self) -> None:
        """The job was ended before its work was done, whatever its command exits with."""
        with suppress(OSError):
            (self.folder / "cut-short").touch()

    def was_cut_short(self) -> bool:
        return (self.folder / "cut-short").exists()

    def status(self) -> Status | None:
        said = self.read("status")
        return Status(**said) if said else None

    def tell(self, status: Status) -> None:
        """A report that is lost, as on a full disk, must not stop the training."""
        with suppress(OSError):
            self.write("status", status._asdict())

    def claim(self, pid: int, time_s: float) -> bool:
        """Only the first claim stands. The controller claims with no `pid` to call a run off."""
        draft = self._draft({"pid": pid, "time_s": time_s})
        try:
            os.link(draft, self.folder / "claim")
        except FileExistsError:
            return False
        finally:
            draft.unlink()
        return True

    def ask_to_save(self) -> None:
        (self.folder / "save").touch()

    def withdraw(self) -> None:
        (self.folder / "save").unlink(missing_ok=True)

    def is_asked_to_save(self) -> bool:
        return (self.folder / "save").exists()

    def read(self, name: str) -> Any:
        """None if it has not been written, or was cut short by a crash of the machine."""
        with suppress(OSError, ValueError):
            return json.loads((self.folder / name).read_text())
        return None

    def write(self, name: str, content: object) -> None:
        self._draft(content).replace(self.folder / name)

    def _draft(self, content: object) -> Path:
        draft = self.folder / f".{uuid.uuid4().hex}"
        try:
            draft.touch(mode=0o600)  # orders hold the job's variables, and so perhaps its tokens
            draft.write_text(json.dumps(content))
        except OSError:
            draft.unlink(missing_ok=True)
            raise
        return draft


@cache
def _opened(mark: str) -> Mailbox:
    mailbox = Mailbox(folder := mark)
    if not Path(mark).is_dir() and SUPERVISOR in os.environ:  # it was moved before we started
        import psutil

        folder = psutil.Process(int(os.environ[SUPERVISOR])).cwd()
    mailbox._descriptor = os.open(folder, os.O_RDONLY)
    return mailbox
