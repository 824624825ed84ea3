"""Which pool each elastic job uses: the one where it has most left after paying for its GPUs.

Each pool's own allocator decides the counts. A GPU's price is what the pool's jobs would gain from
it, so a fast type of GPU goes to the jobs that it speeds up most.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import islice
from operator import itemgetter
from typing import Any

from elastic.sched.job import Job
from elastic.sched.policies.greedy.allocation import Allocator
from elastic.sched.policies.greedy.market import PoolPrices
from elastic.sched.policies.greedy.valuation import JobState
from elastic.sched.router import PoolRouter


class GreedyRouter(PoolRouter):
    """Routes by price each job that can be paused and has several pools of its own."""

    passes_on_limits = True

    def __init__(self, state: Any, policies: Sequence[Any], **setting: Any) -> None:
        super().__init__(state, policies, **setting)
        self._allocators: list[Allocator] = [
            policy.allocator_for(pool.view)
            for policy, pool in zip(policies, self.pools, strict=True)
        ]
        self._parameters = self._allocators[0].parameters
        self._states: dict[Job, JobState] = {}
        """Of the jobs that are routed by price, in the order of their turns to be considered."""
        self._gpu_speeds: dict[Job, dict[int, float]] = {}
        self._prices: dict[int, PoolPrices] = {}
        """By pool, as they have stood since its policy last had a round."""

    def moves_while_waiting(self, job: Job) -> bool:
        return super().moves_while_waiting(job) and not _is_routed_by_price(job)

    def choose_pool(self, job: Job) -> int:
        if not _is_routed_by_price(job):
            return super().choose_pool(job)
        speeds = self._gpu_speeds[job] = self._gpu_speeds_of(job)
        # Jobs with the same pools count their work alike, so the first pool keeps their lengths.
        first = self._allocators[0].valuer
        state = self._states[job] = first.new_state(job, (job.request.profile, *speeds))
        state.gpu_speed = speeds[job.pool]
        state.work_left_s = first.work_left_s(state, self.cluster)
        # One weight must serve to compare all the pools. It is taken in the likeliest choice.
        fastest = max(speeds, key=speeds.__getitem__)
        valuer, view = self._allocators[fastest].valuer, self.pools[fastest].view
        curve = valuer.speedup_curve(state, self.cluster.scaling_in(job, fastest), view)
        state.weight = valuer.congestion.weight(curve, speeds[fastest], state.work_left_s)

        _, gpus, index = max((*self._best_deal(job, index), index) for index in speeds)
        if not gpus:
            return super().choose_pool(job)
        self._prices_in(index).sold_gpus += gpus
        return index

    def route(self, job: Job, index: int) -> None:
        super().route(job, index)
        if job in self._states:
            self._states[job] = self._states[job].in_new_pool(self._gpu_speeds[job][index])
            self._allocators[index].add(self._states[job])

    def unroute(self, job: Job) -> None:
        if job in self._states and job in self.pools[job.pool].queue.arrived:
            self._allocators[job.pool].remove(job)  # which will not hear that it came or went
        super().unroute(job)

    def release(self, job: Job) -> None:
        super().release(job)
        if job in self._states:
            del self._states[job], self._gpu_speeds[job]

    def run_pools(self, *, is_tick: bool = False) -> None:
        super().run_pools(is_tick=is_tick)
        self._prices = {}

    def rebalance(self) -> None:
        """Also move the few jobs that would gain most in another pool, running or not."""
        super().rebalance()
        if self.cluster.learn:
            for job in filter(self._states.__contains__, self.cluster.rescaled):
                if self.is_routed(job):
                    self._revise_gpu_speeds(job)
        considered = list(islice(self._states, self._parameters.most_considered))
        for job in considered:
            self._states[job] = self._states.pop(job)
        considered = list(filter(self.is_routed, considered))
        for _ in range(self._parameters.most_moves):
            if not (moves := [move for move in self._gains(considered) if move[0] > 0]):
                break
            _, job, index = max(moves, key=itemgetter(0))
            considered.remove(job)
            self._allocators[job.pool].remove(job).count_work(self.cluster.now_s)
            self.move(job, index)
            self.run_pools()
        self._prices = {}

    def _gains(self, jobs: list[Job]) -> Iterator[tuple[float, Job, int]]:
        """What all jobs together would gain, if each of these went to each of its other pools."""
        for job in jobs:
            if self._allocators[job.pool].is_stranded(job):
                for index in self._gpu_speeds[job]:
                    if index != job.pool and self._state.make_room(job, index, False) is not None:
                        yield math.inf, job, index
                continue
            utility = self._states[job].utility
            here = utility.stop_utility
            if utility.held:
                here = self._parameters.other_pool_margin * utility.keep_utility
            here -= self._prices_in(job.pool).gain_without(self._states[job])
            for index in self._gpu_speeds[job]:
                if index != job.pool:
                    yield self._best_deal(job, index)[0] - here, job, index

    def _best_deal(self, job: Job, index: int) -> tuple[float, int]:
        """The most utility that a job would have left in a pool after paying, and its GPUs then."""
        state, cluster, view = self._states[job], self.cluster, self.pools[index].view
        valuer, prices = self._allocators[index].valuer, self._prices_in(index)
        curve = valuer.speedup_curve(state, cluster.scaling_in(job, index), view)
        utility = valuer.utility_curve(
            state, curve, self._gpu_speeds[job][index], 0, 0.0, cluster.now_s
        )
        most_gpus = max(job.request.gpus, min(cluster.most_for(job), view.most_gpus))
        best, best_gpus = -math.inf, 0
        for at in range(min(utility.useful_counts, bisect_right(curve.counts, most_gpus))):
            left = utility.after_move(curve.speedups[at]) - prices.cost(curve.counts[at])
            if left > best:
                best, best_gpus = left, curve.counts[at]
        return best, best_gpus

    def _prices_in(self, index: int) -> PoolPrices:
        if index not in self._prices:
            market, free_gpus = self._allocators[index].market, self.pools[index].view.free_gpus
            self._prices[index] = PoolPrices(market, free_gpus, self._parameters)
        return self._prices[index]

    def _gpu_speeds_of(self, job: Job) -> dict[int, float]:
        """A job's speed on one GPU of each of its pools, over its speed on an average one."""
        rates = {}
        for index in job.constraints.pools:
            scaling = self.cluster.scaling_in(job, index)
            is_corrected = self._is_notable(scaling.model.one_gpu_ratio)
            rates[index] = (scaling if is_corrected else scaling.prior).one_gpu_goodput
        sizes = {index: self.pools[index].view.most_gpus for index in rates}
        mean = sum(rates[index] * sizes[index] for index in rates) / sum(sizes.values())
        return {index: rate / mean for index, rate in rates.items()}

    def _revise_gpu_speeds(self, job: Job) -> None:
        """Reports may show that a job's pools differ by more, or by less, than its profiles say."""
        speeds, old = self._gpu_speeds_of(job), self._gpu_speeds[job]
        if any(self._is_notable(speed / old[index]) for index, speed in speeds.items()):
            self._gpu_speeds[job], view = speeds, self.pools[job.pool].view
            self._allocators[job.pool].set_gpu_speed(self._states[job], speeds[job.pool], view)

    def _is_notable(self, ratio: float) -> bool:
        """Whether a ratio of speeds is further from 1 than the noise of reports would put it."""
        return abs(math.log(ratio)) > self._parameters.least_gpu_speed_change


def _is_routed_by_price(job: Job) -> bool:
    pools = job.constraints.pools
    return job.is_pausable and len(pools) > 1 and not any(map(job.constraints.is_overflow, pools))
