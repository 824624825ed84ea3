"""The tasks to learn one resource from. One that ended early shows only a floor of its peak."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from elastic.common.tables import Bools, Floats, Ints
from elastic.sizing.usage import KILLS, Ending, Readings, Usage

KILLED_NEEDS = 2.0
"""What a task that was killed for memory is assumed to need, as a multiple of its limit."""


@dataclass(frozen=True)
class Sample:
    readings: Readings
    time_s: Floats
    is_assumed: Bools
    """Whether the task was killed, so that its peak is assumed."""

    @property
    def peak(self) -> Floats:
        return self.readings.peak

    def __len__(self) -> int:
        return len(self.time_s)

    def __getitem__(self, rows: Ints | Bools) -> "Sample":
        return Sample(self.readings[rows], self.time_s[rows], self.is_assumed[rows])

    def with_peak(self, peak: Floats) -> "Sample":
        return replace(self, readings=replace(self.readings, peak=peak))


def sample_of(usage: Usage, resource: str, categories: Iterable[Ints]) -> Sample:
    """A row for each of the log's, with a peak of NaN where the task tells nothing."""
    readings = usage.readings[resource]
    peak, time_s = readings.peak.copy(), usage.time_s.copy()
    if resource == "gpu_memory":
        peak[peak == 0] = np.nan  # the task used no GPU
    finished = usage.ending == Ending.FINISHED
    killed = usage.ending == KILLS.get(resource, -1)
    peak[np.isnan(time_s) & ~killed] = np.nan
    log_largest = _largest(peak)

    for rows in categories:
        if finished[rows].all():
            continue
        whole = rows[finished[rows] & ~np.isnan(peak[rows])]
        cut, lost = rows[~finished[rows] & ~killed[rows]], rows[killed[rows]]
        if len(whole):
            # A floor is kept only where it can raise the advice.
            peak[cut[peak[cut] <= np.median(peak[whole])]] = np.nan
        # With no limit in the log, the limit held all that did finish.
        largest = _largest(peak[whole]) if len(whole) else log_largest
        limit = np.where(np.isnan(readings.requested[lost]), largest, readings.requested[lost])
        needed = KILLED_NEEDS * np.fmax(limit, peak[lost])
        peak[lost] = np.fmax(needed, _largest(peak[whole]))
        time_s[lost] = np.fmax(time_s[lost], time_s[whole].mean() if len(whole) else 0)

    # Its request was held for nothing, for as long as it really ran.
    lost_now = np.where(killed, np.nan_to_num(readings.requested * usage.time_s), 0)
    assumed = replace(
        readings, peak=peak, lost=readings.lost + lost_now, lost_tries=readings.lost_tries + killed
    )
    return Sample(assumed, time_s, killed)


def _largest(values: Floats) -> float:
    return float(np.fmax.reduce(values, initial=np.nan))
