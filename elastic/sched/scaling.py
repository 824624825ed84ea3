"""What a policy may know of a job's speed: the profile's predictions, within the job's ranges."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from elastic.profiles import batching
from elastic.profiles.noise import NoiseScale
from elastic.profiles.profile import Profile
from elastic.tables import Floats, Ints


class Request(NamedTuple):
    """What a job asked for, and how far a policy may depart from it."""

    profile: str
    gpus: int
    batch: int
    min_gpus: int
    max_gpus: int
    min_batch: int
    max_batch: int


class Option(NamedTuple):
    """A way to run a job. Goodput is in samples a second, counted at the base batch."""

    gpus: int
    nodes: int
    batch: int
    goodput: float


class Throughputs:
    """Predicted samples a second for one request, cached. All its phases share one."""

    def __init__(self, request: Request, profile: Profile, gpus_per_node: int) -> None:
        self.request = request
        self.gpus_per_node = gpus_per_node
        self.local_range = profile.local_range
        # With the noise table, a job's noise scale would tell how far along the job is.
        self._profile = profile.model_copy(update={"noise": None})
        self._exact: dict[tuple[int, int, int], float] = {}
        self._menus: dict[tuple[int, int], tuple[Ints, Floats]] = {}

    def at(self, gpus: int, nodes: int, batch: int) -> float:
        key = gpus, nodes, batch
        if key not in self._exact:
            self._exact[key] = float(self._profile.throughput(gpus, nodes, batch))
        return self._exact[key]

    def menu_at(self, gpus: int, nodes: int) -> tuple[Ints, Floats]:
        if (gpus, nodes) not in self._menus:
            self._menus[gpus, nodes] = self._menu(np.array([gpus]), np.array([nodes]))
        return self._menus[gpus, nodes]

    @cached_property
    def packed(self) -> tuple[Ints, Ints, Ints, Floats]:
        """Every allowed GPU count with its fewest nodes, and the menu for each."""
        gpus = np.arange(self.request.min_gpus, self.request.max_gpus + 1)
        nodes = -(-gpus // self.gpus_per_node)
        return gpus, nodes, *self._menu(gpus, nodes)

    def _menu(self, gpus: Ints, nodes: Ints) -> tuple[Ints, Floats]:
        """Candidate batches, a row for each GPU count, and their throughput: 0 if not allowed."""
        request, counts = self.request, gpus[:, None]
        batch_range = request.min_batch, request.max_batch
        batches = batching.candidate_batches(gpus, batch_range, self.local_range)
        if request.min_batch < request.max_batch:
            batches = np.hstack([batches, np.full_like(counts, request.batch)])
        allowed = batching.is_runnable(batches, counts, self.local_range)
        allowed |= (counts == request.gpus) & (batches == request.batch)
        return batches, allowed * self._profile.throughput(counts, nodes[:, None], batches)


class Scaling:
    """Predicted goodput of one request, at the stage of training that a job is in now."""

    def __init__(
        self, throughputs: Throughputs, noise: NoiseScale | None = None, base_batch: int = 1
    ) -> None:
        self._throughputs = throughputs
        self._noise = noise
        self._base_batch = base_batch
        self._best: dict[tuple[int, int], Option | None] = {}

    def allows(self, gpus: int, batch: int) -> bool:
        """Whether this is the job's request, or else within its ranges and its profile's."""
        request, (least, most) = self._throughputs.request, self._throughputs.local_range
        if gpus == request.gpus and batch == request.batch:
            return True
        return (
            request.min_gpus <= gpus <= min(request.max_gpus, batch)
            and request.min_batch <= batch <= request.max_batch
            and batching.split_batch(batch, gpus, most)[0] >= least
        )

    def goodput(self, gpus: int, nodes: int, batch: int) -> float:
        """Samples a second, each weighted by its statistical efficiency."""
        throughput = self._throughputs.at(gpus, nodes, batch)
        if self._noise is None:
            return throughput
        return throughput * float(self._noise.efficiency(batch, self._base_batch))

    def best(self, gpus: int, nodes: int) -> Option | None:
        """The best allowed batch on these GPUs, or None if the job cannot use that many."""
        if (gpus, nodes) not in self._best:
            request = self._throughputs.request
            options = []
            if request.min_gpus <= gpus <= request.max_gpus:
                menu = self._throughputs.menu_at(gpus, nodes)
                options = self._options(np.array([gpus]), np.array([nodes]), *menu)
            self._best[gpus, nodes] = options[0] if options else None
        return self._best[gpus, nodes]

    @cached_property
    def options(self) -> tuple[Option, ...]:
        """Each GPU count that the job can use, rising, at its best batch on the fewest nodes."""
        return tuple(self._options(*self._throughputs.packed))

    def _options(self, gpus: Ints, nodes: Ints, batches: Ints, rates: Floats) -> list[Option]:
        if self._noise is not None:
            rates = rates * self._noise.efficiency(batches, self._base_batch)
        best = np.arange(len(gpus)), rates.argmax(axis=1)
        columns = (column.tolist() for column in (gpus, nodes, batches[best], rates[best]))
        return [Option(*row) for row in zip(*columns, strict=True) if row[-1] > 0]
