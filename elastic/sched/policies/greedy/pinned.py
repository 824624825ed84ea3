"""The jobs that cannot be paused: finding them their nodes, and keeping them out of the market."""

from typing import Final

from mypy_extensions import mypyc_attr

from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.placement import Placement
from elastic.sched.rules import closing

_REASON: Final = "starts as it asked, where its gain meets others'"
_MOST_RECALLED: Final = 8  # of one shape in one round; few could start, and a queue may be long


@mypyc_attr(serializable=True)
class Pinned:
    """One that could not start even if every other job gave way is benched, and does not bid."""

    def __init__(self, cluster: Cluster) -> None:
        self.benched: dict[tuple[int, int], dict[Job, None]] = {}
        """By their GPUs and nodes."""
        self._outages = cluster.spec.outages
        self._sizes = cluster.spec.node_sizes()
        self._room = self._sizes.copy()
        """By node, the GPUs that no such job holds."""
        self._placements: dict[Job, Placement] = {}
        self._lost_nodes: set[int] = set()

    def note_lost_nodes(self, cluster: Cluster) -> None:
        """Call it in every round, so that no job is expected to start on a node that is down."""
        if cluster.nodes_lost or cluster.nodes_joined:
            self._lost_nodes.update(cluster.nodes_lost)
            self._lost_nodes.difference_update(cluster.nodes_joined)

    def leave(self, job: Job) -> None:
        for node, gpus in self._placements.pop(job, ()):
            self._room[node] += gpus
        if self.benched:
            self.benched.get(_shape_of(job), {}).pop(job, None)

    def benches(self, job: Job, cluster: Cluster) -> bool:
        """Bench a waiting job if it cannot start. It then stays benched until it is `recalled`."""
        if not (job.booking.keeps_nodes or self._outages):
            return False
        if job in self.benched.get(_shape_of(job), ()):
            return True
        if self._can_start(job, cluster):
            return False
        self.benched.setdefault(_shape_of(job), {})[job] = None
        return True

    def recalled(self, cluster: Cluster) -> list[Job]:
        found: list[Job] = []
        for shape, jobs in list(self.benched.items()):
            most = len(found) + _MOST_RECALLED
            for job in jobs:
                if self._can_start(job, cluster):
                    found.append(job)
                elif not self._closed_to(job, cluster):  # then no other of its shape can
                    break
                if len(found) == most:
                    break
            if not jobs:
                del self.benched[shape]
        for job in found:
            self.leave(job)
        return found

    def start(self, job: Job, cluster: Cluster) -> list[tuple[Job, Placement]]:
        """Gives the jobs that were stopped to clear its nodes, with where they were."""
        gpus, moved = job.request.gpus, list[tuple[Job, Placement]]()
        if gpus > cluster.free_gpus:
            return moved
        if job.booking.keeps_nodes or self._closed_to(job, cluster):
            free, share = cluster.free_by_node(), -(-gpus // (_shape_of(job)[1] or gpus))
            if not (nodes := self._nodes_for(job, cluster, free)):
                return moved
            wanted = {
                node: share if job.booking.keeps_nodes else self._room[node] for node in nodes
            }
            if job.booking.keeps_nodes or gpus > sum(free[node] for node in nodes):
                moved = _clear({n: w - free[n] for n, w in wanted.items() if w > free[n]}, cluster)
        if cluster.run(job, gpus, reason=_REASON):
            self._placements[job] = job.placement
            for node, held in job.placement:
                self._room[node] -= held
        return moved

    def _can_start(self, job: Job, cluster: Cluster) -> bool:
        return bool(self._nodes_for(job, cluster, self._room))

    def _closed_to(self, job: Job, cluster: Cluster) -> list[int]:
        if not self._outages or (limit_s := job.booking.time_limit_s) is None:
            return []
        return closing(self._outages, cluster.now_s, cluster.now_s + job.restart_delay_s + limit_s)

    def _nodes_for(self, job: Job, cluster: Cluster, free: list[int]) -> list[int]:
        """Those that it could have, with the most free first. Empty if they would not do."""
        gpus, count = _shape_of(job)
        share = -(-gpus // count) if count else 1
        nodes = [node for node, room in enumerate(self._room) if room >= share]
        if closed := self._lost_nodes.union(self._closed_to(job, cluster)):
            nodes = [node for node in nodes if node not in closed]
        if len(nodes) < count or sum([self._room[node] for node in nodes]) < gpus:
            return []
        if count and free is not self._room:
            nodes = [node for _, node in sorted([(-free[node], node) for node in nodes])[:count]]
        return nodes


def _shape_of(job: Job) -> tuple[int, int]:
    return job.request.gpus, job.booking.nodes if job.booking.keeps_nodes else 0


def _clear(missing: dict[int, int], cluster: Cluster) -> list[tuple[Job, Placement]]:
    """Stop jobs, the latest first, until each of these nodes has so many more GPUs free."""
    moved = []
    for job in reversed(list(cluster.jobs)) if missing else ():
        if job.is_pausable and any(missing.get(node, 0) > 0 for node, _ in job.placement):
            moved.append((job, job.placement))
            for node, gpus in job.placement:
                missing[node] = missing.get(node, 0) - gpus
            cluster.preempt(job, reason="a job that cannot be moved needs its node")
    return moved
