"""Plain commands under a real controller."""

import csv
import json
import random
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from live_jobs import CPU, WAIT, sh

from elastic import live
from elastic.live.backends import local
from elastic.traces import read_trace


def test_jobs_run_once_in_order_and_leave_a_replays_files(site, elastic):
    note = 'echo "$ELASTIC_JOB $ELASTIC_DEVICES [$CUDA_VISIBLE_DEVICES]" >> ran; sleep 0.4'
    site.write(sh("a", note, gpus=2), sh("b", note), sh("c", note, submit_time=1.5))
    arguments = "run", "jobs.toml", *CPU, "--gpus", 2, "--policy", "fifo"
    found = elastic(*arguments, "--json").json
    assert Path("ran").read_text().splitlines() == ["a 0,1 []", "b 0 []", "c 0 []"]
    assert (found["completed"], found["failed"], found["restarts"], found["device"]) == (
        3,
        0,
        0,
        "cpu",
    )
    with Path("jobs.run/jobs.csv").open() as stream:
        a, b, c = csv.DictReader(stream)
    assert float(b["start_time"]) >= float(a["finish_time"]) >= 0.4
    assert float(c["start_time"]) >= 1.5
    assert read_trace("jobs.run/trace.csv").gpus.tolist() == [2, 1, 1]
    decisions = list(map(json.loads, Path("jobs.run/decisions.jsonl").read_text().splitlines()))
    assert [(one["job_id"], one["placement"]) for one in decisions][:2] == [
        ("a", {"0": 2}),
        ("b", {"0": 1}),
    ]
    assert "Run of jobs.toml" in Path("jobs.run/report.html").read_text()

    assert "Ran: fifo on 2 CPU workers" in elastic(*arguments).out
    assert len(Path("ran").read_text().splitlines()) == 3


def test_a_crash_is_shown_and_retried_only_as_the_file_says(site, elastic):
    crash = "echo $ELASTIC_JOB >> ran; echo the cause; exit 3"
    site.write(sh("once", crash), sh("thrice", crash, retries=2), sh("fine", "true"))
    found = elastic("run", "jobs.toml", *CPU, "--gpus", 2, "--json")
    summary = json.loads(found.out)
    assert (found.status, summary["failed"], summary["completed"], summary["dropped"]) == (
        1,
        2,
        1,
        0,
    )
    assert sorted(Path("ran").read_text().split()) == ["once", *["thrice"] * 3]
    assert "once failed: exited with status 3\n    the cause" in found.err
    assert Path(summary["failures"][0]["log"]).read_text() == "the cause\n"

    site.write(sh("once", "true"))
    assert elastic("jobs", "retry", "jobs.toml", "once").status == 0
    assert json.loads(elastic("run", "jobs.toml", *CPU, "--json").out)["failed"] == 1


def test_a_failed_job_runs_again_once_it_is_edited(site, elastic):
    site.write(sh("a", "exit 1"))
    assert elastic("run", "jobs.toml", *CPU).status == 1
    site.write(sh("a", 'echo "$A$B" > said', env={"B": "own"}), env={"A": "all,", "B": "all"})
    assert elastic("run", "jobs.toml", *CPU).status == 0
    assert Path("said").read_text() == "all,own\n"


def test_names_and_arguments_stay_text(site, elastic):
    odd = ["a b", "$(touch pwned)", "`x`;", "*", "\n", "--help"]
    site.write({"name": "../[red]$(touch pwned)", "command": ["printf", "%s|", *odd]})
    assert "../[red]$(touch pwned) finished" in elastic("run", "jobs.toml", *CPU).err
    (log,) = Path("jobs.run/jobs").glob("*/log.txt")
    assert log.read_text() == "|".join([*odd, ""])
    assert not list(Path().rglob("pwned"))


