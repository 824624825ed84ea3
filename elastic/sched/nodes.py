"""Which GPUs are free, and where a job would go."""

from typing import TypeAlias

Placement: TypeAlias = tuple[tuple[int, int], ...]
"""Pairs of a node and the GPUs held there, in the order of the nodes."""


class Nodes:
    """Free GPUs by node, indexed so that finding a placement does not scan the cluster."""

    __slots__ = ("_levels", "_nodes_at", "free", "total_free")

    def __init__(self, gpus: int, gpus_per_node: int) -> None:
        whole, rest = divmod(gpus, gpus_per_node)
        self.free = [gpus_per_node] * whole + [rest] * bool(rest)
        self.total_free = gpus
        # Bit n of _nodes_at[k] is set if node n has k free; bit k of _levels, if any node has.
        self._nodes_at = [0] * (gpus_per_node + 1)
        self._nodes_at[gpus_per_node] = (1 << whole) - 1
        self._nodes_at[rest] |= bool(rest) << whole
        self._levels = sum(1 << level for level, nodes in enumerate(self._nodes_at) if nodes)

    def take_packed(self, gpus: int) -> Placement:
        """Take GPUs on the fewest nodes: the emptiest, then the tightest fit for what is left."""
        taken = []
        while True:
            if fitting := self._levels >> gpus:
                level = gpus + (fitting & -fitting).bit_length() - 1
            else:
                level = self._levels.bit_length() - 1
            nodes = self._nodes_at[level]
            node = (nodes & -nodes).bit_length() - 1
            count = gpus if fitting else level
            self.add(node, -count)
            taken.append((node, count))
            if fitting:
                taken.sort()
                return tuple(taken)
            gpus -= count

    def take(self, placement: Placement) -> None:
        for node, count in placement:
            self.add(node, -count)

    def release(self, placement: Placement) -> None:
        for node, count in placement:
            self.add(node, count)

    def add(self, node: int, count: int) -> None:
        nodes_at, bit = self._nodes_at, 1 << node
        before = self.free[node]
        self.free[node] = after = before + count
        self.total_free += count
        nodes_at[before] ^= bit
        if not nodes_at[before]:
            self._levels ^= 1 << before
        nodes_at[after] |= bit
        self._levels |= 1 << after
