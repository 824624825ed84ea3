"""The cluster as a policy sees and changes it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Integral
from operator import attrgetter, index
from typing import Any

from elastic.defaults import GPUS_PER_NODE
from elastic.sched.beliefs import Scaling
from elastic.sched.decision import PolicyError
from elastic.sched.job import Job
from elastic.sched.learning import Scope
from elastic.sched.placement import Placement
from elastic.sched.spec import ClusterSpec
from elastic.sched.state import Admission, ClusterState


def _of_state(path: str) -> Any:
    return property(attrgetter(f"_state.{path}"))


class Cluster:
    """A view of a `ClusterState`, or else of an empty cluster of `gpus`.

    Changes show at once, and are charged when the round ends: one that is undone is free.
    """

    now_s: float = _of_state("now_s")
    gpus: int = _of_state("capacity.gpus")
    """In service now."""
    free_gpus: int = _of_state("nodes.total_free")

    # What has happened since the last round.
    submitted: Sequence[Job] = _of_state("events.submitted")
    """New jobs, eligible or not."""
    arrived: Sequence[Job] = _of_state("events.arrived")
    """Jobs that have become eligible to run, in order. Most do as they are submitted."""
    departed: Sequence[Job] = _of_state("events.departed")
    """Jobs that have ended, as `job.ending` says. Their GPUs are already free."""
    evicted: Sequence[Job] = _of_state("events.evicted")
    """Jobs that have lost their GPUs, and wait again."""
    rescaled: Sequence[Job] = _of_state("events.rescaled")
    """Jobs whose `scaling` has changed, as training went on or their speeds were corrected."""
    nodes_lost: Sequence[int] = _of_state("events.nodes_lost")
    nodes_joined: Sequence[int] = _of_state("events.nodes_joined")

    def __init__(
        self,
        *,
        restart_delay_s: float,
        interval_s: float,
        work_left: Callable[[Job], tuple[float, float]] | None,
        state: ClusterState | None = None,
        gpus: int = GPUS_PER_NODE,
        gpus_per_node: int = GPUS_PER_NODE,
        admission: Admission = "queue",
        learn: Scope | None = None,
    ) -> None:
        self._state = state or ClusterState(
            ClusterSpec.uniform(gpus, gpus_per_node), admission=admission
        )
        self._nodes, self._work_left = self._state.nodes, work_left
        self.spec = self._state.spec
        self.has_limits = self._state.has_limits
        self.most_gpus = self._state.spec.gpus
        """With every node in service."""
        self.gpus_per_node = self._state.spec.gpus_per_node
        self.admission = self._state.admission
        self.learn = self._state.learn if learn is None else learn
        """Under `job`, a policy must learn nothing of one job from another."""
        self.restart_delay_s = restart_delay_s
        """Of a job with no measured one. See `Job.restart_delay_s`."""
        self.interval_s = interval_s

    @property
    def jobs(self) -> Collection[Job]:
        """Every job that is waiting or running, in order of arrival."""
        return self._state.jobs.keys()

    @property
    def held(self) -> Collection[Job]:
        """Jobs that have been submitted, and may not run yet."""
        return self._state.held.keys()

    def free_by_node(self) -> list[int]:
        return self._nodes.free.copy()

    def gpu_seconds(self, job: Job) -> float:
        """The service that a job has had so far, restarts included."""
        return self._state.gpu_seconds(job, self._state.now_s)

    def remaining_samples(self, job: Job) -> float:
        """The work left, at the base batch. Only for a policy that sets `knows_lengths`."""
        return self._told(job)[0]

    def remaining_s(self, job: Job) -> float:
        """The same, as seconds on the job's requested GPUs and batch."""
        return self._told(job)[1]

    def can_spread(self, gpus: int, nodes: int) -> bool:
        """Whether that many free GPUs can be had on exactly that many nodes."""
        return self._nodes.can_spread(index(gpus), index(nodes))

    def emptiest(self, gpus: int) -> dict[int, int]:
        """That many free GPUs by node, from the nodes that have the most."""
        return self._nodes.emptiest(index(gpus))

    def is_free(self, placement: Placement) -> bool:
        return all(self._nodes.free[node] >= gpus for node, gpus in placement)

    def run(
        self,
        job: Job,
        gpus: int | Mapping[int, int],
        batch: int | None = None,
        *,
        reason: str,
        nodes: int | None = None,
    ) -> bool:
        """Run a job on a count of GPUs, or on the GPUs given for each node.

        A count is packed onto the fewest nodes, or spread over exactly `nodes`. If the job holds
        that already, its placement is kept. The batch stays as it is unless one is given.
        False if the cluster's rules forbid it, and then nothing has changed.
        """
        if type(batch) is not int:
            batch = job.batch if batch is None else _whole(batch)
        if nodes is not None and type(nodes) is not int:
            nodes = _whole(nodes)
        reason = str(reason)
        if type(gpus) is int:
            return self._state.run(job, gpus, batch, nodes, reason)
        if isinstance(gpus, Mapping):
            placement = sorted((_whole(node), _whole(n)) for node, n in gpus.items() if n)
            return self._state.run_at(job, tuple(placement), batch, reason)
        return self._state.run(job, _whole(gpus), batch, nodes, reason)

    def preempt(self, job: Job, *, reason: str) -> bool:
        """Take all of a job's GPUs. It keeps its progress. False if it cannot be paused."""
        return self._state.preempt(job, str(reason))

    def decline(self, job: Job, *, reason: str) -> None:
        """Turn away a waiting job for good. It counts as dropped, and as declined."""
        self._state.decline(job, str(reason))

    def start(self, job: Job, pool: int, *, reason: str, avoid: Collection[int] = ()) -> bool:
        """Start a waiting job on the GPUs and nodes that it asked for, if this pool has them."""
        return self._state.start(job, pool, job.booking.nodes, avoid, reason)

    def most_for(self, job: Job) -> int:
        """The GPUs that the cluster's limits let a job hold now."""
        return self._state.most_for(job)

    def scaling_in(self, job: Job, pool: int) -> Scaling:
        """How fast a job is believed to run now, in one of the pools that may take it."""
        return self._state.scaling_in(job, pool)

    def free_in(self, pool: int) -> int:
        return self._state.pools[pool].nodes.total_free

    def wake_at(self, time_s: float) -> None:
        """Ask for a round no later than this. The wish lasts until the next round."""
        self._state.wake_at(time_s)

    def _told(self, job: Job) -> tuple[float, float]:
        if self._work_left is None:
            raise PolicyError("Only a policy that sets knows_lengths = True may see the work left.")
        return self._work_left(job)


class PooledCluster(Cluster):
    """The view of a policy that sets `sees_rules`, where there are several pools."""

    @property
    def gpus(self) -> int:  # type: ignore[override]
        return sum(pool.gpus for pool in self._state.pools)

    @property
    def free_gpus(self) -> int:  # type: ignore[override]
        return sum(pool.nodes.total_free for pool in self._state.pools)

    def free_by_node(self) -> list[int]:
        pools = zip(self._state.pools, self.spec.node_ranges(), strict=True)
        return [free for pool, nodes in pools for free in pool.nodes.free[nodes.start : nodes.stop]]


def _whole(count: object) -> int:
    if not isinstance(count, int | Integral):
        raise PolicyError(f"GPUs, nodes and batches must be ints, not {count!r}.")
    return int(count)
