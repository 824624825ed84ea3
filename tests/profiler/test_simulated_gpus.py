"""The unchanged command line, through the CUDA code, on the GPUs of `simulated_gpus/`."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from elastic.profiles import Measurements, Profile

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc"
    ),
]

ROOT = Path(__file__).resolve().parents[2]
FOLDER = Path(__file__).parent / "simulated_gpus"
PROFILE = ("profile", "--model", "resnet50", "--dataset", "food101")
SAVED = Path("profiles/resnet50-food101.measurements.json")
GIVEN = {
    "name": "Simulated GPU",
    "watts": [400],
    "driver_cuda": 13_000,
    "occupied": [],
    "nccl_fault": None,
    "memory_bytes": 16 * 10**9,
    "fixed_bytes": 10**9,
    "sample_bytes": 5 * 10**7,
    "launch_s": 0.02,
    "fixed_s": 0.008,
    "sample_s": 0.001,
    "tuning_s": 4.0,
    "bus_bytes_per_s": 2e7,
}
CEILING = 300


def true_step_s(gpus, local_batch):
    gradient_bytes = 4 * (4 * 256 + 257 * 101)
    return max(0.02, 0.008 + 0.001 * local_batch) + 2 * (gpus - 1) / gpus * gradient_bytes / 2e7


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, FOLDER / "nvml.c"], check=True)
    return path


@pytest.fixture
def on_gpus(library):
    def run(*arguments, program=("-m", "elastic"), env=(), **changes):
        own = {
            "SIMULATED_GPUS": json.dumps(GIVEN | changes),
            "PYTHONPATH": os.pathsep.join([str(FOLDER), str(ROOT)]),
            "LD_LIBRARY_PATH": str(library.parent),
        }
        command = [sys.executable, *program, *map(str, arguments)]
        env = os.environ | own | dict(env)
        return subprocess.run(command, env=env, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("watts", [[400], [310, 420, 530, 640]], ids=["1 GPU", "4 GPUs"])
def test_the_three_commands_recover_what_the_gpus_were_given(on_gpus, elastic, watts):
    found = on_gpus(*PROFILE, watts=watts)
    assert found.returncode == 0, found.stderr
    assert "(224 px, PyTorch's default precision), on Simulated GPU" in found.stdout
    assert "full fp32 for matrix products and TF32 for convolutions" in found.stdout
    assert "another process" not in found.stderr
    saved = Measurements.load(SAVED)
    assert (saved.setup.hardware.backend, saved.setup.versions["driver"]) == ("nccl", "580.1")
    assert (saved.setup.workload.channels_last, saved.failures) == (False, ())
    assert 15 / 16 * CEILING <= saved.batch_limit.fits <= CEILING < saved.batch_limit.too_large

    counts = [gpus for gpus in (1, 2, 4) if gpus <= len(watts)]
    for gpus in counts:
        batches = [point.local_batch for point in saved.points if point.gpus == gpus]
        assert (len(batches) >= 3, batches[0], batches[-1] > 0.8 * CEILING) == (True, 2, True)
    for point in saved.points:
        step_s, alone_s = (true_step_s(gpus, point.local_batch) for gpus in (point.gpus, 1))
        assert point.step_time == pytest.approx(step_s, rel=0.001)
        assert point.sync_time == pytest.approx(step_s - alone_s, rel=0.01)
        assert point.peak_memory_bytes == 10**9 + 5 * 10**7 * point.local_batch
        assert point.power_w == pytest.approx(sum(watts[: point.gpus]), rel=0.05)
        assert (point.utilisation, point.weights_agree) == (pytest.approx(0.97), True)
    assert [restart.gpus for restart in saved.restarts] == sorted({1, counts[-1]})
    assert all(restart.first_step_s == pytest.approx(4) for restart in saved.restarts)
    for timing in (one for one in saved.all_reduce if one.size_bytes > 10**6):
        assert timing.busbw_gb_per_s == pytest.approx(0.02, rel=0.01)
    assert {timing.gpus for timing in saved.all_reduce} == set(counts[1:])

    assert elastic("fit").status == 0
    profile = Profile.load("profiles/resnet50-food101.json")
    assert profile.memory.largest_batch() == pytest.approx(CEILING, abs=1)
    for gpus in range(1, counts[-1] + 1):
        for batch in (3, 12, 50, 200):
            expected_s = true_step_s(gpus, batch)
            assert profile.step_time(gpus, 1, batch) == pytest.approx(expected_s, rel=0.1)
    choices = elastic("advise", profile.name, "--batch", 256, "--json").json["choices"]
    assert [choice["gpus"] for choice in choices] == [1, 2, 4, 8, 16, 32, 64]
    for gpus, choice in zip(counts, choices, strict=False):
        speedup = true_step_s(1, 256) / true_step_s(gpus, 256 // gpus)
        assert choice["speedup"]["value"] == pytest.approx(speedup, rel=0.05)
    outcome = elastic("replay", ROOT / "examples/trace.csv", "--json").json
    assert outcome["jobs_by_profile"] == {profile.name: outcome["completed"]}


def test_one_gpu_emulates_many_and_shows_its_mfu(on_gpus):
    options = "--emulate-gpus", 64, "--batch-sizes", "64,310", "--network", "ethernet-10g"
    found = on_gpus(*PROFILE, *options, name="Simulated H100")
    assert found.returncode == 0, found.stderr
    assert found.stdout.startswith("Emulated: resnet50")
    saved = Measurements.load(SAVED)
    (point,) = saved.points
    all_reduce_s = 6e-4 + 2 * 63 / 64 * saved.gradient_bytes / 1e9
    assert (point.compute_time, point.sync_time) == pytest.approx((0.072, all_reduce_s), rel=1e-3)
    assert (point.peak_memory_bytes, point.power_w) == (10**9 + 64 * 5 * 10**7, None)
    assert [(f.local_batch, f.kind, f.basis) for f in saved.failures] == [
        (310, "out_of_memory", "emulated")
    ]
    flops = 2 * (2 * 3 * 256 + 3 * 256 * 101)  # the first layer's input needs no gradient
    assert point.mfu == pytest.approx(64 * flops / point.step_time / 989e12)


OWN = """
def convolutional():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    return Recipe(
        model=torch.nn.Linear(4, 4),
        batches=lambda size: [torch.ones(size, 4)],
        loss=lambda model, batch: model(batch).sum(),
    )
