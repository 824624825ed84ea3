"""Auditing a cluster's log: counting what it shows, and then replaying it with changes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import get_args

import numpy as np

from elastic.audit import counting
from elastic.audit.causes import explain_waits
from elastic.audit.choosing import Chooser
from elastic.audit.counting import AuditedJobs
from elastic.audit.findings import Audit, FailedReplay, Waste
from elastic.audit.growth import GrowthPlanner, check_growth
from elastic.audit.period import Moment, Period, moment_in_words, period_before, period_of
from elastic.audit.proposals import Proposal
from elastic.audit.purchases import NewType, with_prices
from elastic.audit.ranking import Judge, is_scavenger
from elastic.audit.waste import count_waste
from elastic.clusters.describing import check_size
from elastic.clusters.eligibility import PoolEligibility
from elastic.clusters.history import Holds, LoggedRuns, with_holds
from elastic.clusters.log_rows import with_shard_sizes, with_unstarted_jobs
from elastic.clusters.privacy import Aliases
from elastic.clusters.spec import ClusterSpec
from elastic.common.diagnostics import ASSUMPTION, DOUBT, WARNING, Diagnostic
from elastic.common.errors import ElasticError, InputError, require_known
from elastic.common.files import StrPath
from elastic.common.money import DOLLARS, assumed_price, require_currency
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
from elastic.traces.gpu_util import with_gpu_util
from elastic.traces.joining import join_traces
from elastic.traces.reader import nothing_to_replay
from elastic.traces.trace import ANY_CLUSTER_GPUS, Trace

_POOLS_TO_GROW = 2  # each by itself, beside all of them together
_MIN_JOBS_TO_GROW = 10
_MAX_OVERUSE = 1.05  # real logs show a little more in use than there is, as one job follows another


def audit(
    trace: Trace | Sequence[Trace],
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
    start: Moment | None = None,
    end: Moment | None = None,
    growth: float | None = None,
    target: str = "avg_wait_s",
    target_s: float | None = None,
    gpu_util: StrPath | None = None,
    currency: str = DOLLARS,
) -> Audit:
    """Count a log's waits and waste. Then replay it with each change that might help.

    Args:
        trace: The log, or several logs of one cluster, which may overlap.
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
        start: When the period begins: a date, a datetime, or seconds on a log with no dates.
        end: The first moment after it. By default, the period is the export's own window.
        growth: By what share demand may grow, such as 0.3, for a prediction and a purchase.
        target: What that purchase must keep: `avg_wait_s`, or a percentile such as `p90_wait_s`.
        target_s: The most that it may be. By default, what it is today.
        gpu_util: A CSV with `job_id` and `gpu_util`, from the site's own monitoring.
        currency: That of the prices, as a code such as `EUR`.

    Returns:
        The counted figures, and the changes from the most advisable. A replay that fails
        raises nothing, and is listed in `failed_replays`.

    Raises:
        InputError: An argument or a file is wrong, or no job of the log ran on a GPU.
    """
    check_size(gpus, gpus_per_node)
    require_known("--holds", holds, get_args(Holds))
    if not all(1 <= count <= MAX_GPUS for count in buy_gpus):
        raise InputError(f"--buy takes counts of GPUs from 1 to {MAX_GPUS:,}.")
    require_currency(currency)
    if growth is None and (target_s is not None or target != "avg_wait_s"):
        growth = 0.0
    check_growth(growth, target, target_s)
    if growth is not None and not tries_changes:
        raise InputError("--growth and --target need replays. Leave out --no-changes.")
    trace = trace if isinstance(trace, Trace) else join_traces(trace)
    if not trace.runs_on(ANY_CLUSTER_GPUS).any():
        raise nothing_to_replay(trace)
    if gpu_util is not None:
        trace = with_gpu_util(trace, gpu_util)
    period, store = period_of(trace, start, end), CachingStore(profiles)
    today = baseline.todays_cluster(trace.in_window(), cluster, gpus, gpus_per_node, store, "even")
    trace = with_shard_sizes(trace, today.spec)
    eligibility = PoolEligibility.of(trace, today.spec)
    today = today._replace(spec=with_prices(today.spec, prices or {}, eligibility))

    jobs = _jobs_and_waits(trace, today, period)
    found = _count(jobs, today, period_before(period, trace, start), holds, currency)
    if found.cluster is None and growth is not None:
        raise InputError("--growth needs the cluster, which this log does not show. Give --gpus.")
    if not tries_changes or found.cluster is None:
        return found
    replayed = _jobs_to_replay(jobs, trace, holds)
    if not replayed.rows.size:
        return found

    if growth and len(replayed.rows) < _MIN_JOBS_TO_GROW:
        raise InputError(
            f"--growth copies the log's own jobs, and needs at least {_MIN_JOBS_TO_GROW} that ran "
            f"on GPUs. {trace.source} has {len(replayed.rows)}. Export a longer period."
        )
    chooser = Chooser(replayed, is_large=len(replayed.rows) >= LARGE_LOG_JOBS)
    proposals, slurm = chooser.proposals(buy_gpus, new_types), PolicyChoice.of("slurm")
    is_targeted = ~(is_scavenger(replayed) | replayed.trace.is_earlier_run())[replayed.rows]
    setting = today.spec, slurm, profiles, execution, replayed.rows[is_targeted]
    what_ifs = WhatIfs(replayed.trace, replayed.rows, *setting)
    try:
        with what_ifs.sweep:
            found = _try_changes(found, chooser, proposals, what_ifs)
            if growth is not None and found.baseline:
                planner = GrowthPlanner(what_ifs, today.spec, growth, target)
                found = _plan_growth(found, planner, target_s, chooser, proposals)
            return found
    except WorkerLostError as error:
        return _with_failures(found, [FailedReplay("Any change", str(error).removesuffix("."))])


def _jobs_and_waits(trace: Trace, today: TodaysCluster, period: Period) -> AuditedJobs:
    """The jobs that ran on GPUs or waited for them, and why, if the log has their starts."""
    trace, waits = with_unstarted_jobs(trace), None
    rows, runs = counting.rows_in(trace, period), LoggedRuns.of(trace)
    eligibility = PoolEligibility.of(trace, today.spec)
    if runs.covers_most_jobs():
        own = rows[period.has_jobs(trace)[rows]]
        waits = explain_waits(runs, today.spec, eligibility, own, today.seen_sizes)
    return AuditedJobs(trace, rows, period, runs, today.spec, eligibility, waits)


def _jobs_to_replay(jobs: AuditedJobs, trace: Trace, holds: Holds) -> AuditedJobs:
    """The jobs of the period that the cluster can run. Those from before arrive as it begins."""
    period, waits = jobs.period, jobs.waits
    if period.is_given:
        end_s = trace.submit_time + np.nan_to_num(trace.amounts("logged_wait_s") + trace.duration)
        kept = np.flatnonzero((trace.submit_time < period.end_s) & (end_s >= period.start_s))
        trace = trace.take(kept)
        if period.start_s > trace.span_s()[0]:
            trace = replace(trace, window_start_s=period.start_s)
        waits = waits and waits._replace(by_cause_s=waits.by_cause_s[:, kept])
    trace = with_holds(trace.in_window(), holds, jobs.spec)
    eligibility = PoolEligibility.of(trace, jobs.spec)
    rows = np.flatnonzero(eligibility.runs(trace))
    return AuditedJobs(trace, rows, Period(), jobs.runs, jobs.spec, eligibility, waits)


def _count(
    jobs: AuditedJobs, today: TodaysCluster, before: Period | None, holds: Holds, currency: str
) -> Audit:
    """The audit as far as it needs no replay."""
    trace, period, waste = jobs.trace, jobs.period, count_waste(jobs, today.is_size_assumed)
    own = trace.take(np.flatnonzero(period.has_jobs(trace))) if period.is_given else trace
    waits_s = logged_wait_s(trace, jobs.rows[jobs.is_own])
    is_cluster_known = today.basis != "uniform" or not today.is_size_assumed
    notes = [] if is_cluster_known else [Diagnostic("audit.no_cluster", DOUBT)]
    if period.is_given and not period.is_covered_by(trace):
        first, last = (moment_in_words(trace.epoch_s, time_s) for time_s in trace.span_s())
        notes.append(Diagnostic("audit.period_not_covered", DOUBT, first=first, last=last))
    notes += [*_cluster_doubts(jobs, today, waste), *trace.diagnostics]
    notes += [*counting.about_missing_values(jobs), *jobs.eligibility.warnings(today.spec)]
    if jobs.waits and jobs.waits.room and not jobs.waits.room.seats.is_logged:
        notes.append(Diagnostic("audit.assumed_nodes", ASSUMPTION))
    if not period.is_given and (outside := _gpu_hours_outside(jobs)):
        notes.append(Diagnostic("audit.export_window", ASSUMPTION, gpu_hours=outside))
    first_s, last_s = trace.span_s()
    return Audit(
        source=trace.source,
        jobs=len(own) - int(own.is_earlier_run().sum()),
        skipped=len(own) - int(jobs.is_own.sum()),
        skipped_by_reason=own.skipped_by_reason(),
        epoch_s=trace.epoch_s,
        start_s=period.start_s if np.isfinite(period.start_s) else first_s,
        end_s=period.end_s if np.isfinite(period.end_s) else last_s,
        gpu_hours=counting.total(jobs.gpu_hours),
        logged_wait_s=waits_s,
        wait_shares=jobs.waits.shares() if jobs.waits else None,
        limits=jobs.waits.at_limits(today.spec) if jobs.waits else [],
        groups=list(counting.groups(jobs)),
        over_time=list(counting.over_time(jobs)),
        gpu_hours_by_state=counting.gpu_hours_by_state(jobs),
        waste=waste,
        previous=counting.previous_period(jobs, before) if before else None,
        currency=currency,
        cluster=today.summary(trace) if is_cluster_known else None,
        is_size_assumed=today.is_size_assumed,
        is_split_guessed=today.seen_sizes is not None,
        holds=holds,
        baseline_check=BaselineCheck(waits_s["mean"] if waits_s else None),
        missing_fields=counting.missing_fields(jobs),
        diagnostics=notes,
        aliases=Aliases(trace, [today.spec]),
    )


def _gpu_hours_outside(jobs: AuditedJobs) -> int:
    whole_s = (jobs.trace.cards() * jobs.trace.duration)[jobs.rows]
    return round(np.nansum(whole_s / 3600 - jobs.gpu_hours))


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
    found: Audit, chooser: Chooser, proposals: list[Proposal], what_ifs: WhatIfs
) -> Audit:
    """Replay today's cluster and each proposal, and add what they show to the counted audit."""
    trace, rows, spec = chooser.jobs.trace, chooser.jobs.rows, chooser.jobs.spec
    what_ifs.measure(one.config for one in proposals)
    if error := what_ifs.baseline_failure():
        return _with_failures(found, [FailedReplay("Today's cluster", error)])
    check = baseline.check_baseline(trace, rows, spec, what_ifs.todays_result())
    replayed = [one for one in proposals if one.config not in what_ifs.failures()]
    judge = Judge(chooser.jobs, what_ifs, check, chooser.span_h)
    found = replace(
        found,
        baseline_check=check,
        baseline=what_ifs.times(what_ifs.today),
        scatter_s=what_ifs.scatter_s(),
        set_aside=judge.set_aside,
        judged_wait_s=judge.today_wait_s,
        changes=judge.rank(replayed),
    )
    if not found.why_not_retire():
        found = replace(found, retirements=chooser.retirements(what_ifs))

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
    notes += [*about_what_ifs(trace, rows, found.holds, check.held_share), *chooser.about_untried()]
    for config, _ in replayed:
        if config.elastic_share:  # a doubtful profile bears on this one change alone
            notes += [doubt.with_severity(ASSUMPTION) for doubt in what_ifs.doubts(config)]
    if any(pool.price is None for pool in spec.pools):
        notes.append(assumed_price(found.currency))
    return replace(found, diagnostics=notes)


def _plan_growth(
    found: Audit,
    planner: GrowthPlanner,
    target_s: float | None,
    chooser: Chooser,
    proposals: list[Proposal],
) -> Audit:
    """Add the waits at a grown demand. A purchase is sought only if the replay can be trusted."""
    pools = chooser.pools_by_crowding()[:_POOLS_TO_GROW]
    if found.baseline_check.matches is False:
        pools = []
    free = found.best_free_change()
    change = next((config for config, one in proposals if free and one.action == free.action), None)
    try:
        growth = planner.plan(target_s, pools, change)
    except InputError:
        raise
    except ElasticError as error:
        return _with_failures(found, [FailedReplay("A larger demand", str(error))])
    notes = [Diagnostic("audit.growth", ASSUMPTION, draws=growth.draws)] if growth.share else []
    return replace(found, growth=growth, diagnostics=[*found.diagnostics, *notes])


def _with_failures(found: Audit, failures: list[FailedReplay]) -> Audit:
    doubts = [Diagnostic("audit.failed_replay", DOUBT, **vars(one)) for one in failures]
    return replace(
        found,
        failed_replays=[*found.failed_replays, *failures],
        diagnostics=[*doubts, *found.diagnostics],
    )
