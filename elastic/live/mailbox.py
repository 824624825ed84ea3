"""The files through which the controller and a job talk. Neither needs the other to be alive.

Each attempt of a job has a folder of its own, its mailbox. A job may outlive an upgrade, so the
names of the files, their keys and the environment variables are all a stored format.
"""

import json
import math
import os
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from elastic.common.errors import InputError
from elastic.common.sandbox.plan import path_of

MAILBOX_VARIABLE = "ELASTIC_MAILBOX"
"""Holds the mailbox's id in every process of an attempt, and so also marks a process as ours."""
RESULTS_VARIABLE = "ELASTIC_RESULTS"
"""Holds the path of the file to which a job adds its results."""
SUPERVISOR_VARIABLE = "ELASTIC_SUPERVISOR"
"""Holds the id of a process that has the mailbox as its working directory."""

TrainingPhase: TypeAlias = Literal["training", "saving", "paused", "done"]
Results: TypeAlias = dict[str, float | str | None]
"""The values that a job has reported, such as its final loss, by name."""


class LaunchSpec(NamedTuple):
    """What the controller tells an attempt: the command to run, and the GPUs and batch to use."""

    command: list[str]
    directory: str
    environment: dict[str, str]
    log: str
    checkpoints: str
    gpus: int
    nodes: int = 1
    is_elastic: bool = False
    asked_gpus: int = 1
    """The GPUs that the job asks for in the jobs file."""
    batch: int | None = None
    """The global batch. None leaves it to the script."""
    max_local_batch: int | None = None
    has_batch_range: bool = False
    first_gpus: int | None = None
    """The GPUs that the job asked for when it began, if it has been edited since."""
    holds_base: bool = False
    """Whether its Slurm job waits, after it has saved, for the job's next attempt."""
    loans: Sequence[tuple[str, int]] = ()
    """The name and the GPUs of each node that is borrowed. They are the last of its `nodes`."""

    def base_layout(self) -> tuple[int, int]:
        """Its nodes and its GPUs, less those that are borrowed."""
        return self.nodes - len(self.loans), self.gpus - sum(gpus for _, gpus in self.loans)


class Status(NamedTuple):
    """The latest progress report of a script's first rank. Times are Unix times."""

    state: TrainingPhase
    written_s: float
    first_step_s: float
    """When this attempt's first step began."""
    batch: int
    local_batch: int
    passes: int
    samples: int
    """The samples trained on, in all of the job's attempts."""
    share_done: float | None = None
    step_s: float | None = None
    """The mean time of a step. None until the warm-up is over."""
    save_error: str = ""
    saved_samples: int = 0
    """What `samples` was at the latest checkpoint."""


class GpuLimits(NamedTuple):
    """The counts of GPUs that a script has found that it can run on, and why."""

    reason: str
    min_gpus: int | None = None
    max_gpus: int | None = None


class Claim(NamedTuple):
    """The supervisor that started an attempt. `pid` is 0 if the controller called it off first."""

    pid: int
    time_s: float


class Exit(NamedTuple):
    """How an attempt's command ended. A negative `status` is a signal's number."""

    status: int
    time_s: float
    was_signalled: bool | None = None
    """Whether the attempt had been sent SIGTERM. Version 1 does not say."""


class Assignment(NamedTuple):
    """The attempt that a Slurm job which is already running is to take part in, or "" for none."""

    mailbox_id: str
    node: int = 0


class Grant(NamedTuple):
    """The node that a loan has been given, and whether Slurm has said that it wants it back."""

    node: str
    is_recalled: bool = False


Message = TypeVar("Message", LaunchSpec, Status, GpuLimits, Claim, Exit, Assignment, Grant)
_FILES = {LaunchSpec: "orders", Status: "status", GpuLimits: "needs", Claim: "claim", Exit: "exit"}
_FILES |= {Assignment: "assignment", Grant: "grant"}


