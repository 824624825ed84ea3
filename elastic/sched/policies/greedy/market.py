"""Trading GPUs between jobs at their marginal value, touching only the jobs that trade.

Each job quotes the most that it would pay for a GPU, and the least that it would sell one for.
"""

import math
from collections import defaultdict
from heapq import heapify, heappop, heappush
from typing import Final, TypeAlias

from mypy_extensions import mypyc_attr

from elastic.sched.policies.greedy.contender import Contender

# Taking GPUs from a job costs it a second restart to get them back, so a buyer must bid well
# over the seller's price. The more headroom there is to wait for, the higher that bar.
_LEAST_OUTBID: Final = 1.2
_MOST_OUTBID: Final = 6.0
_OUTBID_BY_HEADROOM: Final = 0.1
_REFUSALS_A_ROUND: Final = 2
_QUOTES_A_TIDY: Final = 1000

_Book: TypeAlias = list[tuple[float, int, int, Contender]]
"""A heap of quotes: a key, a tie-break, the bidder's version at the time, and the bidder."""


def _lowest(book: _Book) -> float:
    while book:
        key, _, version, bidder = book[0]
        if version == bidder.version:
            return key
        heappop(book)
    return math.inf


@mypyc_attr(serializable=True)
class Market:
    """Running jobs grow only when twice `headroom` GPUs are free, and leave that many.

    Newcomers can then start without shrinking anyone, which on a large cluster saves most restarts.
    """

    def __init__(self, headroom: int) -> None:
        self._headroom = headroom
        self._outbid = min(_MOST_OUTBID, _LEAST_OUTBID + _OUTBID_BY_HEADROOM * headroom)
        # A job that fails to outbid another waits among the patient for GPUs to come free.
        self._starters: _Book = []
        self._eager: _Book = []
        self._patient: _Book = []
        self._sellers: _Book = []
        # The starters again, by the fewest GPUs that each can use.
        self._starters_by_need: dict[int, _Book] = defaultdict(list)
        self._quotes_to_tidy = _QUOTES_A_TIDY
        self._free = self._spare = 0
        self._traded: dict[Contender, None] = {}

    def quote(self, bidder: Contender) -> None:
        """Enter a bidder, or tell the market that it has been appraised anew."""
        worth, order = bidder.appraisal, bidder.order
        bidder.version = version = bidder.version + 1
        bidder.gpus = worth.held
        price, bidder.wanted = worth.bid
        if worth.held:
            heappush(self._sellers, (worth.ask, -order, version, bidder))
            if price > 0:
                heappush(self._eager, (-price, order, version, bidder))
        else:
            heappush(self._starters, quote := (-price, order, version, bidder))
            heappush(self._starters_by_need[worth.counts[0]], quote)
        self._quotes_to_tidy -= 1
        if not self._quotes_to_tidy:
            self._tidy()

    def trade(self, free_gpus: int) -> list[Contender]:
        """Trade until nobody gains, and list the bidders that did. They must be quoted again.

        In one round a job only buys or only sells, so the round ends.
        """
        starters, eager, patient = self._starters, self._eager, self._patient
        self._free, self._traded = free_gpus, {}
        self._spare = free_gpus - self._headroom if free_gpus > 2 * self._headroom else 0
        refused: list[tuple[_Book, float, Contender]] = []
        starters_refused = patient_refused = 0
        while True:
            asked = self._outbid * _lowest(self._sellers)
            book, price = None, 0.0
            if starters and starters_refused < _REFUSALS_A_ROUND:
                bid = -_lowest(starters)
                if bid > 0 and (self._free or bid > asked):
                    book, price = starters, bid
            bid = -_lowest(eager)
            if bid > price and (
                bid > asked or (self._spare if eager[0][3].appraisal.held else self._free) > 0
            ):
                book, price = eager, bid
            if self._spare > 0 and patient_refused < _REFUSALS_A_ROUND:
                bid = -_lowest(patient)
                if bid > price:
                    book, price = patient, bid
            if book is None:
                break
            buyer = heappop(book)[3]
            if not self._buy(buyer, price, price > asked and book is not patient):
                refused.append((starters if book is starters else patient, price, buyer))
                starters_refused += book is starters
                patient_refused += book is patient
        for book, price, buyer in refused:
            if buyer not in self._traded:
                heappush(book, (-price, buyer.order, buyer.version, buyer))
        return list(self._traded)

    def fill(self, free_gpus: int) -> Contender | None:
        """Start the highest bidder that fits, however many above it do not."""
        best, lowest = None, math.inf
        for need, book in self._starters_by_need.items():
            if book and need <= free_gpus and _lowest(book) < lowest:
                lowest, _, _, best = book[0]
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
                rival = -min(
                    0.0, _lowest(self._starters), _lowest(self._eager), _lowest(self._patient)
                )
                target = worth.demand(rival, target, most)
        self._move(buyer, target)
        price, buyer.wanted = worth.best_purchase(target)
        if price > 0:
            heappush(self._eager, (-price, buyer.order, buyer.version, buyer))
        return True

    def _make_room(self, buyer: Contender, missing: int, gain: float) -> bool:
        """Free that many GPUs if it loses well under `gain`; otherwise change nothing.

        To start, a job may displace several others; to grow, only one.
        """
        sellers, outbid = self._sellers, self._outbid
        asked: _Book = []
        sales: list[tuple[Contender, int]] = []
        while missing > 0 and not (asked and buyer.gpus):
            if outbid * _lowest(sellers) * missing >= gain:
                break
            asked.append(quote := heappop(sellers))
            seller = quote[3]
            # A seller restarts anyway, so it may as well refill some of the headroom.
            price, target = seller.appraisal.best_sale(seller.gpus, missing + self._headroom // 2)
            if seller is buyer or outbid * price * missing >= gain:
                break
            sales.append((seller, target))
            gain -= outbid * price * min(missing, seller.gpus - target)
            missing -= seller.gpus - target
        if missing > 0:
            for quote in asked:
                heappush(sellers, quote)
            return False
        for seller, target in sales:
            self._move(seller, target)
            if target:
                ask, _ = seller.appraisal.best_sale(target)
                heappush(sellers, (ask, -seller.order, seller.version, seller))
        return True

    def _move(self, bidder: Contender, gpus: int) -> None:
        more = gpus - bidder.gpus
        self._free = free = self._free - more
        self._spare = free if free < self._spare - more else self._spare - more
        bidder.gpus = gpus
        bidder.version += 1
        self._traded[bidder] = None

    def _tidy(self) -> None:
        books = self._starters, self._eager, self._patient, self._sellers
        for book in (*books, *self._starters_by_need.values()):
            book[:] = [quote for quote in book if quote[2] == quote[3].version]
            heapify(book)
        self._quotes_to_tidy = _QUOTES_A_TIDY + sum(map(len, books))
