"""A heap whose entries can be moved or taken out where they stand.

Quotes change far more often than they reach the top, so `heapq` would fill with stale ones.
"""

import math
from typing import Generic, TypeVar

from mypy_extensions import mypyc_attr

Item = TypeVar("Item")


@mypyc_attr(serializable=True)
class HeapEntry(Generic[Item]):
    """A place in one heap at a time. Of equal keys, the lower `tie` comes first."""

    __slots__ = ("at", "heap", "item", "key", "tie")

    def __init__(self, tie: int) -> None:
        self.key, self.tie, self.at = -math.inf, tie, 0
        # Only while it is in a heap, or an item that holds its own entries would never be freed.
        self.item: Item | None = None
        self.heap: Heap[Item] | None = None

    def leave(self) -> None:
        """Take this entry out of its heap, if it is in one."""
        if self.heap is not None:
            self.heap.remove(self)


@mypyc_attr(serializable=True)
class Heap(Generic[Item]):
    """A binary min-heap of items, each of which is reached through its `HeapEntry`."""

    __slots__ = ("_entries", "lowest")

    def __init__(self) -> None:
        self._entries: list[HeapEntry[Item]] = []
        self.lowest = math.inf
        """The lowest key, which is infinite if the heap is empty."""

    def first(self) -> Item:
        """The item with the lowest key."""
        item = self._entries[0].item
        assert item is not None
        return item

    def top(self, count: int) -> list[Item]:
        """So many items from the highest levels, in no order."""
        return [entry.item for entry in self._entries[:count] if entry.item is not None]

    def put(self, entry: HeapEntry[Item], key: float, item: Item) -> None:
        """Add an item under this key, or move its entry here from wherever it is."""
        if entry.heap is not self:
            entry.leave()
            entry.heap, entry.item, entry.at = self, item, len(self._entries)
            self._entries.append(entry)
        elif key == entry.key:
            return
        entry.key = key
        self._settle(entry, entry.at)

    def remove(self, entry: HeapEntry[Item]) -> None:
        """Take out an entry that is in this heap."""
        entry.heap = entry.item = None
        if (last := self._entries.pop()) is not entry:
            self._settle(last, entry.at)
        elif not entry.at:
            self.lowest = math.inf

    def _settle(self, entry: HeapEntry[Item], at: int) -> None:
        """Move an entry up or down from this place, to where it belongs."""
        entries, key, tie, began_at = self._entries, entry.key, entry.tie, at
        while at:
            other = entries[above := (at - 1) >> 1]
            if other.key < key or (other.key == key and other.tie < tie):
                break
            entries[at], other.at, at = other, at, above
        if at == began_at:
            size = len(entries)
            while (below := at + at + 1) < size:
                other = entries[below]
                if below + 1 < size:
                    right = entries[below + 1]
                    if right.key < other.key or (right.key == other.key and right.tie < other.tie):
                        other, below = right, below + 1
                if key < other.key or (key == other.key and tie < other.tie):
                    break
                entries[at], other.at, at = other, at, below
        entries[at], entry.at = entry, at
        self.lowest = entries[0].key
