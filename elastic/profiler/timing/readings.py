"""From what the protocol read of one configuration to its `Point`."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from elastic.profiler import nvml
from elastic.profiler.grid import RankLayout
from elastic.profiler.machine import RankDevice
from elastic.profiler.timing import steady
from elastic.profiler.timing.layout import Layout
from elastic.profiler.timing.rounds import Timings
from elastic.profiler.timing.steps import StepRecord, Work, are_even, update_s
from elastic.profiles.collectives import Collective
from elastic.profiles.measurements import Point

_MOST_OPTIMIZER_SHARE = 0.99


@dataclass
class Readings:
    """All that has been read of one configuration. What was not read is None."""

    timed: Timings | None = None
    work: Work = field(default=Work(0, 0, 0))
    """What the mean replica trained on, in those of the timed steps that count."""
    no_sync: Timings | None = None
    accumulating: Timings | None = None
    """Steps of one pass that neither communicated nor changed the weights."""
    weights_agree: bool | None = None
    peak_memory_bytes: int | None = None
    telemetry: nvml.Telemetry = field(default_factory=nvml.Telemetry)
    collectives: Sequence[Collective] | None = None
    """Those of an emulated step."""
    fill_s: float = 0.0
    """The time that an emulated step spent on making up their results."""

    def point(
        self,
        device: RankDevice,
        ranks: RankLayout,
        layout: Layout,
        local_batch: int,
        warnings: Sequence[str],
    ) -> Point:
        """The point, whose step time is that of one pass with its communication and optimizer.

        An emulated point is still without communication, which the parent prices.
        """
        timings, is_emulated = self.timed, ranks.basis == "emulated"
        assert timings
        mean = timings.mean()
        steps = [timings.steps[index] for index in mean.counted]
        passes, mean_passes = usual_passes(timings.steps), _mean_passes(steps)
        has_loader = any(step.data_waits for step in steps) and bool(self.work.samples)
        waits_s = timings.waits_s if has_loader else []  # with no DataLoader, they are unknown

        busy_s = np.subtract(timings.times_s, waits_s or 0).clip(0)
        mean_busy_s, median_busy_s = float(busy_s[mean.counted].mean()), float(np.median(busy_s))
        wait_s = max(0.0, mean.step_s - mean_busy_s)
        step_sync_s = 0.0
        if self.no_sync and median_busy_s > (alone_s := statistics.median(self.no_sync.busy_s)):
            step_sync_s = mean_busy_s * (1 - alone_s / median_busy_s)
        # The traced step that gave `fill_s` may have been a slow one.
        step_compute_s = max(
            mean_busy_s - step_sync_s - self.fill_s, (mean_busy_s - step_sync_s) / 4
        )
        step_s = step_compute_s + step_sync_s + wait_s

        # A skipped step makes the next look like one of two passes, so `mean_passes` may be more.
        usual_share = passes / mean_passes
        once_s = self._optimizer_s(device, step_compute_s * usual_share, passes)
        compute_s = step_compute_s / mean_passes + (once_s or 0) * (1 - 1 / passes)
        synced = round(statistics.median(step.synced_passes for step in steps) * usual_share)
        sync_s = step_sync_s * usual_share / min(passes, max(1, synced))
        data_s = wait_s / mean_passes
        pass_s = compute_s + sync_s + data_s

        pass_samples = self.work.samples / len(steps) / mean_passes or local_batch
        samples_per_s = ranks.gpus // layout.replica_gpus * pass_samples * mean_passes / step_s
        tokens = self.work.tokens_per_sample
        knows_sync = ranks.gpus == 1 or is_emulated or self.no_sync is not None
        warnings = [*steady.warnings_for(mean, busy_s if self._is_even() else ()), *warnings]
        warnings += timings.batch_warnings()
        if self.telemetry.is_shared:
            warnings.append("another process was on the GPU. If it was working, this is too slow.")
        # One GPU that never waits for the others shows neither their power nor its own.
        telemetry = nvml.Telemetry() if is_emulated else self.telemetry
        return Point(
            **ranks._asdict(),
            **layout._asdict(),
            local_batch=local_batch,
            step_time=pass_s,
            compute_time=compute_s if is_emulated or (knows_sync and waits_s) else None,
            sync_time=sync_s if knows_sync else None,
            data_time=data_s if waits_s else None,
            optimizer_time=once_s,
            step_time_iqr=steady.iqr(timings.times_s) / passes,
            mean_batch=None if math.isclose(pass_samples, local_batch) else pass_samples,
            samples_per_s=samples_per_s,
            tokens_per_s=tokens and tokens * samples_per_s,
            padding_share=self.work.padding_share,
            device="cuda" if device.is_cuda else "cpu",
            precision_flags=device.precision_flags(),
            steady=mean.is_steady,
            weights_agree=self.weights_agree,
            peak_memory_bytes=self.peak_memory_bytes,
            power_w=telemetry.power_w,
            step_energy_j=telemetry.power_w and telemetry.power_w * pass_s,
            utilisation=telemetry.utilisation,
            warnings=tuple(warnings),
            passes=passes,
            step_times=tuple(timings.times_s),
            data_times=tuple(waits_s),
            no_sync_step_times=tuple(self.no_sync.busy_s) if self.no_sync else (),
            collectives=tuple(self.collectives or ()),
        )

    def _is_even(self) -> bool:
        """Whether the timed steps were all alike, so that only noise could make them differ."""
        assert self.timed
        steps = self.timed.steps
        batches = [batch for step in steps for batch in step.batches]
        return are_even(batches) and len({len(step.pass_ends) for step in steps}) == 1

    def _optimizer_s(self, device: RankDevice, step_compute_s: float, passes: int) -> float | None:
        """What a step's compute takes beyond its passes, by the best evidence that there is."""
        assert self.timed
        steps = (self.no_sync or self.timed).steps
        if not any(step.updates for step in steps):
            return None
        if self.accumulating:
            pass_s = steady.sustained(self.accumulating.busy_s).step_s - self.fill_s
            once_s = step_compute_s - pass_s + update_s(self.accumulating.steps, device)
        elif passes > 1 and self._is_even() and all(len(s.pass_ends) == passes for s in steps):
            once_s = statistics.median(step.once_s(device) for step in steps)
        else:
            once_s = update_s(steps, device)
        return float(np.clip(once_s, 0, _MOST_OPTIMIZER_SHARE * step_compute_s))


def usual_passes(steps: Sequence[StepRecord]) -> int:
    """The passes that a loop means to accumulate. Steps that were skipped only ever add to it."""
    return max(1, int(np.quantile([step.passes for step in steps], 0.25, method="lower")))


def _mean_passes(steps: Sequence[StepRecord]) -> float:
    return sum(step.passes for step in steps) / len(steps) or 1.0
