"""Slurm's own order and rules, with elastic jobs growing into what they leave idle."""

import math

from elastic.sched.cluster import Cluster
from elastic.sched.policies.greedy.parameters import GreedyParameters
from elastic.sched.policies.slurm import Slurm
from elastic.sched.policies.slurm.lending import Lender

_PARAMETERS = GreedyParameters(patience_s=math.inf)  # Slurm's queue sees that no job starves


class SlurmElastic(Slurm):
    """`Slurm`, which lends idle GPUs to elastic jobs until a waiting job can use them.

    A job may borrow them while it waits or runs, and is charged for them in fair share. With no
    elastic job, its decisions are exactly `Slurm`'s.
    """

    resizes_jobs = True
    _lender: Lender | None = None

    def schedule(self, cluster: Cluster) -> None:
        if self._lender is None:
            self._lender = Lender(cluster, self.scheduler_for(cluster), _PARAMETERS)
        self._lender.schedule(cluster)