def test_gpus_are_busy_until_every_process_is_gone(site, elastic):
    site.write(sh("a", "(sleep 1; echo a >> ran) &"), sh("b", "echo b >> ran"))
    assert elastic("run", "jobs.toml", *CPU, "--gpus", 1, "--policy", "fifo").status == 0
    assert Path("ran").read_text().split() == ["a", "b"]


def test_a_time_limit_ends_a_job(site, elastic):
    site.write(sh("a", "sleep 100", time_limit=0.3))
    assert "reached its time limit" in elastic("run", "jobs.toml", *CPU).out


def test_a_gpu_that_someone_else_uses_is_left_alone(site, monkeypatch):
    monkeypatch.setattr(local, "find_devices", lambda *_: ["GPU-a", "GPU-b", "GPU-c"])
    monkeypatch.setattr(local, "is_in_use", lambda one: one == "GPU-a" and not Path("ran").exists())
    note = "echo $CUDA_VISIBLE_DEVICES >> ran"
    site.write(sh("all", note, gpus=3), sh("two", note, gpus=2))
    assert live.run("jobs.toml").metrics.completed == 2
    assert Path("ran").read_text().split() == ["GPU-b,GPU-c", "GPU-a,GPU-b,GPU-c"]


def test_another_terminal_lists_adds_and_cancels(site, elastic):
    site.write(sh("long", "sleep 100 & sleep 100"), sh("later", "touch later", submit_time="1h"))
    site.start("--gpus", 1)
    site.wait_for(lambda: (one := site.record("long")) and one.started_attempts)
    assert elastic("run", "jobs.toml", *CPU).refused("Another `elastic run` is using")
    assert (
        elastic(
            "jobs", "add", "jobs.toml", "new", "--set", "retries=1", "--", "touch", "new"
        ).status
        == 0
    )
    assert elastic("jobs", "add", "jobs.toml", "new", "--", "true").refused(
        "already a job named new"
    )
    assert elastic("jobs", "add", "jobs.toml", "big", "--gpus", 2, "--", "true").refused(
        "asks for 2 GPUs"
    )
    listed = elastic("jobs", "list", "jobs.toml", "--json").json
    assert [row["state"] for row in listed["jobs"]] == ["running", "waiting", "waiting"]
    assert listed["has_controller"]
    assert elastic("jobs", "log", "jobs.run", "long").out.strip() == listed["jobs"][0]["log"]
    assert elastic("jobs", "cancel", "jobs.toml", "lung").refused("Did you mean long?")
    for name in ("long", "later"):
        assert elastic("jobs", "cancel", "jobs.toml", name).status == 0
    found = site.finish()
    assert (found["completed"], found["cancelled"], found["failed"]) == (1, 2, 0)
    assert (Path("new").exists(), Path("later").exists()) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_killing_the_controller_starts_no_job_twice_and_gives_no_gpu_twice(site, seed):
    draw = random.Random(seed)
    script = (
        "echo $ELASTIC_JOB >> ran; own=$(echo $ELASTIC_DEVICES | tr , ' '); "
        "mkdir $own || touch clash; sleep {}; rmdir $own"
    )
    site.write(
        *(
            sh(f"j{at}", script.format(draw.uniform(0, 1.5)), gpus=draw.randint(1, 3))
            for at in range(30)
        )
    )
    for _ in range(8):
        controller = site.start("--gpus", 4)
        site.wait_for(lambda: Path("err").read_text() or site.controllers[-1].poll() is not None)
        time.sleep(draw.choice([0, 0.01, 0.3]) * draw.random())
        controller.kill()
        controller.wait()
    assert site.run("--gpus", 4)["completed"] == 30
    assert sorted(Path("ran").read_text().split()) == sorted(f"j{at}" for at in range(30))
    assert not Path("clash").exists()


