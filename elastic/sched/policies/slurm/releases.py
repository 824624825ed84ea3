"""When the GPUs of running jobs are due back, from which backfilling makes its plans."""

from mypy_extensions import mypyc_attr

from elastic.sched.constraints import JobConstraints
from elastic.sched.placement import Placement


@mypyc_attr(serializable=True)
class Slot:
    """A stretch of a plan, which lasts until the next one starts."""

    def __init__(self, start_s: float, free_gpus: int) -> None:
        self.start_s, self.free_gpus = start_s, free_gpus


@mypyc_attr(serializable=True)
class Release:
    """The GPUs that one job or outage holds until `due_s`. Its `rules` say what goes with each."""

    def __init__(
        self, due_s: float, gpus: int, placement: Placement, rules: JobConstraints
    ) -> None:
        self.due_s, self.gpus, self.placement, self.rules = due_s, gpus, placement, rules
        self.tier_bit: int = rules.tier.bit
        self.slot = Slot(due_s, 0)
        """The slot that begins then. Each cycle's plan takes it over, and so need make none."""


def insert_release(releases: list[Release], release: Release) -> None:
    """Put a release into a list that is in order of time."""
    releases.insert(_due_before(releases, release.due_s), release)


def remove_release(releases: list[Release], release: Release) -> None:
    """Take a release out of such a list."""
    at = _due_before(releases, release.due_s)
    while releases[at] is not release:
        at += 1
    del releases[at]


def _due_before(releases: list[Release], time_s: float) -> int:
    low, high = 0, len(releases)
    while low < high:
        if releases[middle := (low + high) >> 1].due_s < time_s:
            low = middle + 1
        else:
            high = middle
    return low
