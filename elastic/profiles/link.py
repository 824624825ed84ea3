"""The network model: a collective's time, from a link's latency and bus bandwidth."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from elastic.common.tables import Floats
from elastic.profiles.collectives import CollectiveKind, all_reduces_in
from elastic.profiles.documents import Record, is_increasing
from elastic.profiles.equations import ring_factor
from elastic.profiles.parallel import Numbers, ParallelConfig

# A link's error grows as this power of the ratio to the nearest node count that was timed.
_NODE_ERROR_EXPONENT = 0.25


class BandwidthTable(Record):
    """Bus bandwidth by the GPUs on each node, since more GPUs may bring more network cards."""

    gpus_per_node: tuple[PositiveFloat, ...] = Field(min_length=1)
    busbw_gb_per_s: tuple[PositiveFloat, ...]

    @model_validator(mode="after")
    def _check_table(self) -> Self:
        if not is_increasing(self.gpus_per_node):
            raise ValueError("gpus_per_node must increase")
        if len(self.gpus_per_node) != len(self.busbw_gb_per_s):
            raise ValueError("there must be one bandwidth for each of gpus_per_node")
        return self

    def clip(self, per_node: Floats) -> Floats:
        """The nearest counts of GPUs a node that lie within the table."""
        return np.clip(per_node, self.gpus_per_node[0], self.gpus_per_node[-1])

    def log_distance(self, per_node: Floats) -> Numbers:
        """How far counts of GPUs a node lie outside the table, as the log of a ratio."""
        return np.abs(np.log(per_node / self.clip(per_node)))

    def log_busbw(self, per_node: Floats) -> Floats:
        """Log bandwidth, interpolated log-log. Past either end its trend goes on, up to linear."""
        x = np.log(per_node)
        known_x, known_y = np.log([self.gpus_per_node, self.busbw_gb_per_s])
        y: Floats = np.interp(x, known_x, known_y)
        if len(known_x) > 1:
            slopes = np.clip(np.diff(known_y) / np.diff(known_x), -1, 1)
            y += slopes[0] * np.minimum(x - known_x[0], 0)
            y += slopes[-1] * np.maximum(x - known_x[-1], 0)
        return y


class BandwidthOnNodes(BandwidthTable):
    """The bandwidths that were timed at one count of nodes."""

    nodes: PositiveInt


class Link(BandwidthTable):
    """The connection between GPUs, either inside a node or across nodes."""

    source: str
    """Where its figures come from, as a phrase for reports."""
    latency_s: NonNegativeFloat
    """The latency of each of an all-reduce's `hops`."""
    is_ring: bool = False
    """Whether it was timed by all-gathers or reduce-scatters, which go round a ring, not a tree."""
    doubt: float = Field(ge=1)
    """The factor by which a time within the table may be wrong, either way."""
    left_out_error: float | None = None
    """With several sets of timings: the mean error on each, when built from the others."""
    by_nodes: tuple[BandwidthOnNodes, ...] = ()
    """A table for each node count, if several were timed. The link's own is the fullest of them."""

    @model_validator(mode="after")
    def _check_nodes(self) -> Self:
        counts = [table.nodes for table in self.by_nodes]
        if len(counts) == 1 or not is_increasing(counts):
            raise ValueError("by_nodes must have two or more node counts, which increase")
        return self

    @classmethod
    def from_tables(
        cls, tables: Sequence[BandwidthOnNodes], source: str, latency_s: float, doubt: float
    ) -> Self:
        """The link that has these tables, one for each node count, in increasing order."""
        fullest = max(tables, key=lambda table: len(table.gpus_per_node))
        return cls(
            source=source,
            latency_s=latency_s,
            gpus_per_node=fullest.gpus_per_node,
            busbw_gb_per_s=fullest.busbw_gb_per_s,
            doubt=doubt,
            by_nodes=tuple(tables) if len(tables) > 1 else (),
        )

    def all_reduce_s(
        self, size_bytes: Numbers, config: ParallelConfig, ranks: Numbers = None
    ) -> Numbers:
        """An all-reduce's time on n ranks: latency * hops + 2 (n - 1) / n * bytes / bandwidth.

        The bandwidth is that of all the GPUs of `config`. By default those are the `ranks`.
        """
        ranks = config.gpus if ranks is None else ranks
        busbw_bytes_per_s = 1e9 * np.exp(self._log_busbw_at(config))
        transfer_s = ring_factor(ranks) * size_bytes / busbw_bytes_per_s
        return self.latency_s * hops(ranks, is_ring=self.is_ring) + transfer_s

    def collective_s(
        self,
        kind: CollectiveKind,
        size_bytes: Numbers,
        group: ParallelConfig,
        gpus_per_node: Numbers,
    ) -> Numbers:
        """The time of a collective over each row's `group`, in a job with so many GPUs on a node.

        The job's other groups run theirs at the same time. Across nodes, they share the bandwidth.
        """
        ranks, is_across = group.gpus, group.nodes > 1
        # An all-to-all has no ring, so each GPU's bytes leave the node by themselves.
        senders = 1 if kind == "all_to_all" else group.gpus_per_node
        size_bytes = size_bytes * np.where(is_across, np.maximum(1, gpus_per_node / senders), 1)
        if kind in ("broadcast", "reduce", "send"):  # the whole buffer crosses each link
            size_bytes = size_bytes * ranks / np.maximum(ranks - 1, 1)
        job = replace(group, gpus=np.where(is_across, gpus_per_node * group.nodes, ranks))
        return all_reduces_in(kind) * self.all_reduce_s(size_bytes, job, ranks)

    def faster_by(self, factor: float) -> Self:
        """A link with the same latency, and so many times the bandwidth."""
        busbw = tuple(factor * gb_per_s for gb_per_s in self.busbw_gb_per_s)
        return self.model_copy(update={"busbw_gb_per_s": busbw, "by_nodes": ()})

    def error_factor(self, config: ParallelConfig) -> Numbers:
        """The factor by which `all_reduce_s` may be wrong, which grows outside the tables."""
        per_node = config.gpus_per_node
        distances = [
            table.log_distance(per_node)
            + _NODE_ERROR_EXPONENT * np.abs(np.log(config.nodes / table.nodes))
            for table in self.by_nodes
        ]
        distance = np.min(distances, axis=0) if distances else self.log_distance(per_node)
        # Bandwidth may follow the GPUs a node across nodes, and does so less inside one.
        return self.doubt * np.exp(np.where(config.nodes > 1, distance, distance / 2))

    def _log_busbw_at(self, config: ParallelConfig) -> Numbers:
        """Log bandwidth, interpolated between node counts. Past the last, only a fall goes on."""
        per_node = config.gpus_per_node
        if not self.by_nodes:
            return self.log_busbw(per_node)
        by_table = []
        for table in self.by_nodes:  # beyond its own ends, each has the fullest table's shape
            end = table.clip(per_node)
            by_table.append(table.log_busbw(end) + self.log_busbw(per_node) - self.log_busbw(end))
        counts = [table.nodes for table in self.by_nodes]
        within = np.sum(log_interpolation_weights(config.nodes, counts) * by_table, axis=0)
        known_x = np.log(counts)
        slope = np.clip((by_table[-1] - by_table[-2]) / (known_x[-1] - known_x[-2]), -1, 0)
        return within + slope * np.maximum(np.log(config.nodes) - known_x[-1], 0)


def hops(ranks: Numbers, *, is_ring: bool) -> Numbers:
    """The latencies that an all-reduce pays in turn: twice round a ring, or a tree's depth."""
    return 2 * (ranks - 1) if is_ring else np.log2(ranks)


def log_interpolation_weights(values: Floats, knots: Sequence[int]) -> Floats:
    """A row for each knot: its weight in interpolating at each value, along the logarithm."""
    return np.array([np.interp(np.log(values), np.log(knots), one) for one in np.eye(len(knots))])
