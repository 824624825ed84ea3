"""Why each job waited, moment by moment, by the log's own record of who held what."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np

from elastic.audit.findings import LimitWait
from elastic.clusters.eligibility import PoolEligibility
from elastic.clusters.history import LoggedRuns
from elastic.clusters.limits import LimitIndex
from elastic.clusters.spec import ClusterSpec
from elastic.common.tables import Floats, Ints
from elastic.traces.steps import Steps

CAUSES = ("not_eligible", "limit", "outage", "idle_in_pool", "idle_elsewhere", "full", "unknown")
"""Each moment of a wait is blamed on the first of these that applied."""
_NOT_ELIGIBLE, _LIMIT, _OUTAGE, _IN_POOL, _ELSEWHERE, _FULL, _UNKNOWN = range(len(CAUSES))

_Allowance: TypeAlias = tuple[int, tuple[str, ...]]
"""The index of a limit and, where it gives each name its own allowance, whose this is."""


class Waits(NamedTuple):
    """A log's waits, split by their causes."""

    by_cause_s: Floats
    """A row for each of `CAUSES`, and for each job of the log a column that adds up to its wait."""
    by_limit_s: Floats
    """The waiting that passed at each of the cluster's limits, in all."""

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
        wait_s: Floats = self.by_cause_s[_IN_POOL:_UNKNOWN].sum(axis=0)
        return wait_s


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
    from_s = np.clip(window_s, runs.ready_s, runs.start_s)
    has_wait = np.isin(runs.rows, rows) & (from_s < runs.start_s)
    limits, by_cause_s = _LimitUsage(runs, spec, eligibility), np.zeros((len(CAUSES), len(trace)))
    idle_anywhere = runs.in_service(spec, range(len(spec.pools))).less(runs.held())

    for jobs, idle in runs.idle_by_pools(seen_spec, eligibility):
        pools = eligibility.job_classes[eligibility.of_row[runs.rows[jobs[0]]]].pools
        in_service = runs.in_service(spec, pools)
        for same_size in _split_by(jobs[has_wait[jobs]], runs.gpus):
            gpus = runs.gpus[same_size[0]]
            times_s = idle_anywhere.changes_during(from_s[same_size], runs.start_s[same_size])
            clocks_s = _cause_clocks_s(times_s, gpus, in_service, idle, idle_anywhere)
            for alike in _split_by(same_size, limits.kind_of_job):
                waits_s = np.array([from_s[alike], runs.start_s[alike]])
                allowed = limits.when_allowed(alike, waits_s)
                split_s = _split_waits_s(waits_s, allowed, times_s, clocks_s)
                by_cause_s[_LIMIT:_UNKNOWN, runs.rows[alike]] = split_s

    wait_s = np.nan_to_num(trace.amounts("logged_wait_s")[rows])
    hold_s = (trace.ready_s() - trace.submit_time)[rows]
    by_cause_s[_NOT_ELIGIBLE, rows] = np.minimum(hold_s, wait_s)
    by_cause_s[_UNKNOWN, rows] = wait_s - by_cause_s[:, rows].sum(axis=0)
    return Waits(np.maximum(by_cause_s.round(3), 0), limits.waited_s)


def _split_by(jobs: Ints, keys: Floats | Ints) -> list[Ints]:
    """These jobs, split into those that have the same key."""
    jobs = jobs[np.argsort(keys[jobs], kind="stable")]
    return np.split(jobs, np.flatnonzero(np.diff(keys[jobs])) + 1) if len(jobs) else []


def _cause_clocks_s(
    times_s: Floats, gpus: float, in_service: Steps, idle_in_pool: Steps, idle_anywhere: Steps
) -> list[Floats]:
    """For each cause from `outage` to `full`, a clock that runs only while that cause applies.

    The causes are those for a job of so many GPUs, and each clock is read at all of `times_s`.
    """
    starts_s = times_s[:-1]
    causes = np.full(len(starts_s), _FULL)
    causes[idle_anywhere.at(starts_s) >= gpus] = _ELSEWHERE
    causes[idle_in_pool.at(starts_s) >= gpus] = _IN_POOL
    causes[in_service.at(starts_s) < gpus] = _OUTAGE
    steps_s = np.diff(times_s)
    return [np.r_[0, np.cumsum((causes == one) * steps_s)] for one in range(_OUTAGE, _UNKNOWN)]


