"""What `elastic profile` stops for, or says, before it measures."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from elastic.profiler import Observer, Settings, machine, profile
from elastic.profiler.preflight import resolve, resumed_setup


class StopAtTheStart(Observer):
    def __init__(self):
        self.warnings = []

    def warning(self, message):
        self.warnings.append(message)

    def started(self, measurements, budget_s):
        raise KeyboardInterrupt


def warnings_before_the_start(**settings):
    observer = StopAtTheStart()
    with pytest.raises(KeyboardInterrupt):
        profile(
            Settings(model="resnet18", dataset="food101", device="cpu", **settings), ".", observer
        )
    return " ".join(observer.warnings)


def test_shared_memory_must_hold_what_the_loaders_prefetch(elastic, food101, monkeypatch):
    # Two ranks each hold 8 x 2 + 1 batches, of images that take 3 x 224 x 224 x 4 B: 20.5 MB each.
    monkeypatch.setattr(machine, "free_shared_memory_bytes", lambda: 64 * 2**20)
    command = ("profile", "--model", "resnet18", "--dataset", "food101", "--device", "cpu")
    command += ("--data-root", food101, "--loader-workers", 8, "--gpus", "1,2")
    assert elastic(*command).refused("/dev/shm", "only up to batch 3,", "--shm-size")

    monkeypatch.setattr(machine, "free_shared_memory_bytes", lambda: 10**9)
    assert elastic(*command, "--batch-sizes", "8,64").refused("batch 48,", "64 needs 1.3 GB")
    settings = {"data_root": food101, "loader_workers": 8, "gpus": [1, 2]}
    assert "only up to batch 48," in warnings_before_the_start(**settings)
    assert "/dev/shm" not in warnings_before_the_start(**settings, batch_sizes=[48])


@pytest.mark.slow
def test_batches_that_shared_memory_cannot_hold_are_left_out(food101, monkeypatch):
    monkeypatch.setattr(machine, "free_shared_memory_bytes", lambda: 10 * 3 * 3 * 32 * 32 * 4)
    settings = Settings(
        model="shufflenet_v2_x0_5",
        dataset="food101",
        device="cpu",
        gpus=[1],
        data_root=food101,
        image_size=32,
        loader_workers=1,
        full_grid=True,
        budget_s=1,
    )
    assert [point.local_batch for point in profile(settings).measurements.points] == [2, 4, 8]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins a process to a core")
def test_busy_cores_are_told():
    spin = (
        "import os, sys; os.sched_setaffinity(0, [int(sys.argv[1])]); print(flush=True)\nwhile 1: 0"
    )
    core = str(min(machine._own_cores()))
    with subprocess.Popen([sys.executable, "-c", spin, core], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            told = warnings_before_the_start(gpus=[machine.cores()])
        finally:
            other.kill()
    assert "cores busy, which spoils timings" in told


def test_an_apple_chip_is_named_and_a_run_stored_under_its_family_resumes(monkeypatch):
    def sysctl(command, **_):
        assert command[-1] == "machdep.cpu.brand_string"
        return SimpleNamespace(stdout="Apple M2 Pro\n")

    settings = Settings(model="resnet18", dataset="food101", device="cpu")
    monkeypatch.setattr(machine.platform, "processor", lambda: "arm")
    with monkeypatch.context() as patch:
        patch.setattr(machine, "cpu_name", lambda: "arm")
        stored = resolve(settings).setup
    monkeypatch.setattr(machine.platform, "system", lambda: "Darwin")
    monkeypatch.setattr(machine.subprocess, "run", sysctl)
    setup = resolve(settings).setup
    assert setup.hardware.device_name == "Apple M2 Pro"
    assert resumed_setup(setup, settings, stored) == stored
