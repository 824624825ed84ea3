"""Demand: the GPUs that would be in use if no job that may run ever waited."""

import numpy as np

from elastic.clusters.spec import ClusterSpec
from elastic.common.diagnostics import ASSUMPTION, Diagnostic
from elastic.profiles.batching import fewest_nodes
from elastic.profiles.measurements import MAX_GPUS
from elastic.sched.sim.workload import Arrivals, prepare
from elastic.traces.assignment import Assignment
from elastic.traces.steps import Steps
from elastic.traces.trace import Trace

_PERCENTILE = 90  # of the time, for which a cluster of an assumed size meets the demand


def demand_of(arrivals: Arrivals) -> Steps:
    """The demand over the log's window. Too few jobs are known from before that."""
    trace, rows = arrivals.trace.in_window(), arrivals.rows
    starts_s, run_s = trace.ready_s()[rows], trace.duration[rows]
    ends_s = starts_s + np.where(np.isnan(run_s), arrivals.length_s, run_s)
    return Steps.summing(starts_s, ends_s, trace.gpus[rows].astype(float))


def size_for_demand(
    trace: Trace, assignment: Assignment, gpus_per_node: int
) -> tuple[int, Diagnostic]:
    """A cluster's size, for a user who gives none, and the assumption that says so."""
    if stated := trace.stated_gpus():
        return stated, Diagnostic("sim.stated_size", ASSUMPTION, gpus=stated)
    arrivals = prepare(trace, assignment, ClusterSpec.uniform(MAX_GPUS, gpus_per_node))
    largest = int(trace.gpus[arrivals.rows].max(initial=1))
    size = max(largest, demand_of(arrivals).percentile(_PERCENTILE))
    gpus = min(MAX_GPUS, fewest_nodes(size, gpus_per_node) * gpus_per_node)
    return gpus, Diagnostic("sim.size_for_demand", ASSUMPTION, gpus=gpus, percentile=_PERCENTILE)
