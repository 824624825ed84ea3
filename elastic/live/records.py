"""What is known of a run, of each of its jobs, and of each time that one was launched."""

import time
from typing import Literal, TypeAlias

from pydantic import BaseModel

from elastic.live.jobs_file import JobSpec
from elastic.live.mailbox import Status

RunEnd: TypeAlias = Literal[
    "finished", "paused", "failed", "out of memory", "unsuited", "interrupted", "cancelled", "void"
]
"""An `unsuited` run had a count of GPUs that its script cannot take. A `void` one never started."""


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
    folder: str = ""
    """Where the state was when a controller last began."""
    jobs_file: str = ""


class Run(BaseModel):
    """One launch of a job, on one count of GPUs."""

    gpus: int
    nodes: int
    batch: int
    reason: str
    decided_s: float
    """When the policy gave it the GPUs, which other jobs may still have held."""
    launched_s: float
    mark: str = ""
    """Where its mailbox was then, by which its processes and its Slurm job are known."""
    devices: list[str] = []
    slurm_id: str = ""
    slurm_cluster: str = ""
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
    ending: Literal["finished", "failed", "cancelled", "declined", "not run"] | None = None
    is_cancelled: bool = False
    failures: int = 0
    reason: str = ""
    """For its latest change."""
    expected_s: float | None = None
    """When it is predicted to finish."""
    edit: JobSpec | None = None
    """What the file says of it, if that has not been taken in."""
    is_held: bool = False
    """Until its user says whether the edit is to resume from the checkpoint."""
    edition: int = 1
    """It counts the times that the job started afresh. Each has its own checkpoints and results."""
    first_run: int = 0
    """The place of this edition's first among the runs."""
    first_gpus: int | None = None
    # What running out of memory, or the script itself, has shown.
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
    def current_runs(self) -> list[Run]:
        """Those of this edition that have started."""
        return [run for run in self.runs[self.first_run :] if run.started_s is not None]

    @property
    def has_started(self) -> bool:
        return bool(self.current_runs)

    @property
    def status(self) -> Status | None:
        return next((run.status for run in reversed(self.current_runs) if run.status), None)


def now_s(setting: Setting) -> float:
    return time.time() - setting.began_s
