"""The goodput that policies see: a job's throughput, times the statistical efficiency of its batch.

Goodput is as in Pollux (Qiao et al., OSDI 2021).
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from elastic.common.tables import Floats, Ints
from elastic.profiles.noise import NoiseScale
from elastic.sched.throughput.model import Layouts, ThroughputModel

_STAGE_WIDTH = 0.15  # in the log of the noise scale


class Option(NamedTuple):
    """One way to run a job, and how fast that is believed to be."""

    gpus: int
    nodes: int
    batch: int
    """The global batch."""
    goodput: float
    """Samples a second, each counted by what it is worth against one at the base batch."""


class _Efficiencies:
    """The statistical efficiency of each batch in one phase of training, cached."""

    def __init__(self, noise: NoiseScale, base_batch: int) -> None:
        self._noise, self._base_batch = noise, base_batch
        self._by_batch: dict[int, float] = {}
        self._by_layouts: dict[Layouts, Floats] = {}

    def of(self, batch: int) -> float:
        if batch not in self._by_batch:
            self._by_batch[batch] = float(self._noise.efficiency(batch, self._base_batch))
        return self._by_batch[batch]

    def of_candidates(self, layouts: Layouts, batches: Ints) -> Floats:
        if layouts not in self._by_layouts:
            self._by_layouts[layouts] = self._noise.efficiency(batches, self._base_batch)
        return self._by_layouts[layouts]


class Scaling:
    """How fast a job is believed to run on each layout, in the phase of training that it is in.

    A job gets another `Scaling` when it enters a new phase, or when reports correct its speeds.
    """

    def __init__(
        self,
        model: ThroughputModel,
        noise: NoiseScale | None = None,
        base_batch: int = 1,
        prior: "Scaling | None" = None,
    ) -> None:
        self.model, self.limits, self.noise = model, model.limits, noise
        self._base_batch, self._prior = base_batch, prior
        self._by_phase: dict[NoiseScale, Scaling] = {}
        self.efficiencies: _Efficiencies | None = None
        if noise is not None:  # a correction changes no efficiency, so it shares the prior's
            self.efficiencies = prior.efficiencies if prior else _Efficiencies(noise, base_batch)

    def allows(self, gpus: int, batch: int) -> bool:
        """Whether the job may run this global batch on so many GPUs."""
        return self.limits.allows(gpus, batch)

    def local_batch(self, gpus: int, batch: int) -> int:
        """The samples of one pass on one GPU, at this global batch on so many GPUs."""
        return self.limits.local_batch(gpus, batch)

    def goodput(self, gpus: int, nodes: int, batch: int) -> float:
        """Samples a second on this layout and global batch, weighted by statistical efficiency."""
        throughput = self.model.throughput(gpus, nodes, batch)
        return throughput * self.efficiencies.of(batch) if self.efficiencies else throughput

    @cached_property
    def options(self) -> tuple[Option, ...]:
        """Each GPU count that the job can use, rising, at its best batch on the fewest nodes."""
        return self.options_on(self.model.packed_layouts)

    def options_on(self, layouts: Layouts) -> tuple[Option, ...]:
        """The best option on each of a tuple of `(gpus, nodes)`, less those that it cannot use."""
        request = self.limits.request
        rows = zip(layouts, *self.best_batches(layouts), strict=True)
        return tuple(
            Option(gpus, nodes, batch, goodput)
            for (gpus, nodes), batch, goodput in rows
            if goodput and request.min_gpus <= gpus <= request.max_gpus
        )

    def best_batches(self, layouts: Layouts) -> tuple[list[int], list[float]]:
        """The best batch on each layout, and its goodput, which is 0 if no batch is allowed."""
        batches, rates = self.model.candidate_batches(layouts)
        if self.efficiencies:
            rates = rates * self.efficiencies.of_candidates(layouts, batches)
        best = np.arange(len(layouts)), rates.argmax(axis=1)
        return batches[best].tolist(), rates[best].tolist()

    @cached_property
    def one_gpu_goodput(self) -> float:
        """The goodput on one GPU at the best batch, even if the job may not run on one."""
        if self._prior:  # on one GPU, a correction scales every batch alike
            return self._prior.one_gpu_goodput * self.model.one_gpu_ratio
        (goodput,) = self.best_batches(((1, 1),))[1]
        return goodput or self.goodput(1, 1, self.limits.request.batch)

    @cached_property
    def at_fixed_batch(self) -> "Scaling":
        """The scaling of the same job, if it had to keep its requested batch."""
        return Scaling(self.model.at_fixed_batch, self.noise, self._base_batch)

    @property
    def prior(self) -> "Scaling":
        """The scaling as the profile has it, before any report."""
        return self._prior or self

    @cached_property
    def stage(self) -> int:
        """A number that phases share if they have much the same noise scale, and so scale alike."""
        if self._prior:
            return self._prior.stage
        if self.noise is None:
            return 0
        log_scale = np.log(np.add(self.noise.scales, self._base_batch)).mean()
        return round(float(log_scale) / _STAGE_WIDTH)

    def with_model(self, corrected: ThroughputModel) -> "Scaling":
        """The scaling in the same phase, with corrected throughputs."""
        return Scaling(corrected, self.noise, self._base_batch, self.prior)

    def in_phase_of(self, other: "Scaling") -> "Scaling":
        """The scaling with these throughputs, in the phase of training that the other is in."""
        if self.noise is None or other.noise is None or other.noise is self.noise:
            return self
        if other.noise not in self._by_phase:
            self._by_phase[other.noise] = Scaling(self.model, other.noise, self._base_batch)
        return self._by_phase[other.noise]
