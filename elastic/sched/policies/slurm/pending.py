"""Slurm's queue of pending jobs, in the order of its multifactor priority."""

import math
from bisect import insort
from collections import defaultdict
from collections.abc import Sequence
from typing import Final, TypeAlias

from mypy_extensions import mypyc_attr

from elastic.clusters.limits import Labels
from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policies.slurm.fair_share import FairShare
from elastic.sched.policies.slurm.loans import Loans
from elastic.sched.quotas import Quota
from elastic.sites.slurm.settings import SlurmSettings

_Group: TypeAlias = tuple[Labels, int]
"""The labels and the GPUs of some jobs, which the limits therefore treat alike."""

_EXTRA_UNPARKED: Final = 32  # jobs of a group, beyond those that now fit its limits


@mypyc_attr(serializable=True)
class PendingJob:
    """A waiting job. The first part of a heterogeneous job stands in the queue for them all."""

    def __init__(self, job: Job, time_limit_s: float, eligible_s: float) -> None:
        constraints = job.constraints
        self.job, self.eligible_s = job, eligible_s
        self.gpus: int = job.request.gpus
        self.nodes: int = constraints.nodes
        self.pools: tuple[int, ...] = constraints.pools
        """The pools that may take it, in the order in which they are tried."""
        if len(self.pools) > 1:
            self.pools = tuple(sorted(self.pools, key=constraints.preference))
        self.only_pool: int = self.pools[0] if len(self.pools) == 1 else -1
        self._run_s: list[float] = [
            job.restart_delay_s + constraints.time_ratio(pool) * time_limit_s for pool in self.pools
        ]
        self.longest_run_s: float = max(self._run_s)
        self.precedence: int = constraints.tier.precedence
        self.victims: int = constraints.tier.victims
        self.reservation: str = constraints.reservation
        self.needs_free_gpus = not self.victims and constraints.card_share == 1
        """Whether it cannot start without so many free, by preempting or by sharing a card."""
        self.taken_gpus: int = self.gpus
        """The free GPUs that it took as it started, which are none if it joined a shared card."""
        self.priority = 0.0
        self.other_parts: list[PendingJob] = []
        self.is_gone = False
        """Whether it has started or left. A list that still has it then skips it."""
        self.cycle, self.not_before_s = -1, 0.0
        """A backfill cycle, and a time before which that cycle has found that it cannot start."""

    def run_s_in(self, pool: int) -> float:
        """For how long it may hold GPUs in this pool."""
        return self.longest_run_s if self.only_pool >= 0 else self._run_s[self.pools.index(pool)]


@mypyc_attr(serializable=True)
class PendingQueue:
    """The waiting jobs, by tier, by priority and then by age.

    A job that a limit blocks reserves nothing. So it is **parked** outside the queue, and is looked
    at again only when a job under the same limit ends.
    """

    def __init__(self, settings: SlurmSettings, cluster: Cluster) -> None:
        self.jobs: list[PendingJob] = []
        self._settings = settings
        self._cluster_gpus: int = cluster.most_gpus
        self._has_limits: bool = cluster.has_limits
        self._fair_share = FairShare(settings) if settings.priority_weight_fairshare else None
        self.loans = Loans(cluster, self._fair_share)
        self._changes_over_time = bool(settings.priority_weight_age or self._fair_share)
        fixed_weights = settings.priority_weight_job_size + settings.priority_weight_qos
        self._has_priorities = self._changes_over_time or fixed_weights > 0
        qos_priorities = settings.qos_priorities
        highest = max(qos_priorities.values(), default=0.0) or 1.0
        self._qos = {name.casefold(): value / highest for name, value in qos_priorities.items()}
        self._calculated_s = -math.inf
        self._parked: dict[_Group, list[PendingJob]] = {}
        self._groups_blocked_by: dict[Quota, list[_Group]] = defaultdict(list)
        self._groups_to_recheck: list[_Group] = []

    def prioritise(self, pending: PendingJob, now_s: float) -> None:
        """Set a job's priority, which is a weighted sum of factors that each run from 0 to 1."""
        if not self._has_priorities:
            return
        job, settings = pending.job, self._settings
        age = min(1.0, (now_s - pending.eligible_s) / (settings.priority_max_age_s or 1.0))
        size = pending.gpus / self._cluster_gpus
        if settings.priority_favor_small:
            size = 1 - size
        qos = self._qos.get(job.constraints.labels.qos.casefold(), 0.0)
        fair_share = self._fair_share.factor(job) if self._fair_share else 0.0
        pending.priority = (
            settings.priority_weight_age * age
            + settings.priority_weight_job_size * size
            + settings.priority_weight_qos * qos
            + settings.priority_weight_fairshare * fair_share
        )

    def insert(self, pending: PendingJob) -> None:
        """Put a job in its place, by the priority that it has."""
        if not self.jobs or _rank(self.jobs[-1]) < _rank(pending):
            self.jobs.append(pending)
        else:
            insort(self.jobs, pending, key=_rank)

    def recalculate(self, now_s: float) -> None:
        """Bring the priorities and the order up to date, if PriorityCalcPeriod has passed."""
        passed_s = now_s - self._calculated_s
        if self._changes_over_time and passed_s >= self._settings.priority_calc_period_s:
            self._calculated_s = now_s
            if self._fair_share:
                self._fair_share.recalculate(now_s, passed_s)
            for pending in self.jobs:
                self.prioritise(pending, now_s)
            self.jobs.sort(key=_rank)

    def record_usage(self, job: Job, gpus: int, now_s: float) -> None:
        """Record for fair share that a job's owner now holds so many more GPUs, or fewer."""
        if self._fair_share:
            self._fair_share.record_usage(job, gpus, now_s)

    def is_blocked(self, pending: PendingJob) -> bool:
        """Whether a limit keeps a job from starting now."""
        return self._has_limits and self.loans.most_for(pending.job) < pending.gpus

    def park(self, place: int) -> None:
        """Take the blocked job at this place out of the queue."""
        pending = self.jobs.pop(place)
        group = pending.job.constraints.labels, pending.gpus
        if group not in self._parked:
            self._parked[group] = []
            self._groups_to_recheck.append(group)
        insort(self._parked[group], pending, key=_seniority)

    def note_limits_freed(self, quotas: Sequence[Quota]) -> None:
        """Have `unpark` look at the jobs that these quotas blocked."""
        if self._parked:
            for quota in quotas:
                self._groups_to_recheck += self._groups_blocked_by.pop(quota, [])

    def unpark(self, now_s: float) -> bool:
        """Put back some of the jobs that their limits now allow. Returns whether there are more."""
        if not self._groups_to_recheck:
            return False
        groups, self._groups_to_recheck = self._groups_to_recheck, []
        for group in groups:
            parked = self._parked[group]
            if quota := self.loans.blocking_quota(parked[0].job):
                self._groups_blocked_by[quota].append(group)
                continue
            count = self.loans.most_for(parked[0].job) // parked[0].gpus + _EXTRA_UNPARKED
            for pending in parked[:count]:
                if not pending.is_gone:
                    self.prioritise(pending, now_s)
                    self.insert(pending)
            del parked[:count]
            if parked:
                self._groups_to_recheck.append(group)
            else:
                del self._parked[group]
        return bool(self._groups_to_recheck)


def _rank(pending: PendingJob) -> tuple[int, float, float, int]:
    return -pending.precedence, -pending.priority, pending.job.submit_s, pending.job.key


def _seniority(pending: PendingJob) -> tuple[float, int]:
    return pending.job.submit_s, pending.job.key
