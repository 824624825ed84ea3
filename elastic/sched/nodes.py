"""Which GPUs are free, and where a job would go."""

from collections.abc import Iterable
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
            self.release(((node, -count),))
            taken.append((node, count))
            if fitting:
                taken.sort()
                return tuple(taken)
            gpus -= count

    def take_spread(self, gpus: int, count: int) -> Placement:
        """Take GPUs on exactly `count` nodes, the fullest that will do. See `can_spread`."""
        taken, set_aside = [], []
        for left in range(count, 0, -1):
            share = -(-gpus // left)
            fitting = self._levels >> share
            level = share + (fitting & -fitting).bit_length() - 1
            nodes = self._nodes_at[level]
            node = (nodes & -nodes).bit_length() - 1
            held = level if level <= gpus - left else gpus - left + 1
            taken.append((node, held))
            gpus -= held
            if held < level and left > 1:  # hide the rest, so that the node is not picked twice
                set_aside.append((node, level - held))
                held = level
            self.release(((node, -held),))
        self.release(set_aside)
        taken.sort()
        return tuple(taken)

    def can_spread(self, gpus: int, count: int) -> bool:
        """Whether `count` nodes each have a GPU free, and `gpus` between them."""
        if count == 1:
            return gpus > 0 and self._levels >> gpus != 0
        levels, room, left = self._levels & ~1, 0, count
        while levels:
            level = levels.bit_length() - 1
            if (nodes := self._nodes_at[level].bit_count()) >= left:
                return 0 < count <= gpus <= room + level * left
            room, left, levels = room + level * nodes, left - nodes, levels ^ (1 << level)
        return False

    def take(self, placement: Placement) -> None:
        self.release([(node, -count) for node, count in placement])

    def release(self, placement: Iterable[tuple[int, int]]) -> None:
        nodes_at, free = self._nodes_at, self.free
        for node, count in placement:
            before, bit = free[node], 1 << node
            free[node] = after = before + count
            self.total_free += count
            nodes_at[before] = others = nodes_at[before] ^ bit
            if not others:
                self._levels ^= 1 << before
            if not (others := nodes_at[after]):
                self._levels |= 1 << after
            nodes_at[after] = others | bit
