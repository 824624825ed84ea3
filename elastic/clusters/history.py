"""What a log's own starts show: who held GPUs, what stood idle, and when jobs were held back.

A hold is the part of a wait in which a job was not allowed to run, whatever was free.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from elastic.clusters.eligibility import PoolEligibility
from elastic.clusters.spec import ClusterSpec
from elastic.common.tables import Bools, Floats, Ints
from elastic.traces.formats.log import STILL_RUNNING
from elastic.traces.steps import Steps
from elastic.traces.trace import ANY_CLUSTER_GPUS, Trace

Holds: TypeAlias = Literal["logged", "inferred", "none"]
OVERLAP_S = 1.0  # a log's whole seconds can make one job start before the last has ended
# A ceiling is passed for under the first share of the time, and is neared for over the second.
_ODD_SHARE, _OFTEN_SHARE, _NEAR_SHARE = 0.01, 0.2, 0.03
_MIN_CEILING_GPUS = 16  # a few long jobs hold a level too


@dataclass(frozen=True)
class LoggedRuns:
    """The jobs of a log that are known to have held GPUs, and when they did.

    Each array has a value for each such job. Where a method takes or gives `jobs`, those index
    these arrays, and `rows[jobs]` are their rows of the trace.
    """

    trace: Trace
    rows: Ints
    ready_s: Floats
    start_s: Floats
    end_s: Floats
    gpus: Floats

    @classmethod
    def of(cls, trace: Trace) -> "LoggedRuns":
        """The runs of a trace. A job that was still running lasts until the log ends."""
        start_s = trace.submit_time + trace.amounts("logged_wait_s")
        end_s = np.where(trace.runs_on(ANY_CLUSTER_GPUS), start_s + trace.duration, np.nan)
        last_s = np.fmax.reduce(np.r_[end_s, start_s], initial=-np.inf)
        end_s[trace.left_out.get(STILL_RUNNING, np.zeros(len(trace), bool))] = last_s
        rows = np.flatnonzero((trace.gpus > 0) & (end_s >= start_s))
        ready_s = np.minimum(trace.ready_s(), start_s)[rows]
        return cls(trace, rows, ready_s, start_s[rows], end_s[rows], trace.gpus[rows].astype(float))

    def __len__(self) -> int:
        return len(self.rows)

    def covers_most_jobs(self) -> bool:
        """Whether over half of the log's jobs have a start, so that it shows the cluster's use."""
        return 2 * len(self) > int(self.trace.runs_on(ANY_CLUSTER_GPUS).sum())

    def cards(self, jobs: Ints | Bools | slice = slice(None)) -> Steps:
        """The whole cards that these jobs held over time."""
        return Steps.summing(
            self.start_s[jobs], self.end_s[jobs], self.trace.cards()[self.rows][jobs]
        )

    def jobs_by(self, label: str) -> dict[str, Ints]:
        """The jobs of each name under a label such as `account`. Letter case is ignored."""
        names, jobs = self.trace.texts(label), dict[str, list[int]]()
        for job, row in enumerate(self.rows.tolist()):
            jobs.setdefault(names[row].casefold(), []).append(job)
        return {names[self.rows[own[0]]]: np.array(own) for _, own in sorted(jobs.items())}

    def held(self, jobs: Ints | Bools | slice = slice(None), *, counts_jobs: bool = False) -> Steps:
        """The GPUs that these jobs held over time, or with `counts_jobs` how many of them ran."""
        heights = np.ones(len(self)) if counts_jobs else self.gpus
        return Steps.summing(self.start_s[jobs], self.end_s[jobs], heights[jobs])

    def peak(self, jobs: Ints | Bools, *, counts_jobs: bool = False) -> int:
        """The most that these jobs `held` for more than a moment, and at least what any one did."""
        one_job = 1 if counts_jobs else self.gpus[jobs].max(initial=0)
        return int(max(self.held(jobs, counts_jobs=counts_jobs).peak(OVERLAP_S), one_job))

    def usual_peak(self, jobs: Ints | Bools) -> int:
        """Their `peak`, but for a few odd hours far above a ceiling that they often met."""
        held = self.held(jobs)
        lengths_s, ceiling = np.diff(held.times_s), held.peak(_ODD_SHARE * np.ptp(held.times_s))
        near_s = lengths_s @ (np.abs(held.levels - ceiling) <= _NEAR_SHARE * ceiling)
        if near_s < _OFTEN_SHARE * lengths_s.sum() or ceiling < _MIN_CEILING_GPUS:
            return self.peak(jobs)
        is_odd = held.levels > (1 + _NEAR_SHARE) * ceiling
        usual = Steps(held.times_s, np.where(is_odd, 0, held.levels)).peak(OVERLAP_S)
        return int(max(usual, self.gpus[jobs].max()))

    def peak_nodes(self, jobs: Ints | Bools, gpus_per_node: int) -> int:
        """The nodes that hold these jobs' usual peak, and at least as many as any one had."""
        widest = np.nan_to_num(self.trace.amounts("nodes")[self.rows[jobs]]).max(initial=0)
        return max(math.ceil(self.usual_peak(jobs) / gpus_per_node), int(widest))

    def peak_pool_sizes(self, spec: ClusterSpec) -> list[int]:
        """The GPUs of each pool that the log shows in use, in whole nodes."""
        eligibility, sizes = PoolEligibility.of(self.trace, spec), []
        for at, pool in enumerate(spec.pools):
            may_use = np.array([at in one.pools + one.overflow for one in eligibility.job_classes])
            nodes = self.peak_nodes(may_use[eligibility.of_row[self.rows]], pool.gpus_per_node)
            sizes.append(min(pool.gpus, nodes * pool.gpus_per_node))
        return sizes

    def in_service(self, spec: ClusterSpec, pools: Iterable[int]) -> Steps:
        """The GPUs of these pools that no outage or drain took, over the whole log."""
        sizes, ranges = spec.node_sizes(), spec.node_ranges()
        nodes = {node for pool in pools for node in ranges[pool]}
        spans = [(self.ready_s.min(), self.end_s.max(), sum(sizes[node] for node in nodes))]
        for outage in (*spec.outages, *spec.drains):
            lost_gpus = sum(sizes[node] for node in nodes.intersection(outage.nodes))
            spans.append((outage.start_s, outage.end_s, -lost_gpus))
        return Steps.summing(*np.array(spans, float).T)

    def idle_by_pools(
        self, spec: ClusterSpec, eligibility: PoolEligibility | None = None
    ) -> Iterator[tuple[Ints, Steps]]:
        """For each set of pools that some jobs may use: those jobs, and its idle GPUs over time."""
        eligibility = eligibility or PoolEligibility.of(self.trace, spec)
        pool_sets = list(dict.fromkeys(one.pools for one in eligibility.job_classes))
        set_of_class = np.array([pool_sets.index(one.pools) for one in eligibility.job_classes])
        set_of_job = set_of_class[eligibility.of_row[self.rows]]
        for at, pools in enumerate(pool_sets):
            jobs = np.flatnonzero(set_of_job == at)
            if pools and jobs.size:
                is_inside = np.array([bool(one) and set(one) <= set(pools) for one in pool_sets])
                yield jobs, self.in_service(spec, pools).less(self.held(is_inside[set_of_job]))


