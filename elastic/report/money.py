"""Sentences on what a comparison's policies cost. Money is in the currency of the price."""

from elastic.common.diagnostics import ASSUMED_PRICE
from elastic.compare import Comparison, Smallest
from elastic.report.units import figure, percent

_NEGLIGIBLE = 0.005  # a share or a sum of money that rounds to zero


def money(amount: float | None) -> str:
    """A sum of money with no currency sign. A small one has two decimals."""
    return f"{amount:.2f}" if amount is not None and 0.1 <= amount < 99.95 else figure(amount)


def price_of(comparison: Comparison) -> str:
    """The comparison's price as a phrase, such as `an assumed 2 a GPU-hour`."""
    assumed = "an assumed " if ASSUMED_PRICE in comparison.diagnostics else ""
    return f"{assumed}{comparison.price_per_gpu_hour:g} a GPU-hour"


def cost_in_words(comparison: Comparison, policy: str) -> list[str]:
    """What a policy's GPU-hours on today's cluster cost against the baseline's, if it is known."""
    change = comparison.changes[policy].get("cost")
    if not change:
        return []
    costs, extras = [], []  # for each scenario; and for each of its seeds
    for scenario in comparison.scenarios:
        ours = comparison.result(policy, scenario=scenario)
        baseline = comparison.result(comparison.baseline, scenario=scenario)
        costs.append((ours.metrics["cost"] or 0, baseline.metrics["cost"] or 0))
        for our_run, baseline_run in zip(ours.by_seed, baseline.by_seed, strict=True):
            extras.append((our_run["cost"] or 0) - (baseline_run["cost"] or 0))
    cost, baseline_cost = costs[0]
    hours = "as many"
    if abs(change.central) >= _NEGLIGIBLE:
        hours = f"{percent(abs(change.central), 0)} {'more' if change.central > 0 else 'fewer'}"
    text = (
        f"On {comparison.gpus:,} GPUs it holds {hours} GPU-hours. At {price_of(comparison)}, they "
        f"cost {money(cost)} in place of {money(baseline_cost)}."
    )
    if change.high - change.low >= _NEGLIGIBLE:
        low, high = _more_or_less(min(extras)), _more_or_less(max(extras))
        text += f" Over the assumptions tried, that is from {low} to {high}."
    return [text]


def cluster_cost_in_words(
    comparison: Comparison, central: Smallest, cautious: Smallest | None
) -> list[str]:
    """What the smallest cluster that meets the target costs, if its size differs from today's."""
    if central.gpus in (None, comparison.gpus):
        return []
    cost, difference = _cluster_cost(comparison, central)
    text = (
        f"At {price_of(comparison)}, a cluster of {central.gpus:,} costs {cost} until the last job "
        f"ends. That is {difference} than today's."
    )
    if cautious and cautious.gpus:
        _, difference = _cluster_cost(comparison, cautious)
        text += f" Under cautious assumptions, one of {cautious.gpus:,} costs {difference}."
    return [text]


def _cluster_cost(comparison: Comparison, smallest: Smallest) -> tuple[str, str]:
    """The cost of a smallest cluster, and its difference from today's, both in words."""
    ours = comparison.result(smallest.policy, smallest.gpus, smallest.scenario)
    today = comparison.result(comparison.baseline, scenario=smallest.scenario)
    cost = ours.metrics["cluster_cost"] or 0
    return money(cost), _more_or_less(cost - (today.metrics["cluster_cost"] or 0))


def _more_or_less(extra: float) -> str:
    if abs(extra) < _NEGLIGIBLE:
        return "no more"
    return f"{money(abs(extra))} {'more' if extra > 0 else 'less'}"
