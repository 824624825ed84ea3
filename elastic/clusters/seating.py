"""Where in a cluster each of a log's jobs may run, and which jobs never could."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from elastic.clusters.privacy import without_users
from elastic.clusters.spec import ClusterSpec, Labels, LimitIndex, Resources
from elastic.common.diagnostics import WARNING, Diagnostic
from elastic.common.tables import Bools, Ints
from elastic.traces.trace import ANY_CLUSTER_GPUS, Trace

TOO_LARGE = "larger than the cluster"
NO_POOL = "no pool serves its partition and GPU type"
OVER_POOL = "larger than any pool that it may use"
OVER_LIMIT = "over a limit by itself"


class Seat(NamedTuple):
    labels: Labels
    needs: Resources
    pools: tuple[int, ...]
    """Those that can hold it."""
    nodes: int
    """0 if it is not known, or no pool has such nodes."""
    most_gpus: int
    """That the limits allow it."""
    is_named: bool
    """Whether it names its one pool, so that its logged run time is from there."""
    refusal: str = ""
    overflow: tuple[int, ...] = ()
    """The pools that it may use when its own have no room."""


@dataclass(frozen=True)
class Seating:
    seats: list[Seat]
    of_row: Ints
    left_out: dict[str, Bools]
    """By reason, the rows that would run on some cluster, but not on this one."""

    @classmethod
    def of(cls, trace: Trace, spec: ClusterSpec) -> "Seating":
        serving = cache(lambda labels: [at for at, p in enumerate(spec.pools) if p.serves(labels)])
        limits = LimitIndex(spec.limits)
        most_gpus = cache(lambda labels: limits.most_gpus_for(labels, spec.gpus))

        def seat(labels: Labels, gpus: int, nodes: int) -> Seat:
            served, is_placed = serving(labels), bool(labels.partition or labels.gpu_type)
            if len(types := {spec.pools[at].gpu_type for at in served}) == 1:
                labels = labels._replace(gpu_type=labels.gpu_type or types.pop())
            most = most_gpus(labels)
            needs = Resources(gpus)
            pools = [at for at in served if spec.pools[at].holds(needs)]
            shaped = [at for at in pools if nodes and spec.pools[at].holds(needs, nodes)]
            refusals = {
                NO_POOL: not served,
                TOO_LARGE: gpus > spec.gpus,
                OVER_POOL: not pools,
                OVER_LIMIT: gpus > most,
            }
            is_named = len(served) == 1 and is_placed
            refusal = next((why for why, holds in refusals.items() if holds), "")
            own, nodes = tuple(shaped or pools), nodes * bool(shaped)
            return Seat(
                labels, needs, own, nodes, most, is_named, refusal, overflow(own, needs, nodes)
            )

        def overflow(own: tuple[int, ...], needs: Resources, nodes: int) -> tuple[int, ...]:
            names = {name.casefold() for at in own for name in spec.pools[at].overflow}
            return tuple(
                at
                for at, pool in enumerate(spec.pools if names else ())
                if pool.name.casefold() in names and at not in own and pool.holds(needs, nodes)
            )

        nodes = np.minimum(np.nan_to_num(trace.amounts("nodes")), trace.gpus).astype(np.int64)
        # Most logs have no labels, and a user matters only to a limit.
        named = [name for name in Labels._fields[not spec.limits :] if getattr(trace, name)]
        places: dict[tuple[int | str, ...], int] = {}
        keys = zip(trace.gpus.tolist(), nodes.tolist(), *map(trace.texts, named), strict=True)
        of_row = np.array([places.setdefault(key, len(places)) for key in keys], np.int64)
        seats = [
            seat(Labels(**dict(zip(named, map(str, texts), strict=True))), int(gpus), int(count))
            for gpus, count, *texts in places
        ]
        refusals, runs = np.array([one.refusal for one in seats]), trace.runs_on(ANY_CLUSTER_GPUS)
        left_out = {why: runs & (refusals == why)[of_row] for why in sorted(set(refusals) - {""})}
        return cls(seats, of_row, {str(why): rows for why, rows in left_out.items() if rows.any()})

    def runs(self, trace: Trace) -> Bools:
        """The rows that are replayed."""
        refused = np.array([bool(one.refusal) for one in self.seats], bool)
        return np.where(refused[self.of_row], False, trace.runs_on(ANY_CLUSTER_GPUS))

    def skipped_by_reason(self, trace: Trace) -> dict[str, int]:
        own = {why: int(rows.sum()) for why, rows in self.left_out.items()}
        return trace.skipped_by_reason() | own

    def floors(self, trace: Trace, spec: ClusterSpec) -> list[int]:
        """The fewest GPUs that each pool needs, for every job to keep one that holds it."""
        floors, runs = [1] * len(spec.pools), self.runs(trace)
        for at, gpus in set(
            zip(self.of_row[runs].tolist(), trace.gpus[runs].tolist(), strict=True)
        ):
            seat = self.seats[at]
            pool = max(seat.pools, key=lambda place: spec.pools[place].gpus)
            on_nodes = (seat.nodes - 1) * spec.pools[pool].gpus_per_node + -(
                -gpus // (seat.nodes or 1)
            )
            floors[pool] = max(floors[pool], gpus, on_nodes * bool(seat.nodes))
        return floors

    def warnings(self, spec: ClusterSpec) -> Iterator[Diagnostic]:
        """Signs that the cluster's description does not go with the log."""
        unserved = {
            " on ".join(filter(None, (seat.labels.gpu_type, seat.labels.partition)))
            for at in np.unique(self.of_row[self.left_out.get(NO_POOL, [])])
            for seat in [self.seats[at]]
        }
        if unserved:
            yield Diagnostic("clusters.unserved", WARNING, labels=sorted(unserved))
        labels = {seat.labels for seat in self.seats}
        if spec.limits and not any(map(LimitIndex(spec.limits).shares_of, labels)):
            yield Diagnostic("clusters.unused_limits", WARNING, limits=without_users(spec.limits))
