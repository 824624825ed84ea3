"""A cluster as a value: what it has and what it allows, whoever is using it."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from heapq import heapify, heapreplace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

from elastic.common.formatting import counted

ANY = "*"


class Resources(NamedTuple):
    """The GPUs, CPUs and memory that a node or a pool has, or that a job needs.

    An amount that is None is not known, and so holds nothing back.
    """

    gpus: int
    cpus: int | None = None
    memory_gb: float | None = None

    def fits_in(self, available: "Resources") -> bool:
        """Whether none of these amounts is known to be more than what is available."""
        amounts = zip(self, available, strict=True)
        return all(need is None or have is None or need <= have for need, have in amounts)

    def per_node(self, nodes: int) -> "Resources":
        """The largest share of one node, when these are split evenly between so many."""
        return Resources(
            math.ceil(self.gpus / nodes),
            None if self.cpus is None else math.ceil(self.cpus / nodes),
            None if self.memory_gb is None else self.memory_gb / nodes,
        )


class Labels(NamedTuple):
    """Whose a job is, and where it asked to run. Each is "" if it is not known."""

    user: str = ""
    account: str = ""
    qos: str = ""
    partition: str = ""
    """Several partitions are joined by commas."""
    gpu_type: str = ""

    def names(self, label: str) -> list[str]:
        """The names that the job has for one label, in lower case, since Slurm ignores case."""
        value: str = getattr(self, label).casefold()
        names = value.split(",") if label == "partition" else [value]
        return [name.strip() for name in names if name.strip()]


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
        price: The price of a GPU-hour, if that is known.
        is_inferred: Whether it was inferred from a log.
        overflow: The other pools that its jobs may use when it has no room, whatever their type.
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

    @property
    def nodes(self) -> int:
        """The count of its nodes."""
        return -(-self.gpus // self.gpus_per_node)

    def node_sizes(self) -> list[int]:
        """The GPUs of each of its nodes."""
        whole, rest = divmod(self.gpus, self.gpus_per_node)
        return [self.gpus_per_node] * whole + ([rest] if rest else [])

    def serves(self, labels: Labels) -> bool:
        """Whether it has the partition and the type of GPU that a job names, if it names any."""
        types = labels.names("gpu_type")
        if self.gpu_type and types and types != [self.gpu_type.casefold()]:
            return False
        wanted, own = labels.names("partition"), {name.casefold() for name in self.partitions}
        return not wanted or not own.isdisjoint([ANY, *wanted])

    def holds(self, needs: Resources, nodes: int = 0) -> bool:
        """Whether a job fits when the pool is idle: evenly on so many nodes, or with 0 on any."""
        if not needs.fits_in(Resources(self.gpus)):
            return False
        if not nodes:
            return True
        share = needs.per_node(nodes)
        usable_nodes, last_gpus = divmod(self.gpus, self.gpus_per_node)
        if share.fits_in(Resources(last_gpus)):
            usable_nodes += 1
        return nodes <= usable_nodes and share.fits_in(Resources(self.gpus_per_node))


@dataclass(frozen=True)
class Limit:
    """A bound on the running jobs that have certain labels.

    Attributes:
        on: The names for each label, such as `{"account": ("bio",)}`. A job must match every
            label. Several names share the limit, and under `*` each name has its own.
        max_gpus: The most GPUs that those jobs may hold together.
        max_jobs: The most of them that may run at once.
        max_gpus_per_job: The most GPUs that each may hold.
        is_inferred: Whether it was inferred from a log.
    """

    on: Mapping[str, tuple[str, ...]]
    max_gpus: int | None = None
    max_jobs: int | None = None
    max_gpus_per_job: int | None = None
    is_inferred: bool = False

    def share_of(self, labels: Labels) -> tuple[str, ...] | None:
        """A job's names for the labels that are `*`, which tell its share of the limit from others.

        Returns None if the limit does not cover the job.
        """
        share = []
        for label, names in self.on.items():
            own = labels.names(label)
            if ANY in names and own:
                share.append(own[0])
            elif not {name.casefold() for name in names}.intersection(own):
                return None
        return tuple(share)

    def __str__(self) -> str:
        bounds = []
        if self.max_gpus is not None:
            bounds.append(counted(self.max_gpus, "GPU"))
        if self.max_jobs is not None:
            bounds.append(counted(self.max_jobs, "job"))
        if self.max_gpus_per_job is not None:
            bounds.append(f"{counted(self.max_gpus_per_job, 'GPU')} a job")
        owners = [
            f"each {label}" if ANY in names else f"{label} {' + '.join(names)}"
            for label, names in self.on.items()
        ]
        return f"{' and '.join(bounds)} for {' with '.join(owners)}"


class LimitIndex:
    """Finds the limits on a job by its labels, without trying each of thousands."""

    def __init__(self, limits: Sequence[Limit]) -> None:
        self._limits = limits
        self._for_everyone: list[int] = []
        self._by_name: dict[tuple[str, str], list[int]] = defaultdict(list)
        named = [_named_labels(limit) for limit in limits]
        uses = Counter(key for labels in named for keys in labels for key in keys)
        for at, labels in enumerate(named):
            # A job must match every label of a limit, so the rarest one is enough to file it by.
            rarest = min(labels, key=lambda keys: sum(map(uses.__getitem__, keys)), default=())
            for key in rarest:
                self._by_name[key].append(at)
            if not labels:
                self._for_everyone.append(at)

    def shares_of(self, labels: Labels) -> list[tuple[int, tuple[str, ...]]]:
        """The index of each limit on a job with these labels, and its `Limit.share_of` them."""
        candidates = set(self._for_everyone)
        for label in Labels._fields:
            for name in labels.names(label):
                candidates.update(self._by_name.get((label, name), ()))
        shares = [(at, self._limits[at].share_of(labels)) for at in sorted(candidates)]
        return [(at, share) for at, share in shares if share is not None]

    def most_gpus_for(self, labels: Labels, cluster_gpus: int) -> int:
        """The GPUs that the limits let one job with these labels hold, with no other running."""
        limits = [self._limits[at] for at, _ in self.shares_of(labels)]
        if any(limit.max_jobs == 0 for limit in limits):
            return 0
        bounds = [bound for one in limits for bound in (one.max_gpus, one.max_gpus_per_job)]
        return min([cluster_gpus, *(bound for bound in bounds if bound is not None)])


def _named_labels(limit: Limit) -> list[set[tuple[str, str]]]:
    """For each label of a limit that is not `*`: the pairs of that label and one of its names."""
    named = {label: names for label, names in limit.on.items() if ANY not in names}
    return [{(label, name.casefold()) for name in names} for label, names in named.items()]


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


@dataclass(frozen=True)
class ClusterSpec:
    """A description of a cluster, as a cluster file holds it.

    Attributes:
        pools: Its pools. Nodes are numbered from 0, through the pools in order.
        outages: When which nodes are out of service.
        limits: The bounds on what users, accounts and others may hold.
        slurm: The site's own values for the parameters of the `slurm` policy.
        notes: Where the description came from, and what could not be told.
    """

    pools: tuple[Pool, ...]
    outages: tuple[Outage, ...] = ()
    limits: tuple[Limit, ...] = field(default=(), hash=False)
    slurm: Mapping[str, Any] = field(default_factory=dict, hash=False)
    notes: tuple[str, ...] = ()

    @classmethod
    def uniform(cls, gpus: int, gpus_per_node: int) -> Self:
        """A cluster of one pool and no rules, as `--gpus` and `--gpus-per-node` describe."""
        return cls((Pool("all", int(gpus), int(gpus_per_node)),))

    @property
    def gpus(self) -> int:
        """The GPUs of all its pools."""
        return sum(pool.gpus for pool in self.pools)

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
        """One pool and its outages as a cluster of their own, with its nodes numbered from 0."""
        own, outages = self.node_ranges()[index], []
        for outage in self.outages:
            if nodes := tuple(node - own.start for node in outage.nodes if node in own):
                outages.append(replace(outage, nodes=nodes))
        return ClusterSpec((self.pools[index],), tuple(outages))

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

        def moved(nodes: set[int]) -> tuple[int, ...]:
            kept: list[int] = []
            for old, new in zip(self.node_ranges(), spec.node_ranges(), strict=True):
                pairs = zip(old, new, strict=False)
                kept += new if nodes.issuperset(old) else [to for at, to in pairs if at in nodes]
            return tuple(kept)

        outages = tuple(replace(one, nodes=moved(set(one.nodes))) for one in self.outages)
        return replace(spec, outages=outages)
