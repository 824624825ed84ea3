"""The output of Slurm's `sacct`, as text or as JSON, or a CSV of the database behind it."""

from functools import cache

import numpy as np

from elastic.common.diagnostics import ASSUMPTION
from elastic.common.errors import InputError
from elastic.common.tables import Table
from elastic.common.tables.cells import is_blank, looks_numeric
from elastic.sites.slurm import sacct, states, tres
from elastic.traces.formats.log import (
    NEVER_STARTED,
    RUNNING_STATES,
    SACCT_SPELLINGS,
    WAITING_STATES,
    Log,
    LogFile,
)
from elastic.traces.options import LogOptions

_NO_GPU_FIX = (
    "Export AllocTRES from a cluster that accounts for gres/gpu, or count something else as GPUs "
    "with --column gpus=NCPUS."
)


def recognises(file: LogFile) -> bool:
    """Whether the file is sacct's JSON or has Slurm's fields. A padded table is refused."""
    if file.json is not None:
        from elastic.sites.slurm import sacct_json  # its models are slow to build

        return sacct_json.recognises(file.json)
    sacct.refuse_other_forms(file.source, file.top)
    return sacct.recognises(file.layout.header)


def read(file: LogFile) -> Log:
    """Each row that is not a step is a job. Steps only say how busy their job's GPUs were."""
    rows = _read_rows(file)
    table = rows.where([not sacct.is_step(job_id) for job_id in rows.text("job_id")])
    if len(rows) and not len(table):
        raise InputError(
            f"{rows.source}: every JobID has a dot, as steps do. Export the jobs' own rows too, "
            "or take off a .0 that a spreadsheet added."
        )
    _decode_numbers(table, file.options)
    _drop_truncated_elapsed(table)
    # Elapsed is the run time even where the clocks changed.
    log = Log(table, duration_is_run_time=True, is_export=True, no_gpu_fix=_NO_GPU_FIX)
    log.units_s = {"duration": 1.0, "time_limit": 60.0}
    if "job_id" not in table:
        log.note("traces.no_job_id", ASSUMPTION)
    if "duration" in table:
        # Older releases give a job that was cancelled in the queue a start, equal to its end.
        got_nothing = np.char.startswith(np.array(table.text("state"), str), states.CANCELLED)
        if "AllocTRES" in table:
            got_nothing = np.array(table.text("AllocTRES"), str) == ""
        log.left_out[NEVER_STARTED] = got_nothing & ~(table.durations_s("duration", 1.0) > 0)
        if "duration" not in file.options.column:
            log.suspended_s = table.durations_s("suspended", 1.0)
    if "end_time" in table:
        _mark_unfinished(table)
    if "nodes" not in table:
        nodes = list(map(cache(tres.node_count), table.text("AllocTRES")))
        log.table = table.derived("nodes", "AllocTRES", nodes)
    _count_gpus(log)
    _count_cpus_and_memory(log)
    if any(field in rows for field in sacct.USAGE_FIELDS):
        _read_gpu_use(log, rows)
    return log


def _read_rows(file: LogFile) -> Table:
    """The rows of jobs and of their steps."""
    headings = file.options.headings(SACCT_SPELLINGS)
    if file.json is None:
        return sacct.read_rows(file.source, file.stream, file.layout, headings)
    from elastic.sites.slurm import sacct_json

    has_gpu_use = '"gpuutil"' in file.stream.read()
    return sacct_json.read_rows(file.source, file.json, headings, steps=has_gpu_use)


def _decode_numbers(table: Table, options: LogOptions) -> None:
    """Write out the counts that sacct shortened, and the states and TRES that are given by id."""
    cells = table.columns
    decoders = {
        "gpus": tres.expand_count,
        "nodes": tres.expand_count,
        "cpus": tres.expand_count,
        "state": states.decode,
    }
    for column in decoders.keys() & cells.keys():
        cells[column] = list(map(cache(decoders[column]), table.text(column)))
    fields = [field for field in ("AllocTRES", "ReqTRES") if field in table]
    if not (ids := tres.gres_ids(cell for field in fields for cell in set(cells[field]))):
        return
    if "gpus" not in table and not ids & options.gpu_tres.keys():
        raise InputError(
            f"{table.source}: {table.labels[fields[0]]} gives resources by number, and any of "
            f"{', '.join(map(str, sorted(ids)[:8]))} may be GPUs. See `sacctmgr show tres`, "
            f"and give the id of gres/gpu, as in --gpu-tres {min(ids)}."
        )
    decode = cache(lambda cell: tres.decode(cell, options.gpu_tres))
    cells |= {field: list(map(decode, cells[field])) for field in fields}


