"""Why a worker failed: too large a batch, the machine, or the user's code. And its logs."""

import re
import shutil
import tempfile
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import elastic
from elastic.profiles.measurements import FailureKind

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can(no|')t allocate memory|alloc(ation)?_failed|bad_alloc"
    # All that cuDNN says when no algorithm's workspace fits, and then the same from oneDNN.
    r"|unable to find (an engine to execute|a valid cudnn algorithm)|create a primitive$",
    re.I,
)
_NO_SHARED_MEMORY = re.compile(r"shared memory ?\(shm\)|out of shared memory|file </torch_", re.I)
_NETWORK_ERROR = re.compile(r"gloo|nccl|Dist(Backend|Network|Store)?Error", re.I)
# PyTorch's error names only a kind, such as "unhandled system error", and quotes NCCL further down.
_NCCL_CAUSES = (re.compile(r"Last error:[ \n]?(\S.*)"), re.compile(r"NCCL WARN (.+)"))
_TAIL_BYTES = 10**6


@dataclass(frozen=True)
class Failed:
    """A worker's word that it could not answer, or the parent's account of its end."""

    kind: FailureKind
    message: str
    recovered: bool = False
    """Whether the worker can take another request."""
    traceback: str | None = None
    """Set if the fault is in the user's own code, which ends the run. It may be empty."""
    has_exited: bool = False
    """Whether the worker's process ended by itself, or was killed by another."""
    logs: str | None = None
    """The folder, on the node that failed, where the workers' logs were kept."""

    def precedence(self) -> tuple[bool, ...]:
        """A key to sort by. Of several ranks' failures, the greatest caused the others."""
        is_in_user_code = self.traceback is not None
        return self.kind == "out_of_memory", self.has_exited, is_in_user_code, self.kind != "hang"


class WorkerError(Exception):
    """Raised in the parent when the workers cannot answer a request."""

    def __init__(self, failure: Failed) -> None:
        where = f" (the workers' logs are in {failure.logs})" if failure.logs else ""
        super().__init__(failure.message + where)
        self.failure = failure


def failure_of(error: BaseException, *, in_user_code: bool) -> Failed:
    """Classify an error in a worker. `in_user_code` is whether the user's code may be to blame."""
    import torch

    lines = "".join(traceback.format_exception_only(error)).strip().splitlines()
    # A data loader wraps its error in a traceback, whose last line is the cause.
    is_wrapped = "Original Traceback" in str(error) or isinstance(error, SyntaxError)
    summary = (lines[-1] if is_wrapped else lines[0])[:1000]
    if _NO_SHARED_MEMORY.search(summary):
        fix = "/dev/shm is too small for the data loaders. In Docker, raise --shm-size"
        return Failed("crash", f"{summary.rstrip('.')}. {fix}")
    # The compiler, and some libraries, raise an error of their own from the first.
    for one in (error, error.__cause__):
        if isinstance(one, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(one)):
            return Failed("out_of_memory", summary)
    if in_user_code and not _NETWORK_ERROR.search(summary):
        return Failed("crash", summary, traceback=user_traceback(error))
    return Failed("crash", summary)


def user_traceback(error: BaseException) -> str:
    """The error's traceback as Python prints it, from the user's own outermost frame on."""
    report = traceback.TracebackException.from_exception(error)
    report.stack = user_frames(report.stack)
    return "".join(report.format())


def user_frames(stack: traceback.StackSummary) -> traceback.StackSummary:
    """The stack, less the outer frames that are ours, PyTorch's or the standard library's."""
    import torch

    folders = (str(Path(elastic.__file__).parent), str(Path(torch.__file__).parent), "<frozen")
    stdlib = Path(traceback.__file__).parent
    while stack and (
        stack[0].filename.startswith(folders) or stdlib in Path(stack[0].filename).parents[:2]
    ):
        del stack[0]
    return stack


def tail(log: Path) -> str:
    """The last megabyte of a log."""
    with log.open("rb") as stream:
        stream.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        return stream.read().decode(errors="replace")


def nccl_cause(logs: Sequence[Path]) -> str | None:
    """What NCCL gave as the cause of its failure, in the first of these logs that has one."""
    matches = (cause.search(text) for text in map(tail, logs) for cause in _NCCL_CAUSES)
    return next((match[1].strip()[:1000] for match in matches if match), None)


def copy_logs(logs: Sequence[Path], under: Path | None, label: str = "elastic") -> str | None:
    """Copy the logs to a new folder and return its name, or None if the disk refuses."""
    try:
        if under:
            under.mkdir(parents=True, exist_ok=True)
        folder = tempfile.mkdtemp(prefix=label + time.strftime("-%Y%m%d-%H%M%S-"), dir=under)
        for log in logs:
            shutil.copy(log, folder)
    except OSError:
        return None
    return folder
