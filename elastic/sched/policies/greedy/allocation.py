"""How many GPUs each job gets: jobs trade them at their marginal utility, until none gains.

Each job quotes a **bid**, the most that it would pay for a GPU, and an **ask**, the least that it
would sell one for. A round touches only the jobs that something happened to and those that trade,
so it costs much the same in a pool of any size.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import TypeAlias

from mypy_extensions import mypyc_attr

from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policies.greedy.heap import Heap
from elastic.sched.policies.greedy.parameters import GreedyParameters
from elastic.sched.policies.greedy.placement import (
    Placer,
    StrandedJobs,
    UnpausableJobs,
    follow_best_batch,
)
from elastic.sched.policies.greedy.valuation import JobState, Valuer
from elastic.sched.quotas import UNLIMITED

_Book: TypeAlias = Heap[JobState]
"""Asks by their price, or bids by minus theirs, so that the best comes first."""


@mypyc_attr(serializable=True)
class Market:
    """The bids and asks of one pool's jobs.

    Running jobs grow into free GPUs only when twice the headroom is free, and leave the headroom.
    Newcomers can then start without shrinking anyone, which in a large pool saves most restarts.
    """

    def __init__(self, headroom_gpus: int, parameters: GreedyParameters) -> None:
        self.headroom_gpus, self._most_refusals = headroom_gpus, parameters.most_refusals
        outbid = parameters.least_outbid + parameters.outbid_per_headroom_gpu * headroom_gpus
        self.outbid = min(parameters.most_outbid, outbid)
        """The multiple of a seller's price that a buyer must bid."""
        self._start_bids: _Book = Heap()
        self._grow_bids: _Book = Heap()
        self._spare_bids: _Book = Heap()
        """Of jobs that failed to outbid another, and now wait for GPUs to be spare."""
        self._asks: _Book = Heap()
        self._start_bids_by_size: dict[int, _Book] = defaultdict(Heap)
        """A copy of `_start_bids`, split by the fewest GPUs that each job can use."""
        self._free_gpus = self._spare_gpus = 0
        self._traded: list[JobState] = []

    @staticmethod
    def of(cluster: Cluster, parameters: GreedyParameters) -> "Market":
        """The market of a pool, whose headroom is in whole nodes."""
        headroom_nodes = int(parameters.headroom * cluster.most_gpus / cluster.gpus_per_node)
        return Market(headroom_nodes * cluster.gpus_per_node, parameters)

    def quote(self, state: JobState) -> None:
        """Enter or replace a job's bid and ask, from its utility curve."""
        utility = state.utility
        state.gpus, state.has_traded = utility.held, False
        price, state.wanted_gpus = utility.bid
        if utility.held:
            self._asks.put(state.ask, utility.ask, state)
            state.start_bid.leave()
            if price > 0:
                self._grow_bids.put(state.bid, -price, state)
            else:
                state.bid.leave()
        else:
            state.ask.leave()
            self._start_bids.put(state.bid, -price, state)
            self._start_bids_by_size[utility.counts[0]].put(state.start_bid, -price, state)

    def best_quoted(self, count: int) -> list[JobState]:
        """So many jobs from near the top of each book."""
        books = self._start_bids, self._grow_bids, self._spare_bids, self._asks
        return list(dict.fromkeys([state for book in books for state in book.top(count)]))

    def trade(self, free_gpus: int) -> list[JobState]:
        """Serve the highest bid until none gains. Returns the jobs that traded, to be quoted anew.

        In one round a job only buys or only sells, so the round ends.
        """
        start_bids, grow_bids, spare_bids = self._start_bids, self._grow_bids, self._spare_bids
        self._free_gpus, self._spare_gpus, self._traded = free_gpus, 0, []
        if free_gpus > 2 * self.headroom_gpus:
            self._spare_gpus = free_gpus - self.headroom_gpus
        refused: list[tuple[_Book, float, JobState]] = []
        start_tries = spare_tries = self._most_refusals
        while True:
            asked = self.outbid * self._asks.lowest
            book, price = None, 0.0
            bid = -start_bids.lowest
            if bid > 0 and start_tries and (self._free_gpus or bid > asked):
                book, price = start_bids, bid
            bid = -grow_bids.lowest
            if bid > price and (bid > asked or self._available_to(grow_bids.first()) > 0):
                book, price = grow_bids, bid
            bid = -spare_bids.lowest
            if bid > price and spare_tries and self._spare_gpus > 0:
                book, price = spare_bids, bid
            if book is None:
                break
            buyer = book.first()
            buyer.bid.leave()
            if not self._buy(buyer, price, may_displace=price > asked and book is not spare_bids):
                refused.append((start_bids if book is start_bids else spare_bids, price, buyer))
                if book is start_bids:
                    start_tries -= 1
                elif book is spare_bids:
                    spare_tries -= 1
        for book, price, buyer in refused:
            if not buyer.has_traded:
                book.put(buyer.bid, -price, buyer)
        return self._traded

    def fill(self, free_gpus: int) -> JobState | None:
        """Give free GPUs to the best waiting job that fits, however many above it do not."""
        if self._start_bids.lowest == math.inf:
            return None
        best, lowest = None, math.inf
        for size, book in self._start_bids_by_size.items():
            if size <= free_gpus and book.lowest < lowest:
                lowest, best = book.lowest, book.first()
        if best:
            best.gpus = best.utility.best_purchase(0, free_gpus)[1]
        return best

    def _available_to(self, buyer: JobState) -> int:
        """A job that was waiting may use the headroom. One that was running may not."""
        return max(0, self._spare_gpus) if buyer.utility.held else self._free_gpus

    def _buy(self, buyer: JobState, price: float, *, may_displace: bool) -> bool:
        utility, gpus, target = buyer.utility, buyer.gpus, buyer.wanted_gpus
        available = self._available_to(buyer)
        missing, gain = target - gpus - available, price * (target - gpus)
        has_displaced = missing > 0 and may_displace and self._displace(buyer, missing, gain)
        if not has_displaced:
            if missing > 0:
                price, target = utility.best_purchase(gpus, available)
                if price <= 0:
                    return False
            # It would go on buying until the next bidder's turn, so take all those steps at once.
            # It may use the headroom only for the counts that it bids for, and spare GPUs for any.
            most_useful = min(gpus + available, utility.counts[utility.useful_counts - 1])
            most = max(most_useful, gpus + self._spare_gpus)
            if most > target:
                lowest = min(self._start_bids.lowest, self._grow_bids.lowest)
                next_bid = -min(0.0, min(lowest, self._spare_bids.lowest))
                target = utility.demand(next_bid, target, most)
        self._set_gpus(buyer, target)
        price, buyer.wanted_gpus = utility.best_purchase(target)
        if price > 0:
            self._grow_bids.put(buyer.bid, -price, buyer)
        return True

    def _displace(self, buyer: JobState, missing: int, gain: float) -> bool:
        """Free so many GPUs, if the sellers lose well under `gain`. Otherwise change nothing.

        To start, a job may displace several others. To grow, it may displace only one.
        """
        asks, outbid = self._asks, self.outbid
        approached: list[tuple[float, JobState]] = []
        sales: list[tuple[JobState, int]] = []
        while missing > 0 and not (approached and buyer.gpus):
            if outbid * asks.lowest * missing >= gain:
                break
            seller = asks.first()
            approached.append((asks.lowest, seller))
            seller.ask.leave()
            # A seller restarts anyway, so it may as well refill some of the headroom.
            wanted = missing + self.headroom_gpus // 2
            price, target = seller.utility.best_sale(seller.gpus, wanted)
            if seller is buyer or outbid * price * missing >= gain:
                break
            sales.append((seller, target))
            gain -= outbid * price * min(missing, seller.gpus - target)
            missing -= seller.gpus - target
        if missing > 0:
            for ask, seller in approached:
                asks.put(seller.ask, ask, seller)
            return False
        for seller, target in sales:
            self._set_gpus(seller, target)
            if target:
                asks.put(seller.ask, seller.utility.best_sale(target)[0], seller)
        return True

    def _set_gpus(self, state: JobState, gpus: int) -> None:
        bought = gpus - state.gpus
        self._free_gpus -= bought
        self._spare_gpus = min(self._free_gpus, self._spare_gpus - bought)
        state.gpus = gpus
        state.leave_market()
        if not state.has_traded:
            state.has_traded = True
            self._traded.append(state)


