"""The figures of an audit that are counted from the log: by group, over time, and of waste."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from elastic.audit.causes import CAUSES, Waits
from elastic.audit.findings import HeldIdle, JobGroup, LogPeriod, PoolUse, TimeLimitUse, Waste
from elastic.clusters.eligibility import PoolEligibility
from elastic.clusters.history import OVERLAP_S, LoggedRuns
from elastic.clusters.spec import ClusterSpec
from elastic.common.diagnostics import ASSUMPTION, Diagnostic
from elastic.common.tables import Bools, Floats, Ints, nan_as_none
from elastic.sites.slurm import states
from elastic.traces.trace import Grouping, Trace, grouping_by, groupings_of

_DAY_S = 86_400
_FIRST_MONDAY_S = 4 * _DAY_S  # since 1970
_PERIODS_S = (60, 600, 3600, 6 * 3600, _DAY_S, 7 * _DAY_S)
_MAX_PERIODS = 120  # from the first submission to the last
_MAX_OVERHANG = 4  # times as many periods, with those in which jobs only ran
# For each column of a trace: its field in sacct, and what an audit learns from it.
_SACCT_FIELDS = {
    "logged_wait_s": ("Start", "how long jobs waited and why, and a check of the replay"),
    "account": ("Account", "waits by account, and the accounts' limits"),
    "user": ("User", "waits by user, and the users' limits"),
    "partition": ("Partition", "waits by partition, and the pools"),
    "state": ("State", "the GPU-hours of failed, timed-out and cancelled jobs"),
    "eligible_time": ("Eligible", "which waits were for a dependency or a hold"),
    "time_limit": ("Timelimit", "time limits against run times, and their effect on waits"),
    "qos": ("QOS", "waits by QOS, and its limits"),
    "gpu_busy_share": ("TRESUsageInTot", "the GPUs that jobs held but left idle"),
}


@dataclass(frozen=True)
class AuditedJobs:
    """The jobs that an audit covers, with the cluster that they ran on.

    Each property that is an array has a value for each of `rows`, or NaN where the log has none.
    """

    trace: Trace
    rows: Ints
    runs: LoggedRuns
    spec: ClusterSpec
    eligibility: PoolEligibility
    waits: Waits | None
    """The causes of the waits. None if too few of the log's jobs have a start."""

    @cached_property
    def gpu_hours(self) -> Floats:
        """The GPU-hours that each job held."""
        hours: Floats = (self.trace.cards() * self.trace.duration)[self.rows] / 3600
        return hours

    @cached_property
    def wait_s(self) -> Floats:
        """Each job's logged wait."""
        return self.trace.amounts("logged_wait_s")[self.rows]

    @cached_property
    def states(self) -> Grouping | None:
        """The jobs by how they ended, under Slurm's names. None if the log does not say."""
        spelled = grouping_by(self.trace, "state")
        if not any(spelled.names[at] for at in np.unique(spelled.of_row[self.rows])):
            return None
        names, index = np.unique(
            list(map(states.canonical_name, spelled.names)), return_inverse=True
        )
        return Grouping("state", names.tolist(), index[spelled.of_row])

    @cached_property
    def unfinished_gpu_hours(self) -> Floats:
        """Each job's GPU-hours if it failed, timed out or was cancelled, and otherwise 0."""
        if self.states is None:
            return np.full(len(self.rows), np.nan)
        is_unfinished = np.isin(self.states.names, states.UNFINISHED)
        if not (is_unfinished.any() or np.isin(self.states.names, states.OTHERS).all()):
            return np.full(len(self.rows), np.nan)  # the log has its own word for a failure
        hours: Floats = self.gpu_hours * is_unfinished[self.states.of_row[self.rows]]
        return hours

    @cached_property
    def busy_share(self) -> Floats:
        """How busy each job's GPUs were. A type that always reads 0 is one Slurm cannot read."""
        busy = self.trace.amounts("gpu_busy_share")[self.rows]
        types = grouping_by(self.trace, "gpu_type")
        is_readable = types.sums(self.rows, np.nan_to_num(busy)) > 0
        return np.where(is_readable[types.of_row[self.rows]], busy, np.nan)

    @property
    def idle_gpu_hours(self) -> Floats:
        """The GPU-hours that each job held and did not use."""
        return self.gpu_hours * (1 - self.busy_share)

    def totals(self, grouping: Grouping, values: Floats) -> Floats:
        """Each group's total of the values that are known, or NaN if none is."""
        known = grouping.sums(self.rows, np.isfinite(values).astype(float))
        return np.where(known > 0, grouping.sums(self.rows, np.nan_to_num(values)), np.nan)

    def avg_wait_s(self, grouping: Grouping) -> Floats:
        """Each group's mean of the waits that are known, or NaN if none is."""
        known = grouping.sums(self.rows, np.isfinite(self.wait_s).astype(float))
        return self.totals(grouping, self.wait_s) / np.maximum(known, 1)

    def wait_s_by_cause(self, grouping: Grouping) -> Sequence[dict[str, float] | None]:
        """Each group's total wait for each cause, or None if the causes are not known."""
        if self.waits is None:
            return [None] * len(grouping.names)
        sums_s = [grouping.sums(self.rows, each_s[self.rows]) for each_s in self.waits.by_cause_s]
        return [dict(zip(CAUSES, own_s, strict=True)) for own_s in np.transpose(sums_s).tolist()]


