"""A stand-in for `torch.cuda`, in every Python process that has this folder on its path.

Tensors stay on the CPU and NCCL is Gloo. Time, memory and energy are virtual: a forward pass is
charged what SIMULATED_GPUS, a JSON object, says that a whole step takes.
"""

import ctypes
import json
import os
import sys
import time
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torchvision
from torch.nn.parallel import DistributedDataParallel

given = SimpleNamespace(**json.loads(os.environ["SIMULATED_GPUS"]))
gpu = SimpleNamespace(index=0, now_s=1000.0, peak_bytes=0, room_bytes=given.memory_bytes, plans={})


class Card(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_ulonglong)
        for name in ("energy_mj", "used_bytes", "power_mw", "busy_percent", "processes")
    )


nvml = ctypes.CDLL("libnvidia-ml.so.1")
ctypes.c_int.in_dll(nvml, "count").value = len(given.watts)
ctypes.c_int.in_dll(nvml, "cuda_version").value = given.driver_cuda
cards = (Card * 8).in_dll(nvml, "cards")
for index, watts in enumerate(given.watts):
    cards[index].power_mw, cards[index].processes = 1000 * watts, index in given.occupied


def spend(time_s):
    gpu.now_s += time_s
    # The counter moves only every 100 ms.
    cards[gpu.index].energy_mj = int(10 * gpu.now_s) * 100 * given.watts[gpu.index]


def all_reduce_s(size_bytes):
    if dist.group.WORLD._get_backend(torch.device("cpu")).name() == "fake":
        return 0.0
    ranks = dist.get_world_size()
    return 1e-5 + 2 * (ranks - 1) / ranks * size_bytes / given.bus_bytes_per_s


def set_device(device):
    gpu.index = device.index
    cards[gpu.index].processes += 1
    cards[gpu.index].busy_percent = 97
    time.monotonic = lambda: gpu.now_s
    OnTheCpu().__enter__()
    spend(0)


def limit_memory(share, device):
    gpu.room_bytes = share * given.memory_bytes


class OnTheCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        def moved(value):
            is_gpu = isinstance(value, torch.device) and value.type == "cuda"
            return torch.device("cpu") if is_gpu else value

        return function(*map(moved, arguments), **{k: moved(v) for k, v in (options or {}).items()})


class Event:
    def __init__(self, enable_timing):
        self.at_s = None

    def record(self, stream):
        self.at_s = gpu.now_s

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return 1e3 * (end.at_s - self.at_s)


def forward(wrapped, batch, real=DistributedDataParallel.forward):
    size, is_synced = len(batch), wrapped.require_backward_grad_sync and dist.get_world_size() > 1
    needed_bytes = given.fixed_bytes + given.sample_bytes * size
    if needed_bytes > 1.5 * gpu.room_bytes:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    if needed_bytes > gpu.room_bytes:
        raise RuntimeError("FIND was unable to find an engine to execute this computation")
    if is_synced and given.nccl_fault and dist.get_rank() == 1:
        fail_as_nccl_does()
    gpu.peak_bytes = max(gpu.peak_bytes, needed_bytes)
    if size not in gpu.plans:  # as in cuDNN, the cache knows the shape and not the flag
        gpu.plans[size] = 1.0 if torch.backends.cudnn.benchmark else 1.3
        if torch.backends.cudnn.benchmark:
            gpu.peak_bytes = gpu.room_bytes
            spend(given.tuning_s)
    slowdown = gpu.plans[size] * (1 if torch.backends.cudnn.conv.fp32_precision == "tf32" else 2)
    spend(slowdown * max(given.launch_s, given.fixed_s + given.sample_s * size))
    if is_synced:
        spend(all_reduce_s(sum(weight.nbytes for weight in wrapped.parameters())))
    return real(wrapped, batch)


def fail_as_nccl_does():
    cause = "Error while creating shared memory segment /dev/shm/nccl-a1 (size 9637888)"
    if os.environ.get("NCCL_DEBUG") in ("WARN", "INFO"):
        print(f"host:7:7 [1] misc/shmutils.cc:72 NCCL WARN {cause}", flush=True)
    if given.nccl_fault == "abort":
        os.abort()
    raise dist.DistBackendError(
        "NCCL error in: NCCLUtils.cpp:94, unhandled system error, NCCL version 2.28.9\n"
        f"ncclSystemError: System call (e.g. socket, malloc) failed.\nLast error:\n{cause}"
    )


def all_reduce(tensor, real=dist.all_reduce, **options):
    real(tensor, **options)
    spend(all_reduce_s(tensor.nbytes) if tensor.dtype == torch.float32 else 0.0)


def init_process_group(backend, real=dist.init_process_group, *, device_id, **options):
    assert (backend, device_id) in (("nccl", torch.device("cuda", gpu.index)), ("gloo", None))
    real("gloo", **options)


class Small(torch.nn.Sequential):
    """In place of any torchvision model, whose real arithmetic would take hours."""

    def __init__(self, name, num_classes):
        super().__init__(torch.nn.Linear(3, 256), torch.nn.Linear(256, num_classes))

    def forward(self, images):
        return super().forward(images[:, :, 0, 0])


def properties(index):
    return SimpleNamespace(
        name=given.name,
        total_memory=given.memory_bytes,
        uuid=f"simulated-{index}",
        major=9,
        minor=0,
    )


seen = 0 if given.driver_cuda < 13_000 else len(given.watts)
vars(torch.cuda).update(
    Event=Event,
    can_device_access_peer=lambda one, other: True,
    current_stream=lambda device: None,
    device_count=lambda: seen,
    get_arch_list=lambda: ["sm_90"],
    get_device_capability=lambda device=None: (9, 0),
    get_device_properties=properties,
    # Only to us: PyTorch's own code would go on to ask the real driver.
    is_available=lambda: (
        seen > 0 and not sys._getframe(1).f_globals["__name__"].startswith("torch")
    ),
    max_memory_allocated=lambda: gpu.peak_bytes,
    reset_peak_memory_stats=lambda: vars(gpu).update(peak_bytes=0),
    set_device=set_device,
    set_per_process_memory_fraction=limit_memory,
)
vars(dist).update(
    all_reduce=all_reduce, init_process_group=init_process_group, is_nccl_available=lambda: True
)
torch.version.cuda, torch.cuda.nccl.version = "13.0", lambda: (2, 28, 9)
torch.backends.cudnn.version = lambda: 91_900
torchvision.models.get_model = Small
DistributedDataParallel.forward = forward
