"""The rows of `sacct --parsable2`: jobs, and under each the job steps that it ran.

In this module a step is Slurm's: the batch script, or one `srun` inside a job.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice, pairwise
from typing import TextIO

import numpy as np

from elastic.common.errors import InputError
from elastic.common.tables import Floats, Ints, Table, layout
from elastic.common.tables.headings import Headings, plain
from elastic.sites.slurm.tres import GPU_FIELDS

USAGE_FIELDS = ("TRESUsageInTot", "TRESUsageInAve", "TRESUsageInMax")
"""The fields that may hold `gres/gpuutil`: the first for a whole step, the others for one task."""
JOB_LOG_FIELDS = {
    "job_id": ("JobIDRaw", "id_job"),
    "user": ("UID", "id_user"),
    "qos": ("id_qos",),
    "duration": ("ElapsedRaw", "Elapsed"),
    "time_limit": ("TimelimitRaw",),
    "nodes": ("NNodes", "AllocNodes", "nodes_alloc"),
    "cpus": ("NCPUS", "AllocCPUS"),
    **dict.fromkeys(("suspended", "cluster", *GPU_FIELDS, *USAGE_FIELDS, "NTasks"), ()),
    "AllocTRES": ("tres_alloc",),
    "ReqTRES": ("tres_req",),
}
"""What sacct and Slurm's database call the columns of a job log, where that is not usual."""

_UNIQUE_FIELDS = {*map(plain, GPU_FIELDS), "jobidraw", "elapsedraw", "tresalloc", "tresreq"}
_COMMON_FIELDS = {"jobid", "elapsed", "submit", "state", "ncpus", "alloccpus", "maxrss", "reqmem"}
_STEP_ID = re.compile(r"\d[\d_+]*\.\w[\w+.]*")


def recognises(header: Sequence[str]) -> bool:
    """Whether a header has a field that only Slurm has, or several that are usual in sacct."""
    names = set(map(plain, header))
    return bool(names & _UNIQUE_FIELDS) or len(names & _COMMON_FIELDS) >= 4


def refuse_other_forms(source: str, top: str) -> None:
    """Refuse sacct's default table, whose header is underlined, or one with a long delimiter."""
    found = re.match(r"\s*JobID(?:Raw)?([^\w\s\"']{2,5})[A-Za-z]+\1[A-Za-z]", top, re.I)
    if found and found[1].strip(",;"):
        raise InputError(
            f"{source}: its fields are separated by {found[1]}, which is several characters. Run "
            "sacct again without --delimiter, or replace that with |."
        )
    if re.search(r"\A\s*\w[\w +]*\r?\n-{3,}( +-{3,})+ *\r?\n", top):
        raise InputError(
            f"{source}: this is a table padded for the screen, which cuts long values short. "
            "Run sacct again with --parsable2."
        )


def read_rows(source: str, stream: TextIO, found: layout.TableLayout, headings: Headings) -> Table:
    """Read the rows of jobs and steps, as sacct wrote them or as a spreadsheet saved them."""
    stream.seek(0)
    first_line = next(islice(stream, max(0, found.header_line - 1), None))
    if found.separator != "|" or first_line.startswith('"'):
        table = layout.read_rows(source, stream, found, headings)
        _restore_step_ids(table)
        _drop_points_from_ids(table)
    else:
        layout.refuse_too_long(source, stream)
        splitter = _RowSplitter(
            source, found.header, headings.locate(source, found.header).values()
        )
        rows = splitter.split(islice(enumerate(stream, 1), found.header_line, None))
        table = layout.table_from_rows(source, found.header, rows, headings, separator="|")
    return replace(table, warnings=())  # no user misspelt these headings


# Jobs and their steps.


def is_step(job_id: str) -> bool:
    """Whether a JobID is that of a step, such as `123.0` or `123_4.batch`."""
    return bool(_STEP_ID.fullmatch(job_id))


def is_batch_step(job_id: str) -> bool:
    """Whether a JobID is that of the step which runs a job's script, on its first node."""
    return job_id.endswith(".batch")


