"""A job's speed-up and its utility at each count of GPUs, and the prices that follow from them."""

import math
from functools import lru_cache

from mypy_extensions import mypyc_attr

from elastic.profiles.batching import fewest_nodes, round_up_to_replicas
from elastic.sched.cluster import Cluster
from elastic.sched.policies.greedy.parameters import GreedyParameters
from elastic.sched.throughput.model import Layouts
from elastic.sched.throughput.scaling import Option, Scaling


@mypyc_attr(serializable=True)
class SpeedupCurve:
    """The counts of GPUs that are considered for a job, each with its speed-up and its layouts."""

    def __init__(self, scaling: Scaling, layouts: Layouts, least_gain: float) -> None:
        self.scaling = scaling
        self.counts: list[int] = []
        """Rising counts of GPUs, each of which is faster than every smaller one."""
        self.speedups: list[float] = []
        """The speed-up of each count, on its best layout."""
        self._layouts, self._least_gain = layouts, least_gain
        self.spans: list[tuple[int, int]] = []
        """The start and the end, in `_layouts`, of each count's layouts."""
        self.batches: list[int] = []
        self.goodputs: list[float] = []
        self._options: dict[int, list[Option]] = {}

    @staticmethod
    def of(
        scaling: Scaling, cluster: Cluster, parameters: GreedyParameters, least_gpus: int = 0
    ) -> "SpeedupCurve":
        """The curve of a job in this pool, from `least_gpus` on."""
        request, gain = scaling.limits.request, parameters.least_layout_gain
        least, most, per_node = request.min_gpus, request.max_gpus, cluster.gpus_per_node
        replica_gpus = scaling.limits.replica_gpus
        layouts = _candidate_layouts(
            (least, request.gpus, most),
            cluster.most_gpus,
            per_node,
            parameters.count_ratio,
            replica_gpus,
        )
        curve, unit, start = SpeedupCurve(scaling, layouts, gain), scaling.one_gpu_goodput, 0
        curve.batches, curve.goodputs = scaling.best_batches(layouts)
        while start < len(layouts):
            gpus, stop = layouts[start][0], start + 1
            best = packed = curve.goodputs[start]
            while stop < len(layouts) and layouts[stop][0] == gpus:
                best, stop = max(best, curve.goodputs[stop]), stop + 1
            speedup = (packed if best < gain * packed else best) / unit
            to_beat = gain * curve.speedups[-1] if curve.speedups else 0.0
            if max(least, least_gpus) <= gpus <= most and speedup > to_beat:
                curve.counts.append(gpus)
                curve.speedups.append(speedup)
                curve.spans.append((start, stop))
            start = stop
        return curve

    def options(self, at: int) -> list[Option]:
        """The layouts of `counts[at]` GPUs, the best first.

        They are made late, since most curves are replaced before they are used while jobs learn.
        """
        if at not in self._options:
            start, stop = self.spans[at]
            options = [
                Option(self.counts[at], self._layouts[i][1], self.batches[i], self.goodputs[i])
                for i in range(start, stop)
            ]
            packed = options[0]
            options.sort(key=_slowness)
            if options[0].goodput < self._least_gain * packed.goodput:
                options.insert(0, options.pop(options.index(packed)))
            self._options[at] = options
        return self._options[at]

    def up_to(self, gpus: int) -> "SpeedupCurve":
        """The part of the curve with at most so many GPUs, but at least its first count."""
        stop = count_up_to(self.counts, gpus) or 1
        part = SpeedupCurve(self.scaling, self._layouts, self._least_gain)
        part.counts, part.speedups = self.counts[:stop], self.speedups[:stop]
        part.spans, part.batches, part.goodputs = self.spans, self.batches, self.goodputs
        return part


def count_up_to(counts: list[int], gpus: int) -> int:
    """How many of some rising counts are at most this one. Compiled, it is quicker than bisect."""
    at = 0
    while at < len(counts) and counts[at] <= gpus:
        at += 1
    return at


def _slowness(option: Option) -> float:
    return -option.goodput


