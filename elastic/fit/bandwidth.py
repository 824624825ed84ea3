"""The bandwidth that a fit implies, for setting beside what the network should give."""

from collections.abc import Iterator, Sequence

from elastic.fit.network import curves_of
from elastic.profiles.equations import ring_factor
from elastic.profiles.measurements import AllReduce
from elastic.profiles.model import ScalingModel
from elastic.profiles.profile import Bandwidth, MergedPoint, layout_of


def bandwidths(
    model: ScalingModel,
    points: Sequence[MergedPoint],
    timings: Sequence[AllReduce],
    traffic_bytes: float,
) -> Iterator[Bandwidth]:
    curves = {(curve.gpus, curve.nodes): curve for curve in curves_of(timings, "")}
    for is_across in (False, True):
        if mine := [p for p in points if p.gpus > 1 and (p.nodes > 1) == is_across]:
            # The smallest batch hides the least of it.
            point = max(mine, key=lambda p: (p.gpus, p.nodes, -p.local_batch))
            at, _ = layout_of(point.gpus, point.nodes, point.local_batch)
            sent_gb = float(ring_factor(at.gpus)[0]) * traffic_bytes / 1e9
            curve = curves.get((point.gpus, point.nodes))
            yield Bandwidth(
                gpus=point.gpus,
                nodes=point.nodes,
                fitted_gb_per_s=sent_gb / float(model.network_s(at)[0]),
                timed_gb_per_s=sent_gb / curve.time_s(traffic_bytes) if curve else None,
            )
