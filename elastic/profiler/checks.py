"""`elastic doctor`: what is wrong with this machine or with any node, and how to mend it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Literal

from elastic.common.defaults import NODE_TIMEOUT_S
from elastic.common.errors import require_positive
from elastic.common.formatting import counted
from elastic.profiler.grid import RankLayout
from elastic.profiler.launch.all_workers import AllWorkers, follow
from elastic.profiler.launch.failures import WorkerError
from elastic.profiler.launch.messages import TimeCollective, WorkerSpec
from elastic.profiler.launch.nodes import NodeChannel, join_nodes, launch_environment
from elastic.profiles.measurements import device_count

if TYPE_CHECKING:
    from elastic.profiler.machine import GpuInfo, MachineInfo

_BUSY_BYTES = 2e9  # an idle H100 already shows several hundred MB
_BUSY_UTILISATION = 0.1
_BUSY_CORES = 0.5
_LEAST_SHARED_BYTES = 1e9
_LEAST_CORES_A_GPU = 4
_MESSAGE_BYTES = {"cpu": 2**22, "cuda": 2**26}
# For an all-reduce that fails.
_FIXES_ACROSS_NODES = {
    "cuda": "Name the interface that links the nodes in NCCL_SOCKET_IFNAME, check the firewall, "
    "and try NCCL_IB_DISABLE=1.",
    "cpu": "Name the interface that links the nodes in GLOO_SOCKET_IFNAME, and check the firewall.",
}
_FIXES_ON_ONE_NODE = {
    "cuda": "If it works with NCCL_P2P_DISABLE=1, turn off PCIe ACS or the IOMMU. "
    "Otherwise check nvidia-smi, and the room in /dev/shm.",
    "cpu": "Check that the loopback interface is up, and that the temporary folder can be written.",
}


@dataclass(frozen=True)
class Check:
    """One finding of `doctor`."""

    subject: str
    """What was checked, such as "driver" or "NCCL"."""
    status: Literal["ok", "warning", "problem"]
    """A problem stops profiling, and a warning may distort it."""
    finding: str
    """What was found, in words."""
    fix: str | None = None
    """What to do about a warning or a problem."""
    node: int = 0
    """The index of the node that was checked."""


def doctor(*, timeout_s: float = 60.0, node_timeout_s: float = NODE_TIMEOUT_S) -> list[Check]:
    """Check PyTorch, the GPUs, the driver, NCCL, NVML and the host, and try an all-reduce.

    Under torchrun or srun every task makes this call, and all of the nodes are checked.

    Args:
        timeout_s: An all-reduce that takes this long counts as hung.
        node_timeout_s: Another node that is silent for this long counts as lost.

    Returns:
        What each check found. Under a launcher, every task but the first gets an empty list.
    """
    require_positive("--timeout", timeout_s)
    require_positive("--node-timeout", node_timeout_s)
    env = launch_environment()
    if env.local_rank:
        return []
    try:
        from elastic.profiler import machine

        info = machine.inspect()._replace(busy_cores=machine.busy_cores(0.5))
    except (ImportError, OSError, RuntimeError) as error:
        fix = "Install PyTorch again in a new environment, and check the driver with nvidia-smi."
        return [Check("PyTorch", "problem", f"it does not start: {error}", fix, env.node)]

    checks = checks_of(info)
    hardware = machine.hardware(bool(info.gpus), 1)
    spec = WorkerSpec(hardware=hardware, timeout_s=timeout_s, start_timeout_s=timeout_s)
    with join_nodes(env, node_timeout_s) as channel:
        channel.publish(hello={"gpus": len(info.gpus), "checks": list(map(asdict, checks))})
        if env.node:
            follow(spec, channel)
            return []
        counts = {len(info.gpus)}
        for node, hello in channel.hellos().items():
            checks += [Check(**check | {"node": node}) for check in hello["checks"]]
            counts.add(hello["gpus"])
        checks.append(_all_reduce(spec, RankLayout(len(info.gpus) or 2), channel))
        if len(counts) > 1:
            finding = f"they have from {min(counts)} to {max(counts)} GPUs"
            checks.append(Check("nodes", "problem", finding, "Ask for the same GPUs on each."))
        elif env.nodes > 1:
            layout = RankLayout(env.nodes * (counts.pop() or 1), env.nodes)
            checks.append(_all_reduce(spec, layout, channel))
    return checks


def _all_reduce(spec: WorkerSpec, layout: RankLayout, channel: NodeChannel) -> Check:
    device, workers = spec.hardware.device, AllWorkers(spec, layout, channel)
    where = f"{device_count(layout.gpus, device, layout.nodes)} over {spec.hardware.backend}"
    try:
        timing = workers.ask(TimeCollective(_MESSAGE_BYTES[device]))
    except WorkerError as error:
        fixes = _FIXES_ACROSS_NODES if layout.nodes > 1 else _FIXES_ON_ONE_NODE
        return Check("all-reduce", "problem", f"{where}: {error}", fixes[device])
    finally:
        workers.close()
    finding = f"{where} summed {timing.size_bytes / 1e6:.0f} MB right"
    if layout.gpus > 1:
        finding += f", at a bus bandwidth of {timing.busbw_gb_per_s:.3g} GB/s"
    return Check("all-reduce", "ok", finding)


def checks_of(info: "MachineInfo") -> list[Check]:
    """Judge the facts about one machine. Later checks find the causes of earlier problems."""
    build = f"for CUDA {info.torch_cuda}" if info.torch_cuda else "without CUDA"
    checks = [Check("PyTorch", "ok", f"{info.torch}, built {build}, on Python {info.python}")]
    checks += [*_devices(info), *_slurm(info), _driver(info), _nvml(info), _nccl(info)]
    return [*checks, *_topology(info), *_host(info)]


def _devices(info: "MachineInfo") -> Iterator[Check]:
    if not info.gpus:
        yield _no_gpu(info)
        return
    kinds = Counter(f"{gpu.name} ({gpu.memory_bytes / 1e9:.0f} GB)" for gpu in info.gpus)
    listed = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    if len(kinds) > 1:
        yield Check("devices", "warning", listed, "Choose one kind with CUDA_VISIBLE_DEVICES.")
    else:
        yield Check("devices", "ok", listed)
    for index, gpu in enumerate(info.gpus):
        if not _has_kernels(info.architectures, gpu.capability):
            finding = "this PyTorch has no kernels for GPU {}, of capability {}.{}"
            fix = "Install a build of PyTorch that supports it: see pytorch.org/get-started."
            yield Check("devices", "problem", finding.format(index, *gpu.capability), fix)
        if signs := _signs_of_use(gpu):
            finding = f"another process is on GPU {index} ({', '.join(signs)}), and may slow it"
            fix = "Stop what nvidia-smi lists, or leave that GPU out with CUDA_VISIBLE_DEVICES."
            yield Check("devices", "warning", finding, fix)


def _signs_of_use(gpu: "GpuInfo") -> list[str]:
    used_bytes, utilisation = gpu.card.used_bytes or 0, gpu.card.utilisation or 0
    signs = {
        f"NVML lists {gpu.card.other_processes}": gpu.card.other_processes > 0,
        f"{used_bytes / 1e9:.0f} GB is in use": used_bytes > _BUSY_BYTES,
        f"it is {utilisation:.0%} busy": utilisation > _BUSY_UTILISATION,
    }
    return [sign for sign, shows in signs.items() if shows]


def _slurm(info: "MachineInfo") -> Iterator[Check]:
    if (seen := len(info.gpus)) < info.slurm_gpus:
        finding = f"the Slurm job has {counted(info.slurm_gpus, 'GPU')} here, and this task {seen}"
        fix = (
            f"Run one task a node, with srun --gpus-per-node={info.slurm_gpus}, "
            "and leave CUDA_VISIBLE_DEVICES as Slurm sets it."
        )
        yield Check("Slurm", "warning" if seen else "problem", finding, fix)


def _no_gpu(info: "MachineInfo") -> Check:
    if not info.driver.gpus:
        return Check("devices", "ok", "no GPU, so profiling uses CPU workers")
    finding = f"the driver has {counted(info.driver.gpus, 'GPU')}, and PyTorch sees none"
    if not info.torch_cuda:
        fix = "Install a CUDA build of PyTorch: see pytorch.org/get-started."
    elif info.visible_devices is not None and not info.cuda_warning:
        finding += f": CUDA_VISIBLE_DEVICES is {info.visible_devices!r}"
        return Check("devices", "warning", finding, "Unset it, or ask Slurm for GPUs with --gres.")
    else:
        if info.cuda_warning:
            finding += f" ({info.cuda_warning})"
        fix = "Check the driver with nvidia-smi. In a container, pass the GPUs in (--gpus all)."
    return Check("devices", "problem", finding, fix)


def _has_kernels(architectures: tuple[str, ...], capability: tuple[int, int]) -> bool:
    """Whether a build runs on a GPU: binaries do within their major version, PTX on any newer."""
    for name in architectures:
        kind, _, number = name.partition("_")
        built = divmod(int(number.rstrip("af") or 0), 10) if kind in ("sm", "compute") else None
        if not built or (built <= capability and (kind == "compute" or built[0] == capability[0])):
            return True
    return not architectures


def _driver(info: "MachineInfo") -> Check:
    driver = info.driver
    if not driver.version:
        return Check("driver", "ok", "NVML does not say" if info.gpus else "none found")
    finding = f"{driver.version}, for CUDA up to {driver.cuda_major}"
    needed = int((info.torch_cuda or "0").partition(".")[0])
    if not info.gpus and needed > (driver.cuda_major or needed):
        fix = f"Upgrade the driver, or install PyTorch built for CUDA {driver.cuda_major}."
        return Check("driver", "problem", f"{finding}; this PyTorch needs {needed}", fix)
    return Check("driver", "ok", finding)


def _nvml(info: "MachineInfo") -> Check:
    driver = info.driver
    if driver.is_absent and not info.gpus:
        return Check("NVML", "ok", "absent, and not needed without a GPU")
    if driver.error:
        fix = "After a driver upgrade, reboot. In a container, allow the `utility` capability."
        return Check("NVML", "warning" if info.gpus else "problem", driver.error, fix)
    if not all(gpu.card.has_power for gpu in info.gpus):
        fix = "Timings are unaffected. For energy, use a whole GPU and not a MIG slice."
        return Check("NVML", "warning", "it gives no power reading", fix)
    return Check("NVML", "ok", "it answers")


def _nccl(info: "MachineInfo") -> Check:
    if info.gpus and not info.nccl:
        return Check("NCCL", "problem", "this PyTorch lacks it", "Install PyTorch's Linux build.")
    return Check("NCCL", "ok", info.nccl or "not used: CPU workers talk over Gloo")


def _topology(info: "MachineInfo") -> Iterator[Check]:
    links = [f"{counted(count, 'pair')} by {how}" for how, count in Counter(info.links).items()]
    yield Check("topology", "ok", ", ".join(links) or "no pair of GPUs to link")
    if count := info.pairs_without_peer_access:
        pairs = counted(count, "pair")
        finding = f"{pairs} of GPUs cannot reach each other's memory, so all-reduces are slow"
        fix = "GeForce cards never can. On others, turn off PCIe ACS or the IOMMU in the BIOS."
        yield Check("topology", "warning", finding, fix)
    for index, gpu in enumerate(info.gpus):
        if (lanes := gpu.card.pcie_lanes) and lanes[0] < lanes[1]:
            finding = "GPU {} uses {} of its {} PCIe lanes".format(index, *lanes)
            yield Check("topology", "warning", finding, "Check its slot and its riser.")


def _host(info: "MachineInfo") -> Iterator[Check]:
    finding = f"{counted(info.cores, 'core')} of {info.cpu}"
    if info.cores < _LEAST_CORES_A_GPU * len(info.gpus):
        fix = "Data loading may limit training. Under Slurm, raise --cpus-per-task."
        yield Check("CPU", "warning", f"{finding}, for {counted(len(info.gpus), 'GPU')}", fix)
    else:
        yield Check("CPU", "ok", finding)
    wanted = _LEAST_CORES_A_GPU * max(1, len(info.gpus))
    if check := busy_cores_check(info.busy_cores, info.cores, wanted):
        yield check
    free_bytes = info.shared_memory_bytes
    if info.gpus and free_bytes is not None and free_bytes < _LEAST_SHARED_BYTES:
        finding = f"/dev/shm has {free_bytes / 1e6:.0f} MB free; NCCL and data loaders need more"
        yield Check("shared memory", "warning", finding, "In Docker, give --shm-size 8g.")


def busy_cores_check(busy_cores: float, cores: int, wanted_cores: int) -> Check | None:
    """A warning if other work leaves fewer than `wanted_cores` free, and otherwise None."""
    if busy_cores <= _BUSY_CORES + max(0, cores - wanted_cores):
        return None
    finding = f"other work keeps {busy_cores:.1f} of the {cores} cores busy, which spoils timings"
    return Check("CPU", "warning", finding, "Stop it, or wait until it ends.")
