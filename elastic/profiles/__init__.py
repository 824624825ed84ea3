"""The measurement and profile formats, and the folder that holds them."""

from elastic.profiles.measurements import AllReduce, Failure, Measurements, Point
from elastic.profiles.profile import Prediction, Profile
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
