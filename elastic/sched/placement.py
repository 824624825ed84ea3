"""Which GPUs are free, and where a job would go."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

Placement: TypeAlias = tuple[tuple[int, int], ...]
"""Pairs of a node and the GPUs held there, in the order of the nodes."""


class Nodes:
    """Free GPUs by node, indexed so that finding a placement does not loop over the cluster.

    A node's level is its free GPUs. Of nodes at one level, the lowest numbered is always taken.
    """

    __slots__ = ("_levels", "_marks", "_nodes_at", "free", "total_free")

    def __init__(self, sizes: Sequence[int]) -> None:
        self.free = list(sizes)
        self.total_free = sum(sizes)
        # Each level's last byte, which can be searched for at the speed of memory.
        self._marks = bytearray(size & 255 for size in sizes)
        self._nodes_at = [0] * (max(sizes) + 1)
        for size in sizes:
            self._nodes_at[size] += 1
        # Bit k is set if any node is at level k.
        self._levels = sum(1 << size for size in set(sizes))

    def take_packed(self, gpus: int) -> Placement:
        """Take GPUs on the fewest nodes: the emptiest, then the tightest fit for what is left."""
        if self._levels >> gpus:
            return (self._take_fitting(gpus, gpus),)
        taken: list[tuple[int, int]] = []
        while not self._levels >> gpus:
            level = self._levels.bit_length() - 1
            count = min(self._nodes_at[level], (gpus - 1) // level)
            taken += self._take_all_of(level, count)
            gpus -= level * count
        taken.append(self._take_fitting(gpus, gpus))
        taken.sort()
        return tuple(taken)

    def take_spread(self, gpus: int, count: int) -> Placement:
        """Take GPUs on exactly `count` nodes, the fullest that will do. See `can_spread`."""
        if count == 1:
            return (self._take_fitting(gpus, gpus),)
        taken, set_aside = [], []
        for left in range(count, 0, -1):
            # All of the node for now, so that it is not picked twice.
            node, level = self._take_fitting(-(-gpus // left), None)
            held = level if level <= gpus - left else gpus - left + 1
            taken.append((node, held))
            if held < level:
                set_aside.append((node, level - held))
            gpus -= held
        self.release(set_aside)
        taken.sort()
        return tuple(taken)

    def emptiest(self, gpus: int) -> dict[int, int]:
        """That many free GPUs, from the nodes that have the most."""
        found, levels = {}, self._levels & ~1
        while gpus and levels:
            level, node = levels.bit_length() - 1, -1
            for _ in range(min(self._nodes_at[level], -(-gpus // level))):
                node = self._find(level, node + 1)
                found[node] = min(level, gpus)
                gpus -= found[node]
            levels ^= 1 << level
        return found

    def can_spread(self, gpus: int, count: int) -> bool:
        """Whether `count` nodes each have a GPU free, and `gpus` between them."""
        if count == 1:
            return gpus > 0 and self._levels >> gpus != 0
        levels, room, left = self._levels & ~1, 0, count
        while levels:
            level = levels.bit_length() - 1
            if (nodes := self._nodes_at[level]) >= left:
                return 0 < count <= gpus <= room + level * left
            room, left, levels = room + level * nodes, left - nodes, levels ^ (1 << level)
        return False

    def take(self, placement: Iterable[tuple[int, int]]) -> None:
        self.release([(node, -count) for node, count in placement])

    def release(self, placement: Iterable[tuple[int, int]]) -> None:
        free, marks, nodes_at, total = self.free, self._marks, self._nodes_at, self.total_free
        for node, count in placement:
            before = free[node]
            free[node] = after = before + count
            marks[node] = after & 255
            total += count
            nodes_at[before] = others = nodes_at[before] - 1
            if not others:
                self._levels ^= 1 << before
            if not (others := nodes_at[after]):
                self._levels |= 1 << after
            nodes_at[after] = others + 1
        self.total_free = total

    def _find(self, level: int, start: int = 0) -> int:
        node = self._marks.index(level & 255, start)
        return node if self.free[node] == level else self._find(level, node + 1)

    def _take_fitting(self, least: int, gpus: int | None) -> tuple[int, int]:
        """So many GPUs, or all, of the fullest node that has at least `least`."""
        fitting = self._levels >> least
        level = least + (fitting & -fitting).bit_length() - 1
        node, gpus = self._find(level), gpus or level
        self.release(((node, -gpus),))
        return node, gpus

    def _take_all_of(self, level: int, count: int) -> list[tuple[int, int]]:
        """Of the first so many nodes at a level. A large job takes thousands at once."""
        free, marks, mark, taken, node = self.free, self._marks, level & 255, [], -1
        for _ in range(count):
            node += 1
            if free[node] != level and free[node := marks.index(mark, node)] != level:
                node = self._find(level, node)
            free[node] = marks[node] = 0
            taken.append((node, level))
        self.total_free -= level * count
        self._nodes_at[0] += count
        self._nodes_at[level] -= count
        self._levels = (self._levels | 1) ^ (0 if self._nodes_at[level] else 1 << level)
        return taken
