"""The moment at which a replay's queue was longest, and who held the GPUs then."""

from typing import TypedDict

import numpy as np

from elastic.sim.progress import SAME_TIME_S
from elastic.tables import Floats
from elastic.traces.steps import Steps

_EDGE_ROUNDING_S = 5e-4  # a timeline gives its edges to the millisecond


# These are plain dictionaries, since a comparison keeps its timelines as JSON.
class Holder(TypedDict):
    job_id: str
    gpus: int
    start_s: float
    """When the job first ran. Times are from the first submission."""
    finish_s: float


class Peak(TypedDict):
    time_s: float
    """The first moment with so many waiting."""
    waiting: int
    held_gpus: int
    running: int
    holders: list[Holder]
    """The largest few, with the GPUs that each held at that moment."""


def lasting(steps: Steps) -> tuple[Floats, Floats, Floats]:
    """The starts, ends and levels of the steps, less those between events of one moment."""
    lasts = np.diff(steps.times_s) > SAME_TIME_S
    return steps.times_s[:-1][lasts], steps.times_s[1:][lasts], steps.levels[lasts]


def highest(steps: Steps, edges_s: Floats) -> Floats:
    """The highest level between each edge and the next."""
    starts_s, ends_s, levels = lasting(steps)
    firsts = np.searchsorted(ends_s, edges_s[:-1] + _EDGE_ROUNDING_S, "right")
    lasts = np.searchsorted(starts_s, edges_s[1:] - _EDGE_ROUNDING_S)
    return np.array([levels[a:b].max(initial=0) for a, b in zip(firsts, lasts, strict=True)])
