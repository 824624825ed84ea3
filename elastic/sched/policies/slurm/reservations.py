"""A backfill cycle's plan of one pool: what will be free when, and what has been reserved.

There are two kinds of plan, with the same methods. To both, a job is so many `gpus`, on so many
`nodes` or with 0 on any, for `run_s`.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import Final, TypeAlias

from mypy_extensions import mypyc_attr

from elastic.clusters.spec import Outage
from elastic.sched.placement import Placement

Release: TypeAlias = tuple[float, int, int, Placement]
"""When some GPUs are due back, the key of the job that holds them, their count, and where."""

_OVERDUE_S: Final = 1e-3  # GPUs that should be back by now, and are not, are expected so soon


@mypyc_attr(serializable=True)
class Downtime:
    """An outage of some of a pool's nodes, which holds them as a job would."""

    def __init__(self, outage: Outage, node_sizes: Sequence[int]) -> None:
        self.start_s: float = outage.start_s
        self.end_s: float = outage.end_s
        self.nodes: list[int] = list(outage.nodes)
        self.is_whole_pool = len(self.nodes) >= len(node_sizes)
        placement = tuple([(node, node_sizes[node]) for node in self.nodes])
        self.gpus: int = sum([gpus for _, gpus in placement])
        self.release: Release = self.end_s, -1, self.gpus, placement


@mypyc_attr(serializable=True)
class GpuPlan:
    """A plan that only counts GPUs, for a pool whose jobs may use any of them."""

    def __init__(self, now_s: float, free_gpus: int, releases: list[Release]) -> None:
        self._now_s = now_s
        self._times_s, self._free = [now_s], [free_gpus]
        """The GPUs that are free from each of these times to the next."""
        for due_s, _, gpus, _ in releases:
            free_gpus += gpus
            due_s = max(due_s, now_s + _OVERDUE_S)
            if due_s > self._times_s[-1]:
                self._times_s.append(due_s)
                self._free.append(free_gpus)
            else:
                self._free[-1] = free_gpus
        self._watched_gpus, self._shortage_s = 0, math.inf
        """The size that `fits_now` was last asked about, and when fewer will first be free."""
        self._last_search: dict[int, tuple[float, float]] = {}
        """By GPUs: the run time last searched for, and a time that no such job can start before."""

    def fits_now(self, gpus: int, nodes: int, run_s: float) -> bool:
        """Whether a job can start now without delaying anything that is reserved."""
        if gpus != self._watched_gpus:
            self._watched_gpus, self._shortage_s = gpus, math.inf
            for slot, free in enumerate(self._free):
                if free < gpus:
                    self._shortage_s = self._times_s[slot]
                    break
        return self._shortage_s > self._now_s and self._shortage_s >= self._now_s + run_s

    def earliest_s(self, gpus: int, nodes: int, run_s: float, latest_s: float) -> float:
        """A job's earliest start. Infinity if that is later than `latest_s`."""
        times_s, free, start_s, first = self._times_s, self._free, math.inf, 0
        if gpus in self._last_search:
            last_run_s, not_before_s = self._last_search[gpus]
            first = bisect_left(times_s, not_before_s) if run_s >= last_run_s else 0
        for slot in range(first, len(free)):
            if start_s != math.inf and times_s[slot] >= start_s + run_s:
                break
            if free[slot] < gpus:
                start_s = math.inf
            elif start_s == math.inf:
                if times_s[slot] > latest_s:
                    break
                start_s = times_s[slot]
        self._last_search[gpus] = run_s, min(start_s, latest_s)
        return start_s

    def reserve(self, gpus: int, nodes: int, start_s: float, run_s: float) -> None:
        """Reserve a job's GPUs, from a start that `earliest_s` gave."""
        free, is_watching = self._free, True
        for slot in range(self._split_at(start_s), self._split_at(start_s + run_s)):
            free[slot] = left = free[slot] - gpus
            if is_watching and left < self._watched_gpus:
                self._shortage_s, is_watching = min(self._shortage_s, self._times_s[slot]), False

    def reserve_downtime(self, downtime: Downtime) -> None:
        """Reserve the nodes of an outage that is yet to begin."""
        self.reserve(downtime.gpus, 0, downtime.start_s, downtime.end_s - downtime.start_s)

    def nodes_to_avoid(self, run_s: float) -> list[int]:
        """The nodes that a job which starts now must keep off."""
        return []

    def note_started(self, release: Release) -> None:
        """Record that a job has just started, and holds its GPUs until this release."""
        due_s, _, gpus, _ = release
        self.reserve(gpus, 0, self._now_s, max(due_s - self._now_s, _OVERDUE_S))

    def _split_at(self, time_s: float) -> int:
        """Make a slot begin at this time, and return that slot."""
        slot = bisect_left(self._times_s, time_s)
        if slot == len(self._times_s) or self._times_s[slot] != time_s:
            self._times_s.insert(slot, time_s)
            self._free.insert(slot, self._free[slot - 1])
        return slot


