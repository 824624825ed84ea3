"""How much of each limit is used."""

from collections.abc import Sequence
from typing import Final

from mypy_extensions import mypyc_attr

from elastic.sched.job import Job
from elastic.sched.spec import Labels, Limit

UNLIMITED: Final = 2**40


@mypyc_attr(serializable=True)
class Quota:
    """What is left of one limit, or under `*`, of one name's share of it."""

    def __init__(self, limit: Limit) -> None:
        self.gpus = UNLIMITED if limit.max_gpus is None else limit.max_gpus
        self.jobs = UNLIMITED if limit.max_jobs is None else limit.max_jobs
        self.gpus_per_job = UNLIMITED if limit.max_gpus_per_job is None else limit.max_gpus_per_job
        self.holders: dict[Job, None] = {}


@mypyc_attr(serializable=True)
class Quotas:
    """With `reserves`, a job is charged at least its request until it is released."""

    def __init__(self, limits: Sequence[Limit], *, reserves: bool = False) -> None:
        self._limits, self._reserves = limits, reserves
        self._by_share: dict[tuple[int, tuple[str, ...]], Quota] = {}
        self._by_labels: dict[Labels, tuple[Quota, ...]] = {}
        self._charged: dict[Job, int] = {}

    def of(self, job: Job) -> tuple[Quota, ...]:
        labels = job.booking.labels
        if (quotas := self._by_labels.get(labels)) is None:
            shares = [(at, limit.share_of(labels)) for at, limit in enumerate(self._limits)]
            quotas = self._by_labels[labels] = tuple(
                self._by_share.setdefault((at, share), Quota(self._limits[at]))
                for at, share in shares
                if share is not None
            )
        return quotas

    def most_for(self, job: Job) -> int:
        """The GPUs that it may hold now. That is never under what it has reserved."""
        most, charged = UNLIMITED, self._charged.get(job, 0)
        for quota in self.of(job):
            left = charged + quota.gpus if charged or quota.jobs > 0 else 0
            most = min(most, min(left, quota.gpus_per_job))
        return max(most, job.request.gpus) if charged and self._reserves else most

    def charge(self, job: Job, gpus: int) -> None:
        """For all that it now holds."""
        self._set(job, max(gpus, job.request.gpus) if self._reserves else gpus)

    def release(self, job: Job) -> None:
        self._set(job, 0)

    def _set(self, job: Job, gpus: int) -> None:
        before = self._charged.pop(job, 0)
        if gpus:
            self._charged[job] = gpus
        for quota in self.of(job):
            quota.gpus -= gpus - before
            if gpus and not before:
                quota.jobs -= 1
                quota.holders[job] = None
            elif before and not gpus:
                quota.jobs += 1
                del quota.holders[job]
