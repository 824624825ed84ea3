"""A delimited table under the usual column names, which is also how traces are written."""

from itertools import compress
from typing import Any, TextIO

import numpy as np

from elastic.common.errors import InputError
from elastic.common.tables import write_table, zero_as_nan
from elastic.common.tables.layout import read_rows, refuse_missing_header
from elastic.traces.formats.log import RUNNING_STATES, WAITING_STATES, Log, LogFile
from elastic.traces.trace import OPTIONAL_TEXTS, Trace

_TEXTS = ("job_id", "user", "profile", "model", *OPTIONAL_TEXTS)
_NUMBERS = ("submit_time", "duration", "samples", "deadline", "gpus")
_OPTIONAL_NUMBERS = (
    "nodes",
    "time_limit",
    "eligible_time",
    "restart_delay",
    "cpus",
    "memory_gb",
    "card_share",
    "gpu_util",
)
_OPTIONAL_COUNTS = ("batch", "min_gpus", "max_gpus", "min_batch", "max_batch")


def recognises(file: LogFile) -> bool:
    """Claim every file. This reader is tried last, and its errors say what a log must have."""
    return True


def read(file: LogFile) -> Log:
    """Each row is a job."""
    if file.json is not None:
        raise InputError(
            f"{file.source}: this JSON is neither from `sacct --json` nor a list of Philly's jobs. "
            "Save it as CSV, with at least submit_time, duration and gpus."
        )
    headings = file.options.headings()
    if len(headings.locate(file.source, file.layout.header)) < 2 and not file.options.columns:
        refuse_missing_header(file.source, file.stream)
    return Log(read_rows(file.source, file.stream, file.layout, headings))


def write_trace(trace: Trace, stream: TextIO) -> None:
    """Write a trace as CSV that `read_trace` reads back, and that replays as the trace does.

    Rows whose work is not known are left out, and so are the columns that no job fills.

    Args:
        trace: The jobs to write.
        stream: An open text stream. For a file, open it with `newline=""`.
    """
    trace = trace.in_window()
    texts = {name: trace.texts(name) for name in _TEXTS}
    # A job that was replayed as far as it got has now ended there.
    unfinished = (*WAITING_STATES, *RUNNING_STATES)
    texts["state"] = ["" if state.lower() in unfinished else state for state in texts["state"]]
    flags = trace.amounts("elastic").tolist()
    texts["elastic"] = [{1: "true", 0: "false"}.get(flag, "") for flag in flags]
    numbers = {name: trace.amounts(name) for name in (*_NUMBERS, *_OPTIONAL_NUMBERS)}
    for name in _OPTIONAL_COUNTS:
        numbers[name] = zero_as_nan(trace.amounts(name))
    numbers["wait_time"] = trace.amounts("logged_wait_s")

    columns: dict[str, Any] = {name: cells for name, cells in texts.items() if any(cells)}
    columns |= {name: one.tolist() for name, one in numbers.items() if np.isfinite(one).any()}
    has_work = trace.has_work().tolist()
    write_table(stream, {name: compress(cells, has_work) for name, cells in columns.items()})
