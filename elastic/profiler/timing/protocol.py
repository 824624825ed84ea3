"""The protocol by which one point is timed, for recipes and scripts alike.

1. Two steps run, in which kernels are chosen or compiled and DDP regroups its buckets.
2. What the data loaders have prefetched is thrown away.
3. Training warms up for half a second.
4. Rounds of steps are timed until their mean is steady.
5. On several ranks, more rounds are timed with no communication.

A script owns its training loop, so the protocol cannot call it. The protocol is therefore a
generator, which yields whenever it needs one more step. A script's optimizer resumes it from a
hook, and a recipe's worker resumes it from `drive`.
"""

import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from elastic.profiler import nvml
from elastic.profiler.grid import RankLayout
from elastic.profiler.launch.messages import TimePoint, TryBatch
from elastic.profiler.machine import Mark, RankDevice
from elastic.profiler.timing import steady
from elastic.profiles.measurements import Point

T = TypeVar("T")
Steps: TypeAlias = Generator[None, None, T]
"""A generator that yields each time it needs one more step to be taken."""

_WARM_UP_S = 0.5
_LEAST_TIMING_S = 2.0  # NVML's power reading can be a one-second average
_LEAST_LOADER_CYCLES = 3
_SYNCED_SHARE = 0.6  # of a point's allowance. The rest is for steps with no communication


def drive(steps: Steps[T], take_step: Callable[[], object]) -> T:
    """Call `take_step` each time that the generator yields, and return what it returns."""
    while True:
        try:
            next(steps)
        except StopIteration as finished:
            result: T = finished.value
            return result
        take_step()


