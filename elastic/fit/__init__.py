"""Fitting scaling models, choosing what to measure, and advice."""

from elastic.fit.advice import Advice, advise
from elastic.fit.choices import Choice, Estimate
from elastic.fit.files import fit_files
from elastic.fit.fitting import fit
from elastic.fit.planning import Configuration, plan
from elastic.fit.recommendation import Recommendation

__all__ = [
    "Advice",
    "Choice",
    "Configuration",
    "Estimate",
    "Recommendation",
    "advise",
    "fit",
    "fit_files",
    "plan",
]
