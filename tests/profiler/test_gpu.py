"""What only a real GPU can show. One is enough."""

import pytest

from elastic.profiler import Settings, profile

pytestmark = pytest.mark.gpu


def on_one_gpu(**settings):
    defaults = {"model": "resnet18", "dataset": "food101", "device": "cuda", "gpus": [1]}
    return profile(Settings(**defaults | settings)).measurements


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16", "fp16"])
def test_each_precision_trains_over_nccl_with_telemetry(precision):
    saved = on_one_gpu(batch_sizes=[16, 128], precision=precision)
    assert saved.setup.hardware.backend == "nccl"
    assert {"cuda", "nccl", "driver"} <= set(saved.setup.versions)
    small, large = saved.points
    assert saved.gradient_bytes < small.peak_memory_bytes < large.peak_memory_bytes
    assert small.step_time < large.step_time
    assert 10 < large.power_w < 2000
    assert large.step_energy_j == pytest.approx(large.power_w * large.step_time)
    assert 0.5 < large.utilisation <= 1


def test_the_search_finds_the_memory_limit_and_training_goes_on():
    saved = on_one_gpu(memory_limit_gb=3, budget_s=120)
    assert 32 < saved.batch_limit.fits < saved.batch_limit.too_large
    assert 1.5e9 < max(point.peak_memory_bytes for point in saved.points) <= 3e9


def test_a_compiled_model_trains():
    (point,) = on_one_gpu(batch_sizes=[32], compile=True, precision="fp16").points
    assert point.weights_agree
    assert point.step_time < 1  # compiling, which takes many seconds, is not in the timing


def test_real_images_reach_the_gpu_through_loader_processes(food101):
    (point,) = on_one_gpu(batch_sizes=[32], data_root=food101, loader_workers=2).points
    assert 0 < point.data_time < point.step_time
