"""A backfill cycle's plan of one pool: what will be free when, and what has been reserved.

There are two kinds of plan, with the same methods. Both are asked about a pending job that would
run for `run_s`.
"""

import math
from collections.abc import Sequence
from typing import Final, TypeAlias

from mypy_extensions import mypyc_attr

from elastic.clusters.spec import Outage
from elastic.sched.closures import Closures, bitmap_of, nodes_in
from elastic.sched.constraints import UNCONSTRAINED, JobConstraints
from elastic.sched.hosts import Hosts
from elastic.sched.job import Job
from elastic.sched.placement import Placement
from elastic.sched.policies.slurm.loans import Loan
from elastic.sched.policies.slurm.pending import PendingJob
from elastic.sched.policies.slurm.releases import Release, Slot, insert_release

_Need: TypeAlias = tuple[int, int, int, int]
"""A job's GPUs on a node, the millicpus and MB for each, and the tiers that it may preempt."""

_OVERDUE_S: Final = 1e-3  # GPUs that should be back by now, and are not, are expected so soon


@mypyc_attr(serializable=True)
class Downtime:
    """An outage of some of a pool's nodes, which holds them as a job would."""

    def __init__(self, outage: Outage, node_sizes: Sequence[int]) -> None:
        self.start_s: float = outage.start_s
        self.end_s: float = outage.end_s
        self.nodes: list[int] = list(outage.nodes)
        placement = tuple([(node, node_sizes[node]) for node in self.nodes])
        self.gpus: int = sum([gpus for _, gpus in placement])
        self.release = Release(self.end_s, self.gpus, placement, UNCONSTRAINED)


@mypyc_attr(serializable=True)
class GpuPlan:
    """A plan that only counts GPUs, for a pool whose jobs may use any of them."""

    def __init__(self, now_s: float, free_gpus: int, releases: list[Release]) -> None:
        self._now_s = now_s
        self._slots = slots = [Slot(now_s, free_gpus)]
        last, overdue_s = slots[0], now_s + _OVERDUE_S
        for release in releases:
            if release.due_s > last.start_s or len(slots) == 1:
                last = release.slot if release.due_s >= overdue_s else Slot(overdue_s, 0)
                slots.append(last)
            last.free_gpus = free_gpus = free_gpus + release.gpus
        self._watched_gpus, self._shortage_s = 0, math.inf
        """The size that `fits_now` was last asked about, and when fewer will first be free."""
        self._reserved_until_s = now_s
        """After this, the free GPUs only rise."""
        self._last_search: dict[int, tuple[float, float]] = {}
        """By GPUs: the run time last searched for, and a time that no such job can start before."""

    def fits_now(self, pending: PendingJob, run_s: float) -> bool:
        """Whether a job can start now without delaying anything that is reserved."""
        gpus = pending.gpus
        if gpus != self._watched_gpus:
            self._watched_gpus, self._shortage_s = gpus, math.inf
            for slot in self._slots:
                if slot.free_gpus < gpus:
                    self._shortage_s = slot.start_s
                    break
                if slot.start_s >= self._reserved_until_s:
                    break
        return self._shortage_s > self._now_s and self._shortage_s >= self._now_s + run_s

    def earliest_s(self, pending: PendingJob, run_s: float, latest_s: float) -> float:
        """A job's earliest start. Infinity if that is later than `latest_s`."""
        gpus, slots, start_s, first = pending.gpus, self._slots, math.inf, 0
        if (last_search := self._last_search.get(gpus)) is not None and run_s >= last_search[0]:
            first = self._first_from(last_search[1])
        sure_s = math.inf  # a start holds if the GPUs are free until then
        for at in range(first, len(slots)):
            slot = slots[at]
            if slot.start_s >= sure_s:
                break
            if slot.free_gpus < gpus:
                start_s = sure_s = math.inf
                if slot.start_s > latest_s:
                    break
            elif start_s == math.inf:
                if slot.start_s > latest_s:
                    break
                start_s = slot.start_s
                sure_s = min(start_s + run_s, self._reserved_until_s)
        self._last_search[gpus] = run_s, min(start_s, latest_s)
        return start_s

    def reserve(self, pending: PendingJob, start_s: float, run_s: float) -> None:
        """Reserve a job's GPUs, from a start that `earliest_s` gave."""
        self._take(pending.gpus, start_s, run_s)

    def _take(self, gpus: int, start_s: float, run_s: float) -> None:
        slots, watched_gpus, shortage_s = self._slots, self._watched_gpus, self._shortage_s
        for at in range(self._split_at(start_s), self._split_at(start_s + run_s)):
            slot = slots[at]
            slot.free_gpus -= gpus
            if slot.free_gpus < watched_gpus and slot.start_s < shortage_s:
                shortage_s = slot.start_s
        self._shortage_s = shortage_s
        self._reserved_until_s = max(self._reserved_until_s, start_s + run_s)

    def reserve_downtime(self, downtime: Downtime) -> None:
        """Reserve the nodes of an outage that is yet to begin."""
        self._take(downtime.gpus, downtime.start_s, downtime.end_s - downtime.start_s)

    def nodes_to_avoid(self, run_s: float) -> list[int]:
        """The nodes that a job which starts now must keep off."""
        return []

    def note_started(self, release: Release) -> None:
        """Record that a job has just started, and holds its GPUs until this release."""
        self._take(release.gpus, self._now_s, max(release.due_s - self._now_s, _OVERDUE_S))

    def _split_at(self, time_s: float) -> int:
        """Make a slot begin at this time, and return its place."""
        at, slots = self._first_from(time_s), self._slots
        if at == len(slots) or slots[at].start_s != time_s:
            slots.insert(at, Slot(time_s, slots[at - 1].free_gpus))
        return at

    def _first_from(self, time_s: float) -> int:
        """The place of the first slot that begins at this time or later."""
        slots, low, high = self._slots, 0, len(self._slots)
        while low < high:
            if slots[middle := (low + high) >> 1].start_s < time_s:
                low = middle + 1
            else:
                high = middle
        return low


