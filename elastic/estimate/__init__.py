"""Estimating a language model's training from its configuration, with no GPU and no torch."""

from elastic.estimate.architectures import Model, read_model
from elastic.estimate.estimating import estimate
from elastic.estimate.estimator import RunEstimates
from elastic.estimate.listed_runs import TableEstimate, estimate_runs
from elastic.estimate.results import Layout, Misfit, Remedy, TrainingEstimate
from elastic.estimate.saving import to_profile

__all__ = [
    "Layout",
    "Misfit",
    "Model",
    "Remedy",
    "RunEstimates",
    "TableEstimate",
    "TrainingEstimate",
    "estimate",
    "estimate_runs",
    "read_model",
    "to_profile",
]
