"""`matrix`, `after`, and the results that jobs report."""

import csv
import json
import random
from pathlib import Path

import pytest
from live_jobs import CPU, WAIT, sh

from elastic import live
from elastic.common.errors import InputError
from elastic.live.jobs_file import read_jobs
from elastic.live.mailbox import read_results


def test_a_matrix_makes_a_job_for_each_combination(site):
    job = sh("t-{lr}", "echo {lr} ${lr} {other} {amp}", gpus="{n}", env={"RATE": "{lr}"})
    site.write(job | {"matrix": {"lr": [0.1, 1e-5], "n": [1, 2], "amp": [True]}})
    specs = read_jobs("jobs.toml")
    assert [(one.name, one.gpus, one.env["RATE"]) for one in specs] == [
        ("t-0.1-n=1", 1, "0.1"),
        ("t-0.1-n=2", 2, "0.1"),
        ("t-1e-05-n=1", 1, "1e-05"),
        ("t-1e-05-n=2", 2, "1e-05"),
    ]
    assert specs[0].command[-1] == "echo 0.1 ${lr} {other} true"


@pytest.mark.parametrize(
    ("jobs", "phrase"),
    [
        ([sh("a", "true", after=["a"])], "in a cycle"),
        ([sh("a", "true", after=["b"]), sh("b", "true", after="a")], "in a cycle"),
        ([sh("a{x}", "true", after=["a{x}"], matrix={"x": [1, 2]})], "in a cycle"),
        ([sh("prepare", "true"), sh("b", "true", after=["prepar"])], "Did you mean prepare?"),
        ([sh("a", "echo {lrr}", matrix={"lr": [1, 2]})], "{lr} is nowhere in the job"),
        ([sh("a", "echo {lr}", matrix={"lr": []})], "needs a list of values"),
        ([sh("a", "echo {lr}", matrix={"lr": 0.1})], "needs a list of values"),
        ([sh("a", "echo {lr}", matrix={"lr": [1, 1]})], "2 jobs have the name a-lr=1"),
        ([sh("a", "true", matrix={key: [*range(99)] for key in "abcdefg"})], "too many jobs"),
        ([sh("a", "true", sweep="b")], "no key sweep"),
    ],
)
def test_a_bad_sweep_or_order_is_refused(site, elastic, jobs, phrase):
    site.write(*jobs)
    for how in (CPU, ("--dry-run", "--gpus", 1)):
        assert elastic("run", "jobs.toml", *how).refused(phrase)


def test_jobs_wait_for_those_they_come_after(site, elastic):
    matrix = {"x": [1, 2]}
    site.write(
        sh("last", "echo last >> ran", after=["test-{x}"]),
        {"name": "test-{x}", "command": ["./made-{x}"], "after": "train-{x}", "matrix": matrix},
        sh(
            "train-{x}",
            "sleep 0.$(({x} * 4 - 4)); echo 'echo {x} >> ran' > made; "
            "(echo '#!/bin/sh'; cat made) > made-{x}; chmod +x made-{x}",
            matrix=matrix,
        ),
    )
    assert elastic("run", "jobs.toml", *CPU, "--gpus", 4, "--json").json["completed"] == 5
    assert Path("ran").read_text().split() == ["1", "2", "last"]
    with Path("jobs.run/trace.csv").open() as stream:
        assert float(next(csv.DictReader(stream))["eligible_time"]) > 0.4


def test_a_failed_jobs_dependants_are_reported_and_run_once_it_is_put_right(site, elastic):
    site.write(
        sh("a", "test -e fixed"),
        sh("b", "echo b >> ran", after=["a"]),
        sh("c", "echo c >> ran", after=["b"]),
    )
    for _ in range(2):
        found = elastic("run", "jobs.toml", *CPU, "--json")
        assert (found.status, Path("ran").exists()) == (1, False)
        assert json.loads(found.out)["not_run"] == [
            {"name": "b", "reason": "comes after a, which failed"},
            {"name": "c", "reason": "comes after b, which was not run"},
        ]
    assert "Not run: b (comes after a, which failed)" in elastic("run", "jobs.toml", *CPU).out
    assert [row.state for row in site.queue.rows()] == ["failed", "not run", "not run"]
    Path("fixed").touch()
    site.queue.retry("a")
    assert elastic("run", "jobs.toml", *CPU).status == 0
    assert Path("ran").read_text().split() == ["b", "c"]


