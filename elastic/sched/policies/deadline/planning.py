"""The timetable of free GPUs, each job's plan on it, and the sharing of what no promise needs."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import accumulate
from typing import Final, TypeAlias

from mypy_extensions import mypyc_attr

from elastic.profiles.batching import fewest_nodes
from elastic.sched.cluster import Cluster
from elastic.sched.job import Job
from elastic.sched.policies.replanning import faster_options
from elastic.sched.quotas import UNLIMITED
from elastic.sched.throughput.scaling import Option, Scaling

Reservation: TypeAlias = tuple[float, float, int]
"""A start, an end, and the GPUs held between them."""

_LEAST_SPEEDUP: Final = 1.02  # for which a larger option is worth considering
_MOMENT: Final = 1e-6  # of the interval: enough that `next_round_s` does not round it away
_HORIZON_S: Final = 600.0  # within which a move must repay its restart
_MOVE_PENALTY: Final = 1.1  # what a move must gain beyond that
_PRIORITY_EXPONENT: Final = 0.3  # how strongly short jobs are favoured


@mypyc_attr(serializable=True)
class Timetable:
    """The GPUs that are not reserved, from now on.

    `free[i]` are free from `times_s[i]` until the next time. The first time is now, and the last is
    infinite.
    """

    def __init__(self, now_s: float, gpus: int, interval_s: float) -> None:
        self.times_s, self.free = [now_s, math.inf], [gpus]
        self.interval_s = interval_s

    def next_round_s(self, time_s: float) -> float:
        """The first round at or after this time. GPUs change hands only in a round."""
        if not self.interval_s:
            return time_s
        return math.ceil(time_s / self.interval_s - 1e-9) * self.interval_s

    def reserve(self, reservations: Sequence[Reservation]) -> None:
        """Take these GPUs at these times. What is past is ignored."""
        for start_s, end_s, gpus in reservations:
            self._add(start_s, end_s, -gpus)

    def release(self, reservations: Sequence[Reservation]) -> None:
        """Give back what `reserve` took."""
        for start_s, end_s, gpus in reservations:
            self._add(start_s, end_s, gpus)

    def has_room(self, reservations: Sequence[Reservation]) -> bool:
        """Whether these GPUs are all free at these times."""
        for start_s, end_s, gpus in reservations:
            if end_s > self.times_s[0] and self.free_until_s(start_s, gpus, end_s) < end_s:
                return False
        return True

    def free_until_s(self, start_s: float, gpus: int, enough_s: float) -> float:
        """Until when so many GPUs stay free, from `start_s`. The search stops at `enough_s`."""
        slot = max(0, bisect_right(self.times_s, start_s) - 1)
        while self.times_s[slot] < enough_s and self.free[slot] >= gpus:
            slot += 1
        return self.times_s[slot]

    def _add(self, start_s: float, end_s: float, gpus: int) -> None:
        for slot in range(self._split_at(start_s), self._split_at(end_s)):
            self.free[slot] += gpus

    def _split_at(self, time_s: float) -> int:
        """Make a slot begin at this time, unless it is past, and return that slot."""
        slot = bisect_right(self.times_s, time_s) - 1
        if slot < 0 or self.times_s[slot] == time_s:
            return max(slot, 0)
        self.times_s.insert(slot + 1, time_s)
        self.free.insert(slot + 1, self.free[slot])
        return slot + 1


@mypyc_attr(serializable=True)
class AllocationPlan:
    """The GPUs that one job is to hold over time, and when it would finish with them."""

    def __init__(self, reservations: list[Reservation], finish_s: float) -> None:
        self.reservations, self.finish_s = reservations, finish_s

    def gpus_at(self, time_s: float) -> int:
        """The GPUs that the job is to hold at this time."""
        for start_s, end_s, gpus in self.reservations:
            if start_s <= time_s < end_s:
                return gpus
        return 0

    def next_change_s(self, time_s: float) -> float:
        """When the job's GPUs next change after this time. Infinity if they never do."""
        for start_s, end_s, _ in self.reservations:
            if end_s > time_s:
                return start_s if start_s > time_s else end_s
        return math.inf


NO_PLAN: Final = AllocationPlan([], math.inf)