"""


def test_own_code_is_not_blamed_for_cudnn_and_its_flags_are_recorded(on_gpus, tiny):
    tiny.write_text(tiny.read_text() + OWN)
    options = ("--batch-sizes", "8,310", "--precision", "fp32", "--json")
    found = on_gpus("profile", "--model", "tiny.py:convolutional", *options)
    assert (found.returncode, "Traceback" in found.stderr) == (0, False), found.stderr
    saved = Measurements.model_validate_json(found.stdout)
    assert [(f.local_batch, f.kind) for f in saved.failures] == [(310, "out_of_memory")]
    flags = saved.points[0].precision_flags
    assert (flags.cuda_matmul, flags.cudnn_conv) == ("tf32", "ieee")
    assert "the recipe overruled --precision fp32: TF32 for matrix products" in found.stderr


def test_a_run_stored_under_other_defaults_resumes_under_them(on_gpus):
    on_gpus(*PROFILE, "--batch-sizes", 4, "--precision", "fp32", "--channels-last")
    found = on_gpus(*PROFILE, "--batch-sizes", "4,32")
    assert "was measured with --precision fp32 --channels-last, so this run is too" in found.stderr
    saved = Measurements.load(SAVED)
    assert (saved.setup.workload.precision, saved.setup.workload.channels_last) == ("fp32", True)
    assert [p.step_time for p in saved.points] == pytest.approx([2 * 0.02, 2 * 0.04])

    refused = on_gpus(*PROFILE, "--batch-sizes", 4, "--precision", "default")
    assert (refused.returncode, "was fp32 and is now default" in refused.stderr) == (2, True)
    on_gpus(*PROFILE, "--batch-sizes", 4, "--overwrite")
    saved = Measurements.load(SAVED)
    assert saved.setup.workload.precision == "default"
    assert saved.points[0].step_time == pytest.approx(0.02)


def test_gpus_that_torch_cannot_use_stop_the_run(on_gpus):
    found = on_gpus(*PROFILE, driver_cuda=12_040)
    assert found.returncode == 2
    for phrase in ("driver has 1 GPU, and PyTorch sees none", "built for CUDA 12", "--device cpu"):
        assert phrase in found.stderr
    assert not list(Path().iterdir())


def test_another_process_and_missing_gpus_are_told_before_anything_is_measured(on_gpus, elastic):
    slurm = {"SLURM_JOB_GPUS": "0,1,2,3", "SLURM_GPUS_ON_NODE": "1"}
    found = on_gpus(*PROFILE, "--batch-sizes", 4, occupied=[0], env=slurm)
    before, _ = found.stderr.split("Profiling resnet50")
    assert "another process is on GPU 0" in before
    assert "the Slurm job has 4 GPUs here, and this task 1" in before
    assert "(batch 4 on 1 GPU): another process was on the GPU" in elastic("fit").err
    verdict, _ = elastic("advise", "resnet50-food101").out.split("At batch", 1)
    assert "another process" in verdict

    elsewhere = ("--batch-sizes", 4, "--gpus", 1, "--overwrite")
    found = on_gpus(*PROFILE, *elsewhere, watts=[400, 400], occupied=[1], env=slurm)
    assert (found.returncode, re.findall("another process|Slurm job", found.stderr)) == (0, [])


@pytest.mark.parametrize("how", ["raise", "abort"])
def test_a_failure_of_nccl_keeps_its_cause_and_the_logs(on_gpus, how):
    found = on_gpus(*PROFILE, "--gpus", 2, "--batch-sizes", 4, watts=[400, 400], nccl_fault=how)
    error = found.stderr.splitlines()[-1]
    assert found.returncode == 1
    assert "Error while creating shared memory segment" in error
    logs = Path(re.search(r"logs are in (\S+)\)", error)[1])
    assert sorted(path.name for path in logs.iterdir()) == ["rank-0.log", "rank-1.log"]
    for phrase in ("NCCL WARN", "fail_as_nccl_does"):
        assert phrase in (logs / "rank-1.log").read_text()


def test_the_check_of_a_gpu_machine_writes_one_file(on_gpus):
    check = (ROOT / "benchmarks/check_gpu.py",)
    found = on_gpus("--only", "doctor", "commands", program=check, watts=[400, 400])
    assert found.returncode == 0, found.stdout
    (report,) = Path().iterdir()
    for phrase in ("2 GPUs over nccl", "2 GPUs, batch 2:", "ok     elastic replay", '"power_w": '):
        assert phrase in report.read_text()

    found = on_gpus(program=check, driver_cuda=12_040)
    assert (found.returncode, "GPU tests" in found.stdout) == (1, False)
    for phrase in ("PyTorch sees none, so nothing was checked", "Upgrade the driver"):
        assert phrase in report.read_text()


SCRIPT = """
import os, sys, torch, torchvision
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
torch.backends.cudnn.benchmark = True
torch.distributed.init_process_group("nccl", device_id=device)
model = torch.nn.parallel.DistributedDataParallel(torchvision.models.get_model("any", 101))
optimizer = torch.optim.SGD(model.parameters())
for images in torch.utils.data.DataLoader(torch.ones(10**6, 3, 1, 1), int(sys.argv[1])):
    model(images).sum().backward()
    optimizer.step()
"""


def test_a_script_gives_what_the_gpus_were_given(on_gpus, write):
    write("train.py", SCRIPT)
    options = "--name", "s", "--gpus", 2, "--batch-sizes", "64,512", "--no-restart-cost"
    done = on_gpus("profile", *options, "--", "train.py", "{batch}", watts=[300, 400])
    assert done.returncode == 0, done.stderr
    saved = Measurements.load("profiles/s.measurements.json")
    (point,) = saved.points
    assert (point.step_time, point.compute_time) == pytest.approx(
        (true_step_s(2, 64), 0.072), rel=0.01
    )
    assert (point.device, point.peak_memory_bytes) == ("cuda", 10**9 + 64 * 5 * 10**7)
    assert point.power_w == pytest.approx(700, rel=0.1)
    assert [(one.local_batch, one.kind) for one in saved.failures] == [(512, "out_of_memory")]
