"""The Standard Workload Format of the Parallel Workloads Archive."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import TextIO

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, Diagnostic
from elastic.common.errors import InputError
from elastic.common.tables import Bools, Table
from elastic.common.tables.layout import table_of
from elastic.sites.slurm import states
from elastic.traces import options
from elastic.traces.formats.log import INCOMPLETE, NEVER_STARTED, Log

_FIELDS = (
    *("job_id", "submit_time", "wait_time", "run_time", "processors", "cpu_time", "memory"),
    *("requested_processors", "requested_time", "requested_memory", "status", "user", "group"),
    *("executable", "queue", "partition", "preceding_job", "think_time"),
)
_SPELLINGS = {
    **options.SPELLINGS,
    "gpus": ("processors",),
    "account": ("group",),
    "qos": ("queue",),
    "requested_processors": (),
}
_RECORD = re.compile(rf"\s*(-?[\d.]+\s+){{{len(_FIELDS) - 1}}}-?[\d.]+(\s|$)")
_HEADER_LINE = re.compile(r";[ \t]*(\w+)[ \t]*:[ \t]*(\S[^\r\n]*)")
_PARTS = ("2", "3", "4")  # of a swapped job: one that is continued, and a last that ends or fails
_STATES = {"0": states.FAILED, "1": states.COMPLETED, "5": states.CANCELLED}
_STATES |= {"3": states.COMPLETED, "4": states.FAILED}


def recognises(top: str) -> bool:
    records = (line for line in top.splitlines() if line.strip() and line.strip()[0] != ";")
    return bool(_RECORD.match(next(records, "")))


def read(source: str, top: str, stream: TextIO, told: options.LogOptions) -> Log:
    table = table_of(source, _FIELDS, _records(source, stream), told.headings(_SPELLINGS))
    for column in table.columns.values():  # -1 is what is not known
        if "-" in "".join(column):
            column[:] = ["" if cell[:1] == "-" else cell for cell in column]
    table.warnings = ()
    table = _with_parts_summed(table)
    cells = table.columns
    pairs = zip(cells["gpus"], cells.pop("requested_processors"), strict=True)
    cells["gpus"] = [held or asked for held, asked in pairs]
    # Some converters write an exit code as the status, so that every job would have failed.
    known = _STATES if "1" in cells["state"] else {"5": states.CANCELLED}
    cells["state"] = [known.get(status, "") for status in cells["state"]]

    def unknown(column: str) -> Bools:
        return ~np.fromiter(map(bool, cells[column]), bool, len(table))

    idle = ~(table.numbers("duration", optional=True) > 0)
    header = {key.lower(): value.strip() for key, value in _HEADER_LINE.findall(top)}
    size = _whole(header.get("maxprocs")) or _whole(header.get("maxnodes"))
    return Log(
        table,
        left_out={
            NEVER_STARTED: idle & (np.array(cells["state"]) == states.CANCELLED),
            INCOMPLETE: unknown("submit_time") | unknown("duration") | unknown("gpus"),
        },
        diagnostics=[Diagnostic("traces.swf_processors", ASSUMPTION)],
        trusts_duration=True,
        epoch_s=_epoch_s(header),
        cluster_gpus=None if "gpus" in told.column else size,
    )


def _records(source: str, stream: TextIO) -> Iterator[tuple[int, list[str]]]:
    """Some sites add fields of their own after the standard ones."""
    for number, line in enumerate(stream, 1):
        if not (cells := line.split()) or cells[0].startswith(";"):
            continue
        if len(cells) < len(_FIELDS):
            raise InputError(
                f"{source}, line {number}: {len(cells)} fields, where SWF has {len(_FIELDS)}. "
                "Correct the line, or delete it."
            )
        yield number, cells


def _with_parts_summed(table: Table) -> Table:
    """A swapped job's own line sums up its parts. Where it has none, its first part does."""
    ids, statuses = table.columns["job_id"], table.columns["state"]
    is_kept = [status not in _PARTS for status in statuses]
    if all(is_kept):
        return table
    summed = {job_id for job_id, is_whole in zip(ids, is_kept, strict=True) if is_whole}
    run_s, firsts = table.numbers("duration", optional=True).tolist(), dict[str, int]()
    for row, job_id in enumerate(ids):
        if job_id not in summed:
            first = firsts.setdefault(job_id, row)
            run_s[first] += run_s[row] if row != first else 0
            is_kept[first], statuses[first] = True, statuses[row]
    for first in firsts.values():
        table.columns["duration"][first] = "" if np.isnan(run_s[first]) else str(run_s[first])
    return table.where(is_kept)


def _whole(value: str | None) -> int | None:
    """A partitioned machine may list its parts after the total."""
    number = re.match(r"[0-9]{1,10}\b", (value or "").replace(",", ""))
    return int(number[0]) if number else None


def _epoch_s(header: dict[str, str]) -> float | None:
    if unix_s := _whole(header.get("unixstarttime")):
        return unix_s
    if "starttime" in header:
        from zoneinfo import available_timezones

        zone = header.get("timezonestring")
        dates = Table.from_columns("header", {"start": [header["starttime"]]}, ["start"])
        with suppress(InputError):
            zone = zone if zone in available_timezones() else None
            return float(np.nan_to_num(dates.timestamps("start", timezone=zone)[0][0])) or None
    return None
