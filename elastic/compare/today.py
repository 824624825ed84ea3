"""Today's cluster: as a file describes it, as the log shows it, or else as demand suggests."""

from typing import NamedTuple

from elastic.clusters.describing import describe_cluster, on_clock
from elastic.clusters.record import LoggedRuns
from elastic.clusters.seen import seen_sizes
from elastic.defaults import GPUS_PER_NODE
from elastic.files import StrPath
from elastic.profiles.store import ProfileStore
from elastic.sched.spec import ClusterSpec
from elastic.sim.demand import size_for_demand
from elastic.sim.replaying import cluster_for
from elastic.traces import Trace
from elastic.traces.assignment import assign_profiles

_INFERRED = (
    "No --cluster file was given, so pools, limits and outages are inferred from the log. "
    "`elastic cluster` writes them out for you to correct."
)


class Today(NamedTuple):
    spec: ClusterSpec
    basis: str
    """`file`, `inferred` or `uniform`."""
    is_size_assumed: bool
    assumptions: list[str]
    warnings: list[str]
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
        return Today(cluster_for(trace, cluster, gpus), "file", False, [], [])
    is_assumed, usual = not (gpus or trace.stated_gpus()), gpus_per_node or GPUS_PER_NODE
    if (record := LoggedRuns.of(trace)).is_telling():
        per_node = usual if trace.nodes is None else gpus_per_node
        spec = on_clock(describe_cluster(trace, gpus=gpus, gpus_per_node=per_node), trace)
        source = "the most that the log shows in use" if is_assumed else "as the log's header says"
        size = [] if gpus else [f"No --gpus was given, so the cluster has {spec.gpus:,}: {source}."]
        today = Today(spec, "inferred", is_assumed, [*size, _INFERRED], [])
        if is_assumed or len(spec.pools) == 1 or sum(seen := seen_sizes(record, spec)) == spec.gpus:
            return today
        peak, fix = int(record.held().peak()), "Check --gpus, or give" if gpus else "Give"
        unseen = (
            f"The log never shows more than {peak:,} of the {spec.gpus:,} GPUs in use, so which "
            f"pools have the rest is a guess. {fix} a --cluster file."
        )
        return today._replace(warnings=[unseen], seen_sizes=seen)
    said = []
    if not gpus:
        gpus, why = size_for_demand(trace, assign_profiles(trace, store, 0, mix), usual)
        said.append(why)
    return Today(ClusterSpec.uniform(gpus, usual), "uniform", is_assumed, said, [])
