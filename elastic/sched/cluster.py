"""The cluster as a policy sees and changes it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Integral
from operator import attrgetter, index
from typing import Any, TypeAlias

from elastic.sched.closures import Closures
from elastic.sched.decision import PolicyError
from elastic.sched.hosts import Hosts
from elastic.sched.job import Job
from elastic.sched.placement import Placement
from elastic.sched.queue import Queue
from elastic.sched.quotas import Quota
from elastic.sched.state import ClusterState, CpuLoad
from elastic.sched.throughput.scaling import Option, Scaling

WorkLeft: TypeAlias = Callable[[Job], tuple[float, float]]
"""Tells a job's remaining samples, and its remaining seconds as it asked in its first pool."""


def _read_only(path: str) -> Any:
    return property(attrgetter(path))


class Cluster:
    """A policy's view of one pool of GPUs and of its jobs. Most clusters have only one pool.

    Changes show at once, and are charged when the round ends, so one that is undone is free.

    Attributes:
        spec: The pool's nodes and planned outages.
        most_gpus: The GPUs with every node in service.
        gpus_per_node: The GPUs of a whole node.
        has_limits: Whether `most_for` can hold any job back.
        has_node_rules: Whether `room_for` can be less than the free GPUs.
        has_tiers: Whether some jobs may start before others, or preempt them.
        admission: `queue`, or `drop` if a new job that gets no GPU at once is gone.
        learn: The scope of learning. Under `job`, learn nothing of one job from another.
        restart_delay_s: The restart delay of a job with none of its own.
        interval_s: The time between rounds, or 0 if each event brings one.
    """

    now_s: float = _read_only("_state.now_s")
    gpus: int = _read_only("_pool.gpus")
    """The GPUs that are in service now."""
    free_gpus: int = _read_only("_free.total")

    # What has happened since the last round.
    submitted: Sequence[Job] = _read_only("_queue.submitted")
    """New jobs, eligible to run or not."""
    arrived: Sequence[Job] = _read_only("_queue.arrived")
    """Jobs that have become eligible to run, in order. Most do as they are submitted."""
    departed: Sequence[Job] = _read_only("_queue.departed")
    """Jobs that have ended or moved to another pool, running or not. Their GPUs are free.

    It leaves out those that the policy itself turned away, by declining them or by not starting
    them under the admission `drop`.
    """
    evicted: Sequence[Job] = _read_only("_queue.evicted")
    """Jobs that have lost their GPUs, and wait again."""
    rescaled: Sequence[Job] = _read_only("_queue.rescaled")
    """Jobs whose `scaling` has changed, as training went on or their speeds were corrected."""
    nodes_lost: Sequence[int] = _read_only("_queue.nodes_lost")
    """Nodes that have gone out of service."""
    nodes_joined: Sequence[int] = _read_only("_queue.nodes_joined")
    """Nodes that have come back into service."""
    has_new_room: bool = _read_only("_queue.has_new_room")
    """Whether CPUs have come free or nodes have opened, with no job of the policy's ending."""

    def __init__(
        self,
        state: ClusterState,
        *,
        restart_delay_s: float = 0.0,
        interval_s: float = 0.0,
        work_left: WorkLeft | None = None,
    ) -> None:
        self._state, self._queue, self._work_left = state, state.queue, work_left
        self._pool = state.pools[0]
        self._free = self._pool.free
        self.spec = state.spec
        self.most_gpus, self.gpus_per_node = self.spec.gpus, self.spec.gpus_per_node
        self.has_limits, self.admission, self.learn = state.has_limits, state.admission, state.learn
        self.has_node_rules, self.has_tiers = state.has_node_rules, state.has_tiers
        self.restart_delay_s, self.interval_s = restart_delay_s, interval_s

    @property
    def jobs(self) -> Collection[Job]:
        """Every job that is waiting or running, in order of arrival."""
        return self._queue.jobs.keys()

    @property
    def held(self) -> Collection[Job]:
        """The jobs that have been submitted, and may not run yet."""
        return self._queue.held.keys()

    def free_by_node(self) -> list[int]:
        """The count of free GPUs on each node."""
        return self._free.by_node.copy()

    def is_free(self, placement: Placement) -> bool:
        """Whether these pairs of a node and a count of GPUs are all free."""
        return all(self._free.by_node[node] >= gpus for node, gpus in placement)

    def can_spread(self, gpus: int, nodes: int) -> bool:
        """Whether so many free GPUs can be had on exactly so many nodes."""
        return self._free.can_spread(index(gpus), index(nodes))

    def emptiest(self, gpus: int) -> dict[int, int]:
        """A placement of so many free GPUs, by node, on the nodes that have the most free."""
        return self._free.emptiest(index(gpus))

    def most_for(self, job: Job) -> int:
        """The GPUs that the cluster's limits let a job hold now."""
        return self._state.most_gpus_for(job)

    def room_for(self, job: Job, gpus: int) -> int:
        """Of so many GPUs, how many are free, open to a job, and have its CPUs and memory."""
        room = self._state.room_for(job, gpus) if self.has_node_rules else self.free_gpus
        return min(room, gpus)

    def gpu_seconds(self, job: Job) -> float:
        """The GPU-seconds that a job has had so far, restarts included."""
        return self._state.gpu_seconds(job, self._state.now_s)

    def gpus_before_round(self, job: Job) -> int:
        """The GPUs that a job held before this moment's changes, which the log will show as one."""
        return self._state.gpus_before_round(job)

    def remaining_samples(self, job: Job) -> float:
        """A job's work left, in samples at the base batch. The policy must set `knows_lengths`."""
        return self._remaining(job)[0]

    def remaining_s(self, job: Job) -> float:
        """A job's work left, in seconds as it asked to run. The policy must set `knows_lengths`."""
        return self._remaining(job)[1]

    def run(
        self,
        job: Job,
        gpus: int | Mapping[int, int],
        batch: int | None = None,
        *,
        reason: str,
        nodes: int | None = None,
    ) -> bool:
        """Start, resize or move a job.

        Args:
            job: One of `jobs`.
            gpus: A count, or the count for each node. A count is packed onto the fewest nodes.
                If the job holds that many already, its placement is kept.
            batch: The global batch. By default it stays as it is.
            reason: Why, in words that the job's owner would understand. It goes in the log.
            nodes: Spread a count of GPUs over exactly so many nodes.

        Returns:
            False if the cluster's rules forbid it, and then nothing has changed.

        Raises:
            PolicyError: The GPUs are not free, or the job would leave its ranges.
        """
        if job not in self._queue.jobs:
            raise self._not_in_queue(job)
        if type(batch) is not int:
            batch = job.batch if batch is None else _as_int(batch)
        if nodes is not None and type(nodes) is not int:
            nodes = _as_int(nodes)
        if type(gpus) is int:
            return self._state.run(job, gpus, batch, nodes, str(reason))
        if isinstance(gpus, Mapping):
            placement = sorted((_as_int(node), _as_int(n)) for node, n in gpus.items() if n)
            return self._state.run_on(job, tuple(placement), batch, str(reason))
        return self._state.run(job, _as_int(gpus), batch, nodes, str(reason))

    def preempt(self, job: Job, *, reason: str) -> bool:
        """Take all of a job's GPUs. It keeps its progress. Returns False if it cannot be paused."""
        if job not in self._queue.jobs:
            raise self._not_in_queue(job)
        return self._state.preempt(job, str(reason))

    def decline(self, job: Job, *, reason: str) -> None:
        """Turn away a waiting job for good. It counts as dropped, and as declined."""
        if job not in self._queue.jobs:
            raise self._not_in_queue(job)
        if job.gpus or self.gpus_before_round(job):
            raise PolicyError(f"Job {job.job_id} is running, so it is too late to decline it.")
        self._queue.declined[job] = str(reason)

    def wake_at(self, time_s: float) -> None:
        """Ask for a round no later than this time. The request lasts until the next round."""
        if not time_s > self._state.now_s:
            raise PolicyError(f"Cannot wake at {time_s}: it is already {self._state.now_s}.")
        if time_s < self._queue.wake_s:
            self._queue.wake_s = float(time_s)

    # For the policies that see every pool and limit. See `Policy.pool_router`.

    def start(
        self,
        job: Job,
        pool: int,
        *,
        reason: str,
        avoid: Collection[int] = (),
        may_preempt: bool = True,
    ) -> bool:
        """Start a waiting job on the GPUs and nodes that it asked for, if this pool has them.

        If need be, and if the cluster's rules allow, it preempts lower jobs. They show as `evicted`
        or `departed` in the next round, which comes at once.
        """
        if job not in self._queue.jobs:
            raise self._not_in_queue(job)
        return self._state.start(job, pool, job.constraints.nodes, avoid, reason, may_preempt)

    def move(self, job: Job, option: Option, *, avoid: Collection[int], reason: str) -> bool:
        """Run an elastic job as near to this layout as is free, on none of the nodes in `avoid`."""
        return self._state.move(job, option.gpus, option.nodes, option.batch, avoid, reason)

    def put_back(self, job: Job, placement: Placement, batch: int, *, reason: str) -> bool:
        """Give an elastic job all or a part of what it has held in this round, if that is free."""
        return self._state.put_back(job, placement, batch, reason)

    def date_change(self, job: Job) -> None:
        """Have a job's `placed_s` show a move of this round, as it otherwise does only later."""
        self._state.date_change(job)

    def of_pool(self, pool: int) -> "Cluster":
        """A view of one pool's GPUs, with the jobs of all the pools."""
        return PoolView(self._state, pool, self._queue)

    @property
    def has_preempted(self) -> bool:
        """Whether a start in this round has preempted any job."""
        return bool(self._state.displaced)

    def hosts_in(self, pool: int) -> Hosts | None:
        """The free CPUs and memory of a pool's nodes, if it counts any. Only read them."""
        return self._state.pools[pool].hosts

    @property
    def cpu_load(self) -> CpuLoad | None:
        """The jobs with no GPU that share the nodes, if there are any."""
        return self._state.cpu_load

    def closures_in(self, pool: int) -> Closures | None:
        """A pool's reservations and drains, if it has any. They are only to be read."""
        return self._state.pools[pool].closures

    def scaling_in(self, job: Job, pool: int) -> Scaling:
        """How fast a job is believed to run now, in one of the pools that may take it."""
        return self._state.scaling_in(job, pool)

    def free_gpus_in(self, pool: int) -> int:
        """The count of free GPUs in a pool."""
        return self._state.pools[pool].free.total

    def free_by_node_in(self, pool: int) -> list[int]:
        """The count of free GPUs on each node of a pool, as it changes. Only read it."""
        return self._state.pools[pool].free.by_node

    def quotas_of(self, job: Job) -> tuple[Quota, ...]:
        """The quotas that a job counts towards."""
        return self._state.quotas.charged_to(job)

    @property
    def freed_quotas(self) -> Sequence[Quota]:
        """The quotas that jobs with no GPU have given back. `has_new_room` is then true."""
        return self._state.freed_quotas

    def quotas_binding(self, job: Job) -> tuple[Quota, ...]:
        """Those of a job's quotas that it may not exceed."""
        return self._state.quotas.of(job)

    def _remaining(self, job: Job) -> tuple[float, float]:
        if self._work_left is None:
            raise PolicyError("Only a policy that sets knows_lengths = True may see the work left.")
        return self._work_left(job)

    def _not_in_queue(self, job: Job) -> PolicyError:
        if job in self._queue.held:
            return PolicyError(f"Job {job.job_id} is not eligible yet, so it cannot change.")
        return PolicyError(
            f"Job {job.job_id} has finished, was dropped or has moved to another pool, so it "
            "cannot change. Forget the jobs in cluster.departed, those that you decline, and under "
            "--admission drop those that you do not start as they arrive."
        )


class PoolView(Cluster):
    """The view of one pool of a larger cluster, which shows only the jobs in that pool's queue."""

    def __init__(self, state: ClusterState, pool: int, queue: Queue, **setting: Any) -> None:
        super().__init__(state, **setting)
        self._queue, self._pool = queue, state.pools[pool]
        self._free, self.spec = self._pool.free, self._pool.spec
        self.most_gpus, self.gpus_per_node = self.spec.gpus, self.spec.gpus_per_node

    def remaining_s(self, job: Job) -> float:
        return job.constraints.time_ratio(job.pool) * super().remaining_s(job)


class AllPoolsView(Cluster):
    """The view of a cluster of several pools, for a policy that chooses among them itself."""

    @property
    def gpus(self) -> int:  # type: ignore[override]
        return sum(pool.gpus for pool in self._state.pools)

    @property
    def free_gpus(self) -> int:  # type: ignore[override]
        return sum(pool.free.total for pool in self._state.pools)


def _as_int(count: object) -> int:
    if not isinstance(count, int | Integral):
        raise PolicyError(f"GPUs, nodes and batches must be ints, not {count!r}.")
    return int(count)
