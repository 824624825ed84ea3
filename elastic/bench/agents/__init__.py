"""The agents by name, and making one for a run."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from elastic.bench.agents.features import RandomAgent
from elastic.bench.agents.llm import Llm, LlmSettings
from elastic.bench.agents.planner import Planner
from elastic.bench.agents.rules import Fixed, Hpa, Spark
from elastic.bench.interface import Agent
from elastic.errors import InputError, require_known
from elastic.files import StrPath, open_text
from elastic.plugins import from_extra, users_class

Tuning: TypeAlias = dict[str, dict[str, dict[str, float]]]
"""By workload and agent: the parameters."""

RULES = ("fixed", "hpa", "spark")
DEFAULT = (*RULES, "planner")
BUILT_IN: dict[str, type[Agent]] = {
    "fixed": Fixed,
    "hpa": Hpa,
    "spark": Spark,
    "planner": Planner,
    "random": RandomAgent,
}
_PPO = "ppo:"


@dataclass(frozen=True)
class Entrant:
    """All that a worker needs to make the agent."""

    make: Callable[..., Agent]
    kind: type[Agent]
    identity: Any = field(default=None, compare=False)
    """Whatever else decides how it acts."""


def entrant(agent: str | type[Agent], llm: LlmSettings | None) -> tuple[str, Entrant]:
    if not isinstance(agent, str):
        return agent.__name__, Entrant(agent, agent)
    if agent == "llm":
        if llm is None:
            raise InputError("The llm agent needs --llm-url and --llm-model, or --llm-replay.")
        if llm.url:
            from_extra("agents", "openai", "The llm agent")
        return agent, Entrant(partial(Llm, llm), Llm, llm)
    if agent.startswith(_PPO):
        from elastic.bench.agents.ppo import Ppo, read_policy

        layers = read_policy(Path(agent.removeprefix(_PPO)))
        return agent, Entrant(
            partial(Ppo, layers), Ppo, [part.tolist() for pair in layers for part in pair]
        )
    if ":" not in agent:
        known = [*BUILT_IN, "llm", "ppo:FILE"]
        require_known("--agents", agent, known, "Give your own as module:Class.")
    kind = BUILT_IN.get(agent) or users_class(agent, Agent, "--agents")  # type: ignore[type-abstract]
    return agent, Entrant(kind, kind)


def read_tuning(path: StrPath | None) -> Tuning:
    """The bundled parameters, with those of a file from `elastic bench tune` in their place."""
    tuning: Tuning = {}
    for file in [Path(__file__).with_name("tuned.json"), *([Path(path)] if path else [])]:
        try:
            with open_text(file) as stream:
                found: Mapping[str, Any] = json.load(stream)["parameters"]
            for workload, agents in found.items():
                for name, values in agents.items():
                    BUILT_IN[name](**values)
                    tuning.setdefault(workload, {})[name] = {k: float(v) for k, v in values.items()}
        except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{file}: not a file of tuned parameters ({error}). Run `elastic bench tune` again."
            ) from None
    return tuning
