"""Each rule against its documentation, agents built to fail, and the leaderboard."""

import json
import sys
from pathlib import Path

import pytest
from gymnasium.utils.env_checker import check_env

from elastic.bench import Action, Agent, Observation, Terms, bench, workload_named
from elastic.bench.agents.rules import Hpa, Spark
from elastic.bench.env import AutoscalingEnv
from elastic.bench.leaderboard import estimate, estimate_if_known, holm, paired_p
from elastic.compare import Execution

HERE = Execution(workers=1)
SHORT = [workload_named("queries", {"hours": 0.5})]
QUICK = ("bench", "--classes", "queries", "--hours", 0.3, "--seeds", 2, "--workers", 1)
QUICK += ("--no-reference",)


def seen(time_s, workers, *, size=None, utilisation=1.0, demand=0, interval_s=15):
    busy = min(workers, demand)
    return Observation(
        time_s, workers, size or workers, busy, utilisation, demand, (), (), Terms(interval_s)
    )


@pytest.mark.parametrize(
    ("target", "now", "size"),
    [
        (0.5, seen(0, 10, utilisation=0.9), 18),
        (0.5, seen(0, 10, utilisation=0.54), 10),  # within the tolerance
        (0.1, seen(0, 10), 20),  # at most double
        (0.1, seen(0, 2), 6),  # or four more
        (0.5, seen(0, 10, size=19), 19),  # pods that are not ready count as idle
        (0.25, seen(0, 10, size=25), 40),
    ],
)
def test_hpa_goes_up(target, now, size):
    assert Hpa(target).decide(now).target == size


def test_hpa_goes_down_to_the_highest_recommendation_of_five_minutes():
    hpa, size, sizes = Hpa(0.5), 10, {}
    for time_s in range(0, 500, 15):
        busy = 3 if time_s <= 90 else 1
        sizes[time_s] = size = hpa.decide(seen(time_s, size, utilisation=busy / size)).target
    assert [sizes[time_s] for time_s in (285, 300, 375, 390)] == [10, 6, 6, 2]


def test_spark_asks_for_one_two_four_up_to_the_tasks():
    spark, sizes = Spark(), [1]
    for time_s in range(5):
        sizes.append(spark.decide(seen(time_s, 1, size=sizes[-1], demand=12, interval_s=1)).target)
    assert sizes == [1, 2, 4, 8, 12, 12]
    assert Spark(allocation_ratio=0.5).decide(seen(0, 1, demand=12)).target == 6
    assert spark.decide(seen(5, 1, size=12, demand=3)).target == 3


def test_spark_lets_each_executor_go_after_a_minute_idle():
    spark, size, sizes = Spark(min_executors=3), 10, []
    for time_s, demand in zip(range(0, 120, 15), [10, 6, 6, 1, 1, 1, 1, 1], strict=True):
        sizes.append(size := spark.decide(seen(time_s, size, demand=demand)).target)
    assert sizes == [10, 10, 10, 10, 10, 6, 6, 3]


class Honest(Agent):
    reason = "it follows demand"

    def decide(self, seen):
        return Action.towards(seen.demand + 5, seen, self.reason)


class Liar(Honest):
    reason = "utilisation says so"


class HalfLiar(Honest):
    reason = "demand and deadlines say so"


