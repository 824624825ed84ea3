"""Why each job waited, moment by moment, by the log's own record of who held what."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from elastic.audit.findings import LimitWait
from elastic.audit.jobs_ahead import JobsAhead
from elastic.audit.limit_usage import LimitUsage, split_by
from elastic.audit.node_room import LOOKAHEADS_S, NodeRoom, Obstacle, Shape
from elastic.audit.seats import seats_of
from elastic.clusters.eligibility import PoolEligibility
from elastic.clusters.history import LoggedRuns
from elastic.clusters.log_rows import is_requeued_by
from elastic.clusters.spec import ClusterSpec, Resources
from elastic.common.tables import Bools, Floats, Ints
from elastic.sites.slurm import states
from elastic.traces.steps import Steps

CAUSES = (
    *("preempted", "not_eligible", "limit", "outage", "reserved", "stranded", "fragmented"),
    *("kept_for_larger", "idle_in_pool", "idle_elsewhere", "full", "unknown"),
)
"""Each moment of a wait is blamed on the first of these that applied."""
_PREEMPTED, _NOT_ELIGIBLE, _LIMIT, _OUTAGE, _RESERVED, _STRANDED, _FRAGMENTED = range(7)
_KEPT, _IN_POOL, _ELSEWHERE, _FULL, _UNKNOWN = range(7, len(CAUSES))
_CAUSE_OF = {
    Obstacle.RESERVED: _RESERVED,
    Obstacle.STRANDED: _STRANDED,
    Obstacle.FRAGMENTED: _FRAGMENTED,
}
_MOST_NEEDS = 300  # the jobs with rarer needs are judged by their GPUs alone


class Waits(NamedTuple):
    """A log's waits, split by their causes."""

    by_cause_s: Floats
    """A row for each of `CAUSES`, and for each job of the log a column that adds up to its wait."""
    by_limit_s: Floats
    """The waiting that passed at each of the cluster's limits, in all."""
    room: NodeRoom | None
    """What was free on each node, if nodes matter on this cluster."""

    def shares(self) -> dict[str, float] | None:
        """Each cause's share of all the waiting. None if no job waited."""
        totals_s = self.by_cause_s.sum(axis=1)
        if not totals_s.any():
            return None
        return dict(zip(CAUSES, (totals_s / totals_s.sum()).tolist(), strict=True))

    def at_limits(self, spec: ClusterSpec) -> list[LimitWait]:
        """Each limit that any job waited at, with the one that caused the most waiting first."""
        shares = (self.by_limit_s / (self.by_cause_s.sum() or 1)).tolist()
        binding = [one for one in map(LimitWait, spec.limits, shares) if one.share > 0]
        return sorted(binding, key=lambda one: -one.share)

    def for_gpus_s(self) -> Floats:
        """The part of each job's wait that more GPUs in its pools could shorten."""
        wait_s: Floats = self.by_cause_s[_RESERVED:_UNKNOWN].sum(axis=0)
        return wait_s


class _Clocks(NamedTuple):
    """Clocks that each run only while one cause applies to some jobs, and the limits allow them."""

    times_s: Floats
    readings_s: dict[int, Floats]
    """By cause, its clock at each of `times_s`, as if there were no limits."""
    allowed: Steps

    def within_s(self, cause: int, spans_s: Floats) -> Floats:
        """How far a cause's clock ran in each span, given as a row of starts and one of ends."""
        times_s, clock_s = self.times_s, self.readings_s[cause]
        allowed = Steps(np.interp(self.allowed.times_s, times_s, clock_s), self.allowed.levels)
        return allowed.time_within_s(*np.interp(spans_s, times_s, clock_s))


