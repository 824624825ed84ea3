"""A cluster's limits on who may hold how many GPUs, and which of them bind a job."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from elastic.common.formatting import counted

ANY = "*"

SlurmLimit: TypeAlias = Literal[
    "GrpTRES",
    "GrpJobs",
    "MaxTRES",
    "MaxJobs",
    "MaxTRESPerUser",
    "MaxJobsPerUser",
    "MaxTRESPerAccount",
    "MaxJobsPerAccount",
]
Share: TypeAlias = tuple[int, tuple[str, ...]]
"""The index of a limit and, where it gives each name a share of its own, whose this is."""


class Labels(NamedTuple):
    """Whose a job is, and where it asked to run. Each is "" if it is not known."""

    user: str = ""
    account: str = ""
    qos: str = ""
    partition: str = ""
    """Several partitions are joined by commas."""
    gpu_type: str = ""

    def names(self, label: str) -> list[str]:
        """The names that the job has for one label, in lower case, since Slurm ignores case."""
        value: str = getattr(self, label).casefold()
        names = value.split(",") if label == "partition" else [value]
        return [name.strip() for name in names if name.strip()]


@dataclass(frozen=True)
class Limit:
    """A bound on the running jobs that have certain labels.

    Attributes:
        on: The names for each label, such as `{"account": ("bio",)}`. A job must match every
            label. Several names share the limit, and under `*` each name has its own.
        max_gpus: The most GPUs that those jobs may hold together.
        max_jobs: The most of them that may run at once.
        max_gpus_per_job: The most GPUs that each may hold.
        is_inferred: Whether it was inferred from a log.
        slurm_limit: The field of sacctmgr that sets it, if that is known. Such a limit gives way
            to one of the same kind that comes earlier in Slurm's order.
        partition_qos: The QOS that sets it, if that is a partition's own.
    """

    on: Mapping[str, tuple[str, ...]]
    max_gpus: int | None = None
    max_jobs: int | None = None
    max_gpus_per_job: int | None = None
    is_inferred: bool = False
    slurm_limit: SlurmLimit | None = None
    partition_qos: str = ""

    @property
    def counts_cpu_jobs(self) -> bool:
        """Whether jobs with no GPU use it up. One that was inferred rests on GPU jobs alone."""
        return self.max_jobs is not None and not self.is_inferred

    @property
    def slurm_order(self) -> int:
        """Its place in Slurm's order: a partition's QOS, the job's QOS, and then associations."""
        return 0 if self.partition_qos else 1 if "qos" in self.on else 2

    @property
    def slurm_kind(self) -> tuple[str, tuple[str, ...]] | None:
        """What it has in common with the limits that it replaces. None if it replaces none."""
        bounds = self.max_gpus, self.max_jobs, self.max_gpus_per_job
        if self.slurm_limit is None or bounds == (None, None, None):
            return None
        field = "MaxJobs" if self.slurm_limit == "MaxJobsPerUser" else self.slurm_limit
        return field, self.on.get("gpu_type", ())

    def share_of(self, labels: Labels) -> tuple[str, ...] | None:
        """A job's names for the labels that are `*`, which tell its share of the limit from others.

        Returns None if the limit does not cover the job.
        """
        share = []
        for label, names in self.on.items():
            own = labels.names(label)
            if ANY in names and own:
                share.append(own[0])
            elif not {name.casefold() for name in names}.intersection(own):
                return None
        return tuple(share)

    def __str__(self) -> str:
        bounds = []
        if self.max_gpus is not None:
            bounds.append(counted(self.max_gpus, "GPU"))
        if self.max_jobs is not None:
            bounds.append(counted(self.max_jobs, "job"))
        if self.max_gpus_per_job is not None:
            bounds.append(f"{counted(self.max_gpus_per_job, 'GPU')} a job")
        owners = [
            f"each {label}" if ANY in names else f"{label} {' + '.join(names)}"
            for label, names in self.on.items()
        ]
        return f"{' and '.join(bounds)} for {' with '.join(owners)}"


class LimitIndex:
    """Finds the limits on a job by its labels, without trying each of thousands."""

    def __init__(self, limits: Sequence[Limit]) -> None:
        self._limits = limits
        self._for_everyone: list[int] = []
        self._by_name: dict[tuple[str, str], list[int]] = defaultdict(list)
        named = [_named_labels(limit) for limit in limits]
        uses = Counter(key for labels in named for keys in labels for key in keys)
        for at, labels in enumerate(named):
            # A job must match every label of a limit, so the rarest one is enough to file it by.
            rarest = min(labels, key=lambda keys: sum(map(uses.__getitem__, keys)), default=())
            for key in rarest:
                self._by_name[key].append(at)
            if not labels:
                self._for_everyone.append(at)

    def shares_of(self, labels: Labels) -> list[Share]:
        """The shares of the limits that bind a job with these labels."""
        shares = self.charged_shares_of(labels)
        limits, first_by_kind = [self._limits[at] for at, _ in shares], {}
        for limit in sorted(limits, key=lambda one: -one.slurm_order):
            first_by_kind[limit.slurm_kind] = limit.slurm_order
        return [
            share
            for share, limit in zip(shares, limits, strict=True)
            if limit.slurm_kind is None or limit.slurm_order == first_by_kind[limit.slurm_kind]
        ]

    def charged_shares_of(self, labels: Labels) -> list[Share]:
        """The shares that such a job counts towards, even of a limit that another replaces."""
        candidates = set(self._for_everyone)
        for label in Labels._fields:
            for name in labels.names(label):
                candidates.update(self._by_name.get((label, name), ()))
        shares = [(at, self._limits[at].share_of(labels)) for at in sorted(candidates)]
        return [(at, share) for at, share in shares if share is not None]

    def most_gpus_for(self, labels: Labels, cluster_gpus: int) -> int:
        """The GPUs that the limits let one job with these labels hold, with no other running."""
        limits = [self._limits[at] for at, _ in self.shares_of(labels)]
        if any(limit.max_jobs == 0 for limit in limits):
            return 0
        bounds = [bound for one in limits for bound in (one.max_gpus, one.max_gpus_per_job)]
        return min([cluster_gpus, *(bound for bound in bounds if bound is not None)])


def _named_labels(limit: Limit) -> list[set[tuple[str, str]]]:
    """For each label of a limit that is not `*`: the pairs of that label and one of its names."""
    named = {label: names for label, names in limit.on.items() if ANY not in names}
    return [{(label, name.casefold()) for name in names} for label, names in named.items()]
