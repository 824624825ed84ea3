"""Measured points as the arrays that a fit works on."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from elastic.common.tables import Floats
from elastic.fit.repeats import disagreement_s
from elastic.profiles.equations import Layout
from elastic.profiles.measurements import Point
from elastic.profiles.profile import MergedPoint


class Rows(NamedTuple):
    """One row a configuration, sorted, so that a fit does not depend on the file's order."""

    at: Layout
    step_s: Floats
    sync_s: Floats
    """NaN where it was not measured."""

    def take(self, rows: Any) -> "Rows":
        return Rows(self.at.take(rows), self.step_s[rows], self.sync_s[rows])


def merge_repeats(points: Sequence[Point]) -> list[MergedPoint]:
    repeats: dict[tuple[int, int, int], list[Point]] = defaultdict(list)
    for point in points:
        repeats[point.gpus, point.nodes, point.local_batch].append(point)
    observations = []
    for (gpus, nodes, local_batch), same in sorted(repeats.items()):
        step_s = median(point.step_time for point in same)
        shares = [p.sync_time / p.step_time for p in same if p.sync_time is not None]
        observations.append(
            MergedPoint(
                gpus=gpus,
                nodes=nodes,
                local_batch=local_batch,
                step_time=step_s,
                sync_time=step_s * median(shares) if shares else None,
                data_time=_median_of(p.data_time for p in same),
                peak_memory_bytes=_median_of(p.peak_memory_bytes for p in same),
                power_w=_median_of(p.power_w for p in same),
                repeats=len(same),
                repeat_range_s=disagreement_s([p.step_time for p in same]) if same[1:] else None,
            )
        )
    return observations


def _median_of(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def rows_of(points: Sequence[MergedPoint]) -> Rows:
    table = [(p.gpus, p.nodes, p.local_batch, p.step_time, p.sync_time) for p in points]
    gpus, nodes, local_batch, step_s, sync_s = np.array(table, dtype=float).T
    return Rows(Layout(gpus, nodes, local_batch), step_s, sync_s)