class RankGroup(Protocol):
    """How the ranks share their figures, which are values that JSON can hold."""

    def barrier(self) -> None:
        """Line the ranks up before a round, or a late one would look like slow communication."""

    def max(self, values: Any) -> Any:
        """The largest over the ranks of a number, or of each number in nested lists."""

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in order of rank."""


@dataclass
class StepRecord:
    """What one rank did from one optimizer step to the next. The training loop fills it in."""

    start: Mark
    end: Mark = None
    data_waits: list[tuple[Mark, Mark]] = field(default_factory=list)
    batches: int = 0
    passes: int = 0
    synced_passes: int = 0
    """The passes whose gradients were exchanged between the ranks."""


class Timings(NamedTuple):
    """The times of a series of steps over all ranks, with one figure in each list for each step."""

    times_s: list[float]
    """From when the last rank ended the step before, to when the last rank ended this one."""
    waits_s: list[float]
    """The longest that a rank waited for data."""
    busy_s: list[float]
    """The longest that a rank took beyond its own wait for data."""


class RoundTimer:
    """Times rounds of steps on all ranks together. The ranks talk only between two rounds."""

    def __init__(
        self, device: RankDevice, group: RankGroup, heartbeat: Callable[[str], None]
    ) -> None:
        self.device, self._group, self._heartbeat = device, group, heartbeat
        self.step = StepRecord(start=None)
        """The step that is under way."""
        self._history: list[StepRecord] = []

    def time_round(self, activity: str, count: int) -> Steps[Timings]:
        """Time `count` steps. Every rank gets the same figures."""
        self._heartbeat(activity)
        self._group.barrier()
        mark = self.device.mark()
        for _ in range(count):
            self.step = StepRecord(start=mark)
            yield
            self.step.end = mark = self.device.mark()
            self._history.append(self.step)
        return self._timings_of(self._history[-count:], over_ranks=True)

    def time_until_steady(
        self, activity: str, least_s: float, most_s: float, *, has_stalls: bool = False
    ) -> Steps[Timings]:
        """Time rounds of steps until `steady.next_round` is content."""
        timings = Timings([], [], [])
        while count := steady.next_round(timings.times_s, least_s, most_s, has_stalls=has_stalls):
            latest = yield from self.time_round(f"{activity}, {len(timings.times_s)} done", count)
            for series, more in zip(timings, latest, strict=True):
                series.extend(more)
        return timings

    def _timings_of(self, steps: Sequence[StepRecord], *, over_ranks: bool) -> Timings:
        seconds = self.device.seconds_between
        times_s = np.array([seconds(step.start, step.end) for step in steps])
        waits_s = np.array([sum(seconds(*wait) for wait in step.data_waits) for step in steps])
        # Ends, and not durations: one rank's pause may show in another rank's next step.
        figures = np.array([times_s.cumsum(), waits_s, times_s - waits_s]).tolist()
        ends_s, longest_waits_s, busy_s = self._group.max(figures) if over_ranks else figures
        return Timings(np.diff(ends_s, prepend=0).tolist(), longest_waits_s, busy_s)


class PointTimer(RoundTimer, ABC):
    """Measures one point on one rank. A subclass connects it to one kind of training loop."""

    layout: RankLayout
    can_skip_sync = True
    """Whether `_stop_syncing` works for this model."""
    is_compiled = False

    timings: Timings | None = None
    """The timed steps, once they have all run."""
    weights_agree: bool | None = None
    """Whether the ranks' weights were equal after the timed steps. None if they are sharded."""
    _peak_memory_bytes: int | None = None
    _telemetry = nvml.Telemetry()
    _no_sync_s: Sequence[float] = ()
    _steps_before_no_sync: int | None = None

    @abstractmethod
    def _drain_loaders(self) -> Steps[float]:
        """Throw away prefetched batches, which would hide that the loaders cannot keep up.

        Returns how long the loaders then took to deliver, which must be the same on every rank.
        """

    @abstractmethod
    def _stop_syncing(self) -> None:
        """Make the steps that follow skip all communication between the ranks."""

    @abstractmethod
    def _checksum(self) -> int | None:
        """A checksum of this rank's weights, or None if they are sharded."""

    def _after_second_step(self) -> None:
        """Raise if the training is not worth timing. By default nothing is checked."""

    def measure(self, request: TimePoint | TryBatch) -> Steps[None]:
        """Run the whole protocol. Start it once the first step has been taken."""
        yield from self.time_round("warming up", 1)
        self._after_second_step()
        if isinstance(request, TryBatch):
            return  # the second step has held the optimizer's state and the activations at once
        cycle_s = yield from self._warm_up()
        times_no_sync = self.layout.gpus > 1 and self.can_skip_sync
        synced_s = request.allowance_s * (_SYNCED_SHARE if times_no_sync else 1.0)
        yield from self._time_synced(synced_s, cycle_s)
        if times_no_sync:
            yield from self._time_no_sync((1 - _SYNCED_SHARE) * request.allowance_s)

    def _warm_up(self) -> Steps[float]:
        """Returns the time between the loaders' bursts, or 0 if they keep up with the steps."""
        wait_s = yield from self._drain_loaders()
        spent_s, busy_s = 0.0, list[float]()
        while spent_s < _WARM_UP_S:  # for the device's clocks to rise
            # Rounds grow slowly, since any step may yet stall on the loaders.
            timings = yield from self.time_round("warming up", 1 + len(busy_s) // 4)
            spent_s += sum(timings.times_s)
            busy_s += timings.busy_s
        return wait_s if wait_s > statistics.median(busy_s) else 0.0

    def _time_synced(self, allowance_s: float, cycle_s: float) -> Steps[None]:
        self.device.reset_peak_memory()  # kernel tuning peaks far above steady use
        least_s = max(_LEAST_TIMING_S, _LEAST_LOADER_CYCLES * cycle_s)
        most_s = max(allowance_s, (_LEAST_LOADER_CYCLES + 1) * cycle_s)
        with nvml.watch(self.device.uuid()) as telemetry:
            timings = yield from self.time_until_steady(
                "timing", least_s, most_s, has_stalls=cycle_s > 0
            )
        own = self._checksum(), self.device.peak_memory_bytes(), asdict(telemetry)
        checksums, peaks_bytes, readings = zip(*self._group.gather(own), strict=True)
        self.weights_agree = None if None in checksums else len(set(checksums)) == 1
        self._peak_memory_bytes = None if None in peaks_bytes else max(peaks_bytes)
        self._telemetry = nvml.Telemetry.combined([nvml.Telemetry(**one) for one in readings])
        self.timings, self._steps_before_no_sync = timings, len(self._history)

    def _time_no_sync(self, allowance_s: float) -> Steps[None]:
        """Overlap defeats a timer around the all-reduce, so compare with steps that skip it."""
        activity = "timing without communication"
        self._stop_syncing()
        if self.is_compiled:
            yield from self.time_round(activity, 1)  # this path may be compiled separately
        timings = yield from self.time_until_steady(activity, _LEAST_TIMING_S / 2, allowance_s)
        self._no_sync_s = timings.busy_s

    def usual_counts(self) -> tuple[int, int, int]:
        """The batches, passes and synced passes of the median step."""
        steps = self._history[: self._steps_before_no_sync]
        counts = [(step.batches, step.passes, step.synced_passes) for step in steps]
        batches, passes, synced = (round(float(median)) for median in np.median(counts, axis=0))
        # Several loaders may feed one pass, and one batch may have several passes, as in a GAN.
        passes = max(1, min(passes, batches or passes))
        return batches, passes, min(passes, max(1, synced))

    def point(
        self, local_batch: int, tokens_per_sample: float | None, warnings: Sequence[str]
    ) -> Point:
        """The point that was measured. Its step time is that of one pass that communicates.

        If `measure` was cut short the other ranks cannot be asked, so this rank's steps so far
        are used, less a third of them for warming up.
        """
        timings, telemetry = self.timings, self._telemetry
        if timings is None:
            steps = self._history[max(2, len(self._history) // 3) :]
            timings = self._timings_of(steps, over_ranks=False)
            self._peak_memory_bytes = self.device.peak_memory_bytes()
        batches, passes, synced_passes = self.usual_counts()
        waits_s = timings.waits_s if batches else []  # with no DataLoader, they are unknown

        mean = steady.sustained(timings.times_s)
        busy_s = np.subtract(timings.times_s, waits_s or 0).clip(0)
        mean_busy_s, median_busy_s = float(busy_s[mean.counted].mean()), float(np.median(busy_s))
        step_sync_s = 0.0
        if self._no_sync_s and median_busy_s > (compute_s := statistics.median(self._no_sync_s)):
            step_sync_s = mean_busy_s * (1 - compute_s / median_busy_s)
        sync_s = step_sync_s / synced_passes
        knows_sync = self.layout.gpus == 1 or bool(self._no_sync_s)
        pass_s = mean.step_s / passes + (sync_s - step_sync_s / passes)
        samples_per_s = self.layout.gpus * local_batch / pass_s

        warnings = [*steady.warnings_for(mean, busy_s), *warnings]
        if telemetry.is_shared:
            warnings.append("another process was on the GPU. If it was working, this is too slow.")
        return Point(
            **self.layout._asdict(),
            local_batch=local_batch,
            step_time=pass_s,
            compute_time=(mean_busy_s - step_sync_s) / passes if knows_sync and waits_s else None,
            sync_time=sync_s if knows_sync else None,
            data_time=max(0.0, mean.step_s - mean_busy_s) / passes if waits_s else None,
            step_time_iqr=steady.iqr(timings.times_s) / passes,
            samples_per_s=samples_per_s,
            tokens_per_s=tokens_per_sample and tokens_per_sample * samples_per_s,
            device="cuda" if self.device.is_cuda else "cpu",
            precision_flags=self.device.precision_flags(),
            steady=mean.is_steady,
            weights_agree=self.weights_agree,
            peak_memory_bytes=self._peak_memory_bytes,
            power_w=telemetry.power_w,
            step_energy_j=telemetry.power_w and telemetry.power_w * pass_s,
            utilisation=telemetry.utilisation,
            warnings=tuple(warnings),
            passes=passes,
            step_times=tuple(timings.times_s),
            data_times=tuple(waits_s),
            no_sync_step_times=tuple(self._no_sync_s),
        )
