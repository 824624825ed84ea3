"""What only a real GPU can show. One is enough."""

import re
import statistics
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from elastic.profiler import Recorder, Settings, nvml, profile
from elastic.profiles import Measurements

pytestmark = pytest.mark.gpu


def on_one_gpu(**settings):
    defaults = {"model": "resnet18", "dataset": "food101", "device": "cuda", "gpus": [1]}
    return profile(Settings(**defaults | settings)).measurements


def half():
    return "bf16" if torch.cuda.get_device_capability()[0] >= 8 else "fp16"


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    settings = Settings(
        model="resnet18", dataset="food101", gpus=[1], memory_limit_gb=3, budget_s=45
    )
    return profile(settings, tmp_path_factory.mktemp("searched")).measurements


def test_the_search_finds_the_memory_limit_and_training_goes_on(searched):
    assert 32 < searched.batch_limit.fits < searched.batch_limit.too_large
    assert 1.5e9 < max(point.peak_memory_bytes for point in searched.points) <= 3e9


def test_training_goes_over_nccl_with_telemetry(searched):
    assert searched.setup.hardware.backend == "nccl"
    assert {"cuda", "nccl", "driver"} <= set(searched.setup.versions)
    small, *_, large = searched.points
    assert searched.gradient_bytes < small.peak_memory_bytes < large.peak_memory_bytes
    assert small.step_time < large.step_time
    assert 10 < large.power_w < 2000
    assert large.step_energy_j == pytest.approx(large.power_w * large.step_time)
    assert 0.5 < large.utilisation <= 1


def test_the_search_leaves_nothing_behind_that_slows_a_point(searched):
    after = searched.points[-1]
    (fresh,) = on_one_gpu(batch_sizes=[after.local_batch], memory_limit_gb=3).points
    assert after.step_time == pytest.approx(fresh.step_time, rel=0.05)


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16", "fp16"])
def test_each_precision_trains_under_its_own_flags(precision):
    is_ampere = half() == "bf16"
    if precision in ("tf32", "bf16") and not is_ampere:
        pytest.skip("needs an Ampere GPU or newer")
    (point,) = on_one_gpu(batch_sizes=[32], precision=precision, restart_cost=False).points
    way = "tf32" if is_ampere and precision != "fp32" else "ieee"
    assert (point.precision_flags.cudnn_conv, point.precision_flags.cuda_matmul) == (way, way)


def test_a_compiled_model_trains(tiny):
    (point,) = on_one_gpu(
        model="tiny.py:build", dataset=None, batch_sizes=[32], compile=True
    ).points
    assert point.step_time < 0.1  # compiling, which takes many seconds, is not in the timing


def test_real_images_reach_the_gpu_through_loader_processes(food101):
    (point,) = on_one_gpu(batch_sizes=[32], data_root=food101, loader_workers=2).points
    assert 0 < point.data_time < point.step_time


def test_fsdp_trains_own_code_and_its_restart_is_timed(tiny):
    settings = {"model": "tiny.py:build", "dataset": None, "precision": half()}
    saved = on_one_gpu(**settings, strategy="fsdp", batch_sizes=[8, 4096])
    assert saved.points[0].peak_memory_bytes < saved.points[1].peak_memory_bytes
    assert saved.restarts[0].checkpoint_bytes > 3 * saved.gradient_bytes


def test_a_language_model_trains():
    pytest.importorskip("transformers")
    settings = {"model": "hf:gpt2", "dataset": None, "precision": half(), "restart_cost": False}
    (point,) = on_one_gpu(**settings, batch_sizes=[4]).points
    assert point.tokens_per_s == pytest.approx(512 * point.samples_per_s)


def test_a_model_that_does_not_fit_one_gpu_is_emulated_on_it():
    pytest.importorskip("transformers")
    # Its weights, gradients and optimizer state take 108 GB.
    settings = {"model": "hf:llama", "dataset": None, "gpus": None, "precision": half()}
    saved = on_one_gpu(**settings, strategy="fsdp", emulate_gpus=[64], batch_sizes=[1])
    (point,) = saved.points
    assert saved.sharding.state_bytes / 64 < point.peak_memory_bytes < 16e9
    assert point.mfu is None or 0 < point.mfu < 0.8
    assert sum(one.needed_s > one.start_s for one in point.collectives) > 32


def test_power_agrees_with_nvidia_smi():
    card, square = f"GPU-{torch.cuda.get_device_properties(0).uuid}", torch.randn(8192, 8192).cuda()
    query = ["nvidia-smi", "-i", card, "--query-gpu=power.draw", "--format=csv,noheader,nounits"]

    def reading_under_load_w():
        for _ in range(100):
            square @ square
        reading_w = float(subprocess.check_output(query))
        torch.cuda.synchronize()
        return reading_w

    reading_under_load_w()
    with nvml.watch(card.removeprefix("GPU-")) as telemetry:
        readings_w = [reading_under_load_w() for _ in range(4)]
    assert telemetry.power_w == pytest.approx(statistics.median(readings_w), rel=0.15)


def test_the_recorder_times_the_device_without_waiting_for_it():
    model, batch = torch.nn.Linear(4096, 4096).cuda(), torch.randn(4096, 4096, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with Recorder("m", optimizer, 4096, timed_steps=1000) as recorder:
        torch.cuda.set_sync_debug_mode("error")
        try:
            for step in range(110):
                if step == 10:
                    start.record()
                model(batch).sum().backward()
                optimizer.step()
                recorder.step()
            end.record()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    (point,) = Measurements.load("profiles/m.measurements.json").points
    end.synchronize()
    assert point.step_time == pytest.approx(start.elapsed_time(end) / 1e5, rel=0.1)


SCRIPT = """
import os, sys, time, torch, torchvision
from torch import distributed as dist

torch.cuda.set_device(0)
dist.init_process_group("nccl")
model = torch.nn.parallel.DistributedDataParallel(torchvision.models.resnet18().cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
batch = int(sys.argv[1])
images = torch.randn(batch, 3, 224, 224, device="cuda")
open("best.pt", "w").close()
for step in range(10**6):
    torch.cuda.synchronize()
    print("clock", time.perf_counter(), flush=True)
    model(images).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_script_is_timed_as_by_its_own_clock_and_harms_no_file(elastic, write):
    write("train.py", SCRIPT)
    weights = write("best.pt", "weights")
    options = "--name", "t", "--gpus", 1, "--batch-sizes", 256, "--json"
    (point,) = elastic("profile", *options, "--", "train.py", "{batch}").json["points"]
    log = "".join(path.read_text() for path in Path("profiles").rglob("rank-0.log"))
    clock_s = map(float, re.findall(r"clock (\S+)", log))
    step_s = statistics.median(end - start for start, end in pairwise(clock_s))
    assert point["step_time"] == pytest.approx(step_s, rel=0.05)
    assert point["peak_memory_bytes"] > 256 * 3 * 224 * 224 * 4
    assert weights.read_text() == "weights"
