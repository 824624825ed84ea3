"""What `elastic profile` settles before it measures: its setup, and what to stop for or warn of."""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch

from elastic.common.errors import InputError
from elastic.fit.links import STAND_INS, read_networks
from elastic.profiler import checks, grid, machine
from elastic.profiler.launch.nodes import LaunchEnvironment
from elastic.profiler.settings import Settings
from elastic.profiler.workloads import PREFETCH_BATCHES, WorkloadFactory
from elastic.profiler.workloads.language import LanguageModel
from elastic.profiler.workloads.user_code import OBSERVED_FIELDS, Script, UserFactory
from elastic.profiles.measurements import MAX_GPUS, ProfiledWorkload, Setup

_DEFAULT_CPU_WORKERS = 4
_MOST_DEFAULT_LOADERS = 8
_BUSY_CORES_WINDOW_S = 0.25
_LEAST_LOADABLE_BATCH = 8


class Resolved(NamedTuple):
    """The user's settings, with every default filled in for this machine."""

    setup: Setup
    factory: WorkloadFactory | Script
    gpus_per_node: int


def resolve(settings: Settings, env: LaunchEnvironment = LaunchEnvironment()) -> Resolved:  # noqa: B008
    """Fill in the defaults, and check all that can be checked without starting a worker."""
    if sys.platform == "win32":
        raise InputError("Profiling needs Linux or macOS. On Windows, run it under WSL.")
    cuda = _use_cuda(settings)
    per_node = 1
    if settings.has_real_runs:
        per_node = _gpus_per_node(settings, env) if cuda else _cpus_per_node(settings, env)
    # Now, and not after minutes of measuring.
    read_networks(settings.networks, 1, "--network", STAND_INS["all_reduce"])
    hardware = machine.hardware(cuda, min(per_node, max(settings.gpus or [per_node])))
    _check_precision(settings, cuda)
    factory = _factory_for(settings)

    is_stock_classifier = "classes" in factory.fields
    loader_workers = settings.loader_workers
    if not is_stock_classifier or factory.fields["synthetic_data"]:
        loader_workers = 0  # no loader of ours is used
    elif loader_workers is None:
        # On CPU, loader processes would take the cores that are being timed.
        spare_cores = hardware.cpu_cores // torch.cuda.device_count() - 1 if cuda else 0
        loader_workers = min(_MOST_DEFAULT_LOADERS, max(0, spare_cores))
    precision = settings.precision or "default"
    if precision == "default" and not cuda:
        precision = "fp32"  # which is all that PyTorch's default means there
    channels_last = settings.channels_last
    if channels_last is None:
        channels_last = cuda and is_stock_classifier and settings.strategy == "ddp"
        channels_last &= precision not in ("default", "fp32")  # it serves tensor cores
    limit_gb = settings.memory_limit_gb
    workload = ProfiledWorkload(
        **factory.fields,
        strategy=settings.strategy,
        precision=precision,
        channels_last=channels_last,
        compile=settings.compile,
        threads=settings.threads,
        loader_workers=loader_workers,
        memory_limit_bytes=None if limit_gb is None else max(1, int(limit_gb * 1e9)),
    )
    versions = machine.versions(cuda, factory.packages)
    setup = Setup(workload=workload, hardware=hardware, versions=versions)
    return Resolved(setup, factory, per_node)


def resumed_setup(setup: Setup, settings: Settings, earlier: Setup) -> Setup:
    """The setup with what the user left unsaid as an earlier run had it, not as now by default."""
    unsaid = (name for name in ("precision", "channels_last") if getattr(settings, name) is None)
    names = OBSERVED_FIELDS if settings.script else unsaid
    kept = {name: getattr(earlier.workload, name) for name in names}
    hardware = setup.hardware
    if hardware.device == "cpu" and earlier.hardware.cpu_name == (name := machine.cpu_family()):
        hardware = hardware.model_copy(update={"device_name": name, "cpu_name": name})
    workload = setup.workload.model_copy(update=kept)
    return setup.model_copy(update={"workload": workload, "hardware": hardware})


def _factory_for(settings: Settings) -> WorkloadFactory | Script:
    if settings.script:
        return Script(settings)
    kind, _, rest = settings.model.partition(":")
    if kind == "hf":
        return LanguageModel(rest, settings)
    if kind != "timm" and (rest or kind.endswith(".py")):
        return UserFactory(settings)
    from elastic.profiler.workloads.images import Classifier  # torchvision is slow to import

    return Classifier(settings)


def _use_cuda(settings: Settings) -> bool:
    if settings.device == "cpu":
        return False
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise InputError(
            "--device cuda was asked for, but PyTorch sees no CUDA GPU. "
            "Check the driver with nvidia-smi, or use --device cpu."
        )
    return torch.cuda.is_available()


