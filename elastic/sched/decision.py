"""What comes of a policy's call: a decision, or an error."""

from typing import NamedTuple

from elastic.common.errors import InputError
from elastic.sched.placement import Placement


class PolicyError(InputError):
    """A policy asked for something impossible, such as GPUs that are not free."""


class Decision(NamedTuple):
    """A change of one job's GPUs or batch, as `replay` gives it to `on_decision`."""

    time: float
    """In seconds, on the trace's clock."""
    job_id: str
    placement: Placement
    """Pairs of a node, numbered through all pools, and its GPUs. Empty if the job was stopped."""
    batch: int | None
    """The global batch. None in a live run, if the job does not report it."""
    local_batch: int | None
    """The samples of one pass on one GPU. None where `batch` is."""
    reason: str
    """The policy's own words for why."""
