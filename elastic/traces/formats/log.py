"""What the reader of each format gives."""

from dataclasses import dataclass, field

from elastic.tables import Bools, Floats, Table

NEVER_STARTED = "never started"
STILL_RUNNING = "still running"
INCOMPLETE = "incomplete record"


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
