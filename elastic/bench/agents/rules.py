"""The baselines: today's autoscalers with their documented behaviour, and a random agent."""

import math
import random
from collections import deque
from dataclasses import dataclass

from elastic.bench.agents import v1
from elastic.bench.interface import Action, Agent, Observation

_HPA_PERIOD_S = 15  # in each, the HPA may double the replicas, or add four


@dataclass
class Fixed(Agent):
    """Keeps one size: `workers`, or by default the size that the cluster began at."""

    workers: float | None = None

    def decide(self, seen: Observation) -> Action:
        return Action.towards(self.workers or seen.size, seen, "the size is fixed")


@dataclass
class Hpa(Agent):
    """Kubernetes' HorizontalPodAutoscaler, tracking a utilisation, with its default `behavior`."""

    target: float = 0.8
    min_replicas: float = 1
    stabilization_s: float = 300.0
    """It scales down only as far as the highest recommendation in this window."""
    tolerance: float = 0.1

    def __post_init__(self) -> None:
        # Each holds pairs of a time and a count of replicas, oldest first.
        self._recommendations: deque[tuple[float, int]] = deque()
        self._sizes: deque[tuple[float, int]] = deque()

    def decide(self, seen: Observation) -> Action:
        wanted, recent = self._recommend(seen), self._recommendations
        if not recent:
            recent.append((seen.time_s, seen.size))  # as the controller does when it starts
        recent.append((seen.time_s, wanted))
        while recent[0][0] <= seen.time_s - self.stabilization_s and len(recent) > 1:
            recent.popleft()
        self._sizes.append((seen.time_s, seen.size))
        while self._sizes[0][0] <= seen.time_s - _HPA_PERIOD_S:
            self._sizes.popleft()
        if wanted > seen.size:
            _, period_start = self._sizes[0]
            size = max(seen.size, min(wanted, max(2 * period_start, period_start + 4)))
        else:
            size = min(seen.size, max(count for _, count in recent))
        reason = f"utilisation is {seen.utilisation:.0%}, for a target of {self.target:.0%}"
        return Action.towards(max(size, self.min_replicas), seen, reason)

    def _recommend(self, seen: Observation) -> int:
        """The replicas that would bring utilisation to the target, before any damping."""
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

    def __post_init__(self) -> None:
        self._next_request = 1
        self._idle_since_s: list[float] = []
        self._last_workers = 0

    def decide(self, seen: Observation) -> Action:
        needed = max(math.ceil(self.allocation_ratio * seen.demand), math.ceil(self.min_executors))
        self._track_idle_executors(seen)
        if needed > seen.size:
            size = max(self._ramp_up(seen, needed), self.min_executors)
        else:
            self._next_request = 1
            expired = sum(
                seen.time_s - start_s >= self.idle_timeout_s for start_s in self._idle_since_s
            )
            size = max(needed, seen.workers - expired)  # this also cancels needless requests
        return Action.towards(size, seen, f"{seen.demand} tasks are running or pending")

    def _track_idle_executors(self, seen: Observation) -> None:
        """Those idle for longest are the first to be released, and the last to be given work."""
        released = max(0, self._last_workers - seen.workers)
        idle = max(0, seen.workers - seen.busy)
        still_idle = self._idle_since_s[released : released + idle]
        self._idle_since_s = still_idle + [seen.time_s] * (idle - len(still_idle))
        self._last_workers = seen.workers

    def _ramp_up(self, seen: Observation, needed: int) -> int:
        """The size after one interval of backlog, whose requests are for 1, 2, 4, 8... more."""
        size = seen.size
        for _ in range(int(seen.terms.interval_s / self.backlog_timeout_s)):
            size += self._next_request
            if size >= needed:
                self._next_request = 1
                return needed
            self._next_request *= 2
        return size


class RandomAgent(Agent):
    """Picks evenly among nine choices: eight shares of demand, and holding the size."""

    def begin(self, seed: int) -> None:
        self._random = random.Random(seed)

    def decide(self, seen: Observation) -> Action:
        return v1.action_for(self._random.randrange(v1.CHOICES), seen)._replace(reason="")
