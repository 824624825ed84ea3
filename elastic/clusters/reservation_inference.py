"""Inferring reservations from where their jobs ran, and from when no other job ran there."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from elastic.clusters.from_slurm import Nodes
from elastic.clusters.node_inference import NodeLog, NodeUsage
from elastic.clusters.spec import Reservation
from elastic.common.tables import Bools, Floats

_MOST_IDLE_RATIO = 2  # an unused node was reserved too, if it idled for about the same time only


class _Stretch(NamedTuple):
    """A time in which some nodes ran only a reservation's jobs."""

    first_s: float
    last_s: float
    """The first start and the last end of those jobs."""
    start_s: float
    end_s: float
    """The furthest that the reservation can have reached, by the other jobs."""
    nodes: tuple[str, ...]

    def joined(self, other: "_Stretch") -> "_Stretch | None":
        """One stretch for the nodes of both, if some time holds all of their jobs."""
        first_s, last_s = min(self.first_s, other.first_s), max(self.last_s, other.last_s)
        start_s, end_s = max(self.start_s, other.start_s), min(self.end_s, other.end_s)
        if start_s <= first_s and last_s <= end_s:
            return _Stretch(first_s, last_s, start_s, end_s, self.nodes + other.nodes)
        return None


def infer_reservations(log: NodeLog, nodes: Nodes) -> Iterator[Reservation]:
    """A reservation for each time that jobs named one, and had its nodes to themselves."""
    names, limits_s = (
        np.array(log.trace.texts("reservation"), object),
        log.trace.amounts("time_limit"),
    )
    for name in sorted(set(names) - {""}):
        is_named, stretches = names == name, list[_Stretch]()
        on_nodes = (
            _stretches_on(node, usage, is_named, limits_s) for node, usage in log.usage.items()
        )
        for stretch in sorted(one for own in on_nodes for one in own):
            if stretches and (joined := stretches[-1].joined(stretch)):
                stretches[-1] = joined
            else:
                stretches.append(stretch)
        for stretch in stretches:
            _, _, start_s, end_s, own = _with_unused_nodes(stretch, log)
            numbers = tuple(sorted({at for node in own for at in nodes.numbers.get(node, ())}))
            if numbers and start_s < end_s:
                yield Reservation(
                    float(start_s), float(end_s), numbers, is_inferred=True, name=name
                )


def _stretches_on(
    node: str, usage: NodeUsage, is_named: Bools, limits_s: Floats
) -> Iterator[_Stretch]:
    """Those of one node. A job that shared the node with others shows none."""
    own = is_named[usage.rows]
    starts_s, ends_s = np.sort(usage.start_s[~own]), np.sort(usage.end_s[~own])
    due_s = np.fmax(usage.end_s, usage.start_s + limits_s[usage.rows])
    # A job is between others if all that began before its end had ended by its start.
    begun = np.searchsorted(starts_s, usage.end_s[own])
    is_between = begun == np.searchsorted(ends_s, usage.start_s[own], "right")
    for before in np.unique(begun[is_between]).tolist():
        inside = is_between & (begun == before)
        first_s, last_s = usage.start_s[own][inside].min(), usage.end_s[own][inside].max()
        # No job starts where its time limit reaches into a reservation.
        start_s = min(first_s, due_s[~own & (usage.end_s <= first_s)].max()) if before else first_s
        end_s = starts_s[before] if before < len(starts_s) else last_s
        yield _Stretch(first_s, last_s, start_s, end_s, (node,))


def _with_unused_nodes(stretch: _Stretch, log: NodeLog) -> _Stretch:
    """A stretch, with the nodes that stood idle through it and were at work before and after."""
    longest_s = _MOST_IDLE_RATIO * (stretch.last_s - stretch.first_s)
    for node, usage in log.usage.items():
        is_before, is_after = usage.end_s <= stretch.first_s, usage.start_s >= stretch.last_s
        if is_before.any() and is_after.any() and (is_before | is_after).all():
            start_s, end_s = usage.end_s[is_before].max(), usage.start_s[is_after].min()
            if end_s - start_s <= longest_s:
                idle = stretch._replace(start_s=start_s, end_s=end_s, nodes=(node,))
                stretch = stretch.joined(idle) or stretch
    return stretch