@pytest.mark.slow
def test_an_added_job_may_come_after_another(site):
    site.write(sh("a", WAIT))
    site.start("--gpus", 2)
    site.wait_until_started("a")
    site.queue.add("b", ["touch", "ran"], after=["a"])
    site.wait_for(lambda: site.record("b").reason == "comes after a")
    site.queue.cancel("a")
    assert site.finish(1)["not_run"][0]["reason"] == "comes after a, which was cancelled"
    assert not Path("ran").exists()


@pytest.mark.parametrize("policy", ["fifo", "greedy", "backfill", "dp", "deadline"])
def test_a_dry_run_honours_both(site, policy):
    site.write(
        sh("report", "true", duration=5, after=["train-{s}"]),
        sh("train-{s}", "true", duration="{s}", after=["prepare"], matrix={"s": [20, 30]}),
        sh("prepare", "true", duration=10),
    )
    jobs = live.dry_run("jobs.toml", live.RunSettings(gpus=4, policy=policy)).jobs
    assert dict(zip(jobs.job_id, jobs.finish_time, strict=True)) == pytest.approx(
        {"prepare": 10, "train-20": 30, "train-30": 40, "report": 45}
    )


@pytest.mark.parametrize("seed", range(5))
def test_with_room_for_all_a_dry_run_takes_the_longest_path(site, seed):
    draw, jobs, finish_s = random.Random(seed), [], {}
    for at in range(25):
        after = draw.sample(sorted(finish_s), min(at, draw.randint(0, 3)))
        submit_s, length_s = draw.randint(0, 50), draw.randint(1, 30)
        jobs.append(sh(f"j{at}", "true", after=after, submit_time=submit_s, duration=length_s))
        finish_s[f"j{at}"] = max([submit_s, *map(finish_s.get, after)]) + length_s
    draw.shuffle(jobs)
    site.write(*jobs)
    found = live.dry_run("jobs.toml", live.RunSettings(gpus=25)).jobs
    assert dict(zip(found.job_id, found.finish_time, strict=True)) == pytest.approx(finish_s)


def test_a_dry_run_leaves_out_what_comes_after_a_job_that_is_turned_away(site):
    site.write(
        sh("late", "true", duration=100, deadline=10), sh("next", "true", duration=1, after="late")
    )
    found = live.dry_run("jobs.toml", live.RunSettings(gpus=1, policy="deadline"))
    assert found.metrics.completed == 0


def test_results_are_shown_side_by_side(site, elastic, write):
    write(
        "train.py",
        "import sys\nfrom elastic.live import report\n"
        "report(loss=9, note='[red]so')\nreport(loss=float(sys.argv[1]))",
    )
    site.write(
        {"name": "t-{x}", "command": ["train.py", "{x}"], "matrix": {"x": [0.25, "nan"]}},
        sh("shell", """echo '{"accuracy": 0.5}' >> "$ELASTIC_RESULTS" """),
    )
    found = elastic("run", "jobs.toml", *CPU, "--json").json["results"]
    assert found == {
        "t-0.25": {"loss": 0.25, "note": "[red]so"},
        "t-nan": {"loss": "nan", "note": "[red]so"},
        "shell": {"accuracy": 0.5},
    }
    listed = elastic("jobs", "list", "jobs.toml", "--json").json["jobs"]
    assert {row["name"]: row["results"] for row in listed} == found
    rows = [line.split() for line in elastic("jobs", "list", "jobs.toml").out.splitlines()]
    assert ["job", "state", "done", "loss", "note", "accuracy"] in rows
    assert ["t-0.25", "finished", "100%", "0.25", "[red]so"] in rows


def test_results_are_read_past_whatever_else_their_file_holds(write):
    path = write("results", 'oops {\n{"a": 1, "b": [2]}{\n "a": NaN\n}\n{"cut": ')
    assert read_results(path) == {"a": "nan", "b": "[2]"}


def test_a_result_is_one_number_even_outside_a_run():
    live.report(loss=1.0)
    with pytest.raises(InputError, match="losses is neither"):
        live.report(losses=[1.0, 2.0])
