"""An observation as a vector, and an action as one of a few choices, for agents that learn."""

import math
from itertools import product
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from elastic.bench.interface import Action, Observation

# A choice orders a multiple of what deadlines need, and a share of recent demand as a reserve.
_SIZES = list(product((0.7, 0.85, 1.0, 1.2, 1.5), (0.0, 0.1, 0.25, 0.45, 0.7)))
HOLD, RELEASE_IDLE = len(_SIZES), len(_SIZES) + 1
CHOICES = len(_SIZES) + 2
FEATURES = 16
HIGHEST = 5.0
_CAUTION = 1.25


def vector_of(seen: Observation) -> NDArray[np.float32]:
    """Counts of workers are shares of one scale, so that a policy serves clusters of any size."""
    jobs, (needed, usual) = seen.jobs, _anchors(seen)
    scale, lead_s = max(1.0, needed + usual / 4), seen.terms.provisioning_s + seen.terms.interval_s
    allowed_s = [max(1.0, job.age_s + job.deadline_in_s) for job in jobs] or [1.0]
    counts = (
        *(seen.workers, seen.size, seen.size - seen.busy, needed, seen.demand / 3, usual / 3),
        max(moment.demand for moment in seen.history) / 4,
        sum(job.workers for job in jobs if job.resize_s),
        sum(job.demand for job in jobs if job.deadline_in_s < lead_s),
    )
    values = (
        *(count / scale for count in counts),
        fmean([moment.utilisation for moment in seen.history]),
        math.log1p(scale) / 3,
        math.log1p(len(jobs)) / 2,
        math.log1p(max(allowed_s) / lead_s) / 2,
        math.log1p(min(allowed_s) / lead_s) / 2,
        fmean([job.curve[-1][1] > job.deadline_in_s for job in jobs] or [0]),
        2 * fmean([moment.arrivals for moment in seen.history]),
    )
    return np.clip(np.array(values, np.float32), 0, HIGHEST)


def sizes_of(seen: Observation) -> list[float]:
    """For each choice."""
    needed, usual = _anchors(seen)
    return [*(times * needed + share * usual for times, share in _SIZES), seen.size, seen.busy]


def action_for(choice: int, seen: Observation) -> Action:
    reason = "it gives back the idle workers" * (choice == RELEASE_IDLE)
    if choice < HOLD:
        times, share = _SIZES[choice]
        reason = f"{times:g} times the {_anchors(seen)[0]:.0f} that deadlines need"
        reason += f", and {share:.0%} of recent demand" * bool(share)
    return Action.towards(sizes_of(seen)[choice], seen, reason)


def _anchors(seen: Observation) -> tuple[float, float]:
    """What the jobs that an order could still help need, and the mean of recent demand."""
    needed, delay_s = 0.0, seen.terms.provisioning_s
    for job in seen.jobs:
        widest, fastest_s = job.curve[-1]
        if fastest_s > _CAUTION * job.deadline_in_s:
            needed += 1
        elif job.deadline_in_s > delay_s:
            needed += min(widest, job.workers_within(job.deadline_in_s / _CAUTION - job.resize_s))
    return needed, fmean([moment.demand for moment in seen.history])
