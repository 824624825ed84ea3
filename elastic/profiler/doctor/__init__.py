"""Checking that this machine, or every node of an allocation, can be profiled on."""

from dataclasses import asdict

from elastic.defaults import NODE_TIMEOUT_S
from elastic.errors import require_positive
from elastic.profiler.doctor.checks import Check, checks_of
from elastic.profiler.launch.all_workers import AllWorkers, follow
from elastic.profiler.launch.environment import launch_environment
from elastic.profiler.launch.layouts import RankLayout
from elastic.profiler.launch.local_workers import WorkerError
from elastic.profiler.launch.messages import TimeAllReduce, WorkerSpec
from elastic.profiler.launch.node_channel import NodeChannel, joined
from elastic.profiles.measurements import device_count

_MESSAGE_BYTES = {"cpu": 2**22, "cuda": 2**26}
_FIXES = {
    (True, "cuda"): "Name the interface that links the nodes in NCCL_SOCKET_IFNAME, check the "
    "firewall, and try NCCL_IB_DISABLE=1.",
    (True, "cpu"): "Name the interface that links the nodes in GLOO_SOCKET_IFNAME, and check the "
    "firewall.",
    (False, "cuda"): "If it works with NCCL_P2P_DISABLE=1, turn off PCIe ACS or the IOMMU. "
    "Otherwise check nvidia-smi, and the room in /dev/shm.",
    (False, "cpu"): "Check that the loopback interface is up, and that the temporary folder can be "
    "written.",
}


def doctor(*, timeout_s: float = 60.0, node_timeout_s: float = NODE_TIMEOUT_S) -> list[Check]:
    """Under torchrun or srun every task makes this call, and only the first gets the checks."""
    require_positive("--timeout", timeout_s)
    require_positive("--node-timeout", node_timeout_s)
    launched = launch_environment()
    if launched.local_rank:
        return []
    try:
        from elastic.profiler import machine
        from elastic.profiler.doctor.survey import survey

        found = survey()._replace(busy_cores=machine.busy_cores(0.5))
    except (ImportError, OSError, RuntimeError) as error:
        fix = "Install PyTorch again in a new environment, and check the driver with nvidia-smi."
        return [Check("PyTorch", "problem", f"it does not start: {error}", fix, launched.node)]

    checks = checks_of(found)
    hardware = machine.hardware(bool(found.gpus), 1)
    spec = WorkerSpec(hardware, None, timeout_s, start_timeout_s=timeout_s)
    with joined(launched, node_timeout_s) as channel:
        channel.say(hello={"gpus": len(found.gpus), "checks": list(map(asdict, checks))})
        if launched.node:
            follow(spec, channel)
            return []
        counts = {len(found.gpus)}
        for node, hello in channel.greetings().items():
            checks += [Check(**check | {"node": node}) for check in hello["checks"]]
            counts.add(hello["gpus"])
        checks.append(_all_reduce(spec, RankLayout(len(found.gpus) or 2), channel))
        if len(counts) > 1:
            finding = f"they have from {min(counts)} to {max(counts)} GPUs"
            checks.append(Check("nodes", "problem", finding, "Ask for the same GPUs on each."))
        elif (nodes := launched.nodes) > 1:
            checks.append(
                _all_reduce(spec, RankLayout(nodes * (counts.pop() or 1), nodes), channel)
            )
    return checks


def _all_reduce(spec: WorkerSpec, layout: RankLayout, channel: NodeChannel) -> Check:
    device, workers = spec.hardware.device, AllWorkers(spec, layout, channel, lambda activity: None)
    where = f"{device_count(layout.gpus, device, layout.nodes)} over {spec.hardware.backend}"
    try:
        timing = workers.ask(TimeAllReduce(_MESSAGE_BYTES[device]))
    except WorkerError as error:
        return Check("all-reduce", "problem", f"{where}: {error}", _FIXES[layout.nodes > 1, device])
    finally:
        workers.close()
    speed = f", at a bus bandwidth of {timing.busbw_gb_per_s:.3g} GB/s" * (layout.gpus > 1)
    return Check(
        "all-reduce", "ok", f"{where} summed {timing.size_bytes / 1e6:.0f} MB right{speed}"
    )
