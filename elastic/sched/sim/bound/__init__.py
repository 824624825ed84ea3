"""A proved floor under the average completion time of any schedule."""

from typing import NamedTuple

import numpy as np

from elastic.clusters.spec import ClusterSpec
from elastic.common.diagnostics import WARNING, Diagnostic
from elastic.common.tables import Bools
from elastic.sched.sim.bound.fastest import Fastest
from elastic.sched.sim.bound.pricing import Group, priced_total_s
from elastic.sched.sim.workload import Arrivals

MOST_PRICED_JOBS = 1000
MOST_PRICED_KINDS = 100
TOO_LARGE = Diagnostic("sim.simple_bound", WARNING, jobs=MOST_PRICED_JOBS, kinds=MOST_PRICED_KINDS)


class Bound(NamedTuple):
    jct_s: float
    alone_s: float
    """The simple bound, in which each job has the cluster to itself."""
    is_simple: bool


def lower_bound(arrivals: Arrivals, spec: ClusterSpec, counted: Bools, interval_s: float) -> Bound:
    """Over the `counted` jobs, of which there must be some."""
    trace, rows = arrivals.trace, arrivals.rows[counted]
    kind_of_job, length_s = arrivals.kind_of_job[counted], arrivals.length_s[counted]
    start_s = trace.ready_s()[rows]
    if interval_s:
        start_s = np.ceil(start_s / interval_s - 1e-6) * interval_s
    start_s = start_s + arrivals.restart_delay_s()[counted]

    fastest, groups = Fastest(spec), dict[bytes, Group]()
    for at in np.unique(kind_of_job).tolist():
        kind, own = arrivals.kinds[at], kind_of_job == at
        ways, samples = fastest.ways_of(kind), length_s[own] / kind.pace.requested_sample_s
        key = b"".join(part.tobytes() for part in ways)
        groups[key] = groups.get(key, Group(ways)).with_jobs(start_s[own], samples)

    lead_s = float(np.mean(start_s - trace.submit_time[rows]))
    alone_s = lead_s + sum(float(one.alone_s.sum()) for one in groups.values()) / len(rows)
    if len(rows) > MOST_PRICED_JOBS or len(groups) > MOST_PRICED_KINDS:
        return Bound(alone_s, alone_s, is_simple=True)
    total_s = priced_total_s(list(groups.values()), [pool.gpus for pool in spec.pools])
    return Bound(max(alone_s, lead_s + total_s / len(rows)), alone_s, is_simple=False)
