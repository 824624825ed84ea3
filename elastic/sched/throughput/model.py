"""The predicted throughput of one request, cached, and the same as reports have corrected it."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from elastic.common.tables import Floats, Ints
from elastic.profiles import batching
from elastic.sched.limits import Limits
from elastic.sched.throughput.kalman import Assumed, KalmanState, StepParts

Layouts: TypeAlias = tuple[tuple[int, int], ...]
"""Pairs of a GPU count and a node count."""


class Speeds(Protocol):
    """A profile, or anything else that says how fast a job runs. The batch is the global one."""

    def throughput(self, gpus: ArrayLike, nodes: ArrayLike, batch: ArrayLike) -> Floats:
        """Samples a second."""

    def sync_s(self, gpus: ArrayLike, nodes: ArrayLike, batch: ArrayLike) -> Floats:
        """The seconds of communication in one step."""


class ThroughputModel:
    """Predicted samples a second for one request in one pool. All phases of training share one."""

    one_gpu_ratio = 1.0
    """Its speed on one GPU, over its profile's."""

    def __init__(
        self,
        limits: Limits,
        profile: Speeds,
        gpus_per_node: int,
        known: dict[tuple[int, int, int], float] | None = None,
        pool: str = "",
        assumed: Assumed | None = None,
    ) -> None:
        self.limits, self.request = limits, limits.request
        self.pool, self.assumed = pool, assumed or Assumed()
        self._profile, self._gpus_per_node = profile, gpus_per_node
        self._throughputs = known or {}
        self._candidates: dict[Layouts, tuple[Ints, Floats]] = {}
        self._parts: dict[tuple[int, int, int], StepParts] = {}
        self._candidate_parts: dict[Layouts, StepParts] = {}

    @classmethod
    def for_requests(
        cls, limits: Sequence[Limits], profile: Speeds, per_node: int, pool: str, assumed: Assumed
    ) -> list[Self]:
        """A model for each request, predicted as asked and on one GPU in one call to `profile`."""
        wanted = [
            (gpus, batching.fewest_nodes(gpus, per_node), one.request.batch)
            for one in limits
            for gpus in (one.request.gpus, 1)
        ]
        known = dict(zip(wanted, profile.throughput(*np.array(wanted).T).tolist(), strict=True))
        return [cls(one, profile, per_node, known, pool, assumed) for one in limits]

    def throughput(self, gpus: int, nodes: int, batch: int) -> float:
        """Samples a second on this layout, at this global batch."""
        key = gpus, nodes, batch
        if key not in self._throughputs:
            self._throughputs[key] = float(self._profile.throughput(gpus, nodes, batch))
        return self._throughputs[key]

    @property
    def requested_throughput(self) -> float:
        """Samples a second on the requested GPUs and batch, on the fewest nodes."""
        gpus, batch = self.request.gpus, self.request.batch
        return self.throughput(gpus, batching.fewest_nodes(gpus, self._gpus_per_node), batch)

    def candidate_batches(self, layouts: Layouts) -> tuple[Ints, Floats]:
        """The batches worth trying, a row for each layout, and their throughputs.

        A throughput is 0 where the job may not run that batch.
        """
        if layouts not in self._candidates:
            request, (gpus, nodes) = self.request, np.array(layouts).T[:, :, None]
            batch_range = request.min_batch, request.max_batch
            replica_gpus = self.limits.replica_gpus
            replicas = batching.replicas_on(gpus[:, 0], replica_gpus)
            batches = batching.candidate_batches(replicas, batch_range, self.limits.local_range)
            if request.min_batch < request.max_batch:
                batches = np.hstack([batches, np.full_like(gpus, request.batch)])
            local_range = self.limits.local_range_on(gpus)
            is_allowed = batching.is_runnable(batches, gpus, local_range, replica_gpus)
            is_allowed |= (gpus == request.gpus) & (batches == request.batch)
            rates = self._profile.throughput(gpus, nodes, batches)
            self._candidates[layouts] = batches, np.where(is_allowed, rates, 0.0)
            if request.min_batch == request.max_batch:  # these will be asked for, one by one
                for layout, rate in zip(layouts, rates[:, 0].tolist(), strict=True):
                    self._throughputs.setdefault((*layout, request.min_batch), rate)
        return self._candidates[layouts]

    def candidate_parts(self, layouts: Layouts) -> StepParts:
        """Predicted compute and communication times, one for each candidate batch."""
        if layouts not in self._candidate_parts:
            batches, rates = self.candidate_batches(layouts)
            gpus, nodes = np.array(layouts).T[:, :, None]
            step_s = batches / np.where(rates > 0, rates, 1)
            sync_s = self._profile.sync_s(gpus, nodes, batches)
            self._candidate_parts[layouts] = StepParts.of(gpus, nodes, step_s, sync_s)
        return self._candidate_parts[layouts]

    def step_parts(self, gpus: int, nodes: int, batch: int) -> StepParts:
        """Predicted compute and communication times on one layout, at one batch."""
        key = gpus, nodes, batch
        if key not in self._parts:
            self._parts[key] = self._find_step_parts(gpus, nodes, batch)
        return self._parts[key]

    @cached_property
    def packed_layouts(self) -> Layouts:
        """Each count of GPUs in the job's range, on its fewest nodes."""
        counts = range(self.request.min_gpus, self.request.max_gpus + 1)
        return tuple((gpus, batching.fewest_nodes(gpus, self._gpus_per_node)) for gpus in counts)

    @cached_property
    def at_fixed_batch(self) -> "ThroughputModel":
        """The model of the same job, if it had to keep its requested batch."""
        return ThroughputModel(self.limits.at_fixed_batch(), self._profile, self._gpus_per_node)

    def optimistic(self, sigmas: float) -> "ThroughputModel":
        """With communication quicker by so many standard deviations, if reports could show that."""
        return self

    def _find_step_parts(self, gpus: int, nodes: int, batch: int) -> StepParts:
        # Most jobs run as some candidate did, and asking the profile again is slow.
        for layouts, parts in self._candidate_parts.items():
            if (gpus, nodes) in layouts:
                row, (batches, rates) = layouts.index((gpus, nodes)), self._candidates[layouts]
                columns = np.flatnonzero((batches[row] == batch) & (rates[row] > 0))
                if columns.size:
                    return parts.at(row, int(columns[0]))
        step_s = np.array(batch / self.throughput(gpus, nodes, batch))
        return StepParts.of(gpus, nodes, step_s, self._profile.sync_s(gpus, nodes, batch))


