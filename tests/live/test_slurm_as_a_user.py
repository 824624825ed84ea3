"""`elastic run --slurm` by an ordinary user, from whom Slurm hides what it shows to root."""

import os
import pwd
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest
from live_jobs import WAIT, sh
from slurm_cluster import PATH, slurm_cluster

pytestmark = pytest.mark.slow
SETTINGS = """\
SchedulerParameters=batch_sched_delay=0
PrivateData=jobs
PartitionName=secret Nodes=ALL Hidden=YES DefMemPerCPU=100
PartitionName=generous Nodes=ALL DefCpuPerGPU=6 DefMemPerCPU=100
"""
NOTED = f"echo $SLURM_JOB_ID >> ran; {WAIT}"


@pytest.fixture(scope="module")
def as_user():
    if os.getuid():
        pytest.skip("only root can run Slurm and submit as another user")
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


@pytest.fixture(scope="module")
def python(as_user):
    """A copy that anyone can run, since the real one may lie in root's home, and its variables."""
    base, program = Path(sys.base_prefix), Path(sys.executable).resolve()
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder)).chmod(0o755)
        library, needless = Path(os.__file__).parent, ("site-packages", "test", "config-*")
        shutil.copytree(
            library, copy / library.relative_to(base), ignore=shutil.ignore_patterns(*needless)
        )
        for path in (program, *base.glob("lib/libpython*.so*")):
            (copy / path.relative_to(base)).parent.mkdir(exist_ok=True)
            shutil.copy(path, copy / path.relative_to(base))
        packages = Path(__file__).parents[2], sysconfig.get_path("purelib")
        env = {"PYTHONPATH": ":".join(map(str, packages)), "LD_LIBRARY_PATH": f"{copy}/lib"}
        command = copy / program.relative_to(base), "-c", "import elastic.live.runner"
        if subprocess.run(command, env=env, cwd="/", capture_output=True, **as_user).returncode:
            pytest.skip("other users cannot read this checkout")
        yield command[0], env


@pytest.fixture(scope="module")
def slurm(as_user):
    with slurm_cluster(gpus={"t4": 4}, settings=SETTINGS) as cluster:
        yield cluster


@pytest.fixture
def site(site, slurm, as_user, python, monkeypatch):
    # pytest's own folder is closed to others. A job that is cancelled below may still write here.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.chown(folder, as_user["user"], as_user["group"])
        monkeypatch.chdir(folder)
        site.python, own_env = python
        site.env |= slurm.env | own_env | {"HOME": folder, "XDG_CACHE_HOME": folder}
        site.options, site.as_user = ["--slurm", "--gpus", "4", "--poll", "1"], as_user
        yield site
        slurm.run("scancel", "--user=nobody")


def wrap(site, program, lines):
    """Run these lines of shell before the real program."""
    (folder := Path("bin").resolve()).mkdir(exist_ok=True)
    real = shutil.which(program, path=PATH)
    (folder / program).write_text(f'#!/bin/sh\nreal={real}\n{lines}\nexec $real "$@"\n')
    (folder / program).chmod(0o755)
    site.env["PATH"] = f"{folder}:{PATH}"


def started(site):
    site.wait_for(lambda: Path("ran").exists() and Path("ran").read_text())
    return Path("ran").read_text().strip()


def check_followed_and_cancelled(site, slurm):
    """Eight polls without it would have it taken for lost."""
    Path("polls").write_text("")
    Path("polls").chmod(0o666)
    site.wait_for(lambda: len(Path("polls").read_text()) > 9)
    assert [run.end for run in site.record("a").attempts] == [None]
    site.queue.cancel("a")
    assert site.finish()["cancelled"] == 1
    listed = slurm.run("squeue", "--states=all", "-ho%T", f"--job={started(site)}")
    assert listed.stdout.split() == ["CANCELLED"]


def test_a_job_in_a_hidden_partition_with_an_edited_comment_is_followed(site, slurm):
    wrap(site, "squeue", "echo >> polls")
    site.write(sh("a", NOTED, partition="secret", retries=1, sbatch=["--comment=mine"]))
    site.start()
    assert "Comment=mine" in slurm.run("scontrol", "show", "job", started(site)).stdout
    assert not slurm.run("scontrol", "update", f"job={started(site)}", "comment=a|b\nc").returncode
    check_followed_and_cancelled(site, slurm)
    assert site.said().count("PrivateData") == 1


def test_a_job_on_another_cluster_is_followed(site, slurm):
    """The real one plays the other cluster, and the user's own has no jobs."""
    elsewhere = '[ "$1" = --clusters=other ] || exit 0; shift'
    wrap(site, "squeue", f"echo >> polls; {elsewhere}; echo CLUSTER: other")
    for program in ("scancel", "scontrol", "sinfo"):
        wrap(site, program, elsewhere)
    wrap(site, "sbatch", 'shift 2; echo "$($real --parsable "$@");other"; exit')
    site.write(sh("a", NOTED, retries=1, sbatch=["--clusters=other"]))
    site.start()
    started(site)
    check_followed_and_cancelled(site, slurm)


def test_a_job_ended_at_its_time_limit_has_not_finished_though_it_exits_with_0(site, slurm):
    site.write(sh("a", f"trap 'exit 0' TERM; {NOTED}", time_limit="5m"))
    site.start()
    assert not slurm.run("scontrol", "update", f"job={started(site)}", "EndTime=now+1").returncode
    assert site.finish(1)["failures"][0]["reason"] == "was ended by Slurm (TIMEOUT)"


def test_a_job_gets_cpus_for_its_gpus_and_keeps_its_own_gres(site, slurm):
    noted = "echo $SLURM_CPUS_ON_NODE $SLURM_GPUS_ON_NODE > $ELASTIC_JOB"
    site.write(
        sh("plain", noted, gpus=4),
        sh("by-site", noted, gpus=2, partition="generous"),
        sh("own", noted, sbatch=["--cpus-per-task=3"]),
        sh("gres", f"{noted}; scontrol show job $SLURM_JOB_ID > job", sbatch=["--gres=scratch:7"]),
    )
    assert site.run()["completed"] == 4
    found = {name: Path(name).read_text() for name in ("plain", "by-site", "own", "gres")}
    assert found == {"plain": "16 4\n", "by-site": "12 2\n", "own": "3 1\n", "gres": "4 1\n"}
    assert "scratch:7" in Path("job").read_text()


@pytest.mark.parametrize("limit", ["AssocGrpSubmitJobsLimit", "QOSGrpSubmitJobsLimit"])
def test_a_submit_limit_is_waited_out(site, limit):
    wrap(site, "sbatch", f"mkdir once && echo sbatch: error: {limit} >&2 && exit 1")
    site.write(sh("a", "echo >> ran"))
    assert site.run()["completed"] == 1
    assert Path("ran").read_text() == "\n"


def test_jobs_of_a_deleted_state_are_not_submitted_again(site):
    site.write(sh("a", NOTED))
    site.start()
    started(site)
    site.controllers[0].kill()
    site.controllers[0].wait()
    Path("jobs.run/state.sqlite").unlink()
    site.run(status=2)
    assert f"Slurm job {started(site)}" in site.said()
