"""A job log from the rows of Slurm's `sacct`, or of the database behind it."""

from functools import cache
from typing import TextIO

import numpy as np

from elastic.common.diagnostics import ASSUMPTION
from elastic.common.errors import InputError
from elastic.common.tables import Table, layout
from elastic.common.tables.cells import is_blank, looks_numeric
from elastic.sites.slurm import gpu_use, sacct, states, tres
from elastic.traces import options
from elastic.traces.formats.log import NEVER_STARTED, RUNNING_STATES, WAITING_STATES, Log

SPELLINGS = {
    **options.SPELLINGS,
    "job_id": ("JobIDRaw", "id_job"),
    "user": ("UID", "id_user"),
    "qos": ("id_qos",),
    "duration": ("ElapsedRaw", "Elapsed"),
    "time_limit": ("TimelimitRaw",),
    "nodes": ("NNodes", "AllocNodes", "nodes_alloc"),
    "suspended": (),
    "cluster": (),
    **dict.fromkeys((*tres.GPU_FIELDS, *gpu_use.FIELDS, "NTasks"), ()),
    "AllocTRES": ("tres_alloc",),
    "ReqTRES": ("tres_req",),
}


def read(source: str, stream: TextIO, found: layout.TableLayout, told: options.LogOptions) -> Log:
    return jobs_in(sacct.read_rows(source, stream, found, told.headings(SPELLINGS)), told)


def jobs_in(rows: Table, told: options.LogOptions) -> Log:
    """Steps repeat their job's GPUs, so only the jobs' own rows count."""
    table = rows.where([not sacct.is_step(job_id) for job_id in rows.text("job_id")])
    if len(rows) and not len(table):
        raise InputError(
            f"{rows.source}: every JobID has a dot, as steps do. Export the jobs' own rows too, "
            "or take off a .0 that a spreadsheet added."
        )
    _spell_out(table, told)
    _distrust_cut_elapsed(table)
    log = Log(
        table,
        trusts_duration=True,  # Elapsed is blind to clock changes
        units_s={"duration": 1.0, "time_limit": 60.0},
        is_export=True,
        no_gpu_fix="Export AllocTRES from a cluster that accounts for gres/gpu, or count "
        "something else as GPUs with --column gpus=NCPUS.",
    )
    if "job_id" not in table:
        log.note("traces.no_job_id", ASSUMPTION)
    if "duration" in table:
        # Older releases give a job that was cancelled in the queue a start, equal to its end.
        got_nothing = np.char.startswith(np.array(table.text("state"), str), states.CANCELLED)
        if "AllocTRES" in table:
            got_nothing = np.array(table.text("AllocTRES"), str) == ""
        log.left_out[NEVER_STARTED] = got_nothing & ~(table.durations_s("duration", 1.0) > 0)
    if "duration" in table and "duration" not in told.column:
        log.suspended_s = table.durations_s("suspended", 1.0)
    _mark_unfinished(table)
    _count_nodes(table)
    _count_gpus(log)
    if any(field in rows for field in gpu_use.FIELDS):
        _read_gpu_use(log, rows)
    return log


def _read_gpu_use(log: Log, rows: Table) -> None:
    """Nothing else needs the steps, so one that cannot be read does not stop the log."""
    try:
        counts = (log.table.numbers(column, optional=True) for column in ("gpus", "nodes"))
        busy = gpu_use.busy_shares(rows, *counts)
    except InputError as error:
        log.note("traces.unread_gpu_use", ASSUMPTION, error=str(error))
        return
    if busy is not None and log.card_share is not None:  # NVML cannot read a part of a GPU
        log.gpu_busy_share = np.where(log.card_share == 1, busy, np.nan)


def _spell_out(table: Table, told: options.LogOptions) -> None:
    """Counts that sacct shortened, and what the database has as numbers."""
    cells = table.columns
    for column, spelled in (
        ("gpus", tres.in_full),
        ("nodes", tres.in_full),
        ("state", states.named),
    ):
        if column in table:
            cells[column] = list(map(cache(spelled), table.text(column)))
    fields = [field for field in ("AllocTRES", "ReqTRES") if field in table]
    numbered = tres.gres_numbers(cell for field in fields for cell in set(cells[field]))
    if numbered and "gpus" not in table and not numbered & told.gpu_tres.keys():
        raise InputError(
            f"{table.source}: {table.labels[fields[0]]} gives resources by number, and any of "
            f"{', '.join(map(str, sorted(numbered)[:8]))} may be GPUs. See `sacctmgr show tres`, "
            f"and give the id of gres/gpu, as in --gpu-tres {min(numbered)}."
        )
    if numbered:
        named = cache(lambda cell: tres.named(cell, told.gpu_tres))
        cells |= {field: list(map(named, cells[field])) for field in fields}


def _distrust_cut_elapsed(table: Table) -> None:
    """sacct pads each part to two digits, so 1:30 is a spreadsheet's, and may be in hours."""
    is_cut = np.array([len(cell) == 4 and cell[1] == ":" for cell in table.text("duration")], bool)
    if is_cut.any() and "start_time" in table and "end_time" in table:
        del table.columns["duration"]
    else:
        table.reject(
            is_cut,
            "duration",
            "was cut short, as by a spreadsheet. Use the log as it was exported.",
        )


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
        table.columns["state"] = [states.RUNNING if is_blank(end) else "" for end in ends]


def _count_nodes(table: Table) -> None:
    if "nodes" not in table and "AllocTRES" in table:
        counts = list(map(cache(tres.nodes_in), table.text("AllocTRES")))
        table.columns["nodes"], table.labels["nodes"] = counts, table.labels["AllocTRES"]


def _count_gpus(log: Log) -> None:
    table = log.table
    fields = [field for field in ("gpus", *tres.GPU_FIELDS) if field in table]
    if not fields:
        return

    @cache
    def held(nodes: str, *cells: str) -> tuple[str, tres.Gpus]:
        for field, cell in zip(fields, cells, strict=True):
            if field == "gpus" and looks_numeric(cell):
                return cell, tres.Gpus()
            if (gpus := tres.gpus_held(field, cell, nodes)).number:
                return str(gpus.number), gpus
        return "0", tres.Gpus()

    found = list(map(held, table.text("nodes"), *map(table.text, fields)))
    table.columns["gpus"] = [count for count, _ in found]
    table.labels["gpus"] = table.labels[fields[0]]
    log.card_share = np.array([gpus.card_share for _, gpus in found], float)
    if "gpu_type" not in table:
        types = [gpus.types[0] if len(gpus.types) == 1 else "" for _, gpus in found]
        log.table = table.derived("gpu_type", "gpus", types)
