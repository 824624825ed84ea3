"""Fitting profiles to measurements, choosing what to measure next, and advising from profiles."""

from elastic.fit.advice import Advice, Recommendation, advise
from elastic.fit.alternatives import AdviceBetween, SideBySide, advise_between, side_by_side
from elastic.fit.choices import Choice, Estimate
from elastic.fit.fitting import fit, fit_files
from elastic.fit.planning import Configuration, plan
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
