"""One rank of a process group, and timing that all the ranks do in step."""

import statistics
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from elastic.profiler import steady
from elastic.profiler.launch.messages import NEVER, Request, Start, TimeAllReduce
from elastic.profiler.worker.devices import CpuDevice, CudaDevice
from elastic.profiles.measurements import AllReduce
from elastic.tables import Floats

T = TypeVar("T")
# Runs so many repeats, and gives each one's duration and the part of it spent waiting for data.
Round: TypeAlias = Callable[[int], list[tuple[float, float]]]

_ALL_REDUCE_S = 0.6


class Timings(NamedTuple):
    """Each has a figure for every repeat."""

    times_s: list[float]
    """From when the last rank ended the one before, to when the last ended this one."""
    waits_s: list[float]
    """The longest that a rank waited for data."""
    busy_s: list[float]
    """The longest that a rank took beyond its own wait."""

    @classmethod
    def of_ends(cls, ends_s: list[float], waits_s: list[float], busy_s: list[float]) -> "Timings":
        return cls(np.diff(ends_s, prepend=0).tolist(), waits_s, busy_s)


def as_ends(repeats: list[tuple[float, float]]) -> Floats:
    """One rank's figures, of which the largest over the ranks make `Timings`.

    Ends, and not durations: one rank's pause may show in another rank's next step.
    """
    times_s, waits_s = np.transpose(repeats)
    return np.array([times_s.cumsum(), waits_s, times_s - waits_s])


class Collective:
    def __init__(self, start: Start, heartbeat: Callable[[str], None]) -> None:
        self.heartbeat = heartbeat
        self.layout = start.layout
        hardware, workload = (
            start.spec.hardware,
            start.spec.training and start.spec.training.workload,
        )
        cuda, neighbours = hardware.device == "cuda", len(start.layout.ranks_on(0))
        self.device = (
            CudaDevice(workload, start.local_rank) if cuda else CpuDevice(workload, neighbours)
        )
        dist.init_process_group(
            hardware.backend,
            store=_store(start),
            rank=start.rank,
            world_size=start.layout.gpus,
            timeout=NEVER,
            device_id=self.device.torch if cuda else None,
        )

    def serve(self, request: Request) -> AllReduce:
        assert isinstance(request, TimeAllReduce)
        size_bytes, ranks = request.size_bytes, self.layout.gpus
        message = torch.ones(max(1, size_bytes // 4), dtype=torch.float32, device=self.device.torch)

        def reduce(count: int) -> list[tuple[float, float]]:
            marks = [self.device.mark()]
            for _ in range(count):
                dist.all_reduce(message)
                marks.append(self.device.mark())
            return [(self.device.between_s(*pair), 0.0) for pair in pairwise(marks)]

        reduce(1)
        if not message.min() == message.max() == ranks:
            raise RuntimeError(f"an all-reduce of ones over {ranks} ranks gave a wrong sum")
        message.zero_()
        reduce(1)
        times_s = self.repeat("timing", reduce, _ALL_REDUCE_S / 3, _ALL_REDUCE_S).times_s
        return AllReduce.timed(*self.layout, size_bytes, statistics.median(times_s), times_s)

    def repeat(
        self, activity: str, run: Round, least_s: float, most_s: float, *, has_stalls: bool = False
    ) -> Timings:
        found = Timings([], [], [])
        while count := steady.next_round(found.times_s, least_s, most_s, has_stalls=has_stalls):
            self.heartbeat(f"{activity}, {len(found.times_s)} done")
            for series, more in zip(found, self.slowest(run, count), strict=True):
                series += more
        return found

    def slowest(self, run: Round, count: int) -> Timings:
        """One round. Every rank gets the same figures."""
        dist.barrier()  # or a late rank would look like slow communication
        most = torch.tensor(as_ends(run(count)), device=self.device.torch)
        dist.all_reduce(most, op=dist.ReduceOp.MAX)
        return Timings.of_ends(*most.tolist())

    def most(self, value: float) -> float:
        """Over the ranks."""
        values = torch.tensor(value, dtype=torch.float64, device=self.device.torch)
        dist.all_reduce(values, op=dist.ReduceOp.MAX)
        return values.item()

    def gather(self, value: T) -> list[T]:
        values = [value] * self.layout.gpus
        dist.all_gather_object(values, value)
        return values


def _store(start: Start) -> Any:
    stores: Any = dist
    if isinstance(start.rendezvous, str):
        return stores.FileStore(start.rendezvous, start.layout.gpus)
    host, port, prefix = start.rendezvous
    return stores.PrefixStore(prefix, stores.TCPStore(host, port, timeout=NEVER))
