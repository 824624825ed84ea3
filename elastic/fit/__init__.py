"""Fitting scaling models to measurements."""

from elastic.fit.fitting import fit, fit_files

__all__ = ["fit", "fit_files"]
