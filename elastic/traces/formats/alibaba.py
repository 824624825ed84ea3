"""The batch tasks of Alibaba's 2017 trace, with or without a header."""

import re

import numpy as np

from elastic.common.diagnostics import ASSUMPTION
from elastic.common.tables.headings import plain
from elastic.traces.formats.log import INCOMPLETE, Log, LogFile

_FIELDS = ("create", "end", "job", "task_id", "instances", "status", "cpu", "memory")
_SPELLINGS = {
    "submit_time": ("task_create_time", "create_timestamp", "create"),
    "end_time": ("task_end_time", "modify_timestamp", "end"),
    "task_id": (),
    "gpus": ("number_of_instances", "instance_num", "instances"),
    "status": (),
}
_ROW = re.compile(r"(-?\d+,){5}(Terminated|Waiting|Running|Failed|Ready|Cancelled),[^,]*,[^,]*\n")


def recognises(file: LogFile) -> bool:
    """Whether the file starts with one of the trace's two headers, or with one of its rows."""
    if file.options.columns or file.json is not None:
        return False
    names = plain(file.top[:2000])
    has_schema_header = "createtimestamp" in names and "instancenum" in names
    return "taskcreatetime" in names or has_schema_header or bool(_ROW.match(file.top))


def read(file: LogFile) -> Log:
    """Each task is a job that runs from its creation to its end, with a GPU for each instance."""
    table = file.read_table(_SPELLINGS, _FIELDS if _ROW.match(file.top) else None)
    table.require(*_SPELLINGS)
    # A time of zero or less is from before the trace began, or was never set.
    start_s, end_s = (table.numbers(name, optional=True) for name in ("submit_time", "end_time"))
    is_timed = (start_s > 0) & (end_s >= start_s)
    duration_s = np.where(is_timed, end_s - start_s, 0).tolist()
    table = table.derived("duration", "end_time", list(map(str, duration_s)))
    del table.columns["end_time"]
    table.columns["job_id"] = table.columns.pop("task_id")
    is_terminated = np.array([status.lower() == "terminated" for status in table.text("status")])
    left_out = {"not terminated": ~is_terminated, INCOMPLETE: ~is_timed}
    log = Log(table, left_out, duration_is_run_time=True)
    log.note("traces.alibaba_instances", ASSUMPTION)
    return log
