"""Scaling from one GPU, with made-up nccl-tests logs."""

from pathlib import Path

import numpy as np
import pytest
from toys import measurements

from elastic import InputError
from elastic.fit import fit
from elastic.fit.nccl import parse_nccl_log
from elastic.profiles import AllReduce, Measurements, Profile
from elastic.profiles.parallel import ParallelConfig

ONE_GPU = [(1, 1, 16, 0.1), (1, 1, 32, 0.2)]


def log(gpus, nodes, busbw, *, name=None, op="sum", root="-1", ratio=None, prefix=""):
    ratio = ratio or 2 * (gpus - 1) / gpus
    lines = [f"# Collective test starting: {name}"] if name else []
    lines += ["# nThread 1 nGpus 1 minBytes 0 maxBytes 1073741824", "# Using devices"]
    lines += [f"#  Rank {r:2} Pid 7 on host{r % nodes} device  0 [0x00] Card" for r in range(gpus)]
    lines += ["host0:7:7 [0] NCCL INFO Launch mode Parallel"]
    for size in (0, 2**20, 2**24, 2**28):
        time_us, algbw = (size * ratio / busbw / 1e3, busbw / ratio) if size else (9.0, 0)
        figures = f"{time_us:9.2f} {algbw:7.2f} {algbw * ratio:7.2f}    N/A"
        lines += [f"{size:12} {size // 4:12}  float {op:>6} {root:>5} {figures} {figures}"]
    return "".join(f"{prefix}{line}\n" for line in lines)


@pytest.mark.parametrize(
    "text",
    [
        log(4, 2, 30),
        log(4, 2, 30, root=""),
        log(4, 2, 30, prefix="[1,0]<stdout>:"),
        log(4, 2, 30, prefix="  0: ").replace("\n", "\r\n"),
        log(4, 2, 30).replace("-1 ", "-1 host0:7:9 [0] NCCL INFO comm ready\n"),
        log(8, 1, 9, name="all_gather_perf") + log(4, 2, 30, name="all_reduce_perf"),
        log(4, 2, 30) + log(4, 2, 9, ratio=3 / 4),
    ],
)
def test_every_layout_of_a_log_gives_the_all_reduce(text):
    timings = parse_nccl_log(Path("nccl.log"), text).timings
    assert [(t.gpus, t.nodes, t.size_bytes) for t in timings] == [
        (4, 2, 2**n) for n in (20, 24, 28)
    ]
    assert [t.busbw_gb_per_s for t in timings] == pytest.approx([30] * 3, rel=1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (log(8, 1, 30, op="", root="", ratio=7 / 8), "not an all-reduce"),
        (log(8, 1, 30, ratio=7 / 8), "not an all-reduce"),
        (log(2, 1, 30, root="0"), "not an all-reduce"),
        (log(2, 1, 30, op="none"), "not an all-reduce"),
        (log(2, 1, 30, name="reduce_perf"), "not an all-reduce"),
        (log(1, 1, 30, ratio=1), "one GPU"),
        (log(2, 1, 30).replace("Rank", "?"), "no Rank lines"),
        ("# nThread 1 nGpus 8\n", "no nccl-tests rows"),
    ],
)
def test_a_log_of_something_else_is_refused(text, message):
    with pytest.raises(InputError, match=f"nccl.log.*{message}"):
        parse_nccl_log(Path("nccl.log"), text)


def test_a_sharded_model_takes_the_all_gather_of_a_log_that_has_one(write):
    text = log(8, 1, 200, name="all_reduce_perf")
    text += log(8, 1, 100, name="all_gather_perf", op="none", ratio=7 / 8)
    options = {"parameters": 1e9, "networks": [write("node.log", text)]}
    plain, sharded = (fit(measurements(ONE_GPU), strategy=s, **options) for s in ("ddp", "fsdp"))
    assert plain.step_time(8, 1, 16) == pytest.approx(0.1 + 2 * 7 / 8 * 4 / 200, rel=1e-3)
    assert sharded.step_time(8, 1, 16) == pytest.approx(0.1 + 3 * 7 / 8 * 4 / 100, rel=1e-3)