def with_holds(trace: Trace, holds: Holds, spec: ClusterSpec) -> Trace:
    """A copy of the trace whose `eligible_time` is when each job's hold ends."""
    if holds == "none":
        return replace(trace, eligible_time=None)
    if holds == "logged":
        return trace
    runs, eligible_s = LoggedRuns.of(trace), trace.ready_s().copy()
    limit_s = np.fmax(trace.amounts("time_limit")[runs.rows], runs.end_s - runs.start_s)
    for jobs, idle in runs.idle_by_pools(spec):
        # Drop the levels that last no time, and leave room without end after the log.
        lasts = np.r_[np.diff(idle.times_s) > 0, True]
        idle = Steps(idle.times_s[lasts], np.r_[idle.levels, np.inf][lasts])
        for job in jobs[runs.start_s[jobs] > runs.ready_s[jobs]].tolist():
            eligible_s[runs.rows[job]] = _last_missed_start_s(runs, job, limit_s[job], idle)
    return replace(trace, eligible_time=eligible_s)


def _last_missed_start_s(runs: LoggedRuns, job: int, limit_s: float, idle: Steps) -> float:
    """The last moment at which a job could have run for its whole time limit, and did not."""
    ready_s, start_s = runs.ready_s[job], runs.start_s[job]
    first, stop = np.searchsorted(idle.times_s, [ready_s, start_s + limit_s], "right")
    times_s = idle.times_s[first - 1 : stop]
    is_own_run = (start_s <= times_s) & (times_s < runs.end_s[job])
    too_few = np.flatnonzero((idle.levels[first - 1 : stop] < runs.gpus[job]) & ~is_own_run)
    # The job could have run in the stretches between those with too few idle GPUs.
    from_s: Floats = np.concatenate([[ready_s], np.append(times_s, np.inf)[too_few + 1]])
    latest_s = np.minimum(np.append(times_s[too_few], np.inf) - limit_s, start_s)
    return float(latest_s[latest_s > from_s].max(initial=ready_s))


def held_share(trace: Trace, rows: Ints) -> float | None:
    """The share of these rows' logged waits that passed in holds. None if the log has no waits."""
    wait_s = trace.amounts("logged_wait_s")[rows]
    if np.isnan(wait_s).all():
        return None
    held_s = np.minimum((trace.ready_s() - trace.submit_time)[rows], wait_s)
    return float(np.nansum(held_s) / (np.nansum(wait_s) or 1))
