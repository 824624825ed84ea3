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

from elastic.bench import reference
from elastic.bench.agents import Entrant
from elastic.bench.agents.llm.agent import Llm
from elastic.bench.agents.planner import Planner
from elastic.bench.axes import axes_of, timeline_of
from elastic.bench.episode import Episode
from elastic.bench.interface import Action, Agent, AgentError, Observation, Reward, Terms, checked
from elastic.bench.probes import Probes, fallbacks_of
from elastic.bench.watchdog import HungError, Watchdog
from elastic.bench.workloads import Workload
from elastic.sched import PolicyChoice
from elastic.sweep import Execution, Sweep, digest_of

_PROBE_EVERY = 40
REFERENCE = ""
"""In place of an agent's name."""
TIMEOUT_S = 60.0
_CLAIRVOYANT = Entrant(reference.Clairvoyant, reference.Clairvoyant)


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
    timeout_s: float = TIMEOUT_S

    def sweep(self, execution: Execution | None) -> Sweep[EpisodeRun]:
        """Each run is known by its own workload and agent, so that others can be added."""
        policies = [self.policy.kind] if self.policy else []
        setting = self.terms, self.reward, self.policy and self.policy.parameters, self.timeout_s

        @cache
        def digest(workload: str, agent: str) -> str | None:
            w, entrant = self.workloads[workload], self.entrants.get(agent, _CLAIRVOYANT)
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
    jobs = inputs.workloads[run.workload].jobs(run.seed)

    def new_episode() -> Episode:
        policy = inputs.policy.make() if inputs.policy else None
        return Episode(jobs, inputs.terms, reward=inputs.reward, policy=policy)

    with redirect_stdout(sys.stderr):  # an agent's prints must not end up in --json
        if run.agent != REFERENCE:
            return _Play(inputs, run, new_episode()).result()
        episode, agent = reference.best_run(new_episode, Planner(**dict(run.parameters)))
        return {
            "axes": axes_of(episode, agent) | {"interpretability": {}},
            "reward": None,
            "out_of_budget": False,
            "timeline": timeline_of(episode) if run.is_shown else None,
            "replies": [],
        }


class _Play:
    def __init__(self, inputs: EpisodeInputs, run: EpisodeRun, episode: Episode) -> None:
        self._run, self._episode, self._entrant = run, episode, inputs.entrants[run.agent]
        self._timeout_s, self._watchdog = inputs.timeout_s, Watchdog(inputs.timeout_s)
        self._agent: Agent | None = None

    def result(self) -> dict[str, Any]:
        # Our own agents cannot hang, and a language model has its own timeout.
        is_ours = self._entrant.kind.__module__.startswith("elastic.")
        try:
            found = self._played() if is_ours else self._watchdog.run(self._played)
        except HungError:
            hung = (
                f"it gave no answer in {self._timeout_s:g} s. If it is slow, raise --agent-timeout"
            )
            found = {"error": _told(AgentError(hung), self._episode)}
        llm = self._agent if isinstance(self._agent, Llm) else None
        return found | {
            "out_of_budget": bool(llm and llm.unasked),
            "replies": llm.replies if llm else [],
        }

    def _played(self) -> dict[str, Any]:
        run, episode, probes = self._run, self._episode, Probes(self._ask)
        agent, reward, until_probe = None, 0.0, _PROBE_EVERY // 2
        while not episode.is_over or agent is None:
            seen, until_probe = episode.observation, until_probe - 1
            try:
                agent = self._new_agent() if agent is None else agent
                with self._watchdog.timed():
                    is_due = agent.is_due(seen)
                if run.is_probed and until_probe <= 0 and is_due:
                    action, until_probe = probes.decide(agent, seen), _PROBE_EVERY
                else:
                    action = self._ask(agent, seen)
                if not all(
                    0 <= n < math.inf for n in (agent.spent, agent.tokens, agent.bad_replies)
                ):
                    raise AgentError(
                        "its spent, tokens or bad_replies is not a number of 0 or more"
                    )
            except (Exception, SystemExit) as error:
                return {"error": _told(error, episode)}
            if is_due:
                probes.note(action)
            reward += episode.step(action)
        if 2 * (fallbacks := fallbacks_of(agent)) > probes.decisions:
            why = f". {agent.last_trouble}" if isinstance(agent, Llm) else ""
            return {
                "error": f"{fallbacks:,} of its {probes.decisions:,} decisions were fallbacks{why}"
            }
        return {
            "axes": axes_of(episode, agent) | {"interpretability": probes.axis(agent)},
            "reward": reward,
            "timeline": timeline_of(episode) if run.is_shown else None,
        }

    def _new_agent(self) -> Agent:
        with self._watchdog.timed():
            self._agent = self._entrant.make(**dict(self._run.parameters))
            self._agent.begin(zlib.crc32(f"{self._run.workload} {self._run.seed}".encode()))
        return self._agent

    def _ask(self, agent: Agent, seen: Observation) -> Action:
        with self._watchdog.timed():
            return checked(agent.decide(seen), seen)


def _told(error: BaseException, episode: Episode) -> str:
    when = f"at {episode.now_s:,.0f} s"
    if isinstance(error, AgentError):
        return f"{when}, {error}"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = f"in {frame.name}, line {frame.lineno}"
    return f"{when}, it raised {type(error).__name__}: {str(error)[:300]} ({where})"