def is_extern_step(job_id: str) -> bool:
    """Whether a JobID is that of the step which has an idle task on each of a job's nodes."""
    return job_id.endswith(".extern")


def het_job_id(job_id: str) -> str:
    """The heterogeneous job that a JobID is a part of, as `123` for `123+1`; or else ""."""
    whole, _, part = job_id.partition("+")
    return whole if whole.isdecimal() and part.isdecimal() else ""


def owners(ids: Sequence[str]) -> tuple[list[bool], Ints]:
    """Which rows are jobs, and for each row the index among those of the job that it belongs to.

    A requeued job is listed once for each run, above that run's steps. Where a job's own row was
    filtered out, its first step stands in.
    """
    # A step that is listed above all of its job's rows belongs to the first of them.
    job_row = {ids[row]: row for row in reversed(range(len(ids))) if not is_step(ids[row])}
    owner_rows = []
    for row, name in enumerate(ids):
        if is_step(name):
            owner_rows.append(job_row.setdefault(name.partition(".")[0], row))
        else:
            job_row[name] = row
            owner_rows.append(row)
    is_job = [owner == row for row, owner in enumerate(owner_rows)]
    return is_job, (np.cumsum(is_job) - 1)[owner_rows]


def _drop_points_from_ids(table: Table) -> None:
    """Undo a program's writing of every id as a decimal, such as 100.0 for the job 100."""
    ids = table.columns.get("JobID") or table.columns.get("job_id") or []
    # A job's first step has such an id too, but has no user.
    are_jobs = all(table.text("user")) or table.labels.get("job_id") == "id_job"
    if are_jobs and all(re.fullmatch(r"\d+\.0", name.strip()) for name in ids):
        ids[:] = [name.strip().removesuffix(".0") for name in ids]


def _restore_step_ids(table: Table) -> None:
    """Undo a spreadsheet's saving of the step 100.0 as 100.

    Unlike the job's next run, such a row has no user. Where no row has one, it follows a step and
    comes with no batch or extern step of its own.
    """
    ids = table.columns.get("JobID") or table.columns.get("job_id") or []
    users, last_job = table.text("user"), ""
    has_users = any(users)
    for row, name in enumerate(ids):
        if is_step(name):
            continue
        if name == last_job and name.isdecimal():
            below = ids[row + 1] if row + 1 < len(ids) else ""
            is_among_steps = is_step(ids[row - 1]) and not below.endswith((".batch", ".extern"))
            if not users[row] and (has_users or is_among_steps):
                ids[row] = f"{name}.0"
        last_job = name


# How busy jobs kept their GPUs.

_GPU_UTIL = re.compile(r"gres/gpuutil=(\d{1,20}(?:\.\d{1,9})?)(?![\w.])", re.I)
_MIN_SAMPLED_S = 60  # Slurm samples every 30 s, so a shorter job may have no reading but its first
_MAX_OVERSHOOT = 2  # times what the GPUs can do. Those that NVML cannot read give huge numbers


