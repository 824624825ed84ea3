"""The protocol by which one point is timed, for recipes and scripts alike.

1. Two steps run, in which kernels are chosen or compiled and DDP regroups its buckets.
2. What the data loaders have prefetched is thrown away.
3. One step is surveyed, for its FLOPs and its collectives.
4. Training warms up for half a second. An emulated rank then traces its collectives.
5. Rounds of steps are timed until their mean is steady, or make a cycle of sorted lengths.
6. On several replicas, more rounds are timed with no communication.
7. If the optimizer takes a notable share, more are timed that only accumulate gradients.

A script owns its training loop, so the protocol cannot call it. The protocol is therefore a
generator, which yields whenever it needs one more step. A script's optimizer resumes it from a
hook, and a recipe's worker resumes it from `drive`.
"""

import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict

import numpy as np
import torch

from elastic.profiler import nvml
from elastic.profiler.grid import RankLayout
from elastic.profiler.launch.messages import TimePoint, TryBatch
from elastic.profiler.machine import RankDevice
from elastic.profiler.timing.emulation import CollectiveTrace, FakeWorld
from elastic.profiler.timing.layout import Layout
from elastic.profiler.timing.readings import Readings
from elastic.profiler.timing.rounds import RankGroup, RoundTimer, Steps
from elastic.profiler.timing.steps import StepRecord, Work, are_even, update_s
from elastic.profiler.timing.survey import SeenCollective, StepSurvey
from elastic.profiles.measurements import Point

_WARM_UP_S = 0.5
_LEAST_TIMING_S = 2.0  # NVML's power reading can be a one-second average
_LEAST_LOADER_CYCLES = 3
# These are shares of a point's allowance.
_SYNCED_SHARE, _ACCUMULATING_SHARE = 0.6, 0.5
_NOTABLE_OPTIMIZER_SHARE = 0.1
_MOST_TRACES, _TRACING_S = 5, 1.0
_EAGER_MEMORY_FACTOR = 3  # the most that a model may need without its compiler, over that with it


