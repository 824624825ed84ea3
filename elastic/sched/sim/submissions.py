"""Submitting a replay's jobs at their times, and holding those that may not run yet."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from heapq import heappop, heappush
from typing import Final

import numpy as np

from elastic.clusters.spec import ClusterSpec
from elastic.clusters.tiers import tiers_of
from elastic.common.tables import Floats, nan_as_none
from elastic.sched.constraints import UNCONSTRAINED, JobConstraints, PoolSpeed
from elastic.sched.job import Job
from elastic.sched.sim.config import ReplayConfig
from elastic.sched.sim.truth import TrueThroughput
from elastic.sched.sim.workload import Arrivals, JobKind
from elastic.sched.state import ClusterState
from elastic.sites.slurm.sacct import het_job_id

_PROGRESS_EVERY_JOBS: Final = 2000


class Submissions:
    """The jobs that are still to come, and those that are held until a time or for other jobs."""

    def __init__(
        self,
        arrivals: Arrivals,
        state: ClusterState,
        config: ReplayConfig,
        on_progress: Callable[[int, int], None] | None,
    ) -> None:
        self._state = state
        self._jobs = _make_jobs(arrivals, state.spec, config, on_progress)
        self.next_submit_s, self._next_ready_s, self._next_job = next(self._jobs)
        self._holds: list[tuple[float, int, Job]] = []
        """A heap of when each held job becomes eligible, its key, and the job."""
        self._dependencies = _Dependencies(arrivals) if arrivals.trace.prerequisites else None

    def next_eligible_s(self) -> float:
        """When the next held job becomes eligible. Infinity if no such time is known."""
        return self._holds[0][0] if self._holds else math.inf

    def submit_due(self, now_s: float, until_s: float) -> float:
        """Lift the holds and submit the jobs that are due by `until_s`, which is about `now_s`.

        Returns the time of the round: `now_s`, or the last submission if that is a little later.
        """
        while self._holds and self._holds[0][0] <= until_s:
            self._state.make_eligible(heappop(self._holds)[2])
        while self.next_submit_s <= until_s and self._next_job is not None:
            job, eligible_s = self._next_job, self._next_ready_s
            now_s = max(now_s, self.next_submit_s)
            if self._dependencies is not None and self._dependencies.hold(job, eligible_s):
                self._state.submit(job, is_eligible=False)
            elif eligible_s > until_s:
                self._state.submit(job, is_eligible=False)
                heappush(self._holds, (eligible_s, job.key, job))
            else:
                self._state.submit(job)
            self.next_submit_s, self._next_ready_s, self._next_job = next(self._jobs)
        return now_s

    def release_dependents(self, finished: Job, finish_s: float) -> None:
        """Let the jobs that were waiting only for this one become eligible."""
        if self._dependencies is not None:
            for eligible_s, job in self._dependencies.release(finished):
                heappush(self._holds, (max(eligible_s, finish_s), job.key, job))


class _Dependencies:
    """Holds jobs until the jobs of some other rows of the trace have finished.

    Many jobs may wait for one set of rows, so each set is counted down only once.
    """

    def __init__(self, arrivals: Arrivals) -> None:
        self._rows: list[int] = arrivals.rows.tolist()
        self._awaited_by_row = arrivals.trace.prerequisites or []
        self._unfinished = {rows: len(rows) for sets in self._awaited_by_row for rows in sets}
        self._sets_with_row: dict[int, list[frozenset[int]]] = defaultdict(list)
        for rows in self._unfinished:
            for row in rows:
                self._sets_with_row[row].append(rows)
        self._held: dict[frozenset[int], list[tuple[float, Job]]] = defaultdict(list)

    def hold(self, job: Job, eligible_s: float) -> bool:
        """Keep a job if it must wait for another, and return whether it must."""
        for rows in self._awaited_by_row[self._rows[job.key]]:
            if self._unfinished[rows]:
                self._held[rows].append((eligible_s, job))
                return True
        return False

    def release(self, finished: Job) -> list[tuple[float, Job]]:
        """The jobs that now wait for no other, each with its own time of becoming eligible."""
        waited: list[tuple[float, Job]] = []
        for rows in self._sets_with_row.pop(self._rows[finished.key], []):
            self._unfinished[rows] -= 1
            if not self._unfinished[rows]:
                waited += self._held.pop(rows, [])
        return [(eligible_s, job) for eligible_s, job in waited if not self.hold(job, eligible_s)]


def _make_jobs(
    arrivals: Arrivals,
    spec: ClusterSpec,
    config: ReplayConfig,
    on_progress: Callable[[int, int], None] | None,
) -> Iterator[tuple[float, float, Job | None]]:
    """Each job, after its times of submission and of becoming eligible; and at last None.

    A job is made only as it arrives, so that memory follows the active ones.
    """
    trace, rows = arrivals.trace, arrivals.rows
    scalings = [kind.scalings[0] for kind in arrivals.kinds]
    job_ids, users = trace.job_id, trace.user
    # An array's `data` gives plain numbers one at a time, where a list would hold them all.
    columns = zip(
        rows.data,
        trace.submit_time[rows].data,
        _ready_s(arrivals, spec).data,
        nan_as_none(trace.deadline[rows]),
        arrivals.restart_delay_s().data,
        arrivals.kind_of_job.data,
        _constraints_of_jobs(arrivals, spec, config),
        strict=True,
    )
    for key, (row, submit_s, eligible_s, deadline_s, delay_s, kind, rules) in enumerate(columns):
        if on_progress and key % _PROGRESS_EVERY_JOBS == 0:
            on_progress(key, len(rows))
        scaling = scalings[kind]
        job = Job(key, job_ids[row], users[row], submit_s, deadline_s, scaling, delay_s, rules)
        yield submit_s, eligible_s, job
    yield math.inf, math.inf, None


def _ready_s(arrivals: Arrivals, spec: ClusterSpec) -> Floats:
    """When each job may first run. One that names a reservation is held until that begins."""
    ready_s: Floats = arrivals.trace.ready_s()[arrivals.rows]
    if spec.reservations and (eligibility := arrivals.eligibility):
        names = np.array([one.reservation for one in eligibility.job_classes])[
            eligibility.of_row[arrivals.rows]
        ]
        asked_s = ready_s.copy()
        for one in sorted(spec.reservations, key=lambda one: -one.start_s):
            waits = (names == one.name.casefold()) & (asked_s < one.end_s)
            ready_s[waits] = np.maximum(asked_s[waits], one.start_s)
    return ready_s


def _constraints_of_jobs(
    arrivals: Arrivals, spec: ClusterSpec, config: ReplayConfig
) -> list[JobConstraints]:
    """Each job's constraints, in order of arrival. Like jobs share one instance."""
    trace, rows, eligibility = arrivals.trace, arrivals.rows, arrivals.eligibility
    if eligibility is None:
        return [UNCONSTRAINED] * len(rows)
    speeds = [_pool_speeds(kind) for kind in arrivals.kinds]
    ratios = arrivals.per_job([kind.time_ratio for kind in arrivals.kinds])
    longest_s = arrivals.length_s * arrivals.per_job([_overrun(kind) for kind in arrivals.kinds])
    # A logged job may outlast its limit by the time that it takes to kill. A replayed one may not.
    limits_s = nan_as_none(np.maximum(trace.amounts("time_limit")[rows] * ratios, longest_s))
    job_classes, kinds = eligibility.of_row[rows].tolist(), arrivals.kind_of_job.tolist()
    is_elastic = arrivals.is_elastic()
    can_pause = is_elastic | config.pausable
    if trace.has_checkpoints is not None:
        can_pause |= trace.has_checkpoints[rows]

    tiers, card_shares = (
        tiers_of([(one.labels, one.reservation) for one in eligibility.job_classes], spec),
        arrivals.card_shares(spec).tolist(),
    )
    shared: dict[tuple[int, int, float | None, bool, bool, float], JobConstraints] = {}
    constraints = []
    for index, kind, limit_s, resizes, pauses, card_share in zip(
        job_classes,
        kinds,
        limits_s,
        is_elastic.tolist(),
        can_pause.tolist(),
        card_shares,
        strict=True,
    ):
        key = index, kind if speeds[kind] else 0, limit_s, resizes, pauses, card_share
        if (found := shared.get(key)) is None:
            job_class = eligibility.job_classes[index]
            is_pausable = pauses and card_share == 1
            millicpus, memory_mb = job_class.needs.per_gpu(job_class.nodes)
            keeps_nodes = config.cluster is not None and job_class.nodes > 0 and not is_pausable
            share = job_class.needs.per_node(job_class.nodes) if keeps_nodes else None
            found = shared[key] = JobConstraints(
                job_class.labels,
                speeds[kind],
                job_class.nodes,
                limit_s,
                resizes,
                is_pausable,
                share,
                "",
                millicpus,
                memory_mb,
                card_share,
                job_class.reservation,
                tiers[index],
            )
        constraints.append(found)
    if "+" in "".join(trace.job_id):  # a quick test for Slurm's heterogeneous jobs
        for place, row in enumerate(rows.tolist()):
            if gang := het_job_id(trace.job_id[row]):
                constraints[place] = constraints[place]._replace(gang=gang)
    return constraints


def _pool_speeds(first: JobKind) -> dict[int, PoolSpeed] | None:
    """What policies are told of a kind's speed in each pool. None in a cluster of one pool."""
    if first.by_pool is None:
        return None
    return {
        pool: PoolSpeed(kind.scalings[0], _believed_ratio(kind, first), kind.is_overflow)
        for pool, kind in first.by_pool.items()
    }


def _believed_ratio(kind: JobKind, first: JobKind) -> float:
    """A kind's run time in one pool over that in its first, as far as policies may know it."""
    if kind is not first and isinstance(kind.truth, TrueThroughput) and kind.truth.has_table:
        first_model, model = first.scalings[0].model, kind.scalings[0].model
        return first_model.requested_throughput / model.requested_throughput
    return kind.time_ratio / first.time_ratio


def _overrun(first: JobKind) -> float:
    """The largest factor by which a kind's run time in a pool exceeds what policies are told."""
    kinds = first.in_each_pool().values()
    return max(kind.time_ratio / first.time_ratio / _believed_ratio(kind, first) for kind in kinds)