class CorrectedModel(ThroughputModel):
    """A profile's model, with the correction that the filter has estimated from reports."""

    def __init__(self, prior: ThroughputModel, state: KalmanState) -> None:
        self.limits, self.request, self.pool = prior.limits, prior.request, prior.pool
        self.packed_layouts, self._prior, self._state = prior.packed_layouts, prior, state
        self._throughputs, self._candidates = {}, {}
        self._optimistic: dict[float, ThroughputModel] = {}
        self.one_gpu_ratio = math.exp(-state.mean[0]) / state.residuals.get((1, 1), 1.0)

    def throughput(self, gpus: int, nodes: int, batch: int) -> float:
        key = gpus, nodes, batch
        if key not in self._throughputs:
            self._throughputs[key] = batch / self._state.step_s(self._prior.step_parts(*key))
        return self._throughputs[key]

    def candidate_batches(self, layouts: Layouts) -> tuple[Ints, Floats]:
        if layouts not in self._candidates:
            batches, rates = self._prior.candidate_batches(layouts)
            step_s = self._state.step_times_s(self._prior.candidate_parts(layouts))
            self._candidates[layouts] = batches, np.where(rates > 0, batches / step_s, 0.0)
        return self._candidates[layouts]

    def optimistic(self, sigmas: float) -> ThroughputModel:
        if sigmas not in self._optimistic:
            state = self._state._replace(optimism=sigmas)
            self._optimistic[sigmas] = CorrectedModel(self._prior, state)
        return self._optimistic[sigmas]

    @cached_property
    def at_fixed_batch(self) -> ThroughputModel:
        return CorrectedModel(self._prior.at_fixed_batch, self._state)
