"""What each GPU count is worth to a job, and the slopes of that curve's concave envelope."""

import math
from bisect import bisect_left, bisect_right

from mypy_extensions import mypyc_attr

from elastic.sched.policies.greedy.curves import SpeedCurve


@mypyc_attr(serializable=True)
class Appraisal:
    """Keeping what it holds is worth `keep_value`; moving, the new speed times `move_weight`.

    Jobs that are alike in all of that share one, with the answers that it has worked out.
    """

    __slots__ = (
        "_purchases",
        "_sales",
        "ask",
        "bid",
        "counts",
        "held",
        "keep_value",
        "layouts",
        "move_weight",
        "speed",
        "speeds",
        "stop_value",
        "useful",
    )

    def __init__(
        self,
        curve: SpeedCurve,
        held: int,
        speed: float,
        useful: int,
        keep_value: float,
        move_weight: float,
        stop_value: float,
    ) -> None:
        self.counts, self.speeds, self.layouts = curve
        self.held, self.speed = held, speed
        self.useful = useful
        """How many of the counts it bids for. It takes more only if they are spare."""
        self.keep_value, self.move_weight, self.stop_value = keep_value, move_weight, stop_value
        self._purchases: dict[tuple[int, float], tuple[float, int]] = {}
        self._sales: dict[tuple[int, float], tuple[float, int]] = {}
        self.bid = self.best_purchase(held)
        self.ask = self.best_sale(held)[0] if held else math.inf

    def best_purchase(self, gpus: int, most: float = math.inf) -> tuple[float, int]:
        """The highest gain a GPU from growing by at most `most`, and the count that gives it."""
        if known := self._purchases.get((gpus, most)):
            return known
        counts, speeds, weight = self.counts, self.speeds, self.move_weight
        value = self._value(gpus)
        price, target = 0.0, gpus
        ceiling = weight * speeds[self.useful - 1] - value
        for at in range(bisect_right(counts, gpus), self.useful):
            step = counts[at] - gpus
            if step > most or ceiling <= price * step:
                break
            if (gain := weight * speeds[at] - value) > price * step:
                price, target = gain / step, counts[at]
        self._purchases[gpus, most] = price, target
        return price, target

    def demand(self, price: float, least: int, most: int) -> int:
        """The count from `least` to `most` that is worth the most, net of this price a GPU."""
        counts, speeds, weight = self.counts, self.speeds, self.move_weight
        best, target = -math.inf, least
        for at in range(bisect_left(counts, least), bisect_right(counts, most)):
            if (net := weight * speeds[at] - price * counts[at]) > best:
                best, target = net, counts[at]
        return target

    def best_sale(self, gpus: int, useful: float = math.inf) -> tuple[float, int]:
        """The least loss a GPU from shrinking, when only `useful` of them count, and the count."""
        useful = gpus if gpus < useful else useful
        if known := self._sales.get((gpus, useful)):
            return known
        counts, speeds, weight = self.counts, self.speeds, self.move_weight
        value = self._value(gpus)
        price, target = (value - self.stop_value) / useful, 0
        for at in range(bisect_left(counts, gpus)):
            count = counts[at]
            loss = value - weight * speeds[at]
            loss /= gpus - count if gpus - count < useful else useful
            if loss <= price:
                price, target = loss, count
        self._sales[gpus, useful] = price, target
        return price, target

    def _value(self, gpus: int) -> float:
        if not gpus:
            return self.stop_value
        if gpus == self.held:
            return self.keep_value
        return self.move_weight * self.speeds[bisect_left(self.counts, gpus)]
