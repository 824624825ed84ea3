"""Real worker processes, training over Gloo."""

import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from elastic.profiler import Observer, Settings, profile
from elastic.profiler.timing.steady import sustained
from elastic.profiles import Measurements

pytestmark = pytest.mark.slow

MODEL = "shufflenet_v2_x0_5"
SAVED = Path(f"profiles/{MODEL}-cifar100.measurements.json")


def quick(**settings):
    defaults = {"model": MODEL, "dataset": "cifar100", "device": "cpu", "budget_s": 1}
    return Settings(**defaults | settings)


def configurations(things):
    return [(thing.gpus, thing.local_batch) for thing in things]


class Recorder(Observer):
    def __init__(self):
        self.activities, self.warnings, self.ranks = [], [], set()
        # An earlier test may have left joblib's reusable pool running.
        self._others = set(psutil.Process().children())

    def live_ranks(self):
        return [child for child in psutil.Process().children() if child not in self._others]

    def working(self, activity):
        self.activities.append(activity)
        self.ranks.update(self.live_ranks())

    def warning(self, message):
        self.warnings.append(message)


def test_the_three_commands_on_real_images(elastic, food101, write):
    command = ("profile", "--model", MODEL, "--dataset", "food101", "--data-root", food101)
    command += ("--device", "cpu", "--image-size", 32, "--gpus", "1,2", "--batch-sizes", "2,8")
    result = elastic(*command, "--budget", 1, "--name", "tiny")
    assert result.status == 0, result.err
    assert "CPU" in result.out
    assert "GPU" not in result.out
    assert "2 CPU workers, batch 8" in result.err

    saved = Measurements.load("profiles/tiny.measurements.json")
    assert configurations(saved.points) == [(1, 2), (1, 8), (2, 2), (2, 8)]
    assert (saved.setup.workload.synthetic_data, saved.setup.workload.classes) == (False, 2)
    assert saved.gradient_bytes == 4 * saved.parameters
    for point in saved.points:
        assert point.weights_agree
        assert point.device == "cpu"
        assert point.step_time == pytest.approx(sustained(point.step_times).step_s)
        global_batch = point.gpus * point.local_batch
        assert point.samples_per_s == pytest.approx(global_batch / point.step_time)
        assert point.data_time > 0
        parts_s = point.compute_time + point.sync_time + point.data_time
        assert parts_s == pytest.approx(point.step_time)
        assert bool(point.no_sync_step_times) == (point.gpus == 2)
        assert point.power_w is None
    assert saved.gradient_bytes in [timing.size_bytes for timing in saved.all_reduce]
    assert len(saved.all_reduce) > 3
    for timing in saved.all_reduce:
        algbw = timing.size_bytes / timing.time_s / 1e9
        assert (timing.algbw_gb_per_s, timing.busbw_gb_per_s) == pytest.approx((algbw, algbw))

    assert elastic(*command, "--name", "tiny", "--json").json == saved.model_dump(mode="json")
    other = elastic(*command, "--name", "tiny", "--precision", "bf16")
    assert other.refused("precision was fp32 and is now bf16", "--overwrite")

    assert "CPU" in elastic("fit").out
    trace = write("t.csv", "submit_time,duration,gpus,profile\n0,500,2,tiny\n9,500,4,tiny\n")
    outcome = elastic("replay", trace, "--json").json
    assert outcome["completed"] == 2
    assert any("CPU workers" in assumption for assumption in outcome["assumptions"])


def test_the_default_sweep_starts_workers_once_a_count_and_labels_synthetic_data():
    recorder = Recorder()
    saved = profile(quick(gpus=[1, 2], budget_s=60), observer=recorder).measurements
    assert len(recorder.ranks) == 1 + 2
    for gpus in (1, 2):
        assert len([point for point in saved.points if point.gpus == gpus]) >= 3
    assert saved.setup.workload.synthetic_data
    assert any("synthetic" in warning for warning in recorder.warnings)


def test_a_killed_rank_and_a_hung_rank_each_cost_one_point():
    class Saboteur(Recorder):
        def working(self, activity):
            super().working(activity)
            if activity.endswith("batch 2: timing, 1 done"):
                self.live_ranks()[-1].kill()
            elif activity.endswith("batch 3: timing, 1 done"):
                self.live_ranks()[-1].suspend()

    saboteur = Saboteur()
    run = profile(quick(gpus=[2], batch_sizes=[2, 3, 4], timeout_s=10), observer=saboteur)
    crash, hang = run.measurements.failures
    assert (crash.local_batch, crash.kind, hang.local_batch, hang.kind) == (2, "crash", 3, "hang")
    assert "ended by a signal" in crash.message
    hung = Path(re.search(r"logs are in (\S+)\)", hang.message)[1])
    assert "most recent call first" in (hung / "rank-0.log").read_text()
    assert configurations(run.measurements.points) == [(2, 4)]
    assert not any(rank.is_running() for rank in saboteur.ranks)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory limit")
def test_running_out_of_memory_brackets_the_largest_batch_and_ends_one_point():
    settings = quick(
        gpus=[1, 2],
        batch_sizes=[2, 5000, 9000],
        image_size=128,
        memory_limit_gb=0.4,
        find_largest_batch=True,
        budget_s=150,
    )
    recorder = Recorder()
    saved = profile(settings, observer=recorder).measurements
    limit = saved.batch_limit
    assert 4 <= limit.fits < limit.too_large <= max(limit.fits + 1, limit.fits * 17 / 16)
    assert configurations(saved.points) == [(1, 2), (2, 2)]
    assert [(f.gpus, f.local_batch, f.kind) for f in saved.failures] == [(1, 5000, "out_of_memory")]


def test_running_out_of_memory_on_two_ranks_ends_the_group():
    saved = profile(quick(gpus=[2], batch_sizes=[2, 10**8])).measurements
    assert configurations(saved.points) == [(2, 2)]
    assert saved.failures[0].kind == "out_of_memory"


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_process_and_resumes(how):
    command = [sys.executable, "-m", "elastic", "profile", "--model", MODEL, "--device", "cpu"]
    command += ["--dataset", "cifar100", "--gpus", "1", "--batch-sizes", "2,3,4"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "batch 2" in line)
        (rank,) = psutil.Process(process.pid).children()
        process.send_signal(how)
        last_words = process.stderr.read()
    if how == signal.SIGINT:
        assert process.returncode == 130
        assert "Traceback" not in last_words
    give_up_s = time.monotonic() + 30
    while is_alive(rank):
        assert time.monotonic() < give_up_s
        time.sleep(0.1)

    before = Measurements.load(SAVED).points
    after = profile(quick(gpus=[1], batch_sizes=[2, 3, 4])).measurements.points
    assert 1 <= len(before) < 3
    assert (after[: len(before)], len(after)) == (before, 3)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_run_that_measures_nothing_fails_with_the_cause(elastic):
    # Batch normalisation refuses a single value a channel.
    result = elastic(
        *("profile", "--model", MODEL, "--dataset", "cifar100"),
        *("--device", "cpu", "--gpus", 1, "--batch-sizes", 1),
    )
    assert result.status == 1
    assert "No point could be measured" in result.err
    assert "more than 1 value per channel" in result.err
