"""Which jobs start before which, and which may preempt which, by their partitions and QOSs."""

from collections.abc import Sequence
from typing import NamedTuple

from elastic.clusters.limits import Labels
from elastic.clusters.spec import ClusterSpec, Partition, PreemptMode, Qos


class Tier(NamedTuple):
    """How a job stands against the other jobs of its log."""

    precedence: int = 0
    """A job with a higher one starts first. The lowest is 0."""
    preempt: PreemptMode | None = None
    """What becomes of it if it is preempted. None if no job of the log may do that."""
    bit: int = 0
    """The bit that stands for its kind in other jobs' `victims`."""
    victims: int = 0
    """The bits of the kinds of job that it may preempt."""


class _Kind(NamedTuple):
    """What the cluster's rules see of a job."""

    has_reservation: bool
    partition: Partition
    qos: Qos
    qos_height: int
    """The length of the longest chain of QOSs below its own, each of which preempts the next."""

    @property
    def rank(self) -> tuple[bool, int, int]:
        return self.has_reservation, self.partition.priority_tier, self.qos_height

    def mode_under(self, other: "_Kind") -> PreemptMode | None:
        """What the other kind's preemption does to this one, or None if it may not preempt it."""
        if other.rank <= self.rank:  # so that no two kinds can preempt each other for ever
            return None
        if other.partition.priority_tier > self.partition.priority_tier and self.partition.preempt:
            return self.partition.preempt
        is_named = self.qos.name.casefold() in map(str.casefold, other.qos.preempts)
        return self.qos.preempt if is_named else None


def tiers_of(job_classes: Sequence[tuple[Labels, str]], spec: ClusterSpec) -> list[Tier]:
    """The tier of each of a log's classes of job, given its labels and its reservation."""
    if not (spec.partitions or spec.qos or spec.reservations):
        return [Tier()] * len(job_classes)
    partitions = {one.name.casefold(): one for one in spec.partitions}
    qos = {name.casefold(): Qos(name) for one in spec.qos for name in one.preempts}
    qos |= {one.name.casefold(): one for one in spec.qos}
    heights = dict.fromkeys(qos, 0)
    for _ in qos:
        for name, one in qos.items():
            heights[name] = max(
                (heights[below.casefold()] + 1 for below in one.preempts), default=0
            )

    def kind_of(labels: Labels, reservation: str) -> _Kind:
        own = [partitions.get(name, Partition("")) for name in labels.names("partition") or [""]]
        best = max(own, key=lambda one: one.priority_tier)
        name = labels.qos.casefold()
        return _Kind(bool(reservation), best, qos.get(name, Qos("")), heights.get(name, 0))

    kind_of_class = [kind_of(labels, reservation) for labels, reservation in job_classes]
    kinds = list(dict.fromkeys(kind_of_class))
    ranks, tiers = sorted({kind.rank for kind in kinds}), {}
    for at, kind in enumerate(kinds):
        mode = next(filter(None, map(kind.mode_under, kinds)), None)
        victims = sum(1 << bit for bit, other in enumerate(kinds) if other.mode_under(kind))
        tiers[kind] = Tier(ranks.index(kind.rank), mode, 1 << at if mode else 0, victims)
    return [tiers[kind] for kind in kind_of_class]
