"""The figures of an audit that are counted from the log: by group, and over time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from elastic.audit.causes import CAUSES, Waits
from elastic.audit.findings import GroupShift, JobGroup, LogPeriod, PreviousPeriod
from elastic.audit.period import Period
from elastic.clusters.eligibility import PoolEligibility
from elastic.clusters.history import LoggedRuns
from elastic.clusters.spec import ClusterSpec
from elastic.common.diagnostics import ASSUMPTION, Diagnostic
from elastic.common.tables import Bools, Floats, Ints, nan_as_none
from elastic.sched.sim.inspection import logged_wait_s
from elastic.sites.slurm import states
from elastic.traces.trace import (
    ANY_CLUSTER_GPUS,
    Grouping,
    Trace,
    grouping_by,
    grouping_by_size,
    groupings_of,
)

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
    """The jobs that were submitted within the period, or held GPUs in it."""
    period: Period
    runs: LoggedRuns
    spec: ClusterSpec
    eligibility: PoolEligibility
    waits: Waits | None
    """The causes of the waits. None if too few of the log's jobs have a start."""

    @cached_property
    def gpu_hours(self) -> Floats:
        """The GPU-hours that each job held within the period."""
        hours: Floats = (self.trace.cards() * self.period.run_s(self.trace))[self.rows] / 3600
        return hours

    @cached_property
    def is_own(self) -> Bools:
        """Whether each job is one of the period's own, which counts its wait."""
        return self.period.has_jobs(self.trace)[self.rows]

    @cached_property
    def wait_s(self) -> Floats:
        """Each of the period's own jobs' logged wait."""
        return np.where(self.is_own, self.trace.amounts("logged_wait_s")[self.rows], np.nan)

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
        """Each job's GPU-hours if it did not finish, 0 if it did, and NaN if that is unknown."""
        if self.states is None:
            return np.full(len(self.rows), np.nan)
        shares = dict.fromkeys(states.OTHERS, 0.0) | dict.fromkeys(states.UNFINISHED, 1.0)
        by_state = np.array([shares.get(name, np.nan) for name in self.states.names])
        hours: Floats = self.gpu_hours * by_state[self.states.of_row[self.rows]]
        return hours

    def unfinished_totals(self, grouping: Grouping) -> Floats:
        """Each group's unfinished GPU-hours. Beside a state that is unknown, none is not 0."""
        hours = self.totals(grouping, self.unfinished_gpu_hours)
        unknown = grouping.sums(self.rows, np.isnan(self.unfinished_gpu_hours).astype(float))
        return np.where((hours == 0) & (unknown > 0), np.nan, hours)

    @cached_property
    def busy_share(self) -> Floats:
        """How busy each job's GPUs were. A type that always reads 0 is one Slurm cannot read."""
        busy = self.trace.amounts("gpu_busy_share")[self.rows]
        types = grouping_by(self.trace, "gpu_type")
        is_readable = types.sums(self.rows, np.nan_to_num(busy)) > 0
        busy = np.where(is_readable[types.of_row[self.rows]], busy, np.nan)
        monitored = self.trace.amounts("gpu_util")[self.rows]
        return np.where(np.isnan(monitored), busy, monitored)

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
        is_job = jobs.is_own & ~jobs.trace.is_earlier_run()[jobs.rows]
        counts, by_cause = grouping.sums(jobs.rows[is_job]), jobs.wait_s_by_cause(grouping)
        hours, waited_s = jobs.totals(grouping, jobs.gpu_hours), jobs.totals(grouping, jobs.wait_s)
        wait_shares = waited_s / (total(jobs.wait_s) or 1)
        usage = np.array([hours, jobs.avg_wait_s(grouping), wait_shares])
        unfinished = nan_as_none(jobs.unfinished_totals(grouping))
        idle = nan_as_none(jobs.totals(grouping, jobs.idle_gpu_hours))
        order = np.lexsort(-np.nan_to_num([hours, waited_s]))
        for at in sorted(order) if grouping.by == "size" else order:
            if counts[at] or hours[at] > 0:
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
    """Equal parts of the audit's period. A job from before that counts as it begins."""
    trace, rows, clip = jobs.trace, jobs.rows, jobs.period.clip
    runs = replace(jobs.runs, start_s=clip(jobs.runs.start_s), end_s=clip(jobs.runs.end_s))
    submit_s = clip(trace.submit_time)
    is_timed = np.isin(runs.rows, rows) & runs.covers_most_jobs()
    times_s = np.r_[submit_s[rows], runs.start_s[is_timed], runs.end_s[is_timed]]
    span_s = max(np.ptp(submit_s[rows]), np.ptp(times_s) / _MAX_OVERHANG)
    last_s = max(min(times_s.max(), jobs.period.end_s - 1), submit_s[rows].max())
    edges_s = _period_edges_s(times_s.min(), last_s, span_s, trace.epoch_s)
    period_of_row = np.searchsorted(edges_s, submit_s, "right") - 1
    periods = Grouping("time", [""] * (len(edges_s) - 1), period_of_row)
    counts = periods.sums(rows[jobs.is_own]).astype(int)

    # A job's GPU-hours count where it ran if that is known, and otherwise where it was submitted.
    untimed_hours = np.where(np.isin(rows, runs.rows[is_timed]), 0, jobs.gpu_hours)
    hours = np.where(periods.sums(rows) > 0, jobs.totals(periods, untimed_hours), 0)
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


