"""What to buy, and what could be retired."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from elastic.audit.findings import Remedy, Retirement
from elastic.audit.proposals import Proposal
from elastic.clusters.seating import Seating
from elastic.clusters.spec import ANY, ClusterSpec, Pool
from elastic.common.defaults import GPUS_PER_NODE, MONTH_H, PRICE_PER_GPU_HOUR
from elastic.common.errors import InputError, require_positive, suggest
from elastic.common.phrases import counted
from elastic.compare.what_if import WhatIfs, is_noticed, what_if
from elastic.profiles.batching import fewest_nodes
from elastic.profiles.measurements import MAX_GPUS
from elastic.sched.sim.config import ReplayConfig

_BEARABLE_S, _BEARABLE_SHARE = 600.0, 0.1  # more wait, for any one group


@dataclass(frozen=True)
class NewType:
    """A type of GPU that the cluster does not have."""

    name: str
    speed: float
    """Against a pool of speed 1."""
    price: float
    """Of a GPU-hour."""
    gpus_per_node: int = GPUS_PER_NODE

    def __post_init__(self) -> None:
        require_positive(f"--new-type {self.name}: price", self.price)
        if not (self.name and 1e-3 <= self.speed <= 1e3 and 1 <= self.gpus_per_node <= MAX_GPUS):
            raise InputError(
                f"--new-type {self.name} needs a name, a speed from 0.001 to 1,000, and at least "
                "one GPU a node."
            )


def priced(spec: ClusterSpec, prices: Mapping[str, float], seating: Seating) -> ClusterSpec:
    """`prices` are by pool, type or partition. That of `*` is for pools that have no other."""
    known = {name.casefold(): price for name, price in prices.items()}
    partitions = {pool.name: set(map(str.casefold, pool.partitions)) for pool in spec.pools}
    # A pool that serves any partition lists none, so the log's own are added.
    for seat in seating.seats:
        if len(asked := seat.labels.names("partition")) == 1:
            for at in seat.pools:
                partitions[spec.pools[at].name].update(asked)
    own = {name.casefold() for pool in spec.pools for name in (pool.name, pool.gpu_type) if name}
    names = own.union(*partitions.values()) - {ANY}
    for name, price in known.items():
        require_positive("--price", price)
        if name not in {*names, ANY}:
            raise InputError(
                f"--price {name}=: no pool, GPU type or partition has that name. "
                f"{suggest(name, names)}"
            )

    def price_of(pool: Pool) -> float | None:
        for name in (pool.name.casefold(), pool.gpu_type.casefold()):
            if name in known:
                return known[name]
        given = sorted(partitions[pool.name].intersection(known) - own - {ANY})
        if len({known[name] for name in given}) > 1:
            raise InputError(
                f"--price: {' and '.join(given)} share the GPUs of {pool.name}. Give one price."
            )
        if given:
            return known[given[0]]
        return known.get(ANY) if pool.price is None else pool.price

    return replace(spec, pools=tuple(replace(one, price=price_of(one)) for one in spec.pools))


def usual_orders(spec: ClusterSpec) -> list[int]:
    """A large one, of a third of the cluster or more, and a quarter of that."""
    nodes = 2 ** max(0, math.ceil(math.log2(spec.gpus / 3 / spec.gpus_per_node)))
    return [max(1, count) * spec.gpus_per_node for count in (nodes // 4, nodes)]


def purchases(
    spec: ClusterSpec, places: Sequence[int], orders: Sequence[int], new_types: Sequence[NewType]
) -> Iterator[Proposal]:
    """Each order is of so many GPUs, rounded up to whole nodes."""
    for at in places:
        pool, sizes = spec.pools[at], [one.gpus for one in spec.pools]
        for nodes in _nodes(orders, pool.gpus_per_node, spec):
            sizes[at] = pool.gpus + nodes * pool.gpus_per_node
            to = f" to {pool.name}" * (len(sizes) > 1 or bool(new_types))
            yield _purchase(spec.with_sizes(sizes), pool, nodes, to)
    for new in new_types:
        if any(new.name.casefold() in map(str.casefold, _names_of(one)) for one in spec.pools):
            raise InputError(f"--new-type {new.name}: the cluster has that already. Use --price.")
        for nodes in _nodes(orders, new.gpus_per_node, spec):
            gpus = nodes * new.gpus_per_node
            pool = Pool(
                new.name, gpus, new.gpus_per_node, new.name, (new.name,), new.speed, new.price
            )
            caveat = (
                f"It assumes that any job may overflow to {new.name}, and runs there at the speed "
                f"given, {new.speed:g}. Part of the gain is from that sharing."
            )
            yield _purchase(_with(spec, pool), pool, nodes, f" of {new.name}", caveat)


def _names_of(pool: Pool) -> tuple[str, ...]:
    return pool.name, pool.gpu_type, *pool.partitions


def _nodes(orders: Sequence[int], gpus_per_node: int, spec: ClusterSpec) -> list[int]:
    counts = sorted({fewest_nodes(gpus, gpus_per_node) for gpus in orders})
    return [nodes for nodes in counts if spec.gpus + nodes * gpus_per_node <= MAX_GPUS]


def _with(spec: ClusterSpec, new: Pool) -> ClusterSpec:
    old_nodes = len(spec.node_sizes())
    everything = tuple(range(old_nodes + new.nodes))
    return replace(
        spec,
        pools=(*(replace(one, overflow=(*one.overflow, new.name)) for one in spec.pools), new),
        outages=tuple(
            replace(one, nodes=everything) if len(one.nodes) == old_nodes else one
            for one in spec.outages
        ),
    )


def _purchase(
    spec: ClusterSpec, pool: Pool, nodes: int, where: str, caveat: str | None = None
) -> Proposal:
    gpus = nodes * pool.gpus_per_node
    remedy = Remedy(
        kind="gpus",
        subject=pool.name,
        action=f"Add {counted(gpus, 'GPU')} ({counted(nodes, 'node')}){where}",
        gpus=gpus,
        monthly_cost=_monthly(pool, gpus),
        caveat=caveat,
    )
    return Proposal(what_if(spec), remedy)


def _monthly(pool: Pool, gpus: int) -> float:
    return gpus * MONTH_H * (PRICE_PER_GPU_HOUR if pool.price is None else pool.price)


def retirements(
    replays: WhatIfs, needed_gpus: Mapping[int, float], rounds: int
) -> list[Retirement]:
    """By bisection, each pool by itself. `needed_gpus` is what each is known to need at least."""
    spec = replays.cluster

    def cut_to(at: int, nodes: int) -> ReplayConfig:
        sizes = [one.gpus for one in spec.pools]
        sizes[at] = nodes * spec.pools[at].gpus_per_node
        return what_if(spec.with_sizes(sizes))

    enough = {at: spec.pools[at].nodes for at in needed_gpus}
    too_few = {at: math.ceil(needed_gpus[at] / spec.pools[at].gpus_per_node) - 1 for at in enough}
    for _ in range(rounds):
        tries = {at: (n + too_few[at]) // 2 for at, n in enough.items() if n - too_few[at] > 1}
        replays.measure(cut_to(*one) for one in tries.items())
        for at, nodes in tries.items():
            (enough if _is_harmless(replays, cut_to(at, nodes)) else too_few)[at] = nodes
    found = []
    for at, nodes in enough.items():
        if nodes < (pool := spec.pools[at]).nodes:
            gpus = pool.gpus - nodes * pool.gpus_per_node
            wait_s = replays.times(cut_to(at, nodes)).avg_wait_s
            found.append(
                Retirement(pool.name, pool.nodes - nodes, gpus, wait_s, _monthly(pool, gpus))
            )
    return sorted(found, key=lambda one: -one.monthly_saving)


def _is_harmless(replays: WhatIfs, variant: ReplayConfig) -> bool:
    if variant in replays.failures():
        return False
    today, then = replays.times(replays.today), replays.times(variant)
    return not is_noticed(max(then.avg_jct_s - today.avg_jct_s, 0), today.avg_wait_s) and all(
        one.jct_change_s <= max(_BEARABLE_S, _BEARABLE_SHARE * one.today_wait_s)
        for one in replays.effects(variant)
        if one.by != "user"
    )
