"""What a cluster's rules need to know of a job: whose it is, and where and how it may run."""

from collections.abc import Mapping
from typing import NamedTuple

from elastic.clusters.limits import Labels
from elastic.clusters.spec import Resources
from elastic.clusters.tiers import Tier
from elastic.sched.throughput.scaling import Scaling


class PoolSpeed(NamedTuple):
    """How fast a job is believed to run in one of the pools that may take it."""

    scaling: Scaling
    time_ratio: float
    """Its run time in this pool, as it asked to run, over its run time in its first pool."""
    is_overflow: bool = False
    """Whether the job should use this pool only when its own pools have no room."""


class JobConstraints(NamedTuple):
    """The facts about a job that restrict every policy. Like jobs share one instance."""

    labels: Labels = Labels()
    speeds: Mapping[int, PoolSpeed] | None = None
    """By the index of each pool that may take the job. None in a cluster of one pool."""
    nodes: int = 0
    """The count of nodes that it asked for, or 0 for any."""
    time_limit_s: float | None = None
    """Its time limit in its first pool."""
    is_elastic: bool = True
    is_pausable: bool = True
    """Whether it can be stopped and moved. If not, it stays where it starts until it ends."""
    node_share: Resources | None = None
    """What it needs on each node, if every policy must give it the count that it asked for."""
    gang: str = ""
    """An ID that the parts of a heterogeneous job share, since they start together."""
    millicpus: int = 0
    memory_mb: int = 0
    """What it needs beside each GPU. They are 0 where the log or the cluster lacks them."""
    card_share: float = 1.0
    """The part of a card that it takes. A job with less than a whole one has a single GPU."""
    reservation: str = ""
    tier: Tier = Tier()

    @property
    def pools(self) -> tuple[int, ...]:
        """The indexes of the pools that may take the job."""
        return tuple(self.speeds or (0,))

    def time_ratio(self, pool: int) -> float:
        """The job's run time in this pool, over its run time in its first pool."""
        return self.speeds[pool].time_ratio if self.speeds else 1.0

    def is_overflow(self, pool: int) -> bool:
        """Whether the job should use this pool only when its own pools have no room."""
        return self.speeds is not None and self.speeds[pool].is_overflow

    def preference(self, pool: int) -> tuple[bool, float]:
        """A sort key that puts the job's own pools first, and of those the fastest."""
        return self.is_overflow(pool), self.time_ratio(pool)


UNCONSTRAINED = JobConstraints()
