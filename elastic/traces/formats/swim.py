"""SWIM's Hadoop workloads, which give each job's bytes and neither its workers nor its time."""

import re

import numpy as np

from elastic.common.diagnostics import ASSUMPTION
from elastic.common.tables import Floats, Ints
from elastic.traces.formats.log import Log, LogFile

_FIELDS = ("job_id", "submit_time", "gap", "input_bytes", "shuffle_bytes", "output_bytes")
_ROW = re.compile(r'^"?job\d+"?(?:(\t|;|,) *"?[\d.eE+]*"?){5}\s*$', re.M)
# What is assumed of a job: its input for each worker, and how a worker starts and reads.
_WORKER_BYTES, _MAX_WORKERS = 1e9, 256
_START_S, _BYTES_PER_S = 15.0, 25e6


def recognises(file: LogFile) -> bool:
    """Whether the first row below any title is SWIM's. Under a header, it is an ordinary table."""
    lines = file.top.splitlines()[:10]
    rows = (line for line in lines if len(re.split(r"[\t,;]+", line.strip())) > 3)
    return not file.options.columns and bool(_ROW.match(next(rows, "")))


def read(file: LogFile) -> Log:
    """Each row is a job, whose workers and duration are assumed from its input."""
    table = file.read_table(dict.fromkeys(_FIELDS, ()), _FIELDS)
    sizes = {name: table.non_negative(name) for name in ("input_bytes", "shuffle_bytes")}
    for name, values in zip(("gpus", "duration"), assumed_work(sizes["input_bytes"]), strict=True):
        table = table.derived(name, "input_bytes", list(map(str, values.tolist())))
    log = Log(table, duration_is_run_time=True, trace_fields=sizes)
    assumed = {"most_workers": _MAX_WORKERS, "start_s": _START_S, "mb_per_s": _BYTES_PER_S / 1e6}
    log.note("traces.swim_work", ASSUMPTION, **assumed)
    return log


def assumed_work(input_bytes: Floats) -> tuple[Ints, Floats]:
    """The workers and the seconds that are assumed for jobs with this much input."""
    workers = np.clip(np.ceil(input_bytes / _WORKER_BYTES), 1, _MAX_WORKERS).astype(np.int64)
    return workers, (_START_S + input_bytes / workers / _BYTES_PER_S).round(3)
