"""The interface of a scheduling policy."""

from abc import ABC, abstractmethod
from typing import ClassVar

from elastic.sched.cluster import Cluster


class Policy(ABC):
    """Decides who runs where. One instance serves one replay."""

    knows_lengths: ClassVar[bool] = False
    """Whether the policy is told the work that each job has left. The results say so."""
    event_driven: ClassVar[bool] = False
    """Whether to skip ticks of `--interval` with no arrival, finish, rescaling or wake-up."""
    hears_events: ClassVar[bool] = False
    """Whether it handles `evicted`, and waiting jobs among `departed` and `rescaled`.

    If not, `ClusterState` tells it of such things as arrivals and as jobs that finish.
    It must also see whether `run` was declined, since nothing then starts the job for it.
    """
    sees_rules: ClassVar[bool] = False
    """Whether it knows of pools and limits. If not, `Dispatch` gives it one pool at a time."""

    @abstractmethod
    def schedule(self, cluster: Cluster) -> None:
        """One round: look at the cluster, and call its `run` and `preempt`."""
