"""For policies that work out every job's GPU count anew in each round."""

from collections.abc import Callable, Mapping, Sequence
from itertools import filterfalse
from operator import attrgetter

from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.throughput.scaling import Option


def admit(
    cluster: Cluster, options_of: Callable[[Job], Sequence[Option]]
) -> tuple[dict[Job, Sequence[Option]], int]:
    """Jobs in order of arrival while each can have its fewest GPUs, and the GPUs then left.

    Running jobs arrived before waiting ones, so they stay in unless the cluster loses GPUs.
    """
    pinned = {job for job in cluster.jobs if job.gpus and not job.is_pausable}
    menus, room, is_blocked = {}, cluster.gpus - sum(job.gpus for job in pinned), False
    for job in filterfalse(pinned.__contains__, cluster.jobs):
        if not is_blocked and (options := options_of(job))[0].gpus <= room:
            menus[job], room = options, room - options[0].gpus
        elif job.gpus:
            cluster.preempt(job, reason="the cluster has shrunk")
        elif not is_blocked:
            is_blocked = cluster.admission == "queue" and options[0].gpus <= cluster.gpus
    return menus, room


def apply(cluster: Cluster, chosen: Mapping[Job, Option], reason: str) -> None:
    """Give each job its option. One whose count is unchanged stays where it is."""
    moving = [
        job
        for job, option in chosen.items()
        if job.gpus not in (option.gpus, _within_limits(cluster, job, option).gpus)
    ]
    for job in moving:
        cluster.preempt(job, reason=reason)
    for job in sorted(moving, key=lambda job: -chosen[job].gpus):
        option = _within_limits(cluster, job, chosen[job])
        cluster.run(job, option.gpus, option.batch, reason=reason)
    for job, option in chosen.items():
        if option.batch != job.batch and option.gpus == job.gpus:
            cluster.run(job, option.gpus, option.batch, reason="a better batch for its GPUs")


def _within_limits(cluster: Cluster, job: Job, wanted: Option) -> Option:
    """The most GPUs that the cluster's limits leave the job, up to those wanted."""
    if wanted.gpus <= (most := cluster.most_for(job)):
        return wanted
    is_fixed = wanted.batch == job.request.batch
    options = (job.scaling.at_fixed_batch if is_fixed else job.scaling).options
    return max((one for one in options if one.gpus <= most), key=attrgetter("goodput"))
