"""The built-in agents, and finding an agent by the name that a user gives."""

from pathlib import Path
from typing import Any, NamedTuple

from elastic.bench.agents import ppo
from elastic.bench.agents.llm import Llm, LlmSettings
from elastic.bench.agents.planner import Planner
from elastic.bench.agents.rules import Fixed, Hpa, RandomAgent, Spark
from elastic.bench.interface import Agent
from elastic.common.errors import InputError, require_known
from elastic.common.plugins import import_extra, load_class

RULES = ("fixed", "hpa", "spark")
"""The autoscalers in use today. Every agent is compared with the best of them."""
TUNABLE = (*RULES, "planner")
DEFAULT_AGENTS = (*TUNABLE, "ppo")
BUILT_IN: dict[str, type[Agent]] = {
    "fixed": Fixed,
    "hpa": Hpa,
    "spark": Spark,
    "planner": Planner,
    "random": RandomAgent,
}
"""The built-in agents that need no file or endpoint."""


class AgentSpec(NamedTuple):
    """How to make an agent: its class, and the arguments that go before any tuned parameters."""

    kind: type[Agent]
    args: tuple[Any, ...] = ()

    @property
    def is_built_in(self) -> bool:
        return self.kind.__module__.startswith("elastic.")


def load_agent(agent: str | type[Agent], llm: LlmSettings | None) -> tuple[str, AgentSpec]:
    """Resolve a class, or a name as `--agents` takes it, to its name on a leaderboard and spec."""
    if not isinstance(agent, str):
        return agent.__name__, AgentSpec(agent)
    if agent == "llm":
        if llm is None:
            raise InputError("The llm agent needs --llm-url and --llm-model, or --llm-replay.")
        if llm.url:
            import_extra("agents", "openai", "The llm agent")
        return agent, AgentSpec(Llm, (llm,))
    if agent == "ppo" or agent.startswith("ppo:"):
        file = ppo.BUNDLED if agent == "ppo" else Path(agent.removeprefix("ppo:"))
        return agent, AgentSpec(ppo.Ppo, ppo.read_policy(file))
    if ":" in agent:
        return agent, AgentSpec(load_class(agent, Agent, "--agents"))  # type: ignore[type-abstract]
    known = [*BUILT_IN, "llm", "ppo", "ppo:FILE"]
    require_known("--agents", agent, known, "Give your own as module:Class.")
    return agent, AgentSpec(BUILT_IN[agent])
