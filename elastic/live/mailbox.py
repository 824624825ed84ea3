"""The files through which the controller and a job's run talk. Neither needs the other alive."""

import json
import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

MARK = "ELASTIC_MAILBOX"
"""In the environment of every process of a run, and so also how we know a process to be ours."""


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


class Mailbox:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)

    @classmethod
    def of_this_process(cls) -> Self | None:
        return cls(os.environ[MARK]) if os.environ.get(MARK) else None

    def orders(self) -> Orders:
        return Orders(**self.read("orders"))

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
            draft.write_text(json.dumps(content))
        except OSError:
            draft.unlink(missing_ok=True)
            raise
        return draft
