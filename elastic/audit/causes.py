"""Why each job waited, moment by moment, by the log's own record of who held what."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np

from elastic.clusters.idle import idle_by_reach, in_service
from elastic.clusters.record import LoggedRuns
from elastic.clusters.seating import Seating
from elastic.clusters.spec import ClusterSpec, LimitIndex
from elastic.common.tables import Floats, Ints
from elastic.traces.steps import Steps

CAUSES = ("not_eligible", "limit", "outage", "idle_in_pool", "idle_elsewhere", "full", "unknown")
"""Where several hold at once, the first counts."""
_NOT_ELIGIBLE, _LIMIT, _OUTAGE, _IN_POOL, _ELSEWHERE, _FULL, _UNKNOWN = range(len(CAUSES))

_Share: TypeAlias = tuple[int, tuple[str, ...]]
"""A limit's place, and under `*` whose allowance it is."""


class Waits(NamedTuple):
    by_cause_s: Floats
    """For each cause, a column of the log's rows. They add up to each job's wait."""
    by_limit_s: Floats
    """In all, for each of the cluster's limits."""

    def for_gpus_s(self) -> Floats:
        """By row, the part that more GPUs within the job's reach could shorten."""
        wait_s: Floats = self.by_cause_s[_IN_POOL:_UNKNOWN].sum(axis=0)
        return wait_s


def explain_waits(
    record: LoggedRuns,
    spec: ClusterSpec,
    seating: Seating,
    rows: Ints,
    seen_sizes: Sequence[int] | None = None,
) -> Waits:
    """Of these rows. What came before an export's period is unknown, since it lacks other jobs.

    GPUs beyond the pools' `seen_sizes` count as the cluster's, and as no pool's own.
    """
    trace, seen = record.trace, spec.with_sizes(seen_sizes) if seen_sizes else spec
    window_s = -np.inf if trace.window_start_s is None else trace.window_start_s
    from_s = np.clip(window_s, record.ready_s, record.start_s)
    waits = np.isin(record.rows, rows) & (from_s < record.start_s)
    limits, causes_s = _Limits(record, spec, seating), np.zeros((len(CAUSES), len(trace)))
    everywhere = in_service(record, spec, range(len(spec.pools))).less(record.held())
    for jobs, idle in idle_by_reach(record, seen, seating):
        up = in_service(record, spec, seating.seats[seating.of_row[record.rows[jobs[0]]]].pools)
        for own in _alike(jobs[waits[jobs]], record.gpus):
            gpus = record.gpus[own[0]]
            times_s = everywhere.changes_during(from_s[own], record.start_s[own])
            idle_here, idle_at_all, working = (
                one.at(times_s[:-1]) for one in (idle, everywhere, up)
            )
            cause = np.select(
                [working < gpus, idle_here >= gpus, idle_at_all >= gpus],
                [_OUTAGE, _IN_POOL, _ELSEWHERE],
                _FULL,
            )
            # A clock for each cause, which runs only while that cause holds.
            clocks = {
                at: np.r_[0, np.cumsum((cause == at) * np.diff(times_s))]
                for at in range(_OUTAGE, _UNKNOWN)
            }
            for same, allowed in limits.allowed(own, from_s):
                spans_s = np.array([from_s[same], record.start_s[same]])
                for at, clock in clocks.items():
                    starts, ends = np.interp(spans_s, times_s, clock)
                    causes_s[at, record.rows[same]] = (
                        ends - starts
                        if allowed is None
                        else allowed._replace(
                            times_s=np.interp(allowed.times_s, times_s, clock)
                        ).time_within_s(starts, ends)
                    )
                if allowed is not None:
                    free_s = allowed.time_within_s(*spans_s)
                    causes_s[_LIMIT, record.rows[same]] = spans_s[1] - spans_s[0] - free_s
    wait_s = np.nan_to_num(trace.amounts("logged_wait_s")[rows])
    causes_s[_NOT_ELIGIBLE, rows] = np.minimum((trace.ready_s() - trace.submit_time)[rows], wait_s)
    causes_s[_UNKNOWN, rows] = wait_s - causes_s[:, rows].sum(axis=0)
    return Waits(np.maximum(causes_s.round(3), 0), limits.waited_s)


def _alike(jobs: Ints, keys: Floats | Ints) -> list[Ints]:
    jobs = jobs[np.argsort(keys[jobs], kind="stable")]
    return np.split(jobs, np.flatnonzero(np.diff(keys[jobs])) + 1) if len(jobs) else []


class _Limits:
    """How much of each limit was used, over time."""

    def __init__(self, record: LoggedRuns, spec: ClusterSpec, seating: Seating) -> None:
        self._record, self._limits = record, spec.limits
        self.waited_s = np.zeros(len(spec.limits))

        index = LimitIndex(spec.limits)
        shares_of = cache(lambda labels: tuple(index.shares_of(labels)))
        kinds: dict[tuple[_Share, ...], int] = {}
        of_seat = [kinds.setdefault(shares_of(seat.labels), len(kinds)) for seat in seating.seats]
        self._kinds, self._kind_of = list(kinds), np.array(of_seat)[seating.of_row[record.rows]]
        holders: dict[_Share, list[Ints]] = defaultdict(list)
        for jobs in _alike(np.arange(len(record)), self._kind_of):
            for share in self._kinds[self._kind_of[jobs[0]]]:
                holders[share].append(jobs)
        self._used: dict[_Share, list[tuple[Steps, float, int, bool]]] = defaultdict(list)
        for share, parts in holders.items():
            limit = spec.limits[share[0]]
            for most, counts_jobs in ((limit.max_gpus, False), (limit.max_jobs, True)):
                if most is not None:
                    held = record.held(np.concatenate(parts), counts_jobs=counts_jobs)
                    self._used[share].append((held, held.levels.max(), most, counts_jobs))

    def allowed(self, jobs: Ints, from_s: Floats) -> Iterator[tuple[Ints, Steps | None]]:
        """Jobs of one size, by their limits, with when those let them start: None is always."""
        gpus = self._record.gpus[jobs[0]]
        for same in _alike(jobs, self._kind_of):
            binding = [
                (share[0], held, room)
                for share in self._kinds[self._kind_of[same[0]]]
                for held, peak, most, counts_jobs in self._used[share]
                if peak > (room := most - (1 if counts_jobs else gpus))
            ]
            if not binding:
                yield same, None
                continue
            spans_s = from_s[same], self._record.start_s[same]
            changes_s = [held.changes_during(*spans_s) for _, held, _ in binding]
            times_s = np.unique(np.concatenate([*changes_s, *spans_s]))
            is_free = np.ones(len(times_s) - 1, bool)
            for at, held, room in binding:
                is_first = is_free & (held.at(times_s[:-1]) > room)
                self.waited_s[at] += (
                    Steps(times_s, is_first.astype(float)).time_within_s(*spans_s).sum()
                )
                is_free &= ~is_first
            yield same, Steps(times_s, is_free.astype(float))
