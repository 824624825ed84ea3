"""A cluster as a value: what it has and what it allows, whoever is using it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from heapq import heapify, heapreplace
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from elastic.clusters.limits import ANY, Labels, Limit
from elastic.common.defaults import MONTH_H, PRICE_PER_GPU_HOUR
from elastic.sites.slurm.tres import card_share

PreemptMode: TypeAlias = Literal["cancel", "requeue"]
USUAL_TIER = 1
_MILLI, _MB_PER_GB = 1000, 1024


class Resources(NamedTuple):
    """The GPUs, CPUs and memory that a node or a pool has, or that a job needs.

    An amount that is None is not known, and so holds nothing back.
    """

    gpus: int
    cpus: int | None = None
    memory_gb: float | None = None

    @property
    def millicpus(self) -> int:
        """Its CPUs in thousandths, which are 0 if they are not known. Whole numbers never drift."""
        return (self.cpus or 0) * _MILLI

    @property
    def memory_mb(self) -> int:
        """Its memory, which is 0 if it is not known."""
        return round((self.memory_gb or 0) * _MB_PER_GB)

    def per_gpu(self, nodes: int) -> tuple[int, int]:
        """The `millicpus` and `memory_mb` for each GPU of a job on so many nodes, or with 0 any."""
        gpus = nodes * math.ceil(self.gpus / nodes) if nodes else max(self.gpus, 1)
        return self.millicpus // gpus, self.memory_mb // gpus

    def per_node(self, nodes: int) -> "Resources":
        """The largest share of one node, when these are split evenly between so many."""
        return Resources(
            math.ceil(self.gpus / nodes),
            None if self.cpus is None else math.ceil(self.cpus / nodes),
            None if self.memory_gb is None else self.memory_gb / nodes,
        )


@dataclass(frozen=True)
class Pool:
    """Nodes that are alike, but for the last, which may have fewer GPUs.

    Attributes:
        name: What messages, and other pools' `overflow`, call it.
        gpus: Its GPUs in all.
        gpus_per_node: The GPUs of a whole node.
        gpu_type: The type that jobs ask for it by. With "", it takes jobs of any type.
        partitions: The partitions that it serves, or `("*",)` for all.
        speed: Its speed against the other pools, for jobs with no profile on its type.
        price: The price of an hour of a whole card, if that is known.
        is_inferred: Whether it was inferred from a log.
        overflow: The other pools that its jobs may use when it has no room, whatever their type.
        cpus_per_node: The CPUs of each node. With None, CPUs hold no job back.
        memory_gb_per_node: Likewise for memory, in Slurm's gigabytes of 1,024 MB.
        shards_per_gpu: The shards, or units of MPS, that each GPU is divided into.
    """

    name: str
    gpus: int
    gpus_per_node: int
    gpu_type: str = ""
    partitions: tuple[str, ...] = (ANY,)
    speed: float = 1.0
    price: float | None = None
    is_inferred: bool = False
    overflow: tuple[str, ...] = ()
    cpus_per_node: int | None = None
    memory_gb_per_node: float | None = None
    shards_per_gpu: int | None = None

    @property
    def node(self) -> Resources:
        """What a whole node has."""
        return Resources(self.gpus_per_node, self.cpus_per_node, self.memory_gb_per_node)

    @property
    def card_share(self) -> float:
        """The part of a card that each of its GPUs is, which is below 1 for MIG slices."""
        return card_share(self.gpu_type)

    @property
    def nodes(self) -> int:
        """The count of its nodes."""
        return -(-self.gpus // self.gpus_per_node)

    def node_sizes(self) -> list[int]:
        """The GPUs of each of its nodes."""
        whole, rest = divmod(self.gpus, self.gpus_per_node)
        return [self.gpus_per_node] * whole + ([rest] if rest else [])

    def monthly_cost(self, gpus: int, usual_price: float = PRICE_PER_GPU_HOUR) -> float:
        """What so many of its GPUs cost a month, at its own price or else at the usual one."""
        price = usual_price if self.price is None else self.price
        return gpus * self.card_share * MONTH_H * price

    def serves(self, labels: Labels) -> bool:
        """Whether it has the partition and the type of GPU that a job names, if it names any."""
        types = labels.names("gpu_type")
        if self.gpu_type and types and types != [self.gpu_type.casefold()]:
            return False
        wanted, own = labels.names("partition"), {name.casefold() for name in self.partitions}
        return not wanted or not own.isdisjoint([ANY, *wanted])

    def usable_gpus(self, needs: Resources, nodes: int = 0) -> tuple[int, int]:
        """The GPUs that have enough CPUs and memory for such a job: on a node, and in all."""
        per_node, amounts = self.gpus_per_node, (self.node.millicpus, self.node.memory_mb)
        for need, amount in zip(needs.per_gpu(nodes), amounts, strict=True):
            if need and amount:
                per_node = min(per_node, amount // need)
        whole_nodes, last_gpus = divmod(self.gpus, self.gpus_per_node)
        return per_node, whole_nodes * per_node + min(last_gpus, per_node)

    def holds(self, needs: Resources, nodes: int = 0) -> bool:
        """Whether a job fits when the pool is idle: evenly on so many nodes, or with 0 on any."""
        per_node, total = self.usable_gpus(needs, nodes)
        if needs.gpus > total or not nodes:
            return needs.gpus <= total
        share = math.ceil(needs.gpus / nodes)
        usable_nodes, last_gpus = divmod(self.gpus, self.gpus_per_node)
        if share <= last_gpus:
            usable_nodes += 1
        return nodes <= usable_nodes and share <= per_node


@dataclass(frozen=True)
class Partition:
    """How the jobs of one partition rank against others that may use the same nodes.

    Attributes:
        name: As in the log.
        priority_tier: A higher tier starts first, and may preempt.
        preempt: What becomes of its jobs when a higher tier needs their GPUs. With None, they stay.
        is_inferred: Whether it was inferred from a log.
    """

    name: str
    priority_tier: int = USUAL_TIER
    preempt: PreemptMode | None = None
    is_inferred: bool = False


@dataclass(frozen=True)
class Qos:
    """How the jobs of one QOS preempt others, and are preempted.

    Attributes:
        name: As in the log.
        preempts: The QOSs whose jobs its own may preempt.
        preempt: What becomes of its own jobs when another QOS preempts them.
        is_inferred: Whether it was inferred from a log.
    """

    name: str
    preempts: tuple[str, ...] = ()
    preempt: PreemptMode = "cancel"
    is_inferred: bool = False


@dataclass(frozen=True)
class Outage:
    """A time for which some nodes are out of service. Jobs that are on them are evicted.

    Attributes:
        start_s: When it begins.
        end_s: When the nodes come back.
        nodes: Their numbers, which run from 0 through the pools in order.
        is_dated: Whether the times are seconds since 1970, and not on a trace's own clock.
        is_inferred: Whether it was inferred from a log.
    """

    start_s: float
    end_s: float
    nodes: tuple[int, ...]
    is_dated: bool = False
    is_inferred: bool = False


@dataclass(frozen=True, kw_only=True)
class Reservation(Outage):
    """A time for which only the jobs that give its `name` may use some nodes."""

    name: str


@dataclass(frozen=True)
class ClusterSpec:
    """A description of a cluster, as a cluster file holds it.

    Attributes:
        pools: Its pools. Nodes are numbered from 0, through the pools in order.
        outages: When which nodes are out of service.
        limits: The bounds on what users, accounts and others may hold.
        slurm: The site's own values for the parameters of the `slurm` policy.
        notes: Where the description came from, and what could not be told.
        partitions: Those that have a tier of their own, or whose jobs may be preempted.
        qos: Those that preempt, or are preempted.
        reservations: When which nodes are kept for the jobs that name them.
        drains: When which nodes start no job. Unlike an outage, a drain lets jobs finish.
        name: What Slurm's database calls the cluster, if that is known.
    """

    pools: tuple[Pool, ...]
    outages: tuple[Outage, ...] = ()
    limits: tuple[Limit, ...] = field(default=(), hash=False)
    slurm: Mapping[str, Any] = field(default_factory=dict, hash=False)
    notes: tuple[str, ...] = ()
    partitions: tuple[Partition, ...] = ()
    qos: tuple[Qos, ...] = ()
    reservations: tuple[Reservation, ...] = ()
    drains: tuple[Outage, ...] = ()
    name: str = ""

    @classmethod
    def uniform(cls, gpus: int, gpus_per_node: int) -> Self:
        """A cluster of one pool and no rules, as `--gpus` and `--gpus-per-node` describe."""
        return cls((Pool("all", int(gpus), int(gpus_per_node)),))

    @property
    def gpus(self) -> int:
        """The GPUs of all its pools."""
        return sum(pool.gpus for pool in self.pools)

    @property
    def cards(self) -> float:
        """Its GPUs in whole cards, which are fewer if some are MIG slices."""
        return sum(pool.gpus * pool.card_share for pool in self.pools)

    @property
    def periods(self) -> tuple[Outage, ...]:
        """Its outages, reservations and drains."""
        return *self.outages, *self.reservations, *self.drains

    def with_periods(self, change: Callable[[Any], Any]) -> Self:
        """A copy with each of its `periods` changed. One that is left with no nodes is dropped."""
        fields: dict[str, Any] = {
            kind: tuple(one for one in map(change, getattr(self, kind)) if one.nodes)
            for kind in ("outages", "reservations", "drains")
        }
        return replace(self, **fields)

    @property
    def gpus_per_node(self) -> int:
        """The GPUs of its largest nodes."""
        return max(pool.gpus_per_node for pool in self.pools)

    @property
    def gpu_types(self) -> list[str]:
        """The type of each pool's GPUs."""
        return [pool.gpu_type for pool in self.pools]

    def node_sizes(self) -> list[int]:
        """The GPUs of each node."""
        return [size for pool in self.pools for size in pool.node_sizes()]

    def node_ranges(self) -> list[range]:
        """The numbers of each pool's nodes."""
        firsts = accumulate((pool.nodes for pool in self.pools), initial=0)
        return [range(first, stop) for first, stop in pairwise(firsts)]

    def of_pool(self, index: int) -> "ClusterSpec":
        """One pool and its periods as a cluster of their own, with its nodes numbered from 0."""
        own = self.node_ranges()[index]

        def within(period: Outage) -> Outage:
            return replace(period, nodes=tuple(n - own.start for n in period.nodes if n in own))

        return replace(self, pools=(self.pools[index],), limits=(), slurm={}).with_periods(within)

    def resized(self, gpus: int, floors: Sequence[int] = ()) -> Self:
        """A copy with so many GPUs in all, shared between the pools as now, in whole nodes.

        No pool gets fewer than its floor, or than a node. So the total may be more than `gpus`.
        """
        if gpus == self.gpus:
            return self
        if len(self.pools) == 1:
            return self.with_sizes([gpus])
        floors = floors or [1] * len(self.pools)
        sizes = [
            min(pool.gpus, -(-max(floor, 1) // pool.gpus_per_node) * pool.gpus_per_node)
            for pool, floor in zip(self.pools, floors, strict=True)
        ]
        # Each next node goes to the pool that is furthest below its share.
        shares = [(sizes[at] / pool.gpus, at) for at, pool in enumerate(self.pools)]
        heapify(shares)
        left = gpus - sum(sizes)
        while left > 0:
            pool = self.pools[at := shares[0][1]]
            sizes[at] += min(left, pool.gpus_per_node)
            left -= pool.gpus_per_node
            heapreplace(shares, (sizes[at] / pool.gpus, at))
        return self.with_sizes(sizes)

    def with_sizes(self, sizes: Sequence[int]) -> Self:
        """A copy with so many GPUs in each pool.

        An outage of a whole pool stays one. An outage of some nodes keeps those that are left.
        """
        pools = (replace(pool, gpus=size) for pool, size in zip(self.pools, sizes, strict=True))
        spec = replace(self, pools=tuple(pools))

        ranges = list(zip(self.node_ranges(), spec.node_ranges(), strict=True))

        def moved(period: Outage) -> Outage:
            nodes, kept = set(period.nodes), list[int]()
            for old, new in ranges:
                # A drain or a reservation is of certain nodes, and does not grow with their pool.
                if nodes.issuperset(old) and period in self.outages:
                    kept += new
                else:
                    kept += [to for at, to in zip(old, new, strict=False) if at in nodes]
            return replace(period, nodes=tuple(kept))

        return spec.with_periods(moved)
