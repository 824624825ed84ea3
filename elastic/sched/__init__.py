"""Replaying job logs on a simulated cluster."""

from elastic.sched.cluster import Cluster, PolicyError
from elastic.sched.engine import Decision
from elastic.sched.inspection import Inspection, inspect_trace
from elastic.sched.job import Job
from elastic.sched.logs import decision_log, write_jobs
from elastic.sched.outcome import JobResults, Metrics
from elastic.sched.policy import Policy
from elastic.sched.replaying import Outcome, replay
from elastic.sched.scaling import Option, Request, Scaling
from elastic.sched.timeline import Timeline

__all__ = [
    "Cluster",
    "Decision",
    "Inspection",
    "Job",
    "JobResults",
    "Metrics",
    "Option",
    "Outcome",
    "Policy",
    "PolicyError",
    "Request",
    "Scaling",
    "Timeline",
    "decision_log",
    "inspect_trace",
    "replay",
    "write_jobs",
]
