"""Times real training. Importing this package does not yet import torch.

One parent process owns the measurement file, and never trains. `run` is a run from start to
finish, and `sweep` chooses its points. `launch` starts the processes, `worker` is what runs in
them, and `timing` is how they time a point. `recording` measures a user's own loop instead.
"""

from elastic.profiler.checks import Check, doctor
from elastic.profiler.recipe import Recipe, UserCodeError
from elastic.profiler.recording import Recorder
from elastic.profiler.run import ProfileRun, profile
from elastic.profiler.settings import Observer, Settings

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
