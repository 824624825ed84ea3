"""Scores that cannot be gamed, the reference, and what the page says of who won."""

import json
import os
import time
from pathlib import Path

import pytest

from elastic.bench import (
    Action,
    Agent,
    Episode,
    Leaderboard,
    LlmSettings,
    Terms,
    bench,
    read_replies,
    workload_named,
    workload_of,
    write_tuning,
)
from elastic.bench.leaderboard import AXES, rank_agents
from elastic.bench.stages import StagedJob, TaskStage, TrainingStage
from elastic.bench.workloads import FITTED_CLASSES
from elastic.compare import Execution
from elastic.report.leaderboard import leaderboard_answer, winners_grid
from elastic.traces import trace_from_columns

HERE = Execution(workers=1)
SHORT = [workload_named("queries", {"hours": 0.5})]
STORED = Path(__file__).parents[1] / "stored"


def follower(name, reason):
    turns = iter(range(10**9))

    def decide(self, seen):
        return Action.towards(seen.demand + 5, seen, reason.format(seen.demand, next(turns)))

    return type(name, (Agent,), {"decide": decide})


def test_a_constant_sentence_and_a_list_of_keywords_score_badly():
    reasons = {
        "true": "demand is {}",
        "empty": "this is the best size",
        "constant": "it follows demand",
        "stuffed": "utilisation, demand {}, deadlines, work left, arrivals",
        "counting": "backlog {1}",
        "padded": "demand is {}, and deadlines are near",
    }
    agents = [follower(*pair) for pair in reasons.items()]
    found = bench(agents, SHORT, seeds=1, reference=False, execution=HERE)
    scores = {
        run["agent"]: [
            run["interpretability"][m] for m in ("with_reason", "faithfulness", "explained")
        ]
        for run in found.runs
    }
    assert scores == {
        "true": [1, 1, 1],
        "empty": [0, None, 0],
        "constant": [1, 1, 0],
        "stuffed": [0, 0, 0],
        "counting": [1, 1, 0],
        "padded": [1, 0.5, 0],
    }


@pytest.mark.slow
def test_an_agent_class_that_hangs_fails_that_run_alone():
    hung = Path("hung").resolve()

    class HangsOnce(Agent):
        def begin(self, seed):
            if not hung.exists():
                hung.touch()
                time.sleep(600)

        def decide(self, seen):
            return Action.towards(30, seen, "")

    agents = ["spark", HangsOnce]
    found = bench(agents, SHORT, seeds=2, reference=False, agent_timeout_s=1, execution=HERE)
    (failure,) = found.failures
    assert (failure["agent"], failure["seed"], len(found.runs)) == ("HangsOnce", 0, 4)
    assert "gave no answer in 1 s" in failure["error"]


def test_with_no_timeout_an_agent_runs_in_the_callers_process():
    caller = os.getpid()

    class Local(Agent):
        def decide(self, seen):
            assert os.getpid() == caller
            return Action.towards(30, seen, "")

    found = bench([Local], SHORT, seeds=1, reference=False, agent_timeout_s=0, execution=HERE)
    assert found.failures == []


STUCK = """
import os, re, time
from concurrent.futures import ThreadPoolExecutor
from elastic.bench import Action, Agent
class Sound(Agent):
    def decide(self, seen): return Action.towards(30, seen, "")
class InC(Agent):
    def decide(self, seen): sum(range(10**18))
class Pooled(Agent):
    def decide(self, seen): ThreadPoolExecutor().submit(time.sleep, 600).result()
class Uncopyable(Sound):
    def __deepcopy__(self, memo): time.sleep(600)
class Crashes(Agent):
    def decide(self, seen): os._exit(3)
"""


@pytest.mark.slow
def test_an_agent_that_is_given_by_name_has_a_process_of_its_own(elastic, write):
    write("stuck.py", STUCK)
    names = ",".join(
        f"stuck.py:{one}" for one in ("InC", "Pooled", "Uncopyable", "Crashes", "Sound")
    )
    quick = "--classes", "queries", "--hours", 0.2, "--seeds", 1, "--workers", 1, "--no-reference"
    found = elastic("bench", *quick, "--agents", names, "--agent-timeout", 1, "--json").json
    assert [entry["agent"] for entry in found["entries"]] == ["stuck.py:Sound"]
    errors = [run["error"] for run in found["failures"]]
    assert ["no answer in 1 s" in error for error in errors] == [True, True, True, False]
    assert errors[-1] == "its process died"


def test_worker_hours_are_accounted_for():
    """Two workers restart for 30 s and train for 75 s, at two thirds of one's speed each."""
    jobs = [StagedJob("1", 0, [TrainingStage((1.0, 4 / 3), 100)], [1], 0.4, resize_s=30)]
    jobs.append(StagedJob("2", 150, [TaskStage(1, 15)], [1], 2))
    episode = Episode(jobs, Terms(min_workers=2))
    while not episode.is_over:
        episode.step(Action.towards(3, episode.observation, ""))
    expected = {"work": 115, "width": 50, "restart": 60, "order": 60, "idle": 3 * 165 - 285}
    assert episode.worker_s_by_use() == pytest.approx(expected)


def test_the_clairvoyant_orders_just_in_time_and_pays_the_delay():
    """Each job needs its 20 workers within 6 s, and the gaps are far longer than an order takes."""
    trace = trace_from_columns(
        submit_time=[0, 900, 1800, 2700], duration=[6] * 4, gpus=[1, 20, 20, 20]
    )
    found = bench(["spark", "planner"], [workload_of(trace, "spikes")], seeds=1, execution=HERE)
    (told,) = found.references
    assert told.mean("sla", "attainment") == 1
    assert 3 * 9 * 60 <= 3600 * told.mean("cost", "order_hours") <= 3 * 19 * 60
    assert told.mean("cost", "worker_hours") < 2
    assert [entry.mean("sla", "attainment") < 0.95 for entry in found.entries] == [True, True]
    assert "clairvoyant" not in [*found.agents, *(run["agent"] for run in found.runs)]


