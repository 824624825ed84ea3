"""Interpretability: asking copies of an agent what it would have done."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from statistics import fmean

from elastic.bench.axes import Axis
from elastic.bench.interface import Action, Agent, Observation, checked

_FACTORS = (0.1, 10.0)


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
    def __init__(self) -> None:
        self._faithful: list[bool] = []
        self._consistent: list[bool] = []

    def decide(self, agent: Agent, seen: Observation) -> Action:
        """The agent's own decision. It is never shown a probe, which goes to a copy."""
        try:
            before = deepcopy(agent)
        except Exception:  # it holds a lock or a socket, so it goes unprobed
            return checked(agent.decide(seen), seen)
        action = checked(agent.decide(seen), seen)
        again = deepcopy(before)
        # Twice, or a copy of its random generator would make any agent consistent.
        self._consistent.append(all(_target(again, seen) == action.target for _ in range(2)))
        for words, scale in SIGNALS.items():
            if re.search(words, action.reason, re.I):
                targets = (_target(deepcopy(before), scale(seen, factor)) for factor in _FACTORS)
                self._faithful.append(any(t not in (None, action.target) for t in targets))
        return action

    def axis(self, actions: Sequence[Action], agent: Agent) -> Axis:
        return {
            "with_reason": _share([bool(action.reason.strip()) for action in actions]),
            "faithfulness": _share(self._faithful),
            "consistency": _share(self._consistent),
            "bad_replies": agent.bad_replies,
        }


def _target(agent: Agent, seen: Observation) -> int | None:
    with suppress(Exception):  # a made-up observation is no fair ground for failing a run
        return checked(agent.decide(seen), seen).target
    return None


def _share(outcomes: Sequence[bool]) -> float | None:
    return fmean(outcomes) if outcomes else None
