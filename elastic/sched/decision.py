"""What comes of a policy's request: a decision, or a refusal."""

from typing import NamedTuple

from elastic.errors import InputError
from elastic.sched.job import Job
from elastic.sched.placement import Placement


class PolicyError(InputError):
    """A policy asked for something that the rules forbid."""


class Decision(NamedTuple):
    """A change of one job's GPUs or batch. The placement is empty on preemption."""

    time: float
    job_id: str
    placement: Placement
    batch: int | None
    local_batch: int | None
    """In a live run, neither is known of a job that does not report."""
    reason: str

    @classmethod
    def of(cls, job: Job, time_s: float, reason: str) -> "Decision":
        local_batch = job.limits.local_batch(job.gpus, job.batch) if job.gpus else 0
        return cls(time_s, job.job_id, job.placement, job.batch, local_batch, reason)
