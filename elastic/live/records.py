"""What is stored about a run, each of its jobs, and each attempt to run one.

A **run** is all that `elastic run` does with one jobs file. An **attempt** is one launch of a job,
on one count of GPUs. Times are seconds since the run began, unless a field says otherwise.
"""

import time
from statistics import median
from typing import Literal, TypeAlias

from pydantic import BaseModel, ConfigDict

from elastic.live.jobs_file import JobSpec
from elastic.live.mailbox import Status

AttemptEnd: TypeAlias = Literal[
    "finished", "paused", "failed", "out of memory", "unsuited", "interrupted", "cancelled", "void"
]
"""`unsuited` is on a count of GPUs that the script cannot take, and `void` never started."""

_STORED_KEYS = {
    "mailbox_id": "mark",
    "save_requested_s": "asked_s",
    "attempts": "runs",
    "first_attempt": "first_run",
    "generation": "edition",
    "pending_edit": "edit",
}
"""The JSON key of each field that is stored under another name."""
_STORED = ConfigDict(alias_generator=lambda key: _STORED_KEYS.get(key, key), populate_by_name=True)


class RunInfo(BaseModel):
    """The settings of a run, as its latest controller resolved them."""

    began_s: float
    """The Unix time at which the run began."""
    gpus: int
    gpus_per_node: int
    device: Literal["cuda", "cpu"]
    is_slurm: bool
    profiles: str
    policy: str
    needs_lengths: bool = False
    """Whether the policy must be told how long each job runs."""
    folder: str = ""
    """Where the state folder was when a controller last began."""
    jobs_file: str = ""
    borrow_partition: str | None = None
    borrow_qos: str | None = None

    @property
    def borrows(self) -> bool:
        """Whether elastic jobs keep the GPUs that they ask for, and borrow any others."""
        return bool(self.borrow_partition or self.borrow_qos)

    def now_s(self) -> float:
        """The seconds since the run began."""
        return time.time() - self.began_s


class Attempt(BaseModel):
    """One launch of a job, on one count of GPUs."""

    model_config = _STORED

    gpus: int
    nodes: int
    batch: int
    reason: str
    """The policy's reason for this placement."""
    decided_s: float
    """When the policy gave the job these GPUs, which other jobs may still have held."""
    launched_s: float
    mailbox_id: str = ""
    """The id of its mailbox, by which its processes and its Slurm job are known."""
    devices: list[str] = []
    """The UUIDs of its GPUs, or the numbers of its CPU slots. Empty under Slurm."""
    slurm_id: str = ""
    slurm_cluster: str = ""
    base_id: str = ""
    """The `mailbox_id` of the earlier attempt in whose Slurm job it runs, if it has none itself."""
    borrowed_gpus: int = 0
    """Those of its `gpus` that are loans."""
    keeps_base: bool = False
    """Whether its Slurm job has stayed for the next attempt."""
    started_s: float | None = None
    save_requested_s: float | None = None
    """When it was asked to save and stop."""
    pinned_s: float | None = None
    """When it was pinned: left running on its GPUs, out of the policy's reach."""
    stop_reason: str = ""
    killed_s: float | None = None
    ended_s: float | None = None
    end: AttemptEnd | None = None
    status: Status | None = None
    log_offset: int = 0
    """The size of the job's log, in bytes, when this attempt was launched."""

    @property
    def base_gpus(self) -> int:
        """The GPUs that the policy gave it."""
        return self.gpus - self.borrowed_gpus

    @property
    def run_time_s(self) -> float:
        """How long the attempt held its GPUs, once it has ended."""
        return (self.ended_s or 0) - (self.started_s or 0)


class Loan(BaseModel):
    """A Slurm job that others may preempt, which adds GPUs of one node to an elastic job."""

    folder: str
    """Where its script and its messages are, by which it is known."""
    gpus: int
    asked_s: float
    is_in_use: bool = False
    is_wanted: bool = True


class JobRecord(BaseModel):
    """A job, and all that has happened to it."""

    model_config = _STORED

    key: int = 0
    """Its row in the store, or 0 until it has been read from there."""
    spec: JobSpec
    attempts: list[Attempt] = []
    loans: list[Loan] = []
    ending: Literal["finished", "failed", "cancelled", "declined", "not run"] | None = None
    is_cancelled: bool = False
    failures: int = 0
    reason: str = ""
    """The reason for its latest change, worded to follow its name."""
    expected_s: float | None = None
    """When it is predicted to finish."""
    pending_edit: JobSpec | None = None
    """What the jobs file now says of it, if that could not be applied."""
    is_held: bool = False
    """Whether it waits for its user to say if the pending edit resumes from the checkpoint."""
    generation: int = 1
    """One more each time that the job starts afresh, with new checkpoints and results."""
    first_attempt: int = 0
    """The index in `attempts` at which this generation begins."""
    first_gpus: int | None = None
    """The GPUs that this generation first asked for, if the job has been edited since."""
    # Limits that were learned from running out of memory, or from the script itself.
    min_gpus: int | None = None
    max_gpus: int | None = None
    max_local_batch: int | None = None

    @property
    def active_attempt(self) -> Attempt | None:
        """The attempt that has been launched and has not ended, if there is one."""
        return self.attempts[-1] if self.attempts and self.attempts[-1].end is None else None

    @property
    def started_attempts(self) -> list[Attempt]:
        """The attempts that got as far as starting, in all generations."""
        return [attempt for attempt in self.attempts if attempt.started_s is not None]

    @property
    def current_attempts(self) -> list[Attempt]:
        """The attempts of this generation that got as far as starting."""
        return [one for one in self.attempts[self.first_attempt :] if one.started_s is not None]

    @property
    def has_started(self) -> bool:
        """Whether the job has started in this generation."""
        return bool(self.current_attempts)

    @property
    def restarts(self) -> int:
        """How many times the job has started, after the first."""
        return max(0, len(self.started_attempts) - 1)

    @property
    def status(self) -> Status | None:
        """The latest progress report of this generation. Only an elastic script makes any."""
        return next((one.status for one in reversed(self.current_attempts) if one.status), None)

    def reported_share_done(self) -> float | None:
        """The share of its work that the job has done, if its progress reports tell."""
        status = self.status
        if status and status.share_done is None and self.spec.samples:
            return min(1.0, status.samples / self.spec.samples)
        return status.share_done if status else None

    def measured_restart_s(self, info: RunInfo) -> float | None:
        """What a restart costs the job, or None if it has never reported a step.

        That is the median time from a start to the first step, plus the median time from a request
        to save until the attempt was gone.
        """
        starts_s, stops_s = [], []
        for attempt in self.attempts:
            if not attempt.status:
                continue
            first_step_s = attempt.status.first_step_s - info.began_s
            if attempt.started_s is not None:
                starts_s.append(max(0.0, first_step_s - attempt.started_s))
            asked_s = attempt.save_requested_s
            if attempt.end == "paused" and attempt.ended_s and asked_s and first_step_s < asked_s:
                stops_s.append(attempt.ended_s - asked_s)
        return median(starts_s) + median(stops_s or [0.0]) if starts_s else None
