"""The purchases that an audit can try, and what GPUs cost."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from elastic.audit.findings import Remedy
from elastic.audit.proposals import Proposal
from elastic.clusters.eligibility import PoolEligibility
from elastic.clusters.limits import ANY
from elastic.clusters.spec import ClusterSpec, Pool
from elastic.common.defaults import GPUS_PER_NODE
from elastic.common.errors import InputError, require_positive, suggest
from elastic.common.formatting import counted
from elastic.compare.what_if import what_if
from elastic.profiles.batching import fewest_nodes
from elastic.profiles.measurements import MAX_GPUS


@dataclass(frozen=True)
class NewType:
    """A type of GPU that the cluster does not have, for an audit to try buying.

    Args:
        name: What the audit calls it. No pool, type or partition may have that name already.
        speed: How fast jobs run on it, against a pool of speed 1.
        price: The price of a GPU-hour.
        gpus_per_node: The GPUs of each of its nodes.

    Raises:
        InputError: The name is empty, or a figure is out of range.
    """

    name: str
    speed: float
    price: float
    gpus_per_node: int = GPUS_PER_NODE

    def __post_init__(self) -> None:
        require_positive(f"--new-type {self.name}: price", self.price)
        if not (self.name and 1e-3 <= self.speed <= 1e3 and 1 <= self.gpus_per_node <= MAX_GPUS):
            raise InputError(
                f"--new-type {self.name} needs a name, a speed from 0.001 to 1,000, and at least "
                "one GPU a node."
            )


def purchases(
    spec: ClusterSpec, pools: Sequence[int], buy_gpus: Sequence[int], new_types: Sequence[NewType]
) -> Iterator[Proposal]:
    """Add each count of `buy_gpus`, in whole nodes, to each of these pools or as each new type."""
    for at in pools:
        pool, sizes = spec.pools[at], [one.gpus for one in spec.pools]
        where = f" to {pool.name}" if len(sizes) > 1 or new_types else ""
        for gpus in _purchase_sizes(spec, buy_gpus, pool.gpus_per_node):
            sizes[at] = pool.gpus + gpus
            yield _purchase(spec.with_sizes(sizes), pool, gpus, where)
    taken = {name.casefold() for p in spec.pools for name in (p.name, p.gpu_type, *p.partitions)}
    for new in new_types:
        name, per_node = new.name, new.gpus_per_node
        if name.casefold() in taken:
            raise InputError(f"--new-type {name}: the cluster has that already. Use --price.")
        caveat = (
            f"It assumes that any job may overflow to {name}, and runs there at the speed given, "
            f"{new.speed:g}. Part of the gain is from that sharing."
        )
        for gpus in _purchase_sizes(spec, buy_gpus, per_node):
            pool = Pool(name, gpus, per_node, name, (name,), new.speed, new.price)
            yield _purchase(_with_shared_pool(spec, pool), pool, gpus, f" of {name}", caveat)


def _purchase_sizes(spec: ClusterSpec, buy_gpus: Sequence[int], gpus_per_node: int) -> list[int]:
    """The GPUs of each purchase to try, in whole nodes."""
    if not buy_gpus:  # a large one, of a third of the cluster or more, and a quarter of that
        nodes = 2 ** max(0, math.ceil(math.log2(spec.gpus / 3 / spec.gpus_per_node)))
        buy_gpus = [max(1, nodes // 4) * spec.gpus_per_node, nodes * spec.gpus_per_node]
    sizes = {fewest_nodes(gpus, gpus_per_node) * gpus_per_node for gpus in buy_gpus}
    return sorted(gpus for gpus in sizes if spec.gpus + gpus <= MAX_GPUS)


def _with_shared_pool(spec: ClusterSpec, new: Pool) -> ClusterSpec:
    """A copy with a pool that all others overflow to. An outage of every node takes it too."""
    pools = [replace(pool, overflow=(*pool.overflow, new.name)) for pool in spec.pools]
    old_nodes = len(spec.node_sizes())
    every = tuple(range(old_nodes + new.nodes))
    outages = [replace(o, nodes=every) if len(o.nodes) == old_nodes else o for o in spec.outages]
    return replace(spec, pools=(*pools, new), outages=tuple(outages))


def _purchase(
    spec: ClusterSpec, pool: Pool, gpus: int, where: str, caveat: str | None = None
) -> Proposal:
    """The proposal to add GPUs to a pool. `spec` is the cluster that has them."""
    action = f"Add {counted(gpus, 'GPU')} ({counted(gpus // pool.gpus_per_node, 'node')}){where}"
    cost = pool.monthly_cost(gpus)
    remedy = Remedy("gpus", pool.name, action, gpus=gpus, monthly_cost=cost, caveat=caveat)
    return Proposal(what_if(spec), remedy)


def with_prices(
    spec: ClusterSpec, prices: Mapping[str, float], eligibility: PoolEligibility
) -> ClusterSpec:
    """A copy whose pools have `prices`, by pool, type or partition. `*` is for those with none."""
    given = {name.casefold(): price for name, price in prices.items()}
    partitions = [set(map(str.casefold, pool.partitions)) for pool in spec.pools]
    # A pool that serves any partition lists none, so the log's own are added.
    for job in eligibility.job_classes:
        if len(asked := job.labels.names("partition")) == 1:
            for at in job.pools:
                partitions[at].update(asked)
    pool_names = {name.casefold() for p in spec.pools for name in (p.name, p.gpu_type) if name}
    known = pool_names.union(*partitions) - {ANY}
    for name, price in given.items():
        require_positive("--price", price)
        if name != ANY and name not in known:
            hint = suggest(name, known)
            raise InputError(
                f"--price {name}=: no pool, GPU type or partition has that name. {hint}"
            )
    pools = [
        replace(pool, price=_price_of(pool, own - pool_names - {ANY}, given))
        for pool, own in zip(spec.pools, partitions, strict=True)
    ]
    return replace(spec, pools=tuple(pools))


def _price_of(pool: Pool, partitions: set[str], given: dict[str, float]) -> float | None:
    """The price given for a pool's name, or its type, or its partitions; or else its own."""
    for name in (pool.name.casefold(), pool.gpu_type.casefold()):
        if name in given:
            return given[name]
    priced = sorted(partitions.intersection(given))
    if len({given[name] for name in priced}) > 1:
        names = " and ".join(priced)
        raise InputError(f"--price: {names} share the GPUs of {pool.name}. Give one price.")
    if priced:
        return given[priced[0]]
    return given.get(ANY) if pool.price is None else pool.price
