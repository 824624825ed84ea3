"""A cluster whose size changes during a replay."""

from elastic.sched.cluster import Cluster


class Capacity:
    """GPUs that are offline are held as a job would hold them.

    Only free ones can be taken away. A policy that reads `cluster.gpus` frees them in the next
    round; under any other, they go as jobs finish.
    """

    __slots__ = ("_cluster", "_offline", "online", "surplus")

    def __init__(self, cluster: Cluster) -> None:
        self.online = cluster.gpus
        self.surplus = 0
        self._cluster = cluster
        self._offline: dict[int, int] = {}

    def resize(self, gpus: int) -> None:
        for node in sorted(self._offline):
            if (count := min(self._offline[node], gpus - self.online)) > 0:
                self._cluster._nodes.release([(node, count)])
                self._offline[node] -= count
                self.online += count
        self._cluster.gpus, self.surplus = gpus, self.online - gpus
        self.reclaim()

    def reclaim(self) -> None:
        if count := min(self.surplus, self._cluster.free_gpus):
            for node, taken in self._cluster._nodes.take_packed(count):
                self._offline[node] = self._offline.get(node, 0) + taken
            self.online, self.surplus = self.online - count, self.surplus - count
