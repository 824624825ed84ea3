"""The measurements of training that one rank makes, in step with the others."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from elastic.profiler import nvml, steady
from elastic.profiler.launch.messages import (
    Describe,
    Request,
    Start,
    TimePoint,
    TimeRestart,
    Training,
    TryBatch,
)
from elastic.profiler.worker import checkpoint
from elastic.profiler.worker.collective import Collective, Round
from elastic.profiler.worker.trainer import Trainer
from elastic.profiler.workloads.own import OwnCode
from elastic.profiles.measurements import Point, Restart

_WARM_UP_S = 0.5
_SYNCED_SHARE = 0.6


class TrainingTimer:
    def __init__(self, start: Start, training: Training, heartbeat: Callable[[str], None]) -> None:
        self._heartbeat = heartbeat
        self._rank, self._layout, self._ranks = start.rank, start.layout, start.layout.gpus
        self._training, self._workload = training, training.workload
        self._hardware = start.spec.hardware
        torch.set_num_threads(self._workload.threads)
        torch.manual_seed(start.rank)
        self._all = Collective(start, heartbeat)
        self.device = self._all.device
        heartbeat("building the model")
        recipe = training.blueprint.recipe(self._workload, self.device.torch)
        self._trainer = Trainer(recipe, self._workload, self.device.torch)
        self._has_trained = False
        # What the first trial and the first timed point each took beyond a steady step.
        self._cold_s: dict[str, float] = {}

    def serve(self, request: Request) -> Any:
        self.device.release_memory()
        match request:
            case TimePoint(local_batch, allowance_s):
                return self._time_point(local_batch, allowance_s)
            case TryBatch(local_batch):
                return self._try_batch(local_batch)
            case Describe():
                return self._trainer.facts()
            case TimeRestart(start_s):
                return self._time_restart(start_s)
        return self._all.serve(request)

    def can_recover(self) -> bool:
        """From running out of memory. With several ranks, the others are stuck in a collective."""
        return self._ranks == 1 and self._workload.strategy == "ddp"

    def recover(self) -> None:
        self.device.release_memory()
        self._trainer.recover()

    def _try_batch(self, local_batch: int) -> None:
        self.device.tune_kernels(False)
        self._trainer.begin_point(compiled=False)
        source = self._trainer.recipe.batches
        if random_batches := getattr(self._training.blueprint, "random_batches", None):
            source = partial(random_batches, self._workload, self.device.torch)
        # Only the second step holds the optimizer's state and the activations at once.
        (first_s, _), (second_s, _) = self._train(self._trainer.batches(local_batch, source), 2)
        if not self._cold_s:
            self._cold_s["trial"] = max(0.0, first_s - second_s)

    def _time_restart(self, start_s: float) -> Restart:
        # Under DDP one rank has it all. Under FSDP each has its own shard.
        has_part = self._workload.strategy == "fsdp" or not self._rank
        own = 0.0, 0.0, 0
        if has_part:
            tensors, folder = self._trainer.checkpoint(), self._training.checkpoint_dir
            own = checkpoint.round_trip(tensors, folder, self._heartbeat)
        saves_s, loads_s, sizes_bytes = zip(*self._all.gather(own), strict=True)
        return Restart(
            **self._layout._asdict(),
            checkpoint_s=max(saves_s),
            start_s=start_s,
            load_s=max(loads_s),
            first_step_s=sum(self._cold_s.values()),
            checkpoint_bytes=sum(sizes_bytes),
        )

    def _time_point(self, local_batch: int, allowance_s: float) -> Point:
        self.device.tune_kernels(True)
        self._trainer.begin_point(compiled=self._workload.compile)
        batches = self._trainer.batches(local_batch, self._trainer.recipe.batches)
        synced, unsynced = (partial(self._train, batches, sync=sync) for sync in (True, False))
        share = _SYNCED_SHARE if self._ranks > 1 else 1.0

        first_s = self._warm_up(synced)
        self.device.reset_peak_memory()  # kernel tuning peaks far above steady use
        with nvml.watch(self.device.uuid) as telemetry:
            steps_s, waits_s = self._all.repeat(
                "timing", synced, self.device.least_timing_s, share * allowance_s
            )
        checksums, peaks, powers, utilisations = zip(
            *self._all.gather(
                (
                    self._trainer.checksum(),
                    self.device.peak_memory_bytes(),
                    telemetry.power_w,
                    telemetry.utilisation,
                )
            ),
            strict=True,
        )
        step_s, data_s = statistics.median(steps_s), statistics.median(waits_s)
        self._cold_s.setdefault("point", max(0.0, first_s - step_s))

        # Overlap defeats a timer around the all-reduce, so compare with steps that skip it.
        sync_s, alone_s = 0.0, list[float]()
        if self._ranks > 1:
            if self._workload.compile:
                unsynced(1)  # this path may compile apart
            alone_s, alone_waits_s = self._all.repeat(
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
            if isinstance(self._training.blueprint, OwnCode):
                raise ValueError(
                    "the ranks' weights differ, so their gradients were not averaged. "
                    "The loss must call the model itself, and not model.module"
                )
            warnings.append("the ranks' weights differ, so this was not valid training.")
        if (sizes := self._trainer.sizes_seen) and local_batch not in sizes:
            warnings.append(
                "no tensor of the batch has the local batch as a dimension. "
                "Check that the recipe's batches uses the size that it is given."
            )
        rate, tokens = self._ranks * local_batch / step_s, self._trainer.recipe.tokens_per_sample
        return Point(
            **self._layout._asdict(),
            local_batch=local_batch,
            step_time=step_s,
            compute_time=max(0.0, step_s - data_s - sync_s),
            sync_time=sync_s,
            data_time=data_s,
            step_time_iqr=steady.iqr(steps_s),
            samples_per_s=rate,
            tokens_per_s=tokens and tokens * rate,
            device=self._hardware.device,
            steady=steady.is_steady(steps_s),
            weights_agree=None if None in checksums else len(set(checksums)) == 1,
            peak_memory_bytes=None if None in peaks else max(peaks),
            power_w=power_w,
            step_energy_j=None if power_w is None else power_w * step_s,
            utilisation=None if None in utilisations else statistics.fmean(utilisations),
            warnings=tuple(warnings),
            step_times=tuple(steps_s),
            data_times=tuple(waits_s),
            no_sync_step_times=tuple(alone_s),
        )

    def _train(
        self, batches: Iterator[Any], count: int, *, sync: bool = True
    ) -> list[tuple[float, float]]:
        mark, between_s = self.device.mark, self.device.between_s
        edges, loaded = [mark()], []
        for _ in range(count):
            batch = next(batches)
            loaded.append(mark())
            self._trainer.step(batch, sync=sync)
            edges.append(mark())
        return [
            (between_s(start, end), between_s(start, ready))
            for (start, end), ready in zip(pairwise(edges), loaded, strict=True)
        ]

    def _warm_up(self, run: Round) -> float:
        """Gives the first step's time."""
        # DDP regroups its buckets in its second step.
        steps = 1 if self._has_trained else 2
        steps += steady.PREFETCH_BATCHES * self._workload.loader_workers
        self._heartbeat("warming up")
        first_s = self._all.slowest(run, 1)[0][0]
        # On a GPU it chooses kernels, and those seconds are not time for the clocks to rise.
        spent_s, steps = (0.0, steps) if self._hardware.device == "cuda" else (first_s, steps - 1)
        while steps > 0 or spent_s < _WARM_UP_S:
            self._heartbeat("warming up")
            spent_s += self._all.slowest(run, 1)[0][0]
            steps -= 1
        self._has_trained = True
        return first_s