def gpu_busy_shares(rows: Table, gpus: Floats, nodes: Floats) -> Floats | None:
    """The most that each job can have used its GPUs, from 0 to 1, by its steps' `gres/gpuutil`.

    It is an upper bound, since Slurm adds up a task's GPUs and keeps the highest reading.

    Args:
        rows: Jobs and their steps, under the names of `JOB_LOG_FIELDS`.
        gpus: The GPUs of each job among the rows.
        nodes: The nodes of each job among the rows.

    Returns:
        A share for each job, which is NaN if it has no sound reading; or None if no row has any.
    """
    fields = [field for field in USAGE_FIELDS if field in rows]
    readings = [np.array(list(map(cache(_gpu_util), rows.text(field)))) for field in fields]
    if "duration" not in rows or np.isnan(readings).all():
        return None
    ids, jobs = rows.text("job_id"), len(gpus)
    is_owner, owner_of_row = owners(ids)
    is_job = np.array([not is_step(name) for name in ids])
    # A step whose job has no row of its own goes to an extra job at the end, which is dropped.
    job_of_row = np.where(is_job[is_owner], np.cumsum(is_job[is_owner]) - 1, jobs)[owner_of_row]
    gpus, nodes = np.append(gpus, 0)[job_of_row], np.append(nodes, 0)[job_of_row]

    def sum_by_job(values: Floats) -> Floats:
        return np.bincount(job_of_row, values, jobs + 1)[:-1].astype(float)

    is_local = np.array([is_batch_step(name) or is_extern_step(name) for name in ids])
    tasks = rows.counts("NTasks", least=0, default=0)
    tasks = np.where(tasks > 0, tasks, np.where(is_local, 1, gpus))
    percent = np.full(len(rows), np.nan)
    for field, reading in zip(fields, readings, strict=True):
        of_step = reading if field == "TRESUsageInTot" else reading * tasks
        percent = np.where(np.isnan(percent), of_step, percent)
    is_sound = percent <= 100 * gpus * np.maximum(_MAX_OVERSHOOT, tasks)
    run_s = np.nan_to_num(rows.durations_s("duration", 1.0))

    # The script's own step sees only the first node.
    is_known = sum_by_job(is_sound & ~(is_local & (nodes > 1))) > 0
    is_known &= sum_by_job(~is_sound & ~np.isnan(percent)) == 0
    is_known &= run_s[is_job] >= _MIN_SAMPLED_S
    held_s = (gpus * run_s)[is_job]
    busy_s = sum_by_job(np.where(is_sound, percent, 0) / 100 * run_s)
    return np.minimum(busy_s / np.where(is_known & (held_s > 0), held_s, np.nan), 1)


def _gpu_util(usage: str) -> float:
    found = _GPU_UTIL.search(usage)
    return float(found[1]) if found else np.nan


# Splitting lines into cells.

_FREE_TEXT_FIELDS = {
    *("jobname", "comment", "admincomment", "systemcomment", "submitline", "constraints"),
    *("workdir", "extra", "container", "licenses", "stdin", "stdout", "stderr"),
}
_FIELDS_BY_PATTERN = {
    r"\d[\w+.,%\[\]:-]*": "jobid jobidraw",
    r"[A-Z_]{4,}\+?( by \d+)?": "state",
    r"[\w ,/.:+-]*\d[\w ,/.:+-]*|Unknown|None": "submit eligible start end",
    r"[\d:.-]+|INVALID": "elapsed elapsedraw suspended totalcpu",
    r"[\d:-]*|UNLIMITED|Partition_Limit|INVALID": "timelimit timelimitraw",
    r"([\d.]+[KMGTP]?)?": "nnodes ncpus alloccpus ntasks maxrss",
    r"([\w/:.-]+=[\w:.-]+(,|$))*": "alloctres reqtres tresusageinmax tresusageintot",
    r"(\d+:\d+)?": "exitcode derivedexitcode",
    r"\S*": "user group account partition qos nodelist",
}
_PATTERNS = {
    field: re.compile(pattern)
    for pattern, fields in _FIELDS_BY_PATTERN.items()
    for field in fields.split()
}
_MAX_LINES_IN_ROW, _MAX_SURPLUS_BARS = 500, 500


