"""What the reader of each format gives."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from elastic.common.diagnostics import Diagnostic, Severity
from elastic.common.tables import Bools, Floats, Table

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
    diagnostics: list[Diagnostic] = field(default_factory=list)
    """The format's own, to which each later step of reading adds."""
    trusts_duration: bool = False
    """Whether the duration is known to be run time alone, and so beats end less start."""
    units_s: dict[str, float] = field(default_factory=dict)
    """Of the bare numbers in some columns, where the format fixes that."""
    is_export: bool = False
    """Whether it is a scheduler's own account of all the jobs that were alive in some period."""
    suspended_s: Floats | None = None
    """Where durations leave out suspensions: how long those were, or NaN."""
    card_share: Floats | None = None
    """Of a whole card, that each of a job's GPUs is. NaN for a share of unknown size."""
    gpu_busy_share: Floats | None = None
    epoch_s: float | None = None
    cluster_gpus: int | None = None
    input_bytes: Floats | None = None
    shuffle_bytes: Floats | None = None
    no_gpu_fix: str = "Name the column that counts them with --column gpus=NAME."

    def note(self, code: str, severity: Severity, **figures: object) -> None:
        """Add a diagnostic, which the trace will carry."""
        self.diagnostics.append(Diagnostic(code, severity, **figures))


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