@mypyc_attr(serializable=True)
class JobState:
    """What the policy knows of one job: its work left, its options, its promise and its plan."""

    def __init__(self, job: Job, margin: float) -> None:
        self.job, self.plan, self._margin = job, NO_PLAN, margin
        self.promise_s = math.inf
        """When it has been promised to finish by. Infinity if it has no promise."""
        self.samples_left = 0.0
        self.options: list[Option] = []
        """Rising in both GPUs and speed. `counts` and `rates` have their GPUs and goodputs."""
        self.counts: list[int] = []
        self.rates: list[float] = []
        self.most_gpus = self.most_promised_gpus = UNLIMITED
        """What the cluster's limits let it hold now; and what they always will."""
        # What `options` were worked out from.
        self._scaling: Scaling | None = None
        self._node_room: list[int] = []
        self._scattered = 0, 0

    @property
    def is_pinned(self) -> bool:
        """Whether it is running and cannot be paused."""
        return self.job.gpus > 0 and not self.job.constraints.is_pausable

    @property
    def is_guaranteed(self) -> bool:
        """Whether its GPUs must be reserved, because it has a promise or is pinned."""
        return self.promise_s < math.inf or self.is_pinned

    def refresh(self, cluster: Cluster, node_room: list[int]) -> None:
        """Begin a round. `node_room` has each node's GPUs less those that cannot move, falling."""
        job = self.job
        self.samples_left = cluster.remaining_samples(job)
        if not self.is_guaranteed:
            self.plan = NO_PLAN
        scattered = 0, 0  # its GPUs and nodes, if it is on more nodes than it needs
        if len(job.placement) > fewest_nodes(job.gpus, cluster.gpus_per_node):
            scattered = job.gpus, len(job.placement)
        is_same = job.scaling is self._scaling and scattered == self._scattered
        if not (is_same and node_room == self._node_room):
            self._scaling, self._node_room, self._scattered = job.scaling, node_room, scattered
            self.options = self._find_options(cluster.gpus_per_node)
            self.counts = [option.gpus for option in self.options]
            self.rates = [option.goodput for option in self.options]
        if cluster.has_limits and (most_gpus := cluster.most_for(job)) < UNLIMITED:
            # Under a limit, only what it asked for is kept for it.
            self.most_gpus, self.most_promised_gpus = most_gpus, job.request.gpus

    def minimal_plan(self, table: Timetable) -> AllocationPlan:
        """The plan on the fewest GPUs that keeps the promise with its margin.

        Failing that, it is the fastest that keeps the promise with no margin, or else `NO_PLAN`.
        """
        if self.is_pinned:
            return self.plan_up_to(table, 0)
        left_s, padded = self.promise_s - table.times_s[0], self.samples_left * (1 + self._margin)
        usable_options = max(1, bisect_right(self.counts, self.most_promised_gpus))
        for option in range(usable_options):
            if padded <= self.rates[option] * left_s:
                plan = self._plan(table, option, padded, self.job.restart_delay_s, self.promise_s)
                if plan is not NO_PLAN:
                    return plan
        best = NO_PLAN
        for option in range(usable_options):
            if self.samples_left <= self.rates[option] * left_s:
                due_s = min(self.promise_s, best.finish_s)
                plan = self._plan(table, option, self.samples_left, 0.0, due_s)
                if plan is not NO_PLAN:
                    best = plan
        return best

    def plan_up_to(self, table: Timetable, option: int) -> AllocationPlan:
        """The plan on as many GPUs as are free at each time, up to those of this option's index."""
        return self._plan(table, option, self.samples_left, 0.0, math.inf)

    def _plan(
        self, table: Timetable, largest: int, samples: float, slack_s: float, due_s: float
    ) -> AllocationPlan:
        """Go through the timetable, on the largest option that is free, until the work is done.

        `slack_s` is reserved after the finish, for a move that makes room for another job. The
        result is `NO_PLAN` if that is not over by `due_s`.
        """
        job, counts, delay_s = self.job, self.counts, self.job.restart_delay_s
        reservations: list[Reservation] = []
        gpus, since_s, resume_s = job.gpus, table.times_s[0], job.placed_s + delay_s
        rate = self.rates[max(0, bisect_right(counts, gpus) - 1)] if gpus else 0.0
        for slot, free in enumerate(table.free):
            start_s, end_s = table.times_s[slot], table.times_s[slot + 1]
            if start_s > due_s:
                break
            option = min(largest, bisect_right(counts, free) - 1)
            while option >= 0 and counts[option] > gpus:
                if self._is_worth_growing(table, start_s, option, rate, samples):
                    break
                option -= 1
            wanted = counts[option] if option >= 0 else 0
            if wanted != gpus and not self.is_pinned:
                if gpus and start_s > since_s:
                    reservations.append((since_s, start_s, gpus))
                gpus, since_s, resume_s = wanted, start_s, start_s + delay_s
                rate = self.rates[option] if gpus else 0.0
            from_s = max(start_s, resume_s)
            if not gpus or end_s < from_s:
                continue
            finish_s = from_s + samples / rate
            if finish_s <= end_s:
                until_s = finish_s + slack_s if job.constraints.is_pausable else finish_s
                if until_s > due_s:
                    break
                # Even a job with no work holds its GPUs for a moment, or it would never start.
                earliest_s = math.nextafter(since_s + _MOMENT * table.interval_s, math.inf)
                until_s = table.next_round_s(max(until_s, earliest_s))
                until_s = min(until_s, max(end_s, table.free_until_s(start_s, gpus, until_s)))
                return AllocationPlan([*reservations, (since_s, until_s, gpus)], finish_s)
            samples -= rate * (end_s - from_s)
        return NO_PLAN

    def _is_worth_growing(
        self, table: Timetable, start_s: float, option: int, rate: float, samples: float
    ) -> bool:
        """Whether a larger option stays free until the job ends, or has repaid two restarts."""
        delay_s, new_rate = self.job.restart_delay_s, self.rates[option]
        needed_s = delay_s + samples / new_rate
        if rate * needed_s > samples:
            return False
        if self.job.constraints.is_pausable:
            needed_s = min(needed_s, 2 * delay_s * new_rate / (new_rate - rate))
        end_s = start_s + needed_s
        return table.free_until_s(start_s, self.counts[option], end_s) >= end_s

    def _find_options(self, gpus_per_node: int) -> list[Option]:
        """Options on powers of two replicas, which fill nodes and are what gets measured."""
        request, room_on_first_nodes = self.job.request, list(accumulate(self._node_room))
        replica_gpus = self.job.limits.replica_gpus
        replicas = max(1, request.max_gpus // replica_gpus)
        counts = {replica_gpus * 2**power for power in range(replicas.bit_length())}
        layouts = []
        for gpus in sorted(counts | {request.min_gpus, request.gpus, request.max_gpus}):
            if gpus == self._scattered[0]:
                layouts.append(self._scattered)
            elif room_on_first_nodes and gpus <= room_on_first_nodes[-1] and gpus != self.job.gpus:
                layouts.append((gpus, bisect_left(room_on_first_nodes, gpus) + 1))
            else:
                layouts.append((gpus, fewest_nodes(gpus, gpus_per_node)))
        return faster_options(self.job.scaling.options_on(tuple(layouts)), _LEAST_SPEEDUP)


def start_best_effort(states: Sequence[JobState], table: Timetable) -> None:
    """Plan jobs that have no promise on their fewest GPUs, the shortest first, if they fit now."""
    for state in sorted(states, key=_gpu_seconds_left):
        if state.counts[0] <= table.free[0]:
            plan = state.plan_up_to(table, 0)
            if plan.gpus_at(table.times_s[0]):
                state.plan = plan
                table.reserve(plan.reservations)


def speed_up(states: Sequence[JobState], table: Timetable) -> None:
    """Give the free GPUs to the jobs with the most gain for each. None may finish later for it."""
    now_s = table.times_s[0]
    gains: list[tuple[float, int, int]] = []
    for index, state in enumerate(states):
        _push_gain(gains, index, state, table, len(state.counts))
    while gains and table.free[0] > 0:
        _, index, option = heappop(gains)
        state = states[index]
        old, options_left = state.plan, option  # if this option fails, only smaller ones are left
        if state.counts[option] <= old.gpus_at(now_s) + table.free[0]:
            table.release(old.reservations)
            plan = state.plan_up_to(table, option)
            if plan.finish_s <= old.finish_s and plan.gpus_at(now_s) > old.gpus_at(now_s):
                state.plan, options_left = plan, len(state.counts)
            table.reserve(state.plan.reservations)
        _push_gain(gains, index, state, table, options_left)


def _push_gain(
    gains: list[tuple[float, int, int]], index: int, state: JobState, table: Timetable, options: int
) -> None:
    """Of a job's first so many options, push the one with the most gain for each further GPU."""
    gpus, counts = state.plan.gpus_at(table.times_s[0]), state.counts
    first = bisect_right(counts, gpus)
    stop = min(options, bisect_right(counts, min(gpus + table.free[0], state.most_gpus)))
    speed = _effective_speed(state, first - 1) if gpus else 0.0
    best_gain, best_option = 0.0, 0
    for option in range(first, stop):
        gain = (_effective_speed(state, option) - speed) / (counts[option] - gpus)
        if gain > best_gain:
            best_gain, best_option = gain, option
    if best_gain > 0:
        weight = math.pow(_gpu_seconds_left(state) + _HORIZON_S, -_PRIORITY_EXPONENT)
        heappush(gains, (-best_gain * weight, index, best_option))


def _effective_speed(state: JobState, option: int) -> float:
    """An option's speed in GPUs of the smallest option, less the cost of a move to it."""
    speed = state.rates[option] / state.rates[0] * state.counts[0]
    if state.counts[option] == state.job.gpus:
        return speed
    run_s = min(_HORIZON_S, state.samples_left / state.rates[option]) + 1.0
    return speed * run_s / (run_s + state.job.restart_delay_s) / _MOVE_PENALTY


def _gpu_seconds_left(state: JobState) -> float:
    return state.samples_left / state.rates[0] * state.counts[0]
