"""Slurm's accounting, as `sacct --parsable2` prints it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import TextIO

import numpy as np

from elastic.errors import InputError
from elastic.tables import Table, layout
from elastic.tables.cells import is_blank, looks_numeric
from elastic.tables.headings import Headings, plain
from elastic.traces import options
from elastic.traces.formats.log import NEVER_STARTED, RUNNING_STATES, WAITING_STATES, Log

# Where a job's GPUs may stand, the best first. The last counts those of one node.
_GPU_FIELDS = ("gpus", "AllocTRES", "AllocGRES", "ReqTRES", "ReqGRES")
SPELLINGS = {
    **options.SPELLINGS,
    "job_id": ("JobIDRaw",),
    "user": ("UID",),
    "duration": ("ElapsedRaw", "Elapsed"),
    "NNodes": ("AllocNodes",),
    **dict.fromkeys(_GPU_FIELDS[1:], ()),
}
_TELLTALES = {*map(plain, _GPU_FIELDS[1:]), "jobidraw", "elapsedraw"}
_USUAL = {"jobid", "elapsed", "submit", "state", "ncpus", "alloccpus", "maxrss", "reqmem"}
_FREE_TEXT = {"jobname", "comment", "admincomment", "submitline", "constraints", "workdir"}
_STEP = re.compile(r"\d[\d_+]*\.\w[\w+.]*")
_GPUS = re.compile(r"(?:gres[/:])?gpu(?::([^=]+?))??[=:](\d+)(?:\(.*)?", re.I)


def recognises(header: Sequence[str]) -> bool:
    names = set(map(plain, header))
    return bool(names & _TELLTALES) or len(names & _USUAL) >= 4


def refuse_fixed_width(source: str, top: str) -> None:
    if re.search(r"\A\s*\w[\w +]*\r?\n-{3,}( +-{3,})+ *\r?\n", top):
        raise InputError(
            f"{source}: this is a table padded for the screen, which cuts long values short. "
            "Run sacct again with --parsable2."
        )


def read(source: str, stream: TextIO, found: layout.Layout, told: options.LogOptions) -> Log:
    return jobs_in(read_rows(source, stream, found, told.headings(SPELLINGS)))


def read_rows(source: str, stream: TextIO, found: layout.Layout, headings: Headings) -> Table:
    """Jobs and their steps. sacct quotes nothing, so a job's name may hold a quote or a bar."""
    stream.seek(0)
    first_line = next(islice(stream, max(0, found.header_line - 1), None))
    if found.separator == "|" and not first_line.startswith('"'):
        free = [at for at, name in enumerate(found.header) if plain(name) in _FREE_TEXT]
        used = headings.locate(source, found.header).values()
        is_safe = free and not any(free[0] < at <= free[-1] for at in used)
        found = replace(found, quoted=False, free_text=free[0] if is_safe else None)
    return replace(layout.read_rows(source, stream, found, headings), warnings=())


def is_step(job_id: str) -> bool:
    return bool(_STEP.fullmatch(job_id))


def jobs_in(rows: Table) -> Log:
    """Steps repeat their job's GPUs, so only the jobs' own rows count."""
    table = rows.where([not is_step(job_id) for job_id in rows.text("job_id")])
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
        got_nothing = np.char.startswith(np.array(table.text("state"), str), "CANCELLED")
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
    fields = [field for field in _GPU_FIELDS if field in table]
    if not fields:
        return
    gpus_in = cache(_gpus_in)
    counts, kinds = [], set[str]()
    for nodes, *cells in zip(table.text("NNodes"), *map(table.text, fields), strict=True):
        count = "0"
        for field, cell in zip(fields, cells, strict=True):
            if field == "gpus" and looks_numeric(cell):
                count = cell
                break
            gpus, named = gpus_in(cell)
            if gpus:
                count = str(gpus * (int(nodes) if field == "ReqGRES" and nodes.isdecimal() else 1))
                kinds.update(named)
                break
        counts.append(count)
    table.columns["gpus"], table.labels["gpus"] = counts, table.labels[fields[0]]
    if len(kinds) > 1:
        log.assumptions.append(
            f"GPUs of {len(kinds)} types ({', '.join(sorted(kinds)[:8])}) are replayed as one "
            "pool. To study one type, export its partition alone."
        )


def _gpus_in(resources: str) -> tuple[int, tuple[str, ...]]:
    """The count and the types in `gres/gpu:a100=1,gres/gpu=1`, which is one GPU."""
    found = filter(None, (_GPUS.fullmatch(part.strip()) for part in resources.split(",")))
    by_type = {match[1]: int(match[2]) for match in found}
    total = by_type.pop(None, None)
    return sum(by_type.values()) if total is None else total, tuple(by_type)
