"""Step-time predictors: one interface, and a class for each source of a profile's times.

`Profile.predictor` starts with a `MeasuredPredictor`, and wraps it in whichever of the others the
profile needs for what was not measured.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, NonNegativeInt, model_validator

from elastic.common.errors import InputError
from elastic.common.tables import Floats
from elastic.profiles.documents import Record, is_increasing
from elastic.profiles.equations import overlapped_s
from elastic.profiles.link import Link, log_interpolation_weights
from elastic.profiles.measurements import Count, Coverage, MergedPoint
from elastic.profiles.model import Z90, ScalingModel
from elastic.profiles.parallel import Numbers, ParallelConfig

_AS_MEASURED = {"accumulation": 1, "pp": 1, "checkpointing": "none"}
_LEAST_EXPOSED_SHARE = 0.1  # of an assumed all-reduce, when the backward pass hides all that it can
_OTHER_LINK_DISTANCE = 100.0  # so that a run across nodes is never the nearest to one inside a node
# The factors by which the parts of a transferred step may be wrong.
_WAIT_ERROR = 3.0  # the waits depend on the host and its storage too
_COMPUTE_ERROR = 1.15  # a GPU among others does not run quite as it does alone


@dataclass(frozen=True)
class Prediction:
    """Predicted step times, as arrays in the shape of the inputs.

    Attributes:
        step_time: Seconds for one step.
        low: The quick end of its 90% interval, in seconds.
        high: The slow end of that interval.
        basis: What each time rests on: `measured`, `interpolated`, `extrapolated`, `emulated`,
            `estimated`, `transferred` or `assumed`.
    """

    step_time: Floats
    low: Floats
    high: Floats
    basis: NDArray[np.str_]


class StepTimePredictor(Protocol):
    """A source of step times. Both methods take the rows that `ParallelConfig.flattened` gives.

    A predictor never ignores a field of the configuration. It accounts for its value, or hands it
    on to the predictor that it wraps, or raises `InputError`.
    """

    def times_s(self, config: ParallelConfig) -> tuple[Floats, Floats]:
        """Step time, and the compute time within it. A replay calls this often, so it is quick."""

    def predict(self, config: ParallelConfig) -> Prediction:
        """The same step times, each with its interval and its basis."""


class MeasuredPredictor:
    """The measured time where a configuration was measured, and the fitted model's elsewhere.

    The measurements are of one pass a step, with the given `sharding` and the coverage's replicas,
    so anything else is refused. `Profile.throughput` builds longer steps from these times.
    """

    def __init__(
        self, model: ScalingModel, points: Sequence[MergedPoint], coverage: Coverage, sharding: str
    ) -> None:
        self.model, self.coverage = model, coverage
        self._points = {(p.gpus, p.nodes, p.local_batch): p for p in points if not p.outlier}
        self._fixed_fields = _AS_MEASURED | {"sharding": sharding}

    def times_s(self, config: ParallelConfig) -> tuple[Floats, Floats]:
        fixed = self._fixed_fields | {"tp": self.coverage.tp_on(config.gpus)}
        for name, value in fixed.items():
            if np.count_nonzero(getattr(config, name) != value):
                raise InputError(
                    f"This profile predicts steps with {name}={value} only, as it was measured."
                )
        step_s, compute_s = self.model.times_s(config)
        for row, point in self._measured_rows(config):
            step_s[row] = point.step_time
            if point.sync_time is not None:
                compute_s[row] = point.step_time - point.sync_time
            elif point.gpus == point.replica_gpus:
                compute_s[row] = point.step_time
        return step_s, compute_s

    def predict(self, config: ParallelConfig) -> Prediction:
        step_s, _ = self.times_s(config)
        spread = np.exp(Z90 * self.model.log_sigma(config))
        low_s, high_s = step_s / spread, step_s * spread
        basis = np.where(self.coverage.contains(config), "interpolated", "extrapolated")
        for row, point in self._measured_rows(config):
            basis[row] = point.basis
            if point.repeat_range_s:  # the interval holds every repeat that disagreed
                low_s[row] = min(low_s[row], point.repeat_range_s[0])
                high_s[row] = max(high_s[row], point.repeat_range_s[1])
        return Prediction(step_s, low_s, high_s, basis)

    def _measured_rows(self, config: ParallelConfig) -> list[tuple[int, MergedPoint]]:
        """The rows that were measured, each with its point."""
        columns = config.gpus.tolist(), config.nodes.tolist(), config.local_batch.tolist()
        keys = zip(*columns, strict=True)
        return [(row, self._points[key]) for row, key in enumerate(keys) if key in self._points]


@dataclass(frozen=True, eq=False)
class AssumedLinkPredictor:
    """A measured step on fewer GPUs, plus an all-reduce over an assumed link, with no overlap."""

    measured: MeasuredPredictor
    inside_node: Link | None
    across_nodes: Link | None
    traffic_bytes: float

    def times_s(self, config: ParallelConfig) -> tuple[Floats, Floats]:
        smaller, network_s, _ = self.split(config)
        step_s, compute_s = self.measured.times_s(smaller)
        return step_s + network_s, compute_s

    def predict(self, config: ParallelConfig) -> Prediction:
        smaller, network_s, error = self.split(config)
        base = self.measured.predict(smaller)
        low_s = base.low + _LEAST_EXPOSED_SHARE * network_s / error
        basis = np.where(network_s > 0, "assumed", base.basis)
        return Prediction(base.step_time + network_s, low_s, base.high + network_s * error, basis)

    def split(self, config: ParallelConfig) -> tuple[ParallelConfig, Floats, Floats]:
        """Split each row into the part that the measurements cover, and an assumed all-reduce.

        Returns:
            The smaller configuration, which is one node or one replica of the row; the time of the
            all-reduce, which is 0 if none is assumed; and the factor by which that may be wrong.
        """
        network_s, error = np.zeros(len(config.gpus)), np.ones(len(config.gpus))
        if self.across_nodes:
            # One replica may itself have been measured on several nodes.
            own_nodes = np.ceil(config.tp / self.measured.coverage.max_gpus_per_node)
            rows = config.nodes > own_nodes
            spread = config.take(rows)
            ranks = np.maximum(spread.as_replicas.gpus, 2)
            network_s[rows] = self.across_nodes.all_reduce_s(self.traffic_bytes, spread, ranks)
            error[rows] = self.across_nodes.error_factor(spread)
            gpus = np.maximum(config.gpus_per_node, config.tp)
            config = replace(config, gpus=gpus, nodes=np.minimum(config.nodes, own_nodes))
        if self.inside_node:
            rows = (config.gpus > config.tp) & (config.nodes == 1)
            node = config.take(rows)
            # Each GPU of a replica exchanges its own part of the gradients.
            size_bytes, ranks = self.traffic_bytes / node.tp, node.as_replicas.gpus
            inside_s = self.inside_node.all_reduce_s(size_bytes, node, ranks)
            if not self.across_nodes:
                # One node is no slower than the measured pair of nodes.
                apart_s, _ = self.measured.model.times_s(replace(node, nodes=2 * node.nodes))
                alone_s, _ = self.measured.model.times_s(replace(node, gpus=node.nodes * node.tp))
                inside_s = np.clip(apart_s - alone_s, _LEAST_EXPOSED_SHARE * inside_s, inside_s)
            # A time across nodes already includes the hops inside each, so the longer one counts.
            is_longer = inside_s > network_s[rows]
            error[rows] = np.where(is_longer, self.inside_node.error_factor(node), error[rows])
            network_s[rows] = np.maximum(network_s[rows], inside_s)
            config = replace(config, gpus=np.where(rows, config.tp, config.gpus))
        return config, network_s, error


@dataclass(frozen=True, eq=False)
class UnmeasuredPredictor:
    """Another predictor's times, marked and less sure where their points were not measured."""

    inner: StepTimePredictor
    points: Sequence[MergedPoint]
    """The points that were emulated, or those that were estimated."""
    real_coverage: Coverage | None
    """How far the points reach that ran on all of their GPUs, if there are any."""

    def times_s(self, config: ParallelConfig) -> tuple[Floats, Floats]:
        return self.inner.times_s(config)

    def predict(self, config: ParallelConfig) -> Prediction:
        base, mark = self.inner.predict(config), self.points[0].basis
        is_marked = np.ones(len(config.gpus), bool)
        if self.real_coverage:
            is_marked = ~self.real_coverage.contains(config) | (base.basis == mark)
        # The doubt is that of the nearest point.
        known = ParallelConfig.stack([point.config for point in self.points])
        distance = np.abs(np.log(np.divide.outer(config.gpus, known.gpus)))
        distance += np.abs(np.log(np.divide.outer(config.local_batch, known.local_batch)))
        distance += np.not_equal.outer(config.nodes > 1, known.nodes > 1) * _OTHER_LINK_DISTANCE
        ranges = [np.divide(np.array(p.predicted_range_s), p.step_time) for p in self.points]
        added = np.log(ranges)[distance.argmin(axis=1)].T * is_marked
        own = np.log([base.step_time / base.low, base.high / base.step_time])
        below, above = np.exp(np.hypot(added, own))
        basis = np.where(is_marked & (base.basis == "interpolated"), mark, base.basis)
        return Prediction(base.step_time, base.step_time / below, base.step_time * above, basis)


