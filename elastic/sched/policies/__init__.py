"""The built-in policies, one a file, and loading a user's own."""

import sys
from importlib import import_module
from pathlib import Path

from elastic.errors import InputError, suggest
from elastic.sched.policy import Policy

BUILT_IN = {
    "fifo": "fifo:Fifo",
    "backfill": "backfill:Backfill",
    "tiresias": "tiresias:Tiresias",
    "optimus": "optimus:Optimus",
    "dp": "dp:Dp",
    "dp-fixed-batch": "dp:DpFixedBatch",
    "greedy": "greedy:Greedy",
    "greedy-srpt": "greedy_srpt:GreedySrpt",
}


def load_policy(name: str) -> Policy:
    return policy_class(name)()


def policy_class(name: str) -> type[Policy]:
    """A built-in policy by name, or a user's as `module:Class` or `path/to/file.py:Class`."""
    target = f"{__name__}.{BUILT_IN[name]}" if name in BUILT_IN else name
    module, _, attribute = target.rpartition(":")
    if not module:
        raise InputError(
            f"--policy {name} is unknown. {suggest(name, BUILT_IN)} Give your own as module:Class."
        )
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).resolve().parent, Path(module).stem
    if name not in BUILT_IN and str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        found = getattr(import_module(module), attribute, None)
    except ModuleNotFoundError as error:
        raise InputError(f"--policy {name}: {error}. Check the name and the folder.") from None
    if not (isinstance(found, type) and issubclass(found, Policy)) or found.__abstractmethods__:
        raise InputError(
            f"--policy {name}: {module} has no class {attribute} that subclasses "
            "elastic.sched.Policy and defines schedule."
        )
    return found
