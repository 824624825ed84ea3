"""Trading GPUs between jobs at their marginal value, touching only the jobs that trade.

Each job quotes the most it would pay for a GPU and the least it would sell one for. These are
the slopes of its concave envelope on either side of what it has. Every trade raises the total
value, so a round ends.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from heapq import heapify, heappop, heappush
from typing import TypeAlias

_SELLERS_COMPARED = 4
_REFUSALS_A_ROUND = 4
_MARGIN = 1.001  # so that rounding never causes a trade


class Bidder:
    """What each GPU count is worth to one job.

    Its present count is worth `keep_value`; any other, its speed times `move_weight`.
    """

    __slots__ = (
        "counts",
        "gpus",
        "held",
        "keep_value",
        "move_weight",
        "order",
        "speeds",
        "stop_value",
        "version",
    )

    def __init__(self, order: int) -> None:
        self.order = order
        """Ties go to the lower."""
        self.counts: Sequence[int] = ()
        self.speeds: Sequence[float] = ()
        self.held = 0
        """The GPUs that it had when the round began."""
        self.gpus = 0
        """The GPUs that the trades so far leave it."""
        self.keep_value = self.move_weight = self.stop_value = 0.0
        self.version = 0

    def value(self, gpus: int) -> float:
        if gpus == self.held:
            return self.keep_value
        if not gpus:
            return self.stop_value
        return self.move_weight * self.speeds[bisect_left(self.counts, gpus)]

    def best_purchase(self, most: float = math.inf) -> tuple[float, int]:
        """The highest gain for each GPU from growing by at most `most`, and the count then."""
        gpus, weight, counts, speeds = self.gpus, self.move_weight, self.counts, self.speeds
        value = self.value(gpus)
        price, target = 0.0, gpus
        if 0 < self.held - gpus <= most:
            price, target = (self.keep_value - value) / (self.held - gpus), self.held
        for at in range(bisect_right(counts, gpus), bisect_right(counts, gpus + most)):
            gain = (weight * speeds[at] - value) / (counts[at] - gpus)
            if gain > price and counts[at] != self.held:
                price, target = gain, counts[at]
        return price, target

    def best_sale(self, wanted: float = math.inf) -> tuple[float, int]:
        """The least loss for each GPU from shrinking, when only `wanted` of them are of use."""
        gpus, weight, counts, speeds = self.gpus, self.move_weight, self.counts, self.speeds
        value = self.value(gpus)
        price, target = (value - self.value(0)) / min(gpus, wanted), 0
        for at in range(bisect_left(counts, gpus)):
            count = counts[at]
            kept = self.keep_value if count == self.held else weight * speeds[at]
            loss = (value - kept) / (gpus - count if gpus - count < wanted else wanted)
            if loss <= price:
                price, target = loss, count
        return price, target


# Price, a tie-break, the bidder's version when it was quoted, and the bidder.
_Quote: TypeAlias = tuple[float, int, int, Bidder]


class Market:
    def __init__(self) -> None:
        self._buyers: list[_Quote] = []
        self._sellers: list[_Quote] = []
        self._tidy_at = 1000
        self._free = 0
        self._traded: dict[Bidder, None] = {}

    def quote(self, bidder: Bidder) -> None:
        """Enter a bidder, or tell the market that its values have changed."""
        bidder.version += 1
        price, _ = bidder.best_purchase()
        if price > 0:
            heappush(self._buyers, (-price, bidder.order, bidder.version, bidder))
        if bidder.gpus:
            heappush(self._sellers, (bidder.best_sale()[0], -bidder.order, bidder.version, bidder))

    def withdraw(self, bidder: Bidder) -> None:
        bidder.version += 1

    def trade(self, free_gpus: int) -> list[Bidder]:
        """Trade until nobody gains. The bidders returned must be quoted again."""
        self._free, self._traded = free_gpus, {}
        refused: list[_Quote] = []
        while len(refused) < _REFUSALS_A_ROUND and (quote := _top(self._buyers)):
            cheapest = _top(self._sellers)
            outbids = cheapest is not None and -quote[0] > _MARGIN * cheapest[0]
            if not (self._free or outbids):
                break
            heappop(self._buyers)
            if not self._buy(quote[3], may_displace=outbids):
                refused.append(quote)
        for quote in refused:
            heappush(self._buyers, quote)
        if len(self._buyers) + len(self._sellers) > self._tidy_at:
            self._discard_stale()
        return list(self._traded)

    def _buy(self, buyer: Bidder, *, may_displace: bool) -> bool:
        price, target = buyer.best_purchase()
        step = target - buyer.gpus
        if step > self._free and not (may_displace and self._make_room(buyer, step, price * step)):
            price, target = buyer.best_purchase(self._free)
            if price <= 0:
                return False
        self._move(buyer, target)
        return True

    def _make_room(self, buyer: Bidder, step: int, gain: float) -> bool:
        """Free `step` GPUs if that loses less than `gain`; otherwise change nothing."""
        wanted = step - self._free
        seen: list[_Quote] = []
        before: dict[Bidder, int] = {}
        while wanted > 0:
            price, target, seller = math.inf, 0, buyer
            for candidate in before:
                if candidate.gpus and (sale := candidate.best_sale(wanted))[0] < price:
                    (price, target), seller = sale, candidate
            for _ in range(_SELLERS_COMPARED):
                quote = _top(self._sellers)
                if quote is None or quote[0] >= min(price, gain / wanted):
                    break
                seen.append(heappop(self._sellers))
                if (candidate := quote[3]) is not buyer:
                    before[candidate] = candidate.gpus
                    if (sale := candidate.best_sale(wanted))[0] < price:
                        (price, target), seller = sale, candidate
            if _MARGIN * price * wanted >= gain:
                break
            gain -= price * min(wanted, seller.gpus - target)
            wanted -= seller.gpus - target
            seller.gpus = target

        for quote in seen:
            heappush(self._sellers, quote)
        for seller, gpus in before.items():
            target, seller.gpus = seller.gpus, gpus
            if wanted <= 0 and target != gpus:
                self._move(seller, target)
        return wanted <= 0

    def _move(self, bidder: Bidder, gpus: int) -> None:
        self._free -= gpus - bidder.gpus
        bidder.gpus = gpus
        self._traded[bidder] = None
        self.quote(bidder)

    def _discard_stale(self) -> None:
        for heap in (self._buyers, self._sellers):
            heap[:] = [quote for quote in heap if quote[2] == quote[3].version]
            heapify(heap)
        self._tidy_at = 1000 + 2 * (len(self._buyers) + len(self._sellers))


def _top(heap: list[_Quote]) -> _Quote | None:
    while heap:
        quote = heap[0]
        if quote[2] == quote[3].version:
            return quote
        heappop(heap)
    return None
