"""Recommending what tasks should request, from what past tasks of their kind have used.

`logs/` reads a log into a `Usage`. `advice.size` groups its tasks (`samples`), fits a `rule` to
each group, and scores the sizes (`scoring`), which gives an `allocation` for each resource and
category. `settings` writes those for a scheduler. The method's equations are in `first_allocation`.
"""

from elastic.sizing.advice import Sizing, size
from elastic.sizing.allocation import Allocation, Drift, Ladder
from elastic.sizing.first_allocation import FirstAllocation
from elastic.sizing.logs import read_usage, usage_from_columns
from elastic.sizing.scoring import Score, Scores
from elastic.sizing.settings import Settings, settings_for
from elastic.sizing.usage import Usage

__all__ = [
    "Allocation",
    "Drift",
    "FirstAllocation",
    "Ladder",
    "Score",
    "Scores",
    "Settings",
    "Sizing",
    "Usage",
    "read_usage",
    "settings_for",
    "size",
    "usage_from_columns",
]
