"""What past tasks used, in the one form that every log's reader produces."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from typing import Self

import numpy as np

from elastic.common.diagnostics import Diagnosed, Diagnostic
from elastic.common.tables import Bools, Floats, Ints

UNITS = {"memory": "MB", "cores": "cores", "disk": "MB", "gpu_memory": "MB"}
RESOURCES = tuple(UNITS)
POOLED = "(all)"
"""The name of the category that holds every task."""


class Ending(IntEnum):
    """How a task ended."""

    FINISHED = auto()
    KILLED = auto()
    """It ran out of memory."""
    KILLED_ON_GPU = auto()
    """It ran out of GPU memory."""
    CUT_SHORT = auto()
    """It failed for another reason, or was cancelled."""
    UNFINISHED = auto()
    """It is pending or running."""


KILLED_FOR = {"memory": Ending.KILLED, "gpu_memory": Ending.KILLED_ON_GPU}
"""The ending of a task that ran out of each resource."""


class Flag(IntEnum):
    """What is wrong with a reading. `diagnostics.py` has a warning that explains each flag."""

    NONE = 0
    # The reading cannot be true, and is dropped.
    NO_CPU_TIME = auto()
    SIGNALLED = auto()
    OVER_ALLOCATION = auto()
    OVER_HARDWARE = auto()
    # The reading is used, but may mislead.
    BETTER_FIELD = auto()
    SHARED_PAGES = auto()
    PARTS_OVER_LIMIT = auto()
    EVEN_SPREAD = auto()
    AT_LIMIT = auto()
    OVER_REQUEST = auto()


def unknown(tasks: int) -> Floats:
    """A column of NaN, for a figure that the log does not have."""
    return np.full(tasks, np.nan)


@dataclass(frozen=True)
class Readings:
    """A log's figures for one resource. Each array has an entry for each task, NaN if unknown."""

    peak: Floats
    requested: Floats
    undercount: Floats
    """By how much the log's rounding, or its sampling, may understate the peak."""
    killed_tries: Floats
    """The number of the task's tries that ran out of this resource."""
    killed_held: Floats
    """What those killed tries held, as request × seconds."""
    killed_at: Floats
    """The largest request of those tries, or 0."""
    flag: Ints

    @staticmethod
    def of(peak: Floats, requested: Floats | float = np.nan) -> "Readings":
        """Exact readings with no flags or killed tries. A request of zero counts as unknown."""
        requests = np.where(requested > 0, requested, unknown(len(peak)))
        undercount, killed_tries, killed_held, killed_at = np.zeros((4, len(peak)))
        flag = np.full(len(peak), Flag.NONE)
        return Readings(peak, requests, undercount, killed_tries, killed_held, killed_at, flag)

    def __getitem__(self, rows: Ints | Bools) -> Self:
        return type(self)(**{name: column[rows] for name, column in vars(self).items()})

    def flagged(self, rows: Bools, flag: Flag) -> Self:
        """A copy in which these rows keep their peaks and carry the flag, if they have a peak."""
        return replace(self, flag=np.where(rows & ~np.isnan(self.peak), flag, self.flag))

    def dropped(self, rows: Bools, flag: Flag) -> Self:
        """A copy in which these rows have no peak, and the flag says why."""
        peak = np.where(rows, np.nan, self.peak)
        return replace(self, peak=peak, flag=np.where(rows, flag, self.flag))


@dataclass(frozen=True)
class Usage(Diagnosed):
    """What the tasks of a log used, with an entry for each task and the oldest first.

    Make one with `read_usage` or `usage_from_columns`, and pass it to `size`. Its fields are not
    public.
    """

    source: str
    category: list[str]
    """Each task's kind, or an empty string if it has none."""
    time_s: Floats
    ending: Ints
    readings: dict[str, Readings]
    task_key: list[str]
    """Equal for the rows of a task that is listed twice. Empty if the log cannot show that."""
    gpus_per_node: Floats
    ranks_per_node: Floats
    """The Slurm tasks that each job was seen to run on one node."""
    is_in_order: bool = True
    """Whether the rows are in order of time, as `--last` and the check for drift need."""
    notes: dict[str, Diagnostic] = field(default_factory=dict)
    """For each resource that is not a measured peak, the assumption that says what it is."""
    opt_in: frozenset[str] = frozenset()
    """Resources whose readings are only a proxy, and that are sized only if the user names them."""
    fixes: dict[str, str] = field(default_factory=dict)
    """For each resource, a sentence on how to get it into the log."""

    def __len__(self) -> int:
        return len(self.time_s)

    def take(self, rows: Ints) -> "Usage":
        """A copy with only these rows, in this order."""
        indices = rows.tolist()
        return replace(
            self,
            category=[self.category[row] for row in indices],
            time_s=self.time_s[rows],
            ending=self.ending[rows],
            readings={resource: readings[rows] for resource, readings in self.readings.items()},
            task_key=[self.task_key[row] for row in indices],
            gpus_per_node=self.gpus_per_node[rows],
            ranks_per_node=self.ranks_per_node[rows],
        )

    def with_diagnostics(self, *more: Diagnostic) -> "Usage":
        """A copy with these diagnostics after its own."""
        return replace(self, diagnostics=[*self.diagnostics, *more])

    def has(self, resource: str) -> bool:
        """Whether any task has a reading of the resource."""
        return resource in self.readings and not np.isnan(self.readings[resource].peak).all()

    def readings_of(self, resource: str) -> Readings:
        """The resource's readings, which are all unknown if the log lacks it."""
        return self.readings.get(resource) or Readings.of(unknown(len(self)))


def concatenate(source: str, logs: Sequence[Usage]) -> Usage:
    """The tasks of several logs, one log after another, under the name `source`."""
    readings = {}
    for resource in RESOURCES:
        if any(resource in log.readings for log in logs):
            columns = [vars(log.readings_of(resource)).values() for log in logs]
            readings[resource] = Readings(*map(np.concatenate, zip(*columns, strict=True)))
    return Usage(
        source,
        category=[name for log in logs for name in log.category],
        time_s=np.concatenate([log.time_s for log in logs]),
        ending=np.concatenate([log.ending for log in logs]),
        readings=readings,
        task_key=[key for log in logs for key in log.task_key],
        gpus_per_node=np.concatenate([log.gpus_per_node for log in logs]),
        ranks_per_node=np.concatenate([log.ranks_per_node for log in logs]),
        is_in_order=all(log.is_in_order for log in logs),
        notes={resource: note for log in logs for resource, note in log.notes.items()},
        opt_in=frozenset(resource for log in logs for resource in log.opt_in),
        fixes={resource: fix for log in logs for resource, fix in log.fixes.items()},
        diagnostics=list(dict.fromkeys(one for log in logs for one in log.diagnostics)),
    )