class PointTimer(RoundTimer, ABC):
    """Measures one point on one rank. A subclass connects it to one kind of training loop."""

    layout = Layout()
    """Which ranks share a batch."""
    can_skip_sync = True
    """Whether `_stop_syncing` works for this model."""
    can_accumulate = True
    """Whether `_stop_updating` does."""
    is_compiled = False
    needs_survey = True
    gradient_bytes = 0
    """The size of this rank's gradients."""

    def __init__(
        self,
        device: RankDevice,
        group: RankGroup,
        heartbeat: Callable[[str], None],
        ranks: RankLayout,
        fake_world: FakeWorld | None = None,
    ) -> None:
        super().__init__(device, group, heartbeat)
        self.ranks, self._fake_world = ranks, fake_world
        self.readings = Readings()
        self.seen: Sequence[SeenCollective] = ()
        """The collectives of the step that was surveyed."""
        self.surveyed_passes = 1
        self._surveyed_flops, self._surveyed_work = 0.0, Work(0, 0, 0)

    @abstractmethod
    def _drain_loaders(self) -> Steps[float]:
        """Throw away prefetched batches, which would hide that the loaders cannot keep up.

        Returns how long the loaders then took to deliver, which must be the same on every rank.
        """

    @abstractmethod
    def _stop_syncing(self) -> None:
        """Make the steps that follow skip all communication between the replicas."""

    @abstractmethod
    def _stop_updating(self) -> None:
        """Make the steps that follow add to the gradients, and leave the weights alone."""

    @abstractmethod
    def _checksum(self) -> int | None:
        """A checksum of this rank's weights, or None if the ranks hold different parts."""

    def _is_in_forward(self) -> bool:
        """Whether a forward pass is known to be under way."""
        return False

    def _after_survey(self) -> None:
        """Settle the layout, and raise if the training is not worth timing. By default, nothing."""

    def measure(self, request: TimePoint | TryBatch) -> Steps[None]:
        """Run the whole protocol. Start it once the first step has been taken."""
        yield from self.time_round("warming up", 1)
        if isinstance(request, TryBatch):
            return  # the second step has held the optimizer's state and the activations at once
        wait_s = yield from self._drain_loaders()
        if self.needs_survey and not self.is_compiled:
            yield from self._survey()
        self._after_survey()
        cycle_s = yield from self._warm_up(wait_s)
        if self._fake_world:
            yield from self._trace(self._fake_world)
        has_peers = self.ranks.gpus > self.layout.replica_gpus and not self._fake_world
        times_no_sync = has_peers and self.can_skip_sync
        synced_s = request.allowance_s * (_SYNCED_SHARE if times_no_sync else 1.0)
        yield from self._time_synced(synced_s, cycle_s)
        if times_no_sync:
            yield from self._time_no_sync((1 - _SYNCED_SHARE) * request.allowance_s)
        peak_bytes = self.readings.peak_memory_bytes or 0
        if self.needs_survey and self.is_compiled and self._fits(_EAGER_MEMORY_FACTOR * peak_bytes):
            with torch.compiler.set_stance("force_eager"):
                yield from self._survey()
        if self._should_time_accumulation() and self._fits(peak_bytes + self.gradient_bytes):
            yield from self._time_accumulation(_ACCUMULATING_SHARE * request.allowance_s)

    def _survey(self) -> Steps[None]:
        with StepSurvey(self._is_in_forward).watching() as survey:
            (step,) = (yield from self.time_round("counting FLOPs", 1)).steps
        self._history.pop()  # it was slowed
        self.seen, self.surveyed_passes = survey.collectives, max(1, step.passes)
        work = Work.of(step.batches)
        flops, works = zip(*self._group.gather((survey.flops, work)), strict=True)
        # A pipeline's stages differ in their FLOPs, and only its first is sure to see the samples.
        self._surveyed_flops = statistics.fmean(flops)
        self._surveyed_work = self._mean_work(works)

    def _warm_up(self, wait_s: float) -> Steps[float]:
        """Returns the time between the loaders' bursts, or 0 if they keep up with the steps."""
        spent_s, busy_s = 0.0, list[float]()
        while spent_s < _WARM_UP_S:  # for the device's clocks to rise
            # Rounds grow slowly, since any step may yet stall on the loaders.
            timings = yield from self.time_round("warming up", 1 + len(busy_s) // 4)
            spent_s += sum(timings.times_s)
            busy_s += timings.busy_s
        return wait_s if wait_s > statistics.median(busy_s) else 0.0

    def _trace(self, world: FakeWorld) -> Steps[None]:
        """Trace the collectives of a few steps, and keep those of the median one."""
        traces: list[tuple[float, StepRecord, CollectiveTrace]] = []
        spent_s = 0.0
        while len(traces) < _MOST_TRACES and spent_s < _TRACING_S:
            with world.traced(self.device) as trace:
                timings = yield from self.time_round("tracing collectives", 1)
            traces.append((timings.busy_s[0], timings.steps[0], trace))
            spent_s += timings.times_s[0]
        _, step, trace = sorted(traces, key=lambda one: one[0])[(len(traces) - 1) // 2]
        self.readings.collectives = trace.last_pass(step, self._is_within_replica)
        self.readings.fill_s = trace.fill_s()

    def _is_within_replica(self, ranks: tuple[int, ...]) -> bool:
        """Whether a group's ranks share a batch. Those of tensor parallelism are neighbours."""
        is_one_replica = self.ranks.gpus == self.layout.replica_gpus
        return is_one_replica or ranks == tuple(range(self.layout.tp))

    def _time_synced(self, allowance_s: float, cycle_s: float) -> Steps[None]:
        self.device.reset_peak_memory()  # kernel tuning peaks far above steady use
        least_s = max(_LEAST_TIMING_S, _LEAST_LOADER_CYCLES * cycle_s)
        most_s = max(allowance_s, (_LEAST_LOADER_CYCLES + 1) * cycle_s)
        with nvml.watch(self.device.uuid()) as telemetry:
            timings = yield from self.time_until_steady(
                "timing", least_s, most_s, has_stalls=cycle_s > 0
            )
        counted = [timings.steps[index] for index in timings.mean().counted]
        work = Work.of(batch for step in counted for batch in step.batches)
        own = self._checksum(), self.device.peak_memory_bytes(), asdict(telemetry), work
        checksums, peaks_bytes, telemetries, works = zip(*self._group.gather(own), strict=True)
        readings = self.readings
        if None not in checksums and not self._fake_world:
            readings.weights_agree = len(set(checksums)) == 1
        readings.peak_memory_bytes = None if None in peaks_bytes else max(peaks_bytes)
        readings.telemetry = nvml.Telemetry.combined([nvml.Telemetry(**one) for one in telemetries])
        readings.timed, readings.work = timings, self._mean_work(works)

    def _mean_work(self, works: Sequence[Sequence[float]]) -> Work:
        """The work of the mean replica, from that of each rank."""
        counted = [work for work in works if work[0]]
        if self.layout.replica_gpus > 1 or not counted:
            return Work(*works[0])
        return Work(*np.mean(counted, axis=0).tolist())

    def _time_no_sync(self, allowance_s: float) -> Steps[None]:
        """Overlap defeats a timer around the all-reduce, so compare with steps that skip it."""
        activity = "timing without communication"
        self._stop_syncing()
        if self.is_compiled:
            yield from self.time_round(activity, 1)  # this path may be compiled separately
        timings = yield from self.time_until_steady(activity, _LEAST_TIMING_S / 2, allowance_s)
        self.readings.no_sync = timings

    def _should_time_accumulation(self) -> bool:
        """Whether passes that only accumulate would show more than the steps so far have."""
        timings = self.readings.timed
        assert timings
        share = update_s(timings.steps, self.device) / statistics.median(timings.busy_s)
        is_single = all(len(step.pass_ends) == 1 for step in timings.steps)
        is_even = are_even([batch for step in timings.steps for batch in step.batches])
        is_possible = self.can_accumulate and is_single and is_even
        shares, verdicts = zip(*self._group.gather((share, is_possible)), strict=True)
        return all(verdicts) and bool(max(shares) > _NOTABLE_OPTIMIZER_SHARE)

    def _time_accumulation(self, allowance_s: float) -> Steps[None]:
        """A later pass adds to the gradients, so it is not just a step less its optimizer."""
        activity = "timing passes that only accumulate"
        self._stop_updating()
        yield from self.time_round(activity, 1)
        timings = yield from self.time_until_steady(activity, _LEAST_TIMING_S, allowance_s)
        self.readings.accumulating = timings

    def _fits(self, size_bytes: float) -> bool:
        """Whether every rank surely has room for so much. Running out now would lose the point."""
        return not self._group.max(float(not self.device.has_room_for(size_bytes)))

    def flops_per_sample(self, local_batch: int, tokens_per_sample: float | None) -> float | None:
        """The model FLOPs of the mean sample, without padding. None if none could be counted."""
        flops, work = self._surveyed_flops * self.layout.replica_gpus, self._surveyed_work
        if work.positions and tokens_per_sample:
            return flops / work.positions * tokens_per_sample or None
        return flops / (work.samples or local_batch * self.surveyed_passes) or None

    def all_work(self) -> Work:
        """This rank's work in every step so far, or in whole cycles if lengths are sorted."""
        timed = self.readings.timed
        steps = timed.steps if timed and timed.is_whole_cycles else self._history
        return Work.of(batch for step in steps for batch in step.batches)

    def cut_short(self) -> None:
        """Make do with this rank's steps so far, less a third for warming up. No rank is asked."""
        steps = self._history[max(1, len(self._history) // 3) :]
        timings = self._timings_of(steps, over_ranks=False)
        counted = [steps[index] for index in timings.mean().counted]
        self.readings.timed = timings
        self.readings.work = Work.of(batch for step in counted for batch in step.batches)
        self.readings.peak_memory_bytes = self.device.peak_memory_bytes()

    def point(self, local_batch: int, warnings: Sequence[str]) -> Point:
        """The point that was measured."""
        return self.readings.point(self.device, self.ranks, self.layout, local_batch, warnings)
