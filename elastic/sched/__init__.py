"""The scheduler: a cluster's state, the policies that change it, and the replay that drives it.

`state` owns who has which GPUs, and a `Policy` sees and changes it through a `Cluster`. What is
believed of jobs' speeds is in `throughput`, the built-in policies are in `policies`, and `sim`
replays a log. These are the names that the manual shows.
"""

from elastic.sched.cluster import Cluster
from elastic.sched.decision import Decision, PolicyError
from elastic.sched.job import Job
from elastic.sched.limits import Limits, Request
from elastic.sched.policies import PolicyChoice
from elastic.sched.policy import Policy
from elastic.sched.sim.inspection import Inspection, inspect_trace
from elastic.sched.sim.metrics import JobResults, Metrics, decision_log, write_jobs
from elastic.sched.sim.replaying import Outcome, replay
from elastic.sched.sim.timeline import Timeline
from elastic.sched.throughput.scaling import Option, Scaling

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
