"""Editing the jobs file, while a run goes on and between two."""

import json
from pathlib import Path

import pytest
from live_jobs import CPU, WAIT, sh

from elastic.live import edits
from elastic.live.jobs_file import JobSpec
from elastic.live.mailbox import Status
from elastic.live.records import Attempt, JobRecord

SPEC = JobSpec(name="t", command=["train.py", "0.5"], elastic=True, gpus=2)


def job(end, ending=None):
    status = Status("training", 0, 0, batch=8, local_batch=4, passes=1, samples=80)
    times = {"decided_s": 0, "launched_s": 0, "started_s": 0}
    attempt = Attempt(gpus=2, nodes=1, batch=8, reason="", **times, end=end, status=status)
    return JobRecord(key=1, spec=SPEC, attempts=[attempt], ending=ending)


def edited(record, **changes):
    said = []
    specs = [SPEC.model_copy(update=changes)]
    edits.apply_file_change([record], edits.FileChange(specs, set(), specs), 10, said.append)
    return " ".join(said)


@pytest.mark.parametrize("change", [{"command": ["x.py"]}, {"env": {"LR": "1"}}, {"batch": 64}])
def test_a_paused_job_waits_and_resumes_if_the_edit_is_undone(change):
    assert "elastic jobs resume" in edited(record := job("paused"), **change)
    assert (record.is_held, record.spec) == (True, SPEC)
    assert not edited(record)
    assert (record.is_held, record.pending_edit, record.generation) == (False, None, 1)


@pytest.mark.parametrize(("end", "ending"), [("paused", None), ("failed", "failed")])
def test_other_gpus_still_resume(end, ending):
    edited(record := job(end, ending), gpus=4)
    assert (record.spec.gpus, record.first_gpus, record.ending) == (4, 2, None)
    assert (record.is_held, record.generation, record.status.samples) == (False, 1, 80)


@pytest.mark.parametrize("ending", ["failed", None])
def test_a_failed_job_starts_afresh_even_with_retries_left(ending):
    assert "starts afresh" in edited(record := job("failed", ending), command=["x.py"])
    assert (record.spec.command, record.generation, record.status) == (["x.py"], 2, None)
    assert record.ending is None


@pytest.mark.parametrize(("end", "ending"), [(None, None), ("finished", "finished")])
def test_running_and_finished_jobs_are_left_as_they_are(end, ending):
    assert "left as it is" in edited(record := job(end, ending), command=["x.py"])
    assert (record.spec, record.ending, record.is_held) == (SPEC, ending, False)


@pytest.mark.slow
def test_the_file_is_read_again_and_a_bad_one_stops_nothing(site, write):
    jobs = [sh("a", f"{WAIT}; exit 1"), sh("b", "echo old >> ran", submit_time="1h")]
    site.write(*jobs)
    site.start("--gpus", 2)
    site.wait_until_started("a")
    write("jobs.toml", '[[jobs]]\nname = "hal')
    site.wait_until_said("the run goes on with the file as it last was")
    site.write(sh("a", "echo a >> ran"), sh("b", "echo b >> ran"), sh("c", "true", after="b"))
    site.wait_for(lambda: (one := site.record("c")) and one.ending)
    assert "Job a has changed in the file, but is running" in site.said()
    assert Path("ran").read_text().split() == ["b"]
    write("free", "")
    assert site.finish()["completed"] == 3
    assert Path("ran").read_text().split() == ["b", "a"]


def test_an_edit_just_before_the_last_job_ends_is_not_missed(site, elastic, write):
    write("more", '[[jobs]]\nname = "b"\ncommand = ["touch", "ran"]\n')
    site.write(sh("a", "cat more >> jobs.toml"))
    assert elastic("run", "jobs.toml", *CPU, "--json").json["completed"] == 2


@pytest.mark.parametrize(("listed", "sweep"), [([], "t-{x}"), (["t-{x}"], None)])
def test_a_job_leaves_its_sweep_only_if_the_sweep_is_still_in_the_file(listed, sweep):
    """A file that is cut short must not set free the jobs that come after the sweep."""
    record = job("failed", "failed")
    record.spec = SPEC.model_copy(update={"sweep": "t-{x}"})
    specs = [SPEC.model_copy(update={"sweep": one}) for one in listed]
    edits.apply_file_change([record], edits.FileChange([], {"t"}, specs), 10, print)
    assert record.spec.sweep == sweep
    assert not edited(record, sweep="t-{x}")
    assert (record.spec.sweep, record.ending) == ("t-{x}", "failed")


RATE = """
import os, sys, time, torch
from elastic.live import Training, report

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=float(sys.argv[1]))
training = Training(model, optimizer, batch=1, save_every_s=1e-6)
first = training.step
for _ in training.epochs(1):
    for step in training.steps(torch.ones(100, 1)):
        for inputs in step:
            training.backward(model(inputs).mean())
        optimizer.step()
        optimizer.zero_grad()
        if training.step > 2 and float(sys.argv[1]) > 1:
            sys.exit("diverged")
        time.sleep(0 if os.path.exists("go") else 0.1)
report(rate=torch.tensor(optimizer.param_groups[0]["lr"]), is_resumed=first > 0)
"""


def at_rate(rate):
    return {"name": "t", "command": ["train.py", str(rate)], "elastic": True, "max_gpus": 1}


@pytest.mark.slow
@pytest.mark.parametrize(("action", "rate"), [("resume", 0.5), ("restart", 0.25)])
def test_a_checkpoint_is_resumed_under_another_command_only_if_asked(
    site, elastic, write, action, rate
):
    write("train.py", RATE)
    site.write(at_rate(2))
    site.run(status=1)
    site.write(at_rate(0.5))
    site.start()
    site.wait_until_training("t", 1)
    site.interrupt()
    site.write(at_rate(0.25))
    write("go", "")
    found = elastic("run", "jobs.toml", *CPU, "--json")
    assert (found.status, len(json.loads(found.out)["waiting"])) == (1, 1)
    assert "elastic jobs restart" in found.err
    assert site.queue.rows()[0].state == "edited"
    assert elastic("jobs", action, "jobs.toml", "t").status == 0
    assert site.run()["results"]["t"] == {"rate": rate, "is_resumed": action == "resume"}
    kept = {path.parent.name for path in Path("jobs.run/jobs/1-t").glob("*/step-*")}
    assert kept >= {"checkpoints", "checkpoints-2"}
