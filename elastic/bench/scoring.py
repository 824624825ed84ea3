"""One figure for cost and attainment together, by which agents are ranked and tuned."""

import math

SLA_TARGET = 0.95
_SHORTFALL_WEIGHT = 10.0


def meets_sla(attainment: float) -> bool:
    return attainment >= SLA_TARGET - 1e-9  # a mean of shares may be a hair under


def score(cost: float, attainment: float, work_done: float, target: float = SLA_TARGET) -> float:
    """Lower is better. Each point of attainment short of the target weighs as 10% more cost.

    Work that was left undone is charged for, or abandoning the largest jobs would win.
    """
    return math.log(cost / max(work_done, 1e-3) or 1e-300) + _SHORTFALL_WEIGHT * max(
        0.0, target - attainment
    )