def _gpus_per_node(settings: Settings, env: LaunchEnvironment) -> int:
    """The GPUs asked for, or else one for each of the launcher's tasks. A lone task takes all."""
    present, tasks = torch.cuda.device_count(), env.tasks_per_node
    wanted = settings.gpus_per_node or (tasks if tasks > 1 else present)
    if settings.emulate_gpus:  # then the option may be only for the emulated nodes
        wanted = min(wanted, present)
    if wanted > present:
        raise InputError(
            f"A node needs {wanted} GPUs, and this task sees {present}. Lower --gpus-per-node; "
            "under Slurm, run one task a node, with all of the node's GPUs."
        )
    return wanted


def _cpus_per_node(settings: Settings, env: LaunchEnvironment) -> int:
    wanted = env.tasks_per_node
    if env.nodes == wanted == 1:
        wanted = min(_DEFAULT_CPU_WORKERS, max(2, machine.cores() // settings.threads))
    most_nodes = min(env.nodes, max(settings.nodes or [env.nodes]))
    needed = math.ceil(max(settings.gpus or [1]) / most_nodes)
    wanted = max(wanted, needed, math.ceil(settings.tp / most_nodes))
    if settings.gpus_per_node:
        wanted = (
            min(wanted, settings.gpus_per_node) if settings.emulate_gpus else settings.gpus_per_node
        )
    if wanted > (limit := 4 * machine.cores()):
        raise InputError(f"That is {wanted} CPU workers a node; use at most {limit}, four a core.")
    return wanted


def _check_precision(settings: Settings, cuda: bool) -> None:
    precision = settings.precision
    if not cuda and precision in ("tf32", "fp16"):
        raise InputError(f"--precision {precision} needs a GPU. On CPU use fp32 or bf16.")
    if (
        cuda
        and precision in ("tf32", "bf16", "pure-bf16")
        and torch.cuda.get_device_capability()[0] < 8
    ):
        raise InputError(f"--precision {precision} needs an Ampere GPU or newer. Use fp16 or fp32.")


def device_warnings(settings: Settings) -> list[str]:
    """The warnings of `elastic doctor` for the GPUs that the run would use. Problems are raised."""
    if settings.device == "cpu":
        return []
    most = settings.gpus_per_node or max(settings.gpus or [MAX_GPUS])
    info = machine.inspect(most if settings.has_real_runs else 1)
    results = checks.checks_of(info)
    if problems := [check for check in results if check.status == "problem"]:
        # The later checks find the causes of the earlier.
        findings = "; ".join(f"{check.subject}: {check.finding}" for check in problems)
        raise InputError(f"{findings}. {problems[-1].fix} To time the CPU, give --device cpu.")
    return [_sentence(check) for check in results if check.status == "warning"]


def busy_core_warnings(workload: ProfiledWorkload, ranks: int) -> list[str]:
    """A warning if other work takes cores that this node's `ranks` need. They must be idle."""
    cores, wanted = machine.cores(), ranks * (workload.threads + workload.loader_workers)
    for _ in range(2):  # so as to pass over a moment's work
        check = checks.busy_cores_check(machine.busy_cores(_BUSY_CORES_WINDOW_S), cores, wanted)
        if check is None:
            break
    return [_sentence(check)] if check else []


def largest_loadable_batch(workload: ProfiledWorkload, ranks: int) -> int | None:
    """The largest local batch that /dev/shm has room for. None if no loader of ours uses it."""
    free_bytes = machine.free_shared_memory_bytes()
    if free_bytes is None or not workload.loader_workers:
        return None
    return free_bytes // _shared_bytes_a_sample(workload, ranks)


def shared_memory_warnings(
    workload: ProfiledWorkload, ranks: int, batches: Sequence[int]
) -> list[str]:
    """A warning if /dev/shm limits the batch. Raises if it rules out `batches`, or nearly all."""
    most = largest_loadable_batch(workload, ranks)
    wanted = max(batches, default=grid.DEFAULT_LARGEST_BATCH["cuda"])
    if most is None or most >= wanted:
        return []
    message = shared_memory_message(workload, ranks, most, wanted)
    if batches or most < _LEAST_LOADABLE_BATCH:
        raise InputError(message)
    return [message]


def shared_memory_message(workload: ProfiledWorkload, ranks: int, most: int, wanted: int) -> str:
    """Say that /dev/shm holds batches only up to `most`, and what batch `wanted` would need."""
    needed_gb = wanted * _shared_bytes_a_sample(workload, ranks) / 1e9
    return (
        f"/dev/shm holds what {ranks * workload.loader_workers} data loaders prefetch only up to "
        f"batch {most:,}, so no larger one can be measured. Batch {wanted:,} needs {needed_gb:.2g} "
        "GB. In Docker, raise --shm-size; or lower --loader-workers."
    )


def _shared_bytes_a_sample(workload: ProfiledWorkload, ranks: int) -> int:
    """Each rank has its loaders' batches of fp32 images there, and the one that it trains on."""
    batches = ranks * (PREFETCH_BATCHES * workload.loader_workers + 1)
    return batches * 3 * 4 * (workload.image_size or 1) ** 2


def _sentence(check: checks.Check) -> str:
    return f"{check.subject}: {check.finding}. {check.fix}"
