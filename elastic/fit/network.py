"""A network model from all-reduce timings."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, geometric_mean, median
from typing import NamedTuple

import numpy as np

from elastic.common.tables import Floats
from elastic.profiles.equations import ring_factor
from elastic.profiles.link import BandwidthOnNodes, Link
from elastic.profiles.measurements import AllReduce
from elastic.profiles.profile import layout_of

_LEAST_DOUBT = 1.5  # in training, the all-reduce is cut into buckets and shares the GPU
_SMALLEST_SCORED_BYTES = 2**20


class AllReduceCurve(NamedTuple):
    """All-reduce time against message size, at one GPU and node count."""

    source: str
    gpus: int
    nodes: int
    sizes_bytes: Floats
    times_s: Floats

    def latency_s(self) -> float:
        """Where the line through the two smallest messages meets size zero."""
        if len(self.times_s) < 2:
            return 0.0
        (small, large), (quick_s, slow_s) = self.sizes_bytes[:2], self.times_s[:2]
        return float(np.clip(quick_s - small * (slow_s - quick_s) / (large - small), 0, quick_s))

    def time_s(self, size_bytes: float) -> float:
        if size_bytes > self.sizes_bytes[-1]:
            return float(self.times_s[-1] * size_bytes / self.sizes_bytes[-1])
        sizes, times_s = np.r_[0, self.sizes_bytes], np.r_[self.latency_s(), self.times_s]
        return float(np.interp(size_bytes, sizes, times_s))


def curves_of(timings: Iterable[AllReduce], source: str) -> list[AllReduceCurve]:
    repeats: dict[tuple[int, int], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for timing in timings:
        if timing.gpus > 1:
            repeats[timing.gpus, timing.nodes][timing.size_bytes].append(timing.time_s)
    return [
        AllReduceCurve(
            source, *where, *np.array(sorted((s, median(t)) for s, t in by_size.items())).T
        )
        for where, by_size in repeats.items()
    ]


def link_from(curves: Sequence[AllReduceCurve], size_bytes: float) -> Link:
    """The link for messages of this size. The curves are all of one node, or all of several."""
    # That node counts differ is no doubt about those that were timed.
    error = max(left_out_error(same) or 0 for same in _by_nodes(curves).values())
    return _link(curves, size_bytes).model_copy(
        update={"left_out_error": left_out_error(curves), "doubt": max(_LEAST_DOUBT, 1 + 2 * error)}
    )


def left_out_error(curves: Sequence[AllReduceCurve]) -> float | None:
    """Mean absolute error on each curve in turn, from the others, over messages from 1 MiB up."""
    if len(curves) < 2:
        return None
    errors = [curve_error(curve, [c for c in curves if c is not curve]) for curve in curves]
    return fmean(errors)


def curve_error(left_out: AllReduceCurve, others: Sequence[AllReduceCurve]) -> float:
    at, _ = layout_of(left_out.gpus, left_out.nodes, 1)
    scored = left_out.sizes_bytes >= min(_SMALLEST_SCORED_BYTES, left_out.sizes_bytes[-1])
    return fmean(
        abs(_link(others, size).all_reduce_s(size, at)[0] / time_s - 1)
        for size, time_s in zip(left_out.sizes_bytes[scored], left_out.times_s[scored], strict=True)
    )


def _link(curves: Sequence[AllReduceCurve], size_bytes: float) -> Link:
    # The least, so that what remains of every curve's time is transfer.
    hop_s = min(min(c.latency_s(), c.time_s(size_bytes) / 2) / math.log2(c.gpus) for c in curves)
    tables = tuple(_table(same, size_bytes, hop_s) for same in _by_nodes(curves).values())
    fullest = max(tables, key=lambda table: len(table.gpus_per_node))
    return Link(
        source=f"the link timed in {', '.join(dict.fromkeys(curve.source for curve in curves))}",
        latency_s=hop_s,
        gpus_per_node=fullest.gpus_per_node,
        busbw_gb_per_s=fullest.busbw_gb_per_s,
        doubt=_LEAST_DOUBT,
        by_nodes=tables if len(tables) > 1 else (),
    )


def _by_nodes(curves: Sequence[AllReduceCurve]) -> dict[int, list[AllReduceCurve]]:
    counts = sorted({curve.nodes for curve in curves})
    return {nodes: [curve for curve in curves if curve.nodes == nodes] for nodes in counts}


def _table(curves: Sequence[AllReduceCurve], size_bytes: float, hop_s: float) -> BandwidthOnNodes:
    bandwidths = defaultdict(list)
    for curve in curves:
        transfer_s = curve.time_s(size_bytes) - hop_s * math.log2(curve.gpus)
        sent_gb = float(ring_factor(np.array(curve.gpus))) * size_bytes / 1e9
        bandwidths[curve.gpus / curve.nodes].append(sent_gb / transfer_s)
    per_node = tuple(sorted(bandwidths))
    return BandwidthOnNodes(
        nodes=curves[0].nodes,
        gpus_per_node=per_node,
        busbw_gb_per_s=tuple(geometric_mean(bandwidths[count]) for count in per_node),
    )
