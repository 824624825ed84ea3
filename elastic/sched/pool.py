"""One pool of a cluster as it is now: its free GPUs, its nodes in service, and its outages."""

from collections.abc import Collection

from mypy_extensions import mypyc_attr

from elastic.clusters.spec import ClusterSpec
from elastic.sched.placement import FreeGpus, Placement


@mypyc_attr(serializable=True)
class PoolState:
    """The GPUs of one pool, whose nodes are numbered from 0.

    GPUs that are out of service are taken from `free`, as a job would take them. A resize takes
    only free ones. A policy that reads `cluster.gpus` frees the rest in the next round. Under any
    other, they go as jobs finish.
    """

    def __init__(self, cluster: ClusterSpec, index: int) -> None:
        self.spec = cluster.of_pool(index)
        """The pool and its outages, as a cluster of their own."""
        self.first_node = cluster.node_ranges()[index].start
        """The number that its node 0 has in the whole cluster."""
        self._sizes = self.spec.node_sizes()
        self.free = FreeGpus(self._sizes)
        self.gpus = self.free.total
        """The GPUs that policies may use now."""
        self.surplus = 0
        """The GPUs beyond those that jobs still hold, after a resize."""
        self._target_gpus = self._working_gpus = self.gpus
        self._lost_nodes: set[int] = set()
        # The GPUs that a resize has taken from each working node, and their sum.
        self._offline: dict[int, int] = {}
        self._offline_gpus = 0

    def is_lost(self, node: int) -> bool:
        """Whether a node is out of service."""
        return node in self._lost_nodes

    def is_idle(self, node: int) -> bool:
        """Whether all of a node's GPUs are free."""
        return self.free.by_node[node] == self._sizes[node]

    def nodes_closing(self, now_s: float, until_s: float) -> list[int]:
        """The nodes on which an outage begins between these times."""
        coming = [outage for outage in self.spec.outages if now_s < outage.start_s < until_s]
        return [node for outage in coming for node in outage.nodes]

    def take_as_requested(self, gpus: int, nodes: int, avoid: Collection[int]) -> Placement:
        """Take GPUs in even shares on so many nodes, or with 0 on any, but on none in `avoid`.

        Returns an empty placement if they are not free.
        """
        free = self.free
        if gpus > free.total:
            return ()
        avoided = [(node, free.by_node[node]) for node in set(avoid) if free.by_node[node]]
        free.take(avoided)
        placement: Placement = ()
        if nodes:
            placement = free.take_even(gpus, nodes)
        elif gpus <= free.total:
            placement = free.take_packed(gpus)
        free.release(avoided)
        return placement

    def resize(self, gpus: int) -> None:
        """Let policies use so many GPUs, up to the pool's size."""
        self._target_gpus = gpus
        self._match_target()

    def lose_node(self, node: int) -> None:
        """Take a node out of service. No job may still be on it."""
        self.free.take([(node, self.free.by_node[node])])
        self._offline_gpus -= self._offline.pop(node, 0)
        self._lost_nodes.add(node)
        self._working_gpus -= self._sizes[node]
        self._match_target()

    def restore_node(self, node: int) -> None:
        """Put a lost node back into service."""
        self._lost_nodes.remove(node)
        self._working_gpus += self._sizes[node]
        self._offline[node] = self._sizes[node]
        self._offline_gpus += self._sizes[node]
        self._match_target()

    def reclaim_surplus(self) -> None:
        """Take offline as much of the surplus as jobs have freed."""
        if count := min(self.surplus, self.free.total):
            for node, taken in self.free.take_packed(count):
                self._offline[node] = self._offline.get(node, 0) + taken
            self._offline_gpus += count
            self.surplus -= count

    def _match_target(self) -> None:
        self.gpus = min(self._target_gpus, self._working_gpus)
        self.surplus = self._working_gpus - self._offline_gpus - self.gpus
        for node in sorted(self._offline):
            if (count := min(self._offline[node], -self.surplus)) > 0:
                self.free.release([(node, count)])
                self._offline[node] -= count
                self._offline_gpus -= count
                self.surplus += count
            if not self._offline[node]:
                del self._offline[node]
        self.reclaim_surplus()
