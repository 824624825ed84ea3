"""SWIM's Hadoop workloads, which give each job's bytes and neither its workers nor its time."""

import re
from typing import TextIO

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, Diagnostic
from elastic.common.tables import Floats, Ints
from elastic.common.tables.layout import find_layout, read_rows
from elastic.traces.formats.log import Log
from elastic.traces.options import LogOptions

_FIELDS = ("job_id", "submit_time", "gap", "input_bytes", "shuffle_bytes", "output_bytes")
_RECORD = re.compile(r'^"?job\d+"?(?:(\t|;|,) *"?[\d.eE+]*"?){5}\s*$', re.M)
_WORKER_BYTES, _MOST_WORKERS = 1e9, 256
_BYTES_PER_S, _START_S = 25e6, 15.0
_ASSUMED_WORK = Diagnostic(
    "traces.swim_work",
    ASSUMPTION,
    most_workers=_MOST_WORKERS,
    start_s=_START_S,
    mb_per_s=_BYTES_PER_S / 1e6,
)


def recognises(top: str) -> bool:
    """By its first row, below any title. Under a header, the same rows are an ordinary table."""
    rows = (line for line in top.splitlines()[:10] if len(re.split(r"[\t,;]+", line.strip())) > 3)
    return bool(_RECORD.match(next(rows, "")))


def read(source: str, stream: TextIO, options: LogOptions) -> Log:
    layout = find_layout(source, stream, (), _FIELDS)
    table = read_rows(source, stream, layout, options.headings(dict.fromkeys(_FIELDS, ())))
    input_bytes = table.non_negative("input_bytes")
    for name, values in zip(("gpus", "duration"), work_of(input_bytes), strict=True):
        table.columns[name], table.labels[name] = list(map(str, values.tolist())), "input_bytes"
    return Log(
        table,
        diagnostics=[_ASSUMED_WORK],
        trusts_duration=True,
        input_bytes=input_bytes,
        shuffle_bytes=table.non_negative("shuffle_bytes"),
    )


def work_of(input_bytes: Floats) -> tuple[Ints, Floats]:
    """The workers and the seconds that are assumed for jobs of these sizes."""
    workers = np.clip(np.ceil(input_bytes / _WORKER_BYTES), 1, _MOST_WORKERS).astype(np.int64)
    return workers, (_START_S + input_bytes / workers / _BYTES_PER_S).round(3)