def total(values: Floats) -> float | None:
    """The sum of the values that are known, or None if none is."""
    return None if np.isnan(values).all() else float(np.nansum(values))


def gpu_hours_by_state(jobs: AuditedJobs) -> dict[str, float] | None:
    """The GPU-hours of the jobs that ended in each state, largest first, if the log tells them."""
    if jobs.states is None or total(jobs.gpu_hours) is None:
        return None
    hours = jobs.totals(jobs.states, jobs.gpu_hours)
    order = np.argsort(-hours, kind="stable")
    return {jobs.states.names[at]: float(hours[at]) for at in order if hours[at] >= 0}


def groups(jobs: AuditedJobs) -> Iterator[JobGroup]:
    """The groups of each kind. Sizes come in order, and others by their falling total wait."""
    for grouping in groupings_of(jobs.trace):
        is_last_run = ~jobs.trace.is_earlier_run()[jobs.rows]
        counts, by_cause = grouping.sums(jobs.rows[is_last_run]), jobs.wait_s_by_cause(grouping)
        hours, waited_s = jobs.totals(grouping, jobs.gpu_hours), jobs.totals(grouping, jobs.wait_s)
        wait_shares = waited_s / (total(jobs.wait_s) or 1)
        usage = np.array([hours, jobs.avg_wait_s(grouping), wait_shares])
        unfinished = nan_as_none(jobs.totals(grouping, jobs.unfinished_gpu_hours))
        idle = nan_as_none(jobs.totals(grouping, jobs.idle_gpu_hours))
        order = np.lexsort(-np.nan_to_num([hours, waited_s]))
        for at in sorted(order) if grouping.by == "size" else order:
            if counts[at]:
                name, count, cause = grouping.names[at], int(counts[at]), _main_cause(by_cause[at])
                held, wait_s, share = nan_as_none(usage[:, at])
                yield JobGroup(
                    grouping.by, name, count, held, wait_s, share, cause, unfinished[at], idle[at]
                )


def _main_cause(wait_s_by_cause: dict[str, float] | None) -> str | None:
    if not wait_s_by_cause or not any(wait_s_by_cause.values()):
        return None
    return max(wait_s_by_cause, key=wait_s_by_cause.__getitem__)


def over_time(jobs: AuditedJobs) -> Iterator[LogPeriod]:
    """Equal periods that span every run. A job from before an export counts as it begins."""
    trace, runs, rows = jobs.trace, jobs.runs, jobs.rows
    window_s = -np.inf if trace.window_start_s is None else trace.window_start_s
    submit_s = np.fmax(trace.submit_time, window_s)
    is_timed = np.isin(runs.rows, rows) & runs.covers_most_jobs()
    times_s = np.r_[submit_s[rows], runs.start_s[is_timed], runs.end_s[is_timed]]
    span_s = max(np.ptp(submit_s[rows]), np.ptp(times_s) / _MAX_OVERHANG)
    edges_s = _period_edges_s(times_s.min(), times_s.max(), span_s, trace.epoch_s)
    period_of_row = np.searchsorted(edges_s, submit_s, "right") - 1
    periods = Grouping("time", [""] * (len(edges_s) - 1), period_of_row)
    counts = periods.sums(rows).astype(int)

    # A job's GPU-hours count where it ran if that is known, and otherwise where it was submitted.
    untimed_hours = np.where(np.isin(rows, runs.rows[is_timed]), 0, jobs.gpu_hours)
    hours = np.where(counts > 0, jobs.totals(periods, untimed_hours), 0)
    if is_timed.any():
        hours = np.nan_to_num(hours) + runs.cards(is_timed).means(edges_s) * np.diff(edges_s) / 3600
    waits = nan_as_none(jobs.avg_wait_s(periods)), jobs.wait_s_by_cause(periods)
    starts_s, ends_s = edges_s[:-1].tolist(), edges_s[1:].tolist()
    return map(LogPeriod, starts_s, ends_s, counts.tolist(), *waits, nan_as_none(hours))


