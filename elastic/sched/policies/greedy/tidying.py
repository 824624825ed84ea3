"""Repairing fragmentation: moving one small job, so that a larger one can have fewer nodes."""

from collections.abc import Iterable

from elastic.sched.beliefs import Option
from elastic.sched.cluster import Cluster
from elastic.sched.policies.greedy.contender import Contender


def make_room(
    wanted: Option, gain: float, others: Iterable[Contender], cluster: Cluster
) -> Contender | None:
    """Move the job whose restart costs least, if that is under `gain`. Gives the one that moved."""
    # A node's worth more, to find the node that a job would move to.
    free = cluster.emptiest(wanted.gpus + cluster.gpus_per_node)
    if len(free) <= wanted.nodes:
        return None
    *chosen, target = list(free)[: wanted.nodes + 1]
    missing, room = wanted.gpus - sum([free[node] for node in chosen]), free[target]
    if not 0 < missing <= room:
        return None
    best = None
    for other in others:
        job = other.job
        if missing <= job.gpus <= room and len(job.placement) == 1:
            loss = other.weight * other.pace * other.speed * job.restart_delay_s
            if loss < gain and job.placement[0][0] in chosen and job.constraints.is_pausable:
                best, gain = other, loss
    if best:
        reason = "moves, so that a larger job can have fewer nodes"
        cluster.run(best.job, {target: best.job.gpus}, reason=reason)
    return best
