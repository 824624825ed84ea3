"""The measurements of training that one rank makes, in step with the others."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from elastic.profiler import machine, nvml
from elastic.profiler.launch.messages import (
    Describe,
    Request,
    Start,
    TimePoint,
    TimeRestart,
    TrainingSpec,
    TryBatch,
)
from elastic.profiler.worker import checkpoint
from elastic.profiler.worker.collective import Collective, Round
from elastic.profiler.worker.feed import Feed
from elastic.profiler.worker.points import RankState, TimedSteps, point_of
from elastic.profiler.worker.trainer import Trainer
from elastic.profiler.workloads.own import OwnCode
from elastic.profiler.workloads.script import Script
from elastic.profiles.measurements import Point, Restart

WARM_UP_S = 0.5
SYNCED_SHARE = 0.6
LOADER_CYCLES = 3
_DRAIN_S, _MOST_DRAINED = 0.2, 250


class TrainingTimer:
    def __init__(
        self, start: Start, training: TrainingSpec, heartbeat: Callable[[str], None]
    ) -> None:
        self._heartbeat = heartbeat
        self._rank, self._layout, self._ranks = start.rank, start.layout, start.layout.gpus
        self._training, self._workload = training, training.workload
        self._hardware = start.spec.hardware
        torch.set_num_threads(self._workload.threads)
        torch.manual_seed(start.rank)
        self._all = Collective(start, heartbeat)
        self.device = self._all.device
        self._flags_asked = machine.precision_flags(self.device.torch)
        heartbeat("building the model")
        assert not isinstance(training.blueprint, Script)
        recipe = training.blueprint.recipe(self._workload, self.device.torch)
        self._trainer = Trainer(recipe, self._workload, self.device.torch)
        self._cold_s: float | None = None
        """What this process's first step took beyond a steady one."""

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

    def can_recover(self, request: Request) -> bool:
        """From running out of memory. With several ranks, the others are stuck in a collective.

        Only trials go on: no timed point may inherit what the failure left behind.
        """
        is_alone = self._ranks == 1 and self._workload.strategy == "ddp"
        return is_alone and isinstance(request, TryBatch)

    def recover(self) -> None:
        self.device.release_memory()
        self._trainer.recover()

    def _feed(self, source: Callable[[int], Iterable[Any]], local_batch: int) -> Feed:
        channels_last = self._workload.channels_last
        return Feed(source, local_batch, self.device.torch, channels_last=channels_last)

    def _try_batch(self, local_batch: int) -> None:
        self.device.stop_tuning_kernels()
        self._trainer.begin_point(compiled=False)
        source = self._trainer.recipe.batches
        if random_batches := getattr(self._training.blueprint, "random_batches", None):
            source = partial(random_batches, self._workload, self.device.torch)
        # Only the second step holds the optimizer's state and the activations at once.
        self._train(self._feed(source, local_batch), 2)

    def _time_restart(self, start_s: float) -> Restart:
        # Under DDP one rank has it all. Under FSDP each has its own shard.
        has_part = self._workload.strategy == "fsdp" or not self._rank
        own = 0.0, 0.0, 0
        if has_part:
            tensors, folder = self._trainer.checkpoint(), self._training.checkpoint_dir
            own = checkpoint.round_trip(tensors, folder, self._heartbeat)
        saves_s, loads_s, sizes_bytes = zip(*self._all.gather(own), strict=True)
        assert self._cold_s is not None
        return Restart(
            **self._layout._asdict(),
            checkpoint_s=max(saves_s),
            start_s=start_s,
            load_s=max(loads_s),
            first_step_s=self._cold_s,
            checkpoint_bytes=sum(sizes_bytes),
        )

    def _time_point(self, local_batch: int, allowance_s: float) -> Point:
        self._trainer.begin_point(compiled=self._workload.compile)
        feed = self._feed(self._trainer.recipe.batches, local_batch)
        share = SYNCED_SHARE if self._ranks > 1 else 1.0

        first_s, cycle_s = self._warm_up(feed)
        self.device.reset_peak_memory()  # kernel tuning peaks far above steady use
        with nvml.watch(self.device.uuid) as telemetry:
            steps_s, waits_s, _ = self._all.repeat(
                "timing",
                partial(self._train, feed),
                max(self.device.least_timing_s, LOADER_CYCLES * cycle_s),
                max(share * allowance_s, (LOADER_CYCLES + 1) * cycle_s),
                has_stalls=cycle_s > 0,
            )
        ranks = self._all.gather(
            RankState(self._trainer.checksum(), self.device.peak_memory_bytes(), telemetry)
        )
        alone_s = []
        if self._ranks > 1:
            # Overlap defeats a timer around the all-reduce, so compare with steps that skip it.
            alone_s = self._time_alone(partial(self._train, feed, sync=False), allowance_s)
        flags = machine.precision_flags(self.device.torch)
        warnings = self._faults((rank.checksum for rank in ranks), feed, local_batch)
        asked, cuda = self._workload.precision, self._hardware.device == "cuda"
        if cuda and asked in ("fp32", "tf32") and flags != self._flags_asked:
            warnings.append(f"the recipe overruled --precision {asked}: {flags.in_words('cuda')}.")
        point = point_of(
            self._layout,
            local_batch,
            TimedSteps(steps_s, waits_s, alone_s),
            ranks,
            device=self._hardware.device,
            flags=flags,
            tokens_per_sample=self._trainer.recipe.tokens_per_sample,
            warnings=warnings,
        )
        if self._cold_s is None:
            self._cold_s = max(0.0, first_s - point.step_time)
        return point

    def _time_alone(self, unsynced: Round, allowance_s: float) -> list[float]:
        if self._workload.compile:
            unsynced(1)  # this path may compile apart
        least_s, most_s = self.device.least_timing_s / 2, (1 - SYNCED_SHARE) * allowance_s
        return self._all.repeat("timing without communication", unsynced, least_s, most_s).busy_s

    def _faults(self, checksums: Iterable[int | None], feed: Feed, local_batch: int) -> list[str]:
        said = []
        if len(set(checksums)) > 1:
            if isinstance(self._training.blueprint, OwnCode):
                raise ValueError(
                    "the ranks' weights differ, so their gradients were not averaged. "
                    "The loss must call the model itself, and not model.module"
                )
            said.append("the ranks' weights differ, so this was not valid training.")
        if feed.sizes_seen and local_batch not in feed.sizes_seen:
            said.append(
                "no tensor of the batch has the local batch as a dimension. "
                "Check that the recipe's batches uses the size that it is given."
            )
        return said

    def _train(self, feed: Feed, count: int, *, sync: bool = True) -> list[tuple[float, float]]:
        mark, between_s = self.device.mark, self.device.between_s
        edges, loaded = [mark()], []
        for _ in range(count):
            batch = feed.take()
            loaded.append(mark())
            self._trainer.step(batch, sync=sync)
            edges.append(mark())
        return [
            (between_s(start, end), between_s(start, ready))
            for (start, end), ready in zip(pairwise(edges), loaded, strict=True)
        ]

    def _warm_up(self, feed: Feed) -> tuple[float, float]:
        """Gives the first step's time, and the time between the loaders' bursts if they stall."""

        def step() -> tuple[float, float]:
            self._heartbeat("warming up")
            (time_s,), _, (busy_s,) = self._all.slowest(partial(self._train, feed), 1)
            return time_s, busy_s

        first_s, busy_s = step()
        # On a GPU the first step chooses kernels. DDP regroups its buckets in its second ever.
        if self._hardware.device == "cuda" or self._cold_s is None:
            _, busy_s = step()
        # The first drain ends as a burst arrives, so the second waits out a whole cycle.
        wait_s = max(self._drain(feed), self._drain(feed))
        cycle_s = wait_s * (wait_s > busy_s)
        spent_s = 0.0 if cycle_s or self._hardware.device == "cuda" else busy_s
        while spent_s < WARM_UP_S:  # for the clocks to rise
            spent_s += step()[0]
        return first_s, cycle_s

    def _drain(self, feed: Feed) -> float:
        """Throw away what loaders have prefetched, which would hide that they cannot keep up.

        Gives the longest wait. The ranks go in step, so that their stalls stay as far apart.
        """
        self._heartbeat("emptying the loaders' queues")
        waits_s: list[float] = []
        while sum(waits_s) < _DRAIN_S and len(waits_s) < _MOST_DRAINED:
            waits_s.append(self._all.most(feed.skip()))
        return max(waits_s)
