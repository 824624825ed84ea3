"""Putting each job on its fewest nodes, by moving smaller jobs out of the way if need be."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from heapq import heapify, heappop, heappush

from elastic.profiles.batching import fewest_nodes
from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.throughput.scaling import Option

_MAKES_ROOM = "moves, so that a larger job can have whole nodes"


def place(
    cluster: Cluster, wanted: Mapping[Job, tuple[Option, str]], cost_of: Callable[[Job], float]
) -> None:
    """The largest first. Every job that holds GPUs is in `wanted`, with its option and a reason."""
    moving = [job for job, (option, _) in wanted.items() if option.gpus != job.gpus]
    for job in moving:
        cluster.preempt(job, reason=wanted[job][1])
    queue, moved = [(-wanted[job][0].gpus, job.index, job) for job in moving], set()
    heapify(queue)
    while queue:
        option, reason = wanted[job := heappop(queue)[2]]
        if option.gpus > min(cluster.free_gpus, cluster.most_for(job)):
            continue
        if not cluster.can_spread(option.gpus, fewest_nodes(option.gpus, cluster.gpus_per_node)):
            for other in _in_the_way(cluster, option.gpus, [*wanted], cost_of):
                moved.add(other)
                heappush(queue, (-other.gpus, other.index, other))
                cluster.preempt(other, reason=_MAKES_ROOM)
        reason = _MAKES_ROOM if job in moved and job not in moving else reason
        cluster.run(job, option.gpus, option.batch, reason=reason)
    for job, (option, _) in wanted.items():
        if job.gpus == option.gpus and job.batch != option.batch:
            cluster.run(job, option.gpus, option.batch, reason="a better batch for its GPUs")


def _in_the_way(
    cluster: Cluster, gpus: int, jobs: list[Job], cost_of: Callable[[Job], float]
) -> list[Job]:
    """The cheapest smaller jobs whose going leaves room on the fewest nodes. None if none would."""
    free, smaller = cluster.free_by_node(), defaultdict(list)
    for job in sorted(jobs, key=cost_of):
        for node, held in job.placement if job.gpus < gpus and job.is_pausable else ():
            smaller[node].append((job, held))

    def clearing(node: int, needed: int) -> tuple[float, int, list[Job]]:
        room, going = free[node], []
        for job, held in smaller[node]:
            if room < needed:
                room += held
                going.append(job)
        return sum(map(cost_of, going)) if room >= needed else float("inf"), node, going

    whole, rest = divmod(gpus, cluster.gpus_per_node)
    nodes, chosen = set(range(len(free))), []
    for needed, count in ((cluster.gpus_per_node, whole), (rest, int(rest > 0))):
        chosen += sorted(clearing(node, needed) for node in nodes)[:count] if count else []
        nodes -= {node for _, node, _ in chosen}
    if any(cost == float("inf") for cost, _, _ in chosen):
        return []
    return list(dict.fromkeys(job for _, _, going in chosen for job in going))
