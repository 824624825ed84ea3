"""Job logs."""

from elastic.traces.reader import read_trace, trace_from_columns
from elastic.traces.trace import Trace

__all__ = ["Trace", "read_trace", "trace_from_columns"]
