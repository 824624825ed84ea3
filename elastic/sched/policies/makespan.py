"""Finishing the whole queue soonest, and not the average job."""

from functools import lru_cache
from typing import NamedTuple

from elastic.profiles.batching import fewest_nodes
from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policies.allocation import apply
from elastic.sched.policy import Policy
from elastic.sched.throughput.scaling import Option, Scaling

_WORTH_A_MOVE = 1.02
_HALVINGS = 20


class _Way(NamedTuple):
    option: Option
    left_s: float
    """With its restart, unless it is what the job holds."""


class Makespan(Policy):
    """It finds the earliest end by which all the work fits, with each job on its most thrifty GPUs.

    Then it starts the longest jobs first, and gives what is left to those that would end last.
    """

    knows_lengths = event_driven = True

    def schedule(self, cluster: Cluster) -> None:
        pinned = {job for job in cluster.jobs if job.gpus and not job.is_pausable}
        room = cluster.gpus - sum(job.gpus for job in pinned)
        ways = {
            job: own for job in cluster.jobs if job not in pinned and (own := _ways(job, cluster))
        }
        end_s = _earliest_end_s(
            list(ways.values()),
            sum(job.gpus * cluster.remaining_s(job) for job in pinned),
            cluster.gpus,
        )
        wanted = {job: _thriftiest(own, end_s) for job, own in ways.items()}

        # A job that could wait for the others leaves those that are running alone.
        shortest_s = min((way.left_s for job, way in wanted.items() if job.gpus), default=0.0)
        chosen: dict[Job, _Way] = {}
        for job in sorted(
            wanted,
            key=lambda job: (
                not job.gpus and wanted[job].left_s + shortest_s < end_s,
                -wanted[job].left_s,
            ),
        ):
            fitting = [
                way for way in ways[job] if way.option.gpus <= min(room, wanted[job].option.gpus)
            ]
            if fitting:
                chosen[job] = way = min(fitting, key=lambda way: way.left_s)
                room -= way.option.gpus
        growing = list(chosen)
        while room and growing:
            now = chosen[last := max(growing, key=lambda job: chosen[job].left_s)]
            more = [way for way in ways[last] if 0 < way.option.gpus - now.option.gpus <= room]
            if faster := next((way for way in more if way.left_s < now.left_s), None):
                chosen[last], room = faster, room - faster.option.gpus + now.option.gpus
            else:
                growing.remove(last)

        for job in cluster.jobs:
            if job.gpus and job.is_pausable and job not in chosen:
                cluster.preempt(job, reason="longer jobs must start first")
        apply(
            cluster,
            {job: way.option for job, way in chosen.items()},
            "so that the last job ends soonest",
        )


def _ways(job: Job, cluster: Cluster) -> list[_Way]:
    samples, ways = cluster.remaining_samples(job), []
    for option in _options(job.scaling, cluster.gpus_per_node):
        if option.gpus == job.gpus:
            starting_s = max(0.0, job.placed_s + job.restart_delay_s - cluster.now_s)
            ways.append(_Way(option, starting_s + samples / option.goodput))
        elif option.gpus <= min(cluster.gpus, max(job.request.gpus, cluster.most_for(job))):
            bar = _WORTH_A_MOVE if job.gpus else 1.0
            ways.append(_Way(option, job.restart_delay_s + bar * samples / option.goodput))
    return ways


@lru_cache(maxsize=4096)
def _options(scaling: Scaling, gpus_per_node: int) -> tuple[Option, ...]:
    """The counts thin out as they grow."""
    request = scaling.limits.request
    counts, gpus = {request.gpus, request.max_gpus}, request.min_gpus
    while gpus < request.max_gpus:
        counts.add(gpus)
        gpus += 2 ** max(0, gpus.bit_length() - 3)
    return scaling.options_on(tuple((n, fewest_nodes(n, gpus_per_node)) for n in sorted(counts)))


def _thriftiest(ways: list[_Way], end_s: float) -> _Way:
    return min(ways, key=lambda way: (max(way.left_s, end_s), way.left_s * way.option.gpus))


def _earliest_end_s(all_ways: list[list[_Way]], pinned_gpu_s: float, gpus: int) -> float:
    def needed_s(end_s: float) -> float:
        chosen = (_thriftiest(ways, end_s) for ways in all_ways)
        return (pinned_gpu_s + sum(way.left_s * way.option.gpus for way in chosen)) / max(gpus, 1)

    early_s = max((min(way.left_s for way in ways) for ways in all_ways), default=0.0)
    late_s = max(early_s, needed_s(early_s))
    for _ in range(_HALVINGS if late_s > early_s else 0):
        middle_s = (early_s + late_s) / 2
        early_s, late_s = (
            (middle_s, late_s) if needed_s(middle_s) > middle_s else (early_s, middle_s)
        )
    return late_s
