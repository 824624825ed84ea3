"""Resolving the user's settings against this machine."""

import math
import sys
from dataclasses import dataclass

import torch

from elastic.errors import InputError
from elastic.profiler import machine
from elastic.profiler.launch.environment import LaunchEnvironment
from elastic.profiler.settings import Settings
from elastic.profiler.workloads import Blueprint, blueprint_for
from elastic.profiler.workloads.script import SEEN_FIELDS, Script
from elastic.profiles.measurements import ProfiledWorkload, Setup

_DEFAULT_CPU_WORKERS = 4


@dataclass(frozen=True)
class Resolved:
    setup: Setup
    blueprint: Blueprint | Script
    gpus_per_node: int


def resolve(settings: Settings, launched: LaunchEnvironment = LaunchEnvironment()) -> Resolved:  # noqa: B008
    """Check everything that can be checked without starting a worker."""
    if sys.platform == "win32":
        raise InputError("Profiling needs Linux or macOS. On Windows, run it under WSL.")
    cuda = _use_cuda(settings)
    per_node = _gpus_per_node(settings, launched) if cuda else _cpus_per_node(settings, launched)
    hardware = machine.hardware(cuda, min(per_node, max(settings.gpus or [per_node])))
    _check_precision(settings, cuda)
    blueprint = blueprint_for(settings)
    fields = blueprint.fields()

    is_stock_classifier = "classes" in fields
    loader_workers = settings.loader_workers
    if loader_workers is None:
        # On CPU, loader processes would take the cores that are being timed.
        spare_cores = hardware.cpu_cores // torch.cuda.device_count() - 1 if cuda else 0
        loader_workers = min(8, max(0, spare_cores))
    precision = settings.precision or "default"
    if precision == "default" and not cuda:
        precision = "fp32"  # which is all that PyTorch's default means there
    channels_last = settings.channels_last
    if channels_last is None:
        channels_last = cuda and is_stock_classifier and settings.strategy == "ddp"
        channels_last &= precision not in ("default", "fp32")  # it serves tensor cores
    limit_gb = settings.memory_limit_gb
    workload = ProfiledWorkload(
        **fields,
        strategy=settings.strategy,
        precision=precision,
        channels_last=channels_last,
        compile=settings.compile,
        threads=settings.threads,
        loader_workers=loader_workers * (is_stock_classifier and not fields["synthetic_data"]),
        memory_limit_bytes=None if limit_gb is None else max(1, int(limit_gb * 1e9)),
    )
    versions = machine.versions_of(cuda, blueprint.packages())
    return Resolved(
        Setup(workload=workload, hardware=hardware, versions=versions), blueprint, per_node
    )


def resuming(setup: Setup, settings: Settings, earlier: Setup) -> Setup:
    """With what the user left unsaid as an earlier run had it, whatever the defaults now are."""
    unsaid = (name for name in ("precision", "channels_last") if getattr(settings, name) is None)
    kept = {
        name: getattr(earlier.workload, name)
        for name in (SEEN_FIELDS if settings.script else unsaid)
    }
    hardware = setup.hardware
    if hardware.device == "cpu" and earlier.hardware.cpu_name == (name := machine.cpu_family()):
        hardware = hardware.model_copy(update={"device_name": name, "cpu_name": name})
    workload = setup.workload.model_copy(update=kept)
    return setup.model_copy(update={"workload": workload, "hardware": hardware})


def _use_cuda(settings: Settings) -> bool:
    if settings.device == "cpu":
        return False
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise InputError(
            "--device cuda was asked for, but PyTorch sees no CUDA GPU. "
            "Check the driver with nvidia-smi, or use --device cpu."
        )
    return torch.cuda.is_available()


def _gpus_per_node(settings: Settings, launched: LaunchEnvironment) -> int:
    """As asked, or one for each of the launcher's tasks; but one task a node takes them all."""
    present, tasks = torch.cuda.device_count(), launched.tasks_per_node
    wanted = settings.gpus_per_node or (tasks if tasks > 1 else present)
    if wanted > present:
        raise InputError(
            f"A node needs {wanted} GPUs, and this task sees {present}. Lower --gpus-per-node; "
            "under Slurm, run one task a node, with all of the node's GPUs."
        )
    return wanted


def _cpus_per_node(settings: Settings, launched: LaunchEnvironment) -> int:
    wanted = launched.tasks_per_node
    if launched.nodes == wanted == 1:
        wanted = min(_DEFAULT_CPU_WORKERS, max(2, machine.cores() // settings.threads))
    most_nodes = min(launched.nodes, max(settings.nodes or [launched.nodes]))
    needed = math.ceil(max(settings.gpus or [1]) / most_nodes)
    wanted = settings.gpus_per_node or max(wanted, needed)
    if wanted > (limit := 4 * machine.cores()):
        raise InputError(f"That is {wanted} CPU workers a node; use at most {limit}, four a core.")
    return wanted


def _check_precision(settings: Settings, cuda: bool) -> None:
    if not cuda and settings.precision in ("tf32", "fp16"):
        raise InputError(f"--precision {settings.precision} needs a GPU. On CPU use fp32 or bf16.")
    if (
        cuda
        and settings.precision in ("tf32", "bf16")
        and torch.cuda.get_device_capability()[0] < 8
    ):
        raise InputError(
            f"--precision {settings.precision} needs an Ampere GPU or newer. Use fp16 or fp32."
        )
