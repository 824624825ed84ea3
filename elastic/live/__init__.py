"""Running real jobs under a scheduling policy, on this machine or through Slurm.

Start reading at `runner`, and then `controller`. A job's own processes run `supervisor`,
`launcher` and `training`, and talk to the controller only through a `mailbox` of files.

Users' scripts import this package too, so each public name is loaded only when it is used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from elastic.live.mailbox import report
    from elastic.live.outcome import RunOutcome
    from elastic.live.queue import JobQueue, JobRow
    from elastic.live.runner import RunSettings, dry_run, run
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

_NAMES_BY_MODULE = {
    "elastic.live.mailbox": ["report"],
    "elastic.live.queue": ["JobQueue", "JobRow"],
    "elastic.live.outcome": ["RunOutcome"],
    "elastic.live.runner": ["RunSettings", "dry_run", "run"],
    "elastic.live.training.loop": ["Training"],
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
