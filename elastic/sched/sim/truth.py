"""How fast jobs really run, by a table or a profile. No policy can reach any of this."""

from bisect import bisect_right
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from elastic.common.errors import InputError
from elastic.common.tables import Floats
from elastic.profiles.batching import fewest_nodes
from elastic.profiles.parallel import ParallelConfig
from elastic.profiles.profile import Profile
from elastic.profiles.readers import read_measurements
from elastic.profiles.store import name_of
from elastic.sched.throughput.model import ThroughputModel


class TruthTable:
    """One model's measured step times, interpolated. Repeated measurements are averaged."""

    def __init__(self, path: Path) -> None:
        points = read_measurements(path).points
        if not points:
            raise InputError(f"{path}: there are no points. Give --truth a table with some.")
        layouts = [(point.gpus, point.nodes, point.local_batch) for point in points]
        self._layouts, row_of_point = np.unique(layouts, axis=0, return_inverse=True)
        columns = [p.step_time for p in points], [p.sync_time or 0.0 for p in points]
        sums = np.column_stack([np.bincount(row_of_point, column) for column in columns])
        self._times_s = sums / np.bincount(row_of_point)[:, None]
        """A row for each layout, with its step time and its communication time."""
        self._rows_by_placement: dict[tuple[float, float], list[int]] = {}
        for row, (gpus, nodes, _) in enumerate(self._layouts.tolist()):
            self._rows_by_placement.setdefault((gpus, nodes), []).append(row)

    @classmethod
    def named(cls, folder: Path, name: str) -> "TruthTable":
        """Read the table in this folder that has a profile's name."""
        for path in sorted(folder.glob("*")):
            is_table = path.suffix.lower() == ".csv" or path.name.endswith(".measurements.json")
            if is_table and name_of(path) == name:
                return cls(path)
        raise InputError(f"--truth {folder} has no table for the profile {name}. Add {name}.csv.")

    def step_and_sync_time(
        self, gpus: ArrayLike, nodes: ArrayLike, local_batch: ArrayLike
    ) -> tuple[Floats, Floats]:
        """The step time and the communication time on each layout, as a `Profile` gives them.

        They are linear in the batch where the GPUs and nodes were measured, else linear in all
        three, and else those of the nearest row.
        """
        wanted = ParallelConfig(gpus, nodes, local_batch).flattened()
        shape = np.broadcast(gpus, nodes, local_batch).shape
        layouts = np.column_stack([wanted.gpus, wanted.nodes, wanted.local_batch])
        times_s = np.full((len(layouts), 2), np.nan)
        placements = set(zip(wanted.gpus.tolist(), wanted.nodes.tolist(), strict=True))
        for placement in placements & self._rows_by_placement.keys():
            rows = self._rows_by_placement[placement]
            here = (wanted.gpus == placement[0]) & (wanted.nodes == placement[1])
            for column in (0, 1):
                known = self._layouts[rows, 2], self._times_s[rows, column]
                times_s[here, column] = np.interp(wanted.local_batch[here], *known, np.nan, np.nan)
        is_missing = np.isnan(times_s[:, 0])
        if is_missing.any() and self._interpolator:
            times_s[is_missing] = self._interpolator(layouts[is_missing])
        for row in np.flatnonzero(np.isnan(times_s[:, 0])):
            nearest = np.square(self._layouts - layouts[row]).sum(axis=1).argmin()
            times_s[row] = self._times_s[nearest]
        return times_s[:, 0].reshape(shape), times_s[:, 1].reshape(shape)

    @cached_property
    def _interpolator(self) -> Any:
        from scipy.interpolate import LinearNDInterpolator
        from scipy.spatial import QhullError

        try:
            return LinearNDInterpolator(self._layouts, self._times_s)
        except QhullError:  # the rows lie in a plane, so they enclose nothing
            return None


class ProgressCurve:
    """The share of a job's work that is done, against the share of its run time that has passed.

    The two differ when statistical efficiency changes as training goes on, or a job has stages.

    Args:
        work_ends: The share of the work that is done at the end of each phase.
        phase_costs: What each phase takes, in any unit that is proportional to time.
    """

    def __init__(self, work_ends: tuple[float, ...], phase_costs: list[float]) -> None:
        self.total_cost = total = sum(phase_costs)
        """The sum of the phases' costs."""
        self.work = [0.0, *work_ends]
        self.time = [0.0, *(cost / total for cost in accumulate(phase_costs[:-1])), 1.0]

    def time_share(self, work_share: float) -> float:
        """The share of the run time that it takes to do this share of the work."""
        return _interpolate(work_share, self.work, self.time)

    def work_share(self, time_share: float) -> float:
        """The share of the work that is done in this share of the run time."""
        return _interpolate(time_share, self.time, self.work)


