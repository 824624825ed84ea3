"""How fast the scheduler believes that a job runs, within the job's limits."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from elastic.profiles import batching
from elastic.profiles.noise import NoiseScale
from elastic.sched.limits import Limits
from elastic.tables import Floats, Ints

Layouts: TypeAlias = tuple[tuple[int, int], ...]
"""Pairs of a GPU count and a node count."""


class Option(NamedTuple):
    """A way to run a job. Goodput is in samples a second, counted at the base batch."""

    gpus: int
    nodes: int
    batch: int
    goodput: float


class Speeds(Protocol):
    """A profile, or anything else that says how fast a job runs."""

    def throughput(self, gpus: ArrayLike, nodes: ArrayLike, batch: ArrayLike) -> Floats: ...


class Throughputs:
    """Predicted samples a second for one request, cached. All its phases share one."""

    def __init__(
        self,
        limits: Limits,
        profile: Speeds,
        gpus_per_node: int,
        known: dict[tuple[int, int, int], float] | None = None,
    ) -> None:
        self.limits, self.request = limits, limits.request
        self._gpus_per_node = gpus_per_node
        self._profile = profile
        self._exact = known or {}
        self._menus: dict[Layouts, tuple[Ints, Floats]] = {}

    def at(self, gpus: int, nodes: int, batch: int) -> float:
        key = gpus, nodes, batch
        if key not in self._exact:
            self._exact[key] = float(self._profile.throughput(gpus, nodes, batch))
        return self._exact[key]

    def menu(self, layouts: Layouts) -> tuple[Ints, Floats]:
        """Candidate batches, a row for each layout, and their throughput: 0 if not allowed."""
        if layouts not in self._menus:
            request, (gpus, nodes) = self.request, np.array(layouts).T[:, :, None]
            batch_range = request.min_batch, request.max_batch
            batches = batching.candidate_batches(gpus[:, 0], batch_range, self.limits.local_range)
            if request.min_batch < request.max_batch:
                batches = np.hstack([batches, np.full_like(gpus, request.batch)])
            allowed = batching.is_runnable(batches, gpus, self.limits.local_range_on(gpus))
            allowed |= (gpus == request.gpus) & (batches == request.batch)
            rates = self._profile.throughput(gpus, nodes, batches)
            self._menus[layouts] = batches, allowed * rates
            if request.min_batch == request.max_batch:  # `at` will be asked for these, one by one
                for layout, rate in zip(layouts, rates[:, 0].tolist(), strict=True):
                    self._exact.setdefault((*layout, request.min_batch), rate)
        return self._menus[layouts]

    @cached_property
    def packed(self) -> Layouts:
        counts = range(self.request.min_gpus, self.request.max_gpus + 1)
        return tuple((gpus, batching.fewest_nodes(gpus, self._gpus_per_node)) for gpus in counts)

    @cached_property
    def at_fixed_batch(self) -> "Throughputs":
        return Throughputs(self.limits.at_fixed_batch(), self._profile, self._gpus_per_node)

    @classmethod
    def of_each(cls, limits: Sequence[Limits], profile: Speeds, gpus_per_node: int) -> list[Self]:
        """Every request is predicted as asked and on one GPU, in one call to the profile."""
        asked = [
            (gpus, batching.fewest_nodes(gpus, gpus_per_node), one.request.batch)
            for one in limits
            for gpus in (one.request.gpus, 1)
        ]
        known = dict(zip(asked, profile.throughput(*np.array(asked).T).tolist(), strict=True))
        return [cls(one, profile, gpus_per_node, known) for one in limits]


class Scaling:
    """Predicted goodput of one request, at the stage of training that a job is in now."""

    def __init__(
        self, throughputs: Throughputs, noise: NoiseScale | None = None, base_batch: int = 1
    ) -> None:
        self.limits = throughputs.limits
        self._throughputs = throughputs
        self._noise = noise
        self._base_batch = base_batch

    def allows(self, gpus: int, batch: int) -> bool:
        """Whether this is the job's request, or else within its ranges and its profile's."""
        return self.limits.allows(gpus, batch)

    def local_batch(self, gpus: int, batch: int) -> int:
        """The samples of one pass on one GPU."""
        return self.limits.local_batch(gpus, batch)

    def goodput(self, gpus: int, nodes: int, batch: int) -> float:
        """Samples a second, each weighted by its statistical efficiency."""
        throughput = self._throughputs.at(gpus, nodes, batch)
        if self._noise is None:
            return throughput
        return throughput * float(self._noise.efficiency(batch, self._base_batch))

    @cached_property
    def options(self) -> tuple[Option, ...]:
        """Each GPU count that the job can use, rising, at its best batch on the fewest nodes."""
        return self.options_on(self._throughputs.packed)

    def options_on(self, layouts: Layouts) -> tuple[Option, ...]:
        """The best allowed batch for each (gpus, nodes), less those that the job cannot use."""
        request = self._throughputs.request
        return tuple(
            option
            for option in self._best_on(layouts)
            if option.goodput and request.min_gpus <= option.gpus <= request.max_gpus
        )

    @cached_property
    def one_gpu_goodput(self) -> float:
        """At the best allowed batch, even if the job may not run on one GPU: the unit of speed."""
        (alone,) = self._best_on(((1, 1),))
        return alone.goodput or self.goodput(1, 1, self._throughputs.request.batch)

    @cached_property
    def at_fixed_batch(self) -> "Scaling":
        """The same, if the job had to keep its requested batch."""
        return Scaling(self._throughputs.at_fixed_batch, self._noise, self._base_batch)

    def _best_on(self, layouts: Layouts) -> list[Option]:
        batches, rates = self._throughputs.menu(layouts)
        if self._noise is not None:
            rates = rates * self._noise.efficiency(batches, self._base_batch)
        best = np.arange(len(layouts)), rates.argmax(axis=1)
        rows = zip(layouts, batches[best].tolist(), rates[best].tolist(), strict=True)
        return [Option(gpus, nodes, batch, goodput) for (gpus, nodes), batch, goodput in rows]
