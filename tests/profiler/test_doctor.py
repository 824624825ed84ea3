import pytest
import torch

from elastic.profiler import machine
from elastic.profiler.checks import checks_of
from elastic.profiler.machine import GpuInfo, MachineInfo
from elastic.profiler.nvml import Card, Driver

CARD = GpuInfo("H100", 80 * 10**9, (9, 0), Card(5 * 10**8, True, (16, 16)))
DRIVER = Driver(version="580.1", cuda_major=13, gpus=2)
SERVER = MachineInfo(
    python="3.11",
    torch="2.14",
    torch_cuda="13.0",
    cuda_warning=None,
    architectures=("sm_80", "sm_90a", "compute_120"),
    nccl="2.28",
    driver=DRIVER,
    visible_devices=None,
    gpus=(CARD, CARD),
    links=("NVLink",),
    pairs_without_peer_access=0,
    cpu="EPYC",
    cores=32,
    shared_memory_bytes=10**11,
)


@pytest.mark.slow
def test_this_machine_is_healthy(elastic):
    found = elastic("doctor", "--json").json
    assert found["healthy"]
    subjects = [check["subject"] for check in found["checks"]]
    assert {"devices", "driver", "NCCL", "NVML", "topology"} < set(subjects)
    expected = "over nccl" if torch.cuda.is_available() else "2 CPU workers over gloo"
    assert (subjects[-1], expected in found["checks"][-1]["finding"]) == ("all-reduce", True)


def test_an_all_reduce_that_hangs_is_a_problem_with_a_fix(elastic):
    found = elastic("doctor", "--timeout", 0.01)
    assert found.status == 1
    assert "problem all-reduce" in found.out
    assert "Fix: " in found.out


def test_a_torch_that_does_not_start_is_a_problem(elastic, monkeypatch):
    def broken():
        raise OSError("libcudnn.so.9: cannot open")

    monkeypatch.setattr(machine, "inspect", broken)
    found = elastic("doctor")
    assert (found.status, "libcudnn.so.9" in found.out) == (1, True)


@pytest.mark.parametrize(
    ("changes", "status", "fix"),
    [
        ({}, None, None),
        ({"gpus": (CARD._replace(capability=(8, 9)),)}, None, None),
        ({"gpus": (CARD._replace(capability=(13, 0)),)}, None, None),
        ({"gpus": (), "driver": Driver("not found", is_absent=True), "cores": 1}, None, None),
        ({"gpus": (), "torch_cuda": None}, "problem", "CUDA build"),
        ({"gpus": (), "visible_devices": ""}, "warning", "--gres"),
        (
            {"gpus": (), "driver": Driver(version="535", cuda_major=12, gpus=2)},
            "problem",
            "CUDA 12",
        ),
        ({"gpus": (), "driver": Driver("version mismatch")}, "problem", "reboot"),
        ({"gpus": (CARD._replace(capability=(7, 0)),)}, "problem", "supports it"),
        ({"nccl": None}, "problem", "Linux build"),
        ({"gpus": (CARD, CARD._replace(name="A100"))}, "warning", "one kind"),
        ({"gpus": (CARD._replace(card=Card(4 * 10**10, True)),)}, "warning", "nvidia-smi"),
        ({"gpus": (CARD._replace(card=Card(0, True, (4, 16))),)}, "warning", "riser"),
        ({"gpus": (CARD._replace(card=Card()),)}, "warning", "MIG"),
        ({"pairs_without_peer_access": 1}, "warning", "ACS"),
        ({"shared_memory_bytes": 2**26}, "warning", "--shm-size"),
        (
            {"gpus": (CARD._replace(card=Card(0, True, other_processes=1)),)},
            "warning",
            "nvidia-smi",
        ),
        ({"gpus": (CARD._replace(card=Card(0, True, utilisation=0.6)),)}, "warning", "nvidia-smi"),
        ({"slurm_gpus": 2, "busy_cores": 20}, None, None),
        ({"slurm_gpus": 8}, "warning", "--gpus-per-node=8"),
        ({"slurm_gpus": 8, "gpus": (), "driver": Driver(is_absent=True)}, "problem", "srun"),
        ({"busy_cores": 30}, "warning", "wait until it ends"),
        ({"cores": 2}, "warning", "--cpus-per-task"),
    ],
)
def test_each_fault_is_told_with_its_fix(changes, status, fix):
    faults = [check for check in checks_of(SERVER._replace(**changes)) if check.status != "ok"]
    assert {check.status for check in faults} == {status} - {None}
    assert not faults or fix in faults[-1].fix
