"""A job as a chain of stages, and the time that each takes on a given count of workers."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from elastic.common.tables import Floats
from elastic.sched.limits import Limits, Request
from elastic.sched.sim.truth import ProgressCurve
from elastic.sched.sim.workload import JobKind
from elastic.sched.throughput.model import ThroughputModel
from elastic.sched.throughput.scaling import Scaling

_BATCH = 10**9  # the engine needs a batch size, and one this large never limits a job's workers


class TaskStage(NamedTuple):
    """A stage of independent tasks, followed by a shuffle of their output and a barrier."""

    width: int
    """The most workers that the stage can keep busy."""
    work_s: float
    shuffle_s: float = 0.0
    """The time to send the whole output through one worker's link."""
    barrier_s: float = 0.0

    def time_s(self, workers: int) -> float:
        """The stage's duration on this many workers."""
        used = min(workers, self.width)
        # All but its own share leaves each worker, and an oversubscribed network's capacity grows
        # more slowly than the workers do.
        exchange_s = self.shuffle_s * (1 - 1 / used) / math.sqrt(used)
        return self.work_s / used + exchange_s + self.barrier_s


class TrainingStage(NamedTuple):
    """A stage that trains on a number of samples, at a profile's speeds."""

    throughputs: tuple[float, ...]
    """Samples a second on 1, 2, 3... workers. They never fall."""
    samples: float

    @property
    def width(self) -> int:
        """The most workers that the stage can keep busy."""
        return len(self.throughputs)

    def time_s(self, workers: int) -> float:
        """The stage's duration on this many workers."""
        return self.samples / self.throughputs[min(workers, self.width) - 1]


Stage: TypeAlias = TaskStage | TrainingStage


@dataclass(frozen=True)
class StagedJob:
    """One job of a workload, whose stages run one after another."""

    job_id: str
    submit_s: float
    stages: Sequence[Stage]
    estimate_errors: Sequence[float]
    """For each stage, its estimated duration over its real one."""
    deadline_factor: float
    """The time that the job is allowed, as a multiple of its run time at full width."""
    shuffle_gb: float = 0.0
    resize_s: float = 0.0

    @property
    def width(self) -> int:
        """The most workers that any stage can keep busy."""
        return max(stage.width for stage in self.stages)

    def time_s(self, workers: int) -> float:
        """The job's run time on this many workers."""
        return sum(stage.time_s(workers) for stage in self.stages)


class SimulatedJob:
    """A job on a cluster of limited size: its deadline, true speeds and estimated time left.

    To the replay engine, it is a job of one sample, with a phase for each stage.
    """

    def __init__(self, spec: StagedJob, max_workers: int) -> None:
        self.spec = spec
        self.width = width = min(spec.width, max_workers)
        self.deadline_s = spec.submit_s + spec.deadline_factor * (
            spec.resize_s + spec.time_s(width)
        )
        work_ends_s = list(accumulate(stage.time_s(1) for stage in spec.stages))
        self.work_s = work_ends_s[-1]
        self.has_phases = len(spec.stages) > 1
        self.one_gpu_sample_s = self.work_s
        self.requested_sample_s = spec.time_s(width)
        self._max_workers = max_workers
        self._stage_ends = tuple(end_s / self.work_s for end_s in work_ends_s)
        self._progress_by_workers: dict[int, ProgressCurve] = {}
        # Estimates are made for the powers of two below the width, and for the width itself.
        self._counts = [2**power for power in range((width - 1).bit_length())] + [width]
        # For each stage and count: its estimated time, and that of all the stages after it.
        self._stage_s = [
            [error * stage.time_s(count) for count in self._counts]
            for stage, error in zip(spec.stages, spec.estimate_errors, strict=True)
        ]
        self._later_s = (np.cumsum(self._stage_s[::-1], axis=0)[::-1] - self._stage_s).tolist()

    def kind(self) -> JobKind:
        """The job's limits and speeds, in the form that the engine and its policies take."""
        request = Request("", self.width, _BATCH, 1, self.width, _BATCH, _BATCH)
        limits = Limits(request, (1, _BATCH))
        scalings = [
            Scaling(ThroughputModel(limits, _StageSpeedup(stage), self._max_workers))
            for stage in self.spec.stages
        ]
        return JobKind(limits, scalings, self, self.spec.resize_s)

    def sample_s(self, gpus: int, nodes: int, batch: int) -> float:
        """The job's true run time on `gpus` workers."""
        return self.progress_curve(gpus, nodes, batch).total_cost

    def progress_curve(self, gpus: int, nodes: int, batch: int) -> ProgressCurve:
        """How the job's work advances with its run time on `gpus` workers."""
        if gpus not in self._progress_by_workers:
            times_s = [stage.time_s(gpus) for stage in self.spec.stages]
            self._progress_by_workers[gpus] = ProgressCurve(self._stage_ends, times_s)
        return self._progress_by_workers[gpus]

    def stage_at(self, done: float) -> tuple[int, float]:
        """The present stage's index and the share of it that is left, at this share of the work."""
        index = bisect_right(self._stage_ends, done + 1e-9, hi=len(self._stage_ends) - 1)
        start = self._stage_ends[index - 1] if index else 0.0
        end = self._stage_ends[index]
        return index, min(1.0, max(0.0, (end - done) / (end - start)))

    def demand_and_curve(self, done: float) -> tuple[int, tuple[tuple[int, float], ...]]:
        """The `demand` and `curve` of the job's `JobView`, once this share of its work is done."""
        index, share_left = self.stage_at(done)
        rows = zip(self._counts, self._stage_s[index], self._later_s[index], strict=True)
        curve = [(count, share_left * stage_s + later_s) for count, stage_s, later_s in rows]
        return min(self.spec.stages[index].width, self.width), tuple(curve)


class _StageSpeedup(NamedTuple):
    """One stage's speed-up over one worker, which a replay policy takes as its throughput."""

    stage: Stage

    def throughput(self, gpus: ArrayLike, nodes: ArrayLike, batch: ArrayLike) -> Floats:
        return np.asarray(self.stage.time_s(1) / np.vectorize(self.stage.time_s)(gpus))

    def sync_s(self, gpus: ArrayLike, nodes: ArrayLike, batch: ArrayLike) -> Floats:
        return np.zeros(np.shape(gpus))
