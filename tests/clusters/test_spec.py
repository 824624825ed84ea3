"""Whether a job fits a pool, and which limits cover it."""

import random

import pytest

from elastic.clusters.limits import ANY, Labels, Limit, LimitIndex
from elastic.clusters.spec import Pool, Resources


def test_an_amount_that_is_not_known_holds_nothing_back():
    assert Resources(6, cpus=50, memory_gb=300).per_node(4) == Resources(2, 13, 75)
    job = Resources(2, cpus=13, memory_gb=75)
    assert Pool("gpu", 8, 8).holds(job)
    assert Pool("gpu", 8, 8, cpus_per_node=1, memory_gb_per_node=1).holds(Resources(2))
    assert not Pool("gpu", 8, 8, cpus_per_node=12).holds(job)
    assert not Pool("gpu", 8, 8, memory_gb_per_node=64).holds(job)


@pytest.mark.parametrize(
    ("gpus", "nodes", "fits"),
    [(10, 0, True), (11, 0, False), (6, 3, True), (9, 3, False), (5, 1, False), (4, 4, False)],
)
def test_nodes_of_four_four_and_two_gpus(gpus, nodes, fits):
    assert Pool("gpu", 10, 4).holds(Resources(gpus), nodes) == fits


@pytest.mark.parametrize("seed", range(5))
def test_the_index_finds_the_limits_that_trying_each_would(seed):
    draw = random.Random(seed)

    def on():
        labels = draw.sample(Labels._fields, draw.randint(1, 3))
        return {one: tuple(draw.sample(["a", "B", "c", ANY], draw.randint(1, 2))) for one in labels}

    limits = [Limit(on(), max_gpus=1) for _ in range(60)]
    index, found = LimitIndex(limits), 0
    for _ in range(100):
        labels = Labels(*draw.choices(["", "A", "b", "d", "a,c"], k=5))
        shares = [(at, limit.share_of(labels)) for at, limit in enumerate(limits)]
        assert index.shares_of(labels) == [one for one in shares if one[1] is not None]
        found += len(index.shares_of(labels))
    assert found > 100
