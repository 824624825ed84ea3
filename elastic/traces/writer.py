"""Writing a trace in the native format."""

from itertools import compress
from typing import Any, TextIO

import numpy as np

from elastic.common.tables import write_table
from elastic.traces.details import TEXTS
from elastic.traces.formats.log import RUNNING_STATES, WAITING_STATES
from elastic.traces.trace import Trace

_TEXT = ("job_id", "user", "profile", "model")
_AMOUNTS = ("submit_time", "duration", "samples", "deadline")
_DETAILS = ("nodes", "time_limit", "eligible_time", "restart_delay")
_UNFINISHED = (*WAITING_STATES, *RUNNING_STATES)
_OPTIONAL_COUNTS = ("batch", "min_gpus", "max_gpus", "min_batch", "max_batch")


def write_trace(trace: Trace, stream: TextIO) -> None:
    """As CSV, less the rows whose work is not known, and the columns that no job fills."""
    trace = trace.in_window()
    texts = {name: trace.texts(name) for name in (*_TEXT, *TEXTS)}
    # A job that was replayed as far as it got has now ended there.
    texts["state"] = ["" if one.lower() in _UNFINISHED else one for one in texts["state"]]
    flags = trace.amounts("elastic").tolist()
    texts["elastic"] = [{1: "true", 0: "false"}.get(flag, "") for flag in flags]
    columns: dict[str, Any] = {name: cells for name, cells in texts.items() if any(cells)}
    numbers = {name: trace.amounts(name) for name in (*_AMOUNTS, "gpus", *_DETAILS)}
    numbers |= {
        name: np.where(getattr(trace, name) > 0, getattr(trace, name), np.nan)
        for name in _OPTIONAL_COUNTS
    }
    if trace.logged_wait_s is not None:
        numbers["wait_time"] = trace.logged_wait_s
    columns |= {
        name: values.tolist() for name, values in numbers.items() if np.isfinite(values).any()
    }
    kept = trace.has_work().tolist()
    write_table(stream, {name: compress(cells, kept) for name, cells in columns.items()})
