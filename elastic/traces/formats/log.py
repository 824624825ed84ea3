"""What the reader of each format gives."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from elastic.tables import Bools, Floats, Table

NEVER_STARTED = "never started"
STILL_RUNNING = "still running"
INCOMPLETE = "incomplete record"
WAITING_STATES = ("pending", "queued", "waiting", "held")
RUNNING_STATES = ("running", "suspended")


@dataclass
class Log:
    table: Table
    """A row a job, under the names of `options.SPELLINGS`."""
    left_out: dict[str, Bools] = field(default_factory=dict)
    """By reason, rows that only the format's own rules show to be unusable."""
    assumptions: list[str] = field(default_factory=list)
    trusts_duration: bool = False
    """Whether the duration is known to be run time alone, and so beats end less start."""
    duration_unit_s: float | None = None
    input_bytes: Floats | None = None
    shuffle_bytes: Floats | None = None
    no_gpu_fix: str = "Name the column that counts them with --column gpus=NAME."


def one_reason_each(
    reasons: Iterable[tuple[str, Bools]], count: int
) -> tuple[dict[str, Bools], Bools]:
    """The rows that each reason is the first to leave out, and the rows that none does."""
    left_out, usable = dict[str, Bools](), np.ones(count, bool)
    for why, rows in reasons:
        if (first_here := rows & usable).any():
            left_out[why] = first_here | left_out.get(why, False)
            usable &= ~rows
    return left_out, usable