class GroundTruth(Protocol):
    """The real speeds of a kind of job, as the engine needs them. The benchmark brings its own."""

    has_phases: bool
    requested_sample_s: float
    """`sample_s` on the requested GPUs and batch, on the fewest nodes."""

    @property
    def one_gpu_sample_s(self) -> float:
        """`sample_s` on one GPU, at the best allowed batch for each phase."""

    def sample_s(self, gpus: int, nodes: int, batch: int) -> float:
        """Seconds for each sample of the job's work, if the whole job ran on this layout."""

    def progress_curve(self, gpus: int, nodes: int, batch: int) -> ProgressCurve:
        """How the job's work gets done over time on this layout. Only if it `has_phases`."""


class TrueThroughput:
    """The `GroundTruth` of the jobs with one request in one pool.

    Their speeds are a table's if there is one, and otherwise what the profile first predicted.
    `speed` says how much faster the pool is than the GPUs that the profile or table describes.
    """

    def __init__(
        self,
        predicted: ThroughputModel,
        profile: Profile,
        table: TruthTable | None,
        gpus_per_node: int,
        speed: float,
    ) -> None:
        self._predicted, self.profile, self.speed = predicted, profile, speed
        self.noise, self.has_phases = profile.noise, profile.noise is not None
        self.has_table = table is not None
        self.step_and_sync_time = (table or profile).step_and_sync_time
        """The true times, before `speed` is applied."""
        self._curves: dict[int, ProgressCurve] = {}
        self._sample_s: dict[tuple[int, int, int], float] = {}
        gpus, batch = predicted.request.gpus, predicted.request.batch
        self.requested_sample_s = self.sample_s(gpus, fewest_nodes(gpus, gpus_per_node), batch)

    @cached_property
    def one_gpu_sample_s(self) -> float:
        request = self._predicted.request
        if request.min_batch == request.max_batch:
            return self.sample_s(1, 1, request.batch)
        (batches,), (rates,) = self._predicted.candidate_batches(((1, 1),))
        batches = np.unique(batches[rates > 0] if rates.any() else request.batch)
        costs = self.noise.phase_costs(batches) if self.noise else np.ones((1, len(batches)))
        throughputs = [self._throughput(1, 1, batch) for batch in batches.tolist()]
        return float((costs / throughputs).min(axis=1).sum())

    def sample_s(self, gpus: int, nodes: int, batch: int) -> float:
        key = gpus, nodes, batch
        if key not in self._sample_s:
            self._sample_s[key] = self._inefficiency(*key) / self._throughput(*key)
        return self._sample_s[key]

    def progress_curve(self, gpus: int, nodes: int, batch: int) -> ProgressCurve:
        if batch not in self._curves:
            assert self.noise
            self._curves[batch] = ProgressCurve(
                self.noise.ends, self.noise.phase_costs(batch).tolist()
            )
        return self._curves[batch]

    def step_s(self, gpus: int, nodes: int, batch: int) -> float:
        """The time of one optimizer step on this layout."""
        return batch * self.sample_s(gpus, nodes, batch) / self._inefficiency(gpus, nodes, batch)

    def _inefficiency(self, gpus: int, nodes: int, batch: int) -> float:
        """The samples that it takes at this batch to do the work of one at the base batch."""
        return self.progress_curve(gpus, nodes, batch).total_cost if self.noise else 1.0

    def _throughput(self, gpus: int, nodes: int, batch: int) -> float:
        if not self.has_table:
            return self._predicted.throughput(gpus, nodes, batch)
        rate = self.profile.throughput_from(self.step_and_sync_time, gpus, nodes, batch)
        return self.speed * float(rate)


def _interpolate(x: float, xs: list[float], ys: list[float]) -> float:
    """`np.interp` for one value, without its overhead."""
    right = bisect_right(xs, x, 1, len(xs) - 1)
    x0, y0 = xs[right - 1], ys[right - 1]
    return y0 + (ys[right] - y0) * (x - x0) / (xs[right] - x0)
