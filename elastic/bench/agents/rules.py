"""The autoscalers in use today, each with its documented behaviour and defaults."""

import math
from collections import deque
from dataclasses import dataclass, field

from elastic.bench.interface import Action, Agent, Observation


@dataclass
class Fixed(Agent):
    workers: float | None = None
    """By default, the size that the cluster began at."""

    def decide(self, seen: Observation) -> Action:
        return Action.towards(self.workers or seen.size, seen, "the size is fixed")


@dataclass
class Hpa(Agent):
    """Kubernetes' HorizontalPodAutoscaler, tracking a utilisation, with its default `behavior`."""

    target: float = 0.8
    min_replicas: float = 1
    stabilization_s: float = 300.0
    tolerance: float = 0.1
    _recommendations: deque[tuple[float, int]] = field(default_factory=deque, init=False)
    _sizes: deque[tuple[float, int]] = field(default_factory=deque, init=False)

    def decide(self, seen: Observation) -> Action:
        wanted, recent = self._recommended(seen), self._recommendations
        if not recent:
            recent.append((seen.time_s, seen.size))  # as the controller does when it starts
        recent.append((seen.time_s, wanted))
        while recent[0][0] <= seen.time_s - self.stabilization_s and len(recent) > 1:
            recent.popleft()
        self._sizes.append((seen.time_s, seen.size))
        while self._sizes[0][0] <= seen.time_s - 15:
            self._sizes.popleft()
        if wanted > seen.size:
            # In each 15 s it may double, or add four.
            size = max(seen.size, min(wanted, max(2 * self._sizes[0][1], self._sizes[0][1] + 4)))
        else:
            size = min(seen.size, max(count for _, count in recent))
        reason = f"utilisation is {seen.utilisation:.0%}, for a target of {self.target:.0%}"
        return Action.towards(max(size, self.min_replicas), seen, reason)

    def _recommended(self, seen: Observation) -> int:
        ratio, replicas = seen.utilisation / self.target, seen.workers
        if ratio > 1 and seen.size > seen.workers:
            # Going up, pods that are not yet ready count as using nothing.
            ratio, replicas = max(1.0, ratio * seen.workers / seen.size), seen.size
        if abs(ratio - 1) <= self.tolerance:
            return seen.size
        return math.ceil(ratio * replicas - 1e-9)


@dataclass
class Spark(Agent):
    """Spark's dynamic allocation, with a shuffle service, and one task to an executor."""

    allocation_ratio: float = 1.0
    min_executors: float = 0
    idle_timeout_s: float = 60.0
    backlog_timeout_s: float = 1.0
    _to_add: int = field(default=1, init=False)
    _idle_since_s: list[float] = field(default_factory=list, init=False)
    _workers: int = field(default=0, init=False)

    def decide(self, seen: Observation) -> Action:
        needed = max(math.ceil(self.allocation_ratio * seen.demand), math.ceil(self.min_executors))
        # The executors that went idle last are the first to be given work.
        idle, size = self._idle_since_s, seen.size
        del idle[: max(0, self._workers - seen.workers)]
        self._workers = seen.workers
        idle += [seen.time_s] * (seen.workers - seen.busy - len(idle))
        del idle[max(0, seen.workers - seen.busy) :]

        if needed > size:
            # Each round of a lasting backlog asks for twice as many as the last: 1, 2, 4, 8.
            for _ in range(int(seen.terms.interval_s / self.backlog_timeout_s)):
                size, self._to_add = min(needed, size + self._to_add), 2 * self._to_add
                if size == needed:
                    self._to_add = 1
                    break
            return Action.towards(
                max(size, self.min_executors), seen, f"{seen.demand} tasks are running or pending"
            )
        self._to_add = 1
        expired = sum(seen.time_s - since_s >= self.idle_timeout_s for since_s in idle)
        size = max(
            needed, seen.workers - expired
        )  # which also cancels requests that are not needed
        return Action.towards(size, seen, f"{seen.demand} tasks are running or pending")
