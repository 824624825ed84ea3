"""How fast the scheduler believes that a job runs, within the job's limits."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from elastic.profiles import batching
from elastic.profiles.noise import NoiseScale
from elastic.sched.correction import Cells, Revision, Unknowns
from elastic.sched.limits import Limits
from elastic.tables import Floats, Ints

Layouts: TypeAlias = tuple[tuple[int, int], ...]
"""Pairs of a GPU count and a node count."""


_STAGE = 0.15  # a step in the log of the noise scale


class Option(NamedTuple):
    """A way to run a job. Goodput is in samples a second, counted at the base batch."""

    gpus: int
    nodes: int
    batch: int
    goodput: float


class Speeds(Protocol):
    """A profile, or anything else that says how fast a job runs."""

    def throughput(self, gpus: ArrayLike, nodes: ArrayLike, batch: ArrayLike) -> Floats: ...

    def sync_s(self, gpus: ArrayLike, nodes: ArrayLike, batch: ArrayLike) -> Floats:
        """The communication in one step of the optimizer."""


class Throughputs:
    """Predicted samples a second for one request, cached. All its phases share one."""

    one_gpu_ratio = 1.0
    """Its speed there, over its profile's."""

    def __init__(
        self,
        limits: Limits,
        profile: Speeds,
        gpus_per_node: int,
        known: dict[tuple[int, int, int], float] | None = None,
        pool: str = "",
        doubt: Unknowns | None = None,
    ) -> None:
        self.pool, self.doubt = pool, doubt or Unknowns()
        self._cell: dict[tuple[int, int, int], Cells] = {}
        self._cells: dict[Layouts, Cells] = {}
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

    def cell(self, gpus: int, nodes: int, batch: int) -> Cells:
        key = gpus, nodes, batch
        if key not in self._cell:
            known = self._cell_on_a_menu(*key)
            self._cell[key] = known or self._cells_at(*key, np.array(batch / self.at(*key)))
        return self._cell[key]

    def cells(self, layouts: Layouts) -> Cells:
        """Those of the menu."""
        if layouts not in self._cells:
            (batches, rates), (gpus, nodes) = self.menu(layouts), np.array(layouts).T[:, :, None]
            step_s = batches / np.where(rates > 0, rates, 1)
            self._cells[layouts] = self._cells_at(gpus, nodes, batches, step_s)
        return self._cells[layouts]

    def hopeful(self, sigmas: float) -> "Throughputs":
        """With communication quicker by so many standard deviations, if reports could show that."""
        return self

    def corrected(self, correction: Revision) -> "Throughputs":
        return _Corrected(self, correction)

    def _cell_on_a_menu(self, gpus: int, nodes: int, batch: int) -> Cells | None:
        """Most jobs run as some menu offered, and asking the profile again is slow."""
        for layouts, cells in self._cells.items():
            if (gpus, nodes) in layouts:
                row, (batches, rates) = layouts.index((gpus, nodes)), self._menus[layouts]
                for column in np.flatnonzero((batches[row] == batch) & (rates[row] > 0)):
                    return cells.one(row, int(column))
        return None

    def _cells_at(
        self, gpus: ArrayLike, nodes: ArrayLike, batch: ArrayLike, step_s: Floats
    ) -> Cells:
        return Cells.of(gpus, nodes, step_s, self._profile.sync_s(gpus, nodes, batch))

    @property
    def as_asked(self) -> float:
        gpus, batch = self.request.gpus, self.request.batch
        return self.at(gpus, batching.fewest_nodes(gpus, self._gpus_per_node), batch)

    @cached_property
    def packed(self) -> Layouts:
        counts = range(self.request.min_gpus, self.request.max_gpus + 1)
        return tuple((gpus, batching.fewest_nodes(gpus, self._gpus_per_node)) for gpus in counts)

    @cached_property
    def at_fixed_batch(self) -> "Throughputs":
        return Throughputs(self.limits.at_fixed_batch(), self._profile, self._gpus_per_node)

    @classmethod
    def of_each(
        cls,
        limits: Sequence[Limits],
        profile: Speeds,
        gpus_per_node: int,
        pool: str,
        doubt: Unknowns,
    ) -> list[Self]:
        """Every request is predicted as asked and on one GPU, in one call to the profile."""
        asked = [
            (gpus, batching.fewest_nodes(gpus, gpus_per_node), one.request.batch)
            for one in limits
            for gpus in (one.request.gpus, 1)
        ]
        known = dict(zip(asked, profile.throughput(*np.array(asked).T).tolist(), strict=True))
        return [cls(one, profile, gpus_per_node, known, pool, doubt) for one in limits]


class _Corrected(Throughputs):
    def __init__(self, prior: Throughputs, correction: Revision) -> None:
        self.limits, self.request, self.pool = prior.limits, prior.request, prior.pool
        self.packed, self._prior, self._correction = prior.packed, prior, correction
        self._exact, self._menus = {}, {}
        self._hopeful: dict[float, Throughputs] = {}
        self.one_gpu_ratio = math.exp(-correction.mean[0]) / correction.quirks.get((1, 1), 1.0)

    def at(self, gpus: int, nodes: int, batch: int) -> float:
        key = gpus, nodes, batch
        if key not in self._exact:
            self._exact[key] = batch / self._correction.one_step_s(self._prior.cell(*key))
        return self._exact[key]

    def menu(self, layouts: Layouts) -> tuple[Ints, Floats]:
        if layouts not in self._menus:
            batches, rates = self._prior.menu(layouts)
            step_s = self._correction.step_s(self._prior.cells(layouts))
            self._menus[layouts] = batches, (rates > 0) * batches / step_s
        return self._menus[layouts]

    def hopeful(self, sigmas: float) -> Throughputs:
        if sigmas not in self._hopeful:
            self._hopeful[sigmas] = _Corrected(self._prior, self._correction._replace(hope=sigmas))
        return self._hopeful[sigmas]

    @cached_property
    def at_fixed_batch(self) -> Throughputs:
        return _Corrected(self._prior.at_fixed_batch, self._correction)


