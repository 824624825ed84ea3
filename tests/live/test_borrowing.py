"""Elastic jobs that borrow from a preemptible partition or QOS, on a real Slurm."""

from pathlib import Path

import elastic_scripts
import pytest
from live_jobs import WAIT
from live_proof import SLEEPER
from slurm_cluster import slurm_cluster

pytestmark = pytest.mark.slow
SETTINGS = """\
SchedulerParameters=batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=warned Nodes=ALL PriorityTier=0 GraceTime=60 DefMemPerCPU=100
PartitionName=sudden Nodes=ALL PriorityTier=0 DefMemPerCPU=100
PartitionName=safe Nodes=ALL PreemptMode=OFF DefMemPerCPU=100"""
BY_QOS = "SchedulerParameters=batch_sched_delay=0\nPreemptType=preempt/qos\nPreemptMode=CANCEL"


@pytest.fixture(scope="module")
def slurm():
    with slurm_cluster(gpus={"t4": 1}, partitions={"main": 2}, settings=SETTINGS) as cluster:
        yield cluster


@pytest.fixture
def site(site, slurm):
    site.env |= slurm.env
    site.options = ["--slurm", "--gpus", "2", "--gpus-per-node", "1", "--poll", "1"]
    yield site
    slurm.run("scancel", "--me")


def attempts(site):
    started = site.record("t").started_attempts
    assert len({one.slurm_id for one in started}) == 1, "it went back to Slurm's queue"
    return [(one.gpus, one.end) for one in started]


def crowd_in(slurm):
    script = f"--wrap=touch came; {WAIT}"
    assert not slurm.run("sbatch", "--gres=gpu:1", "--output=/dev/null", script).returncode


def test_training_grows_and_saves_at_the_warning_without_losing_a_sample(site, slurm, write):
    write("train.py", elastic_scripts.PLAIN)
    site.write({"name": "t", "command": ["train.py"], "elastic": True, "restart_delay": 1})
    site.start("--borrow-partition", "warned")
    site.wait_until_training("t", 2)
    crowd_in(slurm)
    site.wait_for(Path("came").exists, limit_s=45)  # well within the grace
    site.wait_until_training("t", 1)
    write("go", "")
    assert site.finish()["completed"] == 1
    assert attempts(site) == [(1, "paused"), (2, "paused"), (1, "finished")]
    assert sorted(map(int, Path("t.seen").read_text().split())) == sorted([*range(1303)] * 2)


def test_with_no_warning_it_goes_back_to_its_checkpoint_and_a_new_controller_goes_on(
    site, slurm, write
):
    write("sleeper.py", SLEEPER)
    command = ["sleeper.py", "[0.2, 0.1]", "1000000"]
    site.write({"name": "t", "command": command, "elastic": True, "restart_delay": 1})
    site.start("--borrow-partition", "sudden")
    site.wait_until_training("t", 2)
    site.controllers[-1].kill()
    site.controllers[-1].wait()
    site.start("--borrow-partition", "sudden")
    (loan,) = slurm.run("squeue", "-h", "--partition=sudden", "--format=%i").stdout.split()
    slurm.run("scancel", "--full", "--signal=KILL", loan)
    crowd_in(slurm)
    site.wait_until_training("t", 1)
    write("go", "")
    assert site.finish()["completed"] == 1
    assert [gpus for gpus, _ in attempts(site)] == [1, 2, 1]


def test_a_loan_makes_way_for_the_runs_own_next_job_and_none_is_left(site, slurm, write):
    write("sleeper.py", SLEEPER)
    command = ["sleeper.py", "[0.2, 0.1]", "1000000"]
    site.write({"name": "t", "command": command, "elastic": True, "restart_delay": 1})
    site.start("--borrow-partition", "sudden")
    site.wait_until_training("t", 2)
    site.queue.add("next", ["sh", "-c", WAIT], gpus=1)
    site.wait_until_started("next")
    site.wait_until_training("t", 1)
    write("go", ""), write("free", "")
    assert site.finish()["completed"] == 2
    assert attempts(site) == [(1, "paused"), (2, "paused"), (1, "finished")]
    assert not slurm.run("squeue", "-h", "--partition=sudden", "--states=R,PD").stdout


@pytest.mark.parametrize(
    ("option", "phrase"),
    [
        ("--borrow-partition=safe", "partition safe are never preempted"),
        ("--borrow-partition=main", "partition main are never preempted"),  # none outranks it
        ("--borrow-partition=x", "shows no partition x"),
        ("--borrow-qos=spare", "preempts by partition"),
    ],
)
def test_what_cannot_be_borrowed_from_is_refused(option, phrase, site):
    site.write({"name": "t", "command": ["true"]})
    site.run(option, status=2)
    assert phrase in " ".join(site.said().split())


def test_a_job_borrows_under_a_qos_that_another_preempts_and_under_no_other(site, write):
    write("sleeper.py", SLEEPER)
    command = ["sleeper.py", "[0.2, 0.1]", "1000000"]
    site.write({"name": "t", "command": command, "elastic": True, "restart_delay": 1})
    shape = {"gpus": {"t4": 1}, "partitions": {"main": 2}, "accounts": {"team": None}}
    with slurm_cluster(**shape, settings=BY_QOS) as slurm:
        site.env |= slurm.env
        for change in (
            "add qos spare GraceTime=60",
            "modify qos normal set Preempt=spare",
            "modify account team set QOS+=spare DefaultQOS=normal",
        ):
            assert not slurm.run("sacctmgr", "-i", *change.split()).returncode
        site.run("--borrow-qos=normal", status=2)
        assert "QOS normal are never preempted" in " ".join(site.said().split())

        site.start("--borrow-qos=spare")
        site.wait_until_training("t", 2)
        assert sorted(slurm.run("squeue", "-h", "--format=%q").stdout.split()) == [
            "normal",
            "spare",
        ]
        crowd_in(slurm)
        site.wait_for(Path("came").exists, limit_s=45)  # well within the grace
        site.wait_until_training("t", 1)
        write("go", "")
        assert site.finish()["completed"] == 1
        write("free", "")  # or the other job outlives its cluster
    assert attempts(site) == [(1, "paused"), (2, "paused"), (1, "finished")]
