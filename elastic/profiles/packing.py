"""Where no GPU count was measured on two node counts, the rows cannot say what spreading costs."""

from typing import Self

import numpy as np

from elastic.common.tables import Bools, Floats
from elastic.profiles.documents import Record
from elastic.profiles.equations import Layout
from elastic.profiles.measurements import Count


class Packing(Record):
    """The node count that the rows speak for, at each GPU count. More nodes are no faster."""

    gpus_per_node: Count
    exceptions: tuple[tuple[Count, Count], ...] = ()
    """The GPUs and nodes of each measured layout that was not on its fewest nodes."""

    @classmethod
    def of(cls, at: Layout) -> Self | None:
        """None if the rows vary the nodes, or if a node never had two GPUs to spread."""
        layouts = {(int(gpus), int(nodes)) for gpus, nodes in zip(at.gpus, at.nodes, strict=True)}
        most = int(np.ceil(at.per_node.max()))
        if most == 1 or len(dict(layouts)) < len(layouts):
            return None
        spread = sorted((gpus, nodes) for gpus, nodes in layouts if nodes > -(-gpus // most))
        return cls(gpus_per_node=most, exceptions=tuple(spread))

    def nodes_for(self, gpus: Floats) -> Floats:
        nodes: Floats = np.ceil(gpus / self.gpus_per_node)
        for measured_gpus, measured_nodes in self.exceptions:
            nodes[gpus == measured_gpus] = measured_nodes
        return nodes

    def is_spread(self, at: Layout) -> Bools:
        return at.nodes > self.nodes_for(at.gpus)

    def packed(self, at: Layout) -> Layout:
        return at._replace(nodes=np.minimum(at.nodes, self.nodes_for(at.gpus)))
