"""Adding the time of communication to points of which only one rank ran."""

import math
from collections.abc import Sequence

from elastic.common.diagnostics import Diagnostic
from elastic.common.files import StrPath
from elastic.fit import links
from elastic.fit.points import merge_repeats
from elastic.profiles.collectives import Collective, TimedKind, exposed_s
from elastic.profiles.link import Link
from elastic.profiles.measurements import Measurements, MergedPoint, Point
from elastic.profiles.parallel import ParallelConfig

# Compute and collectives slow each other, and ranks wait for the slowest. One rank shows neither.
_SLOWEST_RANK = 1.1


class CollectiveCosts:
    """The times of collectives on the links that `networks` name, or that `measurements` timed."""

    def __init__(self, networks: Sequence[StrPath], measurements: Measurements) -> None:
        self._networks, self._measurements = networks, measurements
        self._links: dict[tuple[TimedKind, int], dict[str, Link]] = {}
        self._notes: dict[tuple[str, str], Diagnostic] = {}

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """What is doubtful about the logs that were read so far."""
        return list(self._notes.values())

    def priced(self, point: Point, *, syncs_every_pass: bool) -> Point:
        """A point that has just been emulated, with the wait for its collectives added."""
        sync_s = self._exposed_s(point, point.collectives)
        repeated_s = sync_s if syncs_every_pass else self._within_replica_s(point)
        assert point.samples_per_s
        samples = point.config.replicas * (point.mean_batch or point.local_batch) * point.passes
        whole_step_s = samples / point.samples_per_s + sync_s + (point.passes - 1) * repeated_s
        slowdown = point.samples_per_s * whole_step_s / samples
        update = {
            "step_time": point.step_time + sync_s,
            "sync_time": sync_s,
            "samples_per_s": point.samples_per_s / slowdown,
            "tokens_per_s": point.tokens_per_s and point.tokens_per_s / slowdown,
            "network": " and ".join(self.sources([point])) or None,
        }
        return point.model_copy(update=update)

    def merged(self, point: Point) -> MergedPoint:
        """A stored point as a profile keeps it, with its collectives priced anew."""
        own_s, within_s = point.step_time - (point.sync_time or 0), self._within_replica_s(point)
        quick_s, usual_s, slow_s = (
            own_s + self._exposed_s(point, point.collectives, errors) for errors in (-1, 0, 1)
        )
        times = {"step_time": usual_s, "sync_time": max(0.0, usual_s - own_s - within_s)}
        (merged,) = merge_repeats([point.model_copy(update=times)])
        scale = merged.step_time / usual_s  # not 1 if the batches were uneven
        range_s = scale * quick_s, scale * slow_s * _SLOWEST_RANK
        return merged.model_copy(
            update={"replica_sync_time": scale * within_s, "predicted_range_s": range_s}
        )

    def sources(self, points: Sequence[Point]) -> list[str]:
        """A phrase for each link that these points' collectives cross."""
        phrases = {}
        for collective in (one for point in points for one in point.collectives):
            where = "across nodes" if collective.nodes > 1 else "inside a node"
            phrases[f"{self._link(collective).source} ({where})"] = collective.nodes > 1
        return sorted(phrases, key=phrases.__getitem__)

    def _within_replica_s(self, point: Point) -> float:
        return self._exposed_s(point, [one for one in point.collectives if one.is_within_replica])

    def _exposed_s(self, point: Point, collectives: Sequence[Collective], errors: int = 0) -> float:
        """The wait for these collectives, with each link's time off by so many error factors."""
        times_s: dict[tuple[object, ...], float] = {}
        keys = [(one.kind, one.size_bytes, one.gpus, one.nodes) for one in collectives]
        for key, one in dict(zip(keys, collectives, strict=True)).items():
            link, per_node = self._link(one), point.config.gpus_per_node
            gpus = per_node * one.nodes if one.nodes > 1 else one.gpus
            error = float(link.error_factor(ParallelConfig(gpus, one.nodes, 1).flattened())[0])
            group = ParallelConfig(one.gpus, one.nodes, 1).flattened()
            (time_s,) = link.collective_s(one.kind, one.size_bytes, group, per_node)
            times_s[key] = float(time_s) * error**errors
        return exposed_s(collectives, [times_s[key] for key in keys])

    def _link(self, collective: Collective) -> Link:
        """The link for a collective's kind, at the power of two nearest to its size."""
        kind: TimedKind = "all_gather"
        if collective.kind in ("all_reduce", "reduce_scatter"):
            kind = collective.kind
        size_bytes = 2 ** round(math.log2(max(1, collective.size_bytes)))
        if (kind, size_bytes) not in self._links:
            kinds = links.STAND_INS[kind]
            given, notes = links.read_networks(self._networks, size_bytes, "--network", kinds)
            own = links.timed_links(self._measurements, size_bytes, kinds)
            self._links[kind, size_bytes] = links.with_default_links(own | given)
            self._notes |= {(one.code, one.figures["log"]): one for one in notes}
        where = links.ACROSS if collective.nodes > 1 else links.INSIDE
        return self._links[kind, size_bytes][where]
