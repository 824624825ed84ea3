"""Telemetry, against a fake NVML with a clock of its own."""

import threading
from types import SimpleNamespace

import pynvml
import pytest

from elastic.profiler import nvml


class FakeNvml:
    """Two GPUs. The one named `b` draws 300 W, though its power reading says 250 W."""

    def __init__(self, monkeypatch, broken=(), error=pynvml.NVML_ERROR_NOT_SUPPORTED):
        self.now_s = 100.0
        self.polled = threading.Event()
        watts = {"GPU-a": 50, "GPU-b": 300}

        def refuse(*_):
            raise pynvml.NVMLError(error)

        def utilisation(handle):
            self.polled.set()
            return refuse() if "utilisation" in broken else SimpleNamespace(gpu=80)

        queries = {
            "nvmlInit": lambda: None,
            "nvmlSystemGetDriverVersion": lambda: "580.1",
            "nvmlDeviceGetHandleByUUID": lambda uuid: uuid if uuid in watts else refuse(),
            "nvmlDeviceGetTotalEnergyConsumption": lambda h: int(1000 * watts[h] * self.now_s),
            "nvmlDeviceGetPowerUsage": lambda h: 1000 * (watts[h] - 50),
            "nvmlDeviceGetUtilizationRates": utilisation,
        }
        for name, query in queries.items():
            monkeypatch.setattr(pynvml, name, refuse if name in broken else query)
        monkeypatch.setattr(nvml, "time", SimpleNamespace(monotonic=lambda: self.now_s))

    def watch(self, uuid, window_s=2.0):
        with nvml.watch(uuid) as telemetry:
            assert self.polled.wait(30)
            self.now_s += window_s
        return telemetry


def test_power_comes_from_the_energy_counter_of_the_gpu_with_that_uuid(monkeypatch):
    assert FakeNvml(monkeypatch).watch("b") == nvml.Telemetry(power_w=300, utilisation=0.8)
    assert nvml.driver_version() == "580.1"


def test_a_window_too_short_for_the_counter_uses_the_power_readings(monkeypatch):
    assert FakeNvml(monkeypatch).watch("b", window_s=0.3).power_w == 250


@pytest.mark.parametrize(
    "error",
    [
        pynvml.NVML_ERROR_NOT_SUPPORTED,
        pynvml.NVML_ERROR_NO_PERMISSION,
        pynvml.NVML_ERROR_GPU_IS_LOST,
    ],
)
def test_each_reading_may_be_absent(monkeypatch, error):
    counter, power = "nvmlDeviceGetTotalEnergyConsumption", "nvmlDeviceGetPowerUsage"
    assert FakeNvml(monkeypatch, [counter], error).watch("b") == nvml.Telemetry(250, 0.8)
    assert FakeNvml(monkeypatch, ["utilisation"], error).watch("b") == nvml.Telemetry(300, None)
    assert FakeNvml(monkeypatch, [counter, power], error).watch("b") == nvml.Telemetry(None, 0.8)


def test_a_missing_library_stops_nothing(monkeypatch):
    broken = ["nvmlInit", "nvmlDeviceGetHandleByUUID", "nvmlSystemGetDriverVersion"]
    FakeNvml(monkeypatch, broken, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    with nvml.watch("b") as telemetry:
        pass
    assert telemetry == nvml.Telemetry(None, None)
    assert nvml.driver_version() is None


def test_the_driver_its_cards_and_their_links(monkeypatch):
    FakeNvml(monkeypatch)
    for name, answer in {
        "nvmlSystemGetCudaDriverVersion": 12_040,
        "nvmlDeviceGetCount": 2,
        "nvmlDeviceGetMemoryInfo": SimpleNamespace(used=7),
        "nvmlDeviceGetCurrPcieLinkWidth": 8,
        "nvmlDeviceGetMaxPcieLinkWidth": 16,
        "nvmlDeviceGetP2PStatus": pynvml.NVML_P2P_STATUS_NOT_SUPPORTED,
        "nvmlDeviceGetTopologyCommonAncestor": pynvml.NVML_TOPOLOGY_SYSTEM,
    }.items():
        monkeypatch.setattr(pynvml, name, lambda *_, answer=answer: answer)
    assert nvml.driver() == nvml.Driver(version="580.1", cuda_major=12, gpus=2)
    assert (nvml.card("b"), nvml.card("c")) == (nvml.Card(7, True, (8, 16), 0, 0.8), nvml.Card())
    assert (nvml.link("a", "b"), nvml.link("a", "c")) == (
        "PCIe across CPU sockets",
        "an unknown link",
    )
    monkeypatch.setattr(pynvml, "nvmlDeviceGetP2PStatus", lambda *_: pynvml.NVML_P2P_STATUS_OK)
    assert nvml.link("a", "b") == "NVLink"
