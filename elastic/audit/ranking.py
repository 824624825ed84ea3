"""Judging each change's replay, and ranking the changes by their gain and by who pays for it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from elastic.audit.counting import AuditedJobs
from elastic.audit.findings import Remedy
from elastic.audit.proposals import Proposal
from elastic.clusters.tiers import tiers_of
from elastic.common.defaults import MONTH_H
from elastic.common.tables import Bools
from elastic.compare.baseline import BaselineCheck
from elastic.compare.what_if import GroupEffect, WhatIfs, is_noticed, winners_and_losers
from elastic.sched.sim.config import ReplayConfig
from elastic.traces.trace import grouping_by

_MAX_WINNERS = 5  # of each kind of group
_MIN_PROTECTED_SHARE = 0.1  # of the jobs. With fewer, those that they preempt are no scavengers
# A change is harsh if so many of the jobs are in groups whose wait doubles, and grows by so much.
_HARSH_JOB_SHARE, _HARSH_S = 0.05, 1800.0
# Another change leads if it gains this share as much: at half of a harsh one's harm, or for less.
_GENTLER_GAIN_SHARE, _CHEAPER_GAIN_SHARE = 0.75, 0.85
_LEAST_BOUGHT_SHARE = 0.02  # of the average completion time, for a gain to be worth money
_ONE_USERS_SHARE = 0.8  # of all that the winners gain
ONE_USER_GAINS = "Nearly all of the gain is one user's, and many others pay for it."


def is_scavenger(jobs: AuditedJobs) -> Bools:
    """Whether each row of the log is a job that only takes what others leave, and is preempted."""
    classes = jobs.eligibility.job_classes
    tiers = tiers_of([(one.labels, one.reservation) for one in classes], jobs.spec)
    is_preemptible = np.array([bool(tier.preempt) for tier in tiers])[jobs.eligibility.of_row]
    has_others = (~is_preemptible[jobs.rows]).mean() >= _MIN_PROTECTED_SHARE
    found: Bools = is_preemptible & has_others
    return found


class _Judged(NamedTuple):
    remedy: Remedy
    gain_s: float
    """Of the average job that is not set aside."""
    harm_s: float
    """The delay to all the jobs that it hurts badly, in all."""

    @property
    def burden(self) -> tuple[float, bool]:
        """A key that sorts changes from the easiest to make."""
        return self.remedy.monthly_cost, self.remedy.kind == "elastic"


class Judge:
    """Sets the replay of each change against today's.

    A gain counts for nothing in a scavenger's partition or QOS, whose jobs are meant to wait, nor
    in a partition whose waits today's replay misses. Those groups are **set aside**.

    Args:
        jobs: The jobs that are replayed.
        what_ifs: Their replays, which have been made.
        check: That of today's replay against the log.
        span_h: How long the log lasts.
    """

    def __init__(
        self, jobs: AuditedJobs, what_ifs: WhatIfs, check: BaselineCheck, span_h: float
    ) -> None:
        self._jobs, self._what_ifs, self._check, self._span_h = jobs, what_ifs, check, span_h
        self._by, self.set_aside = "partition", list[str]()
        is_protected = ~is_scavenger(jobs)[jobs.rows]
        for by in ("qos", "partition"):
            grouping = grouping_by(jobs.trace, by)
            counts, protected = grouping.sums(jobs.rows), grouping.sums(jobs.rows[is_protected])
            if (scavengers := np.flatnonzero((counts > 0) & (protected == 0))).size:
                self._by, self.set_aside = by, [grouping.names[at] for at in scavengers]
        if self._by == "partition" and check.matches:
            missed = (one.name for one in check.missed if one.by == "partition")
            self.set_aside += [name for name in missed if name not in self.set_aside]
        self.today_wait_s, self._scatter_s = self._wait_and_scatter_s(what_ifs.today)

    def rank(self, replayed: Sequence[Proposal]) -> list[Remedy]:
        """The changes with their figures. The clear gains lead, from the most advisable."""
        judged = sorted(map(self._judge, replayed), key=lambda one: (-one.gain_s, one.burden))
        clear, ranked = [one for one in judged if one.remedy.is_clear], []
        while clear:
            ranked.append(self._most_advisable(clear))
            clear.remove(ranked[-1])
        rest = [one for one in judged if not one.remedy.is_clear]
        return [one.remedy for one in ranked + sorted(rest, key=lambda one: one.remedy.is_harsh)]

    def _most_advisable(self, by_gain: list[_Judged]) -> _Judged:
        """The change with the most gain, unless a gentler or a cheaper one has nearly as much."""
        best = by_gain[0]
        if best.remedy.is_harsh:
            near = [one for one in by_gain if one.gain_s >= _GENTLER_GAIN_SHARE * best.gain_s]
            gentle = [one for one in near if not one.remedy.is_harsh]
            best = (gentle or [one for one in near if 2 * one.harm_s <= best.harm_s] or [best])[0]
        least_s = min(_CHEAPER_GAIN_SHARE * best.gain_s, best.gain_s - self._scatter_s)
        tied = [
            one
            for one in by_gain
            if one.gain_s >= least_s and (one.harm_s <= best.harm_s or not one.remedy.is_harsh)
        ]
        return min(tied, key=lambda one: (one.burden, one is not best))

    def _judge(self, proposal: Proposal) -> _Judged:
        what_ifs, (config, remedy), count = self._what_ifs, proposal, len(self._jobs.rows)
        today, times = what_ifs.times(what_ifs.today), what_ifs.times(config)
        winners, losers = winners_and_losers(what_ifs.effects(config), self._check)
        wait_s, _ = self._wait_and_scatter_s(config)
        gain_s, hurt = self.today_wait_s - wait_s, _badly_hurt(losers)
        is_harsh = sum(one.jobs for one in hurt) >= _HARSH_JOB_SHARE * count
        is_clear = is_noticed(max(gain_s, 0), self.today_wait_s, self._scatter_s)
        if remedy.monthly_cost and gain_s < _LEAST_BOUGHT_SHARE * today.avg_jct_s:
            is_clear = False
        if is_clear and is_harsh and _is_one_users(winners):
            is_clear, remedy = False, replace(remedy, caveat=ONE_USER_GAINS)
        saved_h = (today.avg_jct_s - times.avg_jct_s) * count / 3600
        spent = remedy.monthly_cost * self._span_h / MONTH_H
        remedy = replace(
            remedy,
            avg_wait_s=times.avg_wait_s,
            judged_wait_s=wait_s,
            gain=1 - times.avg_wait_s / today.avg_wait_s if today.avg_wait_s else None,
            is_clear=is_clear and self._check.matches is not False,
            is_harsh=is_harsh,
            avg_jct_s=times.avg_jct_s,
            gpu_hours=times.gpu_hours,
            hours_saved_per_1000=1000 * saved_h / spent if spent else None,
            winners=tuple(_first_of_each_kind(winners)),
            losers=tuple(losers),
        )
        return _Judged(remedy, gain_s, sum(one.jobs * one.jct_change_s for one in hurt))

    def _wait_and_scatter_s(self, config: ReplayConfig) -> tuple[float, float]:
        """A replay's average wait, and how far chance moves that, but for what is set aside."""
        if not self.set_aside:
            return self._what_ifs.times(config).avg_wait_s, self._what_ifs.scatter_s()
        effects = self._what_ifs.effects(config)
        kept = [one for one in effects if one.by == self._by and one.name not in self.set_aside]
        jobs = sum(one.jobs for one in kept) or 1
        return (
            sum(one.jobs * one.avg_wait_s for one in kept) / jobs,
            sum(one.jobs * one.scatter_s for one in kept) / jobs,
        )


def _badly_hurt(losers: Sequence[GroupEffect]) -> list[GroupEffect]:
    """The groups that wait much longer. Kinds overlap, so they are of the kind with most jobs."""
    hurt = [one for one in losers if one.jct_change_s > max(_HARSH_S, one.today_wait_s)]
    by_kind = [[one for one in hurt if one.by == by] for by in ("user", "account", "partition")]
    return max(by_kind, key=lambda own: sum(one.jobs for one in own))


def _is_one_users(winners: Sequence[GroupEffect]) -> bool:
    gains_s = [-one.jobs * one.jct_change_s for one in winners if one.by == "user"]
    return bool(gains_s) and max(gains_s) >= _ONE_USERS_SHARE * sum(gains_s)


def _first_of_each_kind(effects: Iterable[GroupEffect]) -> Iterator[GroupEffect]:
    counts = Counter[str]()
    for effect in effects:
        counts[effect.by] += 1
        if counts[effect.by] <= _MAX_WINNERS:
            yield effect