def test_a_stranger_with_a_lost_jobs_process_id_is_not_signalled(site, elastic):
    site.write(sh("a", WAIT))
    site.start()
    site.wait_for(lambda: (one := site.record("a")) and one.started_attempts)
    site.controllers[0].kill()
    claim = Path("jobs.run/jobs/1-a/runs/1/claim")
    supervisor = psutil.Process(json.loads(claim.read_text())["pid"])
    for process in [supervisor, *supervisor.children(recursive=True)]:
        process.kill()
    with subprocess.Popen(["sh", "-c", WAIT]) as stranger:
        claim.write_text(json.dumps({"pid": stranger.pid, "time_s": time.time()}))
        site.queue.cancel("a")
        assert elastic("run", "jobs.toml", *CPU, "--json").json["cancelled"] == 1
        assert stranger.poll() is None
        Path("free").touch()


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ({"gpu": 1}, "Did you mean gpus"),
        ({"gpus": 0}, "key gpus"),
        ({"gpus": 3}, "asks for 3 GPUs, and the run has 2"),
        ({"gpus": "one"}, "key gpus"),
        ({"name": "good"}, "2 jobs have the name good"),
        ({"name": "a\nb"}, "control character"),
        ({"command": "python train.py"}, "as a list"),
        ({"command": []}, "key command"),
        ({"command": ["no-such-program"]}, "no program no-such-program"),
        ({"command": ["absent.py"]}, "no program absent.py"),
        ({"directory": "absent"}, "no directory"),
        ({"max_gpus": 2}, "need elastic = true"),
        ({"elastic": True, "min_gpus": 2}, "between min_gpus and max_gpus"),
        ({"elastic": True, "max_batch": 8}, "needs the batch"),
        ({"elastic": True, "command": ["torchrun", "x.py"]}, "leave out torchrun"),
        ({"profile": "absent"}, "is not a profile"),
        ({"duration": "soon"}, "write a time"),
        ({"duration": float("nan")}, "key duration"),
        ({"sbatch": ["other.sh"]}, "--name=value"),
    ],
)
def test_a_bad_file_is_refused_before_anything_starts(site, elastic, keys, phrase):
    site.write(sh("good", "touch ran"), sh("bad", "true") | keys)
    assert elastic("run", "jobs.toml", *CPU, "--gpus", 2).refused(phrase)
    assert [path.name for path in Path().iterdir()] == ["jobs.toml"]


def test_a_newer_state_is_refused(site, elastic):
    site.write(sh("a", "true"))
    assert elastic("run", "jobs.toml", *CPU).status == 0
    with closing(sqlite3.connect("jobs.run/state.sqlite")) as db:
        db.execute("PRAGMA user_version = 99")
    assert elastic("run", "jobs.toml", *CPU).refused("format version 99")


def test_a_dry_run_replays_and_names_the_jobs_that_it_cannot(site, elastic, toy_profiles):
    scaled = {
        "elastic": True,
        "profile": "linear",
        "samples": 40_000,
        "batch": 100,
        "restart_delay": 5,
    }
    jobs = (
        sh("a", "touch ran", gpus=4, duration="10m"),
        sh("b", "touch ran", submit_time=600, **scaled),
    )
    site.write(*jobs)
    arguments = (
        "run",
        "jobs.toml",
        "--gpus",
        4,
        "--dry-run",
        "--profiles",
        toy_profiles,
        "--learn",
        "none",
    )
    assert elastic(*arguments, "--json").json["avg_jct_s"] == pytest.approx((600 + 105) / 2)
    site.write(*jobs, sh("guess", "true", elastic=True, duration=60))
    assert "Caution: No profile is named for guess" in elastic(*arguments).out
    site.write(*jobs, sh("x", "true"), sh("y", "true", samples=5))
    assert elastic(*arguments).refused("2 jobs: x, y")
    assert elastic(
        "run", "jobs.toml", *CPU, "--gpus", 4, "--profiles", toy_profiles, "--policy", "makespan"
    ).refused("how long job x runs")
    assert [path.name for path in Path().iterdir()] == ["jobs.toml"]