class _RowSplitter:
    """Splits `--parsable2` text, which quotes nothing, though free text may hold bars and lines.

    It tells where such a text ends by what the other fields must look like. `used` are the
    positions of the columns that will be read, and whose cells must therefore be beyond doubt.
    """

    def __init__(self, source: str, header: Sequence[str], used: Collection[int]) -> None:
        self._source, self._header, self._used = source, list(header), used
        names = list(map(plain, header))
        self._free_text = [at for at, name in enumerate(names) if name in _FREE_TEXT_FIELDS]
        self._patterns = [_PATTERNS.get(name) for name in names]
        if not names[-1]:  # --parsable ends each line with a bar
            self._patterns[-1] = re.compile("")

    def split(self, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's cells with the number of its first line."""
        width, names = len(self._header), set(self._header)
        start, cells, is_joined = 0, list[str](), False
        for number, line in lines:
            more = line.rstrip("\r\n").split("|")
            is_noise = more == self._header or line.startswith(("#", "```"))
            is_row_open = 0 < len(cells) < width
            if not line.strip() or (not is_row_open and (is_noise or not line.strip("| \t\r\n"))):
                continue
            if more[0] in names and not is_noise:
                layout.refuse_second_header(f"{self._source}, line {number}", more, self._header)
            if cells and number - start < _MAX_LINES_IN_ROW and self._continues(cells, more):
                cells[-1] += " " + more[0]
                cells, is_joined = cells + more[1:], True
                continue
            if cells:
                yield start, self._row(start, cells, is_joined)
            start, cells, is_joined = number, more, False
        if cells:
            yield start, self._row(start, cells, is_joined)

    def _continues(self, cells: list[str], more: list[str]) -> bool:
        """Whether the next line's cells are the rest of a text in this row, and not a new row."""
        texts, width = self._free_text, len(self._header)
        if not texts or len(cells) <= texts[0] or len(more) == width == len(cells):
            return False
        if len(cells) < width and len(more) < width:
            return True
        if texts[0] > 0:  # a new row would start with the fields before the first text
            return len(more) == 1 or not self._fits(more[: texts[0]], 0)
        after = texts[-1] + 1  # a whole row would end with the fields after the last text
        return len(cells) < width or not self._fits(cells[len(cells) - width + after :], after)

    def _fits(self, cells: Sequence[str], first: int) -> bool:
        """Whether these cells look like the fields from the position `first` on."""
        pairs = zip(self._patterns[first:], cells, strict=False)
        return all(not pattern or pattern.fullmatch(cell.strip()) for pattern, cell in pairs)

    def _row(self, line: int, cells: list[str], is_joined: bool) -> list[str]:
        """One cell for each field, with any surplus bars put back into the free texts."""
        width = len(self._header)
        if len(cells) == width and not is_joined:
            return cells
        if len(cells) == width - 1 and not self._header[-1].strip():  # --parsable's last bar
            return [*cells, ""]
        if len(cells) == width + 1 and not cells[-1].strip() and not self._free_text:
            return cells[:width]
        where = f"{self._source}, line {line}"
        if not (self._free_text and width <= len(cells) <= width + _MAX_SURPLUS_BARS):
            raise InputError(
                f"{where}: {len(cells)} cells under a header of {width}. Correct the row. If it "
                "is the rest of a name or a submit line, export without that field."
            )
        left, right = self._aligned(cells, from_left=True), self._aligned(cells, from_left=False)
        fixed = set(self._used) - set(self._free_text)
        if left and right and self._fits(right, 0) and all(left[at] == right[at] for at in fixed):
            return right
        texts = " and ".join(self._header[at].strip() for at in self._free_text)
        raise InputError(
            f"{where}: bars or line breaks leave it unclear which field is which. Delete any "
            f"line that is not sacct's. If they are in {texts}, put those last in --format."
        )

    def _aligned(self, cells: list[str], *, from_left: bool) -> list[str] | None:
        """The row if each run of fields between two texts is as far left, or right, as it fits.

        A run's shift is the number of surplus bars before it. None if some run fits nowhere.
        """
        surplus = len(cells) - len(self._header)
        runs = [(text + 1, next_text) for text, next_text in pairwise(self._free_text)]
        shifts, shift = [0, surplus], 0 if from_left else surplus
        for first, end in runs if from_left else reversed(runs):
            tried = range(shift, surplus + 1) if from_left else range(shift, -1, -1)
            shift = next((s for s in tried if self._fits(cells[first + s : end + s], first)), -1)
            if shift < 0:
                return None
            shifts.append(shift)
        row = list(cells)
        for position, (before, after) in zip(
            self._free_text, pairwise(sorted(shifts)), strict=True
        ):
            pieces = slice(position, position + 1 + after - before)
            row[pieces] = ["|".join(row[pieces])]
        return row