@mypyc_attr(serializable=True)
class NodePlan:
    """A plan by node, for a pool in which the nodes matter. See `GpuPlan` for its methods.

    As in Slurm, a reservation takes whole nodes, however few of their GPUs the job needs, and what
    a job may preempt counts as free to it. A set of nodes is a bitmap, with a bit for each. `free`,
    `loans` and `hosts` follow the cluster as jobs start.
    """

    def __init__(
        self,
        now_s: float,
        free: list[int],
        releases: list[Release],
        loans: dict[Job, Loan],
        gpus_per_node: int,
        hosts: Hosts | None,
        closures: Closures | None,
    ) -> None:
        self._now_s, self._free, self._releases = now_s, free, releases.copy()
        self._loans = loans
        self._gpus_per_node, self._hosts, self._closures = gpus_per_node, hosts, closures
        self._reservations: list[tuple[float, float, int]] = []
        """Each one's start, end and nodes."""
        self._free_now_cache: dict[_Need, int] = {}
        self._free_from_cache: dict[_Need, list[tuple[float, int]]] = {}

    def fits_now(self, pending: PendingJob, run_s: float) -> bool:
        count, need = self._shape(pending)
        free = self._free_now(need)
        return (
            free.bit_count() >= count
            and (free & ~self._closed(pending, self._now_s, run_s)).bit_count() >= count
        )

    def earliest_s(self, pending: PendingJob, run_s: float, latest_s: float) -> float:
        count, need = self._shape(pending)
        events = self._free_from(need) + [(end_s, 0) for _, end_s, _ in self._reservations]
        if self._closures is not None:
            opening_s = self._closures.opening_times_s(pending.reservation, latest_s)
            events += [(time_s, 0) for time_s in opening_s if time_s > self._now_s]
        events.sort()
        free = 0
        for time_s, freed in events:
            if time_s > latest_s:
                break
            free |= freed
            if free.bit_count() < count:
                continue
            if (free & ~self._closed(pending, time_s, run_s)).bit_count() >= count:
                return time_s
        return math.inf

    def reserve(self, pending: PendingJob, start_s: float, run_s: float) -> None:
        count, need = self._shape(pending)
        usable = chosen = 0
        for time_s, freed in self._free_from(need):
            if time_s <= start_s:
                usable |= freed
        usable &= ~self._closed(pending, start_s, run_s)
        for _ in range(count):
            chosen |= usable & -usable  # the lowest numbered
            usable &= ~chosen
        self._reservations.append((start_s, start_s + run_s, chosen))

    def reserve_downtime(self, downtime: Downtime) -> None:
        self._reservations.append((downtime.start_s, downtime.end_s, bitmap_of(downtime.nodes)))

    def nodes_to_avoid(self, run_s: float) -> list[int]:
        return nodes_in(self._reserved(self._now_s, run_s))

    def note_started(self, release: Release) -> None:
        insert_release(self._releases, release)
        self._free_now_cache.clear()
        self._free_from_cache.clear()

    def _shape(self, pending: PendingJob) -> tuple[int, _Need]:
        """A job's count of nodes, and what it needs on each."""
        count = pending.nodes or -(-pending.gpus // self._gpus_per_node)
        rules = pending.job.constraints
        return count, (-(-pending.gpus // count), rules.millicpus, rules.memory_mb, pending.victims)

    def _closed(self, pending: PendingJob, start_s: float, run_s: float) -> int:
        """The nodes that a job may not have for this run, by this plan or by the site's own."""
        closed = self._reserved(start_s, run_s)
        if self._closures is not None:
            closed |= self._closures.closed_to(pending.reservation, start_s, start_s + run_s)
        return closed

    def _reserved(self, start_s: float, run_s: float) -> int:
        """The nodes that are reserved at any time during this run."""
        reserved, end_s = 0, start_s + run_s
        for from_s, until_s, nodes in self._reservations:
            if from_s < end_s and start_s < until_s:
                reserved |= nodes
        return reserved

    def _free_now(self, need: _Need) -> int:
        """The nodes that have room for a job now."""
        if need not in self._free_now_cache:
            if need[3]:
                events = self._free_from(need)
                nodes = sum([freed for time_s, freed in events if time_s == self._now_s])
            else:
                nodes = self._room(need, False).nodes_with_room()
            self._free_now_cache[need] = nodes
        return self._free_now_cache[need]

    def _free_from(self, need: _Need) -> list[tuple[float, int]]:
        """Times in order, each with the nodes that first have room for a job then."""
        if need not in self._free_from_cache:
            room, victims = self._room(need, True), need[3]
            for release in self._releases if victims else ():
                if release.tier_bit & victims:
                    room.add(release.placement, release.rules)
            events = [(self._now_s, room.nodes_with_room())]
            for release in self._releases:
                if not release.tier_bit & victims and (
                    nodes := room.add(release.placement, release.rules)
                ):
                    events.append((max(release.due_s, self._now_s + _OVERDUE_S), nodes))
            self._free_from_cache[need] = events
        return self._free_from_cache[need]

    def _room(self, need: _Need, will_change: bool) -> "_Room":
        """What is free now, or only lent."""
        room = _Room(self._free, self._hosts, need)
        if will_change or self._loans:
            room.copy_amounts()
        for job, loan in self._loans.items():
            room.add(loan.placement, job.constraints)
        return room


@mypyc_attr(serializable=True)
class _Room:
    """What is free on each node, as jobs give it back, and which nodes that opens to one job."""

    def __init__(self, gpus: list[int], hosts: Hosts | None, need: _Need) -> None:
        self._share, self._cpu_need, self._memory_need, _ = need
        self._gpus = gpus
        self._has_hosts = hosts is not None
        self._millicpus: list[int] = [] if hosts is None else hosts.millicpus
        self._memory_mb: list[int] = [] if hosts is None else hosts.memory_mb

    def copy_amounts(self) -> None:
        """Work on copies from now on. It must be called before `add`."""
        self._gpus, self._millicpus = self._gpus.copy(), self._millicpus.copy()
        self._memory_mb = self._memory_mb.copy()

    def nodes_with_room(self) -> int:
        """The bitmap of the nodes that have room."""
        return sum([1 << node for node in range(len(self._gpus)) if self._has_room(node)])

    def add(self, placement: Placement, rules: JobConstraints) -> int:
        """Give back what a job holds, and return the nodes that first have room then."""
        millicpus: int = rules.millicpus
        memory_mb: int = rules.memory_mb
        opened = 0
        for node, gpus in placement:
            had_room = self._has_room(node)
            self._gpus[node] += gpus
            if self._has_hosts:
                self._millicpus[node] += gpus * millicpus
                self._memory_mb[node] += gpus * memory_mb
            if not had_room and self._has_room(node):
                opened |= 1 << node
        return opened

    def _has_room(self, node: int) -> bool:
        share = self._share
        if self._gpus[node] < share or not self._has_hosts:
            return self._gpus[node] >= share
        return (
            share * self._cpu_need <= self._millicpus[node]
            and share * self._memory_need <= self._memory_mb[node]
        )
