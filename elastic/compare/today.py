"""Today's cluster: as a file describes it, as the log shows it, or else as demand suggests."""

from typing import NamedTuple

from elastic.clusters.describing import describe_cluster, on_clock
from elastic.clusters.record import LoggedRuns
from elastic.clusters.seen import seen_sizes
from elastic.clusters.spec import ClusterSpec
from elastic.common.defaults import GPUS_PER_NODE
from elastic.common.diagnostics import ASSUMPTION, WARNING, Diagnostic
from elastic.common.files import StrPath
from elastic.profiles.store import ProfileStore
from elastic.sched.sim.demand import size_for_demand
from elastic.sched.sim.replaying import cluster_for
from elastic.traces import Trace
from elastic.traces.assignment import assign_profiles


class Today(NamedTuple):
    spec: ClusterSpec
    basis: str
    """`file`, `inferred` or `uniform`."""
    is_size_assumed: bool
    diagnostics: list[Diagnostic]
    seen_sizes: list[int] | None = None
    """What the log shows of each pool, if the other GPUs were shared out by a guess."""


def todays_cluster(
    trace: Trace,
    cluster: StrPath | ClusterSpec | None,
    gpus: int | None,
    gpus_per_node: int | None,
    store: ProfileStore,
    mix: str,
) -> Today:
    if cluster is not None:
        return Today(cluster_for(trace, cluster, gpus), "file", False, [])
    is_assumed, usual = not (gpus or trace.stated_gpus()), gpus_per_node or GPUS_PER_NODE
    notes = []
    if (record := LoggedRuns.of(trace)).is_telling():
        per_node = usual if trace.nodes is None else gpus_per_node
        spec = on_clock(describe_cluster(trace, gpus=gpus, gpus_per_node=per_node), trace)
        if not gpus:
            size = {"gpus": spec.gpus, "is_assumed": is_assumed}
            notes.append(Diagnostic("compare.inferred_size", ASSUMPTION, **size))
        notes.append(Diagnostic("compare.inferred_cluster", ASSUMPTION))
        if is_assumed or len(spec.pools) == 1 or sum(seen := seen_sizes(record, spec)) == spec.gpus:
            return Today(spec, "inferred", is_assumed, notes)
        sizes = {"peak": int(record.held().peak()), "gpus": spec.gpus}
        notes.append(Diagnostic("compare.guessed_pools", WARNING, is_given=bool(gpus), **sizes))
        return Today(spec, "inferred", is_assumed, notes, seen)
    if not gpus:
        gpus, why = size_for_demand(trace, assign_profiles(trace, store, 0, mix), usual)
        notes.append(why)
    return Today(ClusterSpec.uniform(gpus, usual), "uniform", is_assumed, notes)
