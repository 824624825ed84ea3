"""The GPUs that are in service, as nodes are lost and come back, or the cluster is resized."""

from mypy_extensions import mypyc_attr

from elastic.sched.placement import Nodes


@mypyc_attr(serializable=True)
class Capacity:
    """GPUs that are out of service are held in `nodes`, as a job would hold them.

    A resize takes only free ones. A policy that reads `cluster.gpus` frees the rest in the next
    round; under any other, they go as jobs finish.
    """

    __slots__ = (
        "_lost",
        "_most",
        "_offline",
        "_sizes",
        "_standing",
        "_withheld",
        "gpus",
        "nodes",
        "surplus",
    )

    def __init__(self, nodes: Nodes) -> None:
        self.gpus = self._most = self._standing = nodes.total_free
        """What policies may use."""
        self.surplus = 0
        """Beyond that, and still held by jobs."""
        self.nodes, self._sizes = nodes, nodes.free.copy()
        # On nodes that stand, the GPUs that a resize has taken, and their sum.
        self._offline: dict[int, int] = {}
        self._withheld = 0
        self._lost: set[int] = set()

    def is_lost(self, node: int) -> bool:
        return node in self._lost

    def is_idle(self, node: int) -> bool:
        return self.nodes.free[node] == self._sizes[node]

    def resize(self, gpus: int) -> None:
        self._most = gpus
        self._settle()

    def lose(self, node: int) -> None:
        """No job may still be on it."""
        self.nodes.take([(node, self.nodes.free[node])])
        self._withheld -= self._offline.pop(node, 0)
        self._lost.add(node)
        self._standing -= self._sizes[node]
        self._settle()

    def restore(self, node: int) -> None:
        self._lost.remove(node)
        self._standing += self._sizes[node]
        self._offline[node] = self._sizes[node]
        self._withheld += self._sizes[node]
        self._settle()

    def reclaim(self) -> None:
        if count := min(self.surplus, self.nodes.total_free):
            for node, taken in self.nodes.take_packed(count):
                self._offline[node] = self._offline.get(node, 0) + taken
            self._withheld += count
            self.surplus -= count

    def _settle(self) -> None:
        self.gpus = min(self._most, self._standing)
        self.surplus = self._standing - self._withheld - self.gpus
        for node in sorted(self._offline):
            if (count := min(self._offline[node], -self.surplus)) > 0:
                self.nodes.release([(node, count)])
                self._offline[node] -= count
                self._withheld -= count
                self.surplus += count
            if not self._offline[node]:
                del self._offline[node]
        self.reclaim()
