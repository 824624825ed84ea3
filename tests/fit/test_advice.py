"""`chatty` takes 1 s a step on one GPU, 1.25 s on up to 4, and 2 s on two nodes of 4."""

from pathlib import Path

import pytest

from elastic.fit import advise, advise_between, fit, side_by_side
from elastic.profiles import Measurements, Point, ProfileStore


@pytest.fixture
def ask(toy_profiles):
    def ask_about(name="chatty", **options):
        defaults = {"samples": 360_000, "gpus": [1, 2, 4, 8], "price_per_gpu_hour": 3}
        return advise(ProfileStore(toy_profiles).load(name), **defaults | options)

    return ask_about


def test_each_count_is_priced_at_its_best_batch(ask):
    choices = ask(gpu_watts=400).choices
    assert [(c.gpus, c.nodes) for c in choices] == [(1, 1), (2, 1), (4, 1), (8, 2)]
    assert [c.batch for c in choices[1:]] == [200, 400, 800]
    four = choices[2]
    assert four.time_s.value == pytest.approx(360_000 / 400 * 1.25)
    assert four.speedup.value == pytest.approx(3.2, rel=0.01)
    assert four.efficiency.value == pytest.approx(0.8, rel=0.01)
    assert four.cost.value == pytest.approx(4 * 3 * 1125 / 3600)
    assert four.energy_kwh.value == pytest.approx(1.6 * 1125 / 3600)
    assert four.communication_share == pytest.approx(0.2)
    for estimate in (four.time_s, four.speedup, four.efficiency, four.cost, four.energy_kwh):
        assert estimate.low < estimate.value < estimate.high


@pytest.mark.parametrize(
    ("goal", "gpus", "met"),
    [
        ({}, 4, True),
        ({"deadline_s": 4000}, 1, True),
        ({"deadline_s": 1000}, 8, True),
        ({"deadline_s": 100}, 8, False),
        ({"budget": 4.5}, 4, True),
        ({"budget": 1}, 1, False),
        ({"min_efficiency": 0.9}, 1, True),
        ({"deadline_s": 1000, "budget": 4}, 4, False),
    ],
)
def test_one_count_is_recommended(ask, goal, gpus, met):
    pick = ask(**goal).recommendation
    assert (pick.gpus, pick.meets_goal) == (gpus, met)


def test_a_deadline_met_without_margin_says_so(ask):
    assert "but not at the slow end" in ask(deadline_s=901).recommendation.reason


def test_a_fixed_batch_stops_scaling_and_becomes_communication_bound(ask):
    advice = ask(min_batch=200, max_batch=200, gpus=[1, 2, 4, 8, 16])
    assert [(c.local_batch, c.passes) for c in advice.choices] == [
        (100, 2),
        (100, 1),
        (50, 1),
        (25, 1),
    ]
    assert [c.bound for c in advice.choices] == ["compute"] * 3 + ["communication"]
    assert advice.stops_helping_at == 4
    assert any("16 are left out" in assumption for assumption in advice.assumptions)


def test_a_noise_table_holds_the_batch_down_and_its_absence_is_stated(ask):
    assert ask("noisy").choices[2].batch < 120
    assert not any("noise table" in line for line in ask("noisy").assumptions)
    assert any("noise table" in line for line in ask("linear").assumptions)


def test_measured_power_and_waiting_for_data_are_used():
    points = [
        Point(gpus=1, local_batch=b, step_time=b / 100, data_time=0.4 * b / 100, power_w=180)
        for b in (16, 64)
    ]
    advice = advise(fit(Measurements(points=points)), samples=360_000, gpus=[1, 2])
    assert advice.choices[0].bound == "data loading"
    assert advice.choices[0].energy_kwh.value == pytest.approx(0.18, rel=0.01)
    assert advice.choices[1].basis == "assumed"
    assert not any("draw" in line for line in advice.assumptions)


def test_the_command_answers_first_and_gives_json(elastic, toy_profiles):
    command = "advise", "chatty", "--profiles", toy_profiles, "--samples", "3.6e5"
    assert elastic(
        *command, "--deadline", "0.4h", "--price", 2, "--currency", "EUR"
    ).out.startswith("Use 4 GPUs. That is predicted to take 18.8 min, and to cost €2.50.\n")
    assert elastic(*command, "--json").json["choices"][0]["time_s"].keys() == {
        "value",
        "low",
        "high",
    }
    for options, phrase in [
        (("--deadline", "soon"), "--deadline"),
        (("--epochs", 3), "both"),
        (("--min-efficiency", 80), "such as 0.8"),
        (("--batch", 3), "No allowed batch"),
        (("--batch", 0), "above zero"),
        (("--price", "nan"), "--price"),
    ]:
        assert elastic(*command, *options).refused(phrase)


