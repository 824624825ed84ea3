import math
from random import Random

import pytest

from elastic.sched.policies.greedy.heap import Heap, HeapEntry


@pytest.mark.parametrize("seed", range(5))
def test_the_first_item_is_the_lowest_as_entries_move_between_heaps(seed):
    random, heaps = Random(seed), [Heap(), Heap()]
    entries, places = [HeapEntry(tie) for tie in range(40)], {}
    for _ in range(3000):
        entry = random.choice(entries)
        if random.random() < 0.4:
            entry.leave()
            places.pop(entry.tie, None)
        else:
            heap, key = places[entry.tie] = random.choice(heaps), float(random.randrange(12))
            heap.put(entry, key, entry.tie)
        for heap in heaps:
            held = sorted((key, tie) for tie, (owner, key) in places.items() if owner is heap)
            assert heap.lowest == (held[0][0] if held else math.inf)
            assert not held or heap.first() == held[0][1]


def test_an_emptied_heap_has_no_lowest_key():
    heap, entry = Heap(), HeapEntry(0)
    heap.put(entry, 1.0, "only")
    entry.leave()
    assert heap.lowest == math.inf
