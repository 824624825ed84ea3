"""What the reader of each format is given, a `LogFile`, and what it returns, a `Log`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TextIO

import numpy as np

from elastic.common.diagnostics import Diagnostic, Severity
from elastic.common.errors import InputError
from elastic.common.files import is_json, not_utf8, parse_json, peek
from elastic.common.tables import Bools, Floats, Table
from elastic.common.tables.layout import TableLayout, find_layout, read_rows
from elastic.sites.slurm.sacct import JOB_LOG_FIELDS
from elastic.traces.options import SPELLINGS, LogOptions

# The usual reasons for leaving a row out, as users see them.
NEVER_STARTED = "never started"
STILL_RUNNING = "still running"
INCOMPLETE = "incomplete record"

_SNIFFED_CHARACTERS = 32  # in which UTF-16, a workbook or an archive shows a zero byte
WAITING_STATES = ("pending", "queued", "waiting", "held")
RUNNING_STATES = ("running", "suspended")
SACCT_SPELLINGS = {**SPELLINGS, **JOB_LOG_FIELDS}
"""The names of a job log's columns, with Slurm's own wherever it has any."""


class LogFile:
    """An open job log, whose format is not yet known.

    Attributes:
        source: The name by which messages call the file.
        stream: Its text, unpacked and decoded. It is at its start when `read` is called.
        top: The first 64 kB of the text, by which to recognise a format.
        options: What the user said about the log. Where `options.columns` names the fields, a
            format that has no header should not claim the file.
    """

    def __init__(self, source: str, stream: TextIO, options: LogOptions) -> None:
        self.source, self.stream, self.options = source, stream, options
        self.top = peek(stream)
        if "\0" in self.top[:_SNIFFED_CHARACTERS]:
            raise not_utf8(source)

    @cached_property
    def json(self) -> Any:
        """The parsed content if the file starts as JSON, or else None. Damaged JSON is an error."""
        if not is_json(self.top):
            return None
        self.stream.seek(0)
        return parse_json(self.source, self.stream.read())

    @cached_property
    def layout(self) -> TableLayout:
        """The separator and the header of a delimited file with the usual or Slurm's headings."""
        usual, slurm = self.options.headings(), self.options.headings(SACCT_SPELLINGS)
        known = usual.known() | slurm.known()
        return find_layout(self.source, self.stream, known, self.options.columns)

    def read_table(
        self, spellings: Mapping[str, Sequence[str]], fields: Sequence[str] | None = None
    ) -> Table:
        """Read the file as a delimited table, with any separator and below any title.

        Args:
            spellings: For our name of each column to read, the headings that this format gives it.
            fields: The headings in order, if the file has no header.
        """
        headings = self.options.headings(spellings)
        layout = find_layout(self.source, self.stream, headings.known(), fields)
        return read_rows(self.source, self.stream, layout, headings)


@dataclass
class Log:
    """A job log as its reader found it. Only `table` is needed. An array has a value a row."""

    table: Table
    """A row of text for each job, under the column names that are the keys of `options.SPELLINGS`.

    It needs `submit_time`, `gpus`, and either `duration` or both `start_time` and `end_time`. Times
    may be numbers or dates, and an empty cell is unknown. A queue is a `partition`, and a `state`
    should be one of `sites.slurm.states`. `LogFile.read_table` makes a table from a delimited file,
    and `tables.layout.table_from_rows` from rows that you split yourself.
    """
    left_out: dict[str, Bools] = field(default_factory=dict)
    """By reason, the rows that only this format's own rules show to be unusable."""
    diagnostics: list[Diagnostic] = field(default_factory=list)
    """What the reader assumed or doubts, each worded in `report/messages/traces.toml`."""
    duration_is_run_time: bool = False
    """Whether `duration` surely holds no queueing, so that it is preferred to end less start."""
    units_s: dict[str, float] = field(default_factory=dict)
    """The seconds in a bare number of `duration` or `time_limit`, where the format fixes that."""
    is_export: bool = False
    """Whether it is a scheduler's own account of all the jobs that were alive in some period."""
    suspended_s: Floats | None = None
    """How long each job was suspended, or NaN, if the format's durations leave that time out."""
    card_share: Floats | None = None
    """The part of a whole card that each of a job's GPUs is. NaN is a share of unknown size."""
    trace_fields: dict[str, Any] = field(default_factory=dict)
    """Fields of the `Trace` that only some formats give, such as `cluster_gpus`, by their names."""
    epoch_s: float | None = None
    """The moment from which times that are numbers count, in seconds since 1970, if stated."""
    no_gpu_fix: str = "Name the column that counts them with --column gpus=NAME."
    """The advice to give if no job has a GPU."""

    def note(self, code: str, severity: Severity, **figures: object) -> None:
        """Add a diagnostic for the trace to carry, unless the log has it already."""
        diagnostic = Diagnostic(code, severity, **figures)
        if diagnostic not in self.diagnostics:
            self.diagnostics.append(diagnostic)


def split_by_first_reason(
    reasons: Iterable[tuple[str, Bools]], count: int
) -> tuple[dict[str, Bools], Bools]:
    """Give each of `count` rows the first reason that holds for it.

    Returns:
        The rows that are left out, by reason; and the rows for which no reason holds.
    """
    left_out, usable = dict[str, Bools](), np.ones(count, bool)
    for reason, rows in reasons:
        if (first_here := rows & usable).any():
            left_out[reason] = first_here | left_out.get(reason, False)
            usable &= ~rows
    return left_out, usable


# Logs that have no reader, which are named so that users do not hunt for an option.

_UNSUPPORTED = {
    "an LSF log": r'^"(JOB|EVENT)_[A-Z_]+" +"[\d.]+" \d|^Job <\d+(\[\d+\])?>, '
    r"|^JOBID +USER +STAT +QUEUE|^Accounting information about jobs",
    "a Grid Engine (SGE) log": r"^={20,}\r?\nqname +\S|^\{\"job_name\":.*\"job_number\":"
    r"|^[^:\n|;]+:([^:\n]*:){4}\d+:[^:\n]*:-?\d+:(\d{1,13}:){3}([^:\n]*:){30}",
    "the output of PBS's qstat": r"^Job Id: \d\S*\r?\n +Job_Name = ",
}


def refuse_other_schedulers(source: str, top: str, columns: str) -> None:
    """Refuse a file whose `top` shows a log that has no reader. A CSV would need the `columns`."""
    for what, pattern in _UNSUPPORTED.items():
        if re.search(pattern, top[:10_000], re.M):
            fix = f"Save its jobs as CSV, with at least {columns}."
            if "PBS" in what:
                fix = "Give the accounting log, from server_priv/accounting."
            raise InputError(f"{source}: this is {what}, which is not supported. {fix}")
