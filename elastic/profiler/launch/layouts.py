"""Which GPU and node counts to measure, and which ranks each node then holds."""

from collections.abc import Sequence
from typing import NamedTuple

from elastic.errors import InputError
from elastic.profiles.batching import fewest_nodes


class RankLayout(NamedTuple):
    gpus: int
    nodes: int = 1

    def ranks_on(self, node: int) -> range:
        """As evenly as they go. A node beyond the layout's has none."""
        each, extra = divmod(self.gpus, self.nodes)
        first = node * each + min(node, extra)
        return range(first, first + each + (node < extra)) if node < self.nodes else range(0)


def layouts_for(
    per_node: int, nodes: int, asked_gpus: Sequence[int] | None, asked_nodes: Sequence[int] | None
) -> list[RankLayout]:
    """For an allocation of so many nodes, smallest first."""
    if asked_nodes and max(asked_nodes) > nodes:
        raise InputError(
            f"--nodes asks for {max(asked_nodes)}, and this run has {nodes}. "
            "Start it under torchrun --nnodes, or in a Slurm allocation."
        )
    if asked_gpus and max(asked_gpus) > per_node * nodes:
        raise InputError(
            f"--gpus asks for {max(asked_gpus)}, and this run has {per_node * nodes}. Ranks cannot "
            f"share a GPU: use at most {per_node * nodes}, and let `elastic fit` predict the rest."
        )
    if asked_gpus:
        found = {
            RankLayout(gpus, count)
            for gpus in asked_gpus
            for count in asked_nodes or [fewest_nodes(gpus, per_node)]
            if count <= gpus <= count * per_node
        }
    else:
        # Two nodes are a special case to NCCL, so the curve needs three as well.
        counts = asked_nodes or [count for count in {3, *_doublings(nodes)} if count <= nodes]
        found = {RankLayout(count * per_node, count) for count in counts}
        found |= {RankLayout(gpus) for gpus in _doublings(per_node) if 1 in counts}
        # One GPU a node tells the network's speed apart from the GPUs that share it.
        found |= {RankLayout(count, count) for count in counts if count in (2, max(counts))}
    if not found:
        raise InputError(f"No count of --gpus fits any of --nodes, at up to {per_node} a node.")
    return sorted(found)


def _doublings(most: int) -> set[int]:
    return {2**power for power in range(most.bit_length())} | {most}
