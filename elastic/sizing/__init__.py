"""What a task should ask for, from what such tasks have used."""

from elastic.sizing.advice import Sizing, size
from elastic.sizing.allocation import Allocation, Ladder
from elastic.sizing.drift import Drift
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
