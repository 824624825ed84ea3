"""The benchmark's results, ranked and set against the best rule."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, TypeAlias

from elastic.bench import reference
from elastic.bench.agents import RULES
from elastic.bench.agents.llm.settings import Reply
from elastic.bench.interface import Terms
from elastic.bench.scoring import SLA_TARGET, meets_sla, score
from elastic.bench.statistics import Estimate, estimate, holm, paired_p
from elastic.common.diagnostics import Diagnosed

AXES = ("cost", "sla", "responsiveness", "oscillation", "interpretability")
CHANCE = 0.05
MOSTLY_DONE = 0.99

Runs: TypeAlias = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Versus:
    """Paired by seed. The p-values have Holm's correction, over one workload's agents."""

    rule: str
    cost_change: Estimate
    """Of the mean cost, as a share of the rule's: -0.2 is 20% less."""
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
    gap_closed: float | None = None
    """Its saving on the best rule, as a share of the reference's. None if work was undone."""

    def mean(self, axis: str, measure: str) -> float:
        found = self.axes[axis][measure]
        return found.mean if found else math.nan


@dataclass(frozen=True)
class Verdict:
    workload: str
    first: str
    """In the ranking."""
    meets_sla: bool
    best_rule: str | None
    rival: str | None
    """Whom the lead is over: the best rule, unless that is first or absent, and then the second."""
    p: float | None
    """Of the lead in cost, or else in attainment. None with one seed, or with no rival."""
    close_second: str | None
    """Another agent that the first does not lead significantly."""
    winner: str | None
    """The first, if it leads both significantly."""


@dataclass(frozen=True)
class Leaderboard(Diagnosed):
    classes: list[str]
    agents: list[str]
    seeds: int
    terms: Terms
    reward: str
    entries: list[Entry]
    """By workload, the best first. An agent that failed a run of a workload has none for it."""
    runs: list[dict[str, Any]]
    """`workload`, `agent` and `seed`; then the five axes and `reward`, or else an `error`."""
    timelines: dict[str, dict[str, Any]] = field(repr=False)
    """By workload and agent, of the first seed."""
    replies: list[Reply] = field(repr=False)
    references: list[Entry] = field(default_factory=list)
    """The clairvoyant's, by workload. It is not ranked."""
    verdicts: list[Verdict] = field(default_factory=list)

    @property
    def failures(self) -> list[dict[str, Any]]:
        return [run for run in self.runs if "error" in run]

    def summary(self) -> dict[str, Any]:
        """What `elastic bench --json` prints."""
        content = self._summary("assumptions", "doubts", omit=["timelines", "replies"])
        return {"axes": list(AXES), **content, "failures": self.failures}


class Standings:
    """Of one workload."""

    def __init__(
        self,
        workload: str,
        runs_by_agent: Mapping[str, Runs],
        parameters: Mapping[str, dict[str, float]],
        reference_runs: Runs,
    ) -> None:
        self._runs = {
            name: runs
            for name, runs in runs_by_agent.items()
            if not any("error" in r for r in runs)
        }
        entries = sorted(
            (_entry(workload, n, runs, parameters.get(n, {})) for n, runs in self._runs.items()),
            key=lambda entry: score(
                entry.mean("cost", "total"),
                entry.mean("sla", "attainment"),
                entry.mean("sla", "work_done"),
            ),
        )
        self._rule = rule = next((one for one in entries if one.agent in RULES), None)
        self.references = (
            [_entry(workload, reference.NAME, reference_runs, {})] if reference_runs else []
        )
        if rule:
            others = {name: runs for name, runs in self._runs.items() if name != rule.agent}
            against = _against(rule.agent, self._runs[rule.agent], others)
            entries = [
                replace(one, versus=against.get(one.agent), gap_closed=self._gap_closed(one))
                for one in entries
            ]
        if rule and reference_runs:
            (versus,) = _against(rule.agent, self._runs[rule.agent], {"": reference_runs}).values()
            self.references = [replace(self.references[0], versus=versus)]
        self.entries = entries

    def verdicts(self) -> list[Verdict]:
        """None if no agent finished."""
        if not self.entries:
            return []
        (first, *rest), rule = self.entries, self._rule.agent if self._rule else None
        rival = next((one for one in rest if rule in (None, first.agent, one.agent)), None)
        p = close_second = None
        if rival and len(self._runs[first.agent]) > 1:
            p = self._lead_p(first, rival)
            if rest[0] is not rival and self._lead_p(first, rest[0]) > CHANCE:
                close_second = rest[0].agent
        is_met = meets_sla(first.mean("sla", "attainment"))
        over = rival.agent if rival else None
        winner = first.agent if p is not None and p <= CHANCE and not close_second else None
        return [Verdict(first.workload, first.agent, is_met, rule, over, p, close_second, winner)]

    def _lead_p(self, first: Entry, other: Entry) -> float:
        """In cost for the work done, or in attainment where the other's falls short."""
        both = [self._runs[one.agent] for one in (first, other)]
        costs = [[r["cost"]["total"] / (r["sla"]["work_done"] or 1e-3) for r in of] for of in both]
        slas = [[run["sla"]["attainment"] for run in runs] for runs in both]
        leads = [costs] * (fmean(costs[0]) < fmean(costs[1]))
        leads += [slas] * (fmean(slas[1]) < min(fmean(slas[0]), SLA_TARGET))
        least_p = min((paired_p(*lead) for lead in leads), default=1.0)
        return min(1.0, least_p * (len(self.entries) - 1))  # since any of them might have led

    def _gap_closed(self, entry: Entry) -> float | None:
        if not (self._rule and self.references):
            return None
        if min(one.mean("sla", "work_done") for one in (self._rule, entry)) < MOSTLY_DONE:
            return None
        rule, own, least = (
            one.mean("cost", "total") for one in (self._rule, entry, *self.references)
        )
        return (rule - own) / (rule - least) if least < rule else None


def _entry(workload: str, agent: str, runs: Runs, parameters: dict[str, float]) -> Entry:
    axes = {
        axis: {m: estimate([run[axis][m] for run in runs]) for m in runs[0][axis]} for axis in AXES
    }
    return Entry(workload, agent, axes, estimate([run["reward"] for run in runs]), parameters)


def _against(base: str, base_runs: Runs, others: Mapping[str, Runs]) -> dict[str, Versus]:
    def pairs(axis: str, measure: str) -> list[tuple[list[float], list[float]]]:
        theirs = [run[axis][measure] for run in base_runs]
        return [([run[axis][measure] for run in runs], theirs) for runs in others.values()]

    costs, slas = pairs("cost", "total"), pairs("sla", "attainment")
    cost_ps, sla_ps = (holm([paired_p(*pair) for pair in of]) for of in (costs, slas))
    versus = {}
    for at, name in enumerate(others):
        cost = estimate(_change_by_seed(*costs[at]))
        sla = estimate([ours - theirs for ours, theirs in zip(*slas[at], strict=True)])
        assert cost
        assert sla
        versus[name] = Versus(base, cost, sla, cost_ps[at], sla_ps[at])
    return versus


def _change_by_seed(ours: list[float], theirs: list[float]) -> list[float]:
    """Values whose mean is the change of the means, and whose spread is that change's own."""
    if not (mean := fmean(theirs)):
        return [0.0]
    ratio = fmean(ours) / mean
    return [ratio - 1 + (a - ratio * b) / mean for a, b in zip(ours, theirs, strict=True)]
