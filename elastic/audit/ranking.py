"""Choosing the changes that are worth a replay, and ranking what those show."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from elastic.audit import proposals, purchases
from elastic.audit.causes import Waits
from elastic.audit.counting import Counted
from elastic.audit.findings import Remedy, Retirement
from elastic.audit.proposals import Proposal
from elastic.clusters.seating import Seating
from elastic.clusters.spec import ClusterSpec, LimitIndex
from elastic.common.defaults import MONTH_H
from elastic.common.diagnostics import ASSUMPTION, Diagnostic
from elastic.common.tables import Floats
from elastic.compare.what_if import GroupEffect, WhatIfs, is_noticed

_LEAST_BINDING = 0.01  # of the logged wait
_MOST_NAMED = 5  # winners, and losers, of each kind of group


@dataclass(frozen=True)
class Effort:
    """How many of each are tried, which bounds the replays."""

    limits: int
    pools: int
    overflows: int
    retiring_rounds: int


THOROUGH, BRISK = Effort(8, 8, 4, 5), Effort(3, 4, 2, 2)


@dataclass(frozen=True)
class Candidates:
    jobs: Counted
    spec: ClusterSpec
    seating: Seating
    waits: Waits | None
    effort: Effort

    @property
    def span_h(self) -> float:
        """In which the jobs came, or if that is shorter, the longest one's run."""
        trace, rows = self.jobs.trace, self.jobs.rows
        longest_s = np.fmax.reduce(trace.duration[rows], initial=1)
        return float(max(np.ptp(trace.submit_time[rows]), longest_s)) / 3600

    def proposals(
        self, orders: Sequence[int], new_types: Sequence[purchases.NewType]
    ) -> list[Proposal]:
        spec, effort, pools = self.spec, self.effort, self._crowded_pools()
        usual = Counter(filter(None, self.jobs.trace.qos or ())).most_common(1) or [("normal", 0)]
        spare_gpus = np.subtract([pool.gpus for pool in spec.pools], self._mean_demand())
        return [
            proposals.elastic_scheduling(spec),  # first, since it takes the longest
            *proposals.raised_limits(spec, self.binding_limits()[: effort.limits], usual[0][0]),
            *proposals.overflows(spec, pools[: effort.overflows], spare_gpus.tolist()),
            *proposals.tighter_time_limits(self.jobs, spec),
            *purchases.purchases(spec, sorted(pools[: effort.pools]), orders, new_types),
        ]

    def retirements(self, replays: WhatIfs) -> list[Retirement]:
        floors = self.seating.floors(self.jobs.trace, self.spec)
        needed = np.maximum(floors, self._mean_demand())
        roomiest = self._crowded_pools()[::-1][: self.effort.pools]
        return purchases.retirements(
            replays, {at: needed[at] for at in roomiest}, self.effort.retiring_rounds
        )

    def untried(self) -> Iterator[Diagnostic]:
        """How many limits and pools were too many for a change to each to be replayed."""
        over = {
            "limits that bind": (len(self.binding_limits()), self.effort.limits),
            "pools": (len(self.spec.pools), self.effort.pools),
        }
        for what, (count, most) in over.items():
            if count > most:
                yield Diagnostic("audit.untried", ASSUMPTION, count=count, what=what, most=most)

    def binding_limits(self) -> list[int]:
        """With no starts to tell which do, those that cover the most work."""
        if self.waits is None:
            hours = self._by_seat(np.nan_to_num(self.jobs.gpu_hours, nan=1))
            weights, least = np.zeros(len(self.spec.limits)), 0.0
            index = LimitIndex(self.spec.limits)
            for seat, seat_hours in zip(self.seating.seats, hours, strict=True):
                weights[[at for at, _ in index.shares_of(seat.labels)]] += seat_hours
        else:
            weights, least = self.waits.by_limit_s, _LEAST_BINDING * self.waits.by_cause_s.sum()
        limits = self.spec.limits
        return [
            at
            for at in np.argsort(-weights, kind="stable").tolist()
            if weights[at] > least and (limits[at].max_gpus or limits[at].max_jobs)
        ]

    def _crowded_pools(self) -> list[int]:
        """Those whose jobs waited the longest for GPUs first."""
        crowding = self._mean_demand() / [pool.gpus for pool in self.spec.pools]
        if self.waits:
            crowding = self._by_pool(self.waits.for_gpus_s()[self.jobs.rows])
        order: list[int] = np.argsort(-crowding, kind="stable").tolist()
        return order

    def _mean_demand(self) -> Floats:
        return self._by_pool(np.nan_to_num(self.jobs.gpu_hours)) / self.span_h

    def _by_seat(self, values: Floats) -> Floats:
        seats = self.seating.of_row[self.jobs.rows]
        return np.bincount(seats, values, len(self.seating.seats)).astype(float)

    def _by_pool(self, values: Floats) -> Floats:
        """A job that may use several pools is shared between them by their sizes."""
        sums, sizes = np.zeros(len(self.spec.pools)), np.array([p.gpus for p in self.spec.pools])
        by_reach = Counter[tuple[int, ...]]()
        for seat, value in zip(self.seating.seats, self._by_seat(values).tolist(), strict=True):
            by_reach[seat.pools] += value
        for pools, value in by_reach.items():
            own = list(pools)
            sums[own] += value * sizes[own] / (sizes[own].sum() or 1)
        return sums


def ranked(replays: WhatIfs, tried: Sequence[Proposal], jobs: int, span_h: float) -> list[Remedy]:
    """By falling gain, and the cheaper first of two that gain alike."""
    today, found = replays.times(replays.today), []
    for variant, remedy in tried:
        times = replays.times(variant)
        noticed = [one for one in replays.effects(variant) if one.is_noticed]
        gain_s = today.avg_wait_s - times.avg_wait_s
        saved_h = (today.avg_jct_s - times.avg_jct_s) * jobs / 3600
        spent = remedy.monthly_cost * span_h / MONTH_H
        found.append(
            replace(
                remedy,
                avg_wait_s=times.avg_wait_s,
                gain=gain_s / today.avg_wait_s if today.avg_wait_s else None,
                is_clear=is_noticed(max(gain_s, 0), today.avg_wait_s, replays.scatter_s()),
                avg_jct_s=times.avg_jct_s,
                gpu_hours=times.gpu_hours,
                hours_saved_per_1000=1000 * saved_h / spent if spent else None,
                winners=_first_few(one for one in noticed if one.jct_change_s < 0),
                losers=_first_few(one for one in reversed(noticed) if one.jct_change_s > 0),
            )
        )
    return sorted(found, key=lambda one: (one.avg_wait_s, one.monthly_cost))


def _first_few(effects: Iterable[GroupEffect]) -> tuple[GroupEffect, ...]:
    seen, kept = Counter[str](), []
    for one in effects:
        seen[one.by] += 1
        kept += [one] * (seen[one.by] <= _MOST_NAMED)
    return tuple(kept)
