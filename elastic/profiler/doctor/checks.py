"""What is wrong with a machine, and how to mend it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from elastic.phrases import counted

if TYPE_CHECKING:
    from elastic.profiler.nvml import Card, Driver

_BUSY_BYTES = 2e9  # an idle H100 already shows several hundred MB
_BUSY_UTILISATION = 0.1
_BUSY_CORES = 0.5
_LEAST_SHARED_BYTES = 1e9
_LEAST_CORES_A_GPU = 4


@dataclass(frozen=True)
class Check:
    subject: str
    status: Literal["ok", "warning", "problem"]
    """A problem stops profiling, and a warning may distort it."""
    finding: str
    fix: str | None = None
    node: int = 0


class Gpu(NamedTuple):
    name: str
    memory_bytes: int
    capability: tuple[int, int]
    card: "Card"


class Survey(NamedTuple):
    python: str
    torch: str
    torch_cuda: str | None
    cuda_complaint: str | None
    architectures: tuple[str, ...]
    nccl: str | None
    driver: "Driver"
    visible: str | None
    gpus: tuple[Gpu, ...]
    links: tuple[str, ...]
    """One for each pair of GPUs."""
    pairs_without_peer_access: int
    cpu: str
    cores: int
    shared_memory_bytes: int | None
    busy_cores: float = 0.0
    slurm_gpus: int = 0
    """That a Slurm job has on this node."""


def checks_of(found: Survey) -> list[Check]:
    build = f"for CUDA {found.torch_cuda}" if found.torch_cuda else "without CUDA"
    checks = [Check("PyTorch", "ok", f"{found.torch}, built {build}, on Python {found.python}")]
    checks += [
        *_devices(found),
        *_slurm(found),
        _driver(found),
        _nvml(found),
        _nccl(found),
        *_topology(found),
    ]
    return checks + list(_host(found))


def _devices(found: Survey) -> Iterator[Check]:
    if not found.gpus:
        yield _no_gpu(found)
        return
    kinds = Counter(f"{gpu.name} ({gpu.memory_bytes / 1e9:.0f} GB)" for gpu in found.gpus)
    listed = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    if len(kinds) > 1:
        yield Check("devices", "warning", listed, "Choose one kind with CUDA_VISIBLE_DEVICES.")
    else:
        yield Check("devices", "ok", listed)
    for index, gpu in enumerate(found.gpus):
        if not _has_kernels(found.architectures, gpu.capability):
            finding = "this PyTorch has no kernels for GPU {}, of capability {}.{}"
            fix = "Install a build of PyTorch that supports it: see pytorch.org/get-started."
            yield Check("devices", "problem", finding.format(index, *gpu.capability), fix)
        if signs := _signs_of_use(gpu.card):
            finding = f"another process is on GPU {index} ({', '.join(signs)}), and may slow it"
            fix = "Stop what nvidia-smi lists, or leave that GPU out with CUDA_VISIBLE_DEVICES."
            yield Check("devices", "warning", finding, fix)


def _signs_of_use(card: "Card") -> list[str]:
    used_bytes, utilisation = card.used_bytes or 0, card.utilisation or 0
    signs = {
        f"NVML lists {card.other_processes}": card.other_processes > 0,
        f"{used_bytes / 1e9:.0f} GB is in use": used_bytes > _BUSY_BYTES,
        f"it is {utilisation:.0%} busy": utilisation > _BUSY_UTILISATION,
    }
    return [sign for sign, shows in signs.items() if shows]


def _slurm(found: Survey) -> Iterator[Check]:
    if (seen := len(found.gpus)) < found.slurm_gpus:
        finding = f"the Slurm job has {counted(found.slurm_gpus, 'GPU')} here, and this task {seen}"
        fix = (
            f"Run one task a node, with srun --gpus-per-node={found.slurm_gpus}, "
            "and leave CUDA_VISIBLE_DEVICES as Slurm sets it."
        )
        yield Check("Slurm", "warning" if seen else "problem", finding, fix)


def _no_gpu(found: Survey) -> Check:
    if not found.driver.gpus:
        return Check("devices", "ok", "no GPU, so profiling uses CPU workers")
    finding = f"the driver has {counted(found.driver.gpus, 'GPU')}, and PyTorch sees none"
    if not found.torch_cuda:
        fix = "Install a CUDA build of PyTorch: see pytorch.org/get-started."
    elif found.visible is not None and not found.cuda_complaint:
        finding += f": CUDA_VISIBLE_DEVICES is {found.visible!r}"
        return Check("devices", "warning", finding, "Unset it, or ask Slurm for GPUs with --gres.")
    else:
        finding += f" ({found.cuda_complaint})" * bool(found.cuda_complaint)
        fix = "Check the driver with nvidia-smi. In a container, pass the GPUs in (--gpus all)."
    return Check("devices", "problem", finding, fix)


def _has_kernels(architectures: tuple[str, ...], capability: tuple[int, int]) -> bool:
    """Binary code runs within its major version, and PTX on anything newer."""
    for name in architectures:
        kind, _, number = name.partition("_")
        built = divmod(int(number.rstrip("af") or 0), 10) if kind in ("sm", "compute") else None
        if not built or (built <= capability and (kind == "compute" or built[0] == capability[0])):
            return True
    return not architectures


def _driver(found: Survey) -> Check:
    driver = found.driver
    if not driver.version:
        return Check("driver", "ok", "NVML does not say" if found.gpus else "none found")
    finding = f"{driver.version}, for CUDA up to {driver.cuda_major}"
    needed = int((found.torch_cuda or "0").partition(".")[0])
    if not found.gpus and needed > (driver.cuda_major or needed):
        fix = f"Upgrade the driver, or install PyTorch built for CUDA {driver.cuda_major}."
        return Check("driver", "problem", f"{finding}; this PyTorch needs {needed}", fix)
    return Check("driver", "ok", finding)


def _nvml(found: Survey) -> Check:
    driver = found.driver
    if driver.is_absent and not found.gpus:
        return Check("NVML", "ok", "absent, and not needed without a GPU")
    if driver.error:
        fix = "After a driver upgrade, reboot. In a container, allow the `utility` capability."
        return Check("NVML", "warning" if found.gpus else "problem", driver.error, fix)
    if not all(gpu.card.has_power for gpu in found.gpus):
        fix = "Timings are unaffected. For energy, use a whole GPU and not a MIG slice."
        return Check("NVML", "warning", "it gives no power reading", fix)
    return Check("NVML", "ok", "it answers")


def _nccl(found: Survey) -> Check:
    if found.gpus and not found.nccl:
        return Check("NCCL", "problem", "this PyTorch lacks it", "Install PyTorch's Linux build.")
    return Check("NCCL", "ok", found.nccl or "not used: CPU workers talk over Gloo")


def _topology(found: Survey) -> Iterator[Check]:
    links = ", ".join(
        f"{counted(count, 'pair')} by {how}" for how, count in Counter(found.links).items()
    )
    yield Check("topology", "ok", links or "no pair of GPUs to link")
    if count := found.pairs_without_peer_access:
        pairs = counted(count, "pair")
        finding = f"{pairs} of GPUs cannot reach each other's memory, so all-reduces are slow"
        fix = "GeForce cards never can. On others, turn off PCIe ACS or the IOMMU in the BIOS."
        yield Check("topology", "warning", finding, fix)
    for index, gpu in enumerate(found.gpus):
        if (lanes := gpu.card.pcie_lanes) and lanes[0] < lanes[1]:
            finding = "GPU {} uses {} of its {} PCIe lanes".format(index, *lanes)
            yield Check("topology", "warning", finding, "Check its slot and its riser.")


def _host(found: Survey) -> Iterator[Check]:
    finding = f"{counted(found.cores, 'core')} of {found.cpu}"
    if found.cores < _LEAST_CORES_A_GPU * len(found.gpus):
        fix = "Data loading may limit training. Under Slurm, raise --cpus-per-task."
        yield Check("CPU", "warning", f"{finding}, for {counted(len(found.gpus), 'GPU')}", fix)
    else:
        yield Check("CPU", "ok", finding)
    wanted = _LEAST_CORES_A_GPU * max(1, len(found.gpus))
    if is_crowded(found.busy_cores, found.cores, wanted):
        yield crowding(found.busy_cores, found.cores)
    free_bytes = found.shared_memory_bytes
    if found.gpus and free_bytes is not None and free_bytes < _LEAST_SHARED_BYTES:
        finding = f"/dev/shm has {free_bytes / 1e6:.0f} MB free; NCCL and data loaders need more"
        yield Check("shared memory", "warning", finding, "In Docker, give --shm-size 8g.")


def is_crowded(busy_cores: float, cores: int, wanted_cores: int) -> bool:
    return busy_cores > _BUSY_CORES + max(0, cores - wanted_cores)


def crowding(busy_cores: float, cores: int) -> Check:
    finding = f"other work keeps {busy_cores:.1f} of the {cores} cores busy, which spoils timings"
    return Check("CPU", "warning", finding, "Stop it, or wait until it ends.")
