"""Replaying job logs on a simulated cluster. Users reach these names through `elastic.sched`."""

from elastic.sim.inspection import Inspection, inspect_trace
from elastic.sim.metrics import JobResults, Metrics
from elastic.sim.outputs import decision_log, write_jobs
from elastic.sim.replaying import Outcome, replay
from elastic.sim.timeline import Timeline

__all__ = [
    "Inspection",
    "JobResults",
    "Metrics",
    "Outcome",
    "Timeline",
    "decision_log",
    "inspect_trace",
    "replay",
    "write_jobs",
]
