"""What was free on each node over time: whether a job could have fitted, and who stranded GPUs."""

import math
from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import numpy as np

from elastic.audit.period import Period
from elastic.audit.seats import Seats
from elastic.clusters.spec import Outage, Resources
from elastic.common.tables import Bools, Floats, Ints
from elastic.traces.steps import Steps

_ROUNDING, _FOREVER_S = 1e-6, 1e10
LOOKAHEADS_S = np.array([0, *(3600 * 2**power for power in range(9))])
"""The time limits for which coming reservations are worked out. A job's is rounded down to one."""


class Obstacle(IntEnum):
    """What keeps a job off the idle GPUs of its pools."""

    NONE, RESERVED, STRANDED, FRAGMENTED = range(4)


class Shape(NamedTuple):
    """All that decides whether a job fits on some nodes."""

    pools: tuple[int, ...]
    needs: Resources
    nodes: int
    """The nodes that it asks for, or 0 if any count will do."""
    reservation: str
    lookahead_s: float


class NodeRoom:
    """Each node's free GPUs, CPUs and memory, after each **event** that may change them.

    Events are in the order of their nodes, and then of their times.
    """

    def __init__(self, seats: Seats) -> None:
        self.seats, spec = seats, seats.spec
        pools = [pool for pool in spec.pools for _ in range(pool.nodes)]
        cpus = [pool.cpus_per_node or math.inf for pool in pools]
        memory_gb = [pool.memory_gb_per_node or math.inf for pool in pools]
        self._sizes = np.array([spec.node_sizes(), cpus, memory_gb])

        edges = [
            (node, time_s)
            for one in spec.periods
            for time_s in (*(one.start_s - LOOKAHEADS_S), one.end_s)
            for node in one.nodes
        ]
        edge_nodes, edges_s = np.reshape(edges, (-1, 2)).T
        times_s = np.r_[seats.start_s, seats.end_s, edges_s]
        self._times_s = np.unique(
            np.r_[times_s, times_s.min() - _FOREVER_S, times_s.max() + _FOREVER_S]
        )
        nodes = np.r_[seats.nodes, seats.nodes, edge_nodes].astype(np.int64)
        first_keys = np.arange(len(pools)) * len(self._times_s)
        self._keys = np.unique(np.r_[first_keys, self._key(nodes, times_s)])
        self._nodes, self._moments = np.divmod(self._keys, len(self._times_s))
        self._starts = self._event(seats.nodes, seats.start_s)
        self._ends = self._event(seats.nodes, seats.end_s)

        held = np.array([self._held(amounts) for amounts in seats.amounts])
        self._free = np.maximum(self._sizes[:, self._nodes] - held, 0) + _ROUNDING
        self._free[0, self._during([*spec.outages, *spec.drains], 0)] = 0
        self._pools = np.repeat(np.arange(len(spec.pools)), [p.nodes for p in spec.pools])[
            self._nodes
        ]
        self._is_closed = cache(self._closed_to)

    def obstacles(self, shape: Shape) -> Steps:
        """The `Obstacle` to such a job over time, which matters while its pools have idle GPUs."""
        gpus = np.floor(self._free[0]) * np.isin(self._pools, shape.pools)
        millicpus, memory_mb = shape.needs.per_gpu(shape.nodes)
        usable = self._usable(gpus, millicpus / 1000, memory_mb / 1024)

        def fits(gpus_by_event: Floats) -> Bools:
            if not shape.nodes:
                return self._total(gpus_by_event) >= shape.needs.gpus
            return self._total(gpus_by_event >= shape.needs.gpus // shape.nodes) >= shape.nodes

        has_room = fits(usable)
        found = np.where(has_room, Obstacle.NONE, Obstacle.FRAGMENTED)
        if (usable < gpus).any():
            is_short = fits(gpus) | (self._total(usable) < shape.needs.gpus)
            is_short &= self._total(gpus - usable) > 0
            found[~has_room & is_short] = Obstacle.STRANDED
        if self.seats.spec.reservations or self.seats.spec.outages:
            is_closed = self._is_closed(shape.reservation, shape.lookahead_s)
            found[has_room & ~fits(np.where(is_closed, 0, usable))] = Obstacle.RESERVED
        changes = np.flatnonzero(np.diff(found, prepend=-1))
        return Steps(np.r_[self._times_s[changes], self._times_s[-1]], found[changes].astype(float))

    def stranded_gpu_s(self, period: Period) -> Floats:
        """For each seat, the GPU-seconds that stood idle for want of what it took above its share.

        A GPU is stranded while its node lacks the CPUs or the memory that the usual job needs for
        one. The jobs that hold more than their GPUs' share of the node bear that in proportion.
        """
        seats, (gpus, *others) = self.seats, self.seats.amounts
        sizes, has_gpus = self._sizes[:, seats.nodes], gpus > 0
        usual = [
            np.median(np.minimum(amount[has_gpus] / gpus[has_gpus], (size / sizes[0])[has_gpus]))
            for amount, size in zip(others, sizes[1:], strict=True)
        ]
        free_gpus = np.floor(self._free[0])
        stranded = free_gpus - self._usable(free_gpus, *usual)
        excess = np.maximum((seats.amounts[1:] / sizes[1:]).max(axis=0) * sizes[0] - gpus, 0)
        rates = stranded / np.maximum(self._held(excess), _ROUNDING)
        rates[self._held(excess) < _ROUNDING] = 0
        lengths_s = np.diff(period.clip(self._times_s[self._moments]), append=0)
        borne_s = np.r_[0, np.cumsum(rates * np.maximum(lengths_s, 0))]
        stranded_s: Floats = excess * (borne_s[self._ends] - borne_s[self._starts])
        return stranded_s

    def _usable(self, gpus: Floats, cpus_per_gpu: float, memory_gb_per_gpu: float) -> Floats:
        """How many of these free GPUs have so many CPUs and so much memory each."""
        for free, need in zip(self._free[1:], (cpus_per_gpu, memory_gb_per_gpu), strict=True):
            if need:
                gpus = np.minimum(gpus, np.floor(free / need))
        return gpus

    def _closed_to(self, reservation: str, lookahead_s: float) -> Bools:
        """The events after which a job that may run for so long would reach into a closure."""
        spec = self.seats.spec
        others = [one for one in spec.reservations if one.name.casefold() != reservation]
        return self._during([*others, *spec.outages], lookahead_s)

    def _during(self, periods: Sequence[Outage], early_s: float) -> Bools:
        """The events on these periods' nodes, from a while before each begins until it ends."""
        spans = [(node, one.start_s - early_s, one.end_s) for one in periods for node in one.nodes]
        nodes, start_s, end_s = np.reshape(spans, (-1, 3)).T
        starts, ends = (self._event(nodes.astype(np.int64), at_s) for at_s in (start_s, end_s))
        return self._summed(starts, ends, np.ones(len(spans))) > 0

    def _held(self, amounts: Floats) -> Floats:
        """After each event, the total of these amounts over the seats taken on its node."""
        return self._summed(self._starts, self._ends, amounts)

    def _summed(self, starts: Ints, ends: Ints, amounts: Floats) -> Floats:
        changes = np.bincount(np.r_[starts, ends], np.r_[amounts, -amounts], len(self._keys))
        return np.cumsum(changes).astype(float).round(7)

    def _total(self, values: Floats | Bools) -> Floats:
        """At each moment, the sum over the nodes of a value that is given for each event."""
        changes = np.where(self._moments == 0, values, np.diff(values.astype(float), prepend=0))
        return np.cumsum(np.bincount(self._moments, changes, len(self._times_s))).astype(float)

    def _key(self, nodes: Ints, times_s: Floats) -> Ints:
        return nodes * len(self._times_s) + np.searchsorted(self._times_s, times_s)

    def _event(self, nodes: Ints, times_s: Floats) -> Ints:
        return np.searchsorted(self._keys, self._key(nodes, times_s))
