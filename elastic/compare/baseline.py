"""The baseline of a comparison: today's cluster, and whether a replay on it matches the log."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from elastic.clusters.describing import describe_cluster, on_trace_clock, with_dates
from elastic.clusters.file import cluster_summary
from elastic.clusters.history import OVERLAP_S, LoggedRuns, held_share
from elastic.clusters.log_rows import as_replayed
from elastic.clusters.spec import ClusterSpec
from elastic.common.defaults import GPUS_PER_NODE
from elastic.common.diagnostics import ASSUMPTION, CRITICAL, DOUBT, WARNING, Diagnostic
from elastic.common.files import StrPath
from elastic.common.formatting import format_duration
from elastic.common.tables import Ints
from elastic.compare.runner import checked_groupings
from elastic.profiles.store import ProfileStore
from elastic.sched.sim.inspection import size_for_demand
from elastic.sched.sim.replaying import cluster_for
from elastic.traces.assignment import assign_profiles
from elastic.traces.steps import Steps
from elastic.traces.trace import Trace

UNCHECKED = Diagnostic("compare.unchecked", DOUBT)
# The replay misses the log if their mean waits differ by more than all three of these.
_TOLERATED_WAIT_SHARE, _TOLERATED_S, _TOLERATED_JCT_SHARE = 1 / 3, 60.0, 0.02
# A group misses if its waits differ by this factor, and by a notable share of the overall wait.
_TOLERATED_GROUP_FACTOR, _NOTABLE_SHARE = 2.0, 0.25
_MIN_GROUP_JOBS, _MIN_GROUP_SHARE = 20, 0.05
_MOST_MISSED_SHARE = {"partition": 0.1, "size": 0.5}  # of the jobs, for the whole to match
_MIN_SEEN_SHARE = 0.8  # of the cluster's GPUs. If the log shows fewer in use, its size is in doubt
_SACCT_FIELDS = {
    "eligible_time": "Eligible",
    "time_limit": "Timelimit",
    "account": "Account",
    "qos": "QOS",
    "partition": "Partition",
}


class TodaysCluster(NamedTuple):
    """The cluster that a log came from, and how that is known."""

    spec: ClusterSpec
    basis: str
    """`file`, `inferred` or `uniform`."""
    is_size_assumed: bool
    diagnostics: list[Diagnostic]
    seen_sizes: list[int] | None = None
    """The GPUs of each pool that the log shows in use, if the rest were shared out by a guess."""

    def summary(self, trace: Trace) -> dict[str, Any]:
        """The `cluster` of a result's JSON: the basis, and the keys of a cluster file."""
        return {"basis": self.basis} | cluster_summary(with_dates(self.spec, trace))


def todays_cluster(
    trace: Trace,
    cluster: StrPath | ClusterSpec | None,
    gpus: int | None,
    gpus_per_node: int | None,
    store: ProfileStore,
    mix: str,
) -> TodaysCluster:
    """The cluster as a file describes it, or else as the log shows it, or else sized by demand."""
    if cluster is not None:
        return TodaysCluster(cluster_for(trace, cluster, gpus), "file", False, [])
    is_assumed, node_gpus = not (gpus or trace.stated_gpus()), gpus_per_node or GPUS_PER_NODE
    runs, notes = LoggedRuns.of(trace), []
    if not runs.covers_most_jobs():
        if not gpus:
            gpus, note = size_for_demand(trace, assign_profiles(trace, store, 0, mix), node_gpus)
            notes.append(note)
        return TodaysCluster(ClusterSpec.uniform(gpus, node_gpus), "uniform", is_assumed, notes)

    if trace.nodes is None:  # so the log cannot show the size of a node
        gpus_per_node = node_gpus
    spec = on_trace_clock(describe_cluster(trace, gpus=gpus, gpus_per_node=gpus_per_node), trace)
    if not gpus:
        size = {"gpus": spec.gpus, "is_assumed": is_assumed}
        notes.append(Diagnostic("compare.inferred_size", ASSUMPTION, **size))
    notes.append(Diagnostic("compare.inferred_cluster", ASSUMPTION))
    if is_assumed or len(spec.pools) == 1 or sum(seen := runs.peak_pool_sizes(spec)) == spec.gpus:
        return TodaysCluster(spec, "inferred", is_assumed, notes)
    sizes = {"peak": int(runs.held().peak()), "gpus": spec.gpus}
    notes.append(Diagnostic("compare.guessed_pools", WARNING, is_given=bool(gpus), **sizes))
    return TodaysCluster(spec, "inferred", is_assumed, notes, seen)


