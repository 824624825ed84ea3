"""Measurement files and profiles, the step times that a profile predicts, and their folder."""

from elastic.profiles.measurements import AllReduce, Failure, Measurements, Point
from elastic.profiles.predictors import Prediction
from elastic.profiles.profile import Profile
from elastic.profiles.readers import read_configurations, read_measurements
from elastic.profiles.store import ProfileStore

__all__ = [
    "AllReduce",
    "Failure",
    "Measurements",
    "Point",
    "Prediction",
    "Profile",
    "ProfileStore",
    "read_configurations",
    "read_measurements",
]
