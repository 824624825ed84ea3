"""How many GPUs each job gets: jobs trade them at their marginal utility, until none gains.

Each job quotes a **bid**, the most that it would pay for a GPU, and an **ask**, the least that it
would sell one for. A round touches only the jobs that something happened to and those that trade,
so it costs much the same in a pool of any size.
"""

import math
from collections import defaultdict
from typing import TypeAlias

from mypy_extensions import mypyc_attr

from elastic.sched.cluster import Cluster
from elastic.sched.policies.greedy.heap import Heap
from elastic.sched.policies.greedy.parameters import GreedyParameters
from elastic.sched.policies.greedy.valuation import JobState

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


def lightness(state: JobState) -> float:
    """A sort key that puts the weightiest job first."""
    return -state.utility.move_weight
