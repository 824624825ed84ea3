"""One agent on one workload and seed, as a worker runs it."""

import math
import sys
import traceback
import zlib
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from elastic.bench.agents import Entrant
from elastic.bench.agents.llm import Llm, Reply
from elastic.bench.axes import axes_of, timeline_of
from elastic.bench.episode import Episode
from elastic.bench.interface import Agent, AgentError, Reward, Terms, checked
from elastic.bench.probes import Probes
from elastic.bench.workloads import Workload
from elastic.sched import PolicyChoice
from elastic.sweep import Execution, Sweep, digest_of

_PROBE_EVERY = 40


class EpisodeRun(NamedTuple):
    workload: str
    agent: str
    seed: int
    parameters: tuple[tuple[str, float], ...] = ()
    is_probed: bool = True
    is_shown: bool = False


@dataclass(frozen=True)
class EpisodeInputs:
    workloads: Mapping[str, Workload]
    entrants: Mapping[str, Entrant]
    terms: Terms
    reward: Reward = "utility"
    policy: PolicyChoice | None = None

    def sweep(self, execution: Execution | None) -> Sweep[EpisodeRun]:
        """Each run is known by its own workload and agent, so that others can be added."""
        policies = [self.policy.kind] if self.policy else []
        setting = self.terms, self.reward, self.policy and self.policy.parameters

        @cache
        def digest(workload: str, agent: str) -> str | None:
            w, entrant = self.workloads[workload], self.entrants[agent]
            jobs = (
                w.specs,
                w.profiles,
                w.log and [part.tolist() for part in w.log],
                w.log_shuffle_gb,
            )
            acts = entrant.identity, getattr(entrant.identity, "replies", None)
            return digest_of([entrant.kind, *policies], jobs, acts, setting)

        classes = [*(one.kind for one in self.entrants.values()), *policies]
        return Sweep(
            make,
            self,
            lambda run: digest(run.workload, run.agent),
            classes,
            execution or Execution(),
        )


def make(inputs: EpisodeInputs, run: EpisodeRun) -> dict[str, Any]:
    with redirect_stdout(sys.stderr):  # an agent's prints must not end up in --json
        return _played(inputs, run)


def _played(inputs: EpisodeInputs, run: EpisodeRun) -> dict[str, Any]:
    jobs, policy = (
        inputs.workloads[run.workload].jobs(run.seed),
        inputs.policy.make() if inputs.policy else None,
    )
    episode = Episode(jobs, inputs.terms, reward=inputs.reward, policy=policy)
    agent, probes, reward, due = None, Probes(), 0.0, _PROBE_EVERY // 2
    while not episode.is_over or agent is None:
        seen, due = episode.observation, due - 1
        try:
            if agent is None:
                agent = inputs.entrants[run.agent].make(**dict(run.parameters))
                agent.begin(zlib.crc32(f"{run.workload} {run.seed}".encode()))
            if run.is_probed and due <= 0 and agent.is_due(seen):
                action, due = probes.decide(agent, seen), _PROBE_EVERY
            else:
                action = checked(agent.decide(seen), seen)
            if not all(0 <= n < math.inf for n in (agent.spent, agent.tokens, agent.bad_replies)):
                raise AgentError("its spent, tokens or bad_replies is not a number of 0 or more")
        except (Exception, SystemExit) as error:
            return {"error": _told(error, episode), "replies": _replies_of(agent)}
        reward += episode.step(action)
    return {
        "axes": axes_of(episode, agent)
        | {"interpretability": probes.axis(episode.record.actions, agent)},
        "reward": reward,
        "out_of_budget": isinstance(agent, Llm) and agent.is_out_of_budget,
        "timeline": timeline_of(episode) if run.is_shown else None,
        "replies": _replies_of(agent),
    }


def _replies_of(agent: Agent | None) -> list[Reply]:
    return agent.replies if isinstance(agent, Llm) else []


def _told(error: BaseException, episode: Episode) -> str:
    when = f"at {episode.now_s:,.0f} s"
    if isinstance(error, AgentError):
        return f"{when}, {error}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = f"in {frame.name}, line {frame.lineno}"
    return f"{when}, it raised {type(error).__name__}: {str(error)[:300]} ({where})"
