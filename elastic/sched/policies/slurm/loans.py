"""The GPUs that elastic jobs have borrowed, which Slurm's passes count as free and may take back.

A job's **base** is what Slurm has started it on: its request, or nothing while it waits its turn.
All that it holds beyond that is its **loan**. Under plain `slurm` there are none.
"""

from collections.abc import Collection

from mypy_extensions import mypyc_attr

from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.placement import Placement
from elastic.sched.policies.slurm.fair_share import FairShare
from elastic.sched.quotas import UNLIMITED, Quota


@mypyc_attr(serializable=True)
class Loan:
    """What one job holds beyond its base."""

    def __init__(self, job: Job, base_gpus: int, price: float) -> None:
        self.job, self.pool, self.gpus = job, job.pool, job.gpus - base_gpus
        self.base, self.placement = split_placement(job.placement, base_gpus)
        self.price = price
        """What the job would lose for each GPU that it gave back."""


@mypyc_attr(serializable=True)
class Loans:
    """The ledger of loans, by pool and by limit. Each is charged to its owner's fair share."""

    def __init__(self, cluster: Cluster, fair_share: FairShare | None) -> None:
        self._cluster, self._fair_share = cluster, fair_share
        self._loans: dict[Job, Loan] = {}
        self.by_pool: list[dict[Job, Loan]] = [{} for _ in cluster.spec.pools]
        self.gpus_by_pool = [0] * len(self.by_pool)
        self._gpus_by_quota: dict[Quota, int] = {}
        self._jobs_by_quota: dict[Quota, int] = {}
        """Of the jobs that have no base, and run on a loan alone."""
        self.recalled: dict[Job, tuple[int, Placement, int]] = {}
        """The pool, placement and batch that each job had before this round recalled its loan."""

    def record(self, job: Job, base_gpus: int, price: float) -> None:
        """Enter what a job now holds beyond its base, in place of any earlier loan."""
        if job in self._loans:
            loan = self._loans.pop(job)
            del self.by_pool[loan.pool][job]
            self._count(loan, -1)
        if job.gpus > base_gpus:
            self._loans[job] = self.by_pool[job.pool][job] = loan = Loan(job, base_gpus, price)
            self._count(loan, 1)

    def most_for(self, job: Job) -> int:
        """The GPUs that the limits would let a waiting job have, if every loan were given back."""
        most = UNLIMITED
        for quota in self._cluster.quotas_binding(job):
            most = min(most, self._room_in(quota))
        return most

    def blocking_quota(self, job: Job) -> Quota | None:
        """A quota that would still have no room for a waiting job's request, if there is one."""
        for quota in self._cluster.quotas_binding(job):
            if self._room_in(quota) < job.request.gpus:
                return quota
        return None

    def start(
        self, job: Job, pool: int, reason: str, avoid: Collection[int], may_preempt: bool
    ) -> bool:
        """Start a waiting job as it asked, and recall the cheapest loans until it fits.

        No job is preempted while its pool has any loan.
        """
        cluster = self._cluster
        if self._loans:
            self.recall(job)
            self._make_room_in_limits(job)
        if self.by_pool[pool]:
            if cluster.start(job, pool, reason=reason, avoid=avoid, may_preempt=False):
                return True
            for loan in sorted(self.by_pool[pool].values(), key=_price):
                self.recall(loan.job)
                if cluster.start(job, pool, reason=reason, avoid=avoid, may_preempt=False):
                    return True
        return cluster.start(job, pool, reason=reason, avoid=avoid, may_preempt=may_preempt)

    def recall(self, job: Job) -> None:
        """Shrink a job to its base where it stands, if it has a loan."""
        if job in self._loans:
            self.recalled.setdefault(job, (job.pool, job.placement, job.batch))
            reason = "gives back what it had borrowed, for a job that waits"
            self._cluster.put_back(job, self._loans[job].base, job.request.batch, reason=reason)
            self.record(job, job.gpus, 0.0)

    def _make_room_in_limits(self, job: Job) -> None:
        for quota in self._cluster.quotas_binding(job):
            if self._gpus_by_quota.get(quota, 0):
                loans = [self._loans[one] for one in quota.holders if one in self._loans]
                for loan in sorted(loans, key=_price):
                    if quota.jobs_left <= 0 or quota.gpus_left < job.request.gpus:
                        self.recall(loan.job)

    def _room_in(self, quota: Quota) -> int:
        gpus, jobs = quota.gpus_left, quota.jobs_left
        if self._loans:
            gpus += self._gpus_by_quota.get(quota, 0)
            jobs += self._jobs_by_quota.get(quota, 0)
        return min(gpus, quota.gpus_per_job) if jobs > 0 else 0

    def _count(self, loan: Loan, sign: int) -> None:
        gpus = sign * loan.gpus
        self.gpus_by_pool[loan.pool] += gpus
        if self._fair_share is not None:
            self._fair_share.record_usage(loan.job, gpus, self._cluster.now_s)
        for quota in self._cluster.quotas_of(loan.job):
            self._gpus_by_quota[quota] = self._gpus_by_quota.get(quota, 0) + gpus
            if not loan.base:
                self._jobs_by_quota[quota] = self._jobs_by_quota.get(quota, 0) + sign


def split_placement(placement: Placement, base_gpus: int) -> tuple[Placement, Placement]:
    """So many of a placement's GPUs on the fewest of its nodes, and the rest."""
    base: list[tuple[int, int]] = []
    rest: list[tuple[int, int]] = []
    for node, gpus in sorted(placement, key=_emptiness):
        kept = min(gpus, base_gpus)
        base_gpus -= kept
        if kept:
            base.append((node, kept))
        if gpus > kept:
            rest.append((node, gpus - kept))
    return tuple(sorted(base)), tuple(rest)


def _emptiness(held: tuple[int, int]) -> int:
    return -held[1]


def _price(loan: Loan) -> float:
    return loan.price
