"""The few layouts that the greedy policies consider for a job, with their speeds."""

from bisect import bisect_right
from collections import defaultdict
from functools import lru_cache
from typing import Final, NamedTuple

from elastic.profiles.batching import fewest_nodes
from elastic.sched.beliefs import Layouts, Option
from elastic.sched.job import Job

_COUNT_RATIO: Final = 1.25
# More GPUs or more nodes must earn their keep, or noise in the profile would choose.
_WORTH_MORE_GPUS: Final = 1.02
_WORTH_MORE_NODES: Final = 1.02


class SpeedCurve(NamedTuple):
    counts: list[int]
    """Rising, and only those that are faster than every smaller one."""
    speeds: list[float]
    """On each count's best layout, in units of one GPU."""
    layouts: list[list[Option]]
    """For each count, the best first."""
    one_gpu_goodput: float

    def up_to(self, gpus: int) -> "SpeedCurve":
        stop = bisect_right(self.counts, gpus) or 1
        return SpeedCurve(
            self.counts[:stop], self.speeds[:stop], self.layouts[:stop], self.one_gpu_goodput
        )


def curve_of(job: Job, cluster_gpus: int, gpus_per_node: int) -> SpeedCurve:
    request, scaling = job.request, job.scaling
    layouts = _layouts(
        request.min_gpus, request.gpus, request.max_gpus, cluster_gpus, gpus_per_node
    )
    by_count = defaultdict(list)
    for option in scaling.options_on(layouts):
        by_count[option.gpus].append(option)
    curve = SpeedCurve([], [], [], scaling.one_gpu_goodput)
    for gpus, options in by_count.items():
        packed = options[0]
        options.sort(key=lambda option: -option.goodput)
        if options[0].goodput < _WORTH_MORE_NODES * packed.goodput:
            options.insert(0, options.pop(options.index(packed)))
        speed = options[0].goodput / scaling.one_gpu_goodput
        if not curve.speeds or speed > _WORTH_MORE_GPUS * curve.speeds[-1]:
            curve.counts.append(gpus)
            curve.speeds.append(speed)
            curve.layouts.append(options)
    return curve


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
        spreads = fewest, fewest + 1, fewest + 2, 3 * fewest // 2, 2 * fewest, 2 * fewest + 2
        layouts |= {(gpus, min(nodes, gpus, all_nodes)) for nodes in spreads}
    return tuple(sorted(layouts))
