"""Timing rounds of steps on all ranks together, from a generator that yields for each step."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from elastic.profiler.machine import RankDevice
from elastic.profiler.timing import length_grouping, steady
from elastic.profiler.timing.steps import StepRecord, Work

T = TypeVar("T")
Steps: TypeAlias = Generator[None, None, T]
"""A generator that yields each time it needs one more step to be taken."""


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
class Timings:
    """The times of a series of steps over all ranks, with one entry in each list for each step."""

    times_s: list[float] = field(default_factory=list)
    """From when the last rank ended the step before, to when the last rank ended this one."""
    waits_s: list[float] = field(default_factory=list)
    """The longest that a rank waited for data."""
    busy_s: list[float] = field(default_factory=list)
    """The longest that a rank took beyond its own wait for data."""
    samples: list[float] = field(default_factory=list)
    """The most that a rank trained on."""
    lengths: list[float] = field(default_factory=list)
    """The most tokens a sample that a rank had, or 0 where the samples are not of tokens."""
    steps: list[StepRecord] = field(default_factory=list)
    """This rank's own records."""
    is_whole_cycles: bool = False
    """Whether the batches are sorted by length, and these steps have every length alike."""

    def extend(self, later: "Timings") -> None:
        """Add the steps of a later round."""
        for series, more in zip(self._series(), later._series(), strict=True):
            series.extend(more)

    def cut_to_whole_cycles(self) -> None:
        """If the batches are sorted by length, drop the steps after the last whole cycle."""
        if count := length_grouping.steps_in_whole_cycles(self.lengths):
            self.is_whole_cycles = True
            for series in self._series():
                del series[count:]

    def mean(self) -> steady.Sustained:
        """The step time that a long run would sustain."""
        if self.is_whole_cycles:
            return steady.over_all(self.times_s)
        mean = steady.sustained(self.times_s)
        return mean._replace(is_steady=False) if length_grouping.is_sorted(self.lengths) else mean

    def batch_warnings(self) -> list[str]:
        """A warning if these steps' batches may not stand for the rest."""
        if self.is_whole_cycles:
            return []
        if length_grouping.is_sorted(self.lengths):
            return [
                "the batches are sorted by length, and only some of the lengths were timed. "
                "Shuffle them for the profile."
            ]
        return steady.batch_warnings(self.times_s, self.samples)

    def _series(self) -> tuple[list[Any], ...]:
        return self.times_s, self.waits_s, self.busy_s, self.samples, self.lengths, self.steps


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
        timings = Timings()
        while count := steady.next_round(
            timings.times_s,
            least_s,
            most_s,
            has_stalls=has_stalls,
            samples=timings.samples,
            lengths=timings.lengths,
        ):
            latest = yield from self.time_round(f"{activity}, {len(timings.times_s)} done", count)
            timings.extend(latest)
        timings.cut_to_whole_cycles()
        return timings

    def _timings_of(self, steps: Sequence[StepRecord], *, over_ranks: bool) -> Timings:
        seconds = self.device.seconds_between
        times_s = np.array([seconds(step.start, step.end) for step in steps])
        waits_s = np.array([sum(seconds(*wait) for wait in step.data_waits) for step in steps])
        works = [Work.of(step.batches) for step in steps]
        sizes = [work.samples for work in works], [work.tokens_per_sample or 0 for work in works]
        # Ends, and not durations: one rank's pause may show in another rank's next step.
        figures = np.array([times_s.cumsum(), waits_s, times_s - waits_s, *sizes]).tolist()
        if over_ranks:
            figures = self._group.max(figures)
        ends_s, longest_waits_s, busy_s, samples, lengths = figures
        times = np.diff(ends_s, prepend=0).tolist()
        return Timings(times, longest_waits_s, busy_s, samples, lengths, list(steps))