def runs(costs, attainment=1.0, work_done=1.0):
    axes = {axis: {} for axis in AXES} | {
        "sla": {"attainment": attainment, "work_done": work_done},
        "reward": 0,
    }
    return [axes | {"cost": {"total": cost}} for cost in costs]


def ranked(runs_by_agent, reference_runs=()):
    board = Leaderboard(["w"], list(runs_by_agent), 1, Terms(), "utility")
    rank_agents(board, "w", runs_by_agent, {}, reference_runs)
    return board


def said(**runs_by_agent):
    """The cells of the table of winners, after the workload's."""
    return list(winners_grid(ranked(runs_by_agent)).rows[0][1:])


def test_the_cost_change_is_that_of_the_costs_beside_it():
    found = ranked({"spark": runs([1, 11]), "ours": runs([3, 6])}, runs([1, 5]))
    ours = found.entries[0]
    assert (ours.versus.cost_change.mean, ours.gap_closed) == pytest.approx((-0.25, 0.5))


def test_abandoning_the_largest_jobs_does_not_win():
    found = ranked({"quitter": runs([6], 0.96, 0.5), "spark": runs([10])})
    assert [entry.agent for entry in found.entries] == ["spark", "quitter"]


def test_the_headline_says_who_won_and_how_surely():
    rule, cheaper = runs(range(10, 20)), [0.8 * cost for cost in range(10, 20)]
    assert leaderboard_answer(ranked({"spark": rule, "ours": runs(cheaper)})) == [
        "ours wins on w. There it costs 20% less than the best rule."
    ]
    assert said(spark=rule, ours=runs(cheaper)) == [
        "ours",
        "yes",
        "spark",
        "-20%",
        "100.0%",
        "100.0%",
        "0.002",
    ]
    assert said(spark=rule, ours=runs(cheaper, 0.94))[4] == "94.0%"
    assert said(spark=rule, ours=runs(cheaper, 0.94999))[4] == "94.9%"
    assert said(spark=rule, hpa=rule)[:2] == ["spark", "no"]
    assert said(spark=rule, ours=runs(cheaper), twin=runs(cheaper))[1] == "not over twin"
    assert said(spark=rule[:3], ours=runs(cheaper[:3]))[1] == "no"
    assert said(spark=rule[:1], ours=runs(cheaper[:1]))[1] == "no: one seed"
    assert said(spark=rule, ours=runs(cheaper, 0.8))[2:6] == ["ours", "+25%", "100.0%", "80.0%"]


def test_what_the_first_release_stored_acts_as_it_did(monkeypatch):
    monkeypatch.chdir(STORED / "bench")
    found = bench(
        ["spark", "ppo:v1.ppo.json", "llm"],
        [workload_named(name, {"hours": 0.3}) for name in ("queries", "training")],
        seeds=1,
        tuning="v1.tuning.json",
        llm=LlmSettings(every_s=900, replies=read_replies("v1.replies.jsonl")),
        reference=False,
        execution=HERE,
    )
    expected = json.loads(Path("v1.bench.json").read_text())
    assert len(found.runs) == 6  # the stored scores of the planner are those of an earlier one
    for run in found.runs:
        got = run["cost"]["total"], run["sla"]["attainment"]
        assert got == pytest.approx(expected[f"{run['workload']} {run['agent']}"], abs=1e-5)


def test_a_tuning_of_version_1_is_migrated_and_says_so_once(elastic):
    quick = "bench", "--classes", "queries", "--hours", 0.3, "--seeds", 1, "--workers", 1
    quick += "--no-reference", "--agents", "planner"
    old = "--tuning", STORED / "bench/v1.tuning.json"
    bundled = elastic(*quick, "--json").json["entries"][0]["parameters"]
    (migrated,) = elastic(*quick, *old, "--json").json["entries"]
    assert migrated["parameters"] == bundled | {"patience_s": 90.0}
    assert migrated["axes"]["sla"]["attainment"]["mean"] > 0.9
    shown = elastic(*quick, *old)
    assert (shown.out + shown.err).count("made for an earlier planner") == 1


def test_a_written_tuning_is_used_as_it_is():
    write_tuning({"queries": {"planner": {"pooling": 1.0, "reserve": 2.0}}}, "mine.json")
    found = bench(["planner"], SHORT, seeds=1, tuning="mine.json", reference=False, execution=HERE)
    assert found.entries[0].parameters == {"pooling": 1.0, "reserve": 2.0}


@pytest.mark.parametrize("name", FITTED_CLASSES)
def test_a_fitted_class_runs(name):
    workload = workload_named(name, {"hours": 1 if name == "itp" else 0.2})
    (entry,) = bench(["planner"], [workload], seeds=1, reference=False, execution=HERE).entries
    assert entry.mean("sla", "success_rate") > 0.9


@pytest.mark.slow
def test_the_bundled_agents_meet_the_sla_and_compete():
    found = bench(["spark", "planner", "ppo"], ["queries", "training", "graph"], reference=False)
    of = {(entry.workload, entry.agent): entry for entry in found.entries}
    aims = ("planner", 0, found.classes), ("ppo", 0.1, ["training", "graph"])
    for agent, most, classes in aims:
        for name in classes:
            assert of[name, agent].mean("sla", "attainment") >= 0.95
            assert of[name, agent].versus.cost_change.mean <= most
