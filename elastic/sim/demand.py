"""Demand: the GPUs that would be in use if no job ever waited."""

from typing import NamedTuple

import numpy as np

from elastic.profiles.batching import fewest_nodes
from elastic.profiles.measurements import MAX_GPUS
from elastic.sched.spec import ClusterSpec
from elastic.sim.workload import Arrivals, prepare
from elastic.tables import Floats
from elastic.traces.assignment import Assignment
from elastic.traces.trace import Trace

_USUAL_PERCENTILE = 90


class Steps(NamedTuple):
    """A level that holds from each of these times to the next."""

    times_s: Floats
    levels: Floats

    @classmethod
    def summing(cls, starts_s: Floats, ends_s: Floats, heights: Floats) -> "Steps":
        times_s = np.concatenate([starts_s, ends_s])
        order = np.argsort(times_s, kind="stable")
        return cls(times_s[order], np.cumsum(np.concatenate([heights, -heights])[order])[:-1])

    def means(self, edges_s: Floats) -> Floats:
        """The average level between each edge and the next."""
        if not len(self.times_s):
            return np.zeros(len(edges_s) - 1)
        areas = np.concatenate([[0], np.cumsum(self.levels * np.diff(self.times_s))])
        means: Floats = np.diff(np.interp(edges_s, self.times_s, areas)) / np.diff(edges_s)
        return means

    def percentile(self, percent: float) -> int:
        """Over the time that the level is above zero."""
        busy_s = np.diff(self.times_s) * (self.levels > 0)
        if not busy_s.any():
            return 0
        levels, busy_s = self.levels[busy_s > 0], busy_s[busy_s > 0]
        return int(np.percentile(levels, percent, weights=busy_s, method="inverted_cdf"))


def demand_of(arrivals: Arrivals) -> Steps:
    """Within the log's window, since only a few jobs are known from before it."""
    trace, rows = arrivals.trace.in_window(), arrivals.rows
    spans_s = np.array([trace.submit_time[rows], trace.submit_time[rows] + arrivals.length_s])
    starts_s, ends_s = spans_s.clip(min=trace.window_start_s or -np.inf)
    return Steps.summing(starts_s, ends_s, trace.gpus[rows].astype(float))


def size_for_demand(trace: Trace, assignment: Assignment, gpus_per_node: int) -> tuple[int, str]:
    """A cluster's size, for a user who gives none, and the sentence that says so."""
    largest = int(trace.gpus[trace.runs_on(MAX_GPUS)].max(initial=1))
    if largest <= (stated := trace.cluster_gpus or 0) <= MAX_GPUS:
        return (
            stated,
            f"No --gpus was given, so the cluster has {stated:,}, as the log's header says.",
        )
    arrivals = prepare(trace, assignment, ClusterSpec.uniform(MAX_GPUS, gpus_per_node))
    size = max(largest, demand_of(arrivals).percentile(_USUAL_PERCENTILE))
    gpus = min(MAX_GPUS, fewest_nodes(size, gpus_per_node) * gpus_per_node)
    return gpus, (
        f"No --gpus was given, so the cluster has {gpus:,}: whole nodes that hold the largest "
        f"job, and meet the trace's demand {_USUAL_PERCENTILE}% of the time."
    )
