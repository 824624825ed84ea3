"""The few layouts that the greedy policies consider for a job, with their speeds."""

from bisect import bisect_right
from functools import lru_cache
from typing import Final

from mypy_extensions import mypyc_attr

from elastic.profiles.batching import fewest_nodes
from elastic.sched.beliefs import Layouts, Option, Scaling

_COUNT_RATIO: Final = 1.25
# More GPUs or more nodes must earn their keep, or noise in the profile would choose.
_WORTH_MORE_GPUS: Final = 1.02
_WORTH_MORE_NODES: Final = 1.02


@mypyc_attr(serializable=True)
class SpeedCurve:
    """While jobs learn, most curves are replaced before they are used. So options are made late."""

    def __init__(self, scaling: Scaling, layouts: Layouts) -> None:
        self.scaling = scaling
        """That it was drawn from."""
        self.counts: list[int] = []
        """Rising, and only those that are faster than every smaller one."""
        self.speeds: list[float] = []
        """On each count's best layout, in units of one GPU."""
        self.spans: list[tuple[int, int]] = []
        """Of each count's layouts."""
        self._layouts = layouts
        self._options: dict[int, list[Option]] = {}
        self.batches: list[int] = []
        self.goodputs: list[float] = []

    def options(self, at: int) -> list[Option]:
        """For that place's count, the best first."""
        if at not in self._options:
            start, stop = self.spans[at]
            options = [
                Option(self.counts[at], self._layouts[i][1], self.batches[i], self.goodputs[i])
                for i in range(start, stop)
            ]
            packed = options[0]
            options.sort(key=_slowness)
            if options[0].goodput < _WORTH_MORE_NODES * packed.goodput:
                options.insert(0, options.pop(options.index(packed)))
            self._options[at] = options
        return self._options[at]

    def up_to(self, gpus: int) -> "SpeedCurve":
        stop, part = bisect_right(self.counts, gpus) or 1, SpeedCurve(self.scaling, self._layouts)
        part.counts, part.speeds, part.spans = self.counts[:stop], self.speeds[:stop], self.spans
        part.batches, part.goodputs = self.batches, self.goodputs
        return part


def curve_of(scaling: Scaling, cluster_gpus: int, gpus_per_node: int) -> SpeedCurve:
    request = scaling.limits.request
    least, most = request.min_gpus, request.max_gpus
    layouts = _layouts(least, request.gpus, most, cluster_gpus, gpus_per_node)
    curve, unit, start = SpeedCurve(scaling, layouts), scaling.one_gpu_goodput, 0
    curve.batches, curve.goodputs = scaling.best_batches(layouts)
    while start < len(layouts):
        gpus, stop, packed = layouts[start][0], start + 1, curve.goodputs[start]
        best = packed
        while stop < len(layouts) and layouts[stop][0] == gpus:
            best, stop = max(best, curve.goodputs[stop]), stop + 1
        speed = (packed if best < _WORTH_MORE_NODES * packed else best) / unit
        if least <= gpus <= most and speed > (
            _WORTH_MORE_GPUS * curve.speeds[-1] if curve.speeds else 0.0
        ):
            curve.counts.append(gpus)
            curve.speeds.append(speed)
            curve.spans.append((start, stop))
        start = stop
    return curve


def _slowness(option: Option) -> float:
    return -option.goodput


@lru_cache(maxsize=4096)
def _layouts(least: int, asked: int, most: int, cluster_gpus: int, gpus_per_node: int) -> Layouts:
    """Counts that thin out as they grow, each on its fewest nodes and on some more.

    More nodes are what a fragmented cluster has to offer, and on some networks they are faster.
    """
    counts, gpus = {asked, most, min(most, max(least, gpus_per_node))}, least
    while gpus < most:
        counts.add(gpus)
        grown = max(gpus + 1, int(gpus * _COUNT_RATIO))
        whole_nodes = fewest_nodes(grown, gpus_per_node) * gpus_per_node
        gpus = grown if grown < 2 * gpus_per_node else whole_nodes
    all_nodes = fewest_nodes(cluster_gpus, gpus_per_node)
    layouts = set()
    for gpus in counts:
        fewest = fewest_nodes(gpus, gpus_per_node)
        spreads = [fewest, fewest + 1, fewest + 2, 3 * fewest // 2]
        spreads += [2 * fewest, 2 * fewest + 2, 3 * fewest, 4 * fewest]
        layouts |= {(gpus, min(nodes, gpus, all_nodes)) for nodes in spreads}
    return tuple(sorted(layouts))
