"""Spending the GPUs that no promise needs now on finishing sooner."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from heapq import heappop, heappush
from typing import Final

from elastic.sched.policies.deadline.claim import Claim
from elastic.sched.policies.deadline.timetable import Timetable

_HORIZON_S: Final = 600.0  # within which a change must repay its restart
_WORTH_A_MOVE: Final = 1.1
_PRIORITY_EXPONENT: Final = 0.3  # how strongly short jobs are favoured


def start_unpromised(claims: Sequence[Claim], table: Timetable) -> None:
    """Each on its fewest GPUs, the shortest first."""
    now_s = table.times_s[0]
    for claim in sorted(claims, key=_gpu_seconds_left):
        if claim.counts[0] <= table.free[0]:
            plan = claim.plan_up_to(table, 0)
            if plan.gpus_at(now_s):
                claim.plan = plan
                table.book(plan.stretches)


def speed_up(claims: Sequence[Claim], table: Timetable) -> None:
    """Each next step goes to the job that gains most for a GPU. None may finish later for it."""
    now_s, steps = table.times_s[0], list[tuple[float, int, int]]()

    def offer(place: int, below: int) -> None:
        gain, at = _best_step(claims[place], now_s, table.free[0], below)
        if gain > 0:
            heappush(steps, (-gain, place, at))

    for place, claim in enumerate(claims):
        offer(place, len(claim.counts))
    while steps and table.free[0] > 0:
        _, place, at = heappop(steps)
        claim = claims[place]
        old, below = claim.plan, at
        if claim.counts[at] <= old.gpus_at(now_s) + table.free[0]:
            table.book(old.stretches, -1)
            plan = claim.plan_up_to(table, at)
            if plan.finish_s <= old.finish_s and plan.gpus_at(now_s) > old.gpus_at(now_s):
                claim.plan, below = plan, len(claim.counts)
            table.book(claim.plan.stretches)
        offer(place, below)


def _best_step(claim: Claim, now_s: float, free: int, below: int) -> tuple[float, int]:
    """The most gain for a GPU, and the option that gives it."""
    gpus, counts = claim.plan.gpus_at(now_s), claim.counts
    first, best, best_at = bisect_right(counts, gpus), 0.0, 0
    now = _speed(claim, first - 1) if gpus else 0.0
    for at in range(first, min(below, bisect_right(counts, min(gpus + free, claim.most_gpus)))):
        if (gain := (_speed(claim, at) - now) / (counts[at] - gpus)) > best:
            best, best_at = gain, at
    return best * math.pow(_gpu_seconds_left(claim) + _HORIZON_S, -_PRIORITY_EXPONENT), best_at


def _speed(claim: Claim, at: int) -> float:
    """In GPUs at their most efficient, less the restart if it is not what the job holds."""
    speed = claim.rates[at] / claim.rates[0] * claim.counts[0]
    if claim.counts[at] == claim.job.gpus:
        return speed
    run_s = min(_HORIZON_S, claim.left / claim.rates[at]) + 1.0
    return speed * run_s / (run_s + claim.job.restart_delay_s) / _WORTH_A_MOVE


def _gpu_seconds_left(claim: Claim) -> float:
    return claim.left / claim.rates[0] * claim.counts[0]
