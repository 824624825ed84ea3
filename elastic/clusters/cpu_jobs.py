"""Which of a log's jobs have no GPU, and yet share nodes or limits with those that do."""

from functools import cache

import numpy as np

from elastic.clusters.limits import Labels, LimitIndex
from elastic.clusters.spec import ClusterSpec
from elastic.common.tables import Ints
from elastic.sites.slurm.hostlist import expand_hostlist
from elastic.traces.steps import Steps
from elastic.traces.trace import Trace, grouping_by

_MOST_OVERUSE = 1.05  # of the pools' CPUs. A partition whose jobs held more has other nodes too


def cpu_jobs_by_pools(trace: Trace, spec: ClusterSpec) -> dict[tuple[int, ...], Ints]:
    """The rows of the CPU-only jobs that share GPU nodes, by the pools that they may use.

    With a list of nodes, those are the jobs that ran where GPU jobs did. Otherwise they are the
    jobs of a partition that a pool names, or that GPU jobs use too.
    """
    counting = [at for at, p in enumerate(spec.pools) if p.cpus_per_node or p.memory_gb_per_node]
    if not counting:
        return {}
    is_cpu_only = trace.has_work() & (trace.gpus == 0) & (trace.duration > 0)
    is_cpu_only &= (trace.amounts("cpus") > 0) | (trace.amounts("memory_gb") > 0)
    if trace.node_list and is_cpu_only.any():
        lists = np.array(trace.node_list, object)
        gpu_nodes = {node for text in set(lists[trace.gpus > 0]) for node in expand_hostlist(text)}
        elsewhere = {text for text in set(lists) if gpu_nodes.isdisjoint(expand_hostlist(text))}
        is_cpu_only &= np.array([text not in elsewhere for text in lists])

    found: dict[tuple[int, ...], Ints] = {}
    partitions = grouping_by(trace, "partition")
    named = {name.casefold() for pool in spec.pools for name in pool.partitions}
    for group, name in enumerate(partitions.names):
        own, labels = partitions.of_row == group, Labels(partition=name)
        rows = np.flatnonzero(own & is_cpu_only)
        pools = tuple(at for at in counting if spec.pools[at].serves(labels))
        if not (rows.size and pools):
            continue
        is_gpu_partition = name.casefold() in named or (trace.gpus[own] > 0).any()
        if trace.node_list or (is_gpu_partition and _could_have_run_on(trace, rows, spec, pools)):
            found[pools] = np.r_[found.get(pools, rows[:0]), rows]
    return found


def cpu_jobs_under_limits(trace: Trace, spec: ClusterSpec) -> dict[Labels, list[int]]:
    """The rows of the CPU-only jobs that count towards a limit on running jobs, by their labels."""
    limits = [limit for limit in spec.limits if limit.counts_cpu_jobs]
    rows = np.flatnonzero(trace.has_work() & (trace.gpus == 0) & (trace.duration > 0))
    if not (limits and rows.size):
        return {}
    shares_of, found = cache(LimitIndex(limits).charged_shares_of), dict[Labels, list[int]]()
    columns = list(map(trace.texts, Labels._fields))
    for row in rows.tolist():
        labels = Labels(*(column[row] for column in columns))
        if shares_of(labels):
            found.setdefault(labels, []).append(row)
    return found


def _could_have_run_on(trace: Trace, rows: Ints, spec: ClusterSpec, pools: tuple[int, ...]) -> bool:
    """Whether these pools have as many CPUs as the jobs held at once, if the log shows that."""
    start_s = (trace.submit_time + trace.amounts("logged_wait_s"))[rows]
    cpus = sum(spec.pools[at].nodes * (spec.pools[at].cpus_per_node or np.inf) for at in pools)
    if np.isnan(start_s).any():
        return True
    held = Steps.summing(
        start_s, start_s + trace.duration[rows], np.nan_to_num(trace.amounts("cpus")[rows])
    )
    return bool(held.peak(1.0) <= _MOST_OVERUSE * cpus)
