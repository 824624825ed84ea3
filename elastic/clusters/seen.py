"""How much of each pool a log shows in use. Where the other GPUs are, it cannot tell."""

import numpy as np

from elastic.clusters.record import LoggedRuns
from elastic.clusters.seating import Seating
from elastic.clusters.spec import ClusterSpec

_OVERLAP_S = 1.0  # a log's whole seconds can make one job start before the last has ended


def seen_sizes(record: LoggedRuns, spec: ClusterSpec, seating: Seating | None = None) -> list[int]:
    """For each pool, the whole nodes that hold the busiest moment of the jobs that may use it."""
    seating = seating or Seating.of(record.trace, spec)
    seats, sizes = seating.of_row[record.rows], []
    job_nodes = np.nan_to_num(record.trace.amounts("nodes")[record.rows])
    for at, pool in enumerate(spec.pools):
        jobs = np.array([at in seat.pools + seat.overflow for seat in seating.seats])[seats]
        nodes = 0
        if jobs.any():
            peak = max(record.held(jobs).peak(_OVERLAP_S), record.gpus[jobs].max())
            nodes = int(max(-(-peak // pool.gpus_per_node), job_nodes[jobs].max()))
        sizes.append(min(pool.gpus, nodes * pool.gpus_per_node))
    return sizes