@mypyc_attr(serializable=True)
class NodePlan:
    """A plan by node, for a pool whose jobs ask for counts of nodes. See `GpuPlan` for its methods.

    As in Slurm, a reservation takes whole nodes, however few of their GPUs the job needs. A set of
    nodes is a bitmap: an integer with a bit for each.
    """

    def __init__(
        self, now_s: float, free: list[int], releases: list[Release], gpus_per_node: int
    ) -> None:
        self._now_s, self._free, self._releases = now_s, free, releases.copy()
        self._gpus_per_node = gpus_per_node
        self._reservations: list[tuple[float, float, int]] = []
        """Each one's start, end and nodes."""
        self._free_now_cache: dict[int, int] = {}
        self._free_from_cache: dict[int, list[tuple[float, int]]] = {}

    def fits_now(self, gpus: int, nodes: int, run_s: float) -> bool:
        count, share = self._shape(gpus, nodes)
        return (self._free_now(share) & ~self._reserved(self._now_s, run_s)).bit_count() >= count

    def earliest_s(self, gpus: int, nodes: int, run_s: float, latest_s: float) -> float:
        count, share = self._shape(gpus, nodes)
        events = self._free_from(share) + [(end_s, 0) for _, end_s, _ in self._reservations]
        events.sort()
        free = 0
        for time_s, freed in events:
            if time_s > latest_s:
                break
            free |= freed
            if free.bit_count() < count:
                continue
            if (free & ~self._reserved(time_s, run_s)).bit_count() >= count:
                return time_s
        return math.inf

    def reserve(self, gpus: int, nodes: int, start_s: float, run_s: float) -> None:
        count, share = self._shape(gpus, nodes)
        usable = chosen = 0
        for time_s, freed in self._free_from(share):
            if time_s <= start_s:
                usable |= freed
        usable &= ~self._reserved(start_s, run_s)
        for _ in range(count):
            chosen |= usable & -usable  # the lowest numbered
            usable &= ~chosen
        self._reservations.append((start_s, start_s + run_s, chosen))

    def reserve_downtime(self, downtime: Downtime) -> None:
        nodes = sum([1 << node for node in downtime.nodes])
        self._reservations.append((downtime.start_s, downtime.end_s, nodes))

    def nodes_to_avoid(self, run_s: float) -> list[int]:
        reserved = self._reserved(self._now_s, run_s)
        return [node for node, free in enumerate(self._free) if free and reserved >> node & 1]

    def note_started(self, release: Release) -> None:
        _, _, _, placement = release
        for node, gpus in placement:
            self._free[node] -= gpus
        insort(self._releases, release)
        self._free_now_cache.clear()
        self._free_from_cache.clear()

    def _shape(self, gpus: int, nodes: int) -> tuple[int, int]:
        """A job's count of nodes, and the GPUs that it needs on each."""
        count = nodes or -(-gpus // self._gpus_per_node)
        return count, -(-gpus // count)

    def _reserved(self, start_s: float, run_s: float) -> int:
        """The nodes that are reserved at any time during this run."""
        reserved, end_s = 0, start_s + run_s
        for from_s, until_s, nodes in self._reservations:
            if from_s < end_s and start_s < until_s:
                reserved |= nodes
        return reserved

    def _free_now(self, gpus: int) -> int:
        """The nodes that have so many GPUs free now."""
        if gpus not in self._free_now_cache:
            bits = [1 << node for node, free in enumerate(self._free) if free >= gpus]
            self._free_now_cache[gpus] = sum(bits)
        return self._free_now_cache[gpus]

    def _free_from(self, gpus: int) -> list[tuple[float, int]]:
        """Times in order, each with the nodes that first have so many GPUs free then."""
        if gpus not in self._free_from_cache:
            free, events = self._free.copy(), [(self._now_s, self._free_now(gpus))]
            for due_s, _, _, placement in self._releases:
                nodes = 0
                for node, released in placement:
                    before = free[node]
                    free[node] = before + released
                    if before < gpus <= before + released:
                        nodes |= 1 << node
                if nodes:
                    events.append((max(due_s, self._now_s + _OVERDUE_S), nodes))
            self._free_from_cache[gpus] = events
        return self._free_from_cache[gpus]
