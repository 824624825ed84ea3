"""Slurm's multifactor priority: a weighted sum of factors that each run from 0 to 1."""

from collections import defaultdict

from elastic.sched.job import Job
from elastic.sites.slurm.settings import SlurmSettings


class FairShare:
    """Fair Tree: accounts are ranked by use for their shares, and then each one's users."""

    def __init__(self, settings: SlurmSettings) -> None:
        self._half_life_s = settings.priority_decay_half_life_s
        self._shares = {name.casefold(): share for name, share in settings.shares.items()}
        # By account and user: GPU-seconds, up to a time, and the GPUs held since.
        self._used: dict[tuple[str, str], tuple[float, float, int]] = {}
        self._factors: dict[tuple[str, str], float] = {}

    def note(self, job: Job, gpus: int, now_s: float) -> None:
        """Its owner now holds so many more GPUs, or fewer."""
        owner = _owner(job)
        used, since_s, held = self._used.get(owner, (0.0, now_s, 0))
        self._used[owner] = used + held * (now_s - since_s), now_s, held + gpus

    def recalculate(self, now_s: float, passed_s: float) -> None:
        kept = 0.5 ** (passed_s / self._half_life_s) if self._half_life_s else 1.0
        by_account: dict[str, float] = defaultdict(float)
        for owner, (used, since_s, held) in self._used.items():
            self._used[owner] = (used := (used + held * (now_s - since_s)) * kept), now_s, held
            by_account[owner[0]] += used / (self._shares.get(owner[0], 1) or 1e-9)
        standing = {owner: (by_account[owner[0]], one[0]) for owner, one in self._used.items()}
        ahead: dict[tuple[float, float], int] = {}
        for place, value in enumerate(sorted(standing.values())):
            ahead.setdefault(value, place)
        self._factors = {owner: 1 - ahead[one] / len(standing) for owner, one in standing.items()}

    def factor(self, job: Job) -> float:
        return self._factors.get(_owner(job), 1.0)


class Priority:
    def __init__(self, settings: SlurmSettings, cluster_gpus: int) -> None:
        self._settings, self._cluster_gpus = settings, cluster_gpus
        self.fair_share = FairShare(settings) if settings.priority_weight_fairshare else None
        self.drifts = bool(settings.priority_weight_age or settings.priority_weight_fairshare)
        """Whether the order of the queue can change as time passes."""
        self._is_flat = not (
            self.drifts or settings.priority_weight_job_size or settings.priority_weight_qos
        )
        top = max(settings.qos_priorities.values(), default=0) or 1
        self._qos = {name.casefold(): one / top for name, one in settings.qos_priorities.items()}

    def of(self, job: Job, eligible_for_s: float) -> float:
        if self._is_flat:
            return 0.0
        settings, size = self._settings, job.request.gpus / self._cluster_gpus
        age = min(1.0, eligible_for_s / (settings.priority_max_age_s or 1))
        return (
            settings.priority_weight_age * age
            + settings.priority_weight_job_size
            * (1 - size if settings.priority_favor_small else size)
            + settings.priority_weight_qos * self._qos.get(job.constraints.labels.qos.casefold(), 0)
            + settings.priority_weight_fairshare
            * (self.fair_share.factor(job) if self.fair_share else 0)
        )


def _owner(job: Job) -> tuple[str, str]:
    return job.constraints.labels.account.casefold(), job.user
