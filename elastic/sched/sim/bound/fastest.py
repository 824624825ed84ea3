"""The fastest that a job can truly run on each count of GPUs, over all its nodes and batches."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from elastic.clusters.spec import ClusterSpec, Pool
from elastic.common.tables import Floats, Ints
from elastic.profiles.batching import fewest_nodes, is_runnable
from elastic.sched.limits import Limits
from elastic.sched.sim.kinds import JobKind
from elastic.sched.sim.pace import Pace


class Ways(NamedTuple):
    """A way is a pool and a count of its GPUs."""

    pools: Ints
    gpus: Ints
    phase_s: Floats
    """A row for each phase and a column for each way: its seconds, for each sample of the job."""


class Fastest:
    def __init__(self, spec: ClusterSpec) -> None:
        self._spec = spec
        self._sample_s: dict[tuple[object, ...], Floats] = {}
        self._times_s: dict[tuple[str, Pool, int], dict[int, tuple[float, float]]] = {}

    def ways_of(self, first: JobKind) -> Ways:
        kinds = {
            place: (kind, _pace(kind)) for place, kind in (first.by_pool or {0: first}).items()
        }
        ends = np.unique([end for _, pace in kinds.values() for end in _ends(pace)])
        found = []
        for place, (kind, pace) in kinds.items():
            request, own_phase = kind.limits.request, np.searchsorted(_ends(pace), ends)
            # A job that is given by its duration has another count of samples in each pool.
            samples = (kind.time_ratio / pace.requested_sample_s) / (
                first.time_ratio / first.pace.requested_sample_s
            )
            shares = np.diff(ends, prepend=0) * round(samples, 12)
            for gpus in range(request.min_gpus, request.max_gpus + 1):
                sample_s = self._least_sample_s(pace, kind.limits, self._spec.pools[place], gpus)
                if np.isfinite(sample_s[0]):
                    found.append((place, gpus, shares * sample_s[own_phase]))
        pools, counts, phase_s = map(np.array, zip(*found, strict=True))
        return Ways(pools, counts, phase_s.T)

    def _least_sample_s(self, pace: Pace, limits: Limits, pool: Pool, gpus: int) -> Floats:
        """In each phase. It is infinite if no batch is allowed."""
        request = limits.request
        asked = request.batch if gpus == request.gpus else 0
        key = pace.profile.name, pool, gpus, request.min_batch, request.max_batch, asked
        if key not in self._sample_s:
            batches = np.arange(request.min_batch, request.max_batch + 1)
            allowed = is_runnable(batches, np.array(gpus), limits.local_range_on(gpus))
            batches = np.r_[batches[allowed], [asked] * bool(asked)].astype(np.int64)

            def times(
                _gpus: ArrayLike, _nodes: ArrayLike, local: ArrayLike
            ) -> tuple[Floats, Floats]:
                return self._least_times_s(pace, pool, gpus, np.asarray(local))

            sample_s = 1 / (pace.speed * pace.profile.throughput_by(times, gpus, 1, batches))
            phases = pace.noise.phases if pace.noise else ()
            worths = [
                one.efficiency(batches, pace.noise.base_batch) for one in phases if pace.noise
            ]
            self._sample_s[key] = np.array(
                [np.min(sample_s / worth, initial=np.inf) for worth in worths or [np.ones(1)]]
            )
        return self._sample_s[key]

    def _least_times_s(
        self, pace: Pace, pool: Pool, gpus: int, local: Ints
    ) -> tuple[Floats, Floats]:
        """A step and its communication, such that no count of nodes has less step or compute."""
        known = self._times_s.setdefault((pace.profile.name, pool, gpus), {})
        if new := sorted(set(local.tolist()) - known.keys()):
            nodes = np.arange(fewest_nodes(gpus, pool.gpus_per_node), min(gpus, pool.nodes) + 1)
            step_s, sync_s = pace.times(gpus, nodes[:, None], new)
            least_s = step_s.min(axis=0)
            pairs = zip(least_s, least_s - (step_s - sync_s).min(axis=0), strict=True)
            known.update(zip(new, pairs, strict=True))
        step_s, sync_s = np.reshape([known[batch] for batch in local.tolist()], (-1, 2)).T
        return step_s, sync_s


def _pace(kind: JobKind) -> Pace:
    assert isinstance(kind.pace, Pace)
    return kind.pace


def _ends(pace: Pace) -> tuple[float, ...]:
    return pace.noise.ends if pace.noise else (1.0,)
