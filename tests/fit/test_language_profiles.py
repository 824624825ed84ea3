"""Profiles with an optimizer timed apart, GPUs that share a batch, or emulated points."""

import json
from pathlib import Path

import pytest

from elastic import InputError
from elastic.fit import advise, fit
from elastic.profiles import Measurements, Point, ProfileStore, read_measurements
from elastic.profiles.collectives import Collective
from elastic.profiles.measurements import Sharding
from elastic.sched import replay
from elastic.sched.policies import BUILT_IN
from elastic.traces import trace_from_columns

GB = 10**9


def of(points, **fields):
    return Measurements(name="m", points=[Point(**point) for point in points], **fields)


def one_gpu(**fields):
    """A pass takes 0.1 s a sample, and the optimizer 0.5 s."""
    return [{"gpus": 1, "local_batch": b, "step_time": 0.5 + b / 10, **fields} for b in (1, 2, 4)]


def test_accumulation_charges_the_optimizer_once_and_is_not_called_measured():
    apart, together = fit(of(one_gpu(optimizer_time=0.5))), fit(of(one_gpu()))
    assert apart.throughput(1, 1, 32) == pytest.approx(32 / (0.5 + 3.2))
    assert together.throughput(1, 1, 32) == pytest.approx(32 / (8 * 0.9))
    for profile in (apart, together):
        advice = advise(profile, gpus=[1], min_batch=32, max_batch=32)
        assert (advice.chosen.passes, advice.chosen.basis) == (8, "interpolated")
        assert ("not timed apart" in str(advice.assumptions)) == (profile is together)
    timed = fit(of(one_gpu(optimizer_time=0.5, passes=8)))
    assert advise(timed, gpus=[1], min_batch=32, max_batch=32).chosen.basis == "measured"


def test_uneven_batches_keep_their_throughput():
    profile = fit(of([{"gpus": 1, "local_batch": 4096, "mean_batch": 2.4, "step_time": 0.1}]))
    assert (profile.local_range, profile.throughput(1, 1, 2)) == ((2, 2), pytest.approx(24))


TP_TABLE = "GPUs,TP size,global_batch,step_time\n" + "".join(
    f"{gpus},3,{b * gpus // 3},{b / 10 + 0.02 * (gpus > 3)}\n" for gpus in (3, 6) for b in (1, 2, 4)
)


@pytest.fixture
def split(write):
    return fit(read_measurements(write("split.csv", TP_TABLE)), parameters=1e6)


def test_gpus_that_share_a_batch_count_it_once_and_grow_by_whole_replicas(split):
    assert split.throughput([3, 6], 1, [4, 8]) == pytest.approx([10, 8 / 0.42])
    advice = advise(split, gpus_per_node=6)
    assert [choice.gpus for choice in advice.choices] == [3, 6, 12, 24, 48]
    assert advice.choices[1].efficiency.value == pytest.approx(0.4 / 0.42)
    with pytest.raises(InputError, match="whole replicas of 3, so not on 4"):
        advise(split, gpus=[4])


def test_one_replica_does_not_show_that_several_communicate_for_free():
    points = [{"gpus": 2, "tp": 2, "local_batch": b, "step_time": b / 10} for b in (1, 2, 4)]
    found = fit(of(points), parameters=1e9, networks=["pcie4"]).predict(4, 1, 4)
    # Each GPU all-reduces its half of 4 GB with one other.
    assert (found.step_time, found.basis) == (pytest.approx(0.4 + 2 / 25.2, rel=1e-3), "assumed")


def test_a_script_that_spreads_one_replica_over_all_its_gpus_is_not_twice_as_fast():
    points = [
        {"gpus": gpus, "tp": gpus, "local_batch": b, "step_time": b / 10 * slowdown}
        for gpus, slowdown in [(1, 1), (2, 1.25)]
        for b in (2, 4, 8)
    ]
    profile = fit(of(points))
    assert profile.without_points().throughput(2, 1, 6) == pytest.approx(8, rel=0.05)
    assert advise(profile).recommendation.gpus == 1
    with pytest.raises(InputError, match="A profile has one layout"):
        fit(of([*points, {"gpus": 4, "local_batch": 2, "step_time": 1}]))


@pytest.mark.parametrize("policy", BUILT_IN)
def test_every_policy_gives_whole_replicas(split, policy):
    ProfileStore("profiles").save(split)
    columns = {"submit_time": [0, 50, 90], "duration": [900] * 3, "gpus": [3, 6, 3]}
    trace = trace_from_columns(**columns, profile=["split"] * 3, batch=[16] * 3, max_gpus=[16] * 3)
    decisions = []
    outcome = replay(trace, policy, gpus=16, on_decision=decisions.append)
    counts = {sum(dict(one.placement).values()) for one in decisions}
    assert outcome.metrics.completed == 3
    assert {count % 3 for count in counts} == {0}
    assert max(counts) > 6 or policy != "greedy"
    with pytest.raises(InputError, match="runs on whole replicas of 3"):
        replay(
            trace_from_columns(submit_time=[0], duration=[9], gpus=[4], profile=["split"]), policy
        )


