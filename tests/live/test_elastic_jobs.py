"""Real training, through torchrun, that is resized and interrupted."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import elastic_scripts
import psutil
import pytest
from live_proof import SLEEPER

from elastic.live.mailbox import MAILBOX_VARIABLE
from elastic.profiles import read_measurements

pytestmark = pytest.mark.slow
JOB = {"name": "t", "command": ["train.py"], "gpus": 2, "elastic": True, "restart_delay": 0.1}
HOLD = ["sh", "-c", "touch held; while [ ! -e free ]; do sleep 0.1; done"]


def layouts(site):
    return [(run.gpus, run.end) for run in site.record("t").started_attempts]


def check_same_as_alone(*, is_once_each=True):
    import torch

    subprocess.run([sys.executable, "train.py"], check=True, capture_output=True)
    assert torch.allclose(torch.load("t.pt"), torch.load("alone.pt"), atol=2e-4)
    seen = Counter(Path("t.seen").read_text().split())
    assert len(seen) == 1303
    assert not is_once_each or set(seen.values()) == {2}


@pytest.mark.parametrize("script", ["PLAIN fsdp", "TRAINER"])
def test_a_job_resized_twice_ends_with_the_weights_of_one_left_alone(site, write, script):
    name, *arguments = script.split()
    write("train.py", getattr(elastic_scripts, name))
    site.write(JOB | {"command": ["train.py", *arguments]})
    site.start("--gpus", 2, "--policy", "dp", "--learn", "none")
    site.wait_until_training("t", 2)
    site.queue.add("hold", HOLD)
    site.wait_until_training("t", 1)
    write("free", "")
    site.wait_until_training("t", 2)
    write("go", "")
    found = site.finish()
    assert layouts(site) == [(2, "paused"), (1, "paused"), (2, "finished")]
    assert (found["completed"], found["failed"], found["restarts"]) == (2, 0, 2)
    check_same_as_alone()


def test_ctrl_c_saves_elastic_jobs_and_a_kill_costs_only_what_was_not_saved(site, write):
    write("train.py", elastic_scripts.PLAIN)
    site.write(
        JOB | {"gpus": 1, "max_gpus": 1, "retries": 1, "env": {"EVERY": "0.01"}},
        {"name": "hold", "command": HOLD},
    )
    site.start("--gpus", 2)
    site.wait_until_training("t", 1)
    site.interrupt()
    assert "Still running: hold." in site.said()
    assert layouts(site) == [(1, "paused")]
    saved = site.record("t").status.samples

    site.start("--gpus", 2)
    site.wait_for(
        lambda: (run := site.record("t").active_attempt) and run.status and run.status.step_s
    )
    # It saves at every step, so this may well land in a checkpoint.
    for process in psutil.process_iter(["environ"]):
        if "1-t/runs/2" in (process.info["environ"] or {}).get(MAILBOX_VARIABLE, ""):
            process.kill()
    write("go", "")
    write("free", "")
    assert site.finish()["completed"] == 2
    assert layouts(site) == [(1, "paused"), (1, "interrupted"), (1, "finished")]
    assert site.record("t").attempts[1].status.saved_samples > saved > 0
    check_same_as_alone(is_once_each=False)
    (table,) = Path("jobs.run/measurements").iterdir()
    assert read_measurements(table).points[0].step_time == pytest.approx(0.39, rel=0.3)


def test_a_job_that_runs_out_of_memory_after_a_resize_goes_back(site, write):
    write("train.py", elastic_scripts.PLAIN)
    site.write(JOB | {"env": {"BAD_SIZE": "1"}})
    site.start("--gpus", 2, "--policy", "dp", "--learn", "none")
    site.wait_until_training("t", 2)
    site.queue.add("quick", ["true"])
    site.wait_for(lambda: site.record("t").min_gpus == 2)
    write("go", "")
    assert site.finish()["failed"] == 0
    assert layouts(site) == [(2, "paused"), (1, "out of memory"), (2, "finished")]
    check_same_as_alone()


def test_a_checkpoint_that_fails_leaves_the_last_one_and_the_job_running(site, write):
    limit = "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
    limit += "real = torch.distributed.checkpoint.save\n"
    limit += (
        "def save(*given, **named):\n"
        "    most = 1000 if os.path.exists('full') else -1\n"
        "    resource.setrlimit(resource.RLIMIT_FSIZE, (most, -1))\n"
        "    try: real(*given, **named)\n"
        "    finally: resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))\n"
        "torch.distributed.checkpoint.save = save\n"
    )
    write("train.py", elastic_scripts.PLAIN.replace("model = net\n", limit + "model = net\n"))
    site.write(JOB | {"env": {"EVERY": "0.5"}})
    site.start("--gpus", 2, "--policy", "dp", "--learn", "none")
    site.wait_for(lambda: (one := site.record("t")) and one.status and one.status.saved_samples)
    write("full", "")
    site.queue.add("quick", ["true"])
    site.wait_for(lambda: "could not save" in site.record("t").reason)
    (last,) = Path("jobs.run/jobs/1-t/checkpoints").glob("step-*")
    assert (last / ".metadata").is_file()
    assert not site.record("quick").attempts
    write("go", "")
    assert site.finish()["completed"] == 2
    assert layouts(site) == [(2, "finished")]


def test_a_cancelled_job_saves_first(site, write):
    write("sleeper.py", SLEEPER)
    site.write(JOB | {"command": ["sleeper.py", "[0.1, 0.1]", "1000000"], "max_gpus": 2})
    site.start("--gpus", 2, "--policy", "fifo")
    site.wait_until_training("t", 2)
    site.queue.cancel("t")
    assert site.finish()["cancelled"] == 1
    assert layouts(site) == [(2, "paused")]


def test_a_job_that_ignores_the_request_to_save_is_left_running(site, write):
    site.write(JOB | {"command": HOLD, "save_timeout": 1})
    site.start("--gpus", 2, "--policy", "dp")
    site.wait_for(Path("held").exists)
    site.queue.add("quick", ["true"])
    site.wait_for(lambda: "left running" in site.record("t").reason)
    assert not site.record("quick").attempts
    write("free", "")
    assert site.finish()["completed"] == 2
    assert layouts(site) == [(2, "finished")]


MANUAL = elastic_scripts.LIGHTNING.replace(
    "        self.net = net\n", "        self.net, self.automatic_optimization = net, False\n"
).replace(
    '        return self.net(**batch)["loss"]\n',
    "        self.optimizers().zero_grad()\n"
    '        self.manual_backward(self.net(**batch)["loss"])\n'
    "        self.optimizers().step()\n",
)


def test_a_job_that_optimizes_manually_waits_for_all_of_its_gpus(site, write):
    write("train.py", MANUAL)
    write("go", "")
    site.write({"name": "hold", "command": HOLD}, JOB)
    site.start("--gpus", 2)
    site.wait_for(
        lambda: (one := site.record("t")) and one.min_gpus == 2 and not one.active_attempt
    )
    write("free", "")
    assert site.finish()["completed"] == 2
    assert layouts(site) == [(1, "unsuited"), (2, "finished")]
    check_same_as_alone(is_once_each=False)


def test_a_script_for_one_process_is_not_grown(site, write):
    write("train.py", elastic_scripts.PLAIN.replace('"RANK" in os.environ', "False"))
    write("go", "")
    site.write(JOB | {"gpus": 1})
    assert site.run("--gpus", 2)["completed"] == 1
    assert layouts(site) == [(2, "unsuited"), (1, "finished")]
    check_same_as_alone()
