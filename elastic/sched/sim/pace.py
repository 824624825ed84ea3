"""How fast jobs really run. Only the engine knows this, and no policy can reach it."""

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
    """The share of a job's work that is done, against the share of its run time that has passed.

    The two differ when statistical efficiency changes as training goes on, or a job has stages.

    Args:
        work_ends: The share of the work that is done at the end of each phase.
        phase_costs: What each phase takes, in any unit that is proportional to time.
    """

    def __init__(self, work_ends: tuple[float, ...], phase_costs: list[float]) -> None:
        self.samples_per_sample = total = sum(phase_costs)
        """The sum of the phases' costs."""
        self.work = [0.0, *work_ends]
        self.time = [0.0, *(cost / total for cost in accumulate(phase_costs[:-1])), 1.0]

    def time_share(self, work_share: float) -> float:
        """The share of the run time that it takes to do this share of the work."""
        return _interpolate(work_share, self.work, self.time)

    def work_share(self, time_share: float) -> float:
        """The share of the work that is done in this share of the run time."""
        return _interpolate(time_share, self.time, self.work)


class GroundTruth(Protocol):
    """The real speeds of a kind of job, as the engine needs them. The benchmark brings its own."""

    has_phases: bool
    requested_sample_s: float
    """`sample_s` on the requested GPUs and batch, on the fewest nodes."""

    @property
    def one_gpu_sample_s(self) -> float:
        """`sample_s` on one GPU, at the best allowed batch for each phase."""

    def sample_s(self, gpus: int, nodes: int, batch: int) -> float:
        """Seconds for each sample of the job's work, if the whole job ran on this layout."""

    def course(self, gpus: int, nodes: int, batch: int) -> Course:
        """How the job's work gets done over time on this layout. Only if it `has_phases`."""


class Pace:
    """The `GroundTruth` of the jobs with one request in one pool.

    Their speeds are a table's if there is one, and otherwise what the profile first predicted.
    `speed` says how much faster the pool is than the GPUs that the profile or table describes.
    """

    def __init__(
        self,
        predicted: ThroughputModel,
        profile: Profile,
        table: TruthTable | None,
        gpus_per_node: int,
        speed: float,
    ) -> None:
        self._predicted, self.profile, self.speed = predicted, profile, speed
        self.noise, self.has_phases = profile.noise, profile.noise is not None
        self.has_table = table is not None
        self.step_and_sync_time = (table or profile).step_and_sync_time
        """The true times, before `speed` is applied."""
        self._curves: dict[int, Course] = {}
        self._sample_s: dict[tuple[int, int, int], float] = {}
        gpus, batch = predicted.request.gpus, predicted.request.batch
        self.requested_sample_s = self.sample_s(gpus, fewest_nodes(gpus, gpus_per_node), batch)

    @cached_property
    def one_gpu_sample_s(self) -> float:
        request = self._predicted.request
        if request.min_batch == request.max_batch:
            return self.sample_s(1, 1, request.batch)
        (batches,), (rates,) = self._predicted.candidate_batches(((1, 1),))
        batches = np.unique(batches[rates > 0] if rates.any() else request.batch)
        costs = self.noise.phase_costs(batches) if self.noise else np.ones((1, len(batches)))
        throughputs = [self._throughput(1, 1, batch) for batch in batches.tolist()]
        return float((costs / throughputs).min(axis=1).sum())

    def sample_s(self, gpus: int, nodes: int, batch: int) -> float:
        key = gpus, nodes, batch
        if key not in self._sample_s:
            self._sample_s[key] = self._inefficiency(*key) / self._throughput(*key)
        return self._sample_s[key]

    def course(self, gpus: int, nodes: int, batch: int) -> Course:
        if batch not in self._curves:
            assert self.noise
            self._curves[batch] = Course(self.noise.ends, self.noise.phase_costs(batch).tolist())
        return self._curves[batch]

    def step_s(self, gpus: int, nodes: int, batch: int) -> float:
        """The time of one optimizer step on this layout."""
        return batch * self.sample_s(gpus, nodes, batch) / self._inefficiency(gpus, nodes, batch)

    def _inefficiency(self, gpus: int, nodes: int, batch: int) -> float:
        """The samples that it takes at this batch to do the work of one at the base batch."""
        return self.course(gpus, nodes, batch).samples_per_sample if self.noise else 1.0

    def _throughput(self, gpus: int, nodes: int, batch: int) -> float:
        if not self.has_table:
            return self._predicted.throughput(gpus, nodes, batch)
        rate = self.profile.throughput_by(self.step_and_sync_time, gpus, nodes, batch)
        return self.speed * float(rate)


def _interpolate(x: float, xs: list[float], ys: list[float]) -> float:
    """`np.interp` for one value, without its overhead."""
    right = bisect_right(xs, x, 1, len(xs) - 1)
    x0, y0 = xs[right - 1], ys[right - 1]
    return y0 + (ys[right] - y0) * (x - x0) / (xs[right] - x0)
