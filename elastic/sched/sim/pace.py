"""How fast jobs really run. Only the engine holds these."""

from bisect import bisect_right
from functools import cached_property
from itertools import accumulate
from typing import Protocol

import numpy as np

from elastic.profiles.batching import fewest_nodes
from elastic.profiles.profile import Profile
from elastic.sched.sim.truth import TruthTable
from elastic.sched.throughput.model import ThroughputModel


class Course:
    """Shares of a job's work against shares of its run time, in one way of running it.

    They differ when statistical efficiency changes as training goes on, or a job has stages.
    """

    def __init__(self, work_ends: tuple[float, ...], phase_costs: list[float]) -> None:
        self.samples_per_sample = sum(phase_costs)
        self.work = [0.0, *work_ends]
        self.time = [
            0.0,
            *(cost / self.samples_per_sample for cost in accumulate(phase_costs[:-1])),
            1.0,
        ]

    def time_share(self, work_share: float) -> float:
        return _interpolate(work_share, self.work, self.time)

    def work_share(self, time_share: float) -> float:
        return _interpolate(time_share, self.time, self.work)


class Paced(Protocol):
    """The truth about a kind of job."""

    has_phases: bool
    requested_sample_s: float

    @property
    def one_gpu_sample_s(self) -> float: ...

    def sample_s(self, gpus: int, nodes: int, batch: int) -> float: ...

    def course(self, gpus: int, nodes: int, batch: int) -> Course: ...


class Pace:
    """The real speeds of all the jobs with one request: a table's, or else as first predicted."""

    def __init__(
        self,
        predicted: ThroughputModel,
        profile: Profile,
        truth: TruthTable | None,
        gpus_per_node: int,
        speed: float = 1.0,
    ) -> None:
        self.request = request = predicted.request
        self.noise = profile.noise
        self.has_phases = profile.noise is not None
        self._predicted = predicted
        self.profile, self.speed, self.has_table = profile, speed, truth is not None
        self.times = (truth or profile).step_and_sync_time
        """Before `speed`."""
        self._courses: dict[int, Course] = {}
        self._sample_s: dict[tuple[int, int, int], float] = {}
        packed_nodes = fewest_nodes(request.gpus, gpus_per_node)
        self.requested_sample_s = self.sample_s(request.gpus, packed_nodes, request.batch)

    def sample_s(self, gpus: int, nodes: int, batch: int) -> float:
        """Seconds for each sample of the job's work, if the whole job ran this way."""
        key = gpus, nodes, batch
        if key not in self._sample_s:
            samples = self.course(gpus, nodes, batch).samples_per_sample if self.noise else 1.0
            self._sample_s[key] = samples / self._throughput(gpus, nodes, batch)
        return self._sample_s[key]

    def course(self, gpus: int, nodes: int, batch: int) -> Course:
        """Only for a profile with a noise table: without one, work and time go in step."""
        if batch not in self._courses:
            assert self.noise
            self._courses[batch] = Course(self.noise.ends, self.noise.phase_costs(batch).tolist())
        return self._courses[batch]

    @cached_property
    def one_gpu_sample_s(self) -> float:
        """`sample_s` on one GPU, at the best allowed batch for each phase."""
        request = self.request
        if request.min_batch == request.max_batch:
            return self.sample_s(1, 1, request.batch)
        batches, rates = (row[0] for row in self._predicted.candidate_batches(((1, 1),)))
        batches = np.unique(batches[rates > 0] if rates.any() else request.batch)
        costs = self.noise.phase_costs(batches) if self.noise else np.ones((1, len(batches)))
        throughputs = [self._throughput(1, 1, batch) for batch in batches.tolist()]
        return float((costs / throughputs).min(axis=1).sum())

    def step_s(self, gpus: int, nodes: int, batch: int) -> float:
        """Of the optimizer."""
        samples = self.course(gpus, nodes, batch).samples_per_sample if self.noise else 1.0
        return batch * self.sample_s(gpus, nodes, batch) / samples

    def _throughput(self, gpus: int, nodes: int, batch: int) -> float:
        if not self.has_table:
            return self._predicted.throughput(gpus, nodes, batch)
        return self.speed * float(self.profile.throughput_by(self.times, gpus, nodes, batch))


def _interpolate(x: float, xs: list[float], ys: list[float]) -> float:
    """`np.interp` for one value, without its overhead."""
    right = bisect_right(xs, x, 1, len(xs) - 1)
    x0, y0 = xs[right - 1], ys[right - 1]
    return y0 + (ys[right] - y0) * (x - x0) / (xs[right] - x0)
