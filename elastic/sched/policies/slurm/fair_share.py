"""Fair Tree, by which Slurm ranks users: siblings are compared from the root account down."""

import math
from collections import defaultdict
from typing import Final, TypeAlias

from mypy_extensions import mypyc_attr

from elastic.sched.job import Job
from elastic.sites.slurm.settings import SlurmSettings

_Association: TypeAlias = tuple[str, str]
"""An account and a user."""

_NO_SHARE: Final = 1e-9


@mypyc_attr(serializable=True)
class FairShare:
    """Ranks each user by the usage, for its shares, of each account on the way down to them."""

    def __init__(self, settings: SlurmSettings) -> None:
        self._half_life_s: float = settings.priority_decay_half_life_s
        self._shares = {name.casefold(): share for name, share in settings.shares.items()}
        self._parents = {name.casefold(): up.casefold() for name, up in settings.parents.items()}
        self._paths: dict[str, list[str]] = {}
        """For each account, those from below the root down to itself."""
        self._usage: dict[_Association, tuple[float, float, int]] = {}
        """The decayed GPU-seconds up to some time, that time, and the GPUs held since."""
        self._factors: dict[_Association, float] = {}

    def factor(self, job: Job) -> float:
        """The fair-share factor of a job's owner, which is 1 for the least served."""
        return self._factors.get(_association(job), 1.0)

    def record_usage(self, job: Job, gpus: int, now_s: float) -> None:
        """Record that a job's owner now holds so many more GPUs, or fewer."""
        owner = _association(job)
        used, since_s, held = self._usage.get(owner, (0.0, now_s, 0))
        self._usage[owner] = used + held * (now_s - since_s), now_s, held + gpus

    def recalculate(self, now_s: float, passed_s: float) -> None:
        """Decay all usage by the time that has passed, and rank the owners again."""
        decay = math.pow(0.5, passed_s / self._half_life_s) if self._half_life_s else 1.0
        by_account: dict[str, float] = defaultdict(float)
        for (account, user), (used, since_s, held) in self._usage.items():
            used = (used + held * (now_s - since_s)) * decay
            self._usage[account, user] = used, now_s, held
            for above in self._path_to(account):
                by_account[above] += used / self._share_of(above)
        scores: dict[_Association, tuple[float, ...]] = {}
        for (account, user), (used, _, _) in self._usage.items():
            own = used / self._share_of(f"{account}/{user.casefold()}") if self._shares else used
            scores[account, user] = tuple(
                [by_account[one] for one in self._path_to(account)] + [own]
            )
        ranks: dict[tuple[float, ...], int] = {}
        for rank, score in enumerate(sorted(scores.values())):
            ranks.setdefault(score, rank)  # equal scores share the best of their ranks
        self._factors = {owner: 1 - ranks[score] / len(scores) for owner, score in scores.items()}

    def _share_of(self, name: str) -> float:
        return self._shares.get(name, 1.0) or _NO_SHARE

    def _path_to(self, account: str) -> list[str]:
        if account not in self._paths:
            path = [account]
            while (parent := self._parents.get(path[0], "root")) != "root" and parent not in path:
                path.insert(0, parent)
            self._paths[account] = path
        return self._paths[account]


def _association(job: Job) -> _Association:
    return job.constraints.labels.account.casefold(), job.user
