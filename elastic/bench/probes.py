"""Interpretability: asking copies of an agent what it would have done."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from copy import deepcopy
from functools import lru_cache
from statistics import fmean

from elastic.bench.agents.llm.agent import Llm
from elastic.bench.axes import Axis
from elastic.bench.interface import Action, Agent, Observation, checked

_FACTORS = (0.1, 10.0)
_MOST_CITED = 3  # a reason that names more says nothing of which mattered


def _utilisation(seen: Observation, factor: float) -> Observation:
    level = float(factor > 1) or factor * seen.utilisation
    history = tuple(moment._replace(utilisation=level) for moment in seen.history)
    return seen._replace(utilisation=level, busy=round(level * seen.workers), history=history)


def _demand(seen: Observation, factor: float) -> Observation:
    def scaled(count: int) -> int:
        return round(factor * (count or seen.size))

    return seen._replace(
        demand=scaled(seen.demand),
        jobs=tuple(job._replace(demand=max(1, scaled(job.demand))) for job in seen.jobs),
        history=tuple(moment._replace(demand=scaled(moment.demand)) for moment in seen.history),
    )


def _deadlines(seen: Observation, factor: float) -> Observation:
    # Just in reach, or far off: a tenth of the time left would only be hopeless.
    def moved(left_s: float, slack_s: float) -> float:
        return left_s * 1.1 if factor < 1 else factor * max(slack_s, left_s)

    jobs = (
        j._replace(deadline_in_s=j.resize_s + moved(j.curve[-1][1], j.deadline_in_s))
        for j in seen.jobs
    )
    return seen._replace(jobs=tuple(jobs))


def _work(seen: Observation, factor: float) -> Observation:
    jobs = (j._replace(curve=tuple((n, factor * s) for n, s in j.curve)) for j in seen.jobs)
    return seen._replace(jobs=tuple(jobs))


def _arrivals(seen: Observation, factor: float) -> Observation:
    history = (m._replace(arrivals=round(factor * (m.arrivals or 1))) for m in seen.history)
    return seen._replace(history=tuple(history))


# The words by which a reason cites a signal, and how the signal is scaled.
SIGNALS: dict[str, Callable[[Observation, float], Observation]] = {
    r"utili[sz]|\bbusy\b|\bidle\b": _utilisation,
    r"demand|backlog|queue|\btasks?\b": _demand,
    r"deadline|slack|\blate\b|\bsla\b": _deadlines,
    r"work left|remaining|time left": _work,
    r"arriv": _arrivals,
}


class Probes:
    """It is not given the holds of an agent that is not due to decide."""

    def __init__(self, timed: Callable[[], AbstractContextManager[None]]) -> None:
        self.decisions = 0
        self._timed, self._with_reason = timed, 0
        self._faithful: list[bool] = []
        self._consistent: list[bool] = []
        self._explained: list[bool] = []

    def note(self, action: Action) -> None:
        self.decisions += 1
        self._with_reason += 0 < len(_cited_by(action.reason)) <= _MOST_CITED

    def decide(self, agent: Agent, seen: Observation) -> Action:
        """The agent's own decision. It is never shown a probe, which goes to a copy."""
        try:
            before = self._copy(agent)
        except Exception:  # it holds a lock or a socket, so it goes unprobed
            return self._ask(agent, seen)
        action = self._ask(agent, seen)
        if fallbacks_of(agent) == fallbacks_of(before):
            self._probe(before, seen, action)
        else:  # a fallback is always the same, which is no merit
            self._explained.append(False)
        return action

    def axis(self, agent: Agent) -> Axis:
        return {
            "with_reason": self._with_reason / self.decisions if self.decisions else None,
            "faithfulness": _share(self._faithful),
            "consistency": _share(self._consistent),
            "explained": _share(self._explained),
            "bad_replies": agent.bad_replies,
            "fallbacks": fallbacks_of(agent) / self.decisions if self.decisions else None,
        }

    def _probe(self, before: Agent, seen: Observation, action: Action) -> None:
        # Twice, or a copy of its random generator would make any agent consistent.
        again = self._copy(before)
        repeats = [self._tried(again, seen) for _ in range(2)]
        self._consistent.append(all(one and one.target == action.target for one in repeats))
        cited, is_explained = _cited_by(action.reason), repeats == [action, action]
        for scale in cited:
            others = (self._tried(self._copy(before), scale(seen, factor)) for factor in _FACTORS)
            changed = (one for one in others if one and one.target != action.target)
            other = next(changed, None) if len(cited) <= _MOST_CITED else None
            self._faithful.append(other is not None)
            is_explained &= other is not None and other.reason != action.reason
        self._explained.append(is_explained and bool(cited))

    def _ask(self, agent: Agent, seen: Observation) -> Action:
        with self._timed():
            return checked(agent.decide(seen), seen)

    def _copy(self, agent: Agent) -> Agent:
        with self._timed():
            return deepcopy(agent)

    def _tried(self, agent: Agent, seen: Observation) -> Action | None:
        with suppress(Exception):  # a made-up observation is no fair ground for failing a run
            before, action = fallbacks_of(agent), self._ask(agent, seen)
            return action if fallbacks_of(agent) == before else None
        return None


def fallbacks_of(agent: Agent) -> int:
    """The decisions that it could not make, and at which it held its size."""
    return agent.bad_replies + (agent.unasked if isinstance(agent, Llm) else 0)


@lru_cache(maxsize=1024)
def _cited_by(reason: str) -> list[Callable[[Observation, float], Observation]]:
    return [scale for words, scale in SIGNALS.items() if re.search(words, reason, re.I)]


def _share(outcomes: Sequence[bool]) -> float | None:
    return fmean(outcomes) if outcomes else None
