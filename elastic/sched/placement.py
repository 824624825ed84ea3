"""The free GPUs of a pool's nodes, and best-fit placement on them."""

from bisect import insort
from collections.abc import Iterable, Sequence
from typing import Final, TypeAlias

from mypy_extensions import mypyc_attr

Placement: TypeAlias = tuple[tuple[int, int], ...]
"""Pairs of a node and the GPUs held there, in the order of the nodes."""
_NodeRange: TypeAlias = tuple[int, int, int]
"""The first of some neighbouring nodes, the one after the last, and the GPUs taken on each."""

_FEW_NODES: Final = 8
"""Up to so many nodes are quicker to take one by one than in ranges."""


@mypyc_attr(serializable=True)
class FreeGpus:
    """Free GPUs by node, indexed so that finding a placement does not loop over the cluster.

    A node's **level** is its count of free GPUs. Of the nodes at one level, the lowest numbered is
    always taken first.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        self.by_node = list(sizes)
        self.total = sum(sizes)
        self._level_bytes = bytearray([size & 255 for size in sizes])
        """The low byte of each node's level, which can be searched at the speed of memory."""
        self._nodes_at = [0] * (max(sizes) + 1)
        """The count of nodes at each level."""
        for size in sizes:
            self._nodes_at[size] += 1
        self._levels = sum([1 << size for size in set(sizes)])
        """Bit k is set if a node is at level k. So `_levels >> k` is true if one has k or more."""
        self._ranges: dict[tuple[int, int], tuple[Placement, list[_NodeRange]]] = {}
        """Each large placement and its ranges, by its first pair, so that it is freed quickly."""
        self._pairs: dict[int, list[tuple[int, int]]] = {}
        """For each level, `(node, level)` for every node. Large placements are slices of these."""

    def take_packed(self, gpus: int) -> Placement:
        """Take GPUs on the fewest nodes: the emptiest, then the tightest fit for what is left."""
        if self._levels >> gpus:
            return (self._take_best_fit(gpus),)
        if gpus > _FEW_NODES * (self._levels.bit_length() - 1):
            return self._take_packed_in_ranges(gpus)
        taken: list[tuple[int, int]] = []
        while gpus:
            held = min(gpus, self._levels.bit_length() - 1)
            taken.append(self._take_best_fit(held))
            gpus -= held
        return tuple(sorted(taken))

    def take_spread(self, gpus: int, nodes: int, *, evenly: bool = False) -> Placement:
        """Take GPUs on exactly so many nodes, the fullest that will do. See `can_spread`."""
        if nodes == 1:
            return (self._take_best_fit(gpus),)
        taken, surplus = [], []
        for nodes_left in range(nodes, 0, -1):
            share = -(-gpus // nodes_left)
            node = self._best_fit(share)
            level = self.by_node[node]
            held = share if evenly else min(level, gpus - nodes_left + 1)
            self._add(node, -level)  # all of it for now, so that it is not picked twice
            taken.append((node, held))
            if held < level:
                surplus.append((node, level - held))
            gpus -= held
        self.release(surplus)
        return tuple(sorted(taken))

    def take_even(self, gpus: int, nodes: int) -> Placement:
        """Take GPUs in even shares on so many nodes. If they are not free, take none."""
        share, larger = divmod(gpus, nodes)
        if sum(self._nodes_at[share + 1 :]) < larger or sum(self._nodes_at[share:]) < nodes:
            return ()
        return self.take_spread(gpus, nodes, evenly=True)

    def emptiest(self, gpus: int) -> dict[int, int]:
        """Find so many free GPUs, by node, on the nodes that have the most. None is taken."""
        found, levels = {}, self._levels & ~1
        while gpus and levels:
            level, node = levels.bit_length() - 1, -1
            for _ in range(min(self._nodes_at[level], -(-gpus // level))):
                node = self._first_at(level, node + 1)
                found[node] = min(level, gpus)
                gpus -= found[node]
            levels ^= 1 << level
        return found

    def can_spread(self, gpus: int, nodes: int) -> bool:
        """Whether so many nodes each have a GPU free, and `gpus` between them."""
        if nodes == 1:
            return gpus > 0 and self._levels >> gpus != 0
        levels, room, nodes_left = self._levels & ~1, 0, nodes
        while levels:
            level = levels.bit_length() - 1
            if self._nodes_at[level] >= nodes_left:
                return 0 < nodes <= gpus <= room + level * nodes_left
            room += level * self._nodes_at[level]
            nodes_left -= self._nodes_at[level]
            levels ^= 1 << level
        return False

    def take(self, placement: Iterable[tuple[int, int]]) -> None:
        """Take the given GPUs on each node, which must be free."""
        for node, gpus in placement:
            self._add(node, -gpus)

    def release(self, placement: Sequence[tuple[int, int]]) -> None:
        """Free the given GPUs on each node."""
        if len(placement) > _FEW_NODES and self._ranges:
            placement = self._release_ranges(placement)
        for node, gpus in placement:
            self._add(node, gpus)

    def _first_at(self, level: int, start: int = 0) -> int:
        """The first node at this level, from `start` on."""
        node = self._level_bytes.index(level & 255, start)
        return node if self.by_node[node] == level else self._first_at(level, node + 1)

    def _best_fit(self, gpus: int) -> int:
        """The fullest node that has so many GPUs free."""
        fitting = self._levels >> gpus
        lowest_bit = fitting & -fitting
        return self._first_at(gpus + lowest_bit.bit_length() - 1)

    def _take_best_fit(self, gpus: int) -> tuple[int, int]:
        node = self._best_fit(gpus)
        self._add(node, -gpus)
        return node, gpus

    def _add(self, node: int, gpus: int) -> None:
        before = self.by_node[node]
        self.by_node[node] = after = before + gpus
        self._level_bytes[node] = after & 255
        self._recount(1, before, after)

    def _recount(self, nodes: int, before: int, after: int) -> None:
        """Record that so many nodes have gone from one level to another."""
        self.total += nodes * (after - before)
        self._nodes_at[before] -= nodes
        self._nodes_at[after] += nodes
        if not self._nodes_at[before]:
            self._levels ^= 1 << before
        self._levels |= 1 << after

    # A job on a supercomputer takes thousands of nodes. They go, and come back, in ranges.

    def _take_packed_in_ranges(self, gpus: int) -> Placement:
        taken: list[tuple[int, int]] = []
        ranges: list[_NodeRange] = []
        while not self._levels >> gpus:
            level = self._levels.bit_length() - 1
            nodes = min(self._nodes_at[level], (gpus - 1) // level)
            ranges += self._take_whole_nodes(level, nodes, taken)
            gpus -= level * nodes
        if ranges[0][2] != ranges[-1][2]:  # ranges of one level are in order already
            taken.sort()
        last_node, _ = last = self._take_best_fit(gpus)
        insort(taken, last)
        placement = tuple(taken)
        self._ranges[placement[0]] = placement, [*ranges, (last_node, last_node + 1, gpus)]
        return placement

    def _take_whole_nodes(
        self, level: int, nodes: int, taken: list[tuple[int, int]]
    ) -> list[_NodeRange]:
        """Take the first so many nodes at a level, add them to `taken`, and return their ranges."""
        if level not in self._pairs:
            self._pairs[level] = [(node, level) for node in range(len(self.by_node))]
        self._recount(nodes, level, 0)
        pairs, level_byte = self._pairs[level], bytes([level & 255])
        are_bytes_exact = len(self._nodes_at) <= 256
        ranges, stop = [], 0
        while nodes:
            start = self._first_at(level, stop)
            ahead = self._level_bytes[start : start + (nodes if are_bytes_exact else 1)]
            length = len(ahead) - len(ahead.lstrip(level_byte))
            stop = start + length
            self._level_bytes[start:stop] = zeros = bytes(length)
            self.by_node[start:stop] = zeros
            taken += pairs[start:stop]
            ranges.append((start, stop, level))
            nodes -= length
        return ranges

    def _release_ranges(self, placement: Sequence[tuple[int, int]]) -> Sequence[tuple[int, int]]:
        """Free a large placement's ranges of full nodes, and return the rest of it."""
        known, ranges = self._ranges.pop(placement[0], ((), []))
        if known is not placement:
            return placement
        rest: list[tuple[int, int]] = []
        for start, stop, gpus in ranges:
            if any(self.by_node[start:stop]):
                rest += [(node, gpus) for node in range(start, stop)]
            else:
                self.by_node[start:stop] = [gpus] * (stop - start)
                self._level_bytes[start:stop] = bytes([gpus & 255]) * (stop - start)
                self._recount(stop - start, 0, gpus)
        return rest
