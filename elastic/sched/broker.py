"""How a policy for one pool can have a say in which pool a job uses."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

from elastic.sched.cluster import Cluster
from elastic.sched.job import Job


class Broker:
    """This one has no say, so `Dispatch` goes by the pools' loads."""

    def handles(self, job: Job) -> bool:
        """Whether it alone moves this job between pools."""
        return False

    def pool_for(self, job: Job) -> int | None:
        """Of a job that has just been let through."""
        return None

    def entered(self, job: Job, pool: int, stand_in: Job) -> None:
        """Before the pool's policy hears of it."""

    def left(self, job: Job) -> None:
        """It has ended, or is about to enter another pool."""

    def moves(self) -> Iterator[tuple[Job, int]]:
        """Once the pools have had their round. Each is carried out before the next is asked for."""
        return iter(())


@runtime_checkable
class Brokering(Protocol):
    def broker(self, cluster: Cluster, pools: Sequence[tuple[Any, Cluster]]) -> Broker:
        """Given the whole cluster, and each pool's own copy of this policy with its view."""
