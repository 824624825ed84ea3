"""The jobs that a replay submits. Each is made as it arrives, so memory follows the active ones."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from typing import Final

import numpy as np

from elastic.common.tables import Floats, nan_as_none
from elastic.sched.constraints import UNCONSTRAINED, JobConstraints, PoolSpeed
from elastic.sched.job import Job
from elastic.sched.sim.kinds import JobKind
from elastic.sched.sim.pace import Pace
from elastic.sched.sim.workload import Arrivals
from elastic.sites.slurm.sacct import gang_of

_REPORT_EVERY_JOBS: Final = 2000


def submissions(
    arrivals: Arrivals,
    on_progress: Callable[[int, int], None] | None,
    *,
    pausable: bool,
    keeps_nodes: bool,
) -> Iterator[tuple[float, float, Job | None]]:
    """When each is submitted, and when it becomes eligible."""
    trace, rows = arrivals.trace, arrivals.rows
    scalings = [kind.beliefs[0] for kind in arrivals.kinds]
    job_ids, users = trace.job_id, trace.user
    columns = zip(
        rows.tolist(),
        trace.submit_time[rows].tolist(),
        _in_pieces(trace.ready_s()[rows]),
        nan_as_none(trace.deadline[rows]),
        _in_pieces(arrivals.restart_delay_s()),
        arrivals.kind_of_job.tolist(),
        _bookings(arrivals, pausable, keeps_nodes),
        strict=False,
    )
    for key, (row, submit_s, ready_s, deadline_s, delay_s, kind, constraints) in enumerate(columns):
        if on_progress and not key % _REPORT_EVERY_JOBS:
            on_progress(key, len(rows))
        job = Job(
            key,
            job_ids[row],
            users[row],
            submit_s,
            deadline_s,
            scalings[kind],
            delay_s,
            constraints,
        )
        yield submit_s, ready_s, job
    yield math.inf, math.inf, None


def _in_pieces(values: Floats) -> Iterator[float]:
    for at in range(0, len(values), _REPORT_EVERY_JOBS):
        yield from values[at : at + _REPORT_EVERY_JOBS].tolist()


def _bookings(arrivals: Arrivals, pausable: bool, keeps_nodes: bool) -> Iterable[JobConstraints]:
    trace, rows, seating = arrivals.trace, arrivals.rows, arrivals.seating
    if seating is None:
        return repeat(UNCONSTRAINED)
    offers = list(map(_offers, arrivals.kinds))
    ratios = np.array([kind.time_ratio for kind in arrivals.kinds])[arrivals.kind_of_job]
    longest_s = (
        arrivals.length_s * np.array(list(map(_overrun, arrivals.kinds)))[arrivals.kind_of_job]
    )
    # A job may overrun its limit by the time that it takes to kill.
    limits_s = np.maximum(trace.amounts("time_limit")[rows] * ratios, longest_s)
    is_rigid = np.zeros(len(rows), bool) if arrivals.is_rigid is None else arrivals.is_rigid[rows]
    has_gangs = "+" in "".join(trace.job_id)
    known: dict[tuple[int, int, float | None, bool], JobConstraints] = {}

    def constraints(
        row: int, at: int, kind: int, limit_s: float | None, is_fixed: bool
    ) -> JobConstraints:
        key = at, kind if offers[kind] else 0, limit_s, is_fixed
        if (found := known.get(key)) is None:
            seat, is_pausable = seating.seats[at], pausable or not is_fixed
            is_bound = keeps_nodes and seat.nodes > 0 and not is_pausable
            share = seat.needs.per_node(seat.nodes) if is_bound else None
            found = known[key] = JobConstraints(
                seat.labels, offers[kind], seat.nodes, limit_s, not is_fixed, is_pausable, share
            )
        gang = gang_of(trace.job_id[row]) if has_gangs else ""
        return found._replace(gang=gang) if gang else found

    places = rows.tolist(), seating.of_row[rows].tolist(), arrivals.kind_of_job.tolist()
    return map(constraints, *places, nan_as_none(limits_s), is_rigid.tolist())


def _offers(kind: JobKind) -> dict[int, PoolSpeed] | None:
    if kind.by_pool is None:
        return None
    return {
        pool: PoolSpeed(own.beliefs[0], _told_ratio(own, kind), own.is_overflow)
        for pool, own in kind.by_pool.items()
    }


def _told_ratio(own: JobKind, first: JobKind) -> float:
    """Its run time in one pool over that in its first, as far as policies may know it."""
    if own is not first and isinstance(own.pace, Pace) and own.pace.has_table:
        return (
            first.beliefs[0].model.requested_throughput / own.beliefs[0].model.requested_throughput
        )
    return own.time_ratio / first.time_ratio


def _overrun(first: JobKind) -> float:
    """The most by which its run time in any pool is longer than policies are told."""
    pools = (first.by_pool or {0: first}).values()
    return max(own.time_ratio / first.time_ratio / _told_ratio(own, first) for own in pools)
