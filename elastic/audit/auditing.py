"""Auditing a cluster's log."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import get_args

import numpy as np

from elastic.audit import gaps, purchases, ranking
from elastic.audit.causes import CAUSES, Waits, explain_waits
from elastic.audit.counting import Counted, total
from elastic.audit.findings import Audit, FailedReplay, LimitWait
from elastic.audit.waste import waste_in
from elastic.clusters.describing import check_size, dated
from elastic.clusters.holds import Holds, with_holds
from elastic.clusters.privacy import Aliases
from elastic.clusters.record import LoggedRuns
from elastic.clusters.seating import Seating
from elastic.clusters.spec import ClusterSpec
from elastic.clusters.writer import summary_of
from elastic.common.diagnostics import ASSUMED_PRICE, ASSUMPTION, DOUBT, Diagnostic
from elastic.common.errors import InputError, require_known
from elastic.common.files import StrPath
from elastic.common.sweep import Execution
from elastic.common.sweep.backends import WorkerLostError
from elastic.compare.baseline import UNCHECKED, BaselineCheck, about_mismatch, check_baseline
from elastic.compare.today import todays_cluster
from elastic.compare.what_if import LARGE_LOG_JOBS, about_what_ifs, what_ifs
from elastic.profiles.measurements import MAX_GPUS
from elastic.profiles.store import DEFAULT_DIRECTORY, RememberingStore
from elastic.sched import PolicyChoice
from elastic.sched.sim.inspection import logged_wait_s
from elastic.traces import Trace
from elastic.traces.reader import nothing_to_replay
from elastic.traces.trace import ANY_CLUSTER_GPUS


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
    new_types: Sequence[purchases.NewType] = (),
    profiles: StrPath = DEFAULT_DIRECTORY,
    execution: Execution | None = None,
) -> Audit:
    """Count a log's waits and waste. Then replay it with each change that might help.

    With no `cluster`, one is inferred from the log. `prices` are of a GPU-hour, by pool, type
    or partition, or under `*`. `buy_gpus` are the sizes of purchase to try.
    """
    check_size(gpus, gpus_per_node)
    require_known("--holds", holds, get_args(Holds))
    if not all(1 <= count <= MAX_GPUS for count in buy_gpus):
        raise InputError(f"--buy takes counts of GPUs from 1 to {MAX_GPUS:,}.")
    if not (rows := np.flatnonzero(trace.runs_on(ANY_CLUSTER_GPUS))).size:
        raise nothing_to_replay(trace)
    store, record = RememberingStore(profiles), LoggedRuns.of(trace)
    today = todays_cluster(trace.in_window(), cluster, gpus, gpus_per_node, store, "even")
    seating = Seating.of(trace, today.spec)
    spec, waits = purchases.priced(today.spec, prices or {}, seating), None
    if record.is_telling():
        waits = explain_waits(record, spec, seating, rows, today.seen_sizes)
    jobs = Counted(trace, rows, waits.by_cause_s[:, rows] if waits else None)
    waste, logged = waste_in(jobs, record, spec, seating), logged_wait_s(trace, rows)
    is_known = today.basis != "uniform" or not today.is_size_assumed
    refused = len(rows) - int(seating.runs(trace).sum())
    notes = [] if is_known else [Diagnostic("audit.no_cluster", DOUBT)]
    notes += [*gaps.doubts_about(today, waste, refused), *trace.diagnostics]
    notes += [*gaps.notes_about(jobs), *seating.warnings(spec)]
    found = Audit(
        source=trace.source,
        jobs=len(trace),
        skipped=len(trace) - len(rows),
        skipped_by_reason=trace.skipped_by_reason(),
        epoch_s=trace.epoch_s,
        gpu_hours=total(jobs.gpu_hours),
        logged_wait_s=logged,
        wait_shares=_shares(waits),
        limits=_at_limits(waits, spec),
        groups=jobs.groups(),
        over_time=jobs.over_time(record),
        gpu_hours_by_state=jobs.gpu_hours_by_state(),
        waste=waste,
        cluster={"basis": today.basis} | summary_of(dated(spec, trace.epoch_s))
        if is_known
        else None,
        is_size_assumed=today.is_size_assumed,
        is_split_guessed=today.seen_sizes is not None,
        holds=holds,
        baseline_check=BaselineCheck(logged["mean"] if logged else None, None, None, None),
        baseline=None,
        scatter_s=None,
        changes=[],
        retirements=[],
        missing_fields=gaps.missing_fields(jobs),
        diagnostics=notes,
        failed_replays=[],
        aliases=Aliases(trace, [spec]),
    )
    if not (tries_changes and is_known and refused < len(rows)):
        return found
    replayed = with_holds(trace.in_window(), holds, spec)
    runs = Counted(replayed, np.flatnonzero(seating.runs(trace)), None)
    effort = ranking.BRISK if len(rows) >= LARGE_LOG_JOBS else ranking.THOROUGH
    candidates = ranking.Candidates(runs, spec, seating, waits, effort)
    orders = buy_gpus or purchases.usual_orders(spec)
    try:
        return _with_changes(found, candidates, orders, new_types, store, execution)
    except WorkerLostError as error:
        return _with_failures(found, [FailedReplay("Any change", str(error).removesuffix("."))])


def _with_changes(
    found: Audit,
    candidates: ranking.Candidates,
    orders: Sequence[int],
    new_types: Sequence[purchases.NewType],
    store: RememberingStore,
    execution: Execution | None,
) -> Audit:
    trace, rows, spec = candidates.jobs.trace, candidates.jobs.rows, candidates.spec
    tried = candidates.proposals(orders, new_types)
    with what_ifs(trace, rows, spec, PolicyChoice.of("slurm"), store, execution) as replays:
        replays.measure(one.variant for one in tried)
        if error := replays.baseline_failure():
            return _with_failures(found, [FailedReplay("Today's cluster", error)])
        check = check_baseline(trace, rows, spec, replays.todays_queue_s())
        replayed = [one for one in tried if one.variant not in replays.failures()]
        changes = ranking.ranked(replays, replayed, len(rows), candidates.span_h)
        found = replace(found, baseline_check=check)
        retirements = [] if found.bar_to_retiring() else candidates.retirements(replays)
    checks = [UNCHECKED] if check.matches is None else about_mismatch(check, "slurm")
    assumed = [*about_what_ifs(trace, rows, found.holds, check.held_share), *candidates.untried()]
    for one in replayed:
        if one.variant.elastic_share:  # a doubtful profile bears on this one change alone
            assumed += [doubt.with_severity(ASSUMPTION) for doubt in replays.doubts(one.variant)]
    if any(pool.price is None for pool in spec.pools):
        assumed.append(ASSUMED_PRICE)
    actions = {one.variant: one.remedy.action for one in tried}
    failures = [
        FailedReplay(actions.get(variant) or f"Keep only {variant.cluster.gpus:,} GPUs", error)
        for variant, error in replays.failures().items()
        if variant.cluster
    ]
    found = _with_failures(found, failures)
    return replace(
        found,
        baseline=replays.times(replays.today),
        scatter_s=replays.scatter_s(),
        changes=changes,
        retirements=retirements,
        diagnostics=[*checks, *found.diagnostics, *assumed],
    )


def _with_failures(found: Audit, failures: list[FailedReplay]) -> Audit:
    doubts = [Diagnostic("audit.failed_replay", DOUBT, **vars(one)) for one in failures]
    return replace(found, failed_replays=failures, diagnostics=[*doubts, *found.diagnostics])


def _shares(waits: Waits | None) -> dict[str, float] | None:
    if waits is None or not (each_s := waits.by_cause_s.sum(axis=1)).any():
        return None
    return dict(zip(CAUSES, (each_s / each_s.sum()).tolist(), strict=True))


def _at_limits(waits: Waits | None, spec: ClusterSpec) -> list[LimitWait]:
    if waits is None:
        return []
    shares = (waits.by_limit_s / (waits.by_cause_s.sum() or 1)).tolist()
    found = [LimitWait(*one) for one in zip(spec.limits, shares, strict=True) if one[1] > 0]
    return sorted(found, key=lambda one: -one.share)
