"""The Standard Workload Format (SWF) of the Parallel Workloads Archive."""

import re
from collections.abc import Iterator
from zoneinfo import available_timezones

import numpy as np

from elastic.common.diagnostics import ASSUMPTION
from elastic.common.errors import InputError
from elastic.common.tables import Table
from elastic.common.tables.layout import table_from_rows
from elastic.sites.slurm import states
from elastic.traces.formats.log import INCOMPLETE, NEVER_STARTED, Log, LogFile
from elastic.traces.options import SPELLINGS

_FIELDS = (
    *("job_id", "submit_time", "wait_time", "run_time", "processors", "cpu_time", "memory"),
    *("requested_processors", "requested_time", "requested_memory", "status", "user", "group"),
    *("executable", "queue", "partition", "preceding_job", "think_time"),
)
_SPELLINGS = {
    **SPELLINGS,
    "gpus": ("processors",),
    "account": ("group",),
    "qos": ("queue",),
    "requested_processors": (),
}
_ROW = re.compile(rf"\s*(-?[\d.]+\s+){{{len(_FIELDS) - 1}}}-?[\d.]+(\s|$)")
_HEADER_LINE = re.compile(r";[ \t]*(\w+)[ \t]*:[ \t]*(\S[^\r\n]*)")
# A job that was swapped out has a line for each part: one that is continued, or a last one.
_PART_STATUSES = ("2", "3", "4")
_STATES = {"0": states.FAILED, "1": states.COMPLETED, "5": states.CANCELLED}
_STATES |= {"3": states.COMPLETED, "4": states.FAILED}


def recognises(file: LogFile) -> bool:
    """Whether the first line that is not a comment has SWF's 18 numbers."""
    rows = (line for line in file.top.splitlines() if line.strip() and line.strip()[0] != ";")
    return not file.options.columns and bool(_ROW.match(next(rows, "")))


def read(file: LogFile) -> Log:
    """Each line is a job, with a GPU for each processor that it held or else asked for."""
    table = table_from_rows(file.source, _FIELDS, _rows(file), file.options.headings(_SPELLINGS))
    table.warnings = ()  # no user misspelt these headings
    for column in table.columns.values():
        if "-" in "".join(column):  # -1 stands for what is not known
            column[:] = ["" if cell[:1] == "-" else cell for cell in column]
    table = _with_parts_summed(table)
    cells = table.columns
    processors = zip(cells["gpus"], cells.pop("requested_processors"), strict=True)
    cells["gpus"] = [held or asked for held, asked in processors]
    # Some converters write an exit code as the status, so that every job would have failed.
    known_states = _STATES if "1" in cells["state"] else {"5": states.CANCELLED}
    cells["state"] = [known_states.get(status, "") for status in cells["state"]]

    has_run = table.numbers("duration", optional=True) > 0
    needed = zip(cells["submit_time"], cells["duration"], cells["gpus"], strict=True)
    left_out = {
        NEVER_STARTED: ~has_run & (np.array(cells["state"]) == states.CANCELLED),
        INCOMPLETE: ~np.fromiter(map(all, needed), bool, len(table)),
    }
    header = {key.lower(): value.strip() for key, value in _HEADER_LINE.findall(file.top)}
    log = Log(table, left_out, duration_is_run_time=True, epoch_s=_epoch_s(header))
    log.note("traces.swf_processors", ASSUMPTION)
    if "gpus" not in file.options.column:
        size = _header_number(header, "maxprocs") or _header_number(header, "maxnodes")
        log.trace_fields["cluster_gpus"] = size
    return log


def _rows(file: LogFile) -> Iterator[tuple[int, list[str]]]:
    """Yield each job's line number and cells. Some sites add fields after the standard ones."""
    for number, line in enumerate(file.stream, 1):
        cells = line.split()
        if not cells or cells[0].startswith(";"):
            continue
        if len(cells) < len(_FIELDS):
            raise InputError(
                f"{file.source}, line {number}: {len(cells)} fields, where SWF has {len(_FIELDS)}. "
                "Correct the line, or delete it."
            )
        yield number, cells


def _with_parts_summed(table: Table) -> Table:
    """One row for each swapped job: its summary line, or else its first part with their sum."""
    ids, statuses = table.columns["job_id"], table.columns["state"]
    is_kept = [status not in _PART_STATUSES for status in statuses]
    if all(is_kept):
        return table
    summarised = {job_id for job_id, is_whole in zip(ids, is_kept, strict=True) if is_whole}
    run_s, first_rows = table.numbers("duration", optional=True).tolist(), dict[str, int]()
    for row, job_id in enumerate(ids):
        if job_id not in summarised:
            first = first_rows.setdefault(job_id, row)
            if row != first:
                run_s[first] += run_s[row]
            is_kept[first], statuses[first] = True, statuses[row]
            table.columns["duration"][first] = "" if np.isnan(run_s[first]) else str(run_s[first])
    return table.where(is_kept)


def _header_number(header: dict[str, str], key: str) -> int | None:
    """The number that starts a header's value. A machine may list its parts after the total."""
    number = re.match(r"[0-9]{1,10}\b", header.get(key, "").replace(",", ""))
    return int(number[0]) if number else None


def _epoch_s(header: dict[str, str]) -> float | None:
    """When the log starts, in seconds since 1970, if its header says so in a way that we read."""
    unix_s = _header_number(header, "unixstarttime")
    if unix_s or "starttime" not in header:
        return unix_s or None
    zone = header.get("timezonestring")
    table = Table.from_columns("header", {"start": [header["starttime"]]}, ["start"])
    try:
        (start_s,) = table.timestamps(
            "start", timezone=zone if zone in available_timezones() else None
        )
    except InputError:
        return None
    return float(np.nan_to_num(start_s[0])) or None
