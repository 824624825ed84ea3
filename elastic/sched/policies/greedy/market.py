"""Trading GPUs between jobs at their marginal value, touching only the jobs that trade.

Each job quotes the most that it would pay for a GPU, and the least that it would sell one for.
"""

import math
from collections import defaultdict
from typing import Final, TypeAlias

from mypy_extensions import mypyc_attr

from elastic.sched.policies.greedy.contender import Contender
from elastic.sched.policies.greedy.heap import Heap

# Taking GPUs from a job costs it a second restart to get them back, so a buyer must bid well
# over the seller's price. The more headroom there is to wait for, the higher that bar.
_LEAST_OUTBID: Final = 1.3
_MOST_OUTBID: Final = 8.0
_OUTBID_BY_HEADROOM: Final = 0.12
_REFUSALS_A_ROUND: Final = 2
_LEADERS: Final = 31  # of each book

_Book: TypeAlias = Heap[Contender]
"""Asks by their price, and bids by minus theirs, so that the best comes first."""


@mypyc_attr(serializable=True)
class Market:
    """Running jobs grow only when twice `headroom` GPUs are free, and leave that many.

    Newcomers can then start without shrinking anyone, which on a large cluster saves most restarts.
    """

    def __init__(self, headroom: int) -> None:
        self._headroom = headroom
        self.outbid = min(_MOST_OUTBID, _LEAST_OUTBID + _OUTBID_BY_HEADROOM * headroom)
        # A job that fails to outbid another waits among the patient for GPUs to come free.
        self._starters: _Book = Heap()
        self._eager: _Book = Heap()
        self._patient: _Book = Heap()
        self._sellers: _Book = Heap()
        # The starters again, by the fewest GPUs that each can use.
        self._starters_by_need: dict[int, _Book] = defaultdict(Heap)
        self._free = self._spare = 0
        self._traded: list[Contender] = []

    def quote(self, bidder: Contender) -> None:
        """Enter a bidder, or tell the market that it has been appraised anew."""
        worth = bidder.appraisal
        bidder.gpus, bidder.has_traded = worth.held, False
        price, bidder.wanted = worth.bid
        if worth.held:
            self._sellers.put(bidder.ask, worth.ask, bidder)
            bidder.need.leave()
            if price > 0:
                self._eager.put(bidder.bid, -price, bidder)
            else:
                bidder.bid.leave()
        else:
            bidder.ask.leave()
            self._starters.put(bidder.bid, -price, bidder)
            self._starters_by_need[worth.counts[0]].put(bidder.need, -price, bidder)

    def leaders(self) -> list[Contender]:
        """Those whose bids and asks are among the best."""
        books = self._starters, self._eager, self._patient, self._sellers
        return list(dict.fromkeys([one for book in books for one in book.top(_LEADERS)]))

    def trade(self, free_gpus: int) -> list[Contender]:
        """Trade until nobody gains, and list the bidders that did. They must be quoted again.

        In one round a job only buys or only sells, so the round ends.
        """
        starters, eager, patient = self._starters, self._eager, self._patient
        self._free, self._traded = free_gpus, []
        self._spare = free_gpus - self._headroom if free_gpus > 2 * self._headroom else 0
        refused: list[tuple[_Book, float, Contender]] = []
        starters_refused = patient_refused = 0
        while True:
            asked = self.outbid * self._sellers.lowest
            book, price = None, 0.0
            bid = -starters.lowest
            if bid > 0 and starters_refused < _REFUSALS_A_ROUND and (self._free or bid > asked):
                book, price = starters, bid
            bid = -eager.lowest
            if bid > price and (
                bid > asked or (self._spare if eager.first().appraisal.held else self._free) > 0
            ):
                book, price = eager, bid
            bid = -patient.lowest
            if bid > price and self._spare > 0 and patient_refused < _REFUSALS_A_ROUND:
                book, price = patient, bid
            if book is None:
                break
            buyer = book.first()
            buyer.bid.leave()
            if not self._buy(buyer, price, price > asked and book is not patient):
                refused.append((starters if book is starters else patient, price, buyer))
                starters_refused += book is starters
                patient_refused += book is patient
        for book, price, buyer in refused:
            if not buyer.has_traded:
                book.put(buyer.bid, -price, buyer)
        return self._traded

    def fill(self, free_gpus: int) -> Contender | None:
        """Start the highest bidder that fits, however many above it do not."""
        if self._starters.lowest == math.inf:
            return None
        best, lowest = None, math.inf
        for need, book in self._starters_by_need.items():
            if need <= free_gpus and book.lowest < lowest:
                lowest, best = book.lowest, book.first()
        if best:
            best.gpus = best.appraisal.best_purchase(0, free_gpus)[1]
        return best

    def _buy(self, buyer: Contender, price: float, may_displace: bool) -> bool:
        worth, gpus, target = buyer.appraisal, buyer.gpus, buyer.wanted
        available = self._free if not worth.held else self._spare if self._spare > 0 else 0
        missing = target - gpus - available
        if missing <= 0 or not (
            may_displace and self._make_room(buyer, missing, price * (target - gpus))
        ):
            if missing > 0:
                price, target = worth.best_purchase(gpus, available)
                if price <= 0:
                    return False
            # It would go on buying until the next bidder's turn, so take all those steps at once.
            most = max(min(gpus + available, worth.counts[worth.useful - 1]), gpus + self._spare)
            if most > target:
                others = min(self._starters.lowest, self._eager.lowest)
                rival = -min(0.0, min(others, self._patient.lowest))
                target = worth.demand(rival, target, most)
        self._move(buyer, target)
        price, buyer.wanted = worth.best_purchase(target)
        if price > 0:
            self._eager.put(buyer.bid, -price, buyer)
        return True

    def _make_room(self, buyer: Contender, missing: int, gain: float) -> bool:
        """Free that many GPUs if it loses well under `gain`; otherwise change nothing.

        To start, a job may displace several others; to grow, only one.
        """
        sellers, outbid = self._sellers, self.outbid
        asked: list[tuple[float, Contender]] = []
        sales: list[tuple[Contender, int]] = []
        while missing > 0 and not (asked and buyer.gpus):
            if outbid * sellers.lowest * missing >= gain:
                break
            asked.append((sellers.lowest, seller := sellers.first()))
            seller.ask.leave()
            # A seller restarts anyway, so it may as well refill some of the headroom.
            price, target = seller.appraisal.best_sale(seller.gpus, missing + self._headroom // 2)
            if seller is buyer or outbid * price * missing >= gain:
                break
            sales.append((seller, target))
            gain -= outbid * price * min(missing, seller.gpus - target)
            missing -= seller.gpus - target
        if missing > 0:
            for ask, seller in asked:
                sellers.put(seller.ask, ask, seller)
            return False
        for seller, target in sales:
            self._move(seller, target)
            if target:
                sellers.put(seller.ask, seller.appraisal.best_sale(target)[0], seller)
        return True

    def _move(self, bidder: Contender, gpus: int) -> None:
        more = gpus - bidder.gpus
        self._free = free = self._free - more
        self._spare = free if free < self._spare - more else self._spare - more
        bidder.gpus = gpus
        bidder.withdraw()
        if not bidder.has_traded:
            bidder.has_traded = True
            self._traded.append(bidder)
