"""The benchmark's results: agents ranked on each workload, and compared with the best rule.

Jobs that share a cluster are not independent, so every interval and test is over seeds.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np

from elastic.bench.agents import RULES, clairvoyant
from elastic.bench.agents.llm import Reply
from elastic.bench.interface import Terms
from elastic.bench.metrics import SLA_TARGET, Runs, by_seed, meets_sla, score
from elastic.common.diagnostics import Diagnosed

AXES = ("cost", "sla", "responsiveness", "oscillation", "interpretability")
SIGNIFICANCE_LEVEL = 0.05
MIN_WORK_DONE = 0.99
"""An agent that did less than this share of the work has a cost that is not comparable."""


@dataclass(frozen=True)
class Estimate:
    """A measure's `mean` over the seeds, and its 95% BCa bootstrap interval, `low` to `high`."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Versus:
    """One agent's difference from the best rule on a workload, paired by seed.

    Attributes:
        rule: The name of the best rule.
        cost_change: The change of the mean cost, as a share of the rule's: -0.2 is 20% less.
        sla_change: The agent's attainment minus the rule's.
        cost_p: Wilcoxon's p-value for the cost, with Holm's correction over the agents.
        sla_p: The same for the attainment.
    """

    rule: str
    cost_change: Estimate
    sla_change: Estimate
    cost_p: float
    sla_p: float


@dataclass(frozen=True)
class Entry:
    """One agent's results on one workload, over all the seeds.

    Attributes:
        workload: The workload's name.
        agent: The agent's name.
        axes: Each measure, by axis and name. One that applied to no run is None.
        reward: A run's total reward. The clairvoyant has none.
        parameters: The tuned parameters that the agent was given.
        versus: The comparison with the best rule. None for that rule, or if no rule is ranked.
        gap_closed: The agent's saving on the best rule, as a share of the clairvoyant's. None if
            the clairvoyant saved nothing, or if the agent or the rule left work undone.
    """

    workload: str
    agent: str
    axes: dict[str, dict[str, Estimate | None]]
    reward: Estimate | None
    parameters: dict[str, float]
    versus: Versus | None = None
    gap_closed: float | None = None

    def mean(self, axis: str, measure: str) -> float:
        """One measure's mean over the seeds, or NaN if it applied to no run."""
        found = self.axes[axis][measure]
        return found.mean if found else math.nan


@dataclass(frozen=True)
class Verdict:
    """Which agent came first on a workload, and how sure its lead is.

    Attributes:
        workload: The workload's name.
        first: The agent at the top of the ranking.
        meets_sla: Whether its mean attainment is 95% or more.
        best_rule: The highest ranked of `fixed`, `hpa` and `spark`, if any is ranked.
        rival: The agent that the lead is measured over. It is the best rule, unless that is first
            or absent, and then the runner-up.
        p: The p-value of that lead, in cost or else in attainment. None with one seed or no rival.
        close_second: The runner-up, if it is not the rival and the lead over it is not significant.
        winner: The first agent, if it leads both the rival and the runner-up significantly.
    """

    workload: str
    first: str
    meets_sla: bool
    best_rule: str | None
    rival: str | None
    p: float | None
    close_second: str | None
    winner: str | None


