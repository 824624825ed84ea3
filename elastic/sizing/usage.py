"""What past tasks used, whichever log told it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from elastic.common.diagnostics import Diagnosed, Diagnostic
from elastic.common.tables import Bools, Floats, Ints

UNITS = {"memory": "MB", "cores": "cores", "disk": "MB", "gpu_memory": "MB"}
RESOURCES = tuple(UNITS)
POOLED = "(all)"


class Ending(IntEnum):
    FINISHED = 0
    KILLED = 1
    """For memory."""
    CUT_SHORT = 2
    """It failed otherwise, or was cancelled."""
    UNFINISHED = 3
    """Pending or running."""
    KILLED_ON_GPU = 4
    """For GPU memory."""


class Doubt(IntEnum):
    """What is amiss with a reading. `diagnostics.py` has a warning for each."""

    NONE = 0
    # The reading is left out.
    NO_CPU_TIME = 1
    SIGNALLED = 2
    OVER_ALLOCATION = 3
    OVER_HARDWARE = 4
    # It is used.
    BETTER_FIELD = 5
    SHARED_PAGES = 6
    PARTS_OVER_LIMIT = 7
    EVEN_SPREAD = 8
    AT_LIMIT = 9
    OVER_REQUEST = 10


KILLS = {"memory": Ending.KILLED, "gpu_memory": Ending.KILLED_ON_GPU}


@dataclass(frozen=True)
class Readings:
    """Of one resource, an entry a task. NaN is what the log does not say."""

    peak: Floats
    requested: Floats
    rounding: Floats
    """By how much the log's rounding, or its sampling, may understate the peak."""
    lost: Floats
    """Request × seconds, over the task's earlier tries that ran out of this resource."""
    lost_tries: Floats
    doubt: Ints

    @classmethod
    def of(cls, peak: Floats, requested: Floats | None = None) -> "Readings":
        if requested is None:
            requested = np.full(len(peak), np.nan)
        rounding, lost, lost_tries = np.zeros((3, len(peak)))
        requested = np.where(requested > 0, requested, np.nan)
        return cls(peak, requested, rounding, lost, lost_tries, np.zeros(len(peak), np.int64))

    def doubting(self, rows: Bools, why: Doubt) -> "Readings":
        return replace(self, doubt=np.where(rows & ~np.isnan(self.peak), why, self.doubt))

    def without(self, rows: Bools, why: Doubt) -> "Readings":
        peak = np.where(rows, np.nan, self.peak)
        return replace(self, peak=peak, doubt=np.where(rows, why, self.doubt))

    def __getitem__(self, rows: Ints | Bools) -> "Readings":
        return Readings(*(getattr(self, part.name)[rows] for part in fields(self)))

    @classmethod
    def joined(cls, parts: Sequence["Readings"]) -> "Readings":
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))


class Shapes(NamedTuple):
    """What each task had on one node. NaN is what the log does not say."""

    gpus: Floats
    ranks: Floats
    """The Slurm tasks that it was seen to run."""


@dataclass(frozen=True)
class Usage(Diagnosed):
    """Tasks, the oldest first. Make one with `read_usage` or `usage_from_columns`."""

    source: str
    category: list[str]
    """Empty for a task that has none."""
    time_s: Floats
    ending: Ints
    readings: dict[str, Readings]
    identity: list[str]
    """What shows a task that is listed twice; empty where nothing does."""
    is_in_order: bool = True
    notes: dict[str, Diagnostic] = field(default_factory=dict)
    """By resource, how its readings were come by, where that is not plain."""
    on_request: frozenset[str] = frozenset()
    """Resources whose readings only stand in for a peak, so are not sized unasked."""
    fixes: dict[str, str] = field(default_factory=dict)
    """By resource, how to get it into the log."""
    shapes: Shapes | None = None

    def __len__(self) -> int:
        return len(self.time_s)

    def take(self, rows: Ints) -> "Usage":
        places = rows.tolist()
        return replace(
            self,
            category=[self.category[at] for at in places],
            time_s=self.time_s[rows],
            ending=self.ending[rows],
            readings={name: readings[rows] for name, readings in self.readings.items()},
            identity=[self.identity[at] for at in places],
            shapes=self.shapes and Shapes(*(part[rows] for part in self.shapes)),
        )

    def with_diagnostics(self, *more: Diagnostic) -> "Usage":
        return replace(self, diagnostics=[*self.diagnostics, *more])

    def known_shapes(self) -> Shapes:
        return self.shapes or Shapes(*np.full((2, len(self)), np.nan))

    def has(self, resource: str) -> bool:
        return resource in self.readings and not np.isnan(self.readings[resource].peak).all()

    def readings_of(self, resource: str) -> Readings:
        return self.readings.get(resource) or Readings.of(np.full(len(self), np.nan))


def joined(source: str, parts: Sequence[Usage]) -> Usage:
    resources = [name for name in RESOURCES if any(name in part.readings for part in parts)]
    return Usage(
        source,
        category=[name for part in parts for name in part.category],
        time_s=np.concatenate([part.time_s for part in parts]),
        ending=np.concatenate([part.ending for part in parts]),
        readings={r: Readings.joined([part.readings_of(r) for part in parts]) for r in resources},
        identity=[key for part in parts for key in part.identity],
        is_in_order=all(part.is_in_order for part in parts),
        notes={name: note for part in parts for name, note in part.notes.items()},
        on_request=frozenset().union(*(part.on_request for part in parts)),
        fixes={name: fix for part in parts for name, fix in part.fixes.items()},
        diagnostics=list(dict.fromkeys(one for part in parts for one in part.diagnostics)),
        shapes=Shapes(*np.concatenate([part.known_shapes() for part in parts], axis=1)),
    )


def mean_load(cpu_time_s: Floats, time_s: Floats) -> Floats:
    """Cores kept busy on average; NaN for a task too short to tell."""
    return cpu_time_s / np.where(time_s > 1e-6, time_s, np.nan)


def if_sampled(peaks: Floats) -> Floats:
    """A tool that samples memory reports zero for a task that ended before it looked."""
    return np.where(peaks > 0, peaks, np.nan)
