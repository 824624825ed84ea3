"""Building a `Link` from timed collectives, and setting those beside what a fit implies."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, geometric_mean, median
from typing import NamedTuple

import numpy as np

from elastic.common.tables import Floats
from elastic.profiles.collectives import TimedKind, all_reduces_in
from elastic.profiles.equations import ring_factor
from elastic.profiles.link import BandwidthOnNodes, Link, hops
from elastic.profiles.measurements import AllReduce, MergedPoint
from elastic.profiles.model import ScalingModel
from elastic.profiles.parallel import ParallelConfig
from elastic.profiles.profile import Bandwidth

_LEAST_ERROR_FACTOR = 1.5  # in training, an all-reduce is cut into buckets and shares the GPU
_SMALLEST_SCORED_BYTES = 2**20


class AllReduceCurve(NamedTuple):
    """All-reduce time against message size, at one GPU and node count.

    An all-gather or a reduce-scatter is half of a ring all-reduce, so its times are doubled.
    """

    source: str
    gpus: int
    nodes: int
    sizes_bytes: Floats
    times_s: Floats
    is_ring: bool = False

    @property
    def hops(self) -> float:
        return float(hops(self.gpus, is_ring=self.is_ring))

    def latency_s(self) -> float:
        """The time of an empty message, from the line through the two smallest."""
        if len(self.times_s) < 2:
            return 0.0
        (small, large), (quick_s, slow_s) = self.sizes_bytes[:2], self.times_s[:2]
        return float(np.clip(quick_s - small * (slow_s - quick_s) / (large - small), 0, quick_s))

    def time_s(self, size_bytes: float) -> float:
        """The time of a message: interpolated, or past the largest, in proportion to its size."""
        if size_bytes > self.sizes_bytes[-1]:
            return float(self.times_s[-1] * size_bytes / self.sizes_bytes[-1])
        sizes, times_s = np.r_[0, self.sizes_bytes], np.r_[self.latency_s(), self.times_s]
        return float(np.interp(size_bytes, sizes, times_s))


def curves_of(
    timings: Iterable[AllReduce], source: str, kind: TimedKind = "all_reduce"
) -> list[AllReduceCurve]:
    """Group timings into a curve for each GPU and node count, taking the median of repeats."""
    repeats: dict[tuple[int, int], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for timing in timings:
        if timing.gpus > 1:
            repeats[timing.gpus, timing.nodes][timing.size_bytes].append(timing.time_s)
    curves = []
    for (gpus, nodes), by_size in repeats.items():
        sizes, times_s = np.array([(size, median(by_size[size])) for size in sorted(by_size)]).T
        times_s /= all_reduces_in(kind)
        curves.append(AllReduceCurve(source, gpus, nodes, sizes, times_s, kind != "all_reduce"))
    return curves


def link_from(curves: Sequence[AllReduceCurve], size_bytes: float) -> Link:
    """The link for messages of this size. The curves are all of one node, or all of several."""
    # Each node count keeps its own table, so only disagreement within one is an error.
    error = max(_left_out_error(same) or 0 for same in _by_nodes(curves).values())
    factor = max(_LEAST_ERROR_FACTOR, 1 + 2 * error)
    update = {"left_out_error": _left_out_error(curves), "doubt": factor}
    return _link(curves, size_bytes).model_copy(update=update)


def _left_out_error(curves: Sequence[AllReduceCurve]) -> float | None:
    """The mean of `curve_error`, as each curve is left out in turn. None if there is only one."""
    if len(curves) < 2:
        return None
    return fmean(curve_error(curve, [c for c in curves if c is not curve]) for curve in curves)


def curve_error(left_out: AllReduceCurve, others: Sequence[AllReduceCurve]) -> float:
    """The mean absolute error on one curve of a link built from others, from 1 MiB up."""
    config = ParallelConfig(left_out.gpus, left_out.nodes, 1).flattened()
    scored = left_out.sizes_bytes >= min(_SMALLEST_SCORED_BYTES, left_out.sizes_bytes[-1])
    return fmean(
        abs(_link(others, size).all_reduce_s(size, config)[0] / time_s - 1)
        for size, time_s in zip(left_out.sizes_bytes[scored], left_out.times_s[scored], strict=True)
    )


def _link(curves: Sequence[AllReduceCurve], size_bytes: float) -> Link:
    # The latency is the least of any curve's, so that the rest of each one's time is transfer.
    is_ring = all(curve.is_ring for curve in curves)
    curves = [curve._replace(is_ring=is_ring) for curve in curves]
    hop_s = min(min(c.latency_s(), c.time_s(size_bytes) / 2) / c.hops for c in curves)
    tables = [_table(same, size_bytes, hop_s) for same in _by_nodes(curves).values()]
    source = f"the link timed in {', '.join(dict.fromkeys(curve.source for curve in curves))}"
    link = Link.from_tables(tables, source, hop_s, _LEAST_ERROR_FACTOR)
    return link.model_copy(update={"is_ring": is_ring})


def _by_nodes(curves: Sequence[AllReduceCurve]) -> dict[int, list[AllReduceCurve]]:
    counts = sorted({curve.nodes for curve in curves})
    return {nodes: [curve for curve in curves if curve.nodes == nodes] for nodes in counts}


def _table(curves: Sequence[AllReduceCurve], size_bytes: float, hop_s: float) -> BandwidthOnNodes:
    """The bus bandwidths of curves that are all of one node count."""
    bandwidths = defaultdict(list)
    for curve in curves:
        transfer_s = curve.time_s(size_bytes) - hop_s * curve.hops
        sent_gb = ring_factor(curve.gpus) * size_bytes / 1e9
        bandwidths[curve.gpus / curve.nodes].append(sent_gb / transfer_s)
    per_node = tuple(sorted(bandwidths))
    return BandwidthOnNodes(
        nodes=curves[0].nodes,
        gpus_per_node=per_node,
        busbw_gb_per_s=tuple(geometric_mean(bandwidths[count]) for count in per_node),
    )


def fitted_bandwidths(
    model: ScalingModel,
    points: Sequence[MergedPoint],
    timings: Sequence[AllReduce],
    traffic_bytes: float,
) -> Iterator[Bandwidth]:
    """The bus bandwidth that a fit implies at the most GPUs measured: in one node, and across."""
    curves = {(curve.gpus, curve.nodes): curve for curve in curves_of(timings, "")}
    points = [p for p in points if p.basis == "measured" and p.replica_gpus == 1]
    inside = [p for p in points if p.gpus > 1 and p.nodes == 1]
    across = [p for p in points if p.nodes > 1]
    for group in filter(None, (inside, across)):
        # The smallest batch hides the least of the all-reduce.
        point = max(group, key=lambda p: (p.gpus, p.nodes, -p.local_batch))
        sent_gb = ring_factor(point.gpus) * traffic_bytes / 1e9
        curve = curves.get((point.gpus, point.nodes))
        yield Bandwidth(
            gpus=point.gpus,
            nodes=point.nodes,
            fitted_gb_per_s=sent_gb / float(model.network_s(point.config.flattened())[0]),
            timed_gb_per_s=sent_gb / curve.time_s(traffic_bytes) if curve else None,
        )
