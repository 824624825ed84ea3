"""Fitting scaling models, choosing what to measure, and advice."""

from elastic.fit.advice import Advice, advise
from elastic.fit.alternatives import AdviceBetween, SideBySide, advise_between, side_by_side
from elastic.fit.choices import Choice, Estimate
from elastic.fit.files import fit_files
from elastic.fit.fitting import fit
from elastic.fit.planning import Configuration, plan
from elastic.fit.recommendation import Recommendation
from elastic.fit.tips import Tip

__all__ = [
    "Advice",
    "AdviceBetween",
    "Choice",
    "Configuration",
    "Estimate",
    "Recommendation",
    "SideBySide",
    "Tip",
    "advise",
    "advise_between",
    "fit",
    "fit_files",
    "plan",
    "side_by_side",
]
