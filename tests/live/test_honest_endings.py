"""A job is called finished only if it ran, and none runs twice."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import elastic_scripts
import pytest
from live_jobs import CPU, WAIT, sh

from elastic.live import JobQueue
from elastic.live.backends import local
from elastic.live.store import StateStore

STORED = Path(__file__).parents[1] / "stored"
NOTED = f'echo "$ELASTIC_DEVICES" >> ran; {WAIT}'


def ran():
    return Path("ran").read_text().split() if Path("ran").exists() else []


def pids():
    return json.loads(Path("jobs.run/jobs/1-a/runs/1/pids").read_text())


def test_a_job_runs_once_its_state_is_deleted(site, elastic):
    for word in ("first", "second"):
        site.write(sh("a", f"echo {word} | tee -a ran"))
        assert elastic("run", "jobs.toml", *CPU).status == 0
        Path("jobs.run/state.sqlite").unlink()
    assert ran() == ["first", "second"]
    assert Path("jobs.run/earlier-jobs-1/1-a/log.txt").read_text() == "first\n"


def test_a_state_restored_from_a_backup_takes_no_later_ending_for_its_own(site, elastic):
    site.write(sh("a", "exit 1"))
    elastic("run", "jobs.toml", *CPU)
    shutil.copy("jobs.run/state.sqlite", "backup")
    for word in ("first", "second"):
        site.write(sh("a", f"echo {word} >> ran"))
        assert elastic("run", "jobs.toml", *CPU).status == 0
        shutil.copy("backup", "jobs.run/state.sqlite")
    assert ran() == ["first", "second"]


def test_one_state_serves_one_jobs_file(site, elastic):
    site.write(sh("a", "true"))
    assert elastic("run", "jobs.toml", *CPU, "--state", "state").status == 0
    Path("jobs.toml").rename("renamed.toml")
    assert elastic("run", "renamed.toml", *CPU, "--state", "state").status == 0
    site.write(sh("a", "touch ran"))
    other = "run", "jobs.toml", *CPU, "--state", "state"
    assert elastic(*other).refused("is the state of", "renamed.toml")
    Path("renamed.toml").unlink()
    assert elastic(*other).refused("had another job named a")


def test_a_copied_project_is_refused_and_a_moved_one_goes_on(elastic, write):
    entry = '[[jobs]]\nname = "{}"\ncommand = ["sh", "-c", "echo $ELASTIC_JOB >> ran"]\n'
    write("old/jobs.toml", entry.format("a"))
    assert elastic("run", "old/jobs.toml", *CPU).status == 0
    shutil.copytree("old", "new")
    assert elastic("run", "new/jobs.toml", *CPU).refused("is a copy of", "a ran there")
    shutil.rmtree("old")
    write("new/jobs.toml", entry.format("a") + entry.format("b"))
    found = elastic("run", "new/jobs.toml", *CPU)
    assert (found.status, "has changed" in found.err) == (0, False)
    assert Path("new/ran").read_text().split() == ["a", "b"]


@pytest.mark.slow
def test_jobs_go_on_when_their_state_is_moved(site, elastic):
    report = f"{sys.executable} -c 'from elastic.live import report; report(loss=1)'"
    site.write(sh("a", f"{NOTED}; {report}", retries=3))
    controller = site.start("--gpus", 1)
    site.wait_for(ran)
    Path("jobs.run").rename("moved")
    assert controller.wait(60)
    assert "has been moved or deleted" in site.said()
    assert elastic("run", "jobs.toml", *CPU).refused("are still running", "--state")
    shutil.rmtree("jobs.run")
    site.start("--gpus", 1, "--state", "moved")
    site.wait_for(lambda: JobQueue("moved").has_controller)
    Path("free").touch()
    assert site.finish()["results"] == {"a": {"loss": 1}}
    assert ran() == ["0"]


@pytest.mark.slow
def test_two_controllers_never_give_out_one_slot(site, elastic, write):
    site.write(sh("a", NOTED, gpus=2))
    controller = site.start("--gpus", 2)
    site.wait_for(ran)
    controller.kill()  # the job itself holds them
    controller.wait()
    write("other.toml", '[[jobs]]\nname="b"\ncommand=["sh", "-c", "echo $ELASTIC_DEVICES >> ran"]')
    assert elastic("run", "other.toml", *CPU, "--gpus", 2).status == 0
    assert ran() == ["0,1", "2"]


@pytest.mark.slow
def test_a_job_waits_for_devices_that_are_all_taken(site):
    held = [local.lock_device(str(slot)) for slot in range(os.cpu_count())]
    site.write(sh("a", "touch ran"))
    site.start()
    site.wait_until_said("Others are using")
    assert not Path("ran").exists()
    for lock in held:
        os.close(lock)
    assert site.finish()["completed"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "how", "status"),
    [("shepherd", "KILL", 0), ("keeper", "KILL", 0), ("keeper", "KILL", 3), ("keeper", "TERM", 0)],
)
def test_a_job_ends_as_it_did_though_its_supervisor_is_killed(site, victim, how, status):
    """`shepherd` and `keeper` are the stored keys of the supervisor and its monitor."""
    if victim == "keeper" and sys.platform != "linux":
        pytest.skip("only Linux hands an orphan to its grandparent")
    site.write(sh("a", f"{NOTED}; exit {status}"))
    site.start()
    site.wait_for(lambda: ran() and Path("jobs.run/jobs/1-a/runs/1/pids").exists())
    os.kill(pids()[victim], getattr(signal, f"SIG{how}"))
    Path("free").touch()
    found = site.finish(1 if status else 0)
    expected = ["exited with status 3"] if status else []
    assert [one["reason"] for one in found["failures"]] == expected
    assert len(ran()) == 1


@pytest.mark.parametrize("script", ["trap 'exit 0' TERM; sleep 100 & wait", "sleep 100 &"])
def test_a_job_that_is_ended_has_not_finished_though_it_exits_with_0(site, elastic, script):
    site.write(sh("a", script, time_limit=1))
    assert elastic("run", "jobs.toml", *CPU).status == 1


@pytest.mark.slow
def test_a_job_that_finishes_as_it_is_cancelled_ends_once(site, elastic):
    site.write(sh("a", NOTED))
    controller = site.start()
    site.wait_for(ran)
    controller.send_signal(signal.SIGSTOP)
    Path("free").touch()
    site.wait_for(Path("jobs.run/jobs/1-a/runs/1/exit").exists)
    controller.kill()
    controller.wait()
    with StateStore(Path("jobs.run")) as store:
        for action in ("cancel", "retry") * 3:
            store.add_request(1, action)
    found = elastic("run", "jobs.toml", *CPU, "--json")
    assert (found.json["completed"], found.err.count("a finished"), len(ran())) == (1, 1, 1)


def test_tokens_are_for_the_user_alone_even_in_an_open_folder(site, elastic):
    Path("open").mkdir(mode=0o755)
    site.write(sh("a", "true", env={"TOKEN": "hush-hush"}))
    assert elastic("run", "jobs.toml", *CPU, "--state", "open").status == 0
    assert modes_of_files_with(b"hush-hush", "open") == {0o600}


def modes_of_files_with(text, folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {path.stat().st_mode & 0o777 for path in files if text in path.read_bytes()}


def test_a_log_with_no_line_ends_floods_no_terminal(site, elastic):
    site.write(sh("a", "head -c 900000 /dev/zero | tr '\\0' x; printf 'the cause'; exit 1"))
    said = elastic("run", "jobs.toml", *CPU).err
    assert "the cause" in said
    assert len(said) < 1000


@pytest.mark.slow
def test_a_state_and_checkpoints_of_version_1_resume(site, write):
    """The release paused each of three jobs after a few steps, in a folder that has since moved."""
    import torch

    with tarfile.open(STORED / "run-v1.tar.gz") as stored:
        stored.extractall(filter="data")
    names = "plain", "lightning", "trainer"
    for name in names:
        write(f"{name}_job.py", getattr(elastic_scripts, name.upper()))
    states = [row.state for row in site.queue.rows()]
    assert states == ["finished", "failed", "paused", "paused", "paused"]
    write("go", "")
    found = site.run("--gpus", 2, status=1)
    assert (found["completed"], found["failed"], Path("ran").exists()) == (4, 1, False)
    assert modes_of_files_with(b"not-a-secret", "jobs.run") == {0o600}
    for name in names:
        assert len(Path(f"{name}.seen").read_text().split()) == 2 * 1303
        subprocess.run([sys.executable, f"{name}_job.py"], check=True, capture_output=True)
        assert torch.allclose(torch.load(f"{name}.pt"), torch.load("alone.pt"), atol=2e-4)