def test_show_lists_profiles_and_gives_provenance(elastic, write):
    elastic("fit", write("mine.csv", "gpus,local_batch,step_time\n1,8,0.1\n"))
    write("profiles/broken.json", "{")
    listing = elastic("show", "--json")
    assert {p["name"]: p["bundled"] for p in listing.json}.items() >= {
        ("mine", False),
        ("t4-bert", True),
    }
    assert "broken.json" in listing.err
    assert "t4-bert" in elastic("show").out
    assert "Source: mine.csv" in elastic("show", "mine").out
    assert "Pollux" in elastic("show", "t4-bert").out


def profile_of(rows, name="p", parameters=None, **workload):
    """A row is GPUs, nodes, local batch, step time and, if any, more fields of a point."""
    points = [
        Point(gpus=g, nodes=n, local_batch=b, step_time=s, **(more[0] if more else {}))
        for g, n, b, s, *more in rows
    ]
    fields = {"model": "net", "dataset": "d", "synthetic_data": False, "precision": "fp32"}
    fields |= {"channels_last": False, "compile": False, "threads": 1, "loader_workers": 2}
    hardware = {"device": "cuda", "device_name": "A100", "backend": "nccl", "cpu_name": "c"}
    setup = {"workload": fields | workload, "hardware": hardware | {"cpu_cores": 8}, "versions": {}}
    return fit(Measurements(name=name, points=points, setup=setup, parameters=parameters))


def linear(sample_s, counts=(1, 2, 4), sync_s=0.01):
    return [
        (g, 1, b, b * sample_s + (sync_s if g > 1 else 0)) for g in counts for b in (16, 32, 64)
    ]


