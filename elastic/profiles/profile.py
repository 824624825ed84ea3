"""A profile: what is known of how one workload scales. It evaluates with NumPy alone."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, computed_field, model_validator

from elastic.common.defaults import GPUS_PER_NODE
from elastic.common.diagnostics import DOUBT, Diagnostic, sentences
from elastic.common.errors import InputError
from elastic.common.tables import Bools, Floats, Ints
from elastic.profiles.batching import (
    LocalRange,
    StepTimes,
    iteration_s,
    local_range_on,
    split_batch,
)
from elastic.profiles.documents import Document, Record
from elastic.profiles.equations import Layout
from elastic.profiles.link import Link
from elastic.profiles.measurements import Count, Device, PrecisionFlags, Restart, Setup, Sharding
from elastic.profiles.memory import MemoryModel
from elastic.profiles.model import ScalingModel
from elastic.profiles.noise import NoiseTable
from elastic.profiles.packing import Packing
from elastic.profiles.transfer import Transfer

Z90 = 1.645
LEAST_VALIDATED_POINTS = 6
"""With fewer, each point that is left out takes a whole feature of the curve with it."""
_POOR_ERROR = 0.25
_LEAST_EXPOSED = 0.1  # of an assumed all-reduce, when the backward pass hides all that it can


class Coverage(Record):
    """How far the measurements reach. A zero means that there were none of that kind."""

    min_local_batch: Count
    max_local_batch: Count
    min_gpus: Count
    max_gpus_per_node: PositiveFloat
    max_gpus_on_one_node: int
    max_gpus_across_nodes: int
    max_nodes: Count

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_local_batch > self.max_local_batch:
            raise ValueError("min_local_batch is above max_local_batch")
        return self

    @property
    def max_gpus(self) -> int:
        return max(self.max_gpus_on_one_node, self.max_gpus_across_nodes)

    @property
    def likely_gpus_per_node(self) -> int:
        """Runs on a single node do not show that it was full."""
        most = max(self.max_gpus_on_one_node, math.ceil(self.max_gpus_per_node))
        return most if self.max_nodes > 1 else max(most, GPUS_PER_NODE)


class MergedPoint(Record):
    """A measured configuration: the median of its repeats."""

    gpus: Count
    nodes: Count
    local_batch: Count
    step_time: PositiveFloat
    sync_time: NonNegativeFloat | None = None
    data_time: NonNegativeFloat | None = None
    peak_memory_bytes: NonNegativeFloat | None = None
    power_w: NonNegativeFloat | None = None
    repeats: Count = 1
    repeat_range_s: tuple[PositiveFloat, PositiveFloat] | None = None
    """The quickest and the slowest repeat, if they disagree."""
    outlier: bool = False
    """So far from the other rows that the model's time is used in its place."""


class Validation(Record):
    """Absolute error of step time on configurations that each fold's fit did not see."""

    points: int
    folds: int
    mean_error: float
    worst_error: float

    @computed_field  # type: ignore[prop-decorator]
    @property
    def has_enough_points(self) -> bool:
        return self.points >= LEAST_VALIDATED_POINTS

    @property
    def is_poor(self) -> bool:
        return self.mean_error > _POOR_ERROR


class Bandwidth(Record):
    """Bus bandwidth, as nccl-tests defines it, at the most GPUs measured on one node or several."""

    gpus: Count
    nodes: Count
    fitted_gb_per_s: PositiveFloat
    """What the fit infers from step times."""
    timed_gb_per_s: PositiveFloat | None = None
    """Of an all-reduce by itself, which the fit does not see."""


@dataclass(frozen=True)
class Prediction:
    """Arrays in the shape of the inputs. `low` to `high` is a 90% interval, in seconds."""

    step_time: Floats
    low: Floats
    high: Floats
    basis: NDArray[np.str_]


