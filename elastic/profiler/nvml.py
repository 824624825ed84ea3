"""GPU telemetry. Any reading may be absent, and none may stop a run."""

import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pynvml

# The energy counter moves about every 100 ms, and faster polling gives zeros or errors.
_POLL_S = 0.2
_LEAST_ENERGY_WINDOW_S = 1.0


@dataclass
class Telemetry:
    """Means over a window, for one GPU."""

    power_w: float | None = None
    utilisation: float | None = None


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def driver_version() -> str | None:
    _ask(pynvml.nvmlInit)
    version: str | None = _ask(pynvml.nvmlSystemGetDriverVersion)
    return version


@contextmanager
def watch(uuid: str | None) -> Iterator[Telemetry]:
    """Watch the GPU that torch knows by this UUID. The result is filled in on leaving the block.

    NVML numbers the devices differently from CUDA, so only the UUID finds the right one.
    """
    telemetry = Telemetry()
    handle = None
    if uuid is not None:
        _ask(pynvml.nvmlInit)
        handle = _ask(pynvml.nvmlDeviceGetHandleByUUID, f"GPU-{uuid}")
    if handle is None:
        yield telemetry
        return

    powers_w: list[float] = []
    utilisations: list[float] = []
    done = threading.Event()

    def poll() -> None:
        while not done.wait(_POLL_S):
            if power_mw := _ask(pynvml.nvmlDeviceGetPowerUsage, handle):
                powers_w.append(power_mw / 1e3)
            if rates := _ask(pynvml.nvmlDeviceGetUtilizationRates, handle):
                utilisations.append(rates.gpu / 100)

    poller = threading.Thread(target=poll, daemon=True)
    start_mj, start_s = _ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle), time.monotonic()
    poller.start()
    try:
        yield telemetry
        end_mj = _ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle)
        window_s = time.monotonic() - start_s
    finally:
        done.set()
        poller.join()
    if start_mj and end_mj and end_mj > start_mj and window_s >= _LEAST_ENERGY_WINDOW_S:
        telemetry.power_w = (end_mj - start_mj) / 1e3 / window_s
    elif powers_w:
        telemetry.power_w = statistics.fmean(powers_w)
    if utilisations:
        telemetry.utilisation = statistics.fmean(utilisations)
