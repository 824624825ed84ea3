"""What a comparison's policies cost. Money is in the currency of the price."""

from elastic.common.diagnostics import ASSUMED_PRICE
from elastic.compare import Comparison, Smallest
from elastic.report.units import figure, percent

_SAME = 0.005


def money(amount: float | None) -> str:
    return f"{amount:.2f}" if amount is not None and 0.1 <= amount < 99.95 else figure(amount)


def price_of(found: Comparison) -> str:
    assumed = "an assumed " if ASSUMED_PRICE in found.diagnostics else ""
    return f"{assumed}{found.price_per_gpu_hour:g} a GPU-hour"


def cost_in_words(found: Comparison, policy: str) -> list[str]:
    """Of the GPU-hours held on today's cluster."""
    if not (moved := found.changes[policy].get("cost")):
        return []
    pairs = [
        [found.result(name, scenario=scenario) for name in (policy, found.baseline)]
        for scenario in found.scenarios
    ]
    extras = [
        (mine["cost"] or 0) - (theirs["cost"] or 0)
        for ours, today in pairs
        for mine, theirs in zip(ours.by_seed, today.by_seed, strict=True)
    ]
    after, before = (one.metrics["cost"] or 0 for one in pairs[0])
    hours = f"{percent(abs(moved.central), 0)} {'more' if moved.central > 0 else 'fewer'}"
    said = (
        f"On {found.gpus:,} GPUs it holds {hours if abs(moved.central) >= _SAME else 'as many'} "
        f"GPU-hours. At {price_of(found)}, they cost {money(after)} in place of {money(before)}."
    )
    if moved.high - moved.low >= _SAME:
        said += (
            f" Over the assumptions tried, that is from {_difference(min(extras))} to "
            f"{_difference(max(extras))}."
        )
    return [said]


def cluster_cost_in_words(
    found: Comparison, central: Smallest, cautious: Smallest | None
) -> list[str]:
    """Of the smallest cluster that meets the target, against today's."""

    def cost_and_extra(one: Smallest) -> tuple[float, float]:
        ours = found.result(one.policy, one.gpus, one.scenario).metrics["cluster_cost"] or 0
        today = found.result(found.baseline, scenario=one.scenario).metrics["cluster_cost"] or 0
        return ours, ours - today

    if central.gpus in (None, found.gpus):
        return []
    cost, extra = cost_and_extra(central)
    said = (
        f"At {price_of(found)}, a cluster of {central.gpus:,} costs {money(cost)} until the last "
        f"job ends. That is {_difference(extra)} than today's."
    )
    if cautious and cautious.gpus:
        extra = cost_and_extra(cautious)[1]
        said += f" Under cautious assumptions, one of {cautious.gpus:,} costs {_difference(extra)}."
    return [said]


def _difference(extra: float) -> str:
    if abs(extra) < _SAME:
        return "no more"
    return f"{money(abs(extra))} {'more' if extra > 0 else 'less'}"