@pytest.mark.parametrize(
    ("columns", "kind"), [({"op": "", "root": ""}, "all_gather"), ({}, "reduce_scatter")]
)
def test_a_log_with_no_name_shows_its_collective_by_its_columns(columns, kind):
    found = parse_nccl_log(Path("nccl.log"), log(8, 1, 30, ratio=7 / 8, **columns), [kind])
    assert [one.busbw_gb_per_s for one in found.timings] == pytest.approx([30] * 3, rel=1e-3)


def test_one_gpu_times_and_logs_predict_other_counts(write):
    logs = [write("node.log", log(8, 1, 200)), write("net.log", log(16, 2, 10))]
    profile = fit(measurements(ONE_GPU), networks=logs, parameters=25e6)
    prediction = profile.predict([4, 64], [1, 8], 32)
    # 100 MB, times 2 (n - 1) / n, over the bus bandwidth.
    assert prediction.step_time - 0.2 == pytest.approx([0.15 / 200, 0.196875 / 10], rel=0.01)
    assert prediction.basis.tolist() == ["assumed"] * 2
    assert "net.log" in profile.assumptions[1]


def test_bandwidth_that_grows_with_a_nodes_gpus_is_learned_and_scored(write):
    logs = [write(f"g{g}.log", log(2 * g, 2, 20 * g)) for g in (1, 2, 8)]
    profile = fit(measurements(ONE_GPU), networks=logs, parameters=25e6)
    assert profile.step_time(8, 2, 32) - 0.2 == pytest.approx(0.175 / 80, rel=0.01)
    assert profile.across_nodes.left_out_error < 0.01
    logs[1].write_text(log(4, 2, 10))
    assert (
        fit(measurements(ONE_GPU), networks=logs, parameters=25e6).across_nodes.left_out_error > 0.5
    )


def all_reduce_s(profile, gpus, nodes):
    return profile.step_time(gpus, nodes, 32) - 0.2


def test_each_node_count_keeps_its_own_bandwidth(write):
    logs = [write("few.log", log(8, 2, 160)), write("many.log", log(128, 32, 40))]
    fit(measurements(ONE_GPU), networks=logs, parameters=25e6).save("p.json")
    profile = Profile.load("p.json")
    # As timed; halfway between, in logarithms; and on along the same fall.
    gpus, busbw = np.array([8, 128, 32, 512]), np.array([160, 40, 80, 20])
    expected_s = 0.2 * (gpus - 1) / gpus / busbw
    assert all_reduce_s(profile, gpus, gpus // 4) == pytest.approx(expected_s, rel=0.01)
    timed, between = profile.across_nodes.error_factor(
        ParallelConfig([8, 32], [2, 8], 1).flattened()
    )
    assert 1.5 == timed < between


def test_a_node_count_with_one_log_borrows_how_the_gpus_a_node_matter(write):
    shapes = (2, 2, 20), (16, 2, 160), (128, 16, 80)
    logs = [write(f"{shape[0]}.log", log(*shape)) for shape in shapes]
    profile = fit(measurements(ONE_GPU), networks=logs, parameters=25e6)
    assert all_reduce_s(profile, 16, 16) == pytest.approx(0.1875 / 10, rel=0.01)


def test_another_runs_all_reduce_timings_serve_as_the_network():
    timings = [AllReduce.timed(2, 1, size, size / 5e9) for size in (10**6, 10**9)]
    Measurements(points=[], all_reduce=timings).save("cluster.measurements.json")
    profile = fit(measurements(ONE_GPU), networks=["cluster.measurements.json"], parameters=25e6)
    assert profile.step_time(2, 1, 32) == pytest.approx(0.2 + 0.1 / 5)


def test_presets_are_named_with_their_source_and_never_displace_measurements(elastic, write):
    table = write("m.csv", "gpus,local_batch,step_time\n1,32,0.2\n2,32,0.21\n")
    options = "--parameters", "25e6", "--network", "ethernet-10g", "--network", "nvlink-h100"
    inside, across = elastic("fit", table, *options, "--json").json[0]["assumptions"]
    assert "--network is not used" in inside
    assert "10 Gb/s Ethernet" in across
    assert elastic("fit", table, "--network", "pcie4").refused("--parameters")
    assert elastic("fit", table, "--network", "ethernet10g").refused("Did you mean ethernet-10g")
    assert elastic("fit", table, *options, "--network", "efa-t4").refused("two presets")