class Transfer(Record):
    """What a profile takes from the same workload's profile on another GPU type."""

    like: str
    """The name of that other profile."""
    max_gpus_on_one_node: NonNegativeInt
    max_gpus_across_nodes: NonNegativeInt
    """How far the profiles behind it were measured. Each is 0 where the link is only a guess."""
    gpus: tuple[Count, ...] = Field(min_length=1)
    local_batches: tuple[Count, ...] = Field(min_length=1)
    waits_s: tuple[tuple[NonNegativeFloat, ...], ...]
    """The wait for slower workers and shared loaders: a row for each of `gpus`, by batch."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (is_increasing(self.gpus) and is_increasing(self.local_batches)):
            raise ValueError("gpus and local_batches must increase")
        if [len(row) for row in self.waits_s] != [len(self.local_batches)] * len(self.gpus):
            raise ValueError("waits_s must have a row for each of gpus, by local_batches")
        return self

    @property
    def max_gpus(self) -> int:
        return max(self.max_gpus_on_one_node, self.max_gpus_across_nodes)

    def wait_s(self, config: ParallelConfig) -> Numbers:
        """The wait in each row, interpolated within `waits_s` and level beyond it."""
        by_gpus = log_interpolation_weights(config.gpus, self.gpus)
        by_batch = log_interpolation_weights(config.local_batch, self.local_batches)
        return np.einsum("gi,gb,bi->i", by_gpus, np.array(self.waits_s), by_batch)


@dataclass(frozen=True, eq=False)
class TransferredPredictor:
    """step = overlap(this GPU type's compute + the workload's waits, this type's all-reduce)."""

    links: AssumedLinkPredictor
    transfer: Transfer

    def times_s(self, config: ParallelConfig) -> tuple[Floats, Floats]:
        smaller, network_s, _ = self.links.split(config)
        base_s, compute_s = self.links.measured.times_s(smaller)
        return overlapped_s(base_s + self._added_wait_s(config, smaller), network_s), compute_s

    def predict(self, config: ParallelConfig) -> Prediction:
        smaller, network_s, error = self.links.split(config)
        base = self.links.measured.predict(smaller)
        base_s, wait_s = base.step_time, self._added_wait_s(config, smaller)
        step_s, is_assumed = overlapped_s(base_s + wait_s, network_s), network_s > 0

        # Each part is made wrong in turn. Their errors in log time add as squares.
        quick_s = [
            overlapped_s(base_s / _COMPUTE_ERROR + wait_s, network_s),
            # All that looked like a wait may have been the old type's network.
            overlapped_s(base_s, network_s / error),
        ]
        slow_s = [
            overlapped_s(base_s * _COMPUTE_ERROR + wait_s, network_s),
            overlapped_s(base_s + wait_s * _WAIT_ERROR, network_s),
            overlapped_s(base_s + wait_s, network_s * error),
        ]
        added = [np.linalg.norm(np.log(ends_s / step_s), axis=0) for ends_s in (quick_s, slow_s)]
        own = np.log([base_s / base.low, base.high / base_s])
        below, above = np.hypot(np.where(is_assumed, added, 0), own)

        inside, across = self.transfer.max_gpus_on_one_node, self.transfer.max_gpus_across_nodes
        is_within = config.gpus <= np.where(config.nodes == 1, inside, across)
        is_within &= self.links.measured.coverage.contains_batch(config)
        basis = np.where(is_assumed, np.where(is_within, "transferred", "assumed"), base.basis)
        return Prediction(step_s, step_s / np.exp(below), step_s * np.exp(above), basis)

    def _added_wait_s(self, config: ParallelConfig, smaller: ParallelConfig) -> Numbers:
        """The wait beyond that which the measured step of `smaller` already holds."""
        return np.maximum(self.transfer.wait_s(config) - self.transfer.wait_s(smaller), 0)


class Packing(Record):
    """How the measured runs were packed onto nodes, where no GPU count ran on two node counts."""

    gpus_per_node: Count
    exceptions: tuple[tuple[Count, Count], ...] = ()
    """The GPUs and nodes of each measured run that was not on its fewest nodes."""

    def nodes_for(self, gpus: Floats) -> Floats:
        """The node count that the measurements stand for, at each GPU count."""
        nodes: Floats = np.ceil(gpus / self.gpus_per_node)
        for measured_gpus, measured_nodes in self.exceptions:
            nodes[gpus == measured_gpus] = measured_nodes
        return nodes


@dataclass(frozen=True, eq=False)
class PackedPredictor:
    """Another predictor's times, but with the same GPUs never faster on more nodes.

    It is for measurements that cannot show what spreading over nodes costs or saves.
    """

    inner: StepTimePredictor
    packing: Packing
    model: ScalingModel | None
    """What prices the extra nodes. It is None where `inner` does, by an assumed link."""

    def times_s(self, config: ParallelConfig) -> tuple[Floats, Floats]:
        step_s, compute_s = self.inner.times_s(config)
        packed_nodes = self.packing.nodes_for(config.gpus)
        rows = config.nodes > packed_nodes
        if rows.any():
            packed = replace(config, nodes=packed_nodes).take(rows)
            packed_s, compute_s[rows] = self.inner.times_s(packed)
            if self.model:
                step_s[rows] = packed_s + self.model.spreading_s(packed, config.nodes[rows])
            else:
                step_s[rows] = np.maximum(step_s[rows], packed_s)
        return step_s, compute_s

    def predict(self, config: ParallelConfig) -> Prediction:
        base = self.inner.predict(config)
        step_s, _ = self.times_s(config)
        # The interval keeps the fit's own low end, since spreading does help on some networks.
        low_s = np.minimum(base.low, base.low * step_s / base.step_time)
        basis, packed_nodes = base.basis, self.packing.nodes_for(config.gpus)
        basis[(config.nodes < packed_nodes) & (basis == "interpolated")] = "extrapolated"
        basis[(config.nodes > packed_nodes) & (basis != "transferred")] = "assumed"
        return Prediction(step_s, low_s, base.high * step_s / base.step_time, basis)
