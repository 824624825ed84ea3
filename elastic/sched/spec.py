"""A cluster as a value: what it has and what it allows, whoever is using it."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from heapq import heapify, heapreplace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

from elastic.phrases import counted

ANY = "*"


class Labels(NamedTuple):
    """Whose a job is, and where it asked to run. Each is "" if it is not known."""

    user: str = ""
    account: str = ""
    qos: str = ""
    partition: str = ""
    """Several are joined by commas."""
    gpu_type: str = ""

    def names(self, label: str) -> list[str]:
        """Slurm ignores their case."""
        value: str = getattr(self, label).casefold()
        names = value.split(",") if label == "partition" else [value]
        return [name.strip() for name in names if name.strip()]


@dataclass(frozen=True)
class Pool:
    """Nodes that are alike, but for the last, which may have fewer GPUs."""

    name: str
    gpus: int
    gpus_per_node: int
    gpu_type: str = ""
    partitions: tuple[str, ...] = (ANY,)
    speed: float = 1.0
    price: float | None = None
    is_inferred: bool = False
    overflow: tuple[str, ...] = ()
    """The other pools that its jobs may use when it has no room, whatever their type."""

    @property
    def nodes(self) -> int:
        return -(-self.gpus // self.gpus_per_node)

    def node_sizes(self) -> list[int]:
        whole, rest = divmod(self.gpus, self.gpus_per_node)
        return [self.gpus_per_node] * whole + [rest] * bool(rest)

    def serves(self, labels: Labels) -> bool:
        asked, own = labels.names("partition"), {name.casefold() for name in self.partitions}
        is_its_type = not self.gpu_type or labels.names("gpu_type") in (
            [],
            [self.gpu_type.casefold()],
        )
        return is_its_type and (not asked or not own.isdisjoint([ANY, *asked]))

    def holds(self, gpus: int, nodes: int) -> bool:
        """Whether so many GPUs can be shared evenly between so many of its nodes."""
        whole, rest = divmod(self.gpus, self.gpus_per_node)
        most = -(-gpus // nodes)
        return most <= self.gpus_per_node and nodes <= whole + (rest >= most)


@dataclass(frozen=True)
class Limit:
    """On the running jobs that have all the labels in `on`.

    Several names of one label share the limit, and under `*` each name has its own.
    """

    on: Mapping[str, tuple[str, ...]]
    max_gpus: int | None = None
    max_jobs: int | None = None
    max_gpus_per_job: int | None = None
    is_inferred: bool = False

    def share_of(self, labels: Labels) -> tuple[str, ...] | None:
        """What tells this job's allowance from others' under `*`. None if it is not limited."""
        own = []
        for label, names in self.on.items():
            has = labels.names(label)
            if ANY in names and has:
                own.append(has[0])
            elif not {name.casefold() for name in names}.intersection(has):
                return None
        return tuple(own)

    def __str__(self) -> str:
        each = (f"each {k}" if ANY in v else f"{k} {' + '.join(v)}" for k, v in self.on.items())
        bounds = [
            counted(most, noun) + each_job
            for most, noun, each_job in (
                (self.max_gpus, "GPU", ""),
                (self.max_jobs, "job", ""),
                (self.max_gpus_per_job, "GPU", " a job"),
            )
            if most is not None
        ]
        return f"{' and '.join(bounds)} for {' with '.join(each)}"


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
    """Whatever runs on these nodes at the start is evicted."""

    start_s: float
    end_s: float
    nodes: tuple[int, ...]
    is_dated: bool = False
    """Whether the times are since 1970, and not on a trace's own clock."""
    is_inferred: bool = False


@dataclass(frozen=True)
class ClusterSpec:
    """Nodes are numbered from 0, through the pools in order."""

    pools: tuple[Pool, ...]
    outages: tuple[Outage, ...] = ()
    limits: tuple[Limit, ...] = field(default=(), hash=False)
    slurm: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The site's own values for the parameters of the `slurm` policy."""
    notes: tuple[str, ...] = ()
    """Where it came from, and what could not be told."""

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

    @property
    def gpu_types(self) -> list[str]:
        return [pool.gpu_type for pool in self.pools]

    def node_sizes(self) -> list[int]:
        return [size for pool in self.pools for size in pool.node_sizes()]

    def node_ranges(self) -> list[range]:
        """Each pool's nodes."""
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
        """With so many GPUs in all, shared between the pools as they are now, in whole nodes.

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
        """An outage of a whole pool stays one. One of some nodes keeps those that are left."""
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
