"""Where a job that cannot be moved may start: on the nodes that it asked for, clear of outages."""

from collections.abc import Collection, Sequence

from elastic.sched.job import Job
from elastic.sched.placement import Nodes, Placement
from elastic.sched.spec import Outage


def closing(outages: Sequence[Outage], now_s: float, until_s: float) -> list[int]:
    """The nodes on which an outage begins between these times."""
    return [node for one in outages if now_s < one.start_s < until_s for node in one.nodes]


def is_in_shape(job: Job, placement: Placement) -> bool:
    nodes = job.booking.nodes
    most = -(-job.request.gpus // nodes)
    return len(placement) == nodes and all(most - 1 <= gpus <= most for _, gpus in placement)


def take_as_asked(free: Nodes, gpus: int, nodes: int, avoid: Collection[int]) -> Placement:
    """Shared evenly between so many nodes, or with 0 on any. Empty if they are not free."""
    if gpus > free.total_free:
        return ()
    barred = [(node, free.free[node]) for node in set(avoid) if free.free[node]]
    free.take(barred)
    placement: Placement = ()
    if nodes:
        placement = free.take_even(gpus, nodes)
    elif gpus <= free.total_free:
        placement = free.take_packed(gpus)
    free.release(barred)
    return placement
