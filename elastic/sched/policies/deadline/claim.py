"""One job's claim on the timetable: what it needs, and the plans that would give it that."""

import math
from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import Final

from mypy_extensions import mypyc_attr

from elastic.profiles.batching import fewest_nodes
from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policies.deadline.timetable import Stretch, Timetable
from elastic.sched.quotas import UNLIMITED
from elastic.sched.throughput.scaling import Option, Scaling

_WORTH_MORE_GPUS: Final = 1.02


@mypyc_attr(serializable=True)
class Itinerary:
    def __init__(self, stretches: list[Stretch], finish_s: float) -> None:
        self.stretches, self.finish_s = stretches, finish_s

    def gpus_at(self, time_s: float) -> int:
        for start_s, end_s, gpus in self.stretches:
            if start_s <= time_s < end_s:
                return gpus
        return 0

    def next_change_s(self, time_s: float) -> float:
        for start_s, end_s, _ in self.stretches:
            if end_s > time_s:
                return start_s if start_s > time_s else end_s
        return math.inf


NO_PLAN: Final = Itinerary([], math.inf)


@mypyc_attr(serializable=True)
class Claim:
    def __init__(self, job: Job, margin: float) -> None:
        self.job, self.plan = job, NO_PLAN
        self.promise_s = math.inf
        """When it has been promised to finish by."""
        self.left = 0.0
        """In samples."""
        self.options: list[Option] = []
        """Rising in both GPUs and speed."""
        self.counts: list[int] = []
        self.rates: list[float] = []
        self.most_gpus = self._most_promised = UNLIMITED
        self._margin = margin
        self._scaling: Scaling | None = None
        self._room: list[int] = []
        self._spread = 0, 0

    def update(self, cluster: Cluster, room: list[int]) -> None:
        """`room` has each node's GPUs less those that cannot move, falling. Empty if all can."""
        job = self.job
        self.left = cluster.remaining_samples(job)
        held = job.gpus, len(job.placement)
        spread = held if held[1] > fewest_nodes(job.gpus, cluster.gpus_per_node) else (0, 0)
        if job.scaling is not self._scaling or room != self._room or spread != self._spread:
            self._scaling, self._room, self._spread = job.scaling, room, spread
            self.options = _options(job, cluster.gpus_per_node, room, spread)
            self.counts = [option.gpus for option in self.options]
            self.rates = [option.goodput for option in self.options]
        if cluster.has_limits and (most := cluster.most_for(job)) < UNLIMITED:
            # Only what it asked for is kept for it under a limit.
            self.most_gpus, self._most_promised = most, job.request.gpus

    @property
    def is_pinned(self) -> bool:
        return self.job.gpus > 0 and not self.job.constraints.is_pausable

    @property
    def is_limited(self) -> bool:
        return self._most_promised < self.counts[-1]

    def least_plan(self, table: Timetable) -> Itinerary:
        """On the fewest GPUs that keep the promise: with a margin, or else the fastest without."""
        left_s, padded = self.promise_s - table.times_s[0], self.left * (1 + self._margin)
        top = max(0, bisect_right(self.counts, self._most_promised) - 1)
        for at in range(top + 1):
            if padded <= self.rates[at] * left_s:
                plan = self._plan(table, at, padded, self.job.restart_delay_s, self.promise_s)
                if plan is not NO_PLAN:
                    return plan
        best = NO_PLAN
        for at in range(top + 1):
            if self.left <= self.rates[at] * left_s:
                plan = self._plan(table, at, self.left, 0.0, min(self.promise_s, best.finish_s))
                best = best if plan is NO_PLAN else plan
        return best

    def plan_up_to(self, table: Timetable, at: int) -> Itinerary:
        """On as many GPUs as are free at each time, up to that option's."""
        return self._plan(table, at, self.left, 0.0, math.inf)

    def _plan(
        self, table: Timetable, top: int, left: float, spare_s: float, by_s: float
    ) -> Itinerary:
        """`spare_s` is booked after the end, for a move that makes room for another job."""
        job, counts, times_s = self.job, self.counts, table.times_s
        delay_s, stretches = job.restart_delay_s, list[Stretch]()
        gpus, since_s, resume_s = job.gpus, times_s[0], job.placed_s + delay_s
        rate = self.rates[max(0, bisect_right(counts, gpus) - 1)] if gpus else 0.0
        for place, free in enumerate(table.free):
            start_s, end_s = times_s[place], times_s[place + 1]
            if start_s > by_s:
                break
            at = min(top, bisect_right(counts, free) - 1)
            while (
                at >= 0 and counts[at] > gpus and not self._repays(table, start_s, at, rate, left)
            ):
                at -= 1
            if (wanted := counts[at] if at >= 0 else 0) != gpus and not self.is_pinned:
                if gpus and start_s > since_s:
                    stretches.append((since_s, start_s, gpus))
                gpus, since_s, resume_s = wanted, start_s, start_s + delay_s
                rate = self.rates[at] if gpus else 0.0
            if gpus and end_s >= (from_s := max(start_s, resume_s)):
                if (finish_s := from_s + left / rate) <= end_s:
                    if (until_s := finish_s + spare_s * job.constraints.is_pausable) > by_s:
                        break
                    until_s = table.next_round_s(max(until_s, math.nextafter(since_s, math.inf)))
                    until_s = min(until_s, max(end_s, table.until_s(start_s, gpus, until_s)))
                    return Itinerary([*stretches, (since_s, until_s, gpus)], finish_s)
                left -= rate * (end_s - from_s)
        return NO_PLAN

    def _repays(self, table: Timetable, start_s: float, at: int, rate: float, left: float) -> bool:
        """Whether growing does, with its restart, and the one when the GPUs are taken back."""
        delay_s, faster = self.job.restart_delay_s, self.rates[at]
        needed_s = delay_s + left / faster
        if rate * needed_s > left:
            return False
        if self.job.constraints.is_pausable:
            needed_s = min(needed_s, 2 * delay_s * faster / (faster - rate))
        return table.until_s(start_s, self.counts[at], start_s + needed_s) >= start_s + needed_s


def _options(
    job: Job, gpus_per_node: int, room: list[int], spread: tuple[int, int]
) -> list[Option]:
    """Powers of two, since those fill nodes with no gaps, and are the counts that get measured."""
    request, reach = job.request, list(accumulate(room))
    counts = {2**power for power in range(request.max_gpus.bit_length())}
    counts |= {request.min_gpus, request.gpus, request.max_gpus}

    def nodes_for(gpus: int) -> int:
        if gpus == spread[0]:
            return spread[1]
        if reach and gpus <= reach[-1] and gpus != job.gpus:
            return bisect_left(reach, gpus) + 1
        return fewest_nodes(gpus, gpus_per_node)

    found = job.scaling.options_on(tuple([(gpus, nodes_for(gpus)) for gpus in sorted(counts)]))
    rising: list[Option] = []
    for option in found:
        if not rising or option.goodput > _WORTH_MORE_GPUS * rising[-1].goodput:
            rising.append(option)
    return rising
