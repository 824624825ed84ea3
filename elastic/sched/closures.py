"""Which nodes of a pool are closed to a job, by a reservation or a drain.

A set of nodes is a bitmap: an integer with a bit for each.
"""

from collections.abc import Iterable

from mypy_extensions import mypyc_attr

from elastic.clusters.spec import ClusterSpec, Outage


@mypyc_attr(serializable=True)
class Closure:
    """A time for which some nodes start only the jobs that give its `name`. A drain has none."""

    def __init__(self, period: Outage, name: str) -> None:
        self.start_s: float = period.start_s
        self.end_s: float = period.end_s
        self.name, self.nodes = name.casefold(), bitmap_of(period.nodes)


@mypyc_attr(serializable=True)
class Closures:
    """One pool's reservations, which are known beforehand, and its drains, which are not."""

    def __init__(self, pool: ClusterSpec) -> None:
        self._every_node: int = (1 << pool.pools[0].nodes) - 1
        reservations = sorted(pool.reservations, key=lambda one: one.start_s)
        self.reservations: list[Closure] = [Closure(one, one.name) for one in reservations]
        """Those that have not ended, by their starts."""
        drains = sorted(pool.drains, key=lambda one: -one.start_s)
        self._coming_drains: list[Closure] = [Closure(one, "") for one in drains]
        self._drains: list[Closure] = []

    def advance(self, now_s: float) -> None:
        """Learn of the drains that have begun by now, and forget all that has ended."""
        while self._coming_drains and self._coming_drains[-1].start_s <= now_s:
            self._drains.append(self._coming_drains.pop())
        self._drains = [one for one in self._drains if one.end_s > now_s]
        self.reservations = [one for one in self.reservations if one.end_s > now_s]

    def closed_to(self, name: str, start_s: float, end_s: float) -> int:
        """The nodes that a job may not have between these times, if it names this reservation.

        Such a job keeps to its reservation. Once the last of that name has ended, it is as others.
        """
        closed = 0
        for drain in self._drains:
            if start_s < drain.end_s:
                closed |= drain.nodes
        for own in self.reservations if name else ():
            if own.name == name and start_s < own.end_s:
                is_open = own.start_s <= start_s
                return closed | self._every_node & ~(own.nodes if is_open else 0)
        for other in self.reservations:
            if other.start_s > start_s and other.start_s >= end_s:
                break
            if start_s < other.end_s:
                closed |= other.nodes
        return closed

    def opening_times_s(self, name: str, until_s: float) -> list[float]:
        """When nodes may open to a job that names this reservation, up to about `until_s`."""
        times_s = [drain.end_s for drain in self._drains]
        for one in self.reservations:
            if one.start_s > until_s:
                break
            times_s += [one.start_s, one.end_s] if one.name == name else [one.end_s]
        return times_s


def bitmap_of(nodes: Iterable[int]) -> int:
    """The bitmap of these distinct nodes."""
    return sum([1 << node for node in nodes])


def nodes_in(bitmap: int) -> list[int]:
    """The nodes of a bitmap, in order."""
    return [node for node, bit in enumerate(reversed(bin(bitmap))) if bit == "1"]