def explain_waits(
    runs: LoggedRuns,
    spec: ClusterSpec,
    eligibility: PoolEligibility,
    rows: Ints,
    seen_sizes: Sequence[int] | None,
) -> Waits:
    """Split the waits of these rows of the log by their causes.

    What came before an export's period is unknown, since the log lacks the other jobs of that time.
    GPUs beyond the pools' `seen_sizes` count as the cluster's, and as no pool's own.
    """
    trace, seen_spec = runs.trace, spec.with_sizes(seen_sizes) if seen_sizes else spec
    window_s = -np.inf if trace.window_start_s is None else trace.window_start_s
    spans_s = np.array([np.clip(window_s, runs.ready_s, runs.start_s), runs.start_s])
    is_rerun = _follows_preemption(runs, spec)
    has_wait = np.isin(runs.rows, rows) & (spans_s[0] < spans_s[1]) & ~is_rerun[runs.rows]
    seats = seats_of(runs, seen_spec, eligibility)
    limits, room = LimitUsage(runs, spec, eligibility), seats and NodeRoom(seats)
    idle_anywhere = runs.in_service(spec, range(len(spec.pools))).less(runs.held())

    by_cause_s, unexplained = np.zeros((len(CAUSES), len(trace))), []
    for jobs, idle in runs.idle_by_pools(seen_spec, eligibility):
        pools = eligibility.job_classes[eligibility.of_row[runs.rows[jobs[0]]]].pools
        levels = runs.in_service(spec, pools), idle, idle_anywhere
        for shape, same_shape in _by_shape(runs, eligibility, jobs[has_wait[jobs]], room):
            obstacles = room.obstacles(shape) if room else None
            times_s, readings_s = _cause_clocks_s(spans_s[:, same_shape], shape, levels, obstacles)
            for alike in split_by(same_shape, limits.kind_of_job):
                own_s, own_rows = spans_s[:, alike], runs.rows[alike]
                clocks = _Clocks(times_s, readings_s, limits.when_allowed(alike, own_s))
                allowed_s = clocks.allowed.time_within_s(*own_s)
                by_cause_s[_LIMIT, own_rows] = own_s[1] - own_s[0] - allowed_s
                for cause in readings_s:
                    by_cause_s[cause, own_rows] = clocks.within_s(cause, own_s)
                if (beside_idle := alike[by_cause_s[_IN_POOL, own_rows] > 0]).size:
                    unexplained.append((beside_idle, clocks))

    for_room_s = by_cause_s[[_STRANDED, _FRAGMENTED, _ELSEWHERE, _FULL]].sum(axis=0)[runs.rows]
    ahead = JobsAhead(runs, spec, eligibility, 2 * for_room_s > spans_s[1] - spans_s[0])
    for jobs, clocks in unexplained:
        for waiting, behind_s in ahead.spans_behind(jobs, spans_s[:, jobs]):
            np.add.at(by_cause_s[_KEPT], runs.rows[waiting], clocks.within_s(_IN_POOL, behind_s))
    by_cause_s[_IN_POOL] -= by_cause_s[_KEPT]

    wait_s = np.nan_to_num(trace.amounts("logged_wait_s")[rows])
    hold_s = (trace.ready_s() - trace.submit_time)[rows]
    by_cause_s[_PREEMPTED, rows] = np.where(is_rerun[rows], wait_s, 0)
    by_cause_s[_NOT_ELIGIBLE, rows] = np.where(is_rerun[rows], 0, np.minimum(hold_s, wait_s))
    by_cause_s[_UNKNOWN, rows] = wait_s - by_cause_s[:, rows].sum(axis=0)
    return Waits(np.maximum(by_cause_s.round(3), 0), limits.waited_s, room)


def _follows_preemption(runs: LoggedRuns, spec: ClusterSpec) -> Bools:
    """Whether each row of the log is a later run of a job that was preempted and requeued."""
    trace = runs.trace
    if trace.first_run is None:
        return np.zeros(len(trace), bool)
    was_preempted = trace.in_state(states.PREEMPTED)
    was_preempted |= trace.in_state(states.REQUEUED) & is_requeued_by(spec, trace)
    is_rerun: Bools = was_preempted[trace.first_run] & (trace.first_run != np.arange(len(trace)))
    return is_rerun


def _by_shape(
    runs: LoggedRuns, eligibility: PoolEligibility, jobs: Ints, room: NodeRoom | None
) -> Iterator[tuple[Shape, Ints]]:
    """These jobs, split into those that would fit in the same places."""
    rows = runs.rows[jobs]
    classes = [eligibility.job_classes[at] for at in eligibility.of_row[rows].tolist()]
    lookaheads_s, waited_s = np.zeros(len(jobs)), Counter[Resources]()
    if room and room.seats.spec.periods:
        limits_s = np.nan_to_num(runs.trace.amounts("time_limit")[rows])
        lookaheads_s = LOOKAHEADS_S[np.searchsorted(LOOKAHEADS_S, limits_s, "right") - 1]
    for job, wait_s in zip(classes, (runs.start_s - runs.ready_s)[jobs].tolist(), strict=True):
        waited_s[job.needs] += wait_s
    common = dict(waited_s.most_common(_MOST_NEEDS if room else 0))

    by_shape = defaultdict(list)
    for at, job, lookahead_s in zip(jobs.tolist(), classes, lookaheads_s.tolist(), strict=True):
        needs = job.needs if job.needs in common else Resources(job.needs.gpus)
        by_shape[job.pools, needs, job.nodes, job.reservation, lookahead_s].append(at)
    return ((Shape(*shape), np.array(own)) for shape, own in by_shape.items())


def _cause_clocks_s(
    spans_s: Floats, shape: Shape, levels: tuple[Steps, Steps, Steps], obstacles: Steps | None
) -> tuple[Floats, dict[int, Floats]]:
    """Times that cover these waits, and at each the clock of every cause that applied.

    `levels` are the GPUs in service in the jobs' pools, those idle there, and those idle anywhere.
    """
    (in_service, idle_in_pool, idle_anywhere), gpus = levels, shape.needs.gpus
    times_s = idle_anywhere.changes_during(*spans_s)
    if obstacles:
        inner_s = obstacles.times_s[
            (obstacles.times_s > times_s[0]) & (obstacles.times_s < times_s[-1])
        ]
        times_s = np.union1d(times_s, inner_s)
    starts_s = times_s[:-1]
    causes, is_idle = np.full(len(starts_s), _FULL), idle_in_pool.at(starts_s) >= gpus
    causes[idle_anywhere.at(starts_s) >= gpus] = _ELSEWHERE
    causes[is_idle] = _IN_POOL
    if obstacles:
        found = obstacles.at(starts_s)
        for obstacle, cause in _CAUSE_OF.items():
            causes[is_idle & (found == obstacle)] = cause
    causes[in_service.at(starts_s) < gpus] = _OUTAGE
    steps_s, present = np.diff(times_s), np.flatnonzero(np.bincount(causes)).tolist()
    return times_s, {one: np.r_[0, np.cumsum((causes == one) * steps_s)] for one in present}
