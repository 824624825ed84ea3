"""Which GPUs are free, and where a job would go."""

from bisect import insort
from collections.abc import Iterable, Sequence
from typing import Final, TypeAlias

from mypy_extensions import mypyc_attr

Placement: TypeAlias = tuple[tuple[int, int], ...]
"""Pairs of a node and the GPUs held there, in the order of the nodes."""
_Run: TypeAlias = tuple[int, int, int]
"""The first of some neighbouring nodes, the one after the last, and the GPUs taken on each."""

_FEW_NODES: Final = 8
"""So many are quicker to take one by one than in runs."""


@mypyc_attr(serializable=True)
class FreeGpus:
    """Free GPUs by node, indexed so that finding a placement does not loop over the cluster.

    A node's level is its free GPUs. Of nodes at one level, the lowest numbered is always taken.
    """

    __slots__ = ("_levels", "_marks", "_nodes_at", "_pairs", "_runs", "by_node", "total")

    def __init__(self, sizes: Sequence[int]) -> None:
        self.by_node = list(sizes)
        self.total = sum(sizes)
        # Each level's last byte, which can be searched for at the speed of memory.
        self._marks = bytearray([size & 255 for size in sizes])
        self._nodes_at = [0] * (max(sizes) + 1)
        for size in sizes:
            self._nodes_at[size] += 1
        # Bit k is set if any node is at level k.
        self._levels = sum([1 << size for size in set(sizes)])
        # A large job takes thousands of nodes. They go, and come back, in runs of neighbours.
        self._runs: dict[tuple[int, int], tuple[Placement, list[_Run]]] = {}
        self._pairs: dict[int, list[tuple[int, int]]] = {}

    def take_packed(self, gpus: int) -> Placement:
        """Take GPUs on the fewest nodes: the emptiest, then the tightest fit for what is left."""
        if self._levels >> gpus:
            return (self._take_fitting(gpus, gpus),)
        taken: list[tuple[int, int]] = []
        if gpus <= _FEW_NODES * (self._levels.bit_length() - 1):
            while not self._levels >> gpus:
                level = self._levels.bit_length() - 1
                taken.append(self._take_fitting(level, level))
                gpus -= level
            return tuple(sorted([*taken, self._take_fitting(gpus, gpus)]))
        runs: list[_Run] = []
        while not self._levels >> gpus:
            level = self._levels.bit_length() - 1
            count = min(self._nodes_at[level], (gpus - 1) // level)
            runs += self._take_all_of(level, count, taken)
            gpus -= level * count
        taken.append(last := self._take_fitting(gpus, gpus))
        # Runs of one level are already in order, and sorting thousands of pairs is slow.
        if runs[0][2] == runs[-1][2]:
            insort(taken, taken.pop())
        else:
            taken.sort()
        placement = tuple(taken)
        self._runs[placement[0]] = placement, [*runs, (last[0], last[0] + 1, gpus)]
        return placement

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

    def take_even(self, gpus: int, count: int) -> Placement:
        """Take GPUs in even shares on `count` nodes, the fullest that will do; or else none."""
        share, larger = divmod(gpus, count)
        if sum(self._nodes_at[share + 1 :]) < larger or sum(self._nodes_at[share:]) < count:
            return ()
        if count == 1:
            return (self._take_fitting(gpus, gpus),)
        # All of each node for now, so that none is picked twice.
        whole = [self._take_fitting(share + (at < larger), None) for at in range(count)]
        taken = [(node, share + (at < larger)) for at, (node, _) in enumerate(whole)]
        self.release([(node, level - taken[at][1]) for at, (node, level) in enumerate(whole)])
        return tuple(sorted(taken))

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

    def release(self, placement: Sequence[tuple[int, int]]) -> None:
        if len(placement) > _FEW_NODES and self._runs:
            placement = self._release_runs(placement)
        free, marks, nodes_at, total = self.by_node, self._marks, self._nodes_at, self.total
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
        self.total = total

    def _find(self, level: int, start: int = 0) -> int:
        node = self._marks.index(level & 255, start)
        return node if self.by_node[node] == level else self._find(level, node + 1)

    def _take_fitting(self, least: int, gpus: int | None) -> tuple[int, int]:
        """So many GPUs, or all, of the fullest node that has at least `least`."""
        fitting = self._levels >> least
        level = least + (fitting & -fitting).bit_length() - 1
        free, nodes_at = self.by_node, self._nodes_at
        if free[node := self._marks.index(level & 255)] != level:
            node = self._find(level, node)
        gpus = gpus or level
        free[node] = after = level - gpus
        self._marks[node] = after & 255
        self.total -= gpus
        nodes_at[level] = others = nodes_at[level] - 1
        nodes_at[after] += 1
        self._levels = (self._levels if others else self._levels ^ 1 << level) | 1 << after
        return node, gpus

    def _take_all_of(self, level: int, count: int, taken: list[tuple[int, int]]) -> list[_Run]:
        """Of the first so many nodes at a level, which are added to `taken`."""
        if level not in self._pairs:
            self._pairs[level] = [(node, level) for node in range(len(self.by_node))]
        free, marks, pairs, mark = (
            self.by_node,
            self._marks,
            self._pairs[level],
            bytes([level & 255]),
        )
        runs, stop, left, are_marks_exact = [], 0, count, len(self._nodes_at) <= 256
        while left:
            start = self._find(level, stop)
            ahead = marks[start : start + (left if are_marks_exact else 1)]
            nodes = len(ahead) - len(ahead.lstrip(mark))
            stop, left = start + nodes, left - nodes
            marks[start:stop] = zeros = bytes(nodes)
            free[start:stop] = zeros
            taken += pairs[start:stop]
            runs.append((start, stop, level))
        self._recount(count, level, 0)
        return runs

    def _release_runs(self, placement: Sequence[tuple[int, int]]) -> Sequence[tuple[int, int]]:
        """Gives what is left to release: the nodes that other jobs have freed GPUs on since."""
        known, runs = self._runs.pop(placement[0], ((), []))
        if known is not placement:
            return placement
        free, marks, rest = self.by_node, self._marks, list[tuple[int, int]]()
        counts: dict[int, int] = {}
        for start, stop, gpus in runs:
            if any(free[start:stop]):
                rest += [(node, gpus) for node in range(start, stop)]
            else:
                free[start:stop] = [gpus] * (nodes := stop - start)
                marks[start:stop] = bytes([gpus & 255]) * nodes
                counts[gpus] = counts.get(gpus, 0) + nodes
        for gpus, nodes in counts.items():
            self._recount(nodes, 0, gpus)
        return rest

    def _recount(self, nodes: int, before: int, after: int) -> None:
        """So many nodes have gone from one level to another."""
        self.total += nodes * (after - before)
        self._nodes_at[before] -= nodes
        self._nodes_at[after] += nodes
        self._levels = self._levels ^ (0 if self._nodes_at[before] else 1 << before) | 1 << after
