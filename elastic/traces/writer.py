"""Writing a trace in the native format."""

from itertools import compress
from typing import Any, TextIO

import numpy as np

from elastic.tables import write_table
from elastic.traces.trace import Trace

_TEXT = ("job_id", "user", "profile", "model")
_AMOUNTS = ("submit_time", "duration", "samples", "deadline")
_OPTIONAL_COUNTS = ("batch", "min_gpus", "max_gpus", "min_batch", "max_batch")


def write_trace(trace: Trace, stream: TextIO) -> None:
    """As CSV, less the rows whose work is not known, and the columns that no job fills."""
    columns: dict[str, Any] = {
        name: getattr(trace, name) for name in _TEXT if any(getattr(trace, name))
    }
    numbers = {name: getattr(trace, name) for name in (*_AMOUNTS, "gpus")}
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
