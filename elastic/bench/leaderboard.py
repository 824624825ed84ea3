"""The benchmark's results, ranked and set against the best rule."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from elastic.bench.agents import RULES
from elastic.bench.agents.llm import Reply
from elastic.bench.interface import Terms
from elastic.bench.statistics import Estimate, estimate, holm, paired_p

AXES = ("cost", "sla", "responsiveness", "oscillation", "interpretability")
SLA_TARGET = 0.95
_SHORTFALL_WEIGHT = 10.0


@dataclass(frozen=True)
class Versus:
    """Paired by seed. The p-values have Holm's correction, over one workload's agents."""

    rule: str
    cost_change: Estimate
    """As a share of the rule's: -0.2 is 20% less."""
    sla_change: Estimate
    cost_p: float
    sla_p: float


@dataclass(frozen=True)
class Entry:
    workload: str
    agent: str
    axes: dict[str, dict[str, Estimate | None]]
    reward: Estimate | None
    parameters: dict[str, float]
    versus: Versus | None = None

    def mean(self, axis: str, measure: str) -> float:
        found = self.axes[axis][measure]
        return found.mean if found else math.nan


@dataclass(frozen=True)
class Leaderboard:
    classes: list[str]
    agents: list[str]
    seeds: int
    terms: Terms
    reward: str
    entries: list[Entry]
    """By workload, the best first. An agent that failed a run of a workload has none for it."""
    runs: list[dict[str, Any]]
    """`workload`, `agent` and `seed`; then the five axes and `reward`, or else an `error`."""
    assumptions: list[str]
    timelines: dict[str, dict[str, Any]] = field(repr=False)
    """By workload and agent, of the first seed."""
    replies: list[Reply] = field(repr=False)
    doubts: list[str] = field(default_factory=list)
    """Those of the assumptions that could undo the result: that each profile is right."""

    @property
    def failures(self) -> list[dict[str, Any]]:
        return [run for run in self.runs if "error" in run]

    def summary(self) -> dict[str, Any]:
        """What `elastic bench --json` prints."""
        content = asdict(replace(self, timelines={}, replies=[]))
        del content["timelines"], content["replies"]
        return {"axes": list(AXES), **content, "failures": self.failures}


def score(cost: float, attainment: float, target: float = SLA_TARGET) -> float:
    """Lower is better. Each point of attainment short of the target weighs as 10% more cost."""
    return math.log(cost or 1e-300) + _SHORTFALL_WEIGHT * max(0.0, target - attainment)


def ranked(
    workload: str,
    runs_by_agent: Mapping[str, Sequence[Mapping[str, Any]]],
    parameters: Mapping[str, dict[str, float]],
) -> list[Entry]:
    whole = {
        name: runs for name, runs in runs_by_agent.items() if not any("error" in r for r in runs)
    }
    entries = [
        Entry(
            workload,
            name,
            {
                axis: {m: estimate([run[axis][m] for run in runs]) for m in runs[0][axis]}
                for axis in AXES
            },
            estimate([run["reward"] for run in runs]),
            parameters.get(name, {}),
        )
        for name, runs in whole.items()
    ]
    entries.sort(
        key=lambda entry: score(entry.mean("cost", "total"), entry.mean("sla", "attainment"))
    )
    if not (rule := next((entry.agent for entry in entries if entry.agent in RULES), None)):
        return entries

    def column(name: str, axis: str, measure: str) -> list[float]:
        return [run[axis][measure] for run in whole[name]]

    others = [entry.agent for entry in entries if entry.agent != rule]
    costs = {name: column(name, "cost", "total") for name in whole}
    slas = {name: column(name, "sla", "attainment") for name in whole}
    cost_ps, sla_ps = (holm([paired_p(of[n], of[rule]) for n in others]) for of in (costs, slas))
    versus = {}
    for name, cost_p, sla_p in zip(others, cost_ps, sla_ps, strict=True):
        cost = estimate(
            [a / b - 1 if b else 0.0 for a, b in zip(costs[name], costs[rule], strict=True)]
        )
        sla = estimate([a - b for a, b in zip(slas[name], slas[rule], strict=True)])
        if cost and sla:
            versus[name] = Versus(rule, cost, sla, cost_p, sla_p)
    return [replace(entry, versus=versus.get(entry.agent)) for entry in entries]
