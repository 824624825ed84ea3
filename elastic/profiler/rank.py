"""The measurements that one rank makes, in step with the others."""

import statistics
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from itertools import pairwise
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist

from elastic.profiler import nvml, steady
from elastic.profiler.devices import Cpu, Gpu
from elastic.profiler.messages import Request, Start, TimeAllReduce, TimePoint, TryBatch
from elastic.profiler.training import PREFETCH_BATCHES, Batch, Trainer
from elastic.profiles.measurements import AllReduce, Point

T = TypeVar("T")
# Runs so many repeats, and gives each one's duration and the part of it spent waiting for data.
Round: TypeAlias = Callable[[int], list[tuple[float, float]]]

_WARM_UP_S = 0.5
_ALL_REDUCE_S = 0.6
_SYNCED_SHARE = 0.6


class Rank:
    def __init__(self, start: Start, heartbeat: Callable[[str], None]) -> None:
        self._heartbeat = heartbeat
        self._ranks = start.ranks
        self._workload, self._hardware = start.setup.workload, start.setup.hardware
        torch.set_num_threads(self._workload.threads)
        torch.manual_seed(start.rank)
        cuda = self._hardware.device == "cuda"
        self.device = Gpu(self._workload, start.rank) if cuda else Cpu(self._workload, start.ranks)
        dist.init_process_group(
            self._hardware.backend,
            store=dist.FileStore(start.rendezvous, start.ranks),  # type: ignore[attr-defined]
            rank=start.rank,
            world_size=start.ranks,
            timeout=timedelta(days=1),  # the parent decides what counts as a hang
            device_id=self.device.torch if cuda else None,
        )
        heartbeat("building the model")
        self.trainer = Trainer(self._workload, start.source, self.device.torch)
        self._has_trained = False

    def model_size(self) -> tuple[int, int]:
        """Trainable parameters, and the bytes of their gradients."""
        weights = self.trainer.trainable
        return sum(w.numel() for w in weights), sum(w.nbytes for w in weights)

    def serve(self, request: Request) -> Any:
        self.device.release_memory()
        match request:
            case TimePoint(local_batch, allowance_s):
                return self._time_point(local_batch, allowance_s)
            case TimeAllReduce(size_bytes):
                return self._time_all_reduce(size_bytes)
            case TryBatch(local_batch):
                return self._try_batch(local_batch)

    def _try_batch(self, local_batch: int) -> None:
        self.device.tune_kernels(False)
        self.trainer.begin_point(compiled=False)
        # Only the second step holds the optimizer's state and the activations at once.
        self._train(self.trainer.random_batches(local_batch), 2)

    def _time_point(self, local_batch: int, allowance_s: float) -> Point:
        self.device.tune_kernels(True)
        self.trainer.begin_point(compiled=self._workload.compile)
        batches = self.trainer.batches(local_batch)
        synced, unsynced = (partial(self._train, batches, sync=sync) for sync in (True, False))
        share = _SYNCED_SHARE if self._ranks > 1 else 1.0

        self._warm_up(synced)
        self.device.reset_peak_memory()  # kernel tuning peaks far above steady use
        with nvml.watch(self.device.uuid) as telemetry:
            steps_s, waits_s = self._repeat(
                "timing", synced, self.device.least_timing_s, share * allowance_s
            )
        checksums, peaks, powers, utilisations = zip(
            *self._gather(
                (
                    self.trainer.checksum(),
                    self.device.peak_memory_bytes(),
                    telemetry.power_w,
                    telemetry.utilisation,
                )
            ),
            strict=True,
        )
        step_s, data_s = statistics.median(steps_s), statistics.median(waits_s)

        # Overlap defeats a timer around the all-reduce, so compare with steps that skip it.
        sync_s, alone_s = 0.0, list[float]()
        if self._ranks > 1:
            if self._workload.compile:
                unsynced(1)  # this path may compile apart
            alone_s, alone_waits_s = self._repeat(
                "timing without communication",
                unsynced,
                self.device.least_timing_s / 2,
                (1 - share) * allowance_s,
            )
            compute_s = statistics.median(
                step - wait for step, wait in zip(alone_s, alone_waits_s, strict=True)
            )
            sync_s = max(0.0, step_s - data_s - compute_s)

        power_w = None if None in powers else sum(powers)
        warnings = steady.warnings_for(steps_s)
        if len(set(checksums)) > 1:
            warnings.append("the ranks' weights differ, so this was not valid training.")
        return Point(
            gpus=self._ranks,
            local_batch=local_batch,
            step_time=step_s,
            compute_time=max(0.0, step_s - data_s - sync_s),
            sync_time=sync_s,
            data_time=data_s,
            step_time_iqr=steady.iqr(steps_s),
            samples_per_s=self._ranks * local_batch / step_s,
            device=self._hardware.device,
            steady=steady.is_steady(steps_s),
            weights_agree=len(set(checksums)) == 1,
            peak_memory_bytes=None if None in peaks else max(peaks),
            power_w=power_w,
            step_energy_j=None if power_w is None else power_w * step_s,
            utilisation=None if None in utilisations else statistics.fmean(utilisations),
            warnings=tuple(warnings),
            step_times=tuple(steps_s),
            data_times=tuple(waits_s),
            no_sync_step_times=tuple(alone_s),
        )

    def _time_all_reduce(self, size_bytes: int) -> AllReduce:
        message = torch.zeros(size_bytes // 4, dtype=torch.float32, device=self.device.torch)

        def reduce(count: int) -> list[tuple[float, float]]:
            marks = [self.device.mark()]
            for _ in range(count):
                dist.all_reduce(message)
                marks.append(self.device.mark())
            return [(self.device.between_s(*pair), 0.0) for pair in pairwise(marks)]

        reduce(2)
        times_s, _ = self._repeat("timing", reduce, _ALL_REDUCE_S / 3, _ALL_REDUCE_S)
        return AllReduce.timed(self._ranks, 1, size_bytes, statistics.median(times_s), times_s)

    def _train(
        self, batches: Iterator[Batch], count: int, *, sync: bool = True
    ) -> list[tuple[float, float]]:
        mark, between_s = self.device.mark, self.device.between_s
        edges, loaded = [mark()], []
        for _ in range(count):
            batch = next(batches)
            loaded.append(mark())
            self.trainer.step(batch, sync=sync)
            edges.append(mark())
        return [
            (between_s(start, end), between_s(start, ready))
            for (start, end), ready in zip(pairwise(edges), loaded, strict=True)
        ]

    def _warm_up(self, run: Round) -> None:
        # DDP regroups its buckets in its second step, and prefetched batches hide a slow loader.
        steps = (1 if self._has_trained else 2) + PREFETCH_BATCHES * self._workload.loader_workers
        if self._hardware.device == "cuda":
            self._heartbeat("choosing kernels")
            run(1)  # its seconds must not count as time for the clocks to rise
        spent_s = 0.0
        while steps > 0 or spent_s < _WARM_UP_S:
            self._heartbeat("warming up")
            spent_s += self._slowest(run, 1)[0][0]
            steps -= 1
        self._has_trained = True

    def _repeat(
        self, activity: str, run: Round, least_s: float, most_s: float
    ) -> tuple[list[float], list[float]]:
        times_s: list[float] = []
        waits_s: list[float] = []
        while count := steady.next_round(times_s, least_s, most_s):
            self._heartbeat(f"{activity}, {len(times_s)} done")
            for time_s, wait_s in self._slowest(run, count):
                times_s.append(time_s)
                waits_s.append(wait_s)
        return times_s, waits_s

    def _slowest(self, run: Round, count: int) -> list[list[float]]:
        """One round, as the slowest rank saw each repeat. Every rank gets the same figures."""
        dist.barrier()  # or a late rank would look like slow communication
        timings = torch.tensor(run(count), dtype=torch.float64, device=self.device.torch)
        dist.all_reduce(timings, op=dist.ReduceOp.MAX)
        return timings.tolist()

    def _gather(self, value: T) -> list[T]:
        values = [value] * self._ranks
        dist.all_gather_object(values, value)
        return values
