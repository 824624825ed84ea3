"""One run of one agent, on one workload and seed, as a worker of a sweep makes it.

An agent that raises an error, hangs or crashes fails that run alone. To catch the last two, a
user's agent runs in a subprocess, which exits if a call of the agent's code takes too long.
"""

import math
import multiprocessing
import pickle
import threading
import traceback
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from elastic.bench.agents import AgentSpec
from elastic.bench.agents.clairvoyant import Clairvoyant, best_episode
from elastic.bench.agents.llm import Llm
from elastic.bench.agents.planner import Planner
from elastic.bench.episode import Episode
from elastic.bench.interface import AgentError, Reward, Terms
from elastic.bench.interpretability import Prober, TimeLimit, count_fallbacks
from elastic.bench.metrics import measure, timeline_of
from elastic.bench.workloads import Workload
from elastic.common.sweep import Execution, Sweep, digest_of, isolation
from elastic.common.sweep.payload import pack
from elastic.sched import PolicyChoice

REFERENCE = ""
"""The `agent` of the clairvoyant's runs, which no user's agent can have as its name."""
# A Dask worker's threads share one subprocess. They take turns, so that a hang costs one run.
_SUBPROCESS_LOCK = threading.Lock()


class EpisodeRun(NamedTuple):
    """One task of a sweep: an agent with its parameters, on one seed of a workload.

    Its result is a dict of the five axes and `reward`, or else of an `error`. It also has
    `out_of_budget`, and may have a language model's `replies` and a `timeline`.
    """

    workload: str
    agent: str
    seed: int
    parameters: tuple[tuple[str, float], ...] = ()
    is_probed: bool = True


@dataclass(frozen=True)
class EpisodeInputs:
    """The inputs that all the runs of a sweep share."""

    workloads: Mapping[str, Workload]
    agents: Mapping[str, AgentSpec]
    terms: Terms
    reward: Reward = "utility"
    policy: PolicyChoice | None = None
    timeout_s: float = 0.0
    """The limit on each call of a user's agent. With 0 there is none, and no subprocess."""

    def sweep(self, execution: Execution | None) -> Sweep[EpisodeRun]:
        """A sweep that makes runs from these inputs."""
        policies = [self.policy.kind] if self.policy else []
        # These classes' modules go to workers as code. One made by `type()` claims to be in `abc`.
        classes: list[type] = [
            one.kind for one in self.agents.values() if one.kind.__module__ != "abc"
        ]
        classes += policies
        setting = self.terms, self.reward, self.policy and self.policy.parameters, self.timeout_s

        # A digest covers one workload and agent, so that adding others leaves a journal valid.
        @cache
        def digest(workload_name: str, agent_name: str) -> str | None:
            workload = self.workloads[workload_name]
            agent = self.agents.get(agent_name, AgentSpec(Clairvoyant))
            log = workload.log and [column.tolist() for column in workload.log]
            jobs = workload.specs, workload.profiles, log, workload.log_shuffle_gb
            return digest_of([agent.kind, *policies], jobs, pickle.dumps(agent.args), setting)

        payload = pack(_run_with_timeout, self, classes) if self.isolated_agents() else b""
        return Sweep(
            _run_in_worker,
            (self, payload),
            lambda run: digest(run.workload, run.agent),
            classes,
            execution or Execution(),
            is_lasting=lambda result: "error" not in result,  # an endpoint may be back by then
        )

    def isolated_agents(self) -> list[str]:
        """The names of the agents that run in a subprocess. The built-in ones cannot hang."""
        own = [name for name, agent in self.agents.items() if not agent.is_built_in]
        return own if self.timeout_s else []

    def new_episodes(self, run: EpisodeRun) -> Iterator[Episode]:
        """Any number of fresh episodes of a run's jobs."""
        jobs = self.workloads[run.workload].jobs(run.seed)
        while True:
            policy = self.policy.make() if self.policy else None
            yield Episode(jobs, self.terms, reward=self.reward, policy=policy)


def _run_in_worker(shared: tuple[EpisodeInputs, bytes], run: EpisodeRun) -> Any:
    inputs, payload = shared
    if run.agent == REFERENCE:
        episode = best_episode(inputs.new_episodes(run), Planner(**dict(run.parameters)))
        return measure(episode) | {"interpretability": {}, "reward": None} | _timeline(episode, run)
    if run.agent not in inputs.isolated_agents():
        return _run_agent(inputs, run, nullcontext)
    # A Dask worker is a daemon, which may start no process lest it be orphaned. Ours exits with it.
    multiprocessing.current_process().daemon = False
    try:
        with _SUBPROCESS_LOCK:
            return isolation.run_in_subprocess(payload, run)
    except isolation.TaskTimeoutError:
        limit = f"{inputs.timeout_s:g} s (--agent-timeout)"
        error = f"it, or a probed copy of it, gave no answer in {limit}"
    except isolation.CrashedError:
        error = "its process died"
    return {"error": error, "out_of_budget": False}


def _run_with_timeout(inputs: EpisodeInputs, run: EpisodeRun) -> dict[str, Any]:
    return _run_agent(inputs, run, partial(isolation.exit_on_timeout, inputs.timeout_s))


def _run_agent(inputs: EpisodeInputs, run: EpisodeRun, time_limit: TimeLimit) -> dict[str, Any]:
    episode, spec, agent = next(inputs.new_episodes(run)), inputs.agents[run.agent], None
    try:
        with _as_agent_error(episode), time_limit():
            agent = spec.kind(*spec.args, **dict(run.parameters))
            agent.begin(zlib.crc32(f"{run.workload} {run.seed}".encode()))
        prober, reward = Prober(agent, time_limit, is_probed=run.is_probed), 0.0
        # The first step is always taken, so that jobs that are declined at once count as missed.
        while not episode.is_over or not episode.record.actions:
            with _as_agent_error(episode):
                action = prober.decide(episode.observation)
                if not all(
                    0 <= n < math.inf for n in (agent.spent, agent.tokens, agent.bad_replies)
                ):
                    raise AgentError(
                        "its spent, tokens or bad_replies is not a number of 0 or more"
                    )
            reward += episode.step(action)
        fallbacks = count_fallbacks(agent)
        if 2 * fallbacks > prober.decisions:
            why = f". {agent.last_fallback}" if isinstance(agent, Llm) else ""
            raise AgentError(
                f"{fallbacks:,} of its {prober.decisions:,} decisions were fallbacks{why}"
            )
        result = measure(episode, agent.spent, agent.tokens) | _timeline(episode, run)
        result |= {"interpretability": prober.measures(), "reward": reward}
    except AgentError as error:
        result = {"error": str(error)}
    if isinstance(agent, Llm):
        return result | {"out_of_budget": agent.budget_skips > 0, "replies": agent.session.replies}
    return result | {"out_of_budget": False}


def _timeline(episode: Episode, run: EpisodeRun) -> dict[str, Any]:
    """A result's `timeline`, which only the first seed has, since no other is ever drawn."""
    return {"timeline": timeline_of(episode)} if run.seed == 0 else {}


@contextmanager
def _as_agent_error(episode: Episode) -> Iterator[None]:
    """Turn whatever an agent's code raises into an `AgentError` that says when and where."""
    try:
        yield
    except AgentError as error:
        raise AgentError(f"at {episode.now_s:,.0f} s, {error}") from None
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise AgentError(
            f"at {episode.now_s:,.0f} s, it raised {type(error).__name__}: {str(error)[:300]} "
            f"(in {frame.name}, line {frame.lineno})"
        ) from None
