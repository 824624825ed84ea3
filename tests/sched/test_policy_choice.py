"""Naming a policy, giving it parameters, and telling it apart from another."""

import sys
from pathlib import Path

import pytest

from elastic.compare import Execution, compare
from elastic.sched import Policy, PolicyChoice, replay
from elastic.traces import trace_from_columns

LATE = """
from elastic.sched import Policy
{imports}

class Late(Policy):
    def __init__(self, wait_s: float = {wait_s}, label="", is_quiet=False):
        self.wait_s = wait_s

    def schedule(self, cluster):
        for job in cluster.jobs:
            if cluster.now_s < job.submit_s + self.wait_s:
                cluster.wake_at(job.submit_s + self.wait_s)
            else:
                cluster.run(job, 1, reason="late")
"""
ONE_JOB = trace_from_columns(submit_time=[0], duration=[100], gpus=[1])
QUICK = ("--gpus", 8, "--no-search", "--seeds", 1, "--mix", "even", "--elastic-share", 1)
QUICK += ("--restart-delay", 0, "--json")


@pytest.fixture(autouse=True)
def _log(write, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    write("log.csv", "submit_time,duration,gpus\n0,100,1\n")
    yield
    sys.modules.pop("helper", None)


def late(write, path, wait_s, imports=""):
    return f"{write(path, LATE.format(wait_s=wait_s, imports=imports))}:Late"


def completions_s(found):
    return {result["policy"]: result["metrics"]["avg_jct_s"] for result in found["results"]}


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_two_files_of_one_name_are_two_policies(elastic, write, workers):
    a, b = late(write, "a/random.py", 10), late(write, "b/random.py", 20)
    options = ("--baseline", a, "--policies", f"{b},{b}:wait_s=2m", "--workers", workers)
    found = elastic("compare", "log.csv", *options, *QUICK).json
    assert completions_s(found) == {a: 110, b: 120, f"{b}:wait_s=2m": 220}


def test_two_helpers_of_one_name_are_refused(elastic, write):
    for folder in "ab":
        write(f"{folder}/helper.py", "")
    a, b = (late(write, f"{folder}/mine.py", 1, "import helper") for folder in "ab")
    found = elastic("compare", "log.csv", "--baseline", a, "--policies", b)
    assert found.refused("b/helper.py, but would get", "a/helper.py")


def test_two_classes_of_one_name_are_two_policies(write):
    a, b = (PolicyChoice.of(late(write, f"{n}.py", n)).kind for n in (10, 20))
    settings = {"search": False, "restart_delays_s": [0], "execution": Execution(workers=1)}
    found = compare(ONE_JOB, [b, b, a], baseline=a, **settings)
    assert completions_s(found.summary()) == {"Late": 110, "Late (2)": 120}


def test_parameters_from_text_and_from_python(write):
    name = late(write, "lr=3/mine.py", 0)
    choice = PolicyChoice.of(f"{name}:wait_s=1.5h:label=A1:is_quiet=True")
    assert choice.parameters == {"wait_s": 5400, "label": "A1", "is_quiet": True}
    outcome = replay(ONE_JOB, PolicyChoice.of(name, wait_s=7), restart_delay_s=0)
    assert (outcome.policy, outcome.metrics.avg_jct_s) == (f"{name}:wait_s=7", 107)


def test_a_built_in_policys_parameter_takes_effect():
    jobs = trace_from_columns(submit_time=[0, 1], duration=[9000, 10], gpus=[8, 8])
    outcome = replay(jobs, "tiresias:demotion_gpu_hours=2", gpus=8)
    assert outcome.jobs.start_time.tolist() == [0, 2 * 3600 / 8]


@pytest.mark.parametrize(
    ("policy", "phrase"),
    [
        ("greedy:headrom=0", "Did you mean headroom?"),
        ("greedy:headroom=lots", "headroom is wrong"),
        ("greedy:headroom=2", "from 0 to 0.5"),
        ("greedy:headroom", ":NAME=VALUE"),
        ("fifo:depth=2", "takes no parameters"),
        ("gone.py:Mine", "there is no file"),
    ],
)
def test_a_wrong_parameter_is_refused(elastic, policy, phrase):
    assert elastic("replay", "log.csv", "--policy", policy).refused(phrase)


def test_adding_a_policy_makes_only_its_runs(elastic, write):
    command = ("compare", "log.csv", *QUICK, "--workers", 1, "--journal", "kept", "--policies")
    elastic(*command, "fifo")
    before = {path: path.stat().st_mtime_ns for path in Path("kept").iterdir()}
    assert "Resuming" in elastic(*command, f"fifo,{late(write, 'mine.py', 5)}").err
    after = {path: path.stat().st_mtime_ns for path in Path("kept").iterdir()}
    # The new policy is also replayed with no elastic job.
    assert (len(before), len(after), before.items() <= after.items()) == (2, 4, True)


def test_a_policy_may_wait_for_a_later_tick():
    class Patient(Policy):
        def schedule(self, cluster):
            for job in cluster.jobs if cluster.now_s >= 600 else ():
                cluster.run(job, 1, reason="at last")

    assert replay(ONE_JOB, Patient(), interval_s=60).jobs.start_time.tolist() == [600]


def test_a_policys_own_error_is_not_blamed_on_the_output(elastic, write):
    write("mine.py", LATE.format(wait_s=0, imports="").replace('"late"', 'open("gone.txt")'))
    with pytest.raises(FileNotFoundError, match=r"gone\.txt"):
        elastic("replay", "log.csv", "--policy", "mine.py:Late", "--decisions-out", "out")
    assert not [*Path().glob("out"), *Path().glob(".*.tmp")]


def test_a_policy_that_drops_every_job_can_be_compared(elastic, write):
    options = ("--policies", late(write, "mine.py", 5), "--admission", "drop", "--workers", 1)
    found = elastic("compare", "log.csv", *options, *QUICK, "--report", "page.html").json
    assert [result["metrics"]["dropped"] for result in found["results"]] == [0, 1]


def test_times_take_units(elastic):
    found = elastic("replay", "log.csv", "--restart-delay", "5m", "--interval", "1h", "--json").json
    assert (found["restart_delay_s"], found["interval_s"]) == (300, 3600)
    assert elastic("replay", "log.csv", "--restart-delay", "5x").refused("--restart-delay 5x")