def _period_edges_s(first_s: float, last_s: float, span_s: float, epoch_s: float | None) -> Floats:
    """Edges in steps that suit `span_s`. Days begin at midnight UTC, and weeks on a Monday."""
    min_step_s = span_s / _MAX_PERIODS
    weeks_s = np.ceil(min_step_s / _PERIODS_S[-1]) * _PERIODS_S[-1]
    step_s = next((one for one in _PERIODS_S if one >= min_step_s), weeks_s)
    if epoch_s is not None:
        first_s -= (first_s + epoch_s - _FIRST_MONDAY_S) % step_s
    edges_s: Floats = first_s + step_s * np.arange((last_s - first_s) // step_s + 2)
    return edges_s


def waste(jobs: AuditedJobs) -> Waste:
    """The GPU-hours that gave no result, and how far time limits mislead the scheduler."""
    cluster, pools = None, []
    if jobs.runs.covers_most_jobs():
        cluster = _pool_use(jobs, "all", range(len(jobs.spec.pools)), np.ones(len(jobs.runs), bool))
        classes, class_of_job = (
            jobs.eligibility.job_classes,
            jobs.eligibility.of_row[jobs.runs.rows],
        )
        has_one_pool = np.array([len(one.pools) == 1 for one in classes])[class_of_job]
        for at, pool in enumerate(jobs.spec.pools):
            may_use = np.array([at in one.pools for one in classes])[class_of_job]
            if has_one_pool[may_use].all():  # or else the log does not show which jobs ran there
                pools.append(_pool_use(jobs, pool.name, [at], may_use))
    unfinished = total(jobs.unfinished_gpu_hours)
    return Waste(unfinished, _held_idle(jobs), cluster, pools, _time_limit_use(jobs))


def _pool_use(jobs: AuditedJobs, name: str, pools: Sequence[int], ran_there: Bools) -> PoolUse:
    """How far some pools were used, up to the last start.

    After that the cluster only seems to empty, since the log lacks the next jobs.
    """
    runs, window_s = jobs.runs, jobs.trace.window_start_s
    first_s = runs.ready_s.min() if window_s is None else window_s
    last_s = runs.start_s.max() if runs.start_s.max() > first_s else runs.end_s.max()
    period_s = np.array([first_s, max(last_s, first_s + 1)])
    held, hours = runs.held(ran_there), np.ptp(period_s) / 3600
    in_service = sum(
        runs.in_service(jobs.spec, [at]).means(period_s)[0] * jobs.spec.pools[at].card_share
        for at in pools
    )
    unheld = max(in_service - runs.cards(ran_there).means(period_s)[0], 0)
    gpus, peak = sum(jobs.spec.pools[at].gpus for at in pools), int(held.peak(OVERLAP_S))
    return PoolUse(name, gpus, peak, float(in_service * hours), float(unheld * hours))


def _held_idle(jobs: AuditedJobs) -> HeldIdle | None:
    if (idle_hours := total(jobs.idle_gpu_hours)) is None:
        return None
    measured_hours = float(jobs.gpu_hours[jobs.busy_share >= 0].sum())
    unused_hours = jobs.gpu_hours[jobs.busy_share == 0]
    return HeldIdle(measured_hours, idle_hours, len(unused_hours), float(unused_hours.sum()))


def _time_limit_use(jobs: AuditedJobs) -> TimeLimitUse | None:
    used = (jobs.trace.duration / jobs.trace.amounts("time_limit"))[jobs.rows]
    used = used[np.isnan(jobs.trace.amounts("unstarted_wait_s")[jobs.rows])]
    known = used[used >= 0]
    if not known.size:
        return None
    by_tenth = np.bincount(np.minimum(10 * known, 9).astype(int), minlength=10).tolist()
    return TimeLimitUse(known.size, used.size - known.size, float(np.median(known)), by_tenth)


def missing_fields(jobs: AuditedJobs) -> dict[str, str]:
    """The fields of sacct that the log lacks, and what each would tell."""
    missing = {}
    for column, (field, tells) in _SACCT_FIELDS.items():
        values = getattr(jobs.trace, column)
        is_array = isinstance(values, np.ndarray)
        if np.isnan(values[jobs.rows]).all() if is_array else not any(values or ()):
            missing[field] = tells
    return missing


def about_missing_values(jobs: AuditedJobs) -> Iterator[Diagnostic]:
    """What the counted figures omit, because the log does not have it for every job."""
    for what, values in (("run time", jobs.gpu_hours), ("start", jobs.wait_s)):
        if 0 < (unknown := int(np.isnan(values).sum())) < len(jobs.rows):
            yield Diagnostic("audit.missing_times", ASSUMPTION, what=what, jobs=unknown)
    if (np.isnan(jobs.busy_share) & (jobs.trace.amounts("gpu_busy_share")[jobs.rows] >= 0)).any():
        yield Diagnostic("audit.unread_gpu_use", ASSUMPTION)