class Profile(Document):
    kind: Literal["profile"] = "profile"
    format_version: int = 1
    name: str
    source: str
    fitted_by: str
    device: Device | None = None
    setup: Setup | None = None
    precision_flags: PrecisionFlags | None = None
    parameters: PositiveInt | None = None
    """The model's size, if it was counted or given."""
    coverage: Coverage
    validation: Validation | None = None
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """What may have spoilt the measurements."""
    gradient_bytes: PositiveFloat
    inside_node: Link | None = None
    """Stands in for the model on several GPUs of one node, where it was not measured."""
    across_nodes: Link | None = None
    packing: Packing | None = None
    transfer: Transfer | None = None
    """With it, the links' all-reduces overlap compute, and the workload's waits are added."""
    safe_batch: Count | None = None
    """The largest measured local batch below one that ran out of memory."""
    min_gpus: Count = 1
    """The model does not fit in fewer."""
    sharding: Sharding | None = None
    batch_limits: tuple[tuple[Count, Count], ...] = ()
    """For a sharded model: from each GPU count on, the largest local batch known to fit."""
    restart: Restart | None = None
    tokens_per_sample: PositiveFloat | None = None
    epoch_samples: Count | None = None
    bandwidths: tuple[Bandwidth, ...] = ()
    memory: MemoryModel | None = None
    noise: NoiseTable | None = None
    model: ScalingModel
    points: tuple[MergedPoint, ...] = ()

    @property
    def validated(self) -> Validation | None:
        """`validation`, if it is of enough points to be quoted."""
        return self.validation if self.validation and self.validation.has_enough_points else None

    @property
    def supported_gpus(self) -> int:
        """The most that were measured, here or in the profiles that this was transferred from."""
        return max(self.coverage.max_gpus, self.transfer.max_gpus if self.transfer else 0)

    @property
    def is_poor(self) -> bool:
        return bool(self.validation and self.validation.is_poor)

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """The doubts that should stand beside any answer that rests on this profile."""
        name, found = self.name, []
        if self.validation and self.is_poor:
            figures = {"error": self.validation.mean_error, "is_validated": bool(self.validated)}
            found.append(Diagnostic("profiles.poor_fit", DOUBT, name=name, **figures))
        elif not self.validated:
            least = LEAST_VALIDATED_POINTS
            found.append(Diagnostic("profiles.too_few_points", DOUBT, name=name, least=least))
        for text in self.warnings:
            found.append(Diagnostic("profiles.stored_warning", DOUBT, name=name, text=text))
        return found

    @property
    def doubts(self) -> list[str]:
        """The profile's `diagnostics`, as sentences."""
        return sentences(self.diagnostics)

    @property
    def local_range(self) -> tuple[int, int]:
        """The least and the largest local batch that were measured and fit in memory."""
        return self.coverage.min_local_batch, self.safe_batch or self.coverage.max_local_batch

    def local_range_on(self, gpus: ArrayLike) -> LocalRange:
        """The same for these GPU counts."""
        return local_range_on(gpus, self.local_range, self.batch_limits)

    def step_time(self, gpus: ArrayLike, nodes: ArrayLike, local_batch: ArrayLike) -> Floats:
        """Seconds for one step. The arguments broadcast."""
        return self.step_and_sync_time(gpus, nodes, local_batch)[0]

    def step_and_sync_time(
        self, gpus: ArrayLike, nodes: ArrayLike, local_batch: ArrayLike
    ) -> tuple[Floats, Floats]:
        """Seconds for one step, and the part of them that communication adds."""
        at, shape = layout_of(gpus, nodes, local_batch)
        step_s, compute_s = self._times_s(at)
        return step_s.reshape(shape), np.maximum(step_s - compute_s, 0).reshape(shape)

    def throughput(self, gpus: ArrayLike, nodes: ArrayLike, batch: ArrayLike) -> Floats:
        """Samples a second at a global batch, with gradient accumulation where it is needed."""
        return self.throughput_by(self.step_and_sync_time, gpus, nodes, batch)

    def sync_s(self, gpus: ArrayLike, nodes: ArrayLike, batch: ArrayLike) -> Floats:
        """The communication in one step of the optimizer, at a global batch."""
        local_batch, passes = self._split(gpus, batch)
        sync_s: Floats = self.step_and_sync_time(gpus, nodes, local_batch)[1]
        return passes * sync_s if self.sharding else sync_s

    def throughput_by(
        self, times: StepTimes, gpus: ArrayLike, nodes: ArrayLike, batch: ArrayLike
    ) -> Floats:
        """The same from other step times. A local batch below the range is timed at its least."""
        local_batch, passes = self._split(gpus, batch)
        step_s, sync_s = times(gpus, nodes, local_batch)
        return np.asarray(batch, dtype=np.int64) / iteration_s(
            step_s, sync_s, passes, sharded=bool(self.sharding)
        )

    def _split(self, gpus: ArrayLike, batch: ArrayLike) -> tuple[Ints, Ints]:
        least, most = self.local_range_on(gpus)
        local_batch, passes = split_batch(
            np.asarray(batch, np.int64), np.asarray(gpus, np.int64), most
        )
        return np.maximum(local_batch, least), passes

    def predict(self, gpus: ArrayLike, nodes: ArrayLike, local_batch: ArrayLike) -> Prediction:
        """Step times with their intervals, and what each one rests on."""
        at, shape = layout_of(gpus, nodes, local_batch)
        step_s, low_s, high_s, is_assumed = self._unbounded_interval_s(at)
        is_transferred = is_assumed & self._is_within_transfer(at)
        if self.packing:
            # The interval keeps the fit's own low end, since spreading does help on some networks.
            fitted_s, step_s = step_s, self._times_s(at)[0]
            low_s, high_s = np.minimum(low_s, low_s * step_s / fitted_s), high_s * step_s / fitted_s
            is_assumed |= self.packing.is_spread(at)
        basis = np.select(
            [is_transferred, is_assumed, self._observed(at) >= 0, self._is_covered(at)],
            ["transferred", "assumed", "measured", "interpolated"],
            "extrapolated",
        )
        return Prediction(
            step_time=step_s.reshape(shape),
            low=low_s.reshape(shape),
            high=high_s.reshape(shape),
            basis=basis.reshape(shape),
        )

    def _least_version(self) -> int:
        if (
            self.packing
            or self.transfer
            or (self.across_nodes and self.across_nodes.by_nodes)
            or any(point.repeat_range_s for point in self.points)
        ):
            return 4
        own = 2 if self.sharding or self.min_gpus > 1 else 1
        return max(own, self.setup.least_version() if self.setup else 1)

    def _times_s(self, at: Layout) -> tuple[Floats, Floats]:
        """Step and compute time."""
        step_s, compute_s = self._unbounded_times_s(at)
        if not self.packing or not (rows := self.packing.is_spread(at)).any():
            return step_s, compute_s
        spread = at.take(rows)
        packed = self.packing.packed(spread)
        packed_s, compute_s[rows] = self._unbounded_times_s(packed)
        if self.across_nodes:
            step_s[rows] = np.maximum(step_s[rows], packed_s)
        else:
            step_s[rows] = packed_s + self.model.crossing_s(packed, spread.nodes)
        return step_s, compute_s

    def _unbounded_times_s(self, at: Layout) -> tuple[Floats, Floats]:
        """The same, where spreading may still be faster."""
        fitted_at, assumed_s, _ = self._assume(at)
        step_s, compute_s = self._fitted_times_s(fitted_at)
        if self.transfer:
            return self.transfer.step_s(at, fitted_at, step_s, assumed_s), compute_s
        return step_s + assumed_s, compute_s

    def _unbounded_interval_s(self, at: Layout) -> tuple[Floats, Floats, Floats, Bools]:
        """That step, its low and high ends, and whether a link stands in for measurements."""
        fitted_at, assumed_s, doubt = self._assume(at)
        fitted_s, _ = self._fitted_times_s(fitted_at)
        low_s, high_s = self._fitted_interval_s(fitted_at, fitted_s)
        is_assumed = assumed_s > 0
        if not self.transfer:
            low_s, high_s = low_s + _LEAST_EXPOSED * assumed_s / doubt, high_s + assumed_s * doubt
            return fitted_s + assumed_s, low_s, high_s, is_assumed
        step_s = self.transfer.step_s(at, fitted_at, fitted_s, assumed_s)
        added = is_assumed * self.transfer.log_doubts(at, fitted_at, fitted_s, assumed_s, doubt)
        below, above = np.hypot(added, np.log([fitted_s / low_s, high_s / fitted_s]))
        return step_s, step_s / np.exp(below), step_s * np.exp(above), is_assumed

    def _is_within_transfer(self, at: Layout) -> Bools:
        if not self.transfer:
            return np.zeros(len(at.gpus), dtype=bool)
        least, most = self.coverage.min_local_batch, self.coverage.max_local_batch
        return self.transfer.reaches(at) & (least <= at.local_batch) & (at.local_batch <= most)

    def _assume(self, at: Layout) -> tuple[Layout, Floats, Floats]:
        """Split each row into what the fit can answer, and an assumed all-reduce with its doubt."""
        gpus, nodes = at.gpus, at.nodes
        size_bytes = self.sharding.traffic_bytes if self.sharding else self.gradient_bytes
        assumed_s, doubt = np.zeros(len(gpus)), np.ones(len(gpus))
        if link := self.across_nodes:
            rows = nodes > 1
            assumed_s[rows] = link.all_reduce_s(size_bytes, at.take(rows))
            doubt[rows] = link.doubt_at(at.take(rows))
            gpus, nodes = at.per_node, np.ones(len(gpus))
        if link := self.inside_node:
            rows = (gpus > 1) & (nodes == 1)
            node = Layout(gpus, nodes, at.local_batch).take(rows)
            inside_s = link.all_reduce_s(size_bytes, node)
            if not self.across_nodes:
                # One node is no slower than the measured pair of nodes.
                apart_s, _ = self.model.times_s(node._replace(nodes=2 * node.nodes))
                alone_s, _ = self.model.times_s(node._replace(gpus=node.nodes))
                inside_s = np.clip(apart_s - alone_s, _LEAST_EXPOSED * inside_s, inside_s)
            # A time across nodes already includes the hops inside each.
            doubt[rows] = np.where(inside_s > assumed_s[rows], link.doubt_at(node), doubt[rows])
            assumed_s[rows] = np.maximum(assumed_s[rows], inside_s)
            gpus = np.where(rows, 1.0, gpus)
        return Layout(gpus, nodes, at.local_batch), assumed_s, doubt

    def _fitted_times_s(self, at: Layout) -> tuple[Floats, Floats]:
        """Step and compute time: as measured where they were, and from the model elsewhere."""
        step_s, compute_s = self.model.times_s(at)
        observed = self._observed(at)
        for row in np.flatnonzero(observed >= 0):
            point = self.points[observed[row]]
            step_s[row] = point.step_time
            if point.sync_time is not None:
                compute_s[row] = point.step_time - point.sync_time
            elif point.gpus == 1:
                compute_s[row] = point.step_time
        return step_s, compute_s

    def _fitted_interval_s(self, at: Layout, step_s: Floats) -> tuple[Floats, Floats]:
        """It holds every repeat that disagreed."""
        spread = np.exp(Z90 * self.model.log_sigma(at))
        low_s, high_s, observed = step_s / spread, step_s * spread, self._observed(at)
        for row in np.flatnonzero(observed >= 0):
            if ends_s := self.points[observed[row]].repeat_range_s:
                low_s[row], high_s[row] = min(low_s[row], ends_s[0]), max(high_s[row], ends_s[1])
        return low_s, high_s

    def _observed(self, at: Layout) -> NDArray[np.intp]:
        """Each row's place in `points`, or -1."""
        rows = zip(*(column.tolist() for column in at), strict=True)
        return np.fromiter((self._places.get(row, -1) for row in rows), np.intp, len(at.gpus))

    @cached_property
    def _places(self) -> dict[tuple[float, ...], int]:
        return {
            (point.gpus, point.nodes, point.local_batch): place
            for place, point in enumerate(self.points)
            if not point.outlier
        }

    def _is_covered(self, at: Layout) -> Bools:
        reach = self.coverage
        most_gpus = np.where(at.nodes > 1, reach.max_gpus_across_nodes, reach.max_gpus_on_one_node)
        covered: Bools = (
            (reach.min_local_batch <= at.local_batch)
            & (at.local_batch <= reach.max_local_batch)
            & (reach.min_gpus <= at.gpus)
            & (at.gpus <= most_gpus)
            & (at.nodes <= reach.max_nodes)
            & (at.per_node <= reach.max_gpus_per_node)
        )
        if self.packing:
            covered &= at.nodes == self.packing.nodes_for(at.gpus)
        return covered


def layout_of(
    gpus: ArrayLike, nodes: ArrayLike, local_batch: ArrayLike
) -> tuple[Layout, tuple[int, ...]]:
    """The checked inputs as flat arrays, and the shape that they broadcast to."""
    arrays = np.broadcast_arrays(*(np.asarray(x, dtype=float) for x in (gpus, nodes, local_batch)))
    at = Layout(*(array.ravel() for array in arrays))
    valid = (at.nodes >= 1) & (at.gpus >= at.nodes) & (at.local_batch >= 1)
    if not (valid & np.isfinite(at.gpus + at.local_batch)).all():
        raise InputError("gpus, nodes and local_batch must be at least 1, and nodes at most gpus.")
    return at, arrays[0].shape


def doubts_of(profiles: Iterable[Profile]) -> list[Diagnostic]:
    """The doubts about each of these profiles once, in the order of their names."""
    by_name = {profile.name: profile for profile in profiles}
    return [doubt for name in sorted(by_name) for doubt in by_name[name].diagnostics]