@dataclass(frozen=True)
class GroupCheck:
    """Whether the jobs of one partition, or of one size, wait in the replay as they really did."""

    by: str
    """`partition` or `size`."""
    name: str
    jobs: int
    logged_wait_s: float
    simulated_wait_s: float
    matches: bool

    def __str__(self) -> str:
        who = (
            f"the partition {self.name}" if self.by == "partition" else f"jobs of {self.name} GPUs"
        )
        waits = map(format_duration, (self.simulated_wait_s, self.logged_wait_s))
        return "{} ({} against a real {})".format(who.replace(" 1 GPUs", " 1 GPU"), *waits)


@dataclass(frozen=True)
class BaselineCheck:
    """Whether jobs wait in a replay of today's cluster as they really did.

    Attributes:
        logged_wait_s: The mean time from submission to start, in the log.
        simulated_wait_s: The same in the replay.
        held_share: The share of the logged wait that the replay is given, and does not predict.
        matches: Whether the two waits agree, and the groups that miss have few of the jobs. None
            if the log has no waits.
        cause: If they do not, the likely reason and what to supply.
        groups: The check of each partition and each size that matters.
    """

    logged_wait_s: float | None
    simulated_wait_s: float | None = None
    held_share: float | None = None
    matches: bool | None = None
    cause: str | None = None
    groups: tuple[GroupCheck, ...] = ()

    @property
    def missed(self) -> list[GroupCheck]:
        """The groups whose waits the replay does not give. No claim is made about them."""
        return [group for group in self.groups if not group.matches]

    def misses(self, by: str, name: str) -> bool:
        """Whether this is one of those groups."""
        return any((group.by, group.name) == (by, name) for group in self.missed)


def check_baseline(
    trace: Trace, rows: Ints, spec: ClusterSpec, result: Mapping[str, Any] | None
) -> BaselineCheck:
    """Set a replay's waits against the logged ones of the same rows, and explain any miss.

    `result` is that replay's, from the runner.
    """
    trace = as_replayed(trace, spec)
    rows = rows[trace.has_work()[rows]]
    wait_s = trace.amounts("logged_wait_s")[rows]
    simulated_s = result["metrics"]["avg_queue_s"] if result else None
    if not result or simulated_s is None or np.isnan(wait_s).all():
        return BaselineCheck(None, simulated_s)
    logged_s = float(np.nanmean(wait_s))
    least_s = max(
        _TOLERATED_S, _TOLERATED_JCT_SHARE * (logged_s + np.nan_to_num(trace.duration[rows]).mean())
    )
    is_near = bool(abs(simulated_s - logged_s) <= max(_TOLERATED_WAIT_SHARE * logged_s, least_s))
    groups = tuple(
        _check_groups(trace, rows, result["queue_s"], max(least_s, _NOTABLE_SHARE * logged_s))
    )

    missed = [group for group in groups if not group.matches]
    missed_jobs = {
        by: sum(group.jobs for group in missed if group.by == by) for by in _MOST_MISSED_SHARE
    }
    are_few = all(missed_jobs[by] <= share * len(rows) for by, share in _MOST_MISSED_SHARE.items())
    cause = None
    if not is_near:
        explain = _why_too_short if simulated_s < logged_s else _why_too_long
        cause = str(explain(LoggedRuns.of(trace), spec))
    elif not are_few:
        cause = str(Diagnostic("compare.wrong_jobs_wait", CRITICAL, groups=list(map(str, missed))))
    return BaselineCheck(
        logged_s, simulated_s, held_share(trace, rows), is_near and are_few, cause, groups
    )


