"""The index of free GPUs, against a plain search of the nodes."""

import numpy as np
import pytest

from elastic.sched.placement import FreeGpus


def packed(free, gpus):
    taken = {}
    while (most := max(free)) < gpus:
        taken[node := free.index(most)] = most
        free[node], gpus = 0, gpus - most
    node = free.index(min(level for level in free if level >= gpus))
    free[node] -= gpus
    return tuple(sorted((taken | {node: gpus}).items()))


@pytest.mark.parametrize("size", [1, 4, 255, 256, 600])
def test_large_and_small_jobs_are_packed_as_a_plain_search_would(size):
    random, free = np.random.default_rng(size), [size] * 60 + [-(-size // 2)]
    nodes, held = FreeGpus(free), []
    for _ in range(1500):
        if held and (not sum(free) or random.random() < 0.45):
            nodes.release(placement := held.pop(random.integers(len(held))))
            for node, gpus in placement:
                free[node] += gpus
        else:
            gpus = int(random.integers(min(sum(free), random.choice([1, 30]) * size)) + 1)
            assert sum(nodes.emptiest(gpus).values()) == gpus
            held.append(nodes.take_packed(gpus))
            assert held[-1] == packed(free, gpus)
        assert (nodes.by_node, nodes.total) == (free, sum(free))
