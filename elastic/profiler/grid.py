"""Which GPU counts, batches and message sizes to measure. Nothing here touches a worker."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from elastic.common.defaults import GPUS_PER_NODE
from elastic.common.errors import InputError
from elastic.profiles.batching import fewest_nodes
from elastic.profiles.measurements import BatchLimit, Point, PointBasis
from elastic.profiles.parallel import ParallelConfig

SMALLEST_BATCH = 2  # batch normalisation cannot train on one sample
DEFAULT_LARGEST_BATCH = {"cuda": 256, "cpu": 64}
"""The largest batch to measure on each device, where the largest that fits is not known."""
_LARGEST_TRIAL = 65_536
_MEMORY_MARGIN = 0.9


class RankLayout(NamedTuple):
    """A count of GPUs, or CPU workers, and the count of nodes that they are spread over."""

    gpus: int
    nodes: int = 1
    basis: PointBasis = "measured"

    @property
    def real(self) -> "RankLayout":
        """The ranks that really run: all of them, or only the first if they are emulated."""
        return RankLayout(1) if self.basis == "emulated" else self

    def ranks_on(self, node: int) -> range:
        """The ranks that one node holds. They are spread as evenly as they go."""
        each, extra = divmod(self.gpus, self.nodes)
        first = node * each + min(node, extra)
        count = each + 1 if node < extra else each
        return range(first, first + count) if node < self.nodes else range(0)

    def node_of(self, rank: int) -> int:
        """The node that holds a rank."""
        each, extra = divmod(self.gpus, self.nodes)
        return max(rank // (each + 1), (rank - extra) // each)

    def with_batch(self, local_batch: int, replica_gpus: int = 1) -> ParallelConfig:
        """The configuration that runs these ranks at a local batch."""
        return ParallelConfig(self.gpus, self.nodes, local_batch, tp=min(self.gpus, replica_gpus))


def emulated_layouts(counts: Sequence[int], per_node: int | None) -> list[RankLayout]:
    """The layouts that emulate these counts of GPUs, on nodes of `per_node`, smallest first."""
    nodes = (fewest_nodes(gpus, per_node or GPUS_PER_NODE) for gpus in counts)
    return sorted({RankLayout(*pair, "emulated") for pair in zip(counts, nodes, strict=True)})


def layouts_for(
    per_node: int,
    nodes: int,
    asked_gpus: Sequence[int] | None,
    asked_nodes: Sequence[int] | None,
    tp: int = 1,
) -> list[RankLayout]:
    """The layouts to measure on `nodes` nodes of `per_node` GPUs each, smallest first.

    Each is whole replicas of `tp` GPUs.
    """
    if tp > per_node * nodes:
        raise InputError(
            f"--tp {tp} needs as many GPUs, and this run has {per_node * nodes}. To measure one of "
            f"them here, give --emulate-gpus {tp}."
        )
    if asked_nodes and max(asked_nodes) > nodes:
        raise InputError(
            f"--nodes asks for {max(asked_nodes)}, and this run has {nodes}. "
            "Start it under torchrun --nnodes, or in a Slurm allocation."
        )
    if asked_gpus and max(asked_gpus) > per_node * nodes:
        raise InputError(
            f"--gpus asks for {max(asked_gpus)}, and this run has {per_node * nodes}. Ranks cannot "
            f"share a GPU: use at most {per_node * nodes}, and --emulate-gpus for more."
        )
    if asked_gpus:
        layouts = {
            RankLayout(gpus, count)
            for gpus in asked_gpus
            for count in asked_nodes or [fewest_nodes(gpus, per_node)]
            if count <= gpus <= count * per_node
        }
    else:
        # Two nodes are a special case to NCCL, so the curve needs three as well.
        counts = asked_nodes or [count for count in {3, *_doublings(nodes)} if count <= nodes]
        layouts = {RankLayout(count * per_node, count) for count in counts}
        layouts |= {RankLayout(gpus) for gpus in _doublings(per_node) if 1 in counts}
        # One GPU a node tells the network's speed apart from the GPUs that share it.
        layouts |= {RankLayout(count, count) for count in counts if count in (2, max(counts))}
        if tp > 1:
            layouts = {
                one
                for one in layouts
                if one.gpus % tp == 0 and one.gpus >= one.nodes * min(tp, per_node)
            }
            layouts.add(RankLayout(tp, fewest_nodes(tp, per_node)))
    if not layouts:
        raise InputError(f"No count of --gpus fits any of --nodes, at up to {per_node} a node.")
    return sorted(layouts)


def _doublings(most: int) -> set[int]:
    """The powers of two below `most`, and `most` itself."""
    return {2**power for power in range(most.bit_length())} | {most}


def next_trial(limit: BatchLimit, *, coarse: bool = False) -> int | None:
    """The next batch to try in the search for the largest: double, then bisect to within 1/16.

    Returns None once the search is over. A `coarse` search, for a script that each trial starts
    anew, goes up fourfold from 8 and ends within a half.
    """
    first, growth, bracket = (8, 4, 1 / 2) if coarse else (SMALLEST_BATCH, 2, 1 / 16)
    if limit.too_large is None:
        return max(first, growth * limit.fits) if limit.fits < _LARGEST_TRIAL else None
    if limit.too_large - limit.fits <= max(1, bracket * limit.fits):
        return None
    return (limit.fits + limit.too_large) // 2


def default_batches(limit: BatchLimit | None, cuda: bool, least: int = SMALLEST_BATCH) -> list[int]:
    """The batches worth measuring: powers of two, and one near the largest that fits, if known.

    The small ones matter too: they are what a fixed global batch leaves each of many GPUs.
    """
    if limit is None or not limit.fits:
        top = DEFAULT_LARGEST_BATCH["cuda" if cuda else "cpu"] * least // SMALLEST_BATCH
    else:
        # Several ranks, or tuned kernels, need a little more memory than the trial did.
        top = max(min(limit.fits, 2 * SMALLEST_BATCH), int(_MEMORY_MARGIN * limit.fits))
        top -= top % 8 if top > 32 else 0
    powers = [2**power for power in range(top.bit_length()) if least <= 2**power <= top / 1.2]
    if not powers and top > 1:
        return [1, top]  # a fit needs two
    return [*powers, top]


def distance(batch: int, others: Iterable[int]) -> float:
    """The ratio, of at least 1, between a batch and the nearest of the others."""
    return min(max(batch / other, other / batch) for other in others)


def guess_step_s(points: Sequence[Point], local_batch: int) -> float:
    """A cautious guess at a step time from the nearest point, to share out the budget by."""
    if not points:
        return 0.0
    near = min(points, key=lambda p: (abs(math.log(local_batch / p.local_batch)), -p.gpus))
    return near.step_time * max(1.0, local_batch / near.local_batch)


def message_sizes_bytes(gradient_bytes: int, cuda: bool, sharded: bool) -> list[int]:
    """The collectives to time: the gradient's size, then from latency-bound to bandwidth-bound."""
    powers = (12, 15, 18, 21, 24, 26, 28) if cuda else (12, 16, 20, 24)
    if sharded:  # the gradients need not fit one device
        gradient_bytes = min(gradient_bytes, 2 ** powers[-1])
    return list(dict.fromkeys([gradient_bytes, *(2**power for power in powers)]))
