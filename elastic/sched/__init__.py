"""What a scheduler knows and does: the cluster, its jobs, and the policies.

The replay's names are offered here too. They live in `elastic.sim`, which loads when one is used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from elastic.sched.cluster import Cluster
from elastic.sched.decision import Decision, PolicyError
from elastic.sched.job import Job
from elastic.sched.limits import Limits, Request
from elastic.sched.policies import PolicyChoice
from elastic.sched.policy import Policy
from elastic.sched.throughput.scaling import Option, Scaling

if TYPE_CHECKING:
    from elastic.sim import (
        Inspection,
        JobResults,
        Metrics,
        Outcome,
        Timeline,
        decision_log,
        inspect_trace,
        replay,
        write_jobs,
    )

__all__ = [
    "Cluster",
    "Decision",
    "Inspection",
    "Job",
    "JobResults",
    "Limits",
    "Metrics",
    "Option",
    "Outcome",
    "Policy",
    "PolicyChoice",
    "PolicyError",
    "Request",
    "Scaling",
    "Timeline",
    "decision_log",
    "inspect_trace",
    "replay",
    "write_jobs",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("elastic.sim"), name)
