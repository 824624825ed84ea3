"""A cluster's spec, from Slurm's own output where that is given, and otherwise from its log."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np

from elastic.clusters.eligibility import PoolEligibility
from elastic.clusters.from_slurm import Nodes, Site, read_nodes
from elastic.clusters.history import LoggedRuns
from elastic.clusters.inference import infer_limits, infer_outages, infer_pools, infer_preemption
from elastic.clusters.node_inference import NodeLog
from elastic.clusters.priority_inference import learn_priorities
from elastic.clusters.privacy import limits_without_users
from elastic.clusters.reservation_inference import infer_reservations
from elastic.clusters.spec import ClusterSpec, Outage, Pool
from elastic.common.defaults import GPUS_PER_NODE
from elastic.common.diagnostics import ASSUMPTION, WARNING, Diagnostic, sentences
from elastic.common.errors import InputError
from elastic.common.files import StrPath
from elastic.profiles.measurements import MAX_GPUS
from elastic.traces.trace import Trace


def describe_cluster(
    trace: Trace,
    *,
    gpus: int | None = None,
    gpus_per_node: int | None = None,
    sinfo: StrPath | None = None,
    sacctmgr: Sequence[StrPath] = (),
    config: StrPath | Sequence[StrPath] | None = None,
    cluster_name: str | None = None,
    timezone: str | None = None,
) -> ClusterSpec:
    """Describe the cluster that a log came from. What Slurm's output does not give is inferred.

    Args:
        trace: The log.
        gpus: The GPUs of all the pools. By default it is what the log's header says, or else each
            pool is as large as the log shows it.
        gpus_per_node: The GPUs of each node. By default it is inferred for each pool.
        sinfo: A file of the output of `sinfo -N -o '%N %P %G %c %m'`, which gives the pools.
        sacctmgr: Files of `sacctmgr -P show` for `assoc` and `qos`, which give the limits, and for
            `event` and `reservation`.
        config: Files of `scontrol show` for `config`, which gives the `slurm` policy's parameters,
            and for `partition` and `reservation`.
        cluster_name: The cluster to take, where sacctmgr lists several. By default, ClusterName.
        timezone: The zone of the dates in those files. By default it is UTC.

    Returns:
        The cluster. Each part that came from the log has `is_inferred` set.

    Raises:
        InputError: A file or a size is wrong, or nothing shows how large the cluster is.
    """
    check_size(gpus, gpus_per_node)
    if sinfo and (gpus or gpus_per_node):
        raise InputError("--sinfo gives the nodes. Leave out --gpus and --gpus-per-node.")
    configs = [config] if isinstance(config, str | PathLike) else config or ()
    site = Site(list(map(Path, sacctmgr)), list(map(Path, configs)), cluster_name)
    runs, notes = LoggedRuns.of(trace.in_window()), list(site.unmodelled())
    node_log = NodeLog(runs)
    nodes = read_nodes(Path(sinfo)) if sinfo else _nodes(runs, node_log, gpus, gpus_per_node)
    pools = nodes.pools
    if site.ignores_memory:
        pools = tuple(replace(pool, memory_gb_per_node=None) for pool in pools)

    last_s = (trace.epoch_s or 0) + np.fmax.reduce(np.r_[trace.submit_time, runs.end_s])
    reservations, drains = site.periods(nodes, timezone, float(last_s), notes)
    if ignored := [one for one in reservations if node_log.has_ignored(one, nodes)]:
        reservations = tuple(one for one in reservations if one not in ignored)
        names = sorted({one.name for one in ignored})
        notes.append(Diagnostic("clusters.reservation_not_kept", WARNING, names=names))
    if not site.has_reservations:
        reservations = tuple(infer_reservations(node_log, nodes))
    partitions, qos = site.partitions(), site.qos()
    if not (site.has_preemption or qos):
        preemptible, qos = infer_preemption(runs)
        partitions = tuple(
            {one.name.casefold(): one for one in (*partitions, *preemptible)}.values()
        )
    spec = ClusterSpec(
        pools,
        limits=site.limits(notes),
        slurm=site.settings(),
        partitions=partitions,
        qos=qos,
        reservations=reservations,
        drains=drains,
        name=site.name,
    )
    if runs.covers_most_jobs():
        spec = on_trace_clock(spec, trace)
        spec = replace(spec, outages=tuple(infer_outages(runs, spec)))
        if not site.has_limits:
            spec = replace(spec, limits=infer_limits(runs, spec))
        if not configs and (learned := learn_priorities(runs, spec)) and learned.is_convincing:
            spec = replace(spec, slurm=learned.settings)
            shares = {"accuracy": learned.accuracy, "by_age": learned.accuracy_by_age}
            notes.append(Diagnostic("clusters.learned_priorities", ASSUMPTION, **shares))
    else:
        notes.insert(0, Diagnostic("clusters.no_starts", WARNING))
    return with_dates(replace(spec, notes=tuple(sentences(notes))), trace)


def _nodes(
    runs: LoggedRuns, node_log: NodeLog, gpus: int | None, gpus_per_node: int | None
) -> Nodes:
    """The nodes that the log names, unless they go against its jobs or the sizes that are given."""
    if runs.covers_most_jobs() and node_log and (nodes := node_log.nodes()):
        spec = ClusterSpec(nodes.pools)
        holds_all = not PoolEligibility.of(runs.trace, spec).left_out
        is_sound = holds_all and gpus_per_node in (None, spec.gpus_per_node)
        if is_sound and gpus in (None, spec.gpus):
            return nodes
        # One pool can take any size, and keep what is known of its nodes.
        if is_sound and gpus and len(spec.pools) == 1:
            (pool,) = spec.resized(gpus).pools
            numbers = {name: own for name, own in nodes.numbers.items() if own[0] < pool.nodes}
            return Nodes((pool,), numbers)
    return Nodes(_pools(runs, gpus, gpus_per_node), {})


def _pools(runs: LoggedRuns, gpus: int | None, gpus_per_node: int | None) -> tuple[Pool, ...]:
    """The pools that the log shows or, if it has no starts, one pool of the given size."""
    gpus = gpus or runs.trace.stated_gpus()
    if runs.covers_most_jobs():
        pools = infer_pools(runs, gpus, gpus_per_node)
        if sum(pool.gpus for pool in pools) > MAX_GPUS:
            raise InputError(f"The log's jobs held over {MAX_GPUS:,} GPUs at once. Give --gpus.")
        return pools
    if not gpus:
        raise InputError(
            f"{runs.trace.source}: the log does not say when jobs started, so it does not show "
            "the cluster. Give --sinfo or --gpus, or export Start too."
        )
    return ClusterSpec.uniform(gpus, gpus_per_node or GPUS_PER_NODE).pools


def cluster_assumptions(spec: ClusterSpec, *, names_users: bool = False) -> Iterator[Diagnostic]:
    """The pools and the rules that a replay on this cluster takes for granted."""
    pools = list(map(_pool_in_words, spec.pools))
    tiers = [
        f"{one.name} {one.priority_tier}" + (f" (preempted: {one.preempt})" if one.preempt else "")
        for one in spec.partitions
    ]
    preempting = [
        f"{one.name} over {' and '.join(one.preempts)}" for one in spec.qos if one.preempts
    ]
    names = list(dict.fromkeys(one.name for one in spec.reservations))
    limits = list(map(str, spec.limits)) if names_users else limits_without_users(spec.limits)
    down_h = sum(one.end_s - one.start_s for one in spec.outages) / 3600
    for code, parts, figures in (
        ("clusters.pools", spec.pools, {"pools": pools}),
        ("clusters.limits", spec.limits, {"limits": limits}),
        ("clusters.outages", spec.outages, {"outages": len(spec.outages), "hours": down_h}),
        ("clusters.partitions", spec.partitions, {"partitions": tiers}),
        ("clusters.qos", spec.qos, {"qos": preempting}),
        (
            "clusters.reservations",
            spec.reservations,
            {"names": names, "hours": _node_hours(spec.reservations)},
        ),
        (
            "clusters.drains",
            spec.drains,
            {"count": len(spec.drains), "hours": _node_hours(spec.drains)},
        ),
    ):
        if parts:
            is_inferred = any(one.is_inferred for one in parts)
            yield Diagnostic(code, ASSUMPTION, is_inferred=is_inferred, **figures)


def _pool_in_words(pool: Pool) -> str:
    cpus = f", with {pool.cpus_per_node:,} CPUs" if pool.cpus_per_node else ""
    memory = ""
    if pool.memory_gb_per_node:
        memory = f"{' and' if cpus else ', with'} {pool.memory_gb_per_node:,.0f} GB"
    unit = "slices" if pool.card_share < 1 else "GPUs"
    return f"{pool.name} ({pool.gpus:,} {unit}, {pool.gpus_per_node} a node{cpus}{memory})"


def _node_hours(periods: Sequence[Outage]) -> float:
    return sum((one.end_s - one.start_s) * len(one.nodes) for one in periods) / 3600


def check_size(gpus: int | None, gpus_per_node: int | None) -> None:
    """Raise an `InputError` if a size that the user gave is out of range."""
    for option, count in (("--gpus", gpus), ("--gpus-per-node", gpus_per_node)):
        if count is not None and not 1 <= count <= MAX_GPUS:
            raise InputError(f"{option} must be from 1 to {MAX_GPUS:,}, not {count}.")


def with_dates(spec: ClusterSpec, trace: Trace) -> ClusterSpec:
    """A copy whose periods are moved from the trace's own clock to dates, if the trace has any."""
    if trace.epoch_s is None:
        return spec
    return spec.with_periods(partial(_moved, by_s=trace.epoch_s, is_dated=True))


def on_trace_clock(spec: ClusterSpec, trace: Trace) -> ClusterSpec:
    """A copy whose dated periods are moved to the trace's own clock."""
    if not any(one.is_dated for one in spec.periods):
        return spec
    if trace.epoch_s is None:
        raise InputError(
            f"The cluster's outages or reservations have dates, and {trace.source} has none. "
            "Give their start and end as seconds on the log's own clock."
        )
    return spec.with_periods(partial(_moved, by_s=-trace.epoch_s, is_dated=False))


def _moved(outage: Outage, by_s: float, is_dated: bool) -> Outage:
    if outage.is_dated == is_dated:
        return outage
    start_s, end_s = outage.start_s + by_s, outage.end_s + by_s
    return replace(outage, start_s=start_s, end_s=end_s, is_dated=is_dated)
