"""What each GPU count is worth to a job, and the slopes of that curve's concave envelope."""

import math
from bisect import bisect_left, bisect_right

from mypy_extensions import mypyc_attr

from elastic.sched.policies.greedy.curves import SpeedCurve


@mypyc_attr(serializable=True)
class Appraisal:
    """Keeping what it holds is worth `keep_value`; `moved` gives the worth of another speed."""

    __slots__ = (
        "ask",
        "bid",
        "counts",
        "held",
        "keep_value",
        "least_lost",
        "lost_by_speed",
        "move_weight",
        "speeds",
        "stop_value",
        "useful",
    )

    def __init__(
        self,
        curve: SpeedCurve,
        held: int,
        useful: int,
        keep_value: float,
        move_weight: float,
        least_lost: float,
        lost_by_speed: float,
        stop_value: float,
    ) -> None:
        self.counts, self.speeds, self.held = curve.counts, curve.speeds, held
        self.least_lost, self.lost_by_speed = least_lost, lost_by_speed
        self.useful = useful
        """How many of the counts it bids for. It takes more only if they are spare."""
        self.keep_value, self.move_weight, self.stop_value = keep_value, move_weight, stop_value
        self.bid = self.best_purchase(held)
        self.ask = self.best_sale(held)[0] if held else math.inf

    def best_purchase(self, gpus: int, most: float = math.inf) -> tuple[float, int]:
        """The highest gain a GPU from growing by at most `most`, and the count that gives it."""
        counts, speeds = self.counts, self.speeds
        value = self._value(gpus)
        price, target = 0.0, gpus
        ceiling = self.moved(speeds[self.useful - 1]) - value
        for at in range(bisect_right(counts, gpus), self.useful):
            step = counts[at] - gpus
            if step > most or ceiling <= price * step:
                break
            if (gain := self.moved(speeds[at]) - value) > price * step:
                price, target = gain / step, counts[at]
        return price, target

    def demand(self, price: float, least: int, most: int) -> int:
        """The count from `least` to `most` that is worth the most, net of this price a GPU."""
        counts, speeds = self.counts, self.speeds
        best, target = -math.inf, least
        for at in range(bisect_left(counts, least), bisect_right(counts, most)):
            if (net := self.moved(speeds[at]) - price * counts[at]) > best:
                best, target = net, counts[at]
        return target

    def best_sale(self, gpus: int, useful: float = math.inf) -> tuple[float, int]:
        """The least loss a GPU from shrinking, when only `useful` of them count, and the count."""
        useful = gpus if gpus < useful else useful
        counts, speeds = self.counts, self.speeds
        value = self._value(gpus)
        price, target = (value - self.stop_value) / useful, 0
        for at, count in enumerate(counts):
            if count >= gpus:
                break
            loss = value - self.moved(speeds[at])
            loss /= gpus - count if gpus - count < useful else useful
            if loss <= price:
                price, target = loss, count
        return price, target

    def would_rather_move(self) -> bool:
        """To another layout that needs no more GPUs."""
        at = bisect_right(self.counts, self.held) - 1
        return at >= 0 and self.moved(self.speeds[at]) > self.keep_value

    def moved(self, speed: float) -> float:
        """The faster that it runs, the sooner it is over, and the more its restart counts."""
        lost = self.lost_by_speed * speed
        return (
            self.move_weight * speed / (1 + (lost if lost > self.least_lost else self.least_lost))
        )

    def _value(self, gpus: int) -> float:
        if not gpus:
            return self.stop_value
        if gpus == self.held:
            return self.keep_value
        return self.moved(self.speeds[bisect_left(self.counts, gpus)])
