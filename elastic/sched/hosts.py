"""What a pool's nodes have free beside whole GPUs: CPUs, memory, and parts of shared cards."""

from typing import Final

from mypy_extensions import mypyc_attr

from elastic.clusters.spec import Pool
from elastic.sched.job import Job
from elastic.sched.placement import Placement

_PLENTY: Final = 2**60  # what a node has of a resource that the cluster does not count
_WHOLE_CARD: Final = 1 + 1e-9


@mypyc_attr(serializable=True)
class Hosts:
    """The free CPUs and memory of each node. A job takes them in proportion to its GPUs there."""

    def __init__(self, pool: Pool) -> None:
        self.millicpus: list[int] = [pool.node.millicpus or _PLENTY] * pool.nodes
        self.memory_mb: list[int] = [pool.node.memory_mb or _PLENTY] * pool.nodes

    def has_room(self, job: Job, placement: Placement) -> bool:
        """Whether the CPUs and memory for these GPUs are free."""
        millicpus, memory_mb = job.constraints.millicpus, job.constraints.memory_mb
        for node, gpus in placement:
            if gpus * millicpus > self.millicpus[node] or gpus * memory_mb > self.memory_mb[node]:
                return False
        return True

    def usable(self, job: Job, node: int, free_gpus: int) -> int:
        """Of a node's free GPUs, those that have the CPUs and memory that this job needs."""
        millicpus, memory_mb = job.constraints.millicpus, job.constraints.memory_mb
        if free_gpus * millicpus > self.millicpus[node]:
            free_gpus = self.millicpus[node] // millicpus
        if free_gpus * memory_mb > self.memory_mb[node]:
            free_gpus = self.memory_mb[node] // memory_mb
        return free_gpus

    def add(self, job: Job, placement: Placement, sign: int) -> None:
        """Take the CPUs and memory for these GPUs with a `sign` of -1, or free them with 1."""
        millicpus, memory_mb = job.constraints.millicpus, job.constraints.memory_mb
        for node, gpus in placement:
            self.add_on(node, sign * gpus * millicpus, sign * gpus * memory_mb)

    def add_on(self, node: int, millicpus: int, memory_mb: int) -> None:
        """Free so much on a node, or take it if the amounts are negative."""
        self.millicpus[node] += millicpus
        self.memory_mb[node] += memory_mb


@mypyc_attr(serializable=True)
class SharedCard:
    """A GPU that is divided among jobs, by shards or MIG. It is taken until the last has left."""

    def __init__(self, node: int) -> None:
        self.node = node
        self.jobs: dict[Job, None] = {}

    def has_room(self, job: Job) -> bool:
        """Whether the job's share of a card is left."""
        taken = sum([other.constraints.card_share for other in self.jobs])
        return taken + job.constraints.card_share <= _WHOLE_CARD
