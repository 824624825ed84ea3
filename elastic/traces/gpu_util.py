"""How much jobs used their GPUs, from a site's own monitoring: in a log, or in a file beside it."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from elastic.common.diagnostics import NOTICE, Diagnostic
from elastic.common.errors import InputError
from elastic.common.files import StrPath, open_text, shown
from elastic.common.tables import Floats, Table
from elastic.common.tables.headings import Headings
from elastic.common.tables.layout import find_layout, read_rows
from elastic.traces.options import SPELLINGS
from elastic.traces.trace import Trace

_SPELLINGS = {
    "job_id": ("job", "id", "slurm_job_id", "slurm_job", "hpc_job", "job_id_raw"),
    "gpu_util": (*SPELLINGS["gpu_util"], "utilization", "utilisation", "util"),
}


def util_shares(table: Table) -> Floats:
    """The column `gpu_util` from 0 to 1. It is in percent if it says so, or if any is over 1."""
    cells = table.text("gpu_util")
    heading = table.labels["gpu_util"].lower()
    says_percent = any(mark in heading for mark in ("%", "pct", "percent"))
    says_percent |= any(cell.endswith("%") for cell in cells)
    bare = table.derived("gpu_util", "gpu_util", [cell.removesuffix("%").strip() for cell in cells])
    values = bare.non_negative("gpu_util", optional=True)
    table.reject(values > 100, "gpu_util", "is over 100%. Give the mean over the job's GPUs.")
    return values / 100 if says_percent or (values > 1).any() else values


def with_gpu_util(trace: Trace, path: StrPath) -> Trace:
    """A copy with the `gpu_util` of a CSV by `job_id`. Several rows of one job are averaged."""
    source, headings = shown(Path(path)), Headings(_SPELLINGS, numeric=["gpu_util"])
    with open_text(Path(path)) as stream:
        layout = find_layout(source, stream, headings.known())
        table = read_rows(source, stream, layout, headings)
    table.fractional = ("gpu_util",)
    table.require("job_id", "gpu_util")
    row_shares = util_shares(table)
    if set(table.text("gpu_util")) - {"", "0"} == {"1"} and row_shares.max() == 1:
        raise InputError(f"{source}: a reading of 1 may be 1% or all. Write it as 1% or as 100%.")
    readings = defaultdict(list)
    for job_id, share in zip(table.text("job_id"), row_shares.tolist(), strict=True):
        if share >= 0:
            readings[_job_of(job_id)].append(share)
    means = {job: fmean(shares) for job, shares in readings.items()}
    jobs = list(map(_job_of, trace.job_id))
    shares = np.array([means.get(job, np.nan) for job in jobs])
    if np.isnan(shares).all():
        raise InputError(
            f"{source}: no job with a reading is in the log, whose ids are like {trace.job_id[0]}. "
            "Use the same ids in both."
        )
    notes = [*trace.diagnostics, *table.warnings]
    if unmatched := len(means.keys() - set(jobs)):
        notes.append(Diagnostic("traces.unmatched_gpu_util", NOTICE, jobs=unmatched))
    shares = np.where(np.isnan(shares), trace.amounts("gpu_util"), shares)
    return replace(trace, gpu_util=shares, diagnostics=notes)


def _job_of(job_id: str) -> str:
    """An id without its step, as in 12.batch, or its server, as in PBS's 12.host."""
    number, _, _ = job_id.partition(".")
    return number if number[:1].isdecimal() else job_id
