"""The rows of `sacct --parsable2`: jobs, and under each the steps that it ran."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import TextIO

import numpy as np

from elastic.common.errors import InputError
from elastic.common.tables import Ints, Table, layout
from elastic.common.tables.headings import Headings, plain
from elastic.sites.slurm.parsable import BarredRows
from elastic.sites.slurm.tres import GPU_FIELDS

_TELLTALES = {*map(plain, GPU_FIELDS), "jobidraw", "elapsedraw", "tresalloc", "tresreq"}
_USUAL = {"jobid", "elapsed", "submit", "state", "ncpus", "alloccpus", "maxrss", "reqmem"}
_STEP = re.compile(r"\d[\d_+]*\.\w[\w+.]*")


def recognises(header: Sequence[str]) -> bool:
    names = set(map(plain, header))
    return bool(names & _TELLTALES) or len(names & _USUAL) >= 4


def refuse_fixed_width(source: str, top: str) -> None:
    if re.search(r"\A\s*\w[\w +]*\r?\n-{3,}( +-{3,})+ *\r?\n", top):
        raise InputError(
            f"{source}: this is a table padded for the screen, which cuts long values short. "
            "Run sacct again with --parsable2."
        )


def read_rows(source: str, stream: TextIO, found: layout.TableLayout, headings: Headings) -> Table:
    """Jobs and their steps, as sacct wrote them or as a spreadsheet saved them."""
    stream.seek(0)
    first_line = next(islice(stream, max(0, found.header_line - 1), None))
    if found.separator != "|" or first_line.startswith('"'):
        table = layout.read_rows(source, stream, found, headings)
        _restore_step_ids(table)
        return replace(table, warnings=())
    layout.refuse_too_long(source, stream)
    barred = BarredRows(source, found.header, headings.locate(source, found.header).values())
    rows = barred.split(islice(enumerate(stream, 1), found.header_line, None))
    table = layout.table_of(source, found.header, rows, headings, separator="|")
    return replace(table, warnings=())


def _restore_step_ids(table: Table) -> None:
    """A spreadsheet saves the step 100.0 as 100. Unlike a job's next run, it has no user; or it
    follows that job's batch step, and comes with no steps of its own."""
    ids = table.columns.get("JobID") or table.columns.get("job_id") or []
    users, latest = table.text("user"), ""
    has_users = any(users)
    for row, name in enumerate(ids):
        if is_step(name):
            continue
        is_repeat, latest = name == latest and name.isdecimal(), name
        above, below = ids[row - 1], ids[row + 1] if row + 1 < len(ids) else ""
        is_amid = is_step(above) and not (is_batch_step(below) or is_extern_step(below))
        if is_repeat and (not users[row] if has_users else is_amid):
            ids[row] = f"{name}.0"


def is_step(job_id: str) -> bool:
    return bool(_STEP.fullmatch(job_id))


def gang_of(job_id: str) -> str:
    """The parts of a heterogeneous job are 123+0, 123+1 and so on. Any other job gives ""."""
    whole, _, part = job_id.partition("+")
    return whole if whole.isdecimal() and part.isdecimal() else ""


def is_batch_step(job_id: str) -> bool:
    """It runs the job's script, on the first node."""
    return job_id.endswith(".batch")


def is_extern_step(job_id: str) -> bool:
    """It has a task on each node that does no work."""
    return job_id.endswith(".extern")


def owners(ids: Sequence[str]) -> tuple[list[bool], Ints]:
    """Which rows are jobs, and for each row the number of its job among those.

    A requeued job is listed once for each run, above that run's steps. Where a job's own row was
    filtered out, its first step stands in.
    """
    latest: dict[str, int] = {}
    for row in reversed(range(len(ids))):
        if not is_step(ids[row]):
            latest[ids[row]] = row
    heads = []
    for row, name in enumerate(ids):
        if is_step(name):
            heads.append(latest.setdefault(name.partition(".")[0], row))
        else:
            latest[name] = row
            heads.append(row)
    is_job = [head == row for row, head in enumerate(heads)]
    return is_job, (np.cumsum(is_job) - 1)[heads]