class Flapper(Agent):
    def decide(self, seen):
        return Action.towards(40 if seen.time_s // 90 % 2 else 4, seen, "")


class Sluggish(Agent):
    def decide(self, seen):
        return Action.towards(seen.history[-5:][0].demand + 5, seen, "")


class Miser(Agent):
    def decide(self, seen):
        return Action.towards(1, seen, "")


class Spendthrift(Agent):
    def decide(self, seen):
        return Action.towards(256, seen, "")


@pytest.mark.slow
def test_an_agent_built_to_fail_an_axis_does():
    agents = [Honest, Liar, HalfLiar, Flapper, Sluggish, Miser, Spendthrift, "random", "hpa"]
    of = {
        entry.agent: entry.mean for entry in bench(agents, SHORT, seeds=2, execution=HERE).entries
    }
    faithful = [
        of[name]("interpretability", "faithfulness") for name in ("Honest", "HalfLiar", "Liar")
    ]
    assert faithful == [1, 0.5, 0]
    assert [of[name]("interpretability", "with_reason") for name in ("Honest", "Miser")] == [1, 0]
    assert of["random"]("interpretability", "consistency") < 0.5
    assert of["Honest"]("interpretability", "consistency") == 1
    flapping, calm = (of[n]("oscillation", "reversals_per_hour") for n in ("Flapper", "hpa"))
    assert flapping > 35 > 1.5 * calm
    assert (
        of["Sluggish"]("responsiveness", "up_action_s")
        > of["Honest"]("responsiveness", "up_action_s")
        == 0
    )
    assert of["Miser"]("responsiveness", "answered") == 0
    assert of["Miser"]("sla", "attainment") < 0.2 < 0.9 < of["Spendthrift"]("sla", "attainment")
    assert of["Spendthrift"]("cost", "total") > 3 * of["Honest"]("cost", "total")


def test_probes_change_no_result():
    class Counter(Agent):
        calls = 0

        def decide(self, seen):
            self.calls += 1
            assert self.calls == 1 + seen.time_s / 15 or self.calls == 2 + seen.time_s / 15
            return Action.towards(self.calls, seen, "demand")

    assert bench([Counter], SHORT, seeds=1, execution=HERE).failures == []


FAULTY = """
from elastic.bench import Action, Agent
class Raises(Agent):
    def decide(self, seen): return Action.towards(1 // (seen.time_s < 60), seen, "")
class Exits(Agent):
    def __init__(self): raise SystemExit
    def decide(self, seen): pass
class Nothing(Agent):
    def decide(self, seen): pass
class Vast(Agent):
    def decide(self, seen): return Action("up", 10**9)
class Owing(Agent):
    spent = -5
    def decide(self, seen): return print("noise") or Action("hold", seen.size)
class Confused(Agent):
    def decide(self, seen): return Action("down", seen.size + 1)
"""


def test_a_faulty_agent_fails_its_own_runs(elastic, write, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    write("faulty.py", FAULTY)
    told = {
        "Raises": "at 60 s, it raised ZeroDivisionError",
        "Exits": "SystemExit",
        "Nothing": "it returned None",
        "Vast": "not a count from 1 to 256",
        "Owing": "not a number of 0 or more",
        "Confused": "it said 'down'",
    }
    found = elastic(
        *QUICK, "--json", "--agents", "spark," + ",".join(f"faulty:{name}" for name in told)
    )
    assert [entry["agent"] for entry in found.json["entries"]] == ["spark"]
    assert len(found.json["failures"]) == 12
    assert [text for text in [*told.values(), "(in decide, line 4)"] if text not in found.err] == []
    assert elastic(*QUICK, "--agents", "faulty:Nothing").status == 1


@pytest.mark.slow
def test_the_leaderboard_has_every_class_and_axis(elastic):
    found = elastic(
        "bench", "--hours", 0.7, "--seeds", 1, "--workers", 1, "--json", "--report", "b.html"
    ).json
    assert found["classes"] == ["etl", "queries", "training", "graph", "streaming", "mixed"]
    assert found["axes"] == ["cost", "sla", "responsiveness", "oscillation", "interpretability"]
    assert len(found["runs"]) == len(found["entries"]) == 5 * len(found["references"]) == 30
    assert all(set(found["axes"]) < set(run) for run in found["runs"])
    assert "Workload: graph" in Path("b.html").read_text()


def test_paired_tests_find_a_steady_difference():
    found = bench(
        ["spark", Spendthrift],
        [workload_named("queries", {"hours": 0.2})],
        execution=HERE,
        reference=False,
    )
    versus = found.entries[1].versus
    assert (versus.rule, versus.cost_p) == ("spark", pytest.approx(2 / 2**10))
    assert 1 < versus.cost_change.low < versus.cost_change.mean < versus.cost_change.high


def test_statistics():
    assert holm([0.01, 0.04, 0.03, 0.5]) == pytest.approx([0.04, 0.09, 0.09, 0.5])
    assert paired_p([2, 3, 4, 5, 6], [1] * 5) == 2 / 2**5
    assert paired_p([1, 1], [1, 1]) == 1
    assert (estimate_if_known([None]), estimate_if_known([3, None, 3]).high) == (None, 3)
    skewed = estimate([1, 1, 1, 2, 2, 2, 3, 3, 4, 21])
    assert skewed.high - 4 > 2 * (4 - skewed.low) > 0


@pytest.mark.slow
def test_tuning_beats_the_defaults_and_is_used(elastic, write):
    write(
        "mine.toml",
        "hours = 0.5\nsize = 8\nduration = 200\n[shape]\nshuffle_gb_per_worker_hour = 90",
    )
    base = ("bench", "--spec", "mine.toml", "--agents", "spark", "--seeds", 2, "--workers", 1)
    before = elastic(*base, "--json").json
    assert "not tuned for mine.toml" in before["assumptions"][-2]
    tuned = elastic(
        *base, "tune", "--agents", "spark", "--trials", 12, "--seeds", 1, "--workers", 1
    )
    assert tuned.status == 0
    after = elastic(*base, "--tuning", "tuning.json", "--json").json["entries"][0]
    assert (
        after["parameters"]
        == json.loads(Path("tuning.json").read_text())["parameters"]["mine.toml"]["spark"]
    )
    assert (
        after["axes"]["cost"]["total"]["mean"]
        < before["entries"][0]["axes"]["cost"]["total"]["mean"]
    )


def test_a_real_log_is_a_workload(elastic, write):
    log = write("log.csv", "submit_time,duration,gpus\n1000,600,4\n1300,300,8\n99000,5,1\n")
    found = elastic(
        "bench", "--log", log, "--hours", 1, "--seeds", 1, "--workers", 1, "--json"
    ).json
    assert found["classes"] == ["log.csv"]
    assert all(run["cost"]["worker_hours"] >= 4800 / 3600 for run in found["runs"])


@pytest.mark.filterwarnings("ignore:.*render")
@pytest.mark.parametrize(("options", "shape"), [({}, (16, 27)), ({"version": 1}, (12, 9))])
def test_the_gymnasium_environment(options, shape):
    check_env(env := AutoscalingEnv(**options))
    assert (*env.observation_space.shape, env.action_space.n) == shape


@pytest.mark.slow
def test_a_trained_policy_acts_and_never_sees_a_shifted_class(elastic):
    assert elastic(*QUICK, "--shifted", "train").refused("kept for testing")
    assert elastic(*QUICK, "train", "--steps", 8000).status == 0
    found = elastic(*QUICK, "--agents", "random,ppo:ppo.json", "--json").json
    rewards = {entry["agent"]: entry["reward"]["mean"] for entry in found["entries"]}
    assert rewards["ppo:ppo.json"] > rewards["random"]


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--agents", "sprak"], "Did you mean spark"),
        (["--agents", "llm"], "--llm-url"),
        (["--agents", "ppo:bad"], "not a policy"),
        (["--tuning", "bad"], "not a file of tuned"),
        (["--classes", "etll"], "Did you mean etl"),
        (["--size", "lognormal:median=4"], "size.lognormal.sigma"),
        (["--max-workers", "1", "--jobs-per-hour", "5000"], "Raise --max-workers"),
        (["--classes", "swim", "--shifted"], "no --shifted variant"),
        (["--agent-timeout", "1e9"], "--agent-timeout"),
        (["--interval", "0"], "1 s or more"),
        (["--hours", "1e4"], "at most 20,000 jobs"),
        (["--llm-url", "http://me:secret@127.0.0.1:1", "--llm-model", "m"], "hold no key"),
    ],
)
def test_bad_options(elastic, write, options, phrase):
    write("bad", "[]")
    assert elastic(*QUICK, *options).refused(phrase)
