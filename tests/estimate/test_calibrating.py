import numpy as np
import pytest
from made_up_runs import LLAMA_8B, estimates_of, run_table

from elastic.estimate import estimate
from elastic.profiles import Measurements, Point
from elastic.profiles.measurements import Hardware, ProfiledWorkload, Setup, Sharding

RUNS = [{"micro_batch": batch, "gpus": gpus} for batch in (1, 4, 8) for gpus in (1, 8)]


def measured(runs, slowdown, growth=None):
    rows = estimates_of(*runs).summary()
    figures = [
        {"step_time": slowdown * row["step_time"]}
        | {"peak_memory_bytes": growth and growth * row["peak_memory_bytes"]}
        for row in rows
    ]
    return run_table(*(run | own for run, own in zip(runs, figures, strict=True)), name="own.csv")


@pytest.mark.parametrize(("slowdown", "growth"), [(1.5, 1.2), (0.8, None), (1, 1)])
def test_three_runs_correct_the_others(slowdown, growth):
    before = estimates_of(*RUNS[1::2])
    after = estimates_of(*RUNS[1::2], calibration=measured(RUNS[::2], slowdown, growth))
    assert after.step_time == pytest.approx(slowdown * before.step_time, rel=0.02)
    assert after.peak_memory_bytes == pytest.approx(
        (growth or 1) * before.peak_memory_bytes, rel=0.02
    )
    assert (after.high / after.low < before.high / before.low).all()


def test_a_slow_network_is_not_blamed_on_one_gpu():
    runs = [{"micro_batch": batch, "gpus": gpus} for batch in (2, 4) for gpus in (1, 1, 16, 32)]
    truth = estimates_of(*(run | {"network_gbps": 50} for run in runs)).step_time
    runs = [run | {"network_gbps": 100} for run in runs]
    own = run_table(
        *(r | {"step_time": s} for r, s in zip(runs, truth, strict=True)), name="own.csv"
    )
    assert np.abs(estimates_of(*runs).step_time / truth - 1).max() > 0.35
    assert estimates_of(*runs, calibration=own).step_time == pytest.approx(truth, rel=0.15)


def test_runs_that_no_stack_explains_are_refused(elastic):
    in_ms, unmeasured = measured(RUNS, 1000), run_table({})
    command = "estimate", "--runs", unmeasured, "--calibrate"
    assert elastic(*command, in_ms).refused("own.csv", "times the estimate", "seconds")
    assert elastic(*command, unmeasured).refused("has no step_time")
    assert "3 times the estimate" in elastic(*command, measured(RUNS, 3)).err


def profiled(layout, model, device="cuda"):
    """A measurement file in which this layout ran a third slower than it is estimated to."""
    how = {"channels_last": False, "compile": False, "threads": 1, "loader_workers": 0}
    workload = ProfiledWorkload(
        model=model, dataset="tokens", synthetic_data=True, precision="bf16", strategy="fsdp", **how
    )
    if model.startswith("hf:"):
        workload = workload.model_copy(update={"checkpointing": layout.config.checkpointing})
    host = {"backend": "nccl", "cpu_name": "a host", "cpu_cores": 8}
    hardware = Hardware(device=device, device_name="NVIDIA L40S", **host)
    figures = {
        "step_time": layout.step_s.value * 4 / 3,
        "peak_memory_bytes": layout.peak_memory_bytes,
    }
    Measurements(
        setup=Setup(workload=workload, hardware=hardware, versions={}),
        parameters=8_030_261_248,
        tokens_per_sample=4096,
        sharding=Sharding(traffic_bytes=1),
        points=(Point(gpus=8, local_batch=1, device=device, **figures),) * 3,
    ).save("m.measurements.json")
    return "m.measurements.json"


@pytest.mark.parametrize("model", [f"hf:{LLAMA_8B}", "train.py"])
def test_a_measurement_file_corrects_the_estimate(model, elastic):
    asked = {"gpus": [8], "batch": 8, "stack": "transformers"}
    before = estimate(LLAMA_8B, "l40s", **asked)
    (layout,) = [one for one in before.layouts if one.config.sharding == "fsdp"]
    after = estimate(LLAMA_8B, "l40s", calibration=profiled(layout, model), **asked)
    (corrected,) = [one for one in after.layouts if one.config == layout.config]
    assert corrected.step_s.value == pytest.approx(layout.step_s.value * 4 / 3, rel=0.01)
    assert (len(before.doubts), after.doubts) == (1, [])

    command = "estimate", "hf:gpt2", "--gpu", "l40s", "--calibrate"
    assert elastic(*command, profiled(layout, model, "cpu")).refused("no timings of a GPU")
    assert elastic(*command, profiled(layout, model)).status == (2 if model == "train.py" else 0)