class _Efficiencies:
    """Of each batch in one phase, cached. A correction changes none, so it shares them."""

    def __init__(self, noise: NoiseScale, base_batch: int) -> None:
        self.noise, self._base_batch = noise, base_batch
        self._by_batch: dict[int, float] = {}
        self._by_menu: dict[Layouts, Floats] = {}

    def of(self, batch: int) -> float:
        if batch not in self._by_batch:
            self._by_batch[batch] = float(self.noise.efficiency(batch, self._base_batch))
        return self._by_batch[batch]

    def of_menu(self, layouts: Layouts, batches: Ints) -> Floats:
        if (worth := self._by_menu.get(layouts)) is None:
            worth = self._by_menu[layouts] = self.noise.efficiency(batches, self._base_batch)
        return worth


class Scaling:
    """Predicted goodput of one request, at the stage of training that a job is in now."""

    def __init__(
        self,
        throughputs: Throughputs,
        noise: NoiseScale | None = None,
        base_batch: int = 1,
        prior: "Scaling | None" = None,
    ) -> None:
        self.limits = throughputs.limits
        self._throughputs = throughputs
        self._noise = noise
        self._base_batch = base_batch
        self._prior = prior
        self._in_phase: dict[NoiseScale, Scaling] = {}
        self.efficiencies: _Efficiencies | None = None
        if noise is not None:
            self.efficiencies = prior.efficiencies if prior else _Efficiencies(noise, base_batch)

    @property
    def throughputs(self) -> Throughputs:
        return self._throughputs

    @property
    def prior(self) -> "Scaling":
        """As the profile has it, before any report."""
        return self._prior or self

    @cached_property
    def stage(self) -> int:
        """Phases of one stage have much the same noise scale, and so scale much alike."""
        if self._prior or self._noise is None:
            return self._prior.stage if self._prior else 0
        return round(float(np.log(np.add(self._noise.scales, self._base_batch)).mean()) / _STAGE)

    def with_speeds(self, corrected: Throughputs) -> "Scaling":
        return Scaling(corrected, self._noise, self._base_batch, self.prior)

    def in_phase_of(self, other: "Scaling") -> "Scaling":
        """These speeds, at the stage of training that the other is in."""
        noise = other.efficiencies.noise if other.efficiencies else None
        if self._noise is None or noise is None or noise is self._noise:
            return self
        if noise not in self._in_phase:
            self._in_phase[noise] = Scaling(self._throughputs, noise, self._base_batch)
        return self._in_phase[noise]

    def allows(self, gpus: int, batch: int) -> bool:
        """Whether this is the job's request, or else within its ranges and its profile's."""
        return self.limits.allows(gpus, batch)

    def local_batch(self, gpus: int, batch: int) -> int:
        """The samples of one pass on one GPU."""
        return self.limits.local_batch(gpus, batch)

    def goodput(self, gpus: int, nodes: int, batch: int) -> float:
        """Samples a second, each weighted by its statistical efficiency."""
        throughput = self._throughputs.at(gpus, nodes, batch)
        return throughput * self.efficiencies.of(batch) if self.efficiencies else throughput

    @cached_property
    def options(self) -> tuple[Option, ...]:
        """Each GPU count that the job can use, rising, at its best batch on the fewest nodes."""
        return self.options_on(self._throughputs.packed)

    def options_on(self, layouts: Layouts) -> tuple[Option, ...]:
        """The best allowed batch for each (gpus, nodes), less those that the job cannot use."""
        request, rows = (
            self._throughputs.request,
            zip(layouts, *self.best_batches(layouts), strict=True),
        )
        return tuple(
            Option(gpus, nodes, batch, goodput)
            for (gpus, nodes), batch, goodput in rows
            if goodput and request.min_gpus <= gpus <= request.max_gpus
        )

    @cached_property
    def one_gpu_goodput(self) -> float:
        """At the best allowed batch, even if the job may not run on one GPU: the unit of speed."""
        if self._prior:  # on one GPU, a correction scales every batch alike
            return self._prior.one_gpu_goodput * self._throughputs.one_gpu_ratio
        (goodput,) = self.best_batches(((1, 1),))[1]
        return goodput or self.goodput(1, 1, self._throughputs.request.batch)

    @cached_property
    def at_fixed_batch(self) -> "Scaling":
        """The same, if the job had to keep its requested batch."""
        return Scaling(self._throughputs.at_fixed_batch, self._noise, self._base_batch)

    def best_batches(self, layouts: Layouts) -> tuple[list[int], list[float]]:
        """For each layout, with its goodput, which is 0 if no batch is allowed there."""
        batches, rates = self._throughputs.menu(layouts)
        if self.efficiencies:
            rates = rates * self.efficiencies.of_menu(layouts, batches)
        best = np.arange(len(layouts)), rates.argmax(axis=1)
        return batches[best].tolist(), rates[best].tolist()
