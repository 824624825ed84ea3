"""What each GPU count is worth to one job, and the slopes of that curve's concave envelope."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence


class Bidder:
    """Keeping what it holds is worth `keep_value`; moving, the new speed times `move_weight`."""

    __slots__ = (
        "counts",
        "gpus",
        "held",
        "keep_value",
        "move_weight",
        "order",
        "speeds",
        "stop_value",
        "useful",
        "value",
        "version",
        "wanted",
    )

    def __init__(self, order: int) -> None:
        self.order = order
        """Ties go to the lower."""
        self.counts: Sequence[int] = ()
        self.speeds: Sequence[float] = ()
        self.useful = 0
        """How many of the counts it bids for. It takes more only if they are spare."""
        self.keep_value = self.move_weight = self.stop_value = 0.0
        self.held = 0
        """The GPUs that it had when the round began."""
        self.gpus, self.value = 0, 0.0
        """What the trades so far leave it, and the worth of that."""
        self.wanted = 0
        """The count that its standing bid is for."""
        self.version = 0

    def settle(self, gpus: int) -> None:
        self.gpus = gpus
        if not gpus:
            self.value = self.stop_value
        elif gpus == self.held:
            self.value = self.keep_value
        else:
            self.value = self.move_weight * self.speeds[bisect_left(self.counts, gpus)]

    def best_purchase(self, most: float = math.inf) -> tuple[float, int]:
        """The highest gain a GPU from growing by at most `most`, and the count that gives it."""
        gpus, value, weight = self.gpus, self.value, self.move_weight
        counts, speeds = self.counts, self.speeds
        price, target = 0.0, gpus
        ceiling = weight * speeds[self.useful - 1] - value
        for at in range(bisect_right(counts, gpus), self.useful):
            step = counts[at] - gpus
            if step > most or ceiling <= price * step:
                break
            if (gain := weight * speeds[at] - value) > price * step:
                price, target = gain / step, counts[at]
        return price, target

    def demand(self, price: float, least: int, most: int) -> int:
        """The count from `least` to `most` that is worth the most, net of this price a GPU."""
        counts, speeds, weight = self.counts, self.speeds, self.move_weight
        best, target = -math.inf, least
        for at in range(bisect_left(counts, least), bisect_right(counts, most)):
            if (net := weight * speeds[at] - price * counts[at]) > best:
                best, target = net, counts[at]
        return target

    def best_sale(self, useful: float = math.inf) -> tuple[float, int]:
        """The least loss a GPU from shrinking, when only `useful` of them count, and the count."""
        gpus, value, weight = self.gpus, self.value, self.move_weight
        counts, speeds = self.counts, self.speeds
        price, target = (value - self.stop_value) / (gpus if gpus < useful else useful), 0
        for at in range(bisect_left(counts, gpus)):
            count = counts[at]
            loss = value - weight * speeds[at]
            loss /= gpus - count if gpus - count < useful else useful
            if loss <= price:
                price, target = loss, count
        return price, target
