"""A cluster's spec, from Slurm's own output where that is given, and otherwise from its log."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from elastic.clusters import from_slurm
from elastic.clusters.inferred_limits import infer_limits
from elastic.clusters.inferred_pools import infer_pools
from elastic.clusters.privacy import without_users
from elastic.clusters.record import LoggedRuns
from elastic.clusters.spec import ClusterSpec, Outage, Pool
from elastic.common.defaults import GPUS_PER_NODE
from elastic.common.diagnostics import ASSUMPTION, WARNING, Diagnostic, sentences
from elastic.common.errors import InputError
from elastic.common.files import StrPath
from elastic.profiles.measurements import MAX_GPUS
from elastic.traces.steps import Steps
from elastic.traces.trace import Trace

_SHORTEST_OUTAGE_S = 3600
_JOBS_AN_OUTAGE, _MOST_DOWN = 50, 1 / 3


def describe_cluster(
    trace: Trace,
    *,
    gpus: int | None = None,
    gpus_per_node: int | None = None,
    sinfo: StrPath | None = None,
    sacctmgr: Sequence[StrPath] = (),
    config: StrPath | None = None,
) -> ClusterSpec:
    """`sinfo`, `sacctmgr` and `config` are files of Slurm's output. The rest is inferred."""
    check_size(gpus, gpus_per_node)
    record, notes = LoggedRuns.of(trace.in_window()), list[Diagnostic]()
    if sinfo and (gpus or gpus_per_node):
        raise InputError("--sinfo gives the nodes. Leave out --gpus and --gpus-per-node.")
    pools = from_slurm.pools_in(Path(sinfo)) if sinfo else _pools(record, gpus, gpus_per_node)
    spec = ClusterSpec(pools)
    if record.is_telling():
        spec = replace(spec, outages=_outages(record, spec))
    else:
        notes.append(Diagnostic("clusters.no_starts", WARNING))
    site = from_slurm.read_site(list(map(Path, sacctmgr)), Path(config) if config else None)
    limits = site.limits if sacctmgr or not record.is_telling() else infer_limits(record, spec)
    spec = replace(
        spec, limits=limits, slurm=site.settings, notes=tuple(sentences(notes + site.notes))
    )
    return dated(spec, trace.epoch_s)


def cluster_assumptions(spec: ClusterSpec, *, names_users: bool = False) -> Iterator[Diagnostic]:
    """The pools, limits and outages that a replay on this cluster takes for granted."""
    pools = [f"{one.name} ({one.gpus:,} GPUs, {one.gpus_per_node} a node)" for one in spec.pools]
    limits = list(map(str, spec.limits)) if names_users else without_users(spec.limits)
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
    for option, count in (("--gpus", gpus), ("--gpus-per-node", gpus_per_node)):
        if count is not None and not 1 <= count <= MAX_GPUS:
            raise InputError(f"{option} must be from 1 to {MAX_GPUS:,}, not {count}.")


def dated(spec: ClusterSpec, epoch_s: float | None) -> ClusterSpec:
    if epoch_s is None:
        return spec
    outages = (
        replace(one, start_s=one.start_s + epoch_s, end_s=one.end_s + epoch_s, is_dated=True)
        for one in spec.outages
    )
    return replace(spec, outages=tuple(outages))


def on_clock(spec: ClusterSpec, trace: Trace) -> ClusterSpec:
    """With its outages on the trace's own clock."""
    if not any(one.is_dated for one in spec.outages):
        return spec
    if trace.epoch_s is None:
        raise InputError(
            f"The cluster's outages have dates, and {trace.source} has none. Give their start "
            "and end as seconds on the log's own clock."
        )
    outages = (
        replace(one, start_s=one.start_s - shift_s, end_s=one.end_s - shift_s, is_dated=False)
        for one in spec.outages
        for shift_s in [trace.epoch_s * one.is_dated]
    )
    return replace(spec, outages=tuple(outages))


def _pools(record: LoggedRuns, gpus: int | None, gpus_per_node: int | None) -> tuple[Pool, ...]:
    gpus = gpus or record.trace.stated_gpus()
    if record.is_telling():
        pools = infer_pools(record, gpus, gpus_per_node)
        if sum(pool.gpus for pool in pools) > MAX_GPUS:
            raise InputError(f"The log's jobs held over {MAX_GPUS:,} GPUs at once. Give --gpus.")
        return pools
    if not gpus:
        raise InputError(
            f"{record.trace.source}: the log does not say when jobs started, so it does not show "
            "the cluster. Give --sinfo or --gpus, or export Start too."
        )
    return ClusterSpec.uniform(gpus, gpus_per_node or GPUS_PER_NODE).pools


def _outages(record: LoggedRuns, spec: ClusterSpec) -> tuple[Outage, ...]:
    """Over an hour in which nothing ran, although jobs waited."""
    held = record.held()
    lasts = np.diff(held.times_s) > 0
    is_empty = lasts & (held.levels == 0)
    starts_s, ends_s = held.times_s[:-1][is_empty], held.times_s[1:][is_empty]
    waiting = Steps.summing(record.ready_s, record.start_s, np.ones(len(record)))
    waited_s = waiting.time_within_s(starts_s, ends_s)
    is_down = waited_s > _SHORTEST_OUTAGE_S
    starts_s, ends_s = (ends_s - waited_s)[is_down], ends_s[is_down]
    # Jobs that are often held on an empty cluster are held by something else.
    if len(starts_s) > 1 and (
        len(starts_s) > max(2, len(record) / _JOBS_AN_OUTAGE)
        or waited_s[is_down].sum() > _MOST_DOWN * np.ptp(held.times_s)
    ):
        return ()
    nodes = tuple(range(len(spec.node_sizes())))
    spans_s = zip(starts_s.round(3).tolist(), ends_s.tolist(), strict=True)
    return tuple(Outage(start_s, end_s, nodes, is_inferred=True) for start_s, end_s in spans_s)
