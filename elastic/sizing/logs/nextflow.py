"""Nextflow's trace file, with its units spelled out or raw (bytes and milliseconds)."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from elastic.common.diagnostics import ASSUMPTION, WARNING, Diagnostic
from elastic.common.tables import Bools, Floats, Ints, Table, zero_as_nan
from elastic.common.tables.cells import BYTE_MB, split_unit
from elastic.common.tables.headings import Headings, plain
from elastic.sizing.logs.common import max_possible_cores, parse_endings
from elastic.sizing.usage import Ending, Flag, Readings, Usage, unknown

NO_EXIT_STATUS = (-1, 2**31 - 1)
"""The exit statuses of a task whose wrapper was killed before it wrote one. The last shows as -."""
_SPELLINGS = {
    "category": ("process",),
    "task_name": ("name",),
    "wall_time": ("realtime", "duration"),
    "peak_rss": ("rss",),
    "%cpu": (),
    "written": ("write_bytes", "wchar"),
    **dict.fromkeys(("memory", "cpus", "disk", "time"), ()),  # what the task requested
    **dict.fromkeys(("task_id", "hash", "native_id", "status", "exit", "attempt"), ()),
}
_NEAR_TIME_LIMIT = 0.95
_TAG = re.compile(r"\s\(.*", re.S)  # as in ALIGN (sample_1)
_ADD_FIELD = "Add {} to trace.fields, and run the pipeline again."


def recognises(header: Sequence[str]) -> bool:
    """Whether a table with this header is a Nextflow trace."""
    names = set(map(plain, header))
    has_own_fields = names & {"hash", "nativeid"} or {"name", "status", "exit", "peakrss"} <= names
    if "realtime" in names:
        return bool(has_own_fields or names & {"peakrss", "rss", "cpu"})
    return bool(has_own_fields and "duration" in names)


def headings(chosen: Mapping[str, str]) -> Headings:
    """The columns to read from a trace. `chosen` has those that the user named."""
    return Headings(_SPELLINGS, chosen)


def to_usage(table: Table, kill_codes: Collection[int]) -> Usage:
    """The tasks of a trace, in order of submission. A task that was retried counts once."""
    table.require("wall_time")
    table = table.dashes_as_blanks()
    names, hashes = table.text("task_name"), table.text("hash")
    memory, cores = _memory(table), _cores(table)
    time_s = table.durations_s("wall_time", 1e-3)
    is_killed = _is_killed_with_no_status(table, time_s, memory.requested)
    ending = parse_endings(table.text("status"), table.text("exit"), kill_codes)
    disk = Readings.of(table.sizes_mb("written", BYTE_MB), table.sizes_mb("disk", BYTE_MB))
    usage = Usage(
        table.source,
        table.text("category") if "category" in table else [_TAG.sub("", name) for name in names],
        time_s,
        np.where(is_killed, Ending.KILLED, ending),
        {"memory": memory, "cores": cores, "disk": disk},
        # A resumed run lists the tasks that it took from the cache again.
        task_key=[f"{key} {name}" if key else "" for key, name in zip(hashes, names, strict=True)],
        gpus_per_node=unknown(len(table)),
        ranks_per_node=unknown(len(table)),
        notes={
            "cores": Diagnostic("sizing.nextflow_cores", ASSUMPTION),
            "disk": Diagnostic("sizing.nextflow_disk", ASSUMPTION),
        },
        opt_in=frozenset({"disk"}),
        fixes={
            "memory": _ADD_FIELD.format("peak_rss"),
            "cores": _ADD_FIELD.format("%cpu"),
            "disk": _ADD_FIELD.format("write_bytes"),
            "gpu_memory": "Nextflow does not trace it. Under Slurm, sacct may have it.",
        },
    )
    if count := is_killed.sum():
        usage = usage.with_diagnostics(Diagnostic("sizing.nextflow_no_exit", WARNING, count=count))
    # Rows are written as tasks end, which would put long ones last.
    order = np.argsort(table.numbers("task_id", optional=True), kind="stable")
    attempts = table.numbers("attempt", optional=True)[order]
    return _merge_tries(usage.take(order), [names[row] for row in order], attempts)


def _memory(table: Table) -> Readings:
    peak_mb = zero_as_nan(table.sizes_mb("peak_rss", BYTE_MB))
    readings = Readings.of(peak_mb, table.sizes_mb("memory", BYTE_MB))
    # Nextflow prints one decimal, so `1.2 GB` may be 1.25.
    units_mb = [split_unit(cell)[1] or 0 for cell in table.text("peak_rss")]
    return replace(readings, undercount=0.05 * np.array(units_mb))


def _cores(table: Table) -> Readings:
    table = table.derived("%cpu", "%cpu", [cell.rstrip("% ") for cell in table.text("%cpu")])
    load = table.non_negative("%cpu", optional=True) / 100
    readings = Readings.of(load, table.non_negative("cpus", optional=True))
    return readings.dropped(load > max_possible_cores(readings.requested), Flag.OVER_ALLOCATION)


def _is_killed_with_no_status(table: Table, time_s: Floats, limit_mb: Floats) -> Bools:
    """Which tasks the scheduler ended, where the trace shows no cause other than memory."""
    states = np.array([state.upper() for state in table.text("status")], object)
    no_status = {"", *map(str, NO_EXIT_STATUS)} if "exit" in table else set()
    is_ended: Bools = (states == "FAILED") & [code in no_status for code in table.text("exit")]
    if not is_ended.any():
        return is_ended
    if "native_id" in table:  # a task with none was never submitted
        is_ended &= [native_id != "" for native_id in table.text("native_id")]
    is_ended &= ~(time_s >= _NEAR_TIME_LIMIT * table.durations_s("time", 1e-3))
    # A task that then finished with no more memory had lost its node, or run out of time.
    names = table.text("task_name")
    finished = np.flatnonzero((states == "COMPLETED") | (states == "CACHED")).tolist()
    counts = Counter(names[row] for row in finished)
    enough_mb = {names[row]: limit_mb[row] for row in finished if counts[names[row]] == 1}
    had_enough = np.array([enough_mb.get(name, np.nan) for name in names]) <= limit_mb
    return is_ended & ~had_enough


def _merge_tries(usage: Usage, names: Sequence[str], attempts: Floats) -> Usage:
    """Keep only each task's last try, with a peak above any limit at which the task was killed."""
    memory, is_superseded = usage.readings["memory"], np.zeros(len(usage), bool)
    killed_at_mb = unknown(len(usage))
    for earlier, later in _retry_pairs(names, usage.ending, attempts):
        is_superseded[earlier] = True
        memory.killed_held[later] = memory.killed_held[earlier]
        memory.killed_tries[later] = memory.killed_tries[earlier]
        killed_at_mb[later] = killed_at_mb[earlier]
        if usage.ending[earlier] == Ending.KILLED:
            limit_mb = memory.requested[earlier]
            memory.killed_held[later] += np.nan_to_num(limit_mb * usage.time_s[earlier])
            memory.killed_tries[later] += 1
            killed_at_mb[later] = np.fmax(killed_at_mb[later], limit_mb)
    # Limits count page cache too, so a second try often shows less than the first was killed at.
    np.fmax(memory.peak, killed_at_mb + 1, out=memory.peak)
    np.fmax(memory.killed_at, killed_at_mb, out=memory.killed_at)
    return usage.take(np.flatnonzero(~is_superseded))


def _retry_pairs(names: Sequence[str], ending: Ints, attempts: Floats) -> Iterator[tuple[int, int]]:
    """The row of each failed try, with the row of that task's next try."""
    finished = Counter(names[row] for row in np.flatnonzero(ending == Ending.FINISHED).tolist())
    failed_rows: dict[tuple[str, float | None], list[int]] = {}
    for row, (name, attempt) in enumerate(zip(names, attempts.tolist(), strict=True)):
        is_numbered = not np.isnan(attempt)
        # Tasks may share a name. With no attempt numbers, their tries cannot be told apart.
        if not name or (finished[name] > 1 and not is_numbered):
            continue
        earlier_rows = failed_rows.get((name, attempt - 1 if is_numbered else None))
        if earlier_rows and ending[row] in (Ending.FINISHED, Ending.KILLED):
            yield earlier_rows.pop(), row
        if ending[row] in (Ending.KILLED, Ending.CUT_SHORT):
            failed_rows.setdefault((name, attempt if is_numbered else None), []).append(row)
