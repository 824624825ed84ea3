"""Making jobs of a log's rows: parts of cards, requeued jobs, and jobs that never started."""

from collections import defaultdict
from dataclasses import replace
from functools import cache
from statistics import median_low

import numpy as np

from elastic.clusters.limits import Labels
from elastic.clusters.spec import ClusterSpec
from elastic.common.diagnostics import ASSUMPTION, WARNING, Diagnostic
from elastic.common.tables import Bools
from elastic.traces.trace import Trace

EARLIER_RUN = "an earlier run of a requeued job"


def as_replayed(trace: Trace, spec: ClusterSpec) -> Trace:
    """A copy in which a requeued job has one row, and parts of cards are counted in cards."""
    trace = with_shard_sizes(trace, spec)
    return _within_one_pool(_in_whole_cards(_with_runs_joined(trace, spec), spec), spec)


def with_shard_sizes(trace: Trace, spec: ClusterSpec) -> Trace:
    """A copy in which a job with shards has its share of a card, if its pools say what that is."""
    if trace.shards is None or not any(pool.shards_per_gpu for pool in spec.pools):
        return trace
    shares, partitions, types = (
        trace.card_shares(),
        trace.texts("partition"),
        trace.texts("gpu_type"),
    )
    for row in np.flatnonzero(trace.shards > 0):
        labels = Labels(partition=partitions[row], gpu_type=types[row])
        sizes = [p.shards_per_gpu for p in spec.pools if p.shards_per_gpu and p.serves(labels)]
        shares[row] = min(1, trace.shards[row] / min(sizes)) if sizes else 1
    notes = [one for one in trace.diagnostics if one.code != "traces.gpu_shards"]
    return replace(trace, card_share=shares, diagnostics=notes)


def with_unstarted_jobs(trace: Trace) -> Trace:
    """A copy in which each job that waited for GPUs in vain is one that then ran for no time.

    Where the log does not say what it asked for, that is taken to be as its user's usual job.
    """
    waited = trace.amounts("unstarted_wait_s") > 0
    if not waited.any():
        return trace
    gpus = trace.gpus.copy()
    has_requests = gpus[waited].any()  # if the log has such jobs' requests, a 0 is no GPU
    is_unknown = waited & np.isnan(trace.amounts("cpus")) & ~has_requests
    ran = trace.has_work()
    for columns in (("partition", "user"), ("partition",)):
        keys, sizes = list(zip(*map(trace.texts, columns), strict=True)), defaultdict(list)
        for row in np.flatnonzero(ran).tolist():
            sizes[keys[row]].append(trace.gpus[row])
        usual = {key: median_low(own) for key, own in sizes.items()}
        for row in np.flatnonzero(is_unknown).tolist():
            if keys[row] in usual:
                gpus[row], is_unknown[row] = usual[keys[row]], False
    if not (waited := waited & (gpus > 0)).any():
        return trace
    wait_s = np.where(waited, trace.amounts("unstarted_wait_s"), trace.amounts("logged_wait_s"))
    eligible_s = trace.eligible_time
    if eligible_s is not None:  # one that never became eligible was held all along
        eligible_s = np.where(waited, np.fmin(eligible_s, trace.submit_time + wait_s), eligible_s)
    note = Diagnostic("clusters.unstarted_jobs", ASSUMPTION, jobs=waited.sum())
    return replace(
        trace,
        gpus=gpus,
        duration=np.where(waited, 0, trace.duration),
        logged_wait_s=wait_s,
        eligible_time=eligible_s,
        left_out={why: rows & ~waited for why, rows in trace.left_out.items()},
        diagnostics=[*trace.diagnostics, note],
    )


def has_own_slices(trace: Trace, spec: ClusterSpec) -> Bools:
    """Whether each job asks for a type of MIG slice that the cluster has a pool of."""
    types = {pool.gpu_type.casefold() for pool in spec.pools if pool.card_share < 1}
    return np.array([name.casefold() in types for name in trace.texts("gpu_type")], bool)


