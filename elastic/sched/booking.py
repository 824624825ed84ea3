"""What the cluster's rules need to know of a job."""

from collections.abc import Mapping
from typing import NamedTuple

from elastic.sched.beliefs import Scaling
from elastic.sched.spec import Labels


class Offer(NamedTuple):
    """How a job is believed to run in one pool."""

    scaling: Scaling
    time_ratio: float
    """Its run time there as it asked, over the run time that its time limit is for."""
    is_overflow: bool = False


class Booking(NamedTuple):
    labels: Labels = Labels()
    offers: Mapping[int, Offer] | None = None
    """By the place of each pool that may take it. None in a cluster of one pool."""
    nodes: int = 0
    """That it asked for; 0 is any."""
    time_limit_s: float | None = None
    is_elastic: bool = True
    is_pausable: bool = True
    """If not, it stays where it starts until it ends."""
    keeps_nodes: bool = False
    """Whether every policy must give it the count of nodes that it asked for."""
    gang: str = ""
    """What it shares with the other parts of a job whose parts start together."""

    @property
    def pools(self) -> tuple[int, ...]:
        return tuple(self.offers or (0,))

    def time_ratio(self, pool: int) -> float:
        return self.offers[pool].time_ratio if self.offers else 1.0

    def preference(self, pool: int) -> tuple[bool, float]:
        """Least first: the job's own pools, and of those the fastest."""
        return bool(self.offers and self.offers[pool].is_overflow), self.time_ratio(pool)


UNBOUND = Booking()
