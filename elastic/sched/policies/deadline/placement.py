"""Putting each job on its fewest nodes, by moving smaller jobs out of the way if need be."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from heapq import heapify, heappop, heappush

from elastic.profiles.batching import fewest_nodes
from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policies.replanning import update_batches
from elastic.sched.throughput.scaling import Option

_MAKES_ROOM = "moves, so that a larger job can have whole nodes"


def place(
    cluster: Cluster,
    options: Mapping[Job, Option],
    reasons: Mapping[Job, str],
    cost_of_moving: Callable[[Job], float],
) -> None:
    """Give jobs their options, the largest first.

    Args:
        cluster: The pool.
        options: What each job should hold. Every job that holds GPUs now is among them.
        reasons: Why each job whose count of GPUs changes gets its new count.
        cost_of_moving: Ranks the jobs that could be moved to make room.
    """
    for job, reason in reasons.items():
        cluster.preempt(job, reason=reason)
    unplaced = [(-options[job].gpus, job.index, job) for job in reasons]
    heapify(unplaced)
    while unplaced:
        _, _, job = heappop(unplaced)
        gpus, batch = options[job].gpus, options[job].batch
        if gpus > min(cluster.free_gpus, cluster.most_for(job)):
            continue
        if not cluster.can_spread(gpus, fewest_nodes(gpus, cluster.gpus_per_node)):
            for other in _jobs_in_the_way(cluster, gpus, options, cost_of_moving):
                heappush(unplaced, (-other.gpus, other.index, other))
                cluster.preempt(other, reason=_MAKES_ROOM)
        cluster.run(job, gpus, batch, reason=reasons.get(job, _MAKES_ROOM))
    update_batches(cluster, options)


def _jobs_in_the_way(
    cluster: Cluster, gpus: int, jobs: Iterable[Job], cost_of_moving: Callable[[Job], float]
) -> list[Job]:
    """The cheapest smaller jobs whose going frees so many GPUs on the fewest nodes, if any do."""
    free, movable_on = cluster.free_by_node(), defaultdict(list)
    for job in sorted(jobs, key=cost_of_moving):
        if job.gpus < gpus and job.is_pausable:
            for node, held in job.placement:
                movable_on[node].append((job, held))

    def clear(node: int, needed: int) -> tuple[float, int, list[Job]]:
        """What it costs to free so many GPUs on a node; the node; and the jobs that must go."""
        room, going = free[node], []
        for job, held in movable_on[node]:
            if room < needed:
                room += held
                going.append(job)
        return sum(map(cost_of_moving, going)) if room >= needed else math.inf, node, going

    whole_nodes, rest = divmod(gpus, cluster.gpus_per_node)
    nodes, cleared = set(range(len(free))), []
    if whole_nodes:
        cleared = sorted(clear(node, cluster.gpus_per_node) for node in nodes)[:whole_nodes]
        nodes -= {node for _, node, _ in cleared}
    if rest and nodes:
        cleared.append(min(clear(node, rest) for node in nodes))
    if any(cost == math.inf for cost, _, _ in cleared):
        return []
    return list(dict.fromkeys(job for _, _, going in cleared for job in going))
