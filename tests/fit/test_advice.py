"""`chatty` takes 1 s a step on one GPU, 1.25 s on up to 4, and 2 s on two nodes of 4."""

import pytest

from elastic.fit import advise, fit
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
    assert elastic(*command, "--deadline", "0.4h").out.startswith("Use 4 GPUs at batch 400")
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
