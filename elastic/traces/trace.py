"""A job log in memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from elastic.tables import Floats, Ints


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

    def __len__(self) -> int:
        return len(self.job_id)


def job_count(count: int) -> str:
    return f"{count:,} job{'' if count == 1 else 's'}"