@mypyc_attr(serializable=True)
class PoolPrices:
    """What a pool's GPUs would cost a job from another pool, and what its jobs would pay for more.

    They come from the best of the market's bids and asks, each followed along its job's curve.
    """

    def __init__(self, market: Market, free_gpus: int, parameters: GreedyParameters) -> None:
        self.sold_gpus = 0
        """The cheapest GPUs, which have been promised to newcomers since the prices were taken."""
        self._bids: list[tuple[float, int, int]] = []
        """A price, the GPUs that are wanted at it, and the index of the job that wants them."""
        self._asks: list[tuple[float, int]] = []
        markup = parameters.outsider_premium * market.outbid
        for state in market.best_quoted(parameters.quoted_jobs):
            utility = state.utility
            gpus, (price, target) = utility.held, utility.bid
            while price > 0:
                self._bids.append((price, target - gpus, state.job.index))
                gpus, (price, target) = target, utility.best_purchase(target)
            gpus = utility.held
            while gpus:
                price, target = utility.best_sale(gpus)
                self._asks.append((markup * price, gpus - target))
                gpus = target
        self._bids.sort(reverse=True)
        # A free GPU costs what the job that would otherwise take it bids.
        for price, gpus, _ in self._bids:
            if not free_gpus:
                break
            self._asks.append((price, min(gpus, free_gpus)))
            free_gpus -= min(gpus, free_gpus)
        self._asks.append((0.0, free_gpus))
        self._asks.sort()

    def cost(self, gpus: int) -> float:
        """The price of so many GPUs in all, which is infinite if they cannot be had."""
        total, sold = 0.0, self.sold_gpus
        for price, offered in self._asks:
            taken = min(gpus, max(0, offered - sold))
            total, gpus, sold = total + price * taken, gpus - taken, max(0, sold - offered)
            if not gpus:
                return total
        return math.inf

    def gain_without(self, leaver: JobState) -> float:
        """What the pool's other jobs would gain from the GPUs of one that left."""
        total, gpus = 0.0, leaver.utility.held
        for price, wanted, index in self._bids:
            if not gpus:
                break
            if index != leaver.job.index:
                total, gpus = total + price * min(wanted, gpus), max(0, gpus - wanted)
        return total


