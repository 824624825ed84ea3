"""The timing protocol, driven by a training loop on a clock of its own."""

from types import SimpleNamespace

import pytest
import torch
from loaders import Loaders

from elastic.profiler.grid import RankLayout
from elastic.profiler.launch.messages import TimePoint, TryBatch
from elastic.profiler.machine import RankDevice
from elastic.profiler.timing.counting import BatchSize
from elastic.profiler.timing.protocol import PointTimer
from elastic.profiler.timing.rounds import drive

TWO_EQUAL_RANKS = SimpleNamespace(
    barrier=lambda: None, max=lambda values: values, gather=lambda value: [value, value]
)


class VirtualLoop(PointTimer):
    """A pass takes 40 ms, and eight loaders take `batch_s` each. The second step compiles."""

    def __init__(self, batch_s=0.0, sync_s=0.0, passes=1):
        device = RankDevice(torch.device("cpu"))
        super().__init__(device, TWO_EQUAL_RANKS, lambda activity: None, RankLayout(2))
        self.loaders, self.sync_s, self.passes = Loaders(8, batch_s), sync_s, passes
        self.now_s, self.steps = 0.0, 1
        self.device.mark = lambda: self.now_s

    def take_step(self):
        self.steps += 1
        busy_s = 30 if self.steps == 2 else 0.04 * self.passes + self.sync_s
        time_s = self.loaders.train(busy_s)
        self.step.data_waits.append((self.now_s, self.now_s + time_s - busy_s))
        self.step.batches, self.step.synced_passes = [BatchSize(8)] * self.passes, 1
        self.now_s += time_s

    def measured(self):
        drive(self.measure(TimePoint(8, allowance_s=3)), self.take_step)
        return self.point(8, [])

    def _drain_loaders(self):
        yield from ()
        return max(self.loaders.train(0) for _ in range(24))

    def _stop_syncing(self):
        self.sync_s = 0.0

    def _stop_updating(self):
        raise AssertionError("this loop's optimizer takes no time")

    def _checksum(self):
        return 7


@pytest.mark.parametrize("passes", [1, 4])
def test_a_point_is_one_pass_that_communicates(passes):
    point = VirtualLoop(sync_s=0.01, passes=passes).measured()
    parts_s = point.step_time, point.compute_time, point.sync_time, point.data_time
    assert parts_s == pytest.approx((0.05, 0.04, 0.01, 0), abs=1e-9)
    assert (point.passes, point.steady, point.weights_agree) == (passes, True, True)


def test_a_slow_second_step_does_not_hide_loaders_that_stall_for_longer_than_the_allowance():
    assert VirtualLoop(batch_s=4.0).measured().step_time == pytest.approx(4.0 / 8)


def test_a_trial_ends_after_the_second_step():
    loop = VirtualLoop()
    drive(loop.measure(TryBatch(8)), loop.take_step)
    assert (loop.steps, loop.readings.timed) == (2, None)