def _check_groups(
    trace: Trace, rows: Ints, simulated_s: Mapping[str, list[float | None]], least_s: float
) -> Iterator[GroupCheck]:
    """Check each group that has enough jobs, and a notable share of all the jobs or GPU-hours."""
    rows = rows[np.isfinite(trace.amounts("logged_wait_s")[rows])]
    work = np.nan_to_num(trace.cards() * trace.duration)[rows]
    for grouping in checked_groupings(trace):
        counts, waited_s = (
            grouping.sums(rows),
            grouping.sums(rows, trace.amounts("logged_wait_s")[rows]),
        )
        shares = np.maximum(counts / len(rows), grouping.sums(rows, work) / (work.sum() or 1))
        for at in np.flatnonzero(
            (counts >= _MIN_GROUP_JOBS) & (shares >= _MIN_GROUP_SHARE) & (counts < len(rows))
        ):
            logged_s, replayed_s = float(waited_s[at] / counts[at]), simulated_s[grouping.by][at]
            if replayed_s is not None:
                shorter_s, longer_s = sorted((logged_s, replayed_s))
                matches = longer_s <= max(_TOLERATED_GROUP_FACTOR * shorter_s, shorter_s + least_s)
                yield GroupCheck(
                    grouping.by,
                    grouping.names[at],
                    int(counts[at]),
                    logged_s,
                    replayed_s,
                    bool(matches),
                )


def about_mismatch(check: BaselineCheck, policy: str) -> Iterator[Diagnostic]:
    """The warning that opens an answer whose baseline, under `policy`, misses any waits."""
    if check.matches is False:
        waits_s = {"logged_s": check.logged_wait_s, "simulated_s": check.simulated_wait_s}
        yield Diagnostic("compare.mismatch", CRITICAL, policy=policy, cause=check.cause, **waits_s)
    elif check.missed:
        yield Diagnostic("compare.groups_missed", DOUBT, groups=list(map(str, check.missed)))


def _why_too_short(runs: LoggedRuns, spec: ClusterSpec) -> Diagnostic:
    """The likely reason that jobs wait less in the replay than they really did."""
    # Pools are busiest at different times, so the cluster's own peak says little of its size.
    if sum(runs.peak_pool_sizes(spec)) < _MIN_SEEN_SHARE * spec.gpus:
        is_guess = len(spec.pools) > 1 and any(pool.is_inferred for pool in spec.pools)
        sizes = {"peak": int(runs.held().peak()), "gpus": spec.gpus}
        cause = Diagnostic("compare.gpus_unseen", CRITICAL, is_guess=is_guess, **sizes)
    elif (share := _share_beside_idle(runs, spec)) > _TOLERATED_WAIT_SHARE:
        cause = Diagnostic("compare.gpus_idle", CRITICAL, share=share)
    else:
        cause = Diagnostic("compare.cluster_full", CRITICAL)
    absent = [field for name, field in _SACCT_FIELDS.items() if getattr(runs.trace, name) is None]
    fields = f"{', '.join(absent[:-1])} and {absent[-1]}" if len(absent) > 1 else "".join(absent)
    return Diagnostic("compare.waits_too_short", CRITICAL, cause=cause, fields=fields)


def _why_too_long(runs: LoggedRuns, spec: ClusterSpec) -> Diagnostic:
    """The likely reason that jobs wait longer in the replay than they really did."""
    if (peak := int(runs.held().peak(OVERLAP_S))) > spec.gpus:
        return Diagnostic("compare.cluster_larger", CRITICAL, peak=peak, gpus=spec.gpus)
    return Diagnostic("compare.rules_too_tight", CRITICAL)


def _share_beside_idle(runs: LoggedRuns, spec: ClusterSpec) -> float:
    """The share of the logged waiting in which enough GPUs stood idle in the job's own pools."""
    idle_s = 0.0
    for jobs, idle in runs.idle_by_pools(spec):
        for gpus in np.unique(runs.gpus[jobs]):
            own, fits = jobs[runs.gpus[jobs] == gpus], Steps(idle.times_s, idle.levels - gpus + 1)
            idle_s += fits.time_within_s(runs.ready_s[own], runs.start_s[own]).sum()
    return float(idle_s / ((runs.start_s - runs.ready_s).sum() or 1))
