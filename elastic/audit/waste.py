"""The GPU-hours that gave no result: unfinished, held but idle, unallocated or stranded."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from elastic.audit.counting import AuditedJobs, owners_of, total
from elastic.audit.findings import HeldIdle, PoolUse, Stranding, TimeLimitUse, Waste
from elastic.clusters.history import OVERLAP_S
from elastic.common.tables import Bools, nan_as_none, zero_as_nan
from elastic.traces.steps import Steps
from elastic.traces.trace import Grouping

_MIN_STRANDED_SHARE = 0.001  # of the GPU-hours, for a group to be named


def count_waste(jobs: AuditedJobs, is_size_assumed: bool) -> Waste:
    """The GPU-hours that gave no result, and how far time limits mislead the scheduler."""
    cluster, pools = None, []
    if jobs.runs.covers_most_jobs():
        cluster = _pool_use(jobs, "all", range(len(jobs.spec.pools)), np.ones(len(jobs.runs), bool))
        if is_size_assumed and jobs.trace.nodes is None and len(jobs.spec.pools) == 1:
            # The size is rounded up to nodes that are a guess, which a lower bound must leave out.
            unseen = 1 - jobs.runs.usual_peak(np.ones(len(jobs.runs), bool)) / cluster.gpus
            unheld = cluster.unheld_gpu_hours - max(unseen, 0) * cluster.gpu_hours
            cluster = replace(cluster, unheld_gpu_hours=max(unheld, 0))
        classes, class_of_job = (
            jobs.eligibility.job_classes,
            jobs.eligibility.of_row[jobs.runs.rows],
        )
        has_one_pool = np.array([len(one.pools) == 1 for one in classes])[class_of_job]
        for at, pool in enumerate(jobs.spec.pools):
            may_use = np.array([at in one.pools for one in classes])[class_of_job]
            if has_one_pool[may_use].all():  # or else the log does not show which jobs ran there
                pools.append(_pool_use(jobs, pool.name, [at], may_use))
    everyone = Grouping("all", [""], np.zeros(len(jobs.trace), np.int64))
    (unfinished,) = nan_as_none(jobs.unfinished_totals(everyone))
    is_unknown = np.isnan(jobs.unfinished_gpu_hours) & (jobs.states is not None)
    return Waste(
        unfinished_gpu_hours=unfinished,
        held_idle=_held_idle(jobs),
        cluster=cluster,
        pools=pools,
        time_limits=_time_limit_use(jobs),
        unknown_state_gpu_hours=float(np.nansum(jobs.gpu_hours[is_unknown])),
        stranded=list(_stranded(jobs)),
    )


def _pool_use(jobs: AuditedJobs, name: str, pools: Sequence[int], ran_there: Bools) -> PoolUse:
    """How far some pools were used within the period, for as long as the log has submissions.

    After the last, the cluster only seems to empty, since the log lacks the next jobs.
    """
    runs, spans_s = jobs.runs, jobs.period.covered_s(jobs.trace)
    if not np.ptp(spans_s):  # all were submitted at once
        last_s = runs.start_s.max() if np.ptp(runs.start_s) else runs.end_s.max()
        spans_s[-1, -1] += max(last_s - spans_s[0, 0], 1)
    spans_s = spans_s[spans_s[:, 0] < spans_s[:, 1]]

    def hours(steps: Steps) -> float:
        return float(sum(steps.means(span_s)[0] * np.ptp(span_s) for span_s in spans_s)) / 3600

    in_service = sum(
        hours(runs.in_service(jobs.spec, [at])) * jobs.spec.pools[at].card_share for at in pools
    )
    held = runs.held(ran_there)
    peak = int(held._replace(times_s=jobs.period.clip(held.times_s)).peak(OVERLAP_S))
    gpus = sum(jobs.spec.pools[at].gpus for at in pools)
    return PoolUse(name, gpus, peak, in_service, max(in_service - hours(runs.cards(ran_there)), 0))


def _held_idle(jobs: AuditedJobs) -> HeldIdle | None:
    if (idle_hours := total(jobs.idle_gpu_hours)) is None:
        return None
    measured_hours = float(jobs.gpu_hours[jobs.busy_share >= 0].sum())
    unused_hours = jobs.gpu_hours[jobs.busy_share == 0]
    is_peak = (jobs.busy_share >= 0) & np.isnan(jobs.trace.amounts("gpu_util")[jobs.rows])
    unused = len(unused_hours), float(unused_hours.sum())
    return HeldIdle(measured_hours, idle_hours, *unused, is_lower_bound=bool(is_peak.any()))


def _time_limit_use(jobs: AuditedJobs) -> TimeLimitUse | None:
    used = (jobs.trace.duration / jobs.trace.amounts("time_limit"))[jobs.rows]
    used = used[np.isnan(jobs.trace.amounts("unstarted_wait_s")[jobs.rows])]
    known = used[used >= 0]
    if not known.size:
        return None
    by_tenth = np.bincount(np.minimum(10 * known, 9).astype(int), minlength=10).tolist()
    return TimeLimitUse(known.size, used.size - known.size, float(np.median(known)), by_tenth)


def _stranded(jobs: AuditedJobs) -> Iterator[Stranding]:
    if not (jobs.waits and (room := jobs.waits.room)):
        return
    owners, rows, hours = (
        owners_of(jobs.trace),
        room.seats.rows,
        room.stranded_gpu_s(jobs.period) / 3600,
    )
    totals = owners.sums(rows, hours)
    gpus, cpus, memory_gb = (owners.sums(rows, hours * amounts) for amounts in room.seats.amounts)
    for at in np.argsort(-totals, kind="stable"):
        if totals[at] > _MIN_STRANDED_SHARE * (total(jobs.gpu_hours) or 0):
            needs = zero_as_nan(np.array([cpus[at], memory_gb[at]])) / (gpus[at] or np.nan)
            yield Stranding(owners.by, owners.names[at], float(totals[at]), *nan_as_none(needs))