@mypyc_attr(serializable=True)
class Allocator:
    """Runs the rounds of one pool: value the jobs that need it, let them trade, and place them."""

    def __init__(
        self,
        cluster: Cluster,
        parameters: GreedyParameters,
        work_left_s: Callable[[JobState, Cluster], float],
    ) -> None:
        self.parameters = parameters
        self.market = Market.of(cluster, parameters)
        if self.market.headroom_gpus:
            parameters = parameters._replace(review_ages=parameters.review_ages_with_headroom)
        # In a large pool, stopping a job for a newcomer mostly churns: GPUs soon come free.
        start_bonus = max(parameters.start_bonus, self.market.outbid)
        self.valuer = Valuer(cluster, parameters, work_left_s, start_bonus)
        self._unpausable = UnpausableJobs(cluster, parameters.most_recalled)
        self._states: dict[Job, JobState] = {}
        self._placer = Placer(self.market.outbid, parameters)
        self._reviews: Heap[JobState] = Heap()
        self._review_slack_s = parameters.review_slack_s if self.market.headroom_gpus else 0.0
        self._now_s = 0.0
        self._stranded = StrandedJobs(parameters.most_recalled) if cluster.has_node_rules else None
        self._is_short_of_room, self._drops = False, cluster.admission == "drop"
        self._has_limits, self._learns = cluster.has_limits, cluster.learn is not None

    def run_round(self, cluster: Cluster) -> None:
        """Revalue the jobs that need it, let all trade, and place those whose counts changed.

        Then a reviewed job may move to a better layout, and any GPUs left go to waiting jobs.
        """
        market, reviews = self.market, self._reviews
        self._now_s = cluster.now_s
        self._note_events(cluster)
        reviewed = self._review(cluster)
        if traded := market.trade(cluster.free_gpus):
            self._place(traded, cluster)
        for state in reviewed:
            if state.utility.prefers_another_layout():
                self._place([state], cluster)
        self._fill(cluster)
        if self._stranded is not None and self._stranded.has_any() != self._is_short_of_room:
            self._limit_growth(cluster)
        if self._drops:
            for job in cluster.arrived:
                if not job.gpus:
                    self.remove(job)
        if reviews.lowest < math.inf:
            cluster.wake_at(reviews.lowest + self._review_slack_s)

    def add(self, state: JobState) -> None:
        """Use this state for a job that is about to arrive, in place of a new one."""
        self._states[state.job] = state

    def remove(self, job: Job) -> JobState:
        """Forget a job, and return its state."""
        state = self._states.pop(job)
        self.valuer.forget(state)
        self._placer.follow(state, ())
        state.leave_market()
        state.review.leave()
        if not job.constraints.is_pausable:
            self._unpausable.remove(job)
        if self._stranded is not None:
            self._stranded.remove(job)
        return state

    def is_stranded(self, job: Job) -> bool:
        """Whether a job has left the market, since the free GPUs are of no use to it."""
        return self._stranded is not None and self._stranded.has(job)

    def set_gpu_speed(self, state: JobState, gpu_speed: float, cluster: Cluster) -> None:
        """Revalue a job between rounds, because this pool's GPUs have proved faster or slower."""
        state.count_work(cluster.now_s)
        state.gpu_speed, self._now_s = gpu_speed, cluster.now_s
        self._revalue(state, cluster)

    def _limit_growth(self, cluster: Cluster) -> None:
        """Keep jobs to their requests for as long as any is stranded, or let them grow again.

        A stranded job does not bid, so the GPUs that it lacks would otherwise seem to cost nothing.
        """
        self._is_short_of_room = not self._is_short_of_room
        running = [state for job, state in self._states.items() if job.gpus and job.is_pausable]
        for state in running:
            self._revalue(state, cluster, is_changed=False)
        grown = [state for state in running if state.gpus > state.most_gpus]
        for state in grown:
            state.gpus = state.most_gpus
            self._place([state], cluster)
        if grown:
            self._note_room(cluster)
            self._fill(cluster)

    def _fill(self, cluster: Cluster) -> None:
        while starter := self.market.fill(cluster.free_gpus):
            self._place([starter], cluster)

    def _note_room(self, cluster: Cluster) -> None:
        if self._stranded is not None:
            for job in self._stranded.recall(cluster):
                self._revalue(self._states[job], cluster)

    def _note_events(self, cluster: Cluster) -> None:
        states = self._states
        self._unpausable.note_outages(cluster)
        for job in cluster.departed:
            if job in states:  # if not, the router has moved it to another pool
                state = self.remove(job)
                state.count_work(job.placed_s)
                has_run = state.work_done_s > 0 or job.ending not in ("cancelled", None)
                if has_run and job.constraints.is_pausable:
                    state.life_table.end(state.work_bin)
        for job in cluster.evicted:
            states[job].count_work(job.placed_s)
            states[job].speedup = 0.0
            self._unpausable.remove(job)
            self._revalue(states[job], cluster)
        for job in cluster.arrived:
            if job not in states:
                states[job] = self.valuer.new_state(job, job.request.profile)
            self._revalue(states[job], cluster)

    def _review(self, cluster: Cluster) -> list[JobState]:
        """Revalue the jobs whose values are stale. Returns those that may want another layout."""
        states, reviews, reviewed = self._states, self._reviews, []
        for job in cluster.rescaled:
            if job.gpus:
                follow_best_batch(job, cluster, self.parameters.least_batch_gain)
                if job.constraints.is_pausable:
                    reviewed.append(states[job])
            self._revalue(states[job], cluster)
        if self._unpausable.sidelined:
            for job in self._unpausable.recall(cluster):
                self._revalue(states[job], cluster)
        self._note_room(cluster)
        while reviews.lowest <= self._now_s:
            state = reviews.first()
            self._revalue(state, cluster, is_changed=self._learns)
            if state.job.gpus and state.job.constraints.is_pausable:
                reviewed.append(state)
        if self.valuer.congestion.has_shifted():
            for state in states.values():
                self._revalue(state, cluster, is_changed=False)
        return reviewed

    def _revalue(self, state: JobState, cluster: Cluster, is_changed: bool = True) -> None:
        job = state.job
        if is_changed:
            self._placer.follow(state, job.placement)
        is_out = self._stranded is not None and self._stranded.holds(job, cluster)
        if not (is_out or job.constraints.is_pausable):
            is_out = job.gpus > 0 or self._unpausable.sidelines(job, cluster)
        if is_out:
            state.leave_market()
            state.review.leave()
            state.has_traded = False
            return
        state.most_gpus = job.request.gpus if self._is_short_of_room else UNLIMITED
        review_s = self.valuer.revalue(state, cluster, self._now_s, is_changed)
        self.market.quote(state)
        if not self._now_s < state.review.key <= review_s:
            self._reviews.put(state.review, review_s, state)

    def _place(self, traded: list[JobState], cluster: Cluster) -> None:
        """Free these jobs' GPUs, and give each the count that it has won, the weightiest first."""
        if self._is_short_of_room and len(traded) > 1:
            # Not every winner will have room. So sellers go first, and then the oldest.
            for state in sorted(traded, key=_turn):
                self._place([state], cluster)
            return
        if len(traded) > 1:
            traded.sort(key=lightness)
        old_placements = [state.job.placement for state in traded]
        for state in traded:
            if state.job.gpus:
                cluster.preempt(state.job, reason="other jobs gain more from its GPUs")
        # Jobs that can never move choose first. Any that they push aside are placed again too.
        for state in traded.copy():
            if state.gpus and not state.job.constraints.is_pausable:
                for job, old in self._unpausable.start(state.job, cluster):
                    traded.append(self._states[job])
                    old_placements.append(old)
        for at, state in enumerate(traded):
            has_won = state.gpus > 0
            if state.gpus and state.job.constraints.is_pausable:
                if self._has_limits:
                    state.gpus = min(state.gpus, cluster.most_for(state.job))
                if self._stranded is not None:
                    state.gpus = cluster.room_for(state.job, state.gpus)
                if moved := self._placer.place(state, old_placements[at], cluster):
                    self._revalue(moved, cluster)
            if has_won and self._stranded is not None and not state.job.gpus:
                self._stranded.add(state.job)
            self._revalue(state, cluster)


def _turn(state: JobState) -> tuple[bool, int]:
    return state.gpus >= state.job.gpus, state.job.index


def lightness(state: JobState) -> float:
    """A sort key that puts the weightiest job first."""
    return -state.utility.move_weight