def previous_period(jobs: AuditedJobs, before: Period) -> PreviousPeriod:
    """The figures of the period before, and how each account's, or else each user's, differ."""
    trace, grouping = jobs.trace, owners_of(jobs.trace)
    earlier = replace(jobs, rows=rows_in(trace, before), period=before, waits=None)
    hours, earlier_hours = (
        np.nan_to_num(one.totals(grouping, one.gpu_hours)) for one in (jobs, earlier)
    )
    waits_s = [nan_as_none(one.avg_wait_s(grouping)) for one in (jobs, earlier)]
    columns = grouping.names, hours.tolist(), earlier_hours.tolist(), *waits_s
    shifts = [
        GroupShift(grouping.by, *row) for row in zip(*columns, strict=True) if row[1] or row[2]
    ]
    own = earlier.rows[earlier.is_own]
    return PreviousPeriod(
        before.start_s,
        before.end_s,
        int((~trace.is_earlier_run()[own]).sum()),
        total(earlier.gpu_hours),
        logged_wait_s(trace, own),
        sorted(shifts, key=lambda one: -abs(one.gpu_hours - one.previous_gpu_hours)),
    )


def rows_in(trace: Trace, period: Period) -> Ints:
    """The jobs with GPUs that were submitted within a period, or ran in it."""
    is_inside = period.has_jobs(trace) | (period.run_s(trace) > 0)
    return np.flatnonzero(is_inside & trace.runs_on(ANY_CLUSTER_GPUS))


def owners_of(trace: Trace) -> Grouping:
    """The jobs by account, or else by the next best thing that the log has."""
    filled = (by for by in ("account", "user", "partition") if len(set(trace.texts(by))) > 1)
    return grouping_by(trace, by) if (by := next(filled, None)) else grouping_by_size(trace.gpus)


def missing_fields(jobs: AuditedJobs) -> dict[str, str]:
    """The fields of sacct that the log lacks, and what each would tell."""
    missing = {}
    for column, (field, tells) in _SACCT_FIELDS.items():
        values = getattr(jobs.trace, column)
        is_array = isinstance(values, np.ndarray)
        if column == "gpu_busy_share" and jobs.trace.gpu_util is not None:
            continue
        if np.isnan(values[jobs.rows]).all() if is_array else not any(values or ()):
            missing[field] = tells
    return missing


def about_missing_values(jobs: AuditedJobs) -> Iterator[Diagnostic]:
    """What the counted figures omit, because the log does not have it for every job."""
    for what, values in (("run time", jobs.gpu_hours), ("start", jobs.wait_s[jobs.is_own])):
        if 0 < (unknown := int(np.isnan(values).sum())) < len(values):
            yield Diagnostic("audit.missing_times", ASSUMPTION, what=what, jobs=unknown)
    if (np.isnan(jobs.busy_share) & (jobs.trace.amounts("gpu_busy_share")[jobs.rows] >= 0)).any():
        yield Diagnostic("audit.unread_gpu_use", ASSUMPTION)
