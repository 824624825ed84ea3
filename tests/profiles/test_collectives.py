"""The network model's other collectives, and the overlap of a step's, worked by hand."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastic.profiles.collectives import Collective, exposed_s
from elastic.profiles.gpu_types import gpu_type_of
from elastic.profiles.link import Link
from elastic.profiles.parallel import ParallelConfig


def at(start_s, needed_s):
    return Collective(kind="all_reduce", size_bytes=1, gpus=8, start_s=start_s, needed_s=needed_s)


@pytest.mark.parametrize(
    ("moments", "times_s", "expected_s"),
    [
        ([(1, 1), (2, 2)], [3, 4], 7),  # each blocks
        ([(0, 5)], [3], 0),
        ([(0, 5)], [8], 3),
        ([(1, 4), (2, 4), (4, 4)], [2, 2, 1], 2),  # DDP's buckets queue, and the last is bare
        ([(0, 0), (0, 3), (3, 6)], [2, 2, 5], 4),  # FSDP gathers each layer during the one before
    ],
)
def test_a_step_waits_only_for_what_compute_does_not_hide(moments, times_s, expected_s):
    assert exposed_s([at(*pair) for pair in moments], times_s) == expected_s


@given(st.lists(st.tuples(*[st.integers(0, 20)] * 3), min_size=1, max_size=12))
def test_the_wait_is_at_most_all_of_the_time_and_at_least_what_outlasts_compute(rows):
    collectives = [at(start, start + slack) for start, slack, _ in rows]
    times_s = [time_s for *_, time_s in rows]
    compute_s = max(one.needed_s for one in collectives)
    assert sum(times_s) - compute_s <= exposed_s(collectives, times_s) <= sum(times_s)


@pytest.mark.parametrize(
    ("kind", "group", "is_ring", "expected_s"),
    [
        ("all_reduce", {}, False, 3 + 14 / 80),
        ("all_gather", {}, False, 1.5 + 7 / 80),
        ("reduce_scatter", {}, True, 7 + 7 / 80),
        ("broadcast", {}, False, 1.5 + 8 / 80),
        # One rank on each of 8 nodes, beside seven more such groups.
        ("all_gather", {"nodes": 8}, True, 7 + 7 / 10),
        ("all_to_all", {"gpus": 16, "nodes": 2}, True, 15 + 7.5 / 10),
    ],
)
def test_each_collective_pays_its_latencies_and_its_bytes(kind, group, is_ring, expected_s):
    link = Link(
        source="", latency_s=1, is_ring=is_ring, gpus_per_node=[8], busbw_gb_per_s=[80], doubt=1
    )
    rows = ParallelConfig(**{"gpus": 8, "nodes": 1, "local_batch": 1} | group).flattened()
    assert link.collective_s(kind, 8e9, rows, gpus_per_node=8) == pytest.approx([expected_s])


@pytest.mark.parametrize(
    ("name", "peak_tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("Tesla T4", 65),
        ("NVIDIA L40S", 362),
        ("NVIDIA L40", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("AMD EPYC", None),
    ],
)
def test_a_card_is_known_by_whole_words_of_its_name(name, peak_tflops):
    assert getattr(gpu_type_of(name), "peak_tflops", None) == peak_tflops
