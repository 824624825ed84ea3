"""A cluster's spec, from Slurm's own output where that is given, and otherwise from its log."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from elastic.clusters.from_slurm import read_pools, read_site
from elastic.clusters.history import LoggedRuns
from elastic.clusters.inference import infer_limits, infer_outages, infer_pools
from elastic.clusters.privacy import limits_without_users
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
    config: StrPath | None = None,
) -> ClusterSpec:
    """Describe the cluster that a log came from. What Slurm's output does not give is inferred.

    Args:
        trace: The log.
        gpus: The GPUs of all the pools. By default it is what the log's header says, or else each
            pool is as large as its busiest moment.
        gpus_per_node: The GPUs of each node. By default it is inferred for each pool.
        sinfo: A file of the output of `sinfo -N -o '%N %P %G'`, which gives the pools.
        sacctmgr: Files of `sacctmgr -P show assoc` or `show qos`, which give the limits.
        config: A file of `scontrol show config`, which gives the `slurm` policy's parameters.

    Returns:
        The cluster. Each part that came from the log has `is_inferred` set.

    Raises:
        InputError: A file or a size is wrong, or nothing shows how large the cluster is.
    """
    check_size(gpus, gpus_per_node)
    if sinfo and (gpus or gpus_per_node):
        raise InputError("--sinfo gives the nodes. Leave out --gpus and --gpus-per-node.")
    runs = LoggedRuns.of(trace.in_window())
    spec = ClusterSpec(read_pools(Path(sinfo)) if sinfo else _pools(runs, gpus, gpus_per_node))
    limits, settings, notes = read_site(list(map(Path, sacctmgr)), Path(config) if config else None)
    if runs.covers_most_jobs():
        spec = replace(spec, outages=tuple(infer_outages(runs, spec)))
        if not sacctmgr:
            limits = infer_limits(runs, spec)
    else:
        notes.insert(0, Diagnostic("clusters.no_starts", WARNING))
    spec = replace(spec, limits=limits, slurm=settings, notes=tuple(sentences(notes)))
    return with_dates(spec, trace)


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
    """The pools, limits and outages that a replay on this cluster takes for granted."""
    pools = [f"{one.name} ({one.gpus:,} GPUs, {one.gpus_per_node} a node)" for one in spec.pools]
    limits = list(map(str, spec.limits)) if names_users else limits_without_users(spec.limits)
    down_h = sum(one.end_s - one.start_s for one in spec.outages) / 3600
    for code, parts, figures in (
        ("clusters.pools", spec.pools, {"pools": pools}),
        ("clusters.limits", spec.limits, {"limits": limits}),
        ("clusters.outages", spec.outages, {"outages": len(spec.outages), "hours": down_h}),
    ):
        if parts:
            is_inferred = any(one.is_inferred for one in parts)
            yield Diagnostic(code, ASSUMPTION, is_inferred=is_inferred, **figures)


def check_size(gpus: int | None, gpus_per_node: int | None) -> None:
    """Raise an `InputError` if a size that the user gave is out of range."""
    for option, count in (("--gpus", gpus), ("--gpus-per-node", gpus_per_node)):
        if count is not None and not 1 <= count <= MAX_GPUS:
            raise InputError(f"{option} must be from 1 to {MAX_GPUS:,}, not {count}.")


def with_dates(spec: ClusterSpec, trace: Trace) -> ClusterSpec:
    """A copy whose outages are moved from the trace's own clock to dates, if the trace has any."""
    if trace.epoch_s is None:
        return spec
    return replace(spec, outages=tuple(_moved(one, trace.epoch_s, True) for one in spec.outages))


def on_trace_clock(spec: ClusterSpec, trace: Trace) -> ClusterSpec:
    """A copy whose dated outages are moved to the trace's own clock."""
    if not any(one.is_dated for one in spec.outages):
        return spec
    if trace.epoch_s is None:
        raise InputError(
            f"The cluster's outages have dates, and {trace.source} has none. Give their start "
            "and end as seconds on the log's own clock."
        )
    outages = (_moved(one, -trace.epoch_s, False) if one.is_dated else one for one in spec.outages)
    return replace(spec, outages=tuple(outages))


def _moved(outage: Outage, by_s: float, is_dated: bool) -> Outage:
    start_s, end_s = outage.start_s + by_s, outage.end_s + by_s
    return replace(outage, start_s=start_s, end_s=end_s, is_dated=is_dated)
