"""The `greedy` policies: each next GPU goes to the job that gains most from it, net of restarts.

`allocation` runs a round, in three stages:

1. `valuation` works out each job's `curves`: what each count of GPUs is worth to it.
2. `market` lets jobs trade GPUs along those curves, until none gains.
3. `placement` finds nodes for the counts that changed.

Where a job may use several pools, `across_pools` chooses between them. `parameters` holds every
number that the stages use. docs/policies.md explains the rules without the code.
"""

from elastic.common.errors import InputError
from elastic.sched.cluster import Cluster
from elastic.sched.policies.greedy.across_pools import GreedyRouter
from elastic.sched.policies.greedy.allocation import Allocator
from elastic.sched.policies.greedy.parameters import GreedyParameters
from elastic.sched.policies.greedy.valuation import JobState, guessed_work_left_s
from elastic.sched.policy import Policy

_DEFAULTS = GreedyParameters()


class Greedy(Policy):
    """Shares GPUs by marginal weighted goodput. `GreedyParameters` explains the arguments."""

    event_driven = True
    pool_router = GreedyRouter

    def __init__(
        self,
        *,
        priority_exponent: float = _DEFAULTS.priority_exponent,
        horizon_s: float = _DEFAULTS.horizon_s,
        least_gain: float = _DEFAULTS.least_gain,
        headroom: float = _DEFAULTS.headroom,
    ) -> None:
        for name, value, least, most in (
            ("priority_exponent", priority_exponent, 0.01, 4),
            ("horizon_s", horizon_s, 1, 1e9),
            ("least_gain", least_gain, 0, 100),
            ("headroom", headroom, 0, 0.5),
        ):
            if not least <= value <= most:
                raise InputError(f"greedy's {name} must be from {least} to {most:g}, not {value}.")
        self.parameters = GreedyParameters(priority_exponent, horizon_s, least_gain, headroom)
        self._allocator: Allocator | None = None

    def schedule(self, cluster: Cluster) -> None:
        self.allocator_for(cluster).run_round(cluster)

    def allocator_for(self, cluster: Cluster) -> Allocator:
        """The object that keeps this policy's state, which is made when the pool is first seen."""
        if self._allocator is None:
            self._allocator = Allocator(cluster, self.parameters, self.work_left_s)
        return self._allocator

    work_left_s = staticmethod(guessed_work_left_s)


class GreedySrpt(Greedy):
    """`Greedy`, told the work that each job has left."""

    knows_lengths = True

    @staticmethod
    def work_left_s(state: JobState, cluster: Cluster) -> float:
        job = state.job
        return cluster.remaining_samples(job) / job.scaling.one_gpu_goodput * state.gpu_speed
