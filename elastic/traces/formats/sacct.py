"""A job log from the rows of Slurm's `sacct`."""

from functools import cache
from typing import TextIO

import numpy as np

from elastic.errors import InputError
from elastic.slurm import sacct, states, tres
from elastic.tables import Table, layout
from elastic.tables.cells import is_blank, looks_numeric
from elastic.traces import options
from elastic.traces.formats.log import NEVER_STARTED, RUNNING_STATES, WAITING_STATES, Log

SPELLINGS = {
    **options.SPELLINGS,
    "job_id": ("JobIDRaw",),
    "user": ("UID",),
    "duration": ("ElapsedRaw", "Elapsed"),
    "NNodes": ("AllocNodes",),
    **dict.fromkeys(tres.GPU_FIELDS, ()),
}


def read(source: str, stream: TextIO, found: layout.TableLayout, told: options.LogOptions) -> Log:
    return jobs_in(sacct.read_rows(source, stream, found, told.headings(SPELLINGS)))


def jobs_in(rows: Table) -> Log:
    """Steps repeat their job's GPUs, so only the jobs' own rows count."""
    table = rows.where([not sacct.is_step(job_id) for job_id in rows.text("job_id")])
    if len(rows) and not len(table):
        raise InputError(
            f"{rows.source}: every JobID has a dot, as steps do. Export the jobs' own rows too."
        )
    log = Log(
        table,
        trusts_duration=True,  # Elapsed leaves out suspensions, and is blind to clock changes
        duration_unit_s=1.0,
        no_gpu_fix="Export AllocTRES from a cluster that accounts for gres/gpu, or count "
        "something else as GPUs with --column gpus=NCPUS.",
    )
    if "job_id" not in table:
        log.assumptions.append("There is no JobID, so every row is taken for a job, not a step.")

    if "duration" in table:
        # Older releases give a job that was cancelled in the queue a start, equal to its end.
        got_nothing = np.char.startswith(np.array(table.text("state"), str), states.CANCELLED)
        if "AllocTRES" in table:
            got_nothing = np.array(table.text("AllocTRES"), str) == ""
        log.left_out[NEVER_STARTED] = got_nothing & ~(table.durations_s("duration", 1.0) > 0)
    if "job_id" in table and "start_time" in table:
        # Exports of adjoining months both list the jobs that span the boundary.
        keys = list(zip(*map(table.text, ("job_id", "submit_time", "start_time")), strict=True))
        latest = {key: row for row, key in enumerate(keys)}
        log.left_out["listed twice"] = np.array(
            [latest[k] != row for row, k in enumerate(keys)], bool
        )
    _mark_unfinished(table)
    _count_gpus(log)
    return log


def _mark_unfinished(table: Table) -> None:
    if "end_time" not in table:
        return
    ends = table.columns["end_time"]
    if "state" in table:
        # With --truncate, a running job has the end of the period as its own.
        for row, state in enumerate(table.text("state")):
            if state.lower() in (*WAITING_STATES, *RUNNING_STATES):
                ends[row] = ""
    else:
        table.columns["state"] = ["RUNNING" if is_blank(end) else "" for end in ends]


def _count_gpus(log: Log) -> None:
    table = log.table
    fields = [field for field in ("gpus", *tres.GPU_FIELDS) if field in table]
    if not fields:
        return
    gpus_in = cache(tres.gpus_in)
    counts, kinds = [], set[str]()
    for nodes, *cells in zip(table.text("NNodes"), *map(table.text, fields), strict=True):
        count = "0"
        for field, cell in zip(fields, cells, strict=True):
            if field == "gpus" and looks_numeric(cell):
                count = cell
                break
            gpus, named = gpus_in(cell)
            if gpus:
                count = str(gpus * tres.times_counted(field, nodes))
                kinds.update(named)
                break
        counts.append(count)
    table.columns["gpus"], table.labels["gpus"] = counts, table.labels[fields[0]]
    if len(kinds) > 1:
        log.assumptions.append(
            f"GPUs of {len(kinds)} types ({', '.join(sorted(kinds)[:8])}) are replayed as one "
            "pool. To study one type, export its partition alone."
        )
