"""The batch tasks of Alibaba's 2017 trace, with or without a header."""

import re
from typing import TextIO

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, Diagnostic
from elastic.common.tables.headings import plain
from elastic.common.tables.layout import find_layout, read_rows
from elastic.traces.formats.log import INCOMPLETE, Log
from elastic.traces.options import LogOptions

_FIELDS = ("create", "end", "job", "task_id", "instances", "status", "cpu", "memory")
_SPELLINGS = {
    "submit_time": ("task_create_time", "create_timestamp", "create"),
    "end_time": ("task_end_time", "modify_timestamp", "end"),
    "task_id": (),
    "gpus": ("number_of_instances", "instance_num", "instances"),
    "status": (),
}
_RECORD = re.compile(
    r"(-?\d+,){5}(Terminated|Waiting|Running|Failed|Ready|Cancelled),[^,]*,[^,]*\n"
)


def recognises(top: str) -> bool:
    names = plain(top[:2000])
    has_header = "taskcreatetime" in names or (
        "createtimestamp" in names and "instancenum" in names
    )
    return has_header or bool(_RECORD.match(top))


def read(source: str, stream: TextIO, options: LogOptions) -> Log:
    header = _FIELDS if _RECORD.match(stream.read(2000)) else None
    headings = options.headings(_SPELLINGS)
    table = read_rows(
        source, stream, find_layout(source, stream, headings.known(), header), headings
    )
    table.require(*_SPELLINGS)
    # A time of zero or less is from before the trace began, or was never set.
    start_s, end_s = (table.numbers(name, optional=True) for name in ("submit_time", "end_time"))
    is_timed = (start_s > 0) & (end_s >= start_s)
    del table.columns["end_time"]
    table.columns["job_id"] = table.columns.pop("task_id")
    table.columns["duration"] = list(map(str, np.where(is_timed, end_s - start_s, 0).tolist()))
    table.labels["duration"] = table.labels["end_time"]
    ended = np.array([status.lower() == "terminated" for status in table.text("status")])
    return Log(
        table,
        left_out={"not terminated": ~ended, INCOMPLETE: ~is_timed},
        diagnostics=[Diagnostic("traces.alibaba_instances", ASSUMPTION)],
        trusts_duration=True,
    )