@dataclass(frozen=True)
class Leaderboard(Diagnosed):
    """All that `bench` found.

    Attributes:
        classes: The workloads' names.
        agents: The agents' names.
        seeds: How many runs each agent had on each workload.
        terms: The timing, limits and prices.
        reward: The kind of reward that the runs report.
        entries: The agents' results, by workload and then best first. An agent that failed any run
            of a workload has no entry for it.
        runs: Each run's `workload`, `agent` and `seed`, with its five axes and `reward`, or else
            with an `error`.
        timelines: The first seed's capacity and demand over time, by workload and agent.
        replies: All that a language model replied, for `write_replies`.
        references: The clairvoyant's results on each workload. It is not ranked.
        verdicts: A verdict for each workload that has an entry.
    """

    classes: list[str]
    agents: list[str]
    seeds: int
    terms: Terms
    reward: str
    entries: list[Entry] = field(default_factory=list)
    runs: list[dict[str, Any]] = field(default_factory=list)
    timelines: dict[tuple[str, str], dict[str, Any]] = field(default_factory=dict, repr=False)
    replies: list[Reply] = field(default_factory=list, repr=False)
    references: list[Entry] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)

    @property
    def failures(self) -> list[dict[str, Any]]:
        """The runs that ended in an `error`."""
        return [run for run in self.runs if "error" in run]

    def summary(self) -> dict[str, Any]:
        """The leaderboard as plain data, as `elastic bench --json` prints it."""
        content = self._summary("assumptions", "doubts", omit=["timelines", "replies"])
        return {"axes": list(AXES), **content, "failures": self.failures}


# Ranking.


def rank_agents(
    board: Leaderboard,
    workload: str,
    runs_by_agent: Mapping[str, Runs],
    parameters: Mapping[str, dict[str, float]],
    reference_runs: Runs,
) -> None:
    """Add one workload's entries, reference and verdict to a leaderboard."""
    finished = [
        name for name, runs in runs_by_agent.items() if all("error" not in run for run in runs)
    ]
    finished.sort(key=lambda name: score(runs_by_agent[name]))
    ranked = {name: runs_by_agent[name] for name in finished}
    entries = {
        name: _entry(workload, name, ranked[name], parameters.get(name, {})) for name in ranked
    }
    rule = next((name for name in ranked if name in RULES), None)
    reference = _entry(workload, clairvoyant.NAME, reference_runs, {}) if reference_runs else None
    if rule:
        others = {name: runs for name, runs in ranked.items() if name != rule}
        versus = _compare_with_rule(rule, ranked[rule], others)
        for name, entry in entries.items():
            gap_closed = _gap_closed(entry, entries[rule], reference) if reference else None
            entries[name] = replace(entry, versus=versus.get(name), gap_closed=gap_closed)
        if reference:  # it is compared alone, so that it does not count in Holm's correction
            versus = _compare_with_rule(rule, ranked[rule], {reference.agent: reference_runs})
            reference = replace(reference, versus=versus[reference.agent])
    board.entries.extend(entries.values())
    if reference:
        board.references.append(reference)
    if ranked:
        board.verdicts.append(_verdict(workload, ranked, rule))


def _entry(workload: str, agent: str, runs: Runs, parameters: dict[str, float]) -> Entry:
    axes = {}
    for axis in AXES:
        axes[axis] = {name: estimate_if_known(by_seed(runs, axis, name)) for name in runs[0][axis]}
    reward = estimate_if_known([run["reward"] for run in runs])
    return Entry(workload, agent, axes, reward, parameters)


def _compare_with_rule(rule: str, rule_runs: Runs, others: Mapping[str, Runs]) -> dict[str, Versus]:
    rule_costs = by_seed(rule_runs, "cost", "total")
    rule_slas = by_seed(rule_runs, "sla", "attainment")
    costs = [by_seed(runs, "cost", "total") for runs in others.values()]
    slas = [by_seed(runs, "sla", "attainment") for runs in others.values()]
    cost_ps = holm([paired_p(own, rule_costs) for own in costs])
    sla_ps = holm([paired_p(own, rule_slas) for own in slas])
    versus = {}
    for index, name in enumerate(others):
        cost_change = estimate(_relative_changes(costs[index], rule_costs))
        sla_change = estimate(np.subtract(slas[index], rule_slas).tolist())
        versus[name] = Versus(rule, cost_change, sla_change, cost_ps[index], sla_ps[index])
    return versus


def _gap_closed(entry: Entry, rule: Entry, reference: Entry) -> float | None:
    if min(entry.mean("sla", "work_done"), rule.mean("sla", "work_done")) < MIN_WORK_DONE:
        return None
    saving = rule.mean("cost", "total") - entry.mean("cost", "total")
    best_saving = rule.mean("cost", "total") - reference.mean("cost", "total")
    return saving / best_saving if best_saving > 0 else None


