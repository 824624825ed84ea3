"""The jobs that cannot be paused: finding them their nodes, and keeping them out of the market."""

from bisect import bisect_left, bisect_right
from typing import Final

from mypy_extensions import mypyc_attr

from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.placement import Placement

_REASON: Final = "starts as it asked, where its gain meets others'"
_MOST_RECALLED: Final = 8  # of one shape in one round; few could start, and a queue may be long


@mypyc_attr(serializable=True)
class _OpenNodes:
    """All but the `closed` nodes, counted by their room, so that no check has to visit each."""

    def __init__(self, closed: set[int], room: list[int], most_room: int) -> None:
        self.closed, self.count_by_room = closed, [0] * (most_room + 1)
        for node, gpus in enumerate(room):
            if node not in closed:
                self.count_by_room[gpus] += 1


@mypyc_attr(serializable=True)
class Pinned:
    """One that could not start even if every other job gave way is benched, and does not bid."""

    def __init__(self, cluster: Cluster) -> None:
        self.benched: dict[tuple[int, int], dict[Job, None]] = {}
        """By their GPUs and nodes."""
        self._outages = sorted(cluster.spec.outages, key=lambda outage: outage.start_s)
        self._starts_s = [outage.start_s for outage in self._outages]
        self._begun = 0
        """How many of the outages have begun."""
        self._sizes = cluster.spec.node_sizes()
        self._room = self._sizes.copy()
        """By node, the GPUs that no such job holds."""
        self._placements: dict[Job, Placement] = {}
        self._lost_nodes: set[int] = set()
        self._open_nodes: dict[int, _OpenNodes] = {}
        """By how many of the coming outages are in a job's way."""

    def note_outages(self, cluster: Cluster) -> None:
        """Call it in every round, so that no job is expected to start on a node that is down."""
        begun = bisect_right(self._starts_s, cluster.now_s) if self._outages else 0
        if begun != self._begun or cluster.nodes_lost or cluster.nodes_joined:
            self._begun, self._open_nodes = begun, {}
            self._lost_nodes.update(cluster.nodes_lost)
            self._lost_nodes.difference_update(cluster.nodes_joined)

    def leave(self, job: Job) -> None:
        for node, gpus in self._placements.pop(job, ()):
            self._add_room(node, gpus)
        if self.benched:
            self.benched.get(_shape_of(job), {}).pop(job, None)

    def benches(self, job: Job, cluster: Cluster) -> bool:
        """Bench a waiting job if it cannot start. It then stays benched until it is `recalled`."""
        if not (job.constraints.keeps_nodes or self._outages):
            return False
        if job in self.benched.get(_shape_of(job), ()):
            return True
        if self._can_start(job, cluster.now_s):
            return False
        self.benched.setdefault(_shape_of(job), {})[job] = None
        return True

    def recalled(self, cluster: Cluster) -> list[Job]:
        """Take off the bench some of the jobs that could now start."""
        found: list[Job] = []
        now_s = cluster.now_s
        for shape, jobs in list(self.benched.items()):
            most = len(found) + _MOST_RECALLED
            for job in jobs:
                if self._can_start(job, now_s):
                    found.append(job)
                elif not self._outages_in_the_way(job, now_s):
                    break  # no other of its shape can start either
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
        if job.constraints.keeps_nodes or self._outages_in_the_way(job, cluster.now_s):
            if not self._can_start(job, cluster.now_s):
                return moved
            free, share = cluster.free_by_node(), -(-gpus // (_shape_of(job)[1] or gpus))
            nodes = self._nodes_for(job, cluster.now_s, free)
            wanted = {
                node: share if job.constraints.keeps_nodes else self._room[node] for node in nodes
            }
            if job.constraints.keeps_nodes or gpus > sum(free[node] for node in nodes):
                moved = _clear({n: w - free[n] for n, w in wanted.items() if w > free[n]}, cluster)
        if cluster.run(job, gpus, reason=_REASON):
            self._placements[job] = job.placement
            for node, held in job.placement:
                self._add_room(node, -held)
        return moved

    def _add_room(self, node: int, gpus: int) -> None:
        before = self._room[node]
        self._room[node] = before + gpus
        for open_nodes in self._open_nodes.values():
            if node not in open_nodes.closed:
                open_nodes.count_by_room[before] -= 1
                open_nodes.count_by_room[before + gpus] += 1

    def _outages_in_the_way(self, job: Job, now_s: float) -> int:
        """How many of the coming outages would begin within the job's time limit."""
        if not self._outages or (limit_s := job.constraints.time_limit_s) is None:
            return 0
        limit_s *= job.constraints.time_ratio(job.pool)
        begun_by_its_end = bisect_left(self._starts_s, now_s + job.restart_delay_s + limit_s)
        return max(0, begun_by_its_end - self._begun)

    def _open_to(self, job: Job, now_s: float) -> _OpenNodes:
        outages = self._outages_in_the_way(job, now_s)
        if outages not in self._open_nodes:
            coming = self._outages[self._begun : self._begun + outages]
            closed = self._lost_nodes.union(*[outage.nodes for outage in coming])
            self._open_nodes[outages] = _OpenNodes(closed, self._room, max(self._sizes))
        return self._open_nodes[outages]

    def _can_start(self, job: Job, now_s: float) -> bool:
        """Whether it could, if every job that can be paused gave way."""
        gpus, count = _shape_of(job)
        count_by_room, nodes, room = self._open_to(job, now_s).count_by_room, 0, 0
        for level in range(-(-gpus // count) if count else 1, len(count_by_room)):
            nodes += count_by_room[level]
            room += count_by_room[level] * level
        return nodes >= count and room >= gpus

    def _nodes_for(self, job: Job, now_s: float, free: list[int]) -> list[int]:
        """Those that it could have. If it asked for a count, so many with the most GPUs free."""
        gpus, count = _shape_of(job)
        share, closed = -(-gpus // count) if count else 1, self._open_to(job, now_s).closed
        nodes = [n for n, room in enumerate(self._room) if room >= share and n not in closed]
        if count:
            nodes = [node for _, node in sorted([(-free[node], node) for node in nodes])[:count]]
        return nodes


def _shape_of(job: Job) -> tuple[int, int]:
    return job.request.gpus, job.constraints.nodes if job.constraints.keeps_nodes else 0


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
