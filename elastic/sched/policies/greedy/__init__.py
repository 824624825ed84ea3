"""GPUs by marginal weighted goodput, net of restart cost. docs/policies.md explains it."""

from elastic.sched.policies.greedy.policy import Greedy, GreedySrpt

__all__ = ["Greedy", "GreedySrpt"]
