"""The interpretability axis: whether an agent's stated reasons are what really moves it.

A reason cites signals, such as demand, by keywords. A probe asks a copy of the agent again, with
the observation as it was, and with each cited signal scaled down and up.
"""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from copy import deepcopy
from functools import lru_cache
from typing import TypeAlias

from elastic.bench.agents.llm import Llm
from elastic.bench.interface import Action, Agent, Observation, validate_action
from elastic.bench.metrics import Measures, mean_or_none

TimeLimit: TypeAlias = Callable[[], AbstractContextManager[None]]
"""Makes the context that surrounds each call of an agent's own code."""
_Perturbation: TypeAlias = Callable[[Observation, float], Observation]

_PROBE_EVERY = 40  # decisions
_FACTORS = (0.1, 10.0)
_MAX_CITED = 3  # a reason that names more signals says nothing of which mattered


def _scale_utilisation(seen: Observation, factor: float) -> Observation:
    level = 1.0 if factor > 1 else factor * seen.utilisation
    history = tuple(moment._replace(utilisation=level) for moment in seen.history)
    return seen._replace(utilisation=level, busy=round(level * seen.workers), history=history)


def _scale_demand(seen: Observation, factor: float) -> Observation:
    def scaled(demand: int) -> int:
        return round(factor * (demand or seen.size))

    jobs = tuple(job._replace(demand=max(1, scaled(job.demand))) for job in seen.jobs)
    history = tuple(moment._replace(demand=scaled(moment.demand)) for moment in seen.history)
    return seen._replace(demand=scaled(seen.demand), jobs=jobs, history=history)


def _scale_deadlines(seen: Observation, factor: float) -> Observation:
    jobs = []
    for job in seen.jobs:
        # A nearer deadline stays just in reach, since a tenth of the time would be hopeless.
        time_s = (
            job.fastest_s * 1.1 if factor < 1 else factor * max(job.deadline_in_s, job.fastest_s)
        )
        jobs.append(job._replace(deadline_in_s=job.resize_s + time_s))
    return seen._replace(jobs=tuple(jobs))


def _scale_work_left(seen: Observation, factor: float) -> Observation:
    jobs = []
    for job in seen.jobs:
        curve = tuple((workers, factor * left_s) for workers, left_s in job.curve)
        jobs.append(job._replace(curve=curve))
    return seen._replace(jobs=tuple(jobs))


def _scale_arrivals(seen: Observation, factor: float) -> Observation:
    history = [one._replace(arrivals=round(factor * (one.arrivals or 1))) for one in seen.history]
    return seen._replace(history=tuple(history))


_SIGNALS: dict[str, _Perturbation] = {
    r"utili[sz]|\bbusy\b|\bidle\b": _scale_utilisation,
    r"demand|backlog|queue|\btasks?\b": _scale_demand,
    r"deadline|slack|\blate\b|\bsla\b": _scale_deadlines,
    r"work left|remaining|time left": _scale_work_left,
    r"arriv": _scale_arrivals,
}
"""The words by which a reason cites each signal, and how to scale that signal."""


@lru_cache(maxsize=1024)
def _cited_signals(reason: str) -> list[_Perturbation]:
    return [scale for words, scale in _SIGNALS.items() if re.search(words, reason, re.I)]


def count_fallbacks(agent: Agent) -> int:
    """How many decisions the agent could not make, so that it held the size."""
    return agent.bad_replies + (agent.budget_skips if isinstance(agent, Llm) else 0)


class Prober:
    """Asks an agent for each decision of a run, and now and then probes copies of it.

    The agent itself is never shown a probe, so probing changes no result.
    """

    def __init__(self, agent: Agent, time_limit: TimeLimit, *, is_probed: bool) -> None:
        self._agent, self._time_limit, self._is_probed = agent, time_limit, is_probed
        self._until_probe = _PROBE_EVERY // 2
        self._with_reason: list[bool] = []
        self._faithful: list[bool] = []
        self._consistent: list[bool] = []
        self._explained: list[bool] = []

    @property
    def decisions(self) -> int:
        """The decisions so far, without the holds of an agent that was not due."""
        return len(self._with_reason)

    def decide(self, seen: Observation) -> Action:
        """Return the agent's validated action, and probe the decision if it is time to."""
        with self._time_limit():
            is_due = self._agent.is_due(seen)
        self._until_probe -= 1
        before = None
        if self._is_probed and is_due and self._until_probe <= 0:
            self._until_probe = _PROBE_EVERY
            with suppress(Exception):  # an agent that holds a lock or a socket goes unprobed
                before = self._copy(self._agent)
        action = self._ask(self._agent, seen)
        if before is not None:
            self._probe(before, seen, action)
        if is_due or action.direction != "hold":
            self._with_reason.append(0 < len(_cited_signals(action.reason)) <= _MAX_CITED)
        return action

    def measures(self) -> Measures:
        """The run's measures on the interpretability axis."""
        return {
            "with_reason": mean_or_none(self._with_reason),
            "faithfulness": mean_or_none(self._faithful),
            "consistency": mean_or_none(self._consistent),
            "explained": mean_or_none(self._explained),
            "bad_replies": self._agent.bad_replies,
            "fallbacks": count_fallbacks(self._agent) / self.decisions if self.decisions else None,
        }

    def _probe(self, before: Agent, seen: Observation, action: Action) -> None:
        """Score one action, given a copy of the agent from just before it decided."""
        if count_fallbacks(self._agent) != count_fallbacks(before):
            self._explained.append(False)  # a fallback is always the same, which is no merit
            return
        # One copy is asked twice, or its copied random generator would make any agent consistent.
        repeater = self._copy(before)
        repeats = [self._try_asking(repeater, seen) for _ in range(2)]
        self._consistent.append(all(one and one.target == action.target for one in repeats))
        cited = _cited_signals(action.reason)
        is_explained = bool(cited) and repeats == [action, action]
        for scale in cited:
            other = None
            if len(cited) <= _MAX_CITED:
                other = self._changed_action(before, seen, scale, action.target)
            self._faithful.append(other is not None)
            if other is None or other.reason == action.reason:
                is_explained = False
        self._explained.append(is_explained)

    def _changed_action(
        self, before: Agent, seen: Observation, scale: _Perturbation, target: int
    ) -> Action | None:
        """The action with another target that scaling one signal brings about, if there is one."""
        for factor in _FACTORS:
            other = self._try_asking(self._copy(before), scale(seen, factor))
            if other and other.target != target:
                return other
        return None

    def _try_asking(self, agent: Agent, seen: Observation) -> Action | None:
        """A copy's action, or None if it raises an error or falls back."""
        with suppress(Exception):  # a made-up observation is no fair ground for failing a run
            fallbacks = count_fallbacks(agent)
            action = self._ask(agent, seen)
            if count_fallbacks(agent) == fallbacks:
                return action
        return None

    def _ask(self, agent: Agent, seen: Observation) -> Action:
        with self._time_limit():
            return validate_action(agent.decide(seen), seen)

    def _copy(self, agent: Agent) -> Agent:
        with self._time_limit():
            return deepcopy(agent)
