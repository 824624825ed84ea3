"""Choosing each job's type of GPU, by what it gains there against what other jobs would lose."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple

from elastic.sched.beliefs import Scaling
from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policies.greedy.auction import Auction
from elastic.sched.policies.greedy.contender import Contender
from elastic.sched.policies.greedy.prices import Prices
from elastic.sched.router import PoolRouter

# In one round. On a large cluster, jobs take turns to be considered.
_MOST_MOVES, _MOST_CONSIDERED = 4, 24
_WORTH_REVISING = 0.1
_WORTH_ANOTHER_TYPE = 1.09  # beyond what any move must gain


class _Stay(NamedTuple):
    pool: int
    contender: Contender
    paces: dict[int, float]
    """A GPU of each of its pools, in average GPUs."""


def _one_gpu_goodput(scaling: Scaling) -> float:
    """As its profile has it, unless reports differ by more than their noise."""
    is_off = abs(math.log(scaling.throughputs.one_gpu_ratio)) > _WORTH_REVISING
    return (scaling if is_off else scaling.prior).one_gpu_goodput


class Exchange(PoolRouter):
    """Each pool's auction decides the counts. A job goes where it has most left after paying."""

    def __init__(self, state: Any, policies: Sequence[Any], **setting: Any) -> None:
        super().__init__(state, policies, **setting)
        self._cluster = self.cluster
        self._pools: list[tuple[Auction, Cluster]] = [
            (policy.auction(pool.view), pool.view)
            for policy, pool in zip(policies, self.pools, strict=True)
        ]
        self._stays: dict[Job, _Stay] = {}
        self._prices: dict[int, Prices] = {}

    def handles(self, job: Job) -> bool:
        offers = job.constraints.speeds or {}
        has_choice = len(offers) > 1 and not any(one.is_overflow for one in offers.values())
        return has_choice and job.is_pausable

    def moves_while_waiting(self, job: Job) -> bool:
        return super().moves_while_waiting(job) and not self.handles(job)

    def choose_pool(self, job: Job) -> int:
        if not self.handles(job):
            return super().choose_pool(job)
        paces = self._paces_of(job)
        fastest = max(paces, key=paces.__getitem__)
        # Jobs with the same pools count their work alike, so the first pool keeps their lengths.
        contender = self._pools[0][0].contender_for(job, (job.request.profile, *paces))
        contender.pace = paces[job.pool]
        contender.left_s = self._pools[0][0].left_s(contender, self._cluster)
        auction, view = self._pools[fastest]
        curve = auction.curve_for(contender, self._cluster.scaling_in(job, fastest), view)
        contender.weight = auction.crowd.weight(curve, paces[fastest], contender.left_s)
        self._stays[job] = stay = _Stay(fastest, contender, paces)
        _, gpus, pool = max((*self._best_in(pool, job, stay), pool) for pool in paces)
        if not gpus:
            return super().choose_pool(job)
        self._prices_in(pool).sell(gpus)
        return pool

    def route(self, job: Job, index: int) -> None:
        super().route(job, index)
        if stay := self._stays.get(job):
            contender = stay.contender.continued_as(job, stay.paces[index])
            self._stays[job] = _Stay(index, contender, stay.paces)
            self._pools[index][0].expect(contender)

    def release(self, job: Job) -> None:
        super().release(job)
        self._stays.pop(job, None)

    def run_pools(self, *, is_tick: bool = False) -> None:
        super().run_pools(is_tick=is_tick)
        self._prices = {}

    def rebalance(self) -> None:
        super().rebalance()
        for job in self._cluster.rescaled if self._cluster.learn else ():
            if stay := self._stays.get(job):
                self._revise(job, stay)
        considered = list(islice(self._stays, _MOST_CONSIDERED))
        for job in considered:
            self._stays[job] = self._stays.pop(job)
        for _ in range(_MOST_MOVES):
            if not (gains := [one for one in self._gains(considered) if one[0] > 0]):
                break
            _, job, pool = max(gains, key=itemgetter(0))
            considered.remove(job)
            self._pools[job.pool][0].let_go(self._stays[job].contender, self._cluster.now_s)
            self.move(job, pool)
            self.run_pools()
        self._prices = {}

    def _revise(self, job: Job, stay: _Stay) -> None:
        """Reports may show that its types differ by more, or by less, than its profiles say."""
        paces, (auction, view) = self._paces_of(job), self._pools[stay.pool]
        if any(
            abs(math.log(pace / stay.paces[at])) > _WORTH_REVISING for at, pace in paces.items()
        ):
            stay.paces.update(paces)
            auction.set_pace(stay.contender, paces[stay.pool], view)

    def _gains(self, jobs: list[Job]) -> Iterator[tuple[float, Job, int]]:
        for job in jobs:
            own, contender, paces = stay = self._stays[job]
            worth = contender.appraisal
            here = _WORTH_ANOTHER_TYPE * worth.keep_value if worth.held else worth.stop_value
            here -= self._prices_in(own).gain_without(contender)
            for pool in paces:
                if pool != own:
                    yield self._best_in(pool, job, stay)[0] - here, job, pool

    def _best_in(self, pool: int, job: Job, stay: _Stay) -> tuple[float, int]:
        """The most that it would have left there after paying, and on how many GPUs."""
        (auction, view), prices = self._pools[pool], self._prices_in(pool)
        curve = auction.curve_for(stay.contender, self._cluster.scaling_in(job, pool), view)
        most = self._cluster.most_for(job) if self._cluster.has_limits else view.most_gpus
        return auction.best_offer(
            stay.contender,
            curve,
            stay.paces[pool],
            prices,
            max(most, job.request.gpus),
            self._cluster.now_s,
        )

    def _prices_in(self, pool: int) -> Prices:
        if pool not in self._prices:
            auction, view = self._pools[pool]
            self._prices[pool] = Prices(auction.market, view.free_gpus)
        return self._prices[pool]

    def _paces_of(self, job: Job) -> dict[int, float]:
        pools, sizes = job.constraints.pools, [pool.gpus for pool in self._cluster.spec.pools]
        rates = {at: _one_gpu_goodput(self._cluster.scaling_in(job, at)) for at in pools}
        mean = sum(rates[at] * sizes[at] for at in pools) / sum(sizes[at] for at in pools)
        return {at: rate / mean for at, rate in rates.items()}
