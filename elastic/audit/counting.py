"""Waits and GPU-hours by group, by state and over time, as the log has them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from elastic.audit.causes import CAUSES
from elastic.audit.findings import JobGroup, LogPeriod
from elastic.clusters.record import LoggedRuns
from elastic.common.tables import Bools, Floats, Ints, nan_as_none
from elastic.sites.slurm import states
from elastic.traces.groups import Grouping, grouping_by, groupings_of
from elastic.traces.trace import Trace

_DAY_S = 86_400
_PERIODS_S = (60, 600, 3600, 6 * 3600, _DAY_S, 7 * _DAY_S)
_MOST_PERIODS = 120
_MOST_OVERHANG = 4  # times as many, with those in which jobs only ran
_FIRST_MONDAY_S = 4 * _DAY_S


@dataclass(frozen=True)
class Counted:
    """The jobs that an audit counts. Each column has a value for each of `rows`, or NaN."""

    trace: Trace
    rows: Ints
    wait_s_by_cause: Floats | None

    @cached_property
    def gpu_hours(self) -> Floats:
        hours: Floats = (self.trace.gpus * self.trace.duration)[self.rows] / 3600
        return hours

    @cached_property
    def wait_s(self) -> Floats:
        return self.trace.amounts("logged_wait_s")[self.rows]

    @cached_property
    def states(self) -> Grouping | None:
        spelled = grouping_by(self.trace, "state")
        names, places = np.unique(list(map(states.usual_name, spelled.names)), return_inverse=True)
        has_states = any(spelled.names[at] for at in np.unique(spelled.of_row[self.rows]))
        return Grouping("state", names.tolist(), places[spelled.of_row]) if has_states else None

    @cached_property
    def unfinished_gpu_hours(self) -> Floats:
        if self.states is None:
            return np.full(len(self.rows), np.nan)
        is_unfinished = np.isin(self.states.names, states.UNFINISHED)
        hours: Floats = self.gpu_hours * is_unfinished[self.states.of_row[self.rows]]
        return hours

    @cached_property
    def busy_share(self) -> Floats:
        """A type of GPU that never reads above 0 is one that Slurm cannot read."""
        busy, types = self.trace.amounts("gpu_busy_share")[self.rows], self._types
        is_readable: Bools = types.sums(self.rows, np.nan_to_num(busy)) > 0
        return np.where(is_readable[types.of_row[self.rows]], busy, np.nan)

    @cached_property
    def _types(self) -> Grouping:
        return grouping_by(self.trace, "gpu_type")

    def totals(self, grouping: Grouping, values: Floats) -> Floats:
        """NaN for a group none of whose jobs has a value."""
        known = grouping.sums(self.rows, 1.0 - np.isnan(values))
        return np.where(known > 0, grouping.sums(self.rows, np.nan_to_num(values)), np.nan)

    def means(self, grouping: Grouping, values: Floats) -> Floats:
        return self.totals(grouping, values) / self.totals(grouping, values * 0 + 1)

    def gpu_hours_by_state(self) -> dict[str, float] | None:
        if self.states is None or total(self.gpu_hours) is None:
            return None
        each = zip(
            self.states.names, self.totals(self.states, self.gpu_hours).tolist(), strict=True
        )
        return dict(sorted((one for one in each if one[1] >= 0), key=lambda one: -one[1]))

    def groups(self) -> list[JobGroup]:
        return [group for one in groupings_of(self.trace) for group in self._groups_by(one)]

    def _groups_by(self, grouping: Grouping) -> Iterator[JobGroup]:
        """Sizes in their order, and any others with those that waited the most first."""
        jobs, waited_s = grouping.sums(self.rows), self.totals(grouping, self.wait_s)
        hours = self.totals(grouping, self.gpu_hours)
        causes: list[str | None] = [None] * len(jobs)
        if self.wait_s_by_cause is not None:
            each_s = np.array([grouping.sums(self.rows, one) for one in self.wait_s_by_cause])
            causes = [CAUSES[own.argmax()] if own.any() else None for own in each_s.T]
        columns = (
            nan_as_none(hours),
            nan_as_none(self.means(grouping, self.wait_s)),
            nan_as_none(waited_s / (total(self.wait_s) or 1)),
            causes,
            nan_as_none(self.totals(grouping, self.unfinished_gpu_hours)),
            nan_as_none(self.totals(grouping, self.gpu_hours * (1 - self.busy_share))),
        )
        order = np.lexsort(-np.nan_to_num([hours, waited_s]))
        figures = list(zip(*columns, strict=True))
        for at in sorted(order) if grouping.by == "size" else order:
            if jobs[at]:
                yield JobGroup(grouping.by, grouping.names[at], int(jobs[at]), *figures[at])

    def over_time(self, record: LoggedRuns) -> list[LogPeriod]:
        """They span every run. A job from before an export's period is submitted as that begins."""
        trace = self.trace
        first_s = trace.window_start_s
        submit_s = np.fmax(trace.submit_time, -np.inf if first_s is None else first_s)
        timed = np.isin(record.rows, self.rows) & record.is_telling()
        times_s = np.r_[submit_s[self.rows], record.start_s[timed], record.end_s[timed]]
        span_s = max(np.ptp(submit_s[self.rows]), np.ptp(times_s) / _MOST_OVERHANG)
        edges_s = _edges_s(times_s.min(), times_s.max(), span_s, trace.epoch_s)
        place = np.searchsorted(edges_s, submit_s, "right") - 1
        periods = Grouping("time", [""] * (len(edges_s) - 1), place)
        jobs = periods.sums(self.rows)
        untimed_hours = np.where(np.isin(self.rows, record.rows[timed]), 0, self.gpu_hours)
        hours = np.where(jobs > 0, self.totals(periods, untimed_hours), 0)
        if timed.any():
            held_hours = record.held(timed).means(edges_s) * np.diff(edges_s) / 3600
            hours = np.nan_to_num(hours) + held_hours
        by_cause: list[dict[str, float] | None] = [None] * len(jobs)
        if self.wait_s_by_cause is not None:
            each_s = np.array([periods.sums(self.rows, one) for one in self.wait_s_by_cause])
            by_cause = [dict(zip(CAUSES, own, strict=True)) for own in each_s.T.tolist()]
        columns = (
            *(edges_s[:-1].tolist(), edges_s[1:].tolist(), jobs.astype(int).tolist()),
            *(nan_as_none(self.means(periods, self.wait_s)), by_cause, nan_as_none(hours)),
        )
        return [LogPeriod(*figures) for figures in zip(*columns, strict=True)]


def total(values: Floats) -> float | None:
    """Of those that are known, if any is."""
    return None if np.isnan(values).all() else float(np.nansum(values))


def _edges_s(first_s: float, last_s: float, span_s: float, epoch_s: float | None) -> Floats:
    """In steps that suit `span_s`. With dates, days begin at midnight UTC, and weeks on Monday."""
    least_s = span_s / _MOST_PERIODS
    weeks_s = np.ceil(least_s / _PERIODS_S[-1]) * _PERIODS_S[-1]
    step_s = next((one for one in _PERIODS_S if one >= least_s), weeks_s)
    if epoch_s is not None:
        first_s -= (first_s + epoch_s - _FIRST_MONDAY_S) % step_s
    edges_s: Floats = first_s + step_s * np.arange((last_s - first_s) // step_s + 2)
    return edges_s
