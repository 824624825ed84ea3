"""The built-in policies, and loading a user's own."""

from importlib import import_module

from elastic.errors import require_known
from elastic.plugins import users_class
from elastic.sched.policy import Policy

BUILT_IN = {
    "fifo": "fifo:Fifo",
    "backfill": "backfill:Backfill",
    "tiresias": "tiresias:Tiresias",
    "optimus": "optimus:Optimus",
    "dp": "dp:Dp",
    "dp-fixed-batch": "dp:DpFixedBatch",
    "greedy": "greedy:Greedy",
    "greedy-srpt": "greedy:GreedySrpt",
}


def load_policy(name: str) -> Policy:
    return policy_class(name)()


def policy_class(name: str) -> type[Policy]:
    """A built-in policy by name, or a user's as `module:Class` or `path/to/file.py:Class`."""
    if ":" in name:
        return users_class(name, Policy, "--policy")  # type: ignore[type-abstract]
    require_known("--policy", name, BUILT_IN, "Give your own as module:Class.")
    module, _, attribute = BUILT_IN[name].partition(":")
    kind: type[Policy] = getattr(import_module(f"{__name__}.{module}"), attribute)
    return kind