def _in_whole_cards(trace: Trace, spec: ClusterSpec) -> Trace:
    """A copy in which slices that have no pool of their own take the cards that they add up to."""
    if trace.card_share is None:
        return trace
    cards, is_changed = trace.cards(), (trace.card_share < 1) & ~has_own_slices(trace, spec)
    fewest = np.fmax(np.ceil(cards - 1e-9), np.minimum(trace.amounts("nodes"), trace.gpus))
    gpus = np.where(is_changed, fewest, trace.gpus).astype(np.int64)
    return replace(trace, gpus=gpus, card_share=np.where(gpus > 0, cards / np.maximum(gpus, 1), 1))


def _within_one_pool(trace: Trace, spec: ClusterSpec) -> Trace:
    """A copy in which a job that ran across like pools fills the largest, for as many GPU-hours."""
    has_run_widely = (trace.amounts("nodes") > 1) & (trace.amounts("logged_wait_s") >= 0)
    rows = np.flatnonzero(has_run_widely & (trace.gpus > min(pool.gpus for pool in spec.pools)))
    if len(spec.pools) == 1 or not rows.size:
        return trace
    shares, partitions, types = np.ones(len(trace)), *map(trace.texts, ("partition", "gpu_type"))
    serving = cache(lambda labels: [pool for pool in spec.pools if pool.serves(labels)])
    for row in rows.tolist():
        pools = serving(Labels(partition=partitions[row], gpu_type=types[row]))
        sizes = [pool.gpus for pool in pools]
        are_alike = len({pool.gpu_type.casefold() for pool in pools}) == 1
        if are_alike and max(sizes) < trace.gpus[row] <= sum(sizes):
            shares[row] = max(sizes) / trace.gpus[row]
    if not (jobs := (shares < 1).sum()):
        return trace
    return replace(
        trace,
        gpus=np.rint(trace.gpus * shares).astype(np.int64),
        nodes=np.ceil(trace.amounts("nodes") * shares - 1e-9),
        cpus=None if trace.cpus is None else trace.cpus * shares,
        memory_gb=None if trace.memory_gb is None else trace.memory_gb * shares,
        duration=trace.duration / shares,
        time_limit=None if trace.time_limit is None else trace.time_limit / shares,
        diagnostics=[*trace.diagnostics, Diagnostic("clusters.wide_jobs", WARNING, jobs=jobs)],
    )


def _with_runs_joined(trace: Trace, spec: ClusterSpec) -> Trace:
    """A copy in which a requeued job's last row stands for it, from its first submission on.

    Where the cluster requeues such jobs, the replay makes the earlier runs by itself. A job begins
    again each time, unless its last run is shorter than an earlier one, which shows checkpoints.
    """
    is_earlier = trace.is_earlier_run() & trace.has_work()
    if trace.first_run is None or not is_earlier.any():
        return trace
    first, is_last = trace.first_run, ~trace.is_earlier_run()
    all_runs_s = np.bincount(first, np.nan_to_num(trace.duration), len(trace))[first]
    is_joined = is_last & (first != np.arange(len(trace)))
    longest_s = np.zeros(len(trace))
    np.fmax.at(longest_s, first, trace.duration)
    is_requeued = is_joined & is_requeued_by(spec, trace)
    begins_again = is_requeued & (trace.duration >= longest_s[first])
    is_joined_whole = is_joined & ~begins_again
    duration = np.where(is_joined_whole, all_runs_s, np.where(is_earlier, np.nan, trace.duration))
    origin = np.where(is_joined, first, np.arange(len(trace)))
    return replace(
        trace,
        submit_time=trace.submit_time[origin],
        eligible_time=None if trace.eligible_time is None else trace.eligible_time[origin],
        logged_wait_s=trace.amounts("logged_wait_s")[origin],
        duration=duration,
        elastic=np.where(begins_again, 0, trace.amounts("elastic"))
        if begins_again.any()
        else trace.elastic,
        has_checkpoints=is_requeued & ~begins_again,
        left_out={**trace.left_out, EARLIER_RUN: is_earlier},
    )


def is_requeued_by(spec: ClusterSpec, trace: Trace) -> Bools:
    """Whether each job is of a partition or a QOS that the cluster preempts and requeues."""
    is_requeued = np.zeros(len(trace), bool)
    for column, rules in (("partition", spec.partitions), ("qos", spec.qos)):
        names = {one.name.casefold() for one in rules if one.preempt == "requeue"}
        is_requeued |= np.array([name.casefold() in names for name in trace.texts(column)], bool)
    return is_requeued
