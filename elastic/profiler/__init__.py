"""Times real data-parallel training. Importing this package does not yet import torch."""

from elastic.profiler.doctor import doctor
from elastic.profiler.doctor.checks import Check
from elastic.profiler.observer import Observer
from elastic.profiler.recipe import Recipe, UserCodeError
from elastic.profiler.recording.recorder import Recorder
from elastic.profiler.run import ProfileRun, profile
from elastic.profiler.settings import Settings

__all__ = [
    "Check",
    "Observer",
    "ProfileRun",
    "Recipe",
    "Recorder",
    "Settings",
    "UserCodeError",
    "doctor",
    "profile",
]