def _split_waits_s(
    waits_s: Floats, allowed: Steps, times_s: Floats, clocks_s: list[Floats]
) -> list[Floats]:
    """For each cause from `limit` to `full`, its part of each wait.

    `waits_s` has a row of starts and a row of ends. A cause's part is how far its clock ran while
    the limits `allowed` the job to start.
    """
    parts_s = [waits_s[1] - waits_s[0] - allowed.time_within_s(*waits_s)]
    for clock_s in clocks_s:
        allowed_on_clock = Steps(np.interp(allowed.times_s, times_s, clock_s), allowed.levels)
        parts_s.append(allowed_on_clock.time_within_s(*np.interp(waits_s, times_s, clock_s)))
    return parts_s


class _LimitUsage:
    """How much of each limit was used over time, and so when the limits let a job start."""

    def __init__(self, runs: LoggedRuns, spec: ClusterSpec, eligibility: PoolEligibility) -> None:
        self._runs = runs
        self.waited_s = np.zeros(len(spec.limits))
        """The waiting at each limit, which `when_allowed` adds to."""

        # Jobs are of one kind if they draw on the same allowances.
        allowances_of = cache(LimitIndex(spec.limits).shares_of)
        kinds: dict[tuple[_Allowance, ...], int] = {}
        of_class = [tuple(allowances_of(one.labels)) for one in eligibility.job_classes]
        kind_of_class = np.array([kinds.setdefault(own, len(kinds)) for own in of_class])
        self._kinds, self.kind_of_job = list(kinds), kind_of_class[eligibility.of_row[runs.rows]]

        users: dict[_Allowance, list[Ints]] = defaultdict(list)
        for jobs in _split_by(np.arange(len(runs)), self.kind_of_job):
            for allowance in self._kinds[self.kind_of_job[jobs[0]]]:
                users[allowance].append(jobs)
        self._bounds: dict[_Allowance, list[tuple[int, bool, Steps, float]]] = defaultdict(list)
        """For each bound on an allowance: it, whether it counts jobs, its use, and the peak use."""
        for allowance, parts in users.items():
            limit = spec.limits[allowance[0]]
            for bound, counts_jobs in ((limit.max_gpus, False), (limit.max_jobs, True)):
                if bound is not None:
                    used = runs.held(np.concatenate(parts), counts_jobs=counts_jobs)
                    self._bounds[allowance].append((bound, counts_jobs, used, used.levels.max()))

    def when_allowed(self, jobs: Ints, waits_s: Floats) -> Steps:
        """A level of 1 while the limits would let these jobs, of one kind and size, start.

        The rest of their waits is added to `waited_s`, under the first limit that was in the way.
        """
        binding = []
        for allowance in self._kinds[self.kind_of_job[jobs[0]]]:
            for bound, counts_jobs, used, peak in self._bounds[allowance]:
                room = bound - (1 if counts_jobs else self._runs.gpus[jobs[0]])
                if peak > room:
                    binding.append((allowance[0], used, room))
        changes_s = [used.changes_during(*waits_s) for _, used, _ in binding]
        times_s = np.unique(np.concatenate([*changes_s, *waits_s]))
        is_allowed = np.ones(len(times_s) - 1, bool)
        for at, used, room in binding:
            blocks = is_allowed & (used.at(times_s[:-1]) > room)
            self.waited_s[at] += Steps(times_s, blocks.astype(float)).time_within_s(*waits_s).sum()
            is_allowed &= ~blocks
        return Steps(times_s, is_allowed.astype(float))
