"""Job logs in, and generated workloads out."""

from elastic.traces.calibration import Calibration, calibrate
from elastic.traces.generator import generate
from elastic.traces.options import LogOptions
from elastic.traces.reader import read_trace, trace_from_columns
from elastic.traces.spec import Spec
from elastic.traces.trace import Trace
from elastic.traces.writer import write_trace

__all__ = [
    "Calibration",
    "LogOptions",
    "Spec",
    "Trace",
    "calibrate",
    "generate",
    "read_trace",
    "trace_from_columns",
    "write_trace",
]
