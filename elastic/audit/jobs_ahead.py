"""When a job waited behind a larger one, for which the scheduler kept the idle GPUs."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from elastic.clusters.eligibility import PoolEligibility
from elastic.clusters.history import LoggedRuns
from elastic.clusters.spec import ClusterSpec
from elastic.common.tables import Bools, Floats, Ints

_SAME_PASS_S = 60.0  # jobs that start so close together may be in either order
_MOST_PAIRS = 1_000_000  # of a job and one ahead of it, that are in memory at once


class JobsAhead:
    """Finds, for a waiting job, the larger one that waited for room and then started first.

    Args:
        runs: The log's runs.
        spec: Their cluster.
        eligibility: The pools that each may use.
        lacked_room: Whether each run mostly waited for want of room, and so had GPUs kept for it.
    """

    def __init__(
        self, runs: LoggedRuns, spec: ClusterSpec, eligibility: PoolEligibility, lacked_room: Bools
    ) -> None:
        self._runs, self._lacked_room = runs, lacked_room
        self._classes, self._class_of_job = eligibility.job_classes, eligibility.of_row[runs.rows]
        limit_s = runs.trace.amounts("time_limit")[runs.rows]
        backfills = spec.slurm.get("backfill", True)
        self._limit_s = np.where(np.isnan(limit_s) | (not backfills), np.inf, limit_s)
        self._next_to_start = cache(self._find_next_to_start)

    def spans_behind(self, jobs: Ints, waits_s: Floats) -> Iterator[tuple[Ints, Floats]]:
        """The parts of these like jobs' waits in which starting would have delayed a larger job.

        Each batch has the job of each part, and a row of the parts' starts and one of their ends.
        """
        runs, gpus = self._runs, int(self._runs.gpus[jobs[0]])
        pools = self._classes[self._class_of_job[jobs[0]]].pools
        from_s, until_s, leaders = self._next_to_start(pools, 1 << gpus.bit_length() - 1)
        firsts = np.searchsorted(until_s, waits_s[0], "right")
        counts = np.maximum(np.searchsorted(from_s, waits_s[1]) - firsts, 0)
        for batch in np.array_split(np.arange(len(jobs)), 1 + counts.sum() // _MOST_PAIRS):
            own = counts[batch]
            places = np.repeat(batch, own)
            spans = np.arange(own.sum()) + np.repeat(firsts[batch] - np.cumsum(own) + own, own)
            waiting, leader = jobs[places], leaders[spans]
            # A job that would end before the larger one's start could have been backfilled.
            too_late_s = runs.start_s[leader] - self._limit_s[waiting]
            start_s = np.max([from_s[spans], waits_s[0, places], too_late_s], axis=0)
            end_s = np.minimum(until_s[spans], waits_s[1, places])
            is_behind = (runs.gpus[leader] > gpus) & (start_s < end_s)
            is_behind &= runs.start_s[leader] <= runs.start_s[waiting] + _SAME_PASS_S
            yield waiting[is_behind], np.array([start_s, end_s])[:, is_behind]

    def _find_next_to_start(self, pools: tuple[int, ...], gpus: int) -> tuple[Floats, Floats, Ints]:
        """Spans of time, each with the waiting job of over so many GPUs that starts next."""
        runs = self._runs
        shares_pools = np.array([not set(pools).isdisjoint(one.pools) for one in self._classes])
        is_rival = self._lacked_room & (runs.gpus > gpus) & shares_pools[self._class_of_job]
        jobs = np.flatnonzero(is_rival)[np.argsort(runs.start_s[is_rival], kind="stable")]
        spans, unclaimed, last_s = [], [], -np.inf
        for job, ready_s, start_s in zip(
            jobs.tolist(), runs.ready_s[jobs].tolist(), runs.start_s[jobs].tolist(), strict=True
        ):
            unclaimed.append((last_s, start_s))
            last_s = start_s
            while unclaimed and unclaimed[-1][1] > ready_s:
                first_s, end_s = unclaimed.pop()
                spans.append((max(first_s, ready_s), end_s, job))
                if first_s < ready_s:
                    unclaimed.append((first_s, ready_s))
        from_s, until_s, leaders = np.reshape(sorted(spans), (-1, 3)).T
        return from_s, until_s, leaders.astype(np.int64)
