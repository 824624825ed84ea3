"""Trading GPUs between jobs at their marginal value, touching only the jobs that trade.

Each job quotes the most that it would pay for a GPU, and the least that it would sell one for.
"""

import math
from collections import defaultdict
from heapq import heapify, heappop, heappush
from typing import Generic, TypeVar

from elastic.sched.policies.greedy.bidder import Bidder

B = TypeVar("B", bound=Bidder)

# Taking GPUs from a job costs it a second restart to get them back, so a buyer must bid well
# over the seller's price. The more headroom there is to wait for, the higher that bar.
_LEAST_OUTBID, _MOST_OUTBID, _OUTBID_BY_HEADROOM = 1.2, 6.0, 0.1
_REFUSALS_A_ROUND = 2


class _Book(Generic[B]):
    """Quotes, lowest first. One lapses when its bidder's version moves on."""

    __slots__ = ("_heap", "_tidy_at")

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, int, B]] = []
        self._tidy_at = 1000

    def add(self, key: float, order: int, bidder: B) -> None:
        heap = self._heap
        heappush(heap, (key, order, bidder.version, bidder))
        if len(heap) > self._tidy_at:
            heap[:] = [quote for quote in heap if quote[2] == quote[3].version]
            heapify(heap)
            self._tidy_at = 1000 + 2 * len(heap)

    def lowest(self) -> float:
        heap = self._heap
        while heap:
            key, _, version, bidder = heap[0]
            if version == bidder.version:
                return key
            heappop(heap)
        return math.inf

    def first(self) -> B:
        """Whose quote `lowest` has just given."""
        return self._heap[0][3]

    def pop(self) -> B:
        return heappop(self._heap)[3]


class Market(Generic[B]):
    """Running jobs grow only when twice `headroom` GPUs are free, and leave that many.

    Newcomers can then start without shrinking anyone, which on a large cluster saves most restarts.
    """

    def __init__(self, headroom: int) -> None:
        self._headroom = headroom
        self._outbid = min(_MOST_OUTBID, _LEAST_OUTBID + _OUTBID_BY_HEADROOM * headroom)
        # A job that fails to outbid another waits among the patient for GPUs to come free.
        self._starters, self._eager, self._patient = _Book[B](), _Book[B](), _Book[B]()
        self._sellers = _Book[B]()
        # The starters again, by the fewest GPUs that each can use.
        self._starters_by_need: dict[int, _Book[B]] = defaultdict(_Book)
        self._free = self._spare = 0
        self._traded: dict[B, None] = {}

    def quote(self, bidder: B) -> None:
        """Enter a bidder, or tell the market that its values have changed."""
        bidder.version += 1
        price = self._bid(bidder)
        if bidder.gpus:
            self._offer(bidder)
        else:
            self._starters_by_need[bidder.counts[0]].add(-price, bidder.order, bidder)

    def withdraw(self, bidder: B) -> None:
        bidder.version += 1

    def trade(self, free_gpus: int) -> list[B]:
        """Trade until nobody gains, and list the bidders that did. They must be quoted again.

        In one round a job only buys or only sells, so the round ends.
        """
        starters, eager, patient = self._starters, self._eager, self._patient
        self._free, self._traded = free_gpus, {}
        self._spare = free_gpus - self._headroom if free_gpus > 2 * self._headroom else 0
        refused: list[tuple[_Book[B], float, B]] = []
        refusals = {starters: 0, patient: 0, eager: 0}
        while True:
            asked = self._outbid * self._sellers.lowest()
            book, price = None, 0.0
            if refusals[starters] < _REFUSALS_A_ROUND:
                bid = -starters.lowest()
                if bid > 0 and (self._free or bid > asked):
                    book, price = starters, bid
            bid = -eager.lowest()
            if bid > price and (bid > asked or self._available(eager.first())):
                book, price = eager, bid
            if self._spare > 0 and refusals[patient] < _REFUSALS_A_ROUND:
                bid = -patient.lowest()
                if bid > price:
                    book, price = patient, bid
            if book is None:
                break
            buyer = book.pop()
            if not self._buy(buyer, price, may_displace=price > asked and book is not patient):
                refused.append((starters if book is starters else patient, price, buyer))
                refusals[book] += 1
        for book, price, buyer in refused:
            if buyer not in self._traded:
                book.add(-price, buyer.order, buyer)
        return list(self._traded)

    def fill(self, free_gpus: int) -> B | None:
        """Start the highest bidder that fits, however many above it do not."""
        books = (book for need, book in self._starters_by_need.items() if need <= free_gpus)
        book = min(books, key=_Book.lowest, default=None)
        if book is None or book.lowest() == math.inf:
            return None
        starter = book.pop()
        starter.settle(starter.best_purchase(free_gpus)[1])
        return starter

    def _bid(self, bidder: B) -> float:
        price, bidder.wanted = bidder.best_purchase()
        if price > 0:
            (self._eager if bidder.gpus else self._starters).add(-price, bidder.order, bidder)
        return price

    def _offer(self, bidder: B) -> None:
        if bidder.gpus:
            self._sellers.add(bidder.best_sale()[0], -bidder.order, bidder)

    def _available(self, buyer: B) -> int:
        return max(0, self._spare) if buyer.held else self._free

    def _buy(self, buyer: B, price: float, *, may_displace: bool) -> bool:
        gpus, target, available = buyer.gpus, buyer.wanted, self._available(buyer)
        missing = target - gpus - available
        gain = price * (target - gpus)
        displaced = missing > 0 and may_displace and self._make_room(buyer, missing, gain)
        if missing > 0 and not displaced:
            price, target = buyer.best_purchase(available)
            if price <= 0:
                return False
        if not displaced:
            # It would go on buying until the next bidder's turn, so take all those steps at once.
            rival = -min(0.0, self._starters.lowest(), self._eager.lowest(), self._patient.lowest())
            most = max(min(gpus + available, buyer.counts[buyer.useful - 1]), gpus + self._spare)
            target = buyer.demand(rival, target, most)
        self._move(buyer, target)
        self._bid(buyer)
        return True

    def _make_room(self, buyer: B, missing: int, gain: float) -> bool:
        """Free that many GPUs if it loses well under `gain`; otherwise change nothing.

        To start, a job may displace several others; to grow, only one.
        """
        asked: list[tuple[float, B]] = []
        sales: list[tuple[B, int]] = []
        while missing > 0 and not (asked and buyer.gpus):
            if self._outbid * (ask := self._sellers.lowest()) * missing >= gain:
                break
            asked.append((ask, seller := self._sellers.pop()))
            # A seller restarts anyway, so it may as well refill some of the headroom.
            price, target = seller.best_sale(missing + self._headroom // 2)
            if seller is buyer or self._outbid * price * missing >= gain:
                break
            sales.append((seller, target))
            gain -= self._outbid * price * min(missing, seller.gpus - target)
            missing -= seller.gpus - target
        if missing > 0:
            for ask, seller in asked:
                self._sellers.add(ask, -seller.order, seller)
            return False
        for seller, target in sales:
            self._move(seller, target)
            self._offer(seller)
        return True

    def _move(self, bidder: B, gpus: int) -> None:
        self._free -= gpus - bidder.gpus
        self._spare = min(self._free, self._spare - (gpus - bidder.gpus))
        bidder.settle(gpus)
        bidder.version += 1
        self._traded[bidder] = None
