"""The ledger of how much of each of a cluster's limits is in use."""

from collections.abc import Sequence
from typing import Final

from mypy_extensions import mypyc_attr

from elastic.clusters.limits import Labels, Limit, LimitIndex, Share
from elastic.sched.job import Job

UNLIMITED: Final = 2**40


@mypyc_attr(serializable=True)
class Quota:
    """What is left of one limit. A limit on `*` has a quota for each name."""

    def __init__(self, limit: Limit) -> None:
        self.gpus_left = UNLIMITED if limit.max_gpus is None else limit.max_gpus
        self.unrequested_gpus = self.gpus_left
        """What would be left if no job had grown beyond its request."""
        self.jobs_left = UNLIMITED if limit.max_jobs is None else limit.max_jobs
        self.gpus_per_job = UNLIMITED if limit.max_gpus_per_job is None else limit.max_gpus_per_job
        self.counts_cpu_jobs = limit.counts_cpu_jobs
        self.holders: dict[Job, None] = {}
        """The jobs that are charged to it."""


@mypyc_attr(serializable=True)
class Quotas:
    """A job is charged for the GPUs that it holds, or for its request if that is reserved."""

    def __init__(self, limits: Sequence[Limit]) -> None:
        self._limits, self._index = limits, LimitIndex(limits)
        self._by_share: dict[Share, Quota] = {}
        self._by_labels: dict[Labels, tuple[Quota, ...]] = {}
        self._charged_by_labels: dict[Labels, tuple[Quota, ...]] = {}
        self._charged_gpus: dict[Job, int] = {}
        self._reserved: set[Job] = set()

    def of(self, job: Job) -> tuple[Quota, ...]:
        """The quotas that bind a job."""
        labels = job.constraints.labels
        if (quotas := self._by_labels.get(labels)) is None:
            quotas = self._by_labels[labels] = self._quotas_for(self._index.shares_of(labels))
        return quotas

    def charged_to(self, job: Job) -> tuple[Quota, ...]:
        """The quotas that a job counts towards, even those that an earlier limit overrides."""
        return self.charged_for(job.constraints.labels)

    def charged_for(self, labels: Labels) -> tuple[Quota, ...]:
        """The quotas that a job with these labels counts towards."""
        if (quotas := self._charged_by_labels.get(labels)) is None:
            shares = self._index.charged_shares_of(labels)
            quotas = self._charged_by_labels[labels] = self._quotas_for(shares)
        return quotas

    def _quotas_for(self, shares: list[Share]) -> tuple[Quota, ...]:
        for share in shares:
            if share not in self._by_share:
                self._by_share[share] = Quota(self._limits[share[0]])
        return tuple([self._by_share[share] for share in shares])

    def most_gpus_for(self, job: Job) -> int:
        """The GPUs that a job may hold now. That is never under what is reserved for it."""
        most, charged = UNLIMITED, self._charged_gpus.get(job, 0)
        for quota in self.of(job):
            left = charged + quota.gpus_left if charged or quota.jobs_left > 0 else 0
            most = min(most, min(left, quota.gpus_per_job))
        return max(most, job.request.gpus) if job in self._reserved else max(most, charged)

    def blocking(self, job: Job) -> Quota | None:
        """A quota with no room for a waiting job's request, even if grown jobs gave way."""
        gpus = job.request.gpus
        for quota in self.of(job):
            if quota.jobs_left <= 0 or gpus > min(quota.unrequested_gpus, quota.gpus_per_job):
                return quota
        return None

    def reserve(self, job: Job) -> None:
        """Keep a waiting job's request for it until it is released, whether it runs or not."""
        if self.of(job):
            self._reserved.add(job)
            self.charge(job, 0)

    def charge(self, job: Job, gpus: int) -> None:
        """Record that a job now holds so many GPUs in all."""
        if job in self._reserved:
            gpus = max(gpus, job.request.gpus)
        before = self._charged_gpus.pop(job, 0)
        if gpus:
            self._charged_gpus[job] = gpus
        for quota in self.charged_to(job):
            quota.gpus_left -= gpus - before
            if gpus and not before:
                quota.jobs_left -= 1
                quota.unrequested_gpus -= job.request.gpus
                quota.holders[job] = None
            elif before and not gpus:
                quota.jobs_left += 1
                quota.unrequested_gpus += job.request.gpus
                del quota.holders[job]

    def release(self, job: Job) -> None:
        """Give back all that a job is charged, and its reservation."""
        self._reserved.discard(job)
        self.charge(job, 0)
