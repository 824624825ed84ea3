"""Auditing a cluster's log: counting what it shows, and then replaying it with changes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import get_args

import numpy as np

from elastic.audit import counting, ranking
from elastic.audit.causes import explain_waits
from elastic.audit.counting import AuditedJobs
from elastic.audit.findings import Audit, FailedReplay, Waste
from elastic.audit.proposals import NewType, Proposal, with_prices
from elastic.clusters.describing import check_size
from elastic.clusters.eligibility import PoolEligibility
from elastic.clusters.history import Holds, LoggedRuns, with_holds
from elastic.clusters.log_rows import with_shard_sizes, with_unstarted_jobs
from elastic.clusters.privacy import Aliases
from elastic.clusters.spec import ClusterSpec
from elastic.common.diagnostics import ASSUMED_PRICE, ASSUMPTION, DOUBT, WARNING, Diagnostic
from elastic.common.errors import InputError, require_known
from elastic.common.files import StrPath
from elastic.common.sweep import Execution
from elastic.common.sweep.backends import WorkerLostError
from elastic.compare import baseline
from elastic.compare.baseline import BaselineCheck, TodaysCluster
from elastic.compare.runner import LARGE_LOG_JOBS
from elastic.compare.what_if import WhatIfs, about_what_ifs
from elastic.profiles.measurements import MAX_GPUS
from elastic.profiles.store import DEFAULT_DIRECTORY, CachingStore
from elastic.sched import PolicyChoice
from elastic.sched.sim.diagnostics import about_site_rules
from elastic.sched.sim.inspection import logged_wait_s
from elastic.traces.reader import nothing_to_replay
from elastic.traces.trace import ANY_CLUSTER_GPUS, Trace

_MAX_OVERUSE = 1.05  # real logs show a little more in use than there is, as one job follows another


def audit(
    trace: Trace,
    *,
    cluster: StrPath | ClusterSpec | None = None,
    gpus: int | None = None,
    gpus_per_node: int | None = None,
    tries_changes: bool = True,
    holds: Holds = "logged",
    prices: Mapping[str, float] | None = None,
    buy_gpus: Sequence[int] = (),
    new_types: Sequence[NewType] = (),
    profiles: StrPath = DEFAULT_DIRECTORY,
    execution: Execution | None = None,
) -> Audit:
    """Count a log's waits and waste. Then replay it with each change that might help.

    Args:
        trace: The log.
        cluster: Today's cluster file or `ClusterSpec`. By default it is inferred from the log.
        gpus: The GPUs of all the pools. By default, the most that the log shows in use.
        gpus_per_node: The GPUs of each node, where there is no `cluster`.
        tries_changes: Whether to make any replays. Without them the log is only counted.
        holds: Until when each job may not run in a replay: `logged`, `inferred` or `none`.
        prices: The price of a GPU-hour by pool, type or partition, or under `*` for the rest.
        buy_gpus: The sizes of purchase to try. By default, a small and a large one.
        new_types: Types of GPU to try buying, beside those that the cluster has.
        profiles: The folder of profiles, for the replay with elastic jobs.
        execution: Where the replays are made, and whether they are kept.

    Returns:
        The counted figures, and the changes ranked by their gain. A replay that fails raises
        nothing, and is listed in `failed_replays`.

    Raises:
        InputError: An argument or a file is wrong, or no job of the log ran on a GPU.
    """
    check_size(gpus, gpus_per_node)
    require_known("--holds", holds, get_args(Holds))
    if not all(1 <= count <= MAX_GPUS for count in buy_gpus):
        raise InputError(f"--buy takes counts of GPUs from 1 to {MAX_GPUS:,}.")
    if not trace.runs_on(ANY_CLUSTER_GPUS).any():
        raise nothing_to_replay(trace)
    store = CachingStore(profiles)
    today = baseline.todays_cluster(trace.in_window(), cluster, gpus, gpus_per_node, store, "even")
    trace = with_shard_sizes(trace, today.spec)
    eligibility = PoolEligibility.of(trace, today.spec)
    today = today._replace(spec=with_prices(today.spec, prices or {}, eligibility))

    jobs = _jobs_and_waits(trace, today)
    found = _count(jobs, today, holds)
    rows = np.flatnonzero(eligibility.runs(trace))
    if not tries_changes or found.cluster is None or not rows.size:
        return found

    held = with_holds(trace.in_window(), holds, today.spec)
    replayed = replace(jobs, trace=held, rows=rows, eligibility=eligibility)
    ranker = ranking.Ranker(replayed, is_large=len(jobs.rows) >= LARGE_LOG_JOBS)
    proposals = ranker.proposals(buy_gpus, new_types)
    slurm = PolicyChoice.of("slurm")
    what_ifs = WhatIfs(replayed.trace, rows, today.spec, slurm, profiles, execution)
    try:
        with what_ifs.sweep:
            return _try_changes(found, ranker, proposals, what_ifs)
    except WorkerLostError as error:
        return _with_failures(found, [FailedReplay("Any change", str(error).removesuffix("."))])


def _jobs_and_waits(trace: Trace, today: TodaysCluster) -> AuditedJobs:
    """The jobs that ran on GPUs or waited for them, and why, if the log has their starts."""
    trace, waits = with_unstarted_jobs(trace), None
    rows, runs = np.flatnonzero(trace.runs_on(ANY_CLUSTER_GPUS)), LoggedRuns.of(trace)
    eligibility = PoolEligibility.of(trace, today.spec)
    if runs.covers_most_jobs():
        waits = explain_waits(runs, today.spec, eligibility, rows, today.seen_sizes)
    return AuditedJobs(trace, rows, runs, today.spec, eligibility, waits)


def _count(jobs: AuditedJobs, today: TodaysCluster, holds: Holds) -> Audit:
    """The audit as far as it needs no replay."""
    trace, waste = jobs.trace, counting.waste(jobs)
    waits_s = logged_wait_s(trace, jobs.rows)
    is_cluster_known = today.basis != "uniform" or not today.is_size_assumed
    notes = [] if is_cluster_known else [Diagnostic("audit.no_cluster", DOUBT)]
    notes += [*_cluster_doubts(jobs, today, waste), *trace.diagnostics]
    notes += [*counting.about_missing_values(jobs), *jobs.eligibility.warnings(today.spec)]
    return Audit(
        source=trace.source,
        jobs=len(trace) - int(trace.is_earlier_run().sum()),
        skipped=len(trace) - len(jobs.rows),
        skipped_by_reason=trace.skipped_by_reason(),
        epoch_s=trace.epoch_s,
        gpu_hours=counting.total(jobs.gpu_hours),
        logged_wait_s=waits_s,
        wait_shares=jobs.waits.shares() if jobs.waits else None,
        limits=jobs.waits.at_limits(today.spec) if jobs.waits else [],
        groups=list(counting.groups(jobs)),
        over_time=list(counting.over_time(jobs)),
        gpu_hours_by_state=counting.gpu_hours_by_state(jobs),
        waste=waste,
        cluster=today.summary(trace) if is_cluster_known else None,
        is_size_assumed=today.is_size_assumed,
        is_split_guessed=today.seen_sizes is not None,
        holds=holds,
        baseline_check=BaselineCheck(waits_s["mean"] if waits_s else None),
        missing_fields=counting.missing_fields(jobs),
        diagnostics=notes,
        aliases=Aliases(trace, [today.spec]),
    )


def _cluster_doubts(jobs: AuditedJobs, today: TodaysCluster, waste: Waste) -> Iterator[Diagnostic]:
    """The signs that today's cluster is not as it was described or inferred."""
    if refused := sum(jobs.eligibility.refused_by_reason().values()):
        yield Diagnostic("audit.refused_jobs", DOUBT, jobs=refused)
    for use in filter(None, [waste.cluster, *waste.pools]):
        if (peak := use.peak_gpus) > _MAX_OVERUSE * use.gpus:
            pool = None if use is waste.cluster else use.name
            yield Diagnostic("audit.over_capacity", DOUBT, peak=peak, pool=pool, gpus=use.gpus)
            break
    if today.basis == "inferred":
        gpus, is_assumed = today.spec.gpus, today.is_size_assumed
        yield Diagnostic("audit.inferred_cluster", DOUBT, gpus=gpus, is_assumed=is_assumed)
    yield from (one.with_severity(DOUBT) for one in today.diagnostics if one.severity is WARNING)


