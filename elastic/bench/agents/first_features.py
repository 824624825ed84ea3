"""What learners of version 1 see and choose among. Stored weights need it to stay as it is."""

import math
import random
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from elastic.bench.interface import Action, Agent, Observation

# A choice sets the size to this share of demand. One more choice holds it.
_SHARES = (0.1, 0.2, 0.28, 0.38, 0.5, 0.65, 0.85, 1.2)
CHOICES = len(_SHARES) + 1
FEATURES = 12
HIGHEST = 5.0


def vector_of(seen: Observation) -> NDArray[np.float32]:
    """Counts of workers are shares of demand, so that one policy serves clusters of any size."""
    scale, jobs = _scale(seen), seen.jobs
    needed = sum(min(job.demand, job.workers_within(job.deadline_in_s)) for job in jobs)
    slack_s = fmean([job.age_s + job.deadline_in_s for job in jobs] or [0])
    values = (
        *(count / scale for count in (seen.workers, seen.size, seen.demand, needed)),
        max(moment.demand for moment in seen.history) / scale,
        seen.utilisation,
        math.log1p(scale) / 3,
        math.log1p(len(jobs)) / 2,
        math.log1p(slack_s / (seen.terms.provisioning_s + seen.terms.interval_s)) / 2,
        fmean([job.curve[-1][1] > job.deadline_in_s for job in jobs] or [0]),
        fmean([job.resize_s > 0 for job in jobs] or [0]),
        fmean([moment.arrivals for moment in seen.history]),
    )
    return np.clip(np.array(values, np.float32), 0, HIGHEST)


def action_for(choice: int, seen: Observation) -> Action:
    if choice == len(_SHARES):
        return Action.towards(seen.size, seen, "")
    return Action.towards(_SHARES[choice] * _scale(seen), seen, f"{_SHARES[choice]:.0%} of demand")


def _scale(seen: Observation) -> float:
    """Demand, half as it is now and half as it has been."""
    return max(1.0, (seen.demand + fmean([moment.demand for moment in seen.history])) / 2)


class RandomAgent(Agent):
    """Picks evenly among the choices that such a learner has."""

    def begin(self, seed: int) -> None:
        self._random = random.Random(seed)

    def decide(self, seen: Observation) -> Action:
        return action_for(self._random.randrange(CHOICES), seen)._replace(reason="")
