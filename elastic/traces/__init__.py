"""Traces of jobs: reading them from clusters' logs, generating them, and writing them."""

from elastic.traces.calibration import Calibration, calibrate
from elastic.traces.formats.native import write_trace
from elastic.traces.generator import generate
from elastic.traces.joining import join_traces
from elastic.traces.options import LogOptions
from elastic.traces.reader import read_trace, trace_from_columns
from elastic.traces.spec import Spec
from elastic.traces.trace import Trace

__all__ = [
    "Calibration",
    "LogOptions",
    "Spec",
    "Trace",
    "calibrate",
    "generate",
    "join_traces",
    "read_trace",
    "trace_from_columns",
    "write_trace",
]
