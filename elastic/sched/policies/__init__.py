"""The built-in policies, one a file."""

from importlib import import_module

from elastic.errors import InputError, suggest
from elastic.sched.policy import Policy

BUILT_IN = {
    "fifo": "fifo:Fifo",
    "greedy": "greedy:Greedy",
}


def load_policy(name: str) -> Policy:
    if name not in BUILT_IN:
        raise InputError(f"--policy {name} is unknown. {suggest(name, BUILT_IN)}")
    module, _, attribute = BUILT_IN[name].partition(":")
    policy: Policy = getattr(import_module(f"{__name__}.{module}"), attribute)()
    return policy
