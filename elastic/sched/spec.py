"""A cluster as a value: what it has, whoever is using it."""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Pool:
    """Nodes that are alike, but for the last, which may have fewer GPUs."""

    name: str
    gpus: int
    gpus_per_node: int

    def node_sizes(self) -> list[int]:
        whole, rest = divmod(self.gpus, self.gpus_per_node)
        return [self.gpus_per_node] * whole + [rest] * bool(rest)


@dataclass(frozen=True)
class Outage:
    """Whatever runs on these nodes at the start is evicted."""

    start_s: float
    end_s: float
    nodes: tuple[int, ...]


@dataclass(frozen=True)
class ClusterSpec:
    """Nodes are numbered from 0, through the pools in order."""

    pools: tuple[Pool, ...]
    outages: tuple[Outage, ...] = ()

    @classmethod
    def uniform(cls, gpus: int, gpus_per_node: int) -> Self:
        """What `--gpus` and `--gpus-per-node` describe."""
        return cls((Pool("all", int(gpus), int(gpus_per_node)),))

    @property
    def gpus(self) -> int:
        return sum(pool.gpus for pool in self.pools)

    @property
    def gpus_per_node(self) -> int:
        return max(pool.gpus_per_node for pool in self.pools)

    def node_sizes(self) -> list[int]:
        return [size for pool in self.pools for size in pool.node_sizes()]
