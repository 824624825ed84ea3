"""Holds: the part of a wait in which a job was not allowed to run, whatever was free."""

from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from elastic.clusters.idle import idle_by_reach
from elastic.clusters.record import LoggedRuns
from elastic.clusters.spec import ClusterSpec
from elastic.common.tables import Floats, Ints
from elastic.traces.steps import Steps
from elastic.traces.trace import Trace

Holds: TypeAlias = Literal["logged", "inferred", "none"]


def with_holds(trace: Trace, holds: Holds, spec: ClusterSpec) -> Trace:
    """The trace whose `eligible_time` is when each job's hold ends."""
    if holds == "none":
        return replace(trace, eligible_time=None)
    if holds == "logged":
        return trace
    record, eligible_s = LoggedRuns.of(trace), trace.ready_s().copy()
    run_s = np.fmax(trace.amounts("time_limit")[record.rows], record.end_s - record.start_s)
    for jobs, idle in idle_by_reach(record, spec):
        lasts = np.r_[np.diff(idle.times_s) > 0, True]
        idle = Steps(idle.times_s[lasts], np.r_[idle.levels, np.inf][lasts])
        for at in jobs[record.start_s[jobs] > record.ready_s[jobs]].tolist():
            eligible_s[record.rows[at]] = _last_chance_s(record, at, run_s[at], idle)
    return replace(trace, eligible_time=eligible_s)


def _last_chance_s(record: LoggedRuns, at: int, run_s: float, idle: Steps) -> float:
    """The last moment at which a job could have run for its whole time limit, and did not."""
    ready_s, start_s = record.ready_s[at], record.start_s[at]
    first, stop = np.searchsorted(idle.times_s, [ready_s, start_s + run_s], "right")
    times_s = idle.times_s[first - 1 : stop]
    is_own_run = (start_s <= times_s) & (times_s < record.end_s[at])
    short = np.flatnonzero((idle.levels[first - 1 : stop] < record.gpus[at]) & ~is_own_run)
    # The stretches between those in which too few were idle.
    from_s: Floats = np.concatenate([[ready_s], np.append(times_s, np.inf)[short + 1]])
    latest_s = np.minimum(np.append(times_s[short], np.inf) - run_s, start_s)
    return float(latest_s[latest_s > from_s].max(initial=ready_s))


def held_share(trace: Trace, rows: Ints) -> float | None:
    """Of these jobs' logged waits. None if the log has none."""
    wait_s = trace.amounts("logged_wait_s")[rows]
    if np.isnan(wait_s).all():
        return None
    held_s = np.minimum((trace.ready_s() - trace.submit_time)[rows], wait_s)
    return float(np.nansum(held_s) / (np.nansum(wait_s) or 1))
