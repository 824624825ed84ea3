"""Job logs in, and generated workloads out."""

from elastic.traces.generator import generate
from elastic.traces.options import LogOptions
from elastic.traces.reader import read_trace, trace_from_columns
from elastic.traces.trace import Trace
from elastic.traces.writer import write_trace

__all__ = ["LogOptions", "Trace", "generate", "read_trace", "trace_from_columns", "write_trace"]
