"""One agent through one episode, with its faults caught."""

import math
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from elastic.bench.agents.llm.agent import Llm
from elastic.bench.axes import axes_of
from elastic.bench.episode import Episode
from elastic.bench.interface import Agent, AgentError, checked
from elastic.bench.probes import Probes, fallbacks_of

Timed: TypeAlias = Callable[[], AbstractContextManager[None]]
"""Surrounds each call of the agent's own code."""

_PROBE_EVERY = 40


def play(
    episode: Episode, new_agent: Callable[[], Agent], seed: int, timed: Timed, *, is_probed: bool
) -> dict[str, Any]:
    agent, probes, reward, until_probe = None, Probes(timed), 0.0, _PROBE_EVERY // 2
    while not episode.is_over or agent is None:
        seen, until_probe = episode.observation, until_probe - 1
        try:
            with timed():
                if agent is None:
                    agent = new_agent()
                    agent.begin(seed)
                is_due = agent.is_due(seen)
                if not (is_probe := is_probed and until_probe <= 0 and is_due):
                    action = checked(agent.decide(seen), seen)
            if is_probe:
                action, until_probe = probes.decide(agent, seen), _PROBE_EVERY
            if not all(0 <= n < math.inf for n in (agent.spent, agent.tokens, agent.bad_replies)):
                raise AgentError("its spent, tokens or bad_replies is not a number of 0 or more")
        except (Exception, SystemExit) as error:
            return {"error": _told(error, episode)} | _of_a_model(agent)
        if is_due or action.direction != "hold":
            probes.note(action)
        reward += episode.step(action)
    if 2 * (fallbacks := fallbacks_of(agent)) > probes.decisions:
        said = f"{fallbacks:,} of its {probes.decisions:,} decisions were fallbacks"
        why = f". {agent.last_trouble}" if isinstance(agent, Llm) else ""
        return {"error": said + why} | _of_a_model(agent)
    axes = axes_of(episode, agent) | {"interpretability": probes.axis(agent)}
    return {"axes": axes, "reward": reward} | _of_a_model(agent)


def _of_a_model(agent: Agent | None) -> dict[str, Any]:
    llm = agent if isinstance(agent, Llm) else None
    return {"out_of_budget": bool(llm and llm.unasked), "replies": llm.replies if llm else []}


def _told(error: BaseException, episode: Episode) -> str:
    when = f"at {episode.now_s:,.0f} s"
    if isinstance(error, AgentError):
        return f"{when}, {error}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = f"in {frame.name}, line {frame.lineno}"
    return f"{when}, it raised {type(error).__name__}: {str(error)[:300]} ({where})"
