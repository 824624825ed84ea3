"""The cluster as a policy sees and changes it. It refuses to be overbooked."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Integral
from typing import Literal, TypeAlias

from elastic.errors import InputError
from elastic.sched.job import Job
from elastic.sched.nodes import Nodes, Placement

Admission: TypeAlias = Literal["queue", "drop"]


class PolicyError(InputError):
    """A policy asked for something that the rules forbid."""


class Cluster:
    """Changes show at once, and are charged when the round ends: one that is undone is free.

    The engine holds the cluster, never the reverse, so that no path leads from here to a job's
    length or its true speed.
    """

    def __init__(
        self,
        *,
        gpus: int,
        gpus_per_node: int,
        restart_delay_s: float,
        interval_s: float,
        admission: Admission,
        work_left: Callable[[Job], tuple[float, float]] | None,
    ) -> None:
        self.gpus = gpus
        self.gpus_per_node = gpus_per_node
        self.restart_delay_s = restart_delay_s
        """Of a job with no measured one. See `Job.restart_delay_s`."""
        self.interval_s = interval_s
        self.admission = admission
        self.now_s = 0.0
        self.arrived: Sequence[Job] = ()
        """Jobs submitted since the last round, in order."""
        self.departed: Sequence[Job] = ()
        """Jobs that finished since the last round. Their GPUs are already free."""
        self.rescaled: Sequence[Job] = ()
        """Running jobs whose `scaling` changed since the last round, as training went on."""
        self._work_left = work_left
        self._nodes = Nodes(gpus, gpus_per_node)
        self._jobs: dict[Job, None] = {}
        self._before: dict[Job, tuple[int, Placement, int]] = {}
        self._wake_s = math.inf

    @property
    def jobs(self) -> Collection[Job]:
        """Every job that is waiting or running, in order of arrival."""
        return self._jobs.keys()

    @property
    def free_gpus(self) -> int:
        return self._nodes.total_free

    def free_by_node(self) -> list[int]:
        return self._nodes.free.copy()

    def gpu_seconds(self, job: Job) -> float:
        """The service that a job has had so far, restarts included."""
        gpus = self._before[job][0] if job in self._before else job._gpus
        return job._gpu_seconds + gpus * (self.now_s - job._placed_s)

    def remaining_samples(self, job: Job) -> float:
        """The work left, at the base batch. Only for a policy that sets `knows_lengths`."""
        return self._told(job)[0]

    def remaining_s(self, job: Job) -> float:
        """The same, as seconds on the job's requested GPUs and batch."""
        return self._told(job)[1]

    def can_spread(self, gpus: int, nodes: int) -> bool:
        """Whether that many free GPUs can be had on exactly that many nodes."""
        return self._nodes.can_spread(gpus, nodes)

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
    ) -> None:
        """Run a job on a count of GPUs, or on the GPUs given for each node.

        A count is packed onto the fewest nodes, or spread over exactly `nodes`. If the job holds
        that already, its placement is kept. The batch stays as it is unless one is given.
        """
        pool = self._nodes
        if type(gpus) is int:
            placement, count = None, gpus
        elif isinstance(gpus, Mapping):
            placement = self._checked(job, gpus)
            count = sum(held for _, held in placement)
        else:
            placement, count = None, _whole(gpus)
        batch = job._batch if batch is None else _whole(batch)
        if not job._scaling.allows(count, batch):
            raise PolicyError(
                f"Job {job._job_id} cannot run batch {batch} on {count} GPUs. Keep to its "
                f"{job._request}, and to its profile's local batches: see job.scaling.options."
            )
        if count > pool.total_free + job._gpus:
            raise PolicyError(
                f"Job {job._job_id} cannot have {count} GPUs: it holds {job._gpus}, and "
                f"{pool.total_free} are free. Shrink or preempt another job first."
            )
        self._touch(job, reason)
        if placement is not None:
            pool.release(job._placement)
            pool.take(placement)
            job._placement = placement
        elif count != job._gpus or nodes not in (None, len(job._placement)):
            if job._gpus:
                pool.release(job._placement)
            if nodes is None:
                job._placement = pool.take_packed(count)
            elif pool.can_spread(count, nodes):
                job._placement = pool.take_spread(count, nodes)
            else:
                pool.take(job._placement)
                raise PolicyError(f"Job {job._job_id} cannot have {count} GPUs on {nodes} nodes.")
        job._gpus, job._batch = count, batch

    def preempt(self, job: Job, *, reason: str) -> None:
        """Take all of a job's GPUs. It keeps its progress."""
        self._touch(job, reason)
        self._nodes.release(job._placement)
        job._gpus, job._placement = 0, ()

    def wake_at(self, time_s: float) -> None:
        """Ask for a round no later than this. The wish lasts until the next round."""
        if not time_s > self.now_s:
            raise PolicyError(f"Cannot wake at {time_s}: it is already {self.now_s}.")
        self._wake_s = min(self._wake_s, time_s)

    def _told(self, job: Job) -> tuple[float, float]:
        if self._work_left is None:
            raise PolicyError("Only a policy that sets knows_lengths = True may see the work left.")
        return self._work_left(job)

    def _touch(self, job: Job, reason: str) -> None:
        if job not in self._jobs:
            raise PolicyError(f"Job {job._job_id} has finished or was dropped; it cannot change.")
        if job not in self._before:
            self._before[job] = job._gpus, job._placement, job._batch
        job._reason = reason

    def _checked(self, job: Job, wanted: Mapping[int, int]) -> Placement:
        free, held = self._nodes.free, dict(job._placement)
        placement = tuple(sorted((_whole(node), _whole(n)) for node, n in wanted.items() if n))
        for node, count in placement:
            if not (0 <= node < len(free) and 0 < count <= free[node] + held.get(node, 0)):
                raise PolicyError(
                    f"Job {job._job_id} cannot have {count} GPUs on node {node}: "
                    "they are not free, or there is no such node."
                )
        return placement


def _whole(count: object) -> int:
    if not isinstance(count, int | Integral):
        raise PolicyError(f"GPUs, nodes and batches must be ints, not {count!r}.")
    return int(count)
