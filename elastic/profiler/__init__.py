"""Times real data-parallel training. Importing this package does not yet import torch."""

from elastic.profiler.observer import Observer
from elastic.profiler.run import ProfileRun, profile
from elastic.profiler.settings import Settings

__all__ = ["Observer", "ProfileRun", "Settings", "profile"]
