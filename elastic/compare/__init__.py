"""Policies or clusters side by side on one log, over sizes, seeds and what it leaves unsaid."""

from elastic.common.sweep import Execution
from elastic.compare.baseline import BaselineCheck, GroupCheck
from elastic.compare.comparing import compare
from elastic.compare.comparison import Change, Comparison, GainSplit, Result, Scenario, Smallest
from elastic.compare.what_if import ClusterComparison, compare_clusters

__all__ = [
    "BaselineCheck",
    "Change",
    "ClusterComparison",
    "Comparison",
    "Execution",
    "GainSplit",
    "GroupCheck",
    "Result",
    "Scenario",
    "Smallest",
    "compare",
    "compare_clusters",
]
