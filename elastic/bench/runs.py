"""One agent on one workload and seed, as a worker runs it."""

import sys
import zlib
from collections.abc import Mapping
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from elastic.bench import reference
from elastic.bench.agents import Entrant
from elastic.bench.agents.planner import Planner
from elastic.bench.axes import axes_of, timeline_of
from elastic.bench.episode import Episode
from elastic.bench.interface import Reward, Terms
from elastic.bench.playing import Timed, play
from elastic.bench.watchdog import Watchdog
from elastic.bench.workloads import Workload
from elastic.common.sweep import Execution, Sweep, digest_of
from elastic.common.sweep.isolation import (
    CrashedError,
    TaskTimeoutError,
    exit_on_timeout,
    run_in_subprocess,
)
from elastic.common.sweep.payload import pack
from elastic.sched import PolicyChoice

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
        is_any_apart = any(one.is_apart for one in self.entrants.values())
        return Sweep(
            make,
            (self, pack(_make_apart, self, classes) if is_any_apart else b""),
            lambda run: digest(run.workload, run.agent),
            classes,
            execution or Execution(),
            is_lasting=lambda result: "error" not in result,  # an endpoint may be back by then
        )


def make(shared: tuple[EpisodeInputs, bytes], run: EpisodeRun) -> dict[str, Any]:
    inputs, parcel = shared
    entrant, timeout_s = inputs.entrants.get(run.agent, _CLAIRVOYANT), inputs.timeout_s
    # Our own agents cannot hang, and a language model has its own timeout.
    if entrant.kind.__module__.startswith("elastic.") or not timeout_s:
        return _made(inputs, run, nullcontext)
    try:
        if entrant.is_apart:
            found: dict[str, Any] = run_in_subprocess(parcel, run)
            return found
        watchdog = Watchdog(timeout_s)
        with redirect_stdout(sys.stderr):
            return watchdog.run(partial(_played, inputs, run, watchdog.timed))
    except TaskTimeoutError:
        error = f"it, or a probed copy of it, gave no answer in {timeout_s:g} s (--agent-timeout)"
    except CrashedError:
        error = "its process died"
    return {"error": error, "out_of_budget": False, "replies": []}


def _make_apart(inputs: EpisodeInputs, run: EpisodeRun) -> dict[str, Any]:
    return _made(inputs, run, partial(exit_on_timeout, inputs.timeout_s))


def _made(inputs: EpisodeInputs, run: EpisodeRun, timed: Timed) -> dict[str, Any]:
    with redirect_stdout(sys.stderr):  # an agent's prints must not end up in --json
        return _played(inputs, run, timed)


def _played(inputs: EpisodeInputs, run: EpisodeRun, timed: Timed) -> dict[str, Any]:
    jobs, parameters = inputs.workloads[run.workload].jobs(run.seed), dict(run.parameters)

    def new_episode() -> Episode:
        policy = inputs.policy.make() if inputs.policy else None
        return Episode(jobs, inputs.terms, reward=inputs.reward, policy=policy)

    if run.agent == REFERENCE:
        episode, agent = reference.best_run(new_episode, Planner(**parameters))
        found: dict[str, Any] = {
            "axes": axes_of(episode, agent) | {"interpretability": {}},
            "reward": None,
        }
        found |= {"out_of_budget": False, "replies": []}
    else:
        new_agent = partial(inputs.entrants[run.agent].make, **parameters)
        seed = zlib.crc32(f"{run.workload} {run.seed}".encode())
        found = play(episode := new_episode(), new_agent, seed, timed, is_probed=run.is_probed)
    return found | {"timeline": timeline_of(episode) if run.is_shown and "axes" in found else None}
