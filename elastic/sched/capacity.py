"""The GPUs that are in service, as nodes are lost and come back, or the cluster is resized."""

from mypy_extensions import mypyc_attr

from elastic.sched.placement import Nodes


@mypyc_attr(serializable=True)
class Capacity:
    """GPUs that are out of service are held in `nodes`, as a job would hold them.

    A resize takes only free ones. A policy that reads `cluster.gpus` frees the rest in the next
    round; under any other, they go as jobs finish.
    """

    __slots__ = ("_lost", "_most", "_nodes", "_offline", "_sizes", "gpus", "surplus")

    def __init__(self, nodes: Nodes) -> None:
        self.gpus = self._most = nodes.total_free
        """What policies may use."""
        self.surplus = 0
        """Beyond that, and still held by jobs."""
        self._nodes, self._sizes = nodes, nodes.free.copy()
        self._offline: dict[int, int] = {}
        self._lost: set[int] = set()

    def is_lost(self, node: int) -> bool:
        return node in self._lost

    def resize(self, gpus: int) -> None:
        self._most = gpus
        self._settle()

    def lose(self, node: int) -> None:
        """No job may still be on it."""
        self._nodes.take([(node, self._nodes.free[node])])
        self._offline[node] = self._sizes[node]
        self._lost.add(node)
        self._settle()

    def restore(self, node: int) -> None:
        self._lost.remove(node)
        self._settle()

    def reclaim(self) -> None:
        if count := min(self.surplus, self._nodes.total_free):
            for node, taken in self._nodes.take_packed(count):
                self._offline[node] = self._offline.get(node, 0) + taken
            self.surplus -= count

    def _settle(self) -> None:
        total = sum(self._sizes)
        self.gpus = min(self._most, total - sum(self._sizes[node] for node in self._lost))
        self.surplus = total - sum(self._offline.values()) - self.gpus
        for node in sorted(self._offline.keys() - self._lost):
            if (count := min(self._offline[node], -self.surplus)) > 0:
                self._nodes.release([(node, count)])
                self._offline[node] -= count
                self.surplus += count
        self.reclaim()