class Mailbox:
    """One attempt's folder of messages. It holds the latest one of each type.

    Its `id` is the folder's path at the launch, which stays the same if the folder is moved.
    """

    def __init__(self, folder: str | Path, mailbox_id: str = "") -> None:
        self.id = mailbox_id or str(folder)
        self._folder = Path(folder)
        self._descriptor: int | None = None

    @property
    def folder(self) -> Path:
        """Where the mailbox is. One from `current_mailbox` follows its folder if that is moved."""
        if self._descriptor is None:
            return self._folder
        with suppress(OSError):
            if os.path.samestat(os.fstat(self._descriptor), self._folder.stat()):
                return self._folder
        return Path(path_of(self._descriptor))

    def locate(self, path: str) -> Path:
        """Where a path of the `LaunchSpec` is now, in case the state folder has been moved."""
        return Path(os.path.normpath(self.folder / os.path.relpath(path, self.id)))

    def launch_spec(self) -> LaunchSpec:
        """The attempt's `LaunchSpec`, which is there before any of its processes is."""
        return LaunchSpec(**self.read_json(_FILES[LaunchSpec]))

    def get(self, kind: type[Message]) -> Message | None:
        """The latest message of this type, if there is one."""
        fields = self.read_json(_FILES[kind])
        return kind(**fields) if fields else None

    def get_afresh(self, kind: type[Message]) -> Message | None:
        """`get`, for a message from another node, which a network file system may hide a while."""
        with suppress(OSError):
            list(self.folder.iterdir())
        return self.get(kind)

    def put(self, message: Message) -> None:
        """Write a message, in place of any earlier one of its type."""
        self.write_json(_FILES[type(message)], message._asdict())

    def claim(self, pid: int) -> bool:
        """Claim the attempt for a supervisor. Only the first claim stands, and returns True."""
        draft = self._write_draft(Claim(pid, time.time())._asdict())
        try:
            os.link(draft, self.folder / _FILES[Claim])
        except FileExistsError:
            return False
        finally:
            draft.unlink()
        return True

    def call_off(self) -> bool:
        """Make sure that the attempt never starts. Returns False if it was claimed before."""
        return self.claim(0)

    def start_time_s(self) -> float | None:
        """The Unix time at which a supervisor claimed the attempt, if one has."""
        claim = self.get(Claim)
        return claim.time_s if claim and claim.pid else None

    def pids(self) -> dict[str, int]:
        """The process ids of the supervisor, the monitor and the command, once all have started."""
        return self.read_json("pids") or {}

    def record_exit(self, status: int, *, was_signalled: bool) -> None:
        """Write the `Exit`. Without one a finished job counts as lost, so wait out a full disk."""
        ending = Exit(status, time.time(), was_signalled)
        while self.folder.is_dir():
            with suppress(OSError):
                self.put(ending)
                return
            time.sleep(5)

    def mark_cut_short(self) -> None:
        """Note that the job was ended before its work was done, whatever its exit status."""
        with suppress(OSError):
            (self.folder / "cut-short").touch()

    def was_cut_short(self) -> bool:
        """Whether the job was marked as ended before its work was done."""
        return (self.folder / "cut-short").exists()

    def mark_base_held(self) -> None:
        """Note that the attempt is over, and that its Slurm job waits for an `Assignment`."""
        (self.folder / "held").touch()

    def is_base_held(self) -> bool:
        """Whether the attempt's Slurm job has stayed for the next one."""
        return (self.folder / "held").exists()

    def request_save(self) -> None:
        """Ask the script to save a checkpoint and exit."""
        (self.folder / "save").touch()

    def cancel_save_request(self) -> None:
        """Take back the request to save and exit, if there is one."""
        (self.folder / "save").unlink(missing_ok=True)

    def is_save_requested(self) -> bool:
        """Whether the script is asked to save a checkpoint and exit."""
        return (self.folder / "save").exists()

    def read_json(self, name: str) -> Any:
        """A file's content. None if it is absent, or was truncated by a crash of the machine."""
        with suppress(OSError, ValueError):
            return json.loads((self.folder / name).read_text())
        return None

    def write_json(self, name: str, content: object) -> None:
        """Write a file atomically, for its owner alone to read."""
        self._write_draft(content).replace(self.folder / name)

    def _write_draft(self, content: object) -> Path:
        draft = self.folder / f".{uuid.uuid4().hex}"
        try:
            draft.touch(mode=0o600)  # a job's variables may hold tokens
            draft.write_text(json.dumps(content))
        except OSError:
            draft.unlink(missing_ok=True)
            raise
        return draft


def current_mailbox() -> Mailbox | None:
    """The mailbox of the attempt that this process belongs to. None outside `elastic run`."""
    mailbox_id = os.environ.get(MAILBOX_VARIABLE)
    return open_mailbox(mailbox_id) if mailbox_id else None


@cache
def open_mailbox(mailbox_id: str) -> Mailbox:
    """Open a mailbox from inside its attempt, so that it follows its folder if that is moved."""
    mailbox, folder = Mailbox(mailbox_id), mailbox_id
    if not Path(folder).is_dir() and SUPERVISOR_VARIABLE in os.environ:  # it has moved already
        import psutil

        folder = psutil.Process(int(os.environ[SUPERVISOR_VARIABLE])).cwd()
    mailbox._descriptor = os.open(folder, os.O_RDONLY)
    return mailbox


# A job's results, which all of its attempts add to one file.


def report(**values: Any) -> None:
    """Record a job's results, for `elastic jobs list` and the end of the run to show.

    A later value replaces an earlier one of the same name. Nothing is recorded outside
    `elastic run`, or on any rank but the first.

    Args:
        **values: The results by name, such as `loss=0.2`. Each is a number, some text, None, or a
            tensor or array with one element.

    Raises:
        InputError: A value is none of those.
    """
    results = {name: _checked_result(name, value) for name, value in values.items()}
    mailbox = current_mailbox()
    if not mailbox or RESULTS_VARIABLE not in os.environ or os.environ.get("RANK", "0") != "0":
        return
    path = mailbox.locate(mailbox.launch_spec().environment[RESULTS_VARIABLE])
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(json.dumps(read_results(path) | results) + "\n")
    draft.replace(path)


def read_results(path: Path) -> Results:
    """Merge the JSON objects in a job's results file, and skip whatever else the file holds."""
    text = read_tail(path, max_bytes=2**20)
    results: Results = {}
    decoder, position = json.JSONDecoder(), 0
    while (position := text.find("{", position)) >= 0:
        try:
            values, position = decoder.raw_decode(text, position)
            results |= {name: _json_scalar(value) for name, value in values.items()}
        except (ValueError, RecursionError):
            position = text.find("\n", position)
            if position < 0:
                break
    return results


def read_tail(path: Path, offset: int = 0, max_bytes: int = 2**16) -> str:
    """The end of a file that a job writes, from `offset` at the earliest. Empty if unreadable."""
    with suppress(OSError), path.open("rb") as stream:
        stream.seek(max(offset, path.stat().st_size - max_bytes))
        return stream.read().decode(errors="replace")
    return ""


def _checked_result(name: str, value: Any) -> float | str | None:
    if hasattr(value, "item") and math.prod(value.shape) == 1:  # a tensor, or NumPy's scalar
        value = value.item()
    if not isinstance(value, int | float | str | None):
        raise InputError(f"A result must be one number or some text, and {name} is neither.")
    return _json_scalar(value)


def _json_scalar(value: object) -> float | str | None:
    """Turn lists and dicts into text, and also NaN, which JSON lacks and a loss may well be."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if isinstance(value, int | float | str | None) else json.dumps(value)
