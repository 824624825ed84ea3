"""A job log in memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from elastic.tables import Bools, Floats, Ints

ANY_CLUSTER_GPUS = 2**62


@dataclass(frozen=True, eq=False)
class Trace:
    """A column for each field, in the file's row order. Times are in seconds.

    What a row does not say is NaN for a time or an amount, 0 for a count, and "" for text.
    """

    source: str
    lines: Sequence[int]
    job_id: list[str]
    user: list[str]
    submit_time: Floats
    duration: Floats
    samples: Floats
    deadline: Floats
    gpus: Ints
    batch: Ints
    min_gpus: Ints
    max_gpus: Ints
    min_batch: Ints
    max_batch: Ints
    profile: list[str]
    model: list[str]
    """The log's own name for what a job trains, which need not be a profile's."""
    warnings: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()
    """What had to be assumed to read the log."""
    left_out: Mapping[str, Bools] = field(default_factory=dict)
    """By reason, the rows whose work is not known. No row has two reasons."""
    logged_wait_s: Floats | None = None
    """Start less submit, or else the log's own column of waits."""
    epoch_s: float | None = None
    """Time zero of `submit_time` in seconds since 1970, if that is known."""
    input_bytes: Floats | None = None
    """Where a log gives this for a job's size, its `gpus` and `duration` are assumed from it."""
    shuffle_bytes: Floats | None = None

    def __len__(self) -> int:
        return len(self.job_id)

    def has_work(self) -> Bools:
        known = np.ones(len(self), bool)
        for rows in self.left_out.values():
            known &= ~rows
        return known

    def dealt(self, draw: Callable[[int], NDArray[Any]]) -> NDArray[Any]:
        """A draw for each row whose work is known, by position. `draws_for` goes by the job."""
        known = self.has_work()
        drawn = draw(int(known.sum()))
        by_row = np.zeros(len(self), drawn.dtype)
        by_row[known] = drawn
        return by_row

    def runs_on(self, gpus: int) -> Bools:
        """The rows that a cluster of this size replays."""
        return self.has_work() & (self.gpus > 0) & (self.gpus <= gpus)

    def timed_rows(self) -> Ints:
        """Those with GPUs and a duration, in order of arrival."""
        rows = np.flatnonzero(self.runs_on(ANY_CLUSTER_GPUS) & (self.duration >= 0))
        return rows[np.argsort(self.submit_time[rows], kind="stable")]

    def skipped_by_reason(self, gpus: int = ANY_CLUSTER_GPUS) -> dict[str, int]:
        """How many rows a cluster of this size does not replay."""
        known = self.has_work()
        reasons = {
            **self.left_out,
            "no GPU": known & (self.gpus == 0),
            "larger than the cluster": known & (self.gpus > gpus),
        }
        return {why: int(rows.sum()) for why, rows in reasons.items() if rows.any()}
