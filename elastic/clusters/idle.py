"""The GPUs that stood idle within each job's reach, by the log's own record."""

from collections.abc import Iterator

import numpy as np

from elastic.clusters.record import LoggedRuns
from elastic.clusters.seating import Seating
from elastic.sched.spec import ClusterSpec
from elastic.tables import Ints
from elastic.traces.steps import Steps


def idle_by_reach(record: LoggedRuns, spec: ClusterSpec) -> Iterator[tuple[Ints, Steps]]:
    """For each set of pools that jobs may use: those jobs' places, and its idle GPUs over time."""
    seating = Seating.of(record.trace, spec)
    reaches = list(dict.fromkeys(seat.pools for seat in seating.seats))
    reach_of = np.array([reaches.index(seat.pools) for seat in seating.seats])
    reach_of = reach_of[seating.of_row[record.rows]]
    sizes, ranges = spec.node_sizes(), spec.node_ranges()
    for at, pools in enumerate(reaches):
        if not pools or not (jobs := np.flatnonzero(reach_of == at)).size:
            continue
        inside = np.array([bool(other) and set(other) <= set(pools) for other in reaches])[reach_of]
        own = {node for pool in pools for node in ranges[pool]}
        spans = [
            (record.ready_s.min(), record.end_s.max(), sum(sizes[node] for node in own)),
            *(
                (one.start_s, one.end_s, -sum(sizes[node] for node in own.intersection(one.nodes)))
                for one in spec.outages
            ),
        ]
        held = record.start_s[inside], record.end_s[inside], -record.gpus[inside]
        yield jobs, Steps.summing(*np.hstack([np.array(spans).T, held]))
