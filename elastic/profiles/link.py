"""The all-reduce time that a profile assumes where the model itself was not measured."""

from itertools import pairwise
from typing import Self

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from elastic.common.tables import Floats
from elastic.profiles.documents import Record
from elastic.profiles.equations import Layout, ring_factor

_DOUBT_BY_NODES = 0.25  # its exponent, in the ratio to the nearest node count that was timed


class BandwidthTable(Record):
    gpus_per_node: tuple[PositiveFloat, ...] = Field(min_length=1)
    busbw_gb_per_s: tuple[PositiveFloat, ...]
    """One for each of `gpus_per_node`: more GPUs a node may bring more network cards."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if list(self.gpus_per_node) != sorted(set(self.gpus_per_node)):
            raise ValueError("gpus_per_node must increase")
        if len(self.gpus_per_node) != len(self.busbw_gb_per_s):
            raise ValueError("there must be one bandwidth for each of gpus_per_node")
        return self

    def nearest(self, per_node: Floats) -> Floats:
        """The closest GPUs a node that lie within the table."""
        return np.clip(per_node, self.gpus_per_node[0], self.gpus_per_node[-1])

    def log_busbw(self, per_node: Floats) -> Floats:
        """Log-log interpolation. Outside the table the end's trend goes on, at most linearly."""
        x = np.log(per_node)
        known_x, known_y = np.log([self.gpus_per_node, self.busbw_gb_per_s])
        y: Floats = np.interp(x, known_x, known_y)
        if len(known_x) > 1:
            slopes = np.clip(np.diff(known_y) / np.diff(known_x), -1, 1)
            y += slopes[0] * np.minimum(x - known_x[0], 0)
            y += slopes[-1] * np.maximum(x - known_x[-1], 0)
        return y


class BandwidthOnNodes(BandwidthTable):
    nodes: PositiveInt


class Link(BandwidthTable):
    """time = latency_s * log2(gpus) + 2 (gpus - 1) / gpus * bytes / bus bandwidth."""

    source: str
    latency_s: NonNegativeFloat
    doubt: float = Field(ge=1)
    """The factor by which the time may be wrong, either way."""
    left_out_error: float | None = None
    """With several sets of timings: the mean error on each, when built from the others."""
    by_nodes: tuple[BandwidthOnNodes, ...] = ()
    """If several node counts were timed. The link's own table is then the fullest of these."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        counts = [table.nodes for table in self.by_nodes]
        if len(counts) == 1 or any(a >= b for a, b in pairwise(counts)):
            raise ValueError("by_nodes must have two or more node counts, which increase")
        return self

    def all_reduce_s(self, size_bytes: float, at: Layout) -> Floats:
        log_busbw = self._log_busbw_by_nodes(at) if self.by_nodes else self.log_busbw(at.per_node)
        transfer_s = ring_factor(at.gpus) * size_bytes / (1e9 * np.exp(log_busbw))
        time_s: Floats = self.latency_s * np.log2(at.gpus) + transfer_s
        return time_s

    def doubt_at(self, at: Layout) -> Floats:
        """More doubt outside the table: across nodes, bandwidth may follow the GPUs a node."""
        distance = np.abs(np.log(at.per_node / self.nearest(at.per_node)))
        if self.by_nodes:
            distance = np.min(
                [
                    np.abs(np.log(at.per_node / table.nearest(at.per_node)))
                    + _DOUBT_BY_NODES * np.abs(np.log(at.nodes / table.nodes))
                    for table in self.by_nodes
                ],
                axis=0,
            )
        doubt: Floats = self.doubt * np.exp(np.where(at.nodes > 1, distance, distance / 2))
        return doubt

    def _log_busbw_by_nodes(self, at: Layout) -> Floats:
        """Log-log between the node counts. Past the last, a fall goes on and a rise does not."""
        on_each = []
        for table in self.by_nodes:  # beyond its own ends, each has the fullest table's shape
            end = table.nearest(at.per_node)
            on_each.append(table.log_busbw(end) + self.log_busbw(at.per_node) - self.log_busbw(end))
        x, known_x = np.log(at.nodes), np.log([table.nodes for table in self.by_nodes])
        weights = [np.interp(x, known_x, one) for one in np.eye(len(known_x))]
        slope = np.clip((on_each[-1] - on_each[-2]) / (known_x[-1] - known_x[-2]), -1, 0)
        y: Floats = np.sum(np.multiply(weights, on_each), axis=0)
        y += slope * np.maximum(x - known_x[-1], 0)
        return y
