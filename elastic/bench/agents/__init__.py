"""The agents by name, and making one for a run."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from elastic.bench.agents import first_planner, ppo
from elastic.bench.agents.first_features import RandomAgent
from elastic.bench.agents.llm.agent import Llm
from elastic.bench.agents.llm.settings import LlmSettings
from elastic.bench.agents.planner import Planner
from elastic.bench.agents.rules import Fixed, Hpa, Spark
from elastic.bench.interface import Agent
from elastic.common.errors import InputError, require_known
from elastic.common.files import StrPath, atomic_writer, open_text
from elastic.common.plugins import import_extra, load_class

Tuning: TypeAlias = dict[str, dict[str, dict[str, float]]]
"""By workload and agent: the parameters."""

RULES = ("fixed", "hpa", "spark")
TUNABLE = (*RULES, "planner")
DEFAULT = (*TUNABLE, "ppo")
BUILT_IN: dict[str, type[Agent]] = {
    "fixed": Fixed,
    "hpa": Hpa,
    "spark": Spark,
    "planner": Planner,
    "random": RandomAgent,
}
_PPO = "ppo:"
_TUNING_VERSION = 2


@dataclass(frozen=True)
class Entrant:
    """All that a worker needs to make the agent."""

    make: Callable[..., Agent]
    kind: type[Agent]
    identity: Any = field(default=None, compare=False)
    """Whatever else decides how it acts."""
    is_apart: bool = False
    """A user's own that was given by name shares no objects, so it can have its own process."""


def entrant(agent: str | type[Agent], llm: LlmSettings | None) -> tuple[str, Entrant]:
    if not isinstance(agent, str):
        return agent.__name__, Entrant(agent, agent)
    if agent == "llm":
        if llm is None:
            raise InputError("The llm agent needs --llm-url and --llm-model, or --llm-replay.")
        if llm.url:
            import_extra("agents", "openai", "The llm agent")
        return agent, Entrant(partial(Llm, llm), Llm, llm)
    if agent == "ppo" or agent.startswith(_PPO):
        file = ppo.BUNDLED if agent == "ppo" else Path(agent.removeprefix(_PPO))
        layers, version = ppo.read_policy(file)
        weights = [part.tolist() for pair in layers for part in pair]
        return agent, Entrant(partial(ppo.Ppo, layers, version), ppo.Ppo, weights)
    if ":" not in agent:
        known = [*BUILT_IN, "llm", "ppo", "ppo:FILE"]
        require_known("--agents", agent, known, "Give your own as module:Class.")
    kind = BUILT_IN.get(agent) or load_class(agent, Agent, "--agents")  # type: ignore[type-abstract]
    return agent, Entrant(kind, kind, is_apart=agent not in BUILT_IN)


class Tuned(NamedTuple):
    parameters: Tuning
    planner: type[Agent]
    """That they are for."""


def read_tuning(path: StrPath | None) -> Tuned:
    """The bundled parameters, with those of a file from `elastic bench tune` in their place."""
    tuning, planner = _read(Path(__file__).with_name("tuned.json"))
    if not path:
        return Tuned(tuning, planner)
    own, planner = _read(Path(path))
    if planner is first_planner.FirstPlanner:
        for workload, agents in tuning.items():
            agents["planner"] = first_planner.TUNED.get(workload, {})
    for workload, agents in own.items():
        tuning[workload] = tuning.get(workload, {}) | agents
    return Tuned(tuning, planner)


def write_tuning(tuning: Tuning, path: StrPath) -> None:
    """Parameters with no `least_reserve` are the first planner's, and make a file of version 1."""
    names = {name for agents in tuning.values() for name in agents.get("planner", ())}
    version = 1 if names and "least_reserve" not in names else _TUNING_VERSION
    with atomic_writer(Path(path)) as stream:
        stream.write(json.dumps({"format_version": version, "parameters": tuning}, indent=2) + "\n")


def _read(file: Path) -> Tuned:
    tuning: Tuning = {}
    try:
        with open_text(file) as stream:
            content: Mapping[str, Any] = json.load(stream)
        if (version := content.get("format_version", 1)) > _TUNING_VERSION:
            raise InputError(f"{file} has format version {version}, from a newer elastic. Upgrade.")
        planner = first_planner.FirstPlanner if version == 1 else Planner
        for workload, agents in content["parameters"].items():
            for name, values in agents.items():
                (BUILT_IN | {"planner": planner})[name](**values)
                tuning.setdefault(workload, {})[name] = {k: float(v) for k, v in values.items()}
    except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{file}: not a file of tuned parameters ({error}). Run `elastic bench tune` again."
        ) from None
    return Tuned(tuning, planner)
