"""Scheduling real jobs. Each name loads when it is used, since jobs import this too."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from elastic.live.queue import JobQueue, JobRow
    from elastic.live.reporting import report
    from elastic.live.results import RunOutcome
    from elastic.live.running import RunSettings, dry_run, run
    from elastic.live.training.loop import Training

__all__ = [
    "JobQueue",
    "JobRow",
    "RunOutcome",
    "RunSettings",
    "Training",
    "dry_run",
    "report",
    "run",
]

_MODULES = {
    **dict.fromkeys(("JobQueue", "JobRow"), "queue"),
    **dict.fromkeys(("RunSettings", "dry_run", "run"), "running"),
    "RunOutcome": "results",
    "report": "reporting",
    "Training": "training.loop",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
