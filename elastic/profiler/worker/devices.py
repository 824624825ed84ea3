"""All that differs between a GPU and a CPU worker."""

import gc
import sys
import time
from importlib import import_module
from typing import Any

import psutil
import torch

from elastic.profiles.measurements import ProfiledWorkload

_CPU_MEMORY_SHARE = 0.8


class CpuDevice:
    """A CPU worker, timed by the wall clock."""

    least_timing_s = 2.0
    uuid: str | None = None

    def __init__(self, workload: ProfiledWorkload | None, workers: int) -> None:
        self.torch = torch.device("cpu")
        if workload and sys.platform == "linux":
            import resource

            import_module("torch._dynamo")  # optimizers will, and it must not count as the model's

            # Past this limit an allocation fails. Without one, the kernel would kill something.
            share_bytes = int(_CPU_MEMORY_SHARE * psutil.virtual_memory().available / workers)
            limit = psutil.Process().memory_info().data + (
                workload.memory_limit_bytes or share_bytes
            )
            _, hard = resource.getrlimit(resource.RLIMIT_DATA)
            if hard == resource.RLIM_INFINITY or limit < hard:
                resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))

    def mark(self) -> Any:
        """This moment in the device's queue of work."""
        return time.perf_counter()

    def between_s(self, start: Any, end: Any) -> float:
        """Waits for `end` if the device has not yet reached it."""
        return float(end - start)

    def stop_tuning_kernels(self) -> None:
        pass

    def reset_peak_memory(self) -> None:
        pass

    def peak_memory_bytes(self) -> int | None:
        return None

    def release_memory(self) -> None:
        gc.collect()


class CudaDevice:
    """A CUDA GPU, timed by events so that the host runs ahead as it does in real training."""

    least_timing_s = 2.0  # NVML's power reading can be a one-second average

    def __init__(self, workload: ProfiledWorkload | None, index: int) -> None:
        self.torch = torch.device("cuda", index)
        torch.cuda.set_device(self.torch)
        card = torch.cuda.get_device_properties(index)
        self.uuid: str | None = str(card.uuid)
        if workload is None:
            return
        if workload.memory_limit_bytes:
            share = min(1.0, workload.memory_limit_bytes / card.total_memory)
            torch.cuda.set_per_process_memory_fraction(share, index)
        torch.backends.cudnn.benchmark = True
        if workload.precision != "default":
            # cuDNN uses TF32 unless told not to, which would make fp32 a false label.
            torch.backends.cudnn.allow_tf32 = workload.precision != "fp32"
            torch.backends.cuda.matmul.allow_tf32 = workload.precision != "fp32"

    def mark(self) -> Any:
        event: Any = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record()
        return event

    def between_s(self, start: Any, end: Any) -> float:
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def stop_tuning_kernels(self) -> None:
        """cuDNN keeps the untuned plans that follow, so this process must never time a point."""
        torch.backends.cudnn.benchmark = False

    def reset_peak_memory(self) -> None:
        torch.cuda.reset_peak_memory_stats()

    def peak_memory_bytes(self) -> int | None:
        return torch.cuda.max_memory_allocated()

    def release_memory(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()