def _verdict(workload: str, ranked: Mapping[str, Runs], rule: str | None) -> Verdict:
    """The verdict on the agents in `ranked`, which has the best first."""
    first, *rest = ranked
    runner_up = rest[0] if rest else None
    rival = rule if rule in rest else runner_up
    p = close_second = winner = None
    if rival and runner_up and len(ranked[first]) > 1:
        p = _lead_p(ranked[first], ranked[rival], len(rest))
        runner_up_p = _lead_p(ranked[first], ranked[runner_up], len(rest))
        if runner_up != rival and runner_up_p > SIGNIFICANCE_LEVEL:
            close_second = runner_up
        elif p <= SIGNIFICANCE_LEVEL:
            winner = first
    is_met = meets_sla(fmean(by_seed(ranked[first], "sla", "attainment")))
    return Verdict(workload, first, is_met, rule, rival, p, close_second, winner)


def _lead_p(leader: Runs, other: Runs, comparisons: int) -> float:
    """The p-value of a lead in cost for the work done, or in attainment if the other's is short.

    It is multiplied by the count of `comparisons`, since any of the agents might have led.
    """
    p = 1.0
    ours, theirs = _costs_of_all_work(leader), _costs_of_all_work(other)
    if fmean(ours) < fmean(theirs):
        p = paired_p(ours, theirs)
    ours, theirs = by_seed(leader, "sla", "attainment"), by_seed(other, "sla", "attainment")
    if fmean(theirs) < min(fmean(ours), SLA_TARGET):
        p = min(p, paired_p(ours, theirs))
    return min(1.0, p * comparisons)


def _costs_of_all_work(runs: Runs) -> list[float]:
    return [run["cost"]["total"] / (run["sla"]["work_done"] or 1e-3) for run in runs]


# Statistics. SciPy is imported late, since a worker that only makes runs has no use for it.


def estimate(values: Sequence[float]) -> Estimate:
    """The mean of one or more values, with its bootstrap interval."""
    from scipy.stats import bootstrap

    sample = np.array(values, float)
    mean = float(sample.mean())
    if np.ptp(sample) <= 1e-12 * abs(mean):
        return Estimate(mean, mean, mean)
    with warnings.catch_warnings(action="ignore"):
        found = bootstrap([sample], np.mean, n_resamples=2000, method="BCa", random_state=0)
    low, high = found.confidence_interval
    # With two or three values BCa can be undefined, and their range is all that is known.
    if not np.isfinite(low + high):
        low, high = sample.min(), sample.max()
    return Estimate(mean, float(low), float(high))


def estimate_if_known(values: Sequence[float | None]) -> Estimate | None:
    """An estimate from the values that are not None, if there are any."""
    known = [value for value in values if value is not None]
    return estimate(known) if known else None


def paired_p(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """The two-sided p-value of Wilcoxon's signed-rank test on paired values."""
    from scipy.stats import wilcoxon

    differences = np.subtract(ours, theirs).round(12)
    differences = differences[differences != 0]
    return float(wilcoxon(differences).pvalue) if len(differences) > 1 else 1.0


def holm(p_values: Sequence[float]) -> list[float]:
    """P-values with Holm's correction, which bounds the chance of any false finding among them."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(p_values), 0, -1))
    return [min(1.0, p) for p in adjusted.tolist()]


def _relative_changes(ours: list[float], theirs: list[float]) -> list[float]:
    """Values whose mean is mean(ours) / mean(theirs) - 1, with its spread by the delta method."""
    base = fmean(theirs)
    if not base:
        return [0.0]
    ratio = fmean(ours) / base
    return [
        ratio - 1 + (own - ratio * other) / base for own, other in zip(ours, theirs, strict=True)
    ]