def _try_changes(
    found: Audit, ranker: ranking.Ranker, proposals: list[Proposal], what_ifs: WhatIfs
) -> Audit:
    """Replay today's cluster and each proposal, and add what they show to the counted audit."""
    trace, rows, spec = ranker.jobs.trace, ranker.jobs.rows, ranker.jobs.spec
    what_ifs.measure(one.config for one in proposals)
    if error := what_ifs.baseline_failure():
        return _with_failures(found, [FailedReplay("Today's cluster", error)])
    check = baseline.check_baseline(trace, rows, spec, what_ifs.todays_result())
    replayed = [one for one in proposals if one.config not in what_ifs.failures()]
    found = replace(
        found,
        baseline_check=check,
        baseline=what_ifs.times(what_ifs.today),
        scatter_s=what_ifs.scatter_s(),
        changes=ranker.rank(what_ifs, replayed, check),
    )
    if not found.why_not_retire():
        found = replace(found, retirements=ranker.retirements(what_ifs))

    actions = {config: remedy.action for config, remedy in proposals}
    failures = [
        FailedReplay(actions.get(config) or f"Keep only {config.cluster.gpus:,} GPUs", error)
        for config, error in what_ifs.failures().items()
        if config.cluster
    ]
    found = _with_failures(found, failures)
    notes = [*baseline.about_mismatch(check, "slurm"), *found.diagnostics]
    if check.matches is None:
        notes.insert(0, baseline.UNCHECKED)
    notes += about_site_rules(trace, spec)
    notes += [*about_what_ifs(trace, rows, found.holds, check.held_share), *ranker.about_untried()]
    for config, _ in replayed:
        if config.elastic_share:  # a doubtful profile bears on this one change alone
            notes += [doubt.with_severity(ASSUMPTION) for doubt in what_ifs.doubts(config)]
    if any(pool.price is None for pool in spec.pools):
        notes.append(ASSUMED_PRICE)
    return replace(found, diagnostics=notes)


def _with_failures(found: Audit, failures: list[FailedReplay]) -> Audit:
    doubts = [Diagnostic("audit.failed_replay", DOUBT, **vars(one)) for one in failures]
    return replace(found, failed_replays=failures, diagnostics=[*doubts, *found.diagnostics])
