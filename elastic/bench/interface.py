"""The interface between the benchmark and an agent: observations in, actions out."""

import math
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from numbers import Integral
from typing import Literal, NamedTuple, Self, TypeAlias

from elastic.common.errors import ElasticError, InputError

Direction: TypeAlias = Literal["up", "down", "hold"]
Reward: TypeAlias = Literal["cost", "sla", "utility"]


class AgentError(ElasticError):
    """An agent failed, most often by answering with something that is not a valid action."""


@dataclass(frozen=True)
class Terms:
    """The timing, limits and prices under which an agent rents workers.

    The default prices are assumed, and are those of a small cloud machine.

    Args:
        interval_s: The time between an agent's decisions.
        provisioning_s: The time from ordering a worker to having it. It is billed from the order.
        min_workers: The smallest size that an agent may choose.
        max_workers: The largest size that an agent may choose.
        price_per_worker_hour: The price of one worker for an hour.
        price_per_gb_hour: The price of storing shuffle data, which is kept until its job ends.
        price_per_network_gb: The price of sending shuffle data.

    Raises:
        InputError: A value is out of range.
    """

    interval_s: float = 15.0
    provisioning_s: float = 60.0
    min_workers: int = 1
    max_workers: int = 256
    price_per_worker_hour: float = 0.2
    price_per_gb_hour: float = 0.0002
    price_per_network_gb: float = 0.0001

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not 0 <= value <= 1e9:
                raise InputError(f"The benchmark's {name} must be from 0 to 1e9.")
        if self.interval_s < 1 or not self.min_workers <= self.max_workers <= 10**5:
            raise InputError("--interval must be 1 s or more, and --max-workers from 1 to 100,000.")

    @property
    def lead_s(self) -> float:
        """The longest time from a need arising to a new worker being ready for it."""
        return self.provisioning_s + self.interval_s


class JobView(NamedTuple):
    """A waiting or running job, as an agent sees it.

    Attributes:
        job_id: The job's name, which is unique in the run.
        workers: The workers that it holds.
        demand: The workers that its present stage could keep busy.
        age_s: The time since it was submitted.
        deadline_in_s: The time until its deadline, which is negative once it is late.
        resize_s: The time that it loses whenever its count of workers changes.
        curve: Pairs of a count of workers and the seconds left on that many, by rising count. The
            times are estimates, which err as real ones do.
    """

    job_id: str
    workers: int
    demand: int
    age_s: float
    deadline_in_s: float
    resize_s: float
    curve: tuple[tuple[int, float], ...]

    @property
    def max_workers(self) -> int:
        """The most workers that any of the job's stages can use."""
        return self.curve[-1][0]

    @property
    def fastest_s(self) -> float:
        """The estimated time left on `max_workers`."""
        return self.curve[-1][1]

    @property
    def work_left_s(self) -> float:
        """The estimated time left on one worker."""
        return self.curve[0][1]

    @property
    def allowed_s(self) -> float:
        """The time from the job's submission to its deadline."""
        return self.age_s + self.deadline_in_s

    def workers_within(self, time_s: float) -> float:
        """The fewest workers that would finish the job in `time_s` from now.

        The count may be fractional. It is infinite if no count is fast enough.
        """
        fewer, slower_s = 0, math.inf
        for workers, left_s in self.curve:
            if left_s <= time_s:
                if not left_s:
                    return 0.0
                # Between two counts, speed is close to linear in workers.
                missing_speed = 1 / time_s - 1 / slower_s
                return fewer + (workers - fewer) * missing_speed / (1 / left_s - 1 / slower_s)
            fewer, slower_s = workers, left_s
        return math.inf

    def need_within(self, time_s: float) -> float:
        """As `workers_within`, but `max_workers` if no count is fast enough."""
        return min(self.max_workers, self.workers_within(time_s))


class Moment(NamedTuple):
    """The state of the cluster at one decision, as an observation's history keeps it.

    Attributes:
        time_s: The time of the decision.
        workers: The workers that were ready.
        utilisation: The share of the ready workers that jobs held, since the decision before.
        demand: The workers that all the jobs could have kept busy.
        arrivals: The jobs submitted since the decision before.
    """

    time_s: float
    workers: int
    utilisation: float
    demand: int
    arrivals: int


class Observation(NamedTuple):
    """All that an agent is told at one decision.

    Attributes:
        time_s: The time since the run began.
        workers: The workers that are ready for work.
        size: The workers that are ready or on their way, which is the last action's target.
        busy: The workers that jobs hold.
        utilisation: The share of the ready workers that jobs held, since the last decision.
        demand: The workers that all the jobs could keep busy now: their running and pending tasks.
        jobs: The waiting and running jobs.
        history: The last 40 decisions, oldest first, and then this one.
        terms: The run's timing, limits and prices.
    """

    time_s: float
    workers: int
    size: int
    busy: int
    utilisation: float
    demand: int
    jobs: tuple[JobView, ...]
    history: tuple[Moment, ...]
    terms: Terms

    @property
    def mean_demand(self) -> float:
        """The mean of `demand` over the `history`."""
        return sum(moment.demand for moment in self.history) / len(self.history)


class Action(NamedTuple):
    """An agent's decision on the cluster's size.

    Attributes:
        direction: `up`, `down` or `hold`. It must agree with the target.
        target: The new size, within the limits of the terms.
        reason: Why, in words. The interpretability axis scores it.
    """

    direction: Direction
    target: int
    reason: str = ""

    @classmethod
    def towards(cls, target: float, seen: Observation, reason: str) -> Self:
        """Make a valid action from any wanted size.

        Args:
            target: The size wanted. It is rounded up, and kept within the limits.
            seen: The observation that the action answers.
            reason: Why, in words.
        """
        size = max(seen.terms.min_workers, math.ceil(min(target, seen.terms.max_workers) - 1e-9))
        return cls(direction_of(size, seen.size), size, reason)


class Agent(ABC):
    """The base class of autoscalers. Subclass it, and define `decide`.

    Each run gets a new instance, which is copied with `copy.deepcopy` to probe its reasons.

    Attributes:
        tokens: The language model tokens that the agent has used so far.
        spent: The money that it has spent on deciding, which counts in the run's cost.
        bad_replies: The decisions that it could not make, and at which it held the size.
    """

    tokens: int = 0
    spent: float = 0.0
    bad_replies: int = 0

    def begin(self, seed: int) -> None:  # noqa: B027
        """Prepare for the first decision. `seed` is for any randomness of the agent's own."""

    def is_due(self, seen: Observation) -> bool:
        """Whether the agent will really decide now. If not, its hold is not scored or probed."""
        return True

    @abstractmethod
    def decide(self, seen: Observation) -> Action:
        """Return the action to take, given the observation `seen`."""


def direction_of(target: int, size: int) -> Direction:
    """The direction in which a cluster of `size` workers must change to reach `target`."""
    if target == size:
        return "hold"
    return "up" if target > size else "down"


def validate_action(action: object, seen: Observation) -> Action:
    """Return an agent's answer with a plain `int` target, or raise `AgentError` if it is wrong."""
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
