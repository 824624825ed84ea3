"""Helpers for the policies that work out every job's count of GPUs anew in each round."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter

from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.throughput.scaling import Option


def pinned_jobs(cluster: Cluster) -> list[Job]:
    """The running jobs that cannot be paused, and so keep their GPUs until they end."""
    return [job for job in cluster.jobs if job.gpus and not job.is_pausable]


def faster_options(options: Iterable[Option], least_speedup: float = 1.0) -> list[Option]:
    """Of some options in rising order of GPUs, those that beat the last one kept by a factor."""
    kept: list[Option] = []
    for option in options:
        if not kept or option.goodput > least_speedup * kept[-1].goodput:
            kept.append(option)
    return kept


def admit(
    cluster: Cluster, options_of: Callable[[Job], Sequence[Option]]
) -> tuple[dict[Job, Sequence[Option]], int]:
    """Admit jobs in order of arrival while each can have its fewest GPUs. Pinned ones are left out.

    Running jobs arrived before waiting ones, so they are preempted only if the cluster loses GPUs.

    Returns:
        Each admitted job's options, and the GPUs that are left once each has its first option.
    """
    pinned = set(pinned_jobs(cluster))
    spare_gpus = cluster.gpus - sum(job.gpus for job in pinned)
    admitted, is_blocked = {}, False
    for job in cluster.jobs:
        if job in pinned:
            continue
        if not is_blocked and (options := options_of(job))[0].gpus <= spare_gpus:
            admitted[job] = options
            spare_gpus -= options[0].gpus
        elif job.gpus:
            cluster.preempt(job, reason="the cluster has shrunk")
        elif not is_blocked:
            is_blocked = cluster.admission == "queue" and options[0].gpus <= cluster.gpus
    return admitted, spare_gpus


def apply(cluster: Cluster, chosen: Mapping[Job, Option], reason: str) -> None:
    """Give each job its option, the largest first. One whose count is unchanged is not moved."""
    moving = [
        job
        for job, option in chosen.items()
        if job.gpus not in (option.gpus, _within_limits(cluster, job, option).gpus)
    ]
    for job in moving:
        cluster.preempt(job, reason=reason)
    for job in sorted(moving, key=lambda job: -chosen[job].gpus):
        option = _within_limits(cluster, job, chosen[job])
        if not cluster.run(job, option.gpus, option.batch, reason=reason):
            option = _within(job, option, cluster.room_for(job, option.gpus))
            cluster.run(job, option.gpus, option.batch, reason=reason)
    update_batches(cluster, chosen)


def update_batches(cluster: Cluster, chosen: Mapping[Job, Option]) -> None:
    """Give its option's batch to each job that holds its option's count of GPUs."""
    for job, option in chosen.items():
        if option.batch != job.batch and option.gpus == job.gpus:
            cluster.run(job, option.gpus, option.batch, reason="a better batch for its GPUs")


def _within_limits(cluster: Cluster, job: Job, wanted: Option) -> Option:
    """The wanted option, or else the fastest that the cluster's limits allow the job."""
    return _within(job, wanted, cluster.most_for(job))


def _within(job: Job, wanted: Option, most_gpus: int) -> Option:
    """The wanted option if it has at most so many GPUs, or else the fastest that has, if any."""
    if wanted.gpus <= most_gpus:
        return wanted
    scaling = job.scaling.at_fixed_batch if wanted.batch == job.request.batch else job.scaling
    allowed = [option for option in scaling.options if option.gpus <= most_gpus]
    return max(allowed, key=attrgetter("goodput"), default=wanted)