@lru_cache(maxsize=4096)
def _candidate_layouts(
    asked: tuple[int, int, int],
    pool_gpus: int,
    per_node: int,
    count_ratio: float,
    replica_gpus: int,
) -> Layouts:
    """Counts of GPUs that thin out as they grow, each on its fewest nodes and on some more.

    More nodes are what a fragmented pool has to offer, and on some networks they are faster.
    `asked` is the job's least, requested and largest count.
    """
    least, requested, most = asked
    counts, gpus = {requested, most, min(most, max(least, per_node))}, least
    while gpus < most:
        counts.add(gpus)
        gpus = max(gpus + 1, int(gpus * count_ratio))
        if gpus >= 2 * per_node:
            gpus = fewest_nodes(gpus, per_node) * per_node
        gpus = round_up_to_replicas(gpus, replica_gpus)
    pool_nodes = fewest_nodes(pool_gpus, per_node)
    layouts = set()
    for gpus in counts:
        fewest = fewest_nodes(gpus, per_node)
        spreads = [fewest, fewest + 1, fewest + 2, 3 * fewest // 2]
        spreads += [2 * fewest, 2 * fewest + 2, 3 * fewest, 4 * fewest]
        most_nodes = min(max(fewest, gpus // replica_gpus), pool_nodes)  # no replica is split
        layouts |= {(gpus, min(nodes, most_nodes)) for nodes in spreads}
    return tuple(sorted(layouts))


@mypyc_attr(serializable=True)
class UtilityCurve:
    """The utility of each count of GPUs to one job, and the prices at which it would trade.

    A price is a change in utility for each GPU. Where a job gains only from several GPUs at once,
    such as a whole node, it bids for those together.
    """

    def __init__(
        self,
        curve: SpeedupCurve,
        held: int,
        useful_counts: int,
        keep_utility: float,
        stop_utility: float,
        move_weight: float,
        least_loss: float,
        loss_per_speedup: float,
    ) -> None:
        self.counts, self.speedups = curve.counts, curve.speedups
        self.held = held
        """The GPUs that the job held when it was valued."""
        self.useful_counts = useful_counts
        """How many of the counts it bids for. It takes more only if they are spare."""
        self.keep_utility = keep_utility
        """The utility of staying as it is, with no restart."""
        self.stop_utility = stop_utility
        """The utility of having no GPU, for a running or a waiting job. It is negative."""
        self.move_weight = move_weight
        """Its weight, less the margin that a move must gain."""
        self._least_loss, self._loss_per_speedup = least_loss, loss_per_speedup
        self.bid = self.best_purchase(held)
        self.ask = self.best_sale(held)[0] if held else math.inf

    def after_move(self, speedup: float) -> float:
        """The utility of a new placement. The sooner the job ends, the more its restart counts."""
        loss = self._loss_per_speedup * speedup
        if loss < self._least_loss:
            loss = self._least_loss
        return self.move_weight * speedup / (1 + loss)

    def best_purchase(self, gpus: int, most: float = math.inf) -> tuple[float, int]:
        """The highest price that it would pay to grow by at most `most`, and the count it wants."""
        counts, speedups = self.counts, self.speedups
        utility = self._utility(gpus)
        price, target = 0.0, gpus
        most_gain = self.after_move(speedups[self.useful_counts - 1]) - utility
        for at in range(count_up_to(counts, gpus), self.useful_counts):
            more = counts[at] - gpus
            if more > most or most_gain <= price * more:
                break
            if (gain := self.after_move(speedups[at]) - utility) > price * more:
                price, target = gain / more, counts[at]
        return price, target

    def best_sale(self, gpus: int, wanted: float = math.inf) -> tuple[float, int]:
        """The lowest price at which it would shrink, and the count that it would shrink to.

        The loss is spread over the GPUs that it gives up, but over no more than `wanted`.
        """
        counts, speedups = self.counts, self.speedups
        utility = self._utility(gpus)
        wanted = gpus if gpus < wanted else wanted
        price, target = (utility - self.stop_utility) / wanted, 0
        for at, count in enumerate(counts):
            if count >= gpus:
                break
            loss = utility - self.after_move(speedups[at])
            loss /= gpus - count if gpus - count < wanted else wanted
            if loss <= price:
                price, target = loss, count
        return price, target

    def demand(self, price: float, least: int, most: int) -> int:
        """The count from `least` to `most` that leaves it the most after paying this price."""
        counts, speedups = self.counts, self.speedups
        best, target = -math.inf, least
        for at in range(count_up_to(counts, least - 1), count_up_to(counts, most)):
            if (net := self.after_move(speedups[at]) - price * counts[at]) > best:
                best, target = net, counts[at]
        return target

    def prefers_another_layout(self) -> bool:
        """Whether a layout with no more GPUs than it holds would repay a restart."""
        at = count_up_to(self.counts, self.held) - 1
        return at >= 0 and self.after_move(self.speedups[at]) > self.keep_utility

    def _utility(self, gpus: int) -> float:
        if not gpus:
            return self.stop_utility
        if gpus == self.held:
            return self.keep_utility
        return self.after_move(self.speedups[count_up_to(self.counts, gpus - 1)])
