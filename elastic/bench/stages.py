"""A job as a chain of stages, and how fast each runs on so many workers."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from elastic.common.tables import Floats
from elastic.sched.limits import Limits, Request
from elastic.sched.sim.kinds import JobKind
from elastic.sched.sim.pace import Course
from elastic.sched.throughput.model import ThroughputModel
from elastic.sched.throughput.scaling import Scaling

_BATCH = 10**9  # the engine's jobs have one, and these have no use for it


class Stage(Protocol):
    @property
    def width(self) -> int:
        """The most workers that it can keep busy."""

    def time_s(self, workers: int) -> float: ...


class Tasks(NamedTuple):
    """Independent tasks, and then an exchange of their output."""

    width: int
    work_s: float
    shuffle_s: float = 0.0
    """What the output would take through one worker's link."""
    barrier_s: float = 0.0

    def time_s(self, workers: int) -> float:
        used = min(workers, self.width)
        # All but its own share leaves each worker, and an oversubscribed network's capacity grows
        # more slowly than the workers do.
        exchange_s = self.shuffle_s * (1 - 1 / used) / math.sqrt(used)
        return self.work_s / used + exchange_s + self.barrier_s


class Epochs(NamedTuple):
    """Training, at a profile's speeds."""

    rates: tuple[float, ...]
    """On 1, 2, 3... workers; never falling."""
    samples: float

    @property
    def width(self) -> int:
        return len(self.rates)

    def time_s(self, workers: int) -> float:
        return self.samples / self.rates[min(workers, self.width) - 1]


@dataclass(frozen=True)
class StagedJob:
    job_id: str
    submit_s: float
    stages: Sequence[Stage]
    misjudged_by: Sequence[float]
    """For each stage: the estimate of its time, over its real one."""
    deadline_factor: float
    shuffle_gb: float = 0.0
    resize_s: float = 0.0

    @property
    def width(self) -> int:
        return max(stage.width for stage in self.stages)

    def time_s(self, workers: int) -> float:
        return sum(stage.time_s(workers) for stage in self.stages)


class StagedPace:
    """The job as the engine runs it. Its work is counted in seconds on one worker."""

    def __init__(self, job: StagedJob, max_workers: int) -> None:
        self.job = job
        width = min(job.width, max_workers)
        self.request = Request("", width, _BATCH, 1, width, _BATCH, _BATCH)
        self.restart_delay_s = job.resize_s
        self.has_phases = len(job.stages) > 1
        alone_s = list(accumulate(stage.time_s(1) for stage in job.stages))
        self._ends = tuple(time_s / alone_s[-1] for time_s in alone_s)
        self._courses: dict[int, Course] = {}
        self.one_gpu_sample_s = alone_s[-1]
        self.requested_sample_s = job.time_s(width)
        self.deadline_s = job.submit_s + job.deadline_factor * (job.resize_s + job.time_s(width))
        self._max_workers = max_workers
        self._counts = _counts_up_to(width)
        # For each stage and count: its estimated time, and that of all the stages after it.
        self._own_s = [
            [error * stage.time_s(count) for count in self._counts]
            for stage, error in zip(job.stages, job.misjudged_by, strict=True)
        ]
        self._later_s = (np.cumsum(self._own_s[::-1], axis=0)[::-1] - self._own_s).tolist()

    def kind(self) -> JobKind:
        limits = Limits(self.request, (1, _BATCH))
        speeds = (
            ThroughputModel(limits, _Speeds(one), self._max_workers) for one in self.job.stages
        )
        return JobKind(limits, list(map(Scaling, speeds)), self, self.restart_delay_s)

    def sample_s(self, gpus: int, nodes: int, batch: int) -> float:
        return self.course(gpus, nodes, batch).samples_per_sample

    def course(self, gpus: int, nodes: int, batch: int) -> Course:
        if gpus not in self._courses:
            times_s = [stage.time_s(gpus) for stage in self.job.stages]
            self._courses[gpus] = Course(self._ends, times_s)
        return self._courses[gpus]

    def place(self, done: float) -> tuple[int, float]:
        """The present stage, and the share of it that is left."""
        at = bisect_right(self._ends, done + 1e-9, hi=len(self._ends) - 1)
        begins = self._ends[at - 1] if at else 0.0
        return at, min(1.0, max(0.0, (self._ends[at] - done) / (self._ends[at] - begins)))

    def outlook(self, done: float) -> tuple[int, tuple[tuple[int, float], ...]]:
        """The present stage's width, and the estimated seconds left by count of workers."""
        at, left = self.place(done)
        rows = zip(self._counts, self._own_s[at], self._later_s[at], strict=True)
        curve = tuple([(count, left * own_s + later_s) for count, own_s, later_s in rows])
        return min(self.job.stages[at].width, self.request.gpus), curve


class _Speeds:
    """One stage, as the replay's own policies ask about it."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    def throughput(self, gpus: ArrayLike, nodes: ArrayLike, batch: ArrayLike) -> Floats:
        speeds: Floats = self._stage.time_s(1) / np.vectorize(self._stage.time_s)(gpus)
        return speeds

    def sync_s(self, gpus: ArrayLike, nodes: ArrayLike, batch: ArrayLike) -> Floats:
        return np.zeros(np.shape(gpus))


@cache
def _counts_up_to(width: int) -> tuple[int, ...]:
    return (*(2**power for power in range((width - 1).bit_length())), width)