@pytest.mark.parametrize(
    "rows", [[(1, 1, 8, 0.5)], [(1, 1, 8, 0.5), (2, 1, 8, 0.42)], linear(0.01, (1, 2))]
)
def test_no_count_beyond_the_evidence_is_recommended_or_called_superlinear(rows):
    advice, most = advise(profile_of(rows), samples=1e6), rows[-1][0]
    assert advice.recommendation.gpus == most
    assert max(c.efficiency.high for c in advice.choices if c.gpus > most) <= 1 + 1e-9
    measured = rows[len(rows) // most - 1][3] / rows[-1][3]
    assert advice.chosen.efficiency.value == pytest.approx(measured, rel=0.01)


def test_what_might_meet_a_deadline_comes_with_the_measurement_that_would_settle_it(elastic):
    ProfileStore("profiles").save(profile_of(linear(0.01, (1, 2))))
    said = elastic("advise", "p", "--samples", 3.6e6, "--deadline", "2.4h", "--gpus", "1,2,8").out
    assert said.startswith("No run within the measurements meets the deadline of 144 min. 8 GPUs")
    assert "The nearest is 2 GPUs at batch 128." in said
    assert "8 GPUs might meet the goal" in said
    assert "To settle it, measure 8 GPUs at local batch 64." in said


def test_a_wait_for_data_that_was_not_measured_is_unknown(elastic):
    ProfileStore("profiles").save(profile_of(linear(0.01)))
    assert elastic("advise", "p", "--json").json["choices"][0]["data_share"] is None
    said = elastic("advise", "p").out
    assert "waiting for data is unknown" in said
    assert "bound by compute" not in said


def test_a_job_that_waits_for_data_is_told_what_to_try_and_what_to_doubt(elastic):
    rows = [(1, 1, b, b / 100, {"data_time": 0.75 * b / 100}) for b in (16, 32, 64)]
    (tip,) = advise(profile := profile_of(rows), samples=3600).tips
    assert (tip.kind, tip.speedup, tip.time_s) == (
        "loader_workers",
        pytest.approx(4),
        pytest.approx(9),
    )
    assert "about 8 a GPU, and not 2" in tip.action
    ProfileStore("profiles").save(profile)
    assert "may not scale at all on shared storage" in elastic("advise", "p").out
    assert "waiting for data" in elastic("show", "p").out


def test_a_job_that_communicates_is_told_what_to_try(ask):
    advice = ask(gpus=[4, 8], deadline_s=1000)
    tips = {tip.kind: tip for tip in advice.tips if "same GPUs" not in tip.action}
    # 1 s of compute and 1 s of communication, of which 0.25 s is there on one node too.
    assert tips["accumulation"].speedup == pytest.approx(4 * 2 / 5)
    assert tips["network"].speedup == pytest.approx(2 / (2 - 0.75 / 2))
    assert tips["fewer_nodes"].cost / advice.chosen.cost.value == pytest.approx(1.25 / 2)


def test_mixed_precision_is_a_tip_only_if_a_profile_of_the_same_model_shows_it():
    full = profile_of(linear(0.01), parameters=10**6)
    half, other = (profile_of(linear(0.004), "half", n, precision="bf16") for n in (10**6, 10**5))
    (tip,) = advise(full, gpus=[1], others=[full, half, other]).tips
    assert (tip.kind, tip.speedup) == ("precision", pytest.approx(2.5, rel=0.02))
    assert not advise(full, gpus=[1], others=[other]).tips


@pytest.fixture
def pair():
    """`fast` does 360,000 samples in half an hour of one GPU, and `slow` in an hour."""
    for name, sample_s in (("slow", 0.01), ("fast", 0.005)):
        ProfileStore("profiles").save(profile_of(linear(sample_s), name, 10**6, seq_len=128))
    return "slow", "fast"


@pytest.mark.parametrize(
    ("fast_price", "deadline", "winner", "gpus", "is_clear"),
    [
        (3, "2h", "slow", 1, True),
        (1.2, "2h", "fast", 1, True),
        (2.02, "2h", "slow", 1, False),
        (9, "10m", "fast", 4, True),
    ],
)
def test_the_cheapest_way_to_meet_a_deadline(
    elastic, pair, fast_price, deadline, winner, gpus, is_clear
):
    goal = (
        "--samples",
        360_000,
        "--deadline",
        deadline,
        "--price",
        "slow=1",
        "--price",
        f"fast={fast_price}",
    )
    found = elastic("advise", *pair, *goal, "--json").json
    pick = found["recommendation"]
    assert (pick["profile"], pick["gpus"], pick["is_clear"]) == (winner, gpus, is_clear)
    assert found["advice"][1]["choices"][0]["cost"]["value"] == pytest.approx(fast_price / 2)
    assert found["warnings"] == found["doubts"] == []
    assert ("do not separate" in elastic("advise", *pair, *goal).out) != is_clear


def test_speeds_side_by_side(elastic, pair):
    speeds = elastic("show", *pair, "--json").json["speeds"]
    assert [(one["profile"], one["gpus"]) for one in speeds[:3]] == [
        ("slow", 1),
        ("fast", 1),
        ("slow", 2),
    ]
    assert (
        speeds[1]["samples_per_s"]["value"],
        speeds[1]["against_first"]["value"],
    ) == pytest.approx((200, 2))
    said = elastic("show", *pair).out
    assert "On 1 GPU, fast is predicted to be 2.00 times" in said
    assert all(fact in said for fact in ("1,000,000", "128", "fp32", "A100"))


def test_a_comparison_warns_of_what_would_undo_it(elastic, pair):
    ProfileStore("profiles").save(profile_of(linear(0.01), "long", 2 * 10**6, seq_len=512))
    for command in ("show", "advise"):
        said = elastic(command, "slow", "long").out
        assert (
            "models of 1,000,000 and 2,000,000 parameters, and sequence lengths of 128 and 512"
            in said
        )
        assert (
            "Nothing shows that t4-bert and a100-bert"
            in elastic(command, "t4-bert", "a100-bert").out
        )
    assert "The price of fast is assumed" in elastic("advise", *pair, "--price", "slow=1").out
    assert elastic("advise", *pair, "--price", "fats=1").refused("Did you mean fast")
    assert elastic("show", "slow", "slow").refused("each only once")


@pytest.mark.parametrize("names", [["chatty"], ["chatty", "chatty-noisy"]])
def test_the_tip_of_a_faster_network_is_printed(elastic, toy_profiles, tmp_path, names):
    asked = "--profiles", toy_profiles, "--gpus", 8, "--batch", 800, "--samples", 360_000
    said = elastic("advise", *names, *asked, "--report", page := tmp_path / "advice.html").out
    tip = "twice as fast. Predicted: 1.23 times as fast, 12.2 min, at 19% less cost"
    assert tip in said
    assert tip in page.read_text()


def superlinear(name="p", **workload):
    """Two GPUs take a step 20% sooner than one, which is no evidence that eight do."""
    return profile_of([(1, 1, 16, 0.16), (2, 1, 16, 0.128)], name, 1000, **workload)


def test_a_cap_on_efficiency_is_not_offered_back_as_a_gain():
    twin = superlinear("half", precision="bf16")
    advice = advise(superlinear(), gpus=[8], others=[twin])
    assert advice.chosen.efficiency.value == pytest.approx(1)
    assert advice.tips == []


def test_speeds_side_by_side_are_capped_as_advice_is():
    speeds = side_by_side([superlinear(), profile_of(linear(0.01, (1, 8)), "wide")]).speeds
    rates = {one.gpus: one.samples_per_s.value for one in speeds if one.profile == "p"}
    assert rates == pytest.approx({1: 100, 2: 250, 4: 400, 8: 800})


def test_a_twin_with_no_noise_table_is_not_faster_for_that(toy_profiles):
    noise = ProfileStore(toy_profiles).load("noisy").noise
    full = profile_of(linear(0.01), parameters=10**6).model_copy(update={"noise": noise})
    half = profile_of(linear(0.005), "half", 10**6, precision="bf16")
    tips = advise(full, gpus=[1], min_batch=512, max_batch=512, others=[half]).tips
    assert [(tip.kind, tip.speedup) for tip in tips] == [("precision", pytest.approx(2))]


def test_a_comparison_warns_if_the_profiles_are_given_different_work(toy_profiles):
    small, large = (
        profile_of(linear(0.01), name, 10**6, epoch_samples=size)
        for name, size in (("small", 1000), ("large", 3000))
    )
    (warning,) = advise_between([small, large], epochs=2).warnings
    assert "2,000 samples for small and 6,000 samples for large" in warning
    assert advise_between([small, large], samples=2000).warnings == []
    noise = ProfileStore(toy_profiles).load("noisy").noise
    (warning,) = advise_between([small.model_copy(update={"noise": noise}), large]).warnings
    assert warning.startswith("With no noise table, large alone")


def test_a_comparison_names_its_work_and_the_profile_that_cannot_run(elastic, pair):
    assert "for 1,000,000 samples" in elastic("advise", *pair).out
    assert elastic("advise", *pair, "--batch", 3).refused("that slow measured, 16 to 64")


@pytest.mark.parametrize(
    ("counts", "gpus"), [((1, 4, 8, 16), "4,8"), ((1, 4, 8), "1,4,8,16,32,64")]
)
def test_a_dip_in_speed_is_called_neither_the_end_nor_a_gain(elastic, counts, gpus):
    """Eight GPUs are slower than four, and sixteen are faster than both."""
    rows = [(g, max(1, g // 4), b, b / 100 + (g > 4)) for g in counts for b in (16, 32, 64)]
    ProfileStore("profiles").save(profile_of(rows))
    said = elastic("advise", "p", "--gpus", gpus).out
    assert "stop helping" not in said
    assert "still help" not in said


def test_the_run_to_measure_is_the_cheapest_that_is_predicted_to_meet_the_deadline():
    advice = advise(profile_of([(1, 1, 4, 0.15)]), samples=1e6, deadline_s=7200)
    eight = next(choice for choice in advice.choices if choice.gpus == 8)
    assert eight.time_s.value < 7200 < eight.time_s.high
    assert advice.to_measure.gpus == 8


def test_transferred_advice_lists_the_network_that_it_rests_on():
    alone = Measurements(points=[Point(gpus=1, local_batch=b, step_time=b / 200) for b in (16, 64)])
    profile = fit(alone, like=profile_of(linear(0.01)), parameters=1000, networks=["pcie4"])
    advice = advise(profile, gpus=[1, 4])
    assert advice.choices[1].basis == "transferred"
    assert any("an all-reduce of 4,000 bytes over" in line for line in advice.assumptions)


def test_one_gpu_does_not_communicate():
    profile = profile_of([(1, 1, 8, 0.1, {"sync_time": 0.02, "data_time": 0.04})])
    run = advise(profile, gpus=[1]).chosen
    assert (run.communication_share, run.data_share) == (0, pytest.approx(0.4))


def test_a_doubt_about_the_network_names_the_nodes(elastic):
    ProfileStore("profiles").save(profile_of(linear(0.01)))
    said = elastic("advise", "p", "--gpus", 4, "--gpus-per-node", 1).out
    assert "The network was not measured for 4 GPUs on 4 nodes" in said


def test_one_count_of_several_gpus_does_not_show_what_bounds_a_step(elastic, write):
    header, rows = "gpus,nodes,local_batch,step_time\n", "4,1,8,0.2\n4,1,16,0.3\n"
    said = {}
    for name, table in (("one", rows), ("two", rows + "1,1,8,0.1\n")):
        elastic("fit", write(f"{name}.csv", header + table))
        said[name] = elastic("advise", name, "--report", f"{name}.html").out
    assert ["one count alone" in text for text in said.values()] == [True, False]
    assert ["Communication takes" in text for text in said.values()] == [False, True]
    assert ["time goes" in Path(f"{name}.html").read_text() for name in said] == [False, True]
