"""`elastic run --slurm`, on a real Slurm with two nodes of two made-up GPUs."""

import shutil
import time
from pathlib import Path

import elastic_scripts
import pytest
from live_proof import SLEEPER
from slurm_cluster import PATH, slurm_cluster

pytestmark = pytest.mark.slow
WAIT = "while [ ! -e free ]; do sleep 0.1; done"


@pytest.fixture(scope="module")
def slurm():
    settings = "SchedulerParameters=batch_sched_delay=0\nPreemptType=preempt/partition_prio\n"
    settings += "PreemptMode=CANCEL\nPartitionName=urgent Nodes=ALL PriorityTier=9 DefMemPerCPU=100"
    with slurm_cluster(gpus={"t4": 2}, partitions={"main": 2}, settings=settings) as cluster:
        yield cluster


@pytest.fixture
def site(site, slurm, write):
    site.env |= slurm.env
    site.options = ["--slurm", "--gpus", "4", "--gpus-per-node", "2", "--poll", "1"]
    write("sleeper.py", SLEEPER)
    yield site
    slurm.run("scancel", "--me")


def sleeper(**keys):
    """It goes on until the file `go` exists."""
    command = ["sleeper.py", "[0.1, 0.1, 0.1, 0.1]", "1000000"]
    return {"name": "t", "command": command, "elastic": True, "restart_delay": 0.1} | keys


def ends(site, name="t"):
    return [(run.gpus, run.end) for run in site.record(name).started_attempts]


def test_training_is_resized_across_nodes(site, write):
    write("train.py", elastic_scripts.PLAIN)
    site.write({"name": "t", "command": ["train.py"], "gpus": 3, "max_gpus": 3, "elastic": True})
    site.start("--policy", "dp", "--learn", "none")
    site.wait_until_training("t", 3)
    odd = "a'b\n#SBATCH --gres=gpu:99\n$(touch pwned)"
    site.queue.add("x; touch pwned", ["sh", "-c", f'printf %s "$0" > odd; {WAIT}', odd], gpus=2)
    site.wait_until_training("t", 2)
    write("free", "")
    site.wait_until_training("t", 3)  # on two, an epoch's last step would have a filler
    write("go", "")
    assert site.finish()["completed"] == 2
    assert [run.nodes for run in site.record("t").started_attempts][:2] == [2, 1]
    assert sorted(map(int, Path("t.seen").read_text().split())) == sorted([*range(1303)] * 2)
    assert (Path("odd").read_text(), Path("pwned").exists()) == (odd, False)


def test_a_preempted_job_resumes_and_a_cancelled_one_does_not(site, slurm, write):
    site.write(sleeper(gpus=2, max_gpus=2), {"name": "rigid", "command": ["sh", "-c", WAIT]})
    site.start()
    site.wait_until_training("t", 2)
    site.wait_for(lambda: site.record("rigid").started_attempts)
    slurm.run("scancel", site.record("rigid").active_attempt.slurm_id)
    site.wait_for(lambda: site.record("rigid").ending)
    slurm.run(
        "sbatch",
        "--partition=urgent",
        "--nodes=2",
        "--gres=gpu:2",
        "--output=/dev/null",
        "--wrap=true",
    )
    site.wait_for(lambda: len(site.record("t").attempts) > 1)
    write("go", "")
    found = site.finish(1)
    assert ends(site) == [(2, "interrupted"), (2, "finished")]
    assert [one["reason"] for one in found["failures"]] == ["was ended by Slurm (CANCELLED)"]


def test_gpus_are_not_given_up_while_others_wait_for_them(site, slurm, write):
    site.write(sleeper(gpus=4))
    site.start("--policy", "dp", "--learn", "none")
    site.wait_until_training("t", 4)
    theirs = slurm.run(
        "sbatch", "--parsable", "--gres=gpu:2", "--output=/dev/null", "--wrap=true"
    ).stdout.strip()
    site.wait_for(lambda: "Resources" in slurm.run("squeue", f"--job={theirs}").stdout)
    # The controller lists the whole queue only at every third poll, so allow it two tries.
    queued_s = time.time()
    site.wait_for(lambda: site.record("t").status.written_s > queued_s + 7)
    site.queue.add("quick", ["true"])
    site.wait_for(lambda: site.record("t").status.written_s > queued_s + 11)
    assert ends(site) == [(4, None)]
    slurm.run("scancel", theirs)
    site.wait_for(lambda: site.record("quick").ending)
    write("go", "")
    assert site.finish()["completed"] == 2
    assert ends(site)[0] == (4, "paused")


def test_a_spell_of_crowding_moves_no_job_under_fifo(site, slurm, write):
    site.write(sleeper(gpus=4), sleeper(name="next", gpus=4))
    site.start("--policy", "fifo")
    site.wait_until_training("t", 4)
    theirs = slurm.run("sbatch", "--parsable", "--gres=gpu:2", "--output=/dev/null", "--wrap=true")
    for _ in range(2):
        steps = site.record("t").status.samples
        site.wait_for(lambda: site.record("t").status.samples > steps + 50)  # noqa: B023
        slurm.run("scancel", theirs.stdout.strip())
    write("go", "")
    assert site.finish()["restarts"] == 0


def test_a_killed_controller_and_a_failing_slurm_submit_nothing_twice(site, slurm, write):
    """sbatch's first answer is lost, and squeue fails for a while."""
    real = {name: shutil.which(name, path=PATH) for name in ("squeue", "sbatch")}
    lost = "echo Socket timed out >&2; exit 1"
    here = Path.cwd()
    write(
        "bin/squeue",
        f"#!/bin/sh\necho >> {here}/polls\n[ -e {here}/down ] && {{ {lost}; }}\n"
        f'exec {real["squeue"]} "$@"',
    ).chmod(0o755)
    write(
        "bin/sbatch", f'#!/bin/sh\n{real["sbatch"]} "$@"\nif mkdir {here}/once; then {lost}; fi'
    ).chmod(0o755)
    site.env["PATH"] = f"{here}/bin:{PATH}"
    site.write(
        *(
            {"name": f"j{at}", "command": ["sh", "-c", f"echo {at} >> ran; {WAIT}"], "gpus": 2}
            for at in range(3)
        )
    )
    write("down", "")
    site.start()
    site.wait_for(lambda: Path("polls").exists() and len(Path("polls").read_text()) >= 2)
    assert site.said().count("Slurm says") == 1
    site.controllers[0].kill()
    Path("down").unlink()
    site.start()
    site.wait_for(lambda: Path("ran").exists() and len(Path("ran").read_text().split()) == 2)
    assert len(slurm.run("squeue", "--noheader").stdout.splitlines()) == 2
    write("free", "")
    found = site.finish()
    assert (found["completed"], sorted(Path("ran").read_text().split())) == (3, ["0", "1", "2"])
    assert len(Path("polls").read_text()) < 4 + 2 * found["makespan_s"]


def test_a_job_that_slurm_refuses_fails_with_its_words(site):
    site.write({"name": "a", "command": ["true"], "partition": "absent"})
    assert "invalid partition" in site.run(status=1)["failures"][0]["reason"]
