"""GPU telemetry from NVML. Any reading may be absent, and none may stop a run."""

import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import pynvml

# The energy counter moves about every 100 ms, and faster polling gives zeros or errors.
_POLL_S = 0.2
_LEAST_ENERGY_WINDOW_S = 1.0


@dataclass
class Telemetry:
    """A GPU's mean power and utilisation over a window of time. What is unknown is None."""

    power_w: float | None = None
    utilisation: float | None = None
    is_shared: bool = False
    """Whether a process besides the watcher was on the GPU."""

    @classmethod
    def combined(cls, gpus: Sequence["Telemetry"]) -> Self:
        """Several GPUs' total power and mean utilisation. Each is unknown if one GPU's is."""
        powers_w = [gpu.power_w for gpu in gpus if gpu.power_w is not None]
        shares = [gpu.utilisation for gpu in gpus if gpu.utilisation is not None]
        return cls(
            power_w=sum(powers_w) if len(powers_w) == len(gpus) else None,
            utilisation=statistics.fmean(shares) if len(shares) == len(gpus) else None,
            is_shared=any(gpu.is_shared for gpu in gpus),
        )


def _query(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call an NVML function, and return None if it fails."""
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


def driver_version() -> str | None:
    """The NVIDIA driver's version, if NVML gives it."""
    _query(pynvml.nvmlInit)
    version: str | None = _query(pynvml.nvmlSystemGetDriverVersion)
    return version


@contextmanager
def watch(uuid: str | None) -> Iterator[Telemetry]:
    """Watch the GPU that torch knows by this UUID. The result is filled in after the block."""
    telemetry = Telemetry()
    handle = None if uuid is None else _handle(uuid)
    if handle is None:
        yield telemetry
        return

    powers_w: list[float] = []
    utilisations: list[float] = []
    done = threading.Event()

    def read() -> None:
        if power_mw := _query(pynvml.nvmlDeviceGetPowerUsage, handle):
            powers_w.append(power_mw / 1e3)
        if rates := _query(pynvml.nvmlDeviceGetUtilizationRates, handle):
            utilisations.append(rates.gpu / 100)

    def poll() -> None:
        while not done.wait(_POLL_S):
            read()

    poller = threading.Thread(target=poll, daemon=True)
    start_mj, start_s = _query(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle), time.monotonic()
    poller.start()
    try:
        yield telemetry
        end_mj = _query(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle)
        window_s = time.monotonic() - start_s
    finally:
        done.set()
        poller.join()
    if not (powers_w or utilisations):  # the window was shorter than a poll
        read()
    # In a container NVML's process ids are the host's, so only their number can be trusted.
    telemetry.is_shared = len(_process_ids(handle) - {os.getppid()}) > 1
    if start_mj and end_mj and end_mj > start_mj and window_s >= _LEAST_ENERGY_WINDOW_S:
        telemetry.power_w = (end_mj - start_mj) / 1e3 / window_s
    elif powers_w:
        telemetry.power_w = statistics.fmean(powers_w)
    if utilisations:
        telemetry.utilisation = statistics.fmean(utilisations)


@dataclass(frozen=True)
class Card:
    """What NVML says of one GPU. What it will not say is None."""

    used_bytes: int | None = None
    has_power: bool = False
    pcie_lanes: tuple[int, int] | None = None
    """The PCIe lanes in use, and the most that the card has."""
    other_processes: int = 0
    """How many other processes NVML lists on the GPU. A container may hide them."""
    utilisation: float | None = None


@dataclass(frozen=True)
class Driver:
    """What NVML says of the NVIDIA driver."""

    error: str | None = None
    """Why NVML does not start."""
    is_absent: bool = False
    version: str | None = None
    cuda_major: int | None = None
    """The newest major version of CUDA that the driver runs."""
    gpus: int = 0


def driver() -> Driver:
    """Describe the driver, or say why NVML does not start."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED
        return Driver(error=str(error), is_absent=error.value in absent)
    cuda = _query(pynvml.nvmlSystemGetCudaDriverVersion)
    return Driver(
        version=driver_version(),
        cuda_major=cuda and cuda // 1000,
        gpus=_query(pynvml.nvmlDeviceGetCount) or 0,
    )


def card(uuid: str) -> Card:
    """Describe the GPU that torch knows by this UUID."""
    if (handle := _handle(uuid)) is None:
        return Card()
    memory = _query(pynvml.nvmlDeviceGetMemoryInfo, handle)
    lanes = _query(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle)
    most_lanes = _query(pynvml.nvmlDeviceGetMaxPcieLinkWidth, handle)
    rates = _query(pynvml.nvmlDeviceGetUtilizationRates, handle)
    return Card(
        used_bytes=memory and memory.used,
        has_power=bool(_query(pynvml.nvmlDeviceGetPowerUsage, handle)),
        pcie_lanes=(lanes, most_lanes) if lanes and most_lanes else None,
        other_processes=len(_process_ids(handle) - {os.getpid()}),
        utilisation=rates.gpu / 100 if rates else None,
    )


def link(uuid: str, other_uuid: str) -> str:
    """In words, how two GPUs are linked: by NVLink, or by which kind of PCIe path."""
    pair = _handle(uuid), _handle(other_uuid)
    if None in pair:
        return "an unknown link"
    status = _query(pynvml.nvmlDeviceGetP2PStatus, *pair, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
    if status == pynvml.NVML_P2P_STATUS_OK:
        return "NVLink"
    if (level := _query(pynvml.nvmlDeviceGetTopologyCommonAncestor, *pair)) is None:
        return "an unknown link"
    if level < pynvml.NVML_TOPOLOGY_HOSTBRIDGE:
        return "a PCIe switch"
    return (
        "PCIe across CPU sockets" if level == pynvml.NVML_TOPOLOGY_SYSTEM else "PCIe through a CPU"
    )


def _process_ids(handle: Any) -> set[int]:
    return {one.pid for one in _query(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()}


def _handle(uuid: str) -> Any:
    """NVML numbers the devices differently from CUDA, so only the UUID finds the right one."""
    _query(pynvml.nvmlInit)
    return _query(pynvml.nvmlDeviceGetHandleByUUID, f"GPU-{uuid}")
