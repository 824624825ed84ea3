"""What every agent is told, and what it answers."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Literal, NamedTuple, Self, TypeAlias

from elastic.common.errors import ElasticError, InputError

Direction: TypeAlias = Literal["up", "down", "hold"]
Reward: TypeAlias = Literal["cost", "sla", "utility"]


class AgentError(ElasticError):
    """An agent's answer is not a valid action."""


@dataclass(frozen=True)
class Terms:
    """On which workers are had. The prices are assumed, and are those of a small cloud machine."""

    interval_s: float = 15.0
    provisioning_s: float = 60.0
    """From ordering a worker to having it. It is billed from the order."""
    min_workers: int = 1
    max_workers: int = 256
    price_per_worker_hour: float = 0.2
    price_per_gb_hour: float = 0.0002
    """Of a job's shuffle data, which is stored for as long as the job is in the system."""
    price_per_network_gb: float = 0.0001

    def __post_init__(self) -> None:
        for field in fields(self):
            if not 0 <= getattr(self, field.name) <= 1e9:
                raise InputError(f"The benchmark's {field.name} must be from 0 to 1e9.")
        if self.interval_s < 1 or not self.min_workers <= self.max_workers <= 10**5:
            raise InputError("--interval must be 1 s or more, and --max-workers from 1 to 100,000.")


class JobView(NamedTuple):
    """A job in the system. Its times left are estimates, which err as real ones do."""

    job_id: str
    workers: int
    demand: int
    """The workers that its present stage could keep busy."""
    age_s: float
    deadline_in_s: float
    """Negative once it is late."""
    resize_s: float
    """What a change of its workers costs it."""
    curve: tuple[tuple[int, float], ...]
    """For rising counts of workers: the seconds until it would finish."""

    def workers_within(self, time_s: float) -> float:
        """The fewest that would finish it in this time, as a fraction; infinite if none would."""
        fewer, slower_s = 0, math.inf
        for workers, left_s in self.curve:
            if left_s <= time_s:
                if not left_s:
                    return 0.0
                # Between two counts, speed is close to linear in workers.
                return fewer + (workers - fewer) * (1 / time_s - 1 / slower_s) / (
                    1 / left_s - 1 / slower_s
                )
            fewer, slower_s = workers, left_s
        return math.inf


class Moment(NamedTuple):
    """The cluster at one earlier decision."""

    time_s: float
    workers: int
    utilisation: float
    demand: int
    arrivals: int
    """Since the decision before."""


class Observation(NamedTuple):
    time_s: float
    workers: int
    """Ready for work."""
    size: int
    """The last target: those, and the ones on their way."""
    busy: int
    utilisation: float
    """The share of the ready workers that jobs held, since the last decision."""
    demand: int
    """The workers that all the jobs could keep busy now: their running and pending tasks."""
    jobs: tuple[JobView, ...]
    history: tuple[Moment, ...]
    """The last 40 decisions, oldest first, and this one."""
    terms: Terms


class Action(NamedTuple):
    direction: Direction
    target: int
    reason: str = ""

    @classmethod
    def towards(cls, target: float, seen: Observation, reason: str) -> Self:
        """The action that sets this size, rounded up and kept within the limits."""
        size = max(seen.terms.min_workers, math.ceil(min(target, seen.terms.max_workers) - 1e-9))
        return cls(direction_of(size, seen.size), size, reason)


class Agent(ABC):
    """One instance serves one run. It is copied with `copy.deepcopy` to probe its reasons."""

    tokens: int = 0
    spent: float = 0.0
    """On its own thinking, which counts as cost."""
    bad_replies: int = 0

    def begin(self, seed: int) -> None:  # noqa: B027
        """Before the first decision. The seed is for the agent's own use."""

    def is_due(self, seen: Observation) -> bool:
        """False if it will only hold until a set time. Probes pass such decisions over."""
        return True

    @abstractmethod
    def decide(self, seen: Observation) -> Action: ...


def direction_of(target: int, size: int) -> Direction:
    return "up" if target > size else "down" if target < size else "hold"


def checked(action: object, seen: Observation) -> Action:
    if not isinstance(action, Action):
        raise AgentError(f"it returned {action!r:.80}, which is not an elastic.bench.Action")
    least, most = seen.terms.min_workers, seen.terms.max_workers
    is_count = isinstance(action.target, Integral) and not isinstance(action.target, bool)
    if not (is_count and least <= action.target <= most):
        raise AgentError(f"its target {action.target!r:.40} is not a count from {least} to {most}")
    if action.direction != direction_of(action.target, seen.size):
        raise AgentError(
            f"it said {action.direction!r:.40}, to go from {seen.size} workers to {action.target}. "
            "Action.towards gives the direction"
        )
    if not isinstance(action.reason, str):
        raise AgentError(f"its reason {action.reason!r:.40} is not text")
    return action._replace(target=int(action.target))
