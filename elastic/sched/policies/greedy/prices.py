"""What a pool's GPUs would cost a job from another pool, and what its own would pay for more."""

import math
from typing import Final, TypeAlias

from mypy_extensions import mypyc_attr

from elastic.sched.policies.greedy.contender import Contender
from elastic.sched.policies.greedy.market import Market

_OUTSIDERS_PREMIUM: Final = 1.1  # for GPUs that a job holds

_Lot: TypeAlias = tuple[float, int]
"""A price for each GPU, and so many GPUs."""


@mypyc_attr(serializable=True)
class Prices:
    """From the best of the market's bids and asks, each followed along its job's curve."""

    def __init__(self, market: Market, free_gpus: int) -> None:
        self._bids: list[tuple[float, int, int]] = []
        self._asks: list[_Lot] = []
        for trader in market.leaders():
            worth = trader.appraisal
            gpus, (price, target) = worth.held, worth.bid
            while price > 0:
                self._bids.append((price, target - gpus, trader.job.index))
                gpus, (price, target) = target, worth.best_purchase(target)
            gpus = worth.held
            while gpus:
                price, target = worth.best_sale(gpus)
                self._asks.append((_OUTSIDERS_PREMIUM * market.outbid * price, gpus - target))
                gpus = target
        self._bids.sort(reverse=True)
        # A free GPU costs what the job that would otherwise take it bids.
        for price, gpus, _ in self._bids:
            if not free_gpus:
                break
            self._asks.append((price, taken := min(gpus, free_gpus)))
            free_gpus -= taken
        self._asks.append((0.0, free_gpus))
        self._asks.sort()
        self._sold = 0

    def cost(self, gpus: int) -> float:
        total, skip = 0.0, self._sold
        for price, lot in self._asks:
            taken = min(gpus, max(0, lot - skip))
            total, gpus, skip = total + price * taken, gpus - taken, max(0, skip - lot)
            if not gpus:
                return total
        return math.inf

    def sell(self, gpus: int) -> None:
        self._sold += gpus

    def gain_without(self, leaver: Contender) -> float:
        """To the others, from its GPUs."""
        total, gpus = 0.0, leaver.appraisal.held
        for price, lot, index in self._bids:
            if not gpus:
                break
            if index != leaver.job.index:
                total, gpus = total + price * min(lot, gpus), max(0, gpus - lot)
        return total