def _drop_truncated_elapsed(table: Table) -> None:
    """Do without an Elapsed such as 1:30, which a spreadsheet has cut and which may be in hours."""
    is_cut = np.array([len(cell) == 4 and cell[1] == ":" for cell in table.text("duration")], bool)
    if is_cut.any() and "start_time" in table and "end_time" in table:
        del table.columns["duration"]
    else:
        problem = "was cut short, as by a spreadsheet. Use the log as it was exported."
        table.reject(is_cut, "duration", problem)


def _mark_unfinished(table: Table) -> None:
    """Give each job that has not ended both a blank end and a state that says so."""
    ends = table.columns["end_time"]
    if "state" not in table:
        table.columns["state"] = [states.RUNNING if is_blank(end) else "" for end in ends]
        return
    # With --truncate, a running job has the end of the period as its own.
    for row, state in enumerate(table.text("state")):
        if state.lower() in (*WAITING_STATES, *RUNNING_STATES):
            ends[row] = ""


def _count_gpus(log: Log) -> None:
    """Fill in each job's count and type of GPUs, from the first field that shows any."""
    table = log.table
    fields = [field for field in ("gpus", *tres.GPU_FIELDS) if field in table]
    if not fields:
        return

    @cache
    def count_and_gpus(nodes: str, *cells: str) -> tuple[str, tres.JobGpus]:
        for field, cell in zip(fields, cells, strict=True):
            if field == "gpus" and looks_numeric(cell):
                return cell, tres.JobGpus()
            if (gpus := tres.job_gpus(field, cell, nodes)).number:
                return str(gpus.number), gpus
        return "0", tres.JobGpus()

    jobs = list(map(count_and_gpus, table.text("nodes"), *map(table.text, fields)))
    log.table = table.derived("gpus", fields[0], [count for count, _ in jobs])
    log.card_share = np.array([gpus.card_share for _, gpus in jobs], float)
    if np.isnan(log.card_share).any():
        log.trace_fields["shards"] = np.array([gpus.shards for _, gpus in jobs], float)
    if "gpu_type" not in table:
        types = [gpus.types[0] if len(gpus.types) == 1 else "" for _, gpus in jobs]
        log.table = log.table.derived("gpu_type", "gpus", types)


def _count_cpus_and_memory(log: Log) -> None:
    """Fill in each job's CPUs and memory from its TRES, where no column of their own gives them."""
    table = log.table
    if not (fields := [field for field in ("AllocTRES", "ReqTRES") if field in table]):
        return
    pairs = zip(table.text("AllocTRES"), table.text("ReqTRES"), strict=True)
    amounts = list(map(cache(tres.cpus_and_memory_gb), (held or asked for held, asked in pairs)))
    for at, column in enumerate(("cpus", "memory_gb")):
        if column not in table:
            log.table = log.table.derived(column, fields[0], [own[at] for own in amounts])


def _read_gpu_use(log: Log, rows: Table) -> None:
    """Add how busy each job kept its GPUs. A step that cannot be read does not stop the log."""
    try:
        gpus, nodes = (log.table.numbers(column, optional=True) for column in ("gpus", "nodes"))
        busy = sacct.gpu_busy_shares(rows, gpus, nodes)
    except InputError as error:
        log.note("traces.unread_gpu_use", ASSUMPTION, error=str(error))
        return
    if busy is not None and log.card_share is not None:  # NVML cannot read a part of a GPU
        log.trace_fields["gpu_busy_share"] = np.where(log.card_share == 1, busy, np.nan)
