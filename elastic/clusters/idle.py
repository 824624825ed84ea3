"""The GPUs that stood idle within each job's reach, by the log's own record."""

from collections.abc import Iterable, Iterator

import numpy as np

from elastic.clusters.record import LoggedRuns
from elastic.clusters.seating import Seating
from elastic.clusters.spec import ClusterSpec
from elastic.common.tables import Ints
from elastic.traces.steps import Steps


def idle_by_reach(
    record: LoggedRuns, spec: ClusterSpec, seating: Seating | None = None
) -> Iterator[tuple[Ints, Steps]]:
    """For each set of pools that jobs may use: those jobs' places, and its idle GPUs over time."""
    seating = seating or Seating.of(record.trace, spec)
    reaches = list(dict.fromkeys(seat.pools for seat in seating.seats))
    reach_of = np.array([reaches.index(seat.pools) for seat in seating.seats])
    reach_of = reach_of[seating.of_row[record.rows]]
    for at, pools in enumerate(reaches):
        if not pools or not (jobs := np.flatnonzero(reach_of == at)).size:
            continue
        inside = np.array([bool(other) and set(other) <= set(pools) for other in reaches])[reach_of]
        yield jobs, in_service(record, spec, pools).less(record.held(inside))


def in_service(record: LoggedRuns, spec: ClusterSpec, pools: Iterable[int]) -> Steps:
    """These pools' GPUs that no outage took, for as long as the log lasts."""
    sizes, ranges = spec.node_sizes(), spec.node_ranges()
    own = {node for pool in pools for node in ranges[pool]}
    spans = [
        (record.ready_s.min(), record.end_s.max(), sum(sizes[node] for node in own)),
        *(
            (one.start_s, one.end_s, -sum(sizes[node] for node in own.intersection(one.nodes)))
            for one in spec.outages
        ),
    ]
    return Steps.summing(*np.array(spans, float).T)
