"""What each built-in policy does, for a reader who does not know their names."""

import re
from collections.abc import Iterable

_RIGID = {
    "fifo": "runs jobs as they asked, strictly in order",
    "slurm": "runs jobs as they asked, by priority and within limits, and fills gaps with those "
    "that have short time limits",
    "backfill": "runs jobs as they asked, in order, and fills gaps with short ones",
    "tiresias": "runs jobs as they asked, and pauses long ones for new ones",
    "gavel": "runs jobs as they asked, in fair turns on the types of GPU that suit them",
}
_ELASTIC = {
    "slurm-elastic": "keeps Slurm's order and rules, and lends idle GPUs to elastic jobs until a "
    "waiting job can use them",
    "optimus": "resizes jobs to shorten their remaining times",
    "dp": "resizes jobs, and their batches, for the most total speed-up",
    "dp-fixed-batch": "resizes jobs for the most total speed-up",
    "greedy": "is elastic: it grows, shrinks and pauses jobs, giving each GPU where it helps most",
    "greedy-srpt": "is greedy, told how much work each job has left",
    "deadline": "admits a job only if it can meet its deadline, and resizes jobs to keep that",
    "makespan": "resizes jobs so that the last one ends soonest",
}


def glossary(policies: Iterable[str]) -> str:
    """A sentence on what each of these policies does. A user's own policy gets none."""
    rules, names = _RIGID | _ELASTIC, dict.fromkeys(map(_base_name, policies))
    return " ".join(f"The policy {name} {rules[name]}." for name in names if name in rules)


def is_elastic(policy: str) -> bool:
    """Whether a policy is known to resize jobs, which a user's own never is."""
    return _base_name(policy) in _ELASTIC


def _base_name(policy: str) -> str:
    """A policy's name without its parameters: `greedy` for `greedy:headroom=0`."""
    return re.sub(r":\w+=.*", "", policy)
