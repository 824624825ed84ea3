"""Policies side by side, over cluster sizes, seeds and what a log leaves unsaid."""

from elastic.common.sweep import Execution
from elastic.compare.baseline import BaselineCheck
from elastic.compare.clusters import ClusterComparison, compare_clusters
from elastic.compare.comparing import compare
from elastic.compare.comparison import Change, Comparison, Result, Smallest
from elastic.compare.scenarios import Scenario

__all__ = [
    "BaselineCheck",
    "Change",
    "ClusterComparison",
    "Comparison",
    "Execution",
    "Result",
    "Scenario",
    "Smallest",
    "compare",
    "compare_clusters",
]