def emulated(gpus, local_batch):
    """A second of compute a sample, of which the first 0.1 s can hide an all-gather of 8 GB."""
    nodes = max(1, gpus // 8)
    gather = Collective(
        kind="all_gather", size_bytes=8 * GB, gpus=gpus, nodes=nodes, start_s=0, needed_s=0.1
    )
    place = {"gpus": gpus, "nodes": nodes, "local_batch": local_batch, "basis": "emulated"}
    return place | {"step_time": local_batch + 99, "sync_time": 99, "collectives": [gather]}


@pytest.fixture(scope="module")
def large():
    points = [emulated(gpus, batch) for gpus in (8, 64) for batch in (1, 2, 4)]
    sizes = {"tokens_per_sample": 1000, "flops_per_sample": 4e14, "gradient_bytes": 8 * GB}
    measurements = of(points, sharding=Sharding.usual(8 * GB, 8 * GB), **sizes)
    return fit(measurements, networks=["nvlink-h100", "ethernet-100g"], gpu="h100")


def test_emulated_points_are_priced_on_the_network_that_is_named(large):
    found = large.predict([8, 64, 32, 512], [1, 8, 4, 64], 2)
    across_s = 1e-4 * 6 / 2 + 8 * 63 / 64 / 10
    assert found.step_time[:2] == pytest.approx([2, 2 + across_s - 0.1])
    assert found.step_time[2] == pytest.approx(2 + 8 * 31 / 32 / 10 - 0.1, rel=0.05)
    assert found.basis.tolist() == ["emulated"] * 3 + ["extrapolated"]
    assert found.high[1] > 2 + 3 * across_s - 0.1  # that link is known only by its line rate


def test_nothing_emulated_is_shown_as_measured(large, elastic):
    ProfileStore("profiles").save(large)
    advice = elastic("advise", "m", "--tokens", "1B", "--deadline", "12h", "--report", "a.html").out
    assert advice.startswith("Use 64 GPUs")
    assert "rests on one emulated rank" in advice
    assert "64 GPUs (emulated)" in elastic("show", "m", "--report", "b.html").out
    for page in ("a.html", "b.html"):
        text = Path(page).read_text()
        assert ("Rings are emulated" in text, "Dots are measured" in text) == (True, False)
    choices = elastic("advise", "m", "--json").json["choices"]
    assert {choice["basis"] for choice in choices} == {"emulated"}
    assert choices[0]["mfu"] == pytest.approx(400 / 989, rel=1e-3)


def test_a_real_run_takes_the_place_of_an_emulated_one():
    real = [{"gpus": 8, "local_batch": b, "step_time": 1.1 * b} for b in (1, 2)]
    profile = fit(of([*real, emulated(8, 2), emulated(64, 2)], gradient_bytes=GB))
    assert profile.predict([8, 8, 64], [1, 1, 8], [2, 1.5, 2]).basis.tolist() == [
        *("measured", "interpolated", "emulated")
    ]
    assert (profile.step_time(8, 1, 2), profile.measured_gpus) == (2.2, 8)


def test_a_table_takes_its_sizes_and_its_gpu_as_options(elastic, write):
    write("t.csv", "gpus,local_batch,step_time\n1,1,0.1\n1,2,0.2\n")
    assert elastic("fit", "t.csv").status == 0
    assert elastic("advise", "t", "--epochs", 2).refused("--epoch-samples")
    assert elastic("advise", "t", "--tokens", "1B").refused("--tokens-per-sample")
    assert (
        elastic("advise", "t", "--epochs", 2, "--epoch-samples", "3k", "--json").json["samples"]
        == 6000
    )

    sizes = "--tokens-per-sample", 1000, "--parameters", "1B", "--gpu", "A100-80GB"
    assert "6 a token" in elastic("fit", "t.csv", *sizes).out
    found = elastic("advise", "t", "--tokens", "1B", "--gpus", 1, "--json").json
    assert (found["samples"], found["choices"][0]["mfu"]) == (1e6, pytest.approx(60 / 312))
    write("at.csv", "gpus,local_batch\n1,2\n")
    assert elastic("predict", "t", "--at", "at.csv", "--json").json[0]["mfu"] == pytest.approx(
        60 / 312
    )
    assert elastic("fit", "t.csv", "--gpu", "h1000").refused("not a known type", "h100")


@pytest.fixture
def slow_alone():
    """Ten samples a second on one GPU, with small gradients."""
    points = [{"gpus": 1, "local_batch": b, "step_time": b / 10} for b in (1, 2, 4)]
    ProfileStore("profiles").save(fit(of(points), parameters=1e5))


@pytest.mark.usefixtures("slow_alone")
@pytest.mark.parametrize(("days", "rival"), [(29, 8), (1000, 256)])
def test_a_missed_deadline_is_the_headline_with_what_might_meet_it(elastic, days, rival):
    headline, *rest = elastic(
        "advise", "m", "--samples", days * 864e3, "--deadline", "7d"
    ).out.splitlines()
    assert headline.startswith("No run within the measurements meets the deadline of 7 days. ")
    assert f"{rival} GPUs might meet the goal" in headline
    assert not any(line.startswith("Use ") for line in rest)


@pytest.mark.usefixtures("slow_alone")
def test_validation_and_checkpoints_are_left_out_unless_their_share_is_given(elastic):
    asked = "advise", "m", "--samples", 900, "--gpus", 1
    assert "Validation and checkpoints are not in the time" in elastic(*asked).out
    for share in ("10%", "0.1"):
        found = json.loads(elastic(*asked, "--overhead", share, "--json").out)
        assert (found["samples"], found["choices"][0]["time_s"]["value"]) == (
            900,
            pytest.approx(100),
        )
    assert elastic(*asked, "--overhead", 10).refused("such as 10%")
